import hashlib

import pytest

from metaphor.data.io.download import GITHUB_RAW_BASE_URL, fetch_file
from metaphor.errors import UserError
from tests.servers import serve_http

CONTENT = b"premise\thypothesis\n"
PATH = "owner/repo/commit/pairs.tsv"
URL_AND_SHA256 = GITHUB_RAW_BASE_URL + PATH, hashlib.sha256(CONTENT).hexdigest()


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("METAPHOR_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_download_is_cached_and_repeated_if_the_cache_is_corrupt(monkeypatch, cache_directory):
    requested_paths = []
    with serve_http(lambda path: requested_paths.append(path) or (200, {}, CONTENT)) as base_url:
        monkeypatch.setenv("METAPHOR_DATA_MIRROR", base_url)
        fetch_file(*URL_AND_SHA256)
        fetch_file(*URL_AND_SHA256)
        assert requested_paths == ["/owner/repo/commit/pairs.tsv"]
        (cache_directory / "data" / PATH).write_bytes(b"corrupt")
        assert fetch_file(*URL_AND_SHA256) == CONTENT


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        ((404, {}, b""), "404"),
        ((200, {}, b"a login page"), "does not match its checksum"),
        ((200, {"Content-Length": "500"}, CONTENT[:5]), "Could not fetch"),
    ],
)
def test_failed_download_suggests_a_fix_and_leaves_no_file(monkeypatch, cache_directory, response, cause):
    with serve_http(lambda _: response) as base_url:
        monkeypatch.setenv("METAPHOR_DATA_MIRROR", base_url.replace("//", "//user:hunter2@"))
        with pytest.raises(UserError, match=f"{cause}.*METAPHOR_DATA_MIRROR") as exc_info:
            fetch_file(*URL_AND_SHA256)
    assert "hunter2" not in str(exc_info.value)
    assert not [path for path in cache_directory.rglob("*") if path.is_file()]


def test_mirror_can_be_a_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("METAPHOR_DATA_MIRROR", str(tmp_path))
    with pytest.raises(UserError, match="Could not fetch"):
        fetch_file(*URL_AND_SHA256)
    (tmp_path / PATH).parent.mkdir(parents=True)
    (tmp_path / PATH).write_bytes(CONTENT)
    assert fetch_file(*URL_AND_SHA256) == CONTENT

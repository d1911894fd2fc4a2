"""Fetch a data file from a local path, a bucket, the Hugging Face Hub or an HTTP URL."""

import hashlib
import os
import re
import shutil
from pathlib import Path

import pooch

from metaphor.config.ray_job import get_missing_path_hint
from metaphor.errors import FileFormatError, UserError, format_error, redact_secrets
from metaphor.storage.cache import get_cache_directory
from metaphor.storage.store import Store

GITHUB_RAW_BASE_URL = "https://raw.githubusercontent.com/"
MIRROR_VARIABLE = "METAPHOR_DATA_MIRROR"
MAX_BYTES = 1_000_000_000
HTTP_SCHEMES = ("http://", "https://")


def fetch_file(uri: str, sha256: str | None = None) -> bytes:
    """Return the content of `uri`, verified against `sha256` if that is given. An HTTP URL requires it."""
    if uri.startswith(HTTP_SCHEMES):
        uri, sha256 = _download_url(uri, sha256), None
    elif uri.startswith("hf://"):
        uri = _download_hub_file(uri)
    if "://" in uri:
        base_uri, _, query = uri.partition("?")
        directory_uri, _, file_name = base_uri.rpartition("/")
        store = Store(f"{directory_uri}?{query}" if query else directory_uri)
    else:
        store, file_name = Store(str(Path(uri).parent)), Path(uri).name
    if (size := store.get_size(file_name)) is None:
        if store.exists(file_name):
            raise FileFormatError("the path is a directory. Specify a file in it.")
        raise FileFormatError(f"there is no such file.{get_missing_path_hint(uri)}")
    validate_size(size)
    content = store.read_bytes(file_name)
    if sha256 and hashlib.sha256(content).hexdigest() != sha256.lower():
        raise FileFormatError("the file does not match the `sha256` in its card.")
    return content


def validate_size(byte_count: int) -> None:
    if byte_count > MAX_BYTES:
        raise FileFormatError(
            f"the size is {byte_count / 1e9:.2f} GB, and the limit is {MAX_BYTES / 1e9:g} GB. Split or sample the file."
        )


def _download_url(url: str, sha256: str | None) -> str:
    """Return the path of a cached copy of `url`. A copy that does not match `sha256` is downloaded again."""
    if not sha256:
        raise FileFormatError("an HTTP URL requires a dataset card with the file's `sha256`. Or download it first.")
    relative_path, mirror_hint = sha256, ""
    if url.startswith(GITHUB_RAW_BASE_URL):
        relative_path = url.removeprefix(GITHUB_RAW_BASE_URL)
        url = f"{(os.environ.get(MIRROR_VARIABLE) or GITHUB_RAW_BASE_URL).rstrip('/')}/{relative_path}"
        mirror_hint = f", or set {MIRROR_VARIABLE} to a directory or URL that contains {relative_path}"
    cache_path = get_cache_directory() / "data" / relative_path
    downloader = pooch.HTTPDownloader(timeout=30) if url.startswith(HTTP_SCHEMES) else _copy_file
    pooch.get_logger().setLevel("WARNING")
    try:
        return str(pooch.retrieve(url, f"sha256:{sha256}", cache_path.name, cache_path.parent, downloader=downloader))
    except OSError as error:
        raise UserError(
            f"Could not fetch {redact_secrets(url)} into {cache_path.parent} ({format_error(error)}). Check the "
            f"connection and run the command again{mirror_hint}."
        ) from error
    except ValueError as error:
        raise UserError(
            f"{redact_secrets(url)} does not match its checksum and was discarded. Run the command again{mirror_hint}."
        ) from error


def _copy_file(uri: str, output_path: str, _: object) -> None:
    shutil.copyfile(Path(uri.removeprefix("file://")).expanduser(), output_path)


def _download_hub_file(uri: str) -> str:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not (match := re.fullmatch(r"hf://datasets/([^/@]+/[^/@]+)(?:@([^/]+))?/(.+)", uri)):
        raise FileFormatError("write a Hugging Face file as hf://datasets/OWNER/NAME@REVISION/PATH.")
    repository, revision, path = match.groups()
    try:
        with disable_progress_bars():
            return str(hf_hub_download(repository, path, repo_type="dataset", revision=revision))
    except (OSError, ValueError) as error:
        raise FileFormatError(
            f"the download failed ({format_error(error)[:300]}). Check the URI and the connection. For a private or "
            "gated dataset, run `hf auth login` or set HF_TOKEN."
        ) from None

"""Durability, raw content and bounded retries of the file store."""

import gzip
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from metaphor.errors import UserError
from metaphor.storage import store
from metaphor.storage.store import Store


def test_file_is_flushed_before_publication_and_directory_after(tmp_path, monkeypatch):
    path, synced_inodes = tmp_path / "record.json", []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced_inodes.append((os.fstat(descriptor), path.exists())))
    Store(str(tmp_path)).write_bytes(path.name, b"content")
    assert [(status.st_ino, is_published) for status, is_published in synced_inodes] == [
        (path.stat().st_ino, False),
        (tmp_path.stat().st_ino, True),
    ]
    assert synced_inodes[0][0].st_size == len(b"content")


def test_compressed_suffix_does_not_change_content(tmp_path):
    files, content = Store(str(tmp_path)), gzip.compress(b"text")
    files.write_bytes("pairs.csv.gz", content)
    assert files.read_bytes("pairs.csv.gz") == (tmp_path / "pairs.csv.gz").read_bytes() == content


@pytest.mark.parametrize(
    ("uri", "expected_seconds"),
    [
        ("gs://anonymous@bucket/run", 20),
        ("gcs://anonymous@bucket/run?scheme=http", 20),
        ("gs://anonymous@bucket/run?retry_limit_seconds=90", 90),
    ],
)
def test_gcs_retry_limit_has_default_that_uri_overrides(uri, expected_seconds):
    filesystem, path = store.open_filesystem(uri)
    [options] = filesystem.__reduce__()[1]
    assert (options["retry_time_limit"].total_seconds(), path) == (expected_seconds, "bucket/run")


@pytest.mark.parametrize("status", [400, 503])
def test_gcs_authentication_failure_names_fix(status, tmp_path, monkeypatch):
    class TokenHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_error(status)

    with HTTPServer(("127.0.0.1", 0), TokenHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        credentials = dict.fromkeys(("client_id", "client_secret", "refresh_token"), "unused")
        path = tmp_path / "credentials.json"
        path.write_text(json.dumps(credentials | {"type": "authorized_user", "token_uri": f"http://{host}/token"}))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(path))
        monkeypatch.setattr(store, "_GCS_RETRY_LIMIT_SECONDS", 0.001)
        with pytest.raises(UserError, match=r"gs://bucket/run/records.*access token.*gcloud auth"):
            Store(f"gs://bucket/run?scheme=http&endpoint_override={host}").list_files("records")
        server.shutdown()


@pytest.mark.parametrize(
    ("uri", "expected"),
    [("s3://bucket/run/?region=eu", "s3://bucket/run/selection?region=eu"), ("what?", "what?/selection")],
)
def test_join_uri_preserves_query(uri, expected):
    assert store.join_uri(uri, "selection") == expected

"""Read and atomically write files on any file system that PyArrow supports."""

import hashlib
import io
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import parse_qs

import polars as pl
import pyarrow.parquet as pq
from pyarrow import fs

from metaphor.errors import UserError, format_error, redact_secrets

_READ_THREAD_COUNT = 16  # Latency dominates reads from an object store.
# Arrow's default is 15 minutes, and it also retries a failure to obtain credentials.
_GCS_RETRY_LIMIT_SECONDS = 20
_GCS_SCHEMES = ("gs://", "gcs://")
READ_ERRORS = (OSError, ValueError, pl.exceptions.PolarsError, pl.exceptions.PanicException)


def to_file_name(name: str) -> str:
    """Convert `name` to a safe file name. A hash suffix distinguishes names that would otherwise collide."""
    slug = re.sub(r"[^A-Za-z0-9]+", "-", name)[-60:].strip("-")
    return f"{slug}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def format_names(names: Iterable[str], limit: int = 5) -> str:
    """Join the first `limit` file names in sorted order, and count the others."""
    sorted_names = sorted(names)
    suffix = f" and {len(sorted_names) - limit} more" if len(sorted_names) > limit else ""
    return ", ".join(sorted_names[:limit]) + suffix


def get_timestamp() -> str:
    """Return the UTC time as a file name prefix that sorts chronologically."""
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}"


def compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def verify_checksum(name: str, content: bytes) -> bytes:
    """Return `content`. Raise a `ValueError` if `name` ends in a different checksum."""
    if (match := re.search(r"\b([0-9a-f]{16})\.\w+$", name)) and match[1] != compute_checksum(content):
        raise ValueError("content does not match the checksum in the file name")
    return content


def to_parquet(schema: pl.Schema, parts: Iterable[pl.DataFrame], metadata: dict[str, str] | None = None) -> bytes:
    """Serialize `parts` as one Parquet file, with only one part in memory at a time."""
    buffer = io.BytesIO()
    with pq.ParquetWriter(
        buffer, schema.to_frame().to_arrow().schema, compression="zstd", write_page_checksum=True
    ) as writer:
        for part in parts:
            writer.write_table(part.to_arrow())
        writer.add_key_value_metadata(metadata or {})
    return buffer.getvalue()


def open_filesystem(uri: str) -> tuple[fs.FileSystem, str]:
    """Return the file system of a URI or local path, and the path within it."""
    if "://" not in uri:
        return fs.LocalFileSystem(), Path(uri).expanduser().resolve().as_posix()
    base_uri, _, query = uri.partition("?")
    if uri.startswith(_GCS_SCHEMES) and "retry_limit_seconds" not in parse_qs(query):
        uri = f"{base_uri}?retry_limit_seconds={_GCS_RETRY_LIMIT_SECONDS}&{query}".removesuffix("&")
    filesystem, path = fs.FileSystem.from_uri(uri)
    return filesystem, path


def join_uri(uri: str, name: str) -> str:
    """Append `name` to a local path, or to the path of a URI, whose query options are preserved."""
    base_uri, separator, query = uri.partition("?") if "://" in uri else (uri, "", "")
    return f"{base_uri.rstrip('/')}/{name}{separator}{query}"


def _sync_to_disk(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Store:
    """A directory at a local path or URI. File names are relative to it, and I/O errors become `UserError`."""

    def __init__(self, uri: str) -> None:
        self.uri = redact_secrets(uri).rstrip("/")
        with self._translate_errors("open", ""):
            self._filesystem, root = open_filesystem(uri)
        self._root: str = root.rstrip("/")

    def exists(self, name: str) -> bool:
        with self._translate_errors("read", name):
            return bool(self._filesystem.get_file_info(f"{self._root}/{name}").type != fs.FileType.NotFound)

    def get_size(self, name: str) -> int | None:
        """Return the size in bytes, or None if `name` is not a file."""
        with self._translate_errors("read", name):
            info = self._filesystem.get_file_info(f"{self._root}/{name}")
        return int(info.size) if info.is_file else None

    def list_files(self, directory: str, suffix: str = "") -> list[str]:
        """Return the sorted names in `directory`, except hidden files such as temporaries and macOS `._` files."""
        selector, file_infos = fs.FileSelector(f"{self._root}/{directory}".rstrip("/"), allow_not_found=True), []
        # PyArrow still raises for a missing directory if a concurrent run creates it during the call.
        with self._translate_errors("read", directory), suppress(FileNotFoundError):
            file_infos = self._filesystem.get_file_info(selector)
        names = (info.base_name for info in file_infos if info.base_name.endswith(suffix))
        return sorted(f"{directory}/{name}".lstrip("/") for name in names if not name.startswith("."))

    def get_relative_paths(self, paths: Iterable[str]) -> Iterator[str]:
        """Yield the relative name of each local path or URI in `paths` that is inside this store."""
        for path in paths:
            absolute_path = path.partition("://")[2] or Path(path).resolve().as_posix()
            if absolute_path.startswith(f"{self._root}/"):
                yield absolute_path.removeprefix(f"{self._root}/")

    def read_bytes(self, name: str) -> bytes:
        path = f"{self._root}/{name}"
        with self._translate_errors("read", name), self._filesystem.open_input_stream(path, compression=None) as stream:
            return bytes(stream.read())

    def read_optional(self, name: str) -> bytes | None:
        """Return the content, or None if the file does not exist or another run deletes it during the call."""
        try:
            return self.read_bytes(name)
        except UserError as error:
            if isinstance(error.__cause__, FileNotFoundError) or not self.exists(name):
                return None
            raise

    def read_many(self, names: Sequence[str]) -> Iterator[bytes]:
        """Read `names` concurrently, and yield their contents in order."""
        with ThreadPoolExecutor(_READ_THREAD_COUNT) as pool:
            for start in range(0, len(names), _READ_THREAD_COUNT):
                yield from pool.map(self.read_bytes, names[start : start + _READ_THREAD_COUNT])

    def write_bytes(self, name: str, content: bytes | memoryview, *, durable: bool = True) -> None:
        """Write a file atomically. If `durable`, its content is flushed to disk before its name is published."""
        path = f"{self._root}/{name}"
        with self._translate_errors("write", name):
            if not isinstance(self._filesystem, fs.LocalFileSystem):
                self._write_stream(path, content)  # An object store publishes an upload only when it is complete.
                return
            directory = path.rpartition("/")[0]
            temporary_path = f"{directory}/.{uuid.uuid4().hex}.tmp"
            self._filesystem.create_dir(directory)
            try:
                self._write_stream(temporary_path, content)
                if durable:
                    _sync_to_disk(temporary_path)
                self._filesystem.move(temporary_path, path)
                if durable:
                    with suppress(OSError):  # Some network file systems do not support fsync on a directory.
                        _sync_to_disk(directory)
            finally:
                with suppress(OSError):
                    self._filesystem.delete_file(temporary_path)

    def delete(self, name: str) -> None:
        with self._translate_errors("delete", name), suppress(FileNotFoundError):
            self._filesystem.delete_file(f"{self._root}/{name}")

    def read_table(self, name: str) -> pl.DataFrame:
        with self._translate_errors("read", name):
            return pl.read_parquet(self.read_bytes(name))

    def write_with_checksum(self, prefix: str, content: bytes, suffix: str) -> None:
        """Write `content` with its checksum in the name, which prevents overwrites and exposes corruption."""
        self.write_bytes(f"{prefix}{compute_checksum(content)}{suffix}", content)

    def _write_stream(self, path: str, content: bytes | memoryview) -> None:
        with self._filesystem.open_output_stream(path, compression=None) as stream:
            stream.write(content)

    @contextmanager
    def _translate_errors(self, operation: str, name: str) -> Iterator[None]:
        try:
            yield
        except READ_ERRORS as error:
            message = f"Cannot {operation} {self.uri}/{name} ({format_error(error)})."
            if self.uri.startswith(_GCS_SCHEMES):
                message += (
                    " If credentials are missing or expired, run `gcloud auth application-default login` or set "
                    "GOOGLE_APPLICATION_CREDENTIALS."
                )
            raise UserError(message) from error

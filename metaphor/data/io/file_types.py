"""Infer a data file's format and compression from its name, and decompress it within the size limit."""

import io
import lzma
import posixpath
import zipfile
import zlib
from collections.abc import Callable, Iterable
from compression import bz2, gzip, zstd
from pathlib import PurePosixPath
from typing import Literal

from metaphor.data.io import download
from metaphor.errors import FileFormatError, format_error

FileFormat = Literal["csv", "tsv", "json", "jsonl", "parquet", "excel"]

FORMAT_BY_SUFFIX: dict[str, FileFormat] = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), "csv"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "excel"),
}

_OPENERS: dict[str, Callable[[io.BytesIO], io.BufferedIOBase]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
}
COMPRESSION_SUFFIXES = (*_OPENERS, ".zip")

_METADATA_STEMS = ("readme", "license", "licence", "citation", "changelog", "dataset_info", "dataset_infos")


def get_file_name(uri: str) -> str:
    """Return the last component of a local path or of a URI's path."""
    return posixpath.basename((uri.partition("?")[0] if "://" in uri else uri).rstrip("/"))


def strip_compression_suffix(file_name: str) -> str:
    stem, suffix = posixpath.splitext(file_name)
    return stem if suffix.lower() in COMPRESSION_SUFFIXES else file_name


def infer_format(file_name: str) -> FileFormat | None:
    return FORMAT_BY_SUFFIX.get(PurePosixPath(strip_compression_suffix(file_name)).suffix.lower())


def exclude_metadata_files(paths: Iterable[str]) -> list[str]:
    """Drop documentation, and files that tools add, such as `.DS_Store`, `_SUCCESS` and Excel's `~$` lock files."""
    return [
        path
        for path in paths
        if not (name := posixpath.basename(path)).startswith((".", "_", "~$"))
        and name.partition(".")[0].lower() not in _METADATA_STEMS
    ]


def decompress_file(content: bytes, file_name: str) -> tuple[bytes, str]:
    """Return the content and name of the file inside a compressed file. Any other file is returned unchanged."""
    suffix = PurePosixPath(file_name).suffix.lower()
    if suffix not in COMPRESSION_SUFFIXES:
        return content, file_name
    try:
        if suffix == ".zip":
            return _extract_table(zipfile.ZipFile(io.BytesIO(content)))
        with _OPENERS[suffix](io.BytesIO(content)) as stream:
            # Seeking discards what it decompresses, so an oversized file is rejected in constant memory.
            _validate_decompressed_size(stream.seek(download.MAX_BYTES + 1))
            stream.seek(0)
            return stream.read(), strip_compression_suffix(file_name)
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile) as error:
        raise FileFormatError(
            f"the file is corrupt, encrypted, or not in {suffix} format ({format_error(error)})."
        ) from None


def _extract_table(archive: zipfile.ZipFile) -> tuple[bytes, str]:
    names = exclude_metadata_files(member.filename for member in archive.infolist() if not member.is_dir())
    table_names = [name for name in names if infer_format(name)] or names
    if len(table_names) != 1:
        listing = f" ({', '.join(table_names)[:300]}). Extract it, and pass one file or a glob" if table_names else ""
        raise FileFormatError(f"a zip archive must contain one table, and this one has {len(table_names)}{listing}.")
    _validate_decompressed_size(size := archive.getinfo(table_names[0]).file_size)
    with archive.open(table_names[0]) as stream:
        return stream.read(size), table_names[0]  # The explicit size bounds memory even if the header understates it.


def _validate_decompressed_size(byte_count: int) -> None:
    if byte_count > download.MAX_BYTES:
        raise FileFormatError(
            f"the decompressed size exceeds the limit of {download.MAX_BYTES / 1e9:g} GB. Split or sample the file."
        )

"""Expand a directory or a glob pattern to a list of data files."""

import glob
import posixpath
import re
from pathlib import Path, PurePosixPath

from metaphor.config.ray_job import get_missing_path_hint
from metaphor.data.io.download import HTTP_SCHEMES
from metaphor.data.io.file_types import FileFormat, exclude_metadata_files, get_file_name, infer_format
from metaphor.errors import FileFormatError, format_error
from metaphor.storage.store import Store, join_uri

WILDCARD_PATTERN = re.compile(r"[*?[]")


def list_shards(uri: str, file_format: FileFormat | None) -> list[str] | None:
    """Return the data files of a directory or glob in natural order, or None if `uri` names a single file.

    `file_format` is the card's `format`. With it, files need no known suffix.
    """
    if (matches := _list_remote_files(uri, file_format) if "://" in uri else _list_local_files(uri)) is None:
        return None
    paths = exclude_metadata_files(matches)
    formats = {path: infer_format(get_file_name(path)) for path in paths}
    shards = [path for path in paths if formats[path] or get_file_name(path).lower().endswith(".zip")]
    if file_format and not shards:
        shards = paths
    if not shards:
        raise FileFormatError(
            "no data file matches the path. To search subdirectories, use a glob such as `DIRECTORY/**/*.parquet`."
            + get_missing_path_hint(uri)
        )
    example_by_format = {formats[path]: get_file_name(path) for path in shards if formats[path]}
    if len(example_by_format) > 1:
        raise FileFormatError(
            f"the path matches several formats, such as {' and '.join(example_by_format.values())}. Pass one file, or "
            "a glob that selects one format."
        )
    return sorted(shards, key=_make_natural_sort_key)


def _list_local_files(path: str) -> list[str] | None:
    pattern = Path(path, "*") if Path(path).is_dir() else Path(path)
    # A parent directory that exists is literal, even if its name has a wildcard character.
    root = next((parent for parent in pattern.parents if parent.is_dir()), Path())
    relative_pattern = str(pattern.relative_to(root))
    if pattern.is_file() or not WILDCARD_PATTERN.search(relative_pattern):
        return None
    # Unlike `Path.glob`, this skips hidden directories, such as `.ipynb_checkpoints` with its copies of the data.
    names = glob.glob(relative_pattern, root_dir=root, recursive=True)  # noqa: PTH207
    return [str(root / name) for name in names if (root / name).is_file()]


def _list_remote_files(uri: str, file_format: FileFormat | None) -> list[str] | None:
    base_uri, separator, query = uri.partition("?")
    is_glob = bool(WILDCARD_PATTERN.search(base_uri))
    is_directory = base_uri.endswith("/") or not (is_glob or file_format or "." in get_file_name(uri))
    if uri.startswith(HTTP_SCHEMES) or not (is_glob or is_directory):
        return None
    pattern = f"{base_uri.rstrip('/')}/*" if is_directory else base_uri
    if uri.startswith("hf://"):
        return _list_hub_files(pattern)
    directory, _, name_pattern = pattern.rpartition("/")
    if WILDCARD_PATTERN.search(directory):
        raise FileFormatError(
            "in a bucket, only the file name can have a wildcard. List each directory in a dataset card."
        )
    directory_uri = directory + separator + query
    names = Store(directory_uri).list_files("")
    return [join_uri(directory_uri, name) for name in names if PurePosixPath(name).full_match(name_pattern)]


def _list_hub_files(pattern: str) -> list[str]:
    from huggingface_hub import HfApi

    if not (match := re.fullmatch(r"(hf://datasets/([^/@]+/[^/@]+)(?:@([^/]+))?)/(.+)", pattern)):
        raise FileFormatError("write Hugging Face files as hf://datasets/OWNER/NAME@REVISION/PATTERN.")
    prefix, repository, revision, path_pattern = match.groups()
    try:
        paths = HfApi().list_repo_files(repository, revision=revision, repo_type="dataset")
    except (OSError, ValueError) as error:
        raise FileFormatError(f"listing the files failed ({format_error(error)[:300]}).") from None
    return [posixpath.join(prefix, path) for path in paths if PurePosixPath(path).full_match(path_pattern)]


def _make_natural_sort_key(path: str) -> list[str | int]:
    """Compare digit runs as numbers, so that `part-2` precedes `part-10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", path))]

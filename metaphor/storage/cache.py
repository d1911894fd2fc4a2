"""Locate the directory that caches downloads, checksums and API responses between runs."""

import os
import tempfile
from functools import cache
from pathlib import Path

import pooch


def get_cache_directory() -> Path:
    """Return the cache directory, even if it is read-only. Fall back to a temporary one if it cannot be created."""
    if configured_path := os.environ.get("METAPHOR_CACHE"):
        return Path(configured_path).expanduser()
    default_path = Path(pooch.os_cache("metaphor"))
    if default_path.is_absolute() and (os.access(default_path, os.R_OK) or is_writable(default_path)):
        return default_path
    return Path(_get_temporary_cache().name)


def is_writable(directory: Path) -> bool:
    """Return whether files can be created in `directory`, which need not exist yet."""
    ancestor = next(path for path in (directory, *directory.absolute().parents) if os.access(path, os.F_OK))
    return ancestor.is_dir() and os.access(ancestor, os.W_OK | os.X_OK)


def get_user_directory(variable: str, default_subpath: str) -> Path:
    """Return the path in the environment `variable`, or else `default_subpath` under the home directory."""
    # `Path.home` raises for a container user who has no home directory.
    home = Path("/", os.path.expanduser("~"))  # noqa: PTH111
    return Path(os.environ.get(variable) or home / default_subpath)


@cache
def _get_temporary_cache() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="metaphor-cache-")

"""The directory and environment of an embedded Ray instance, which uses only loopback and is private to the user."""

import os
import secrets
import shutil
import site
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from metaphor.storage.cache import get_user_directory, is_writable

_WORKER_HOME_VARIABLE = "METAPHOR_WORKER_HOME"
_LOOPBACK_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
}


@contextmanager
def create_private_directory(should_keep: Callable[[], bool] = lambda: False) -> Iterator[str]:
    """Yield a temporary directory with mode 0700, because Ray makes its log and socket directories world-writable."""
    # A scheduler's TMPDIR is too long for a Unix socket path.
    parent = Path(os.environ.get("RAY_TMPDIR") or ("/tmp" if is_writable(Path("/tmp")) else tempfile.gettempdir()))
    parent.mkdir(parents=True, exist_ok=True)
    directory = tempfile.mkdtemp(prefix="ray-", dir=parent.absolute())
    try:
        # Without this file in its home directory, Ray queries the cloud providers' metadata endpoints.
        Path(directory, "ray_bootstrap_config.yaml").write_text("{}\n")
        yield directory
    finally:
        if not should_keep():
            shutil.rmtree(directory, ignore_errors=True)


def build_private_environment(ray_directory: str) -> dict[str, str]:
    """Return the variables that confine Ray's processes to `ray_directory` and preserve the user's cache paths."""
    home_directory, cache_directory = get_user_directory("HOME", ""), get_user_directory("XDG_CACHE_HOME", ".cache")
    environment = _LOOPBACK_ENVIRONMENT | {
        "HOME": ray_directory,
        "RAY_TMPDIR": ray_directory,
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "XDG_CACHE_HOME": str(cache_directory),
        "PYTHONUSERBASE": site.getuserbase(),
        _WORKER_HOME_VARIABLE: str(home_directory) if is_writable(home_directory) else ray_directory,
    }
    if not is_writable(cache_directory / "vllm") and "VLLM_CACHE_ROOT" not in os.environ:
        environment["VLLM_CACHE_ROOT"] = f"{ray_directory}/vllm"
    return environment


def restore_home() -> None:
    """Reset a worker's HOME to the user's, where Triton, FlashInfer and CUDA cache their compiled kernels."""
    if home_directory := os.environ.get(_WORKER_HOME_VARIABLE):
        os.environ["HOME"] = home_directory

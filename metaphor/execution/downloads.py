"""Background download of the weights of a run's later models, while the earlier models process requests."""

import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from metaphor.models.definitions import LocalModel
from metaphor.models.hub import fetch_model_files
from metaphor.runtime.library_settings import build_child_environment

_POLL_INTERVAL_SECONDS = 0.05


@dataclass
class Download:
    """The download of one model's weights. `model` is None if this machine has nothing to download."""

    model: LocalModel | None = None
    wait_seconds: float = 0.0  # How long the run was blocked on this download.
    # Also set after a failure. The model's worker then retries the download and reports the cause.
    finished: threading.Event = field(default_factory=threading.Event)

    def __post_init__(self) -> None:
        if self.model is None:
            self.finished.set()


@contextmanager
def prefetch_weights(downloads: Sequence[Download]) -> Iterator[None]:
    """Complete the first download with a progress bar, and run the others in order while the block executes."""
    if downloads and (first_download := downloads[0]).model:
        start_time = time.monotonic()
        fetch_model_files(first_download.model, weights=True)
        first_download.wait_seconds = time.monotonic() - start_time
        first_download.finished.set()
    canceled = threading.Event()
    thread = threading.Thread(target=_run_downloads, args=(downloads[1:], canceled), daemon=True)
    thread.start()
    try:
        yield
    finally:
        canceled.set()
        thread.join()


def _run_downloads(downloads: Sequence[Download], canceled: threading.Event) -> None:
    """Run each download in a child process, because the threads of `huggingface_hub` cannot be canceled."""
    for download in downloads:
        if download.model and not canceled.is_set():
            with suppress(OSError), _start_download(download.model) as process:
                while process.poll() is None and not canceled.wait(_POLL_INTERVAL_SECONDS):
                    pass
                if process.returncode is None:
                    _cancel_download(process)
        download.finished.set()


def _start_download(model: LocalModel) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", "-m", __name__, model.model_dump_json(exclude={"engine_options"})]
    devnull = subprocess.DEVNULL
    return subprocess.Popen(command, stdin=devnull, stdout=devnull, stderr=devnull, env=build_child_environment())


def _cancel_download(process: subprocess.Popen[bytes]) -> None:
    """Kill `process` and delete the partial files that it has open. Others may belong to a download on another node."""
    open_paths = []
    with suppress(psutil.Error):
        open_paths = [Path(file.path) for file in psutil.Process(process.pid).open_files()]
    process.kill()
    process.wait()
    for path in open_paths:
        if path.suffix == ".incomplete":
            path.unlink(missing_ok=True)


if __name__ == "__main__":
    fetch_model_files(LocalModel.model_validate_json(sys.argv[1]), weights=True)

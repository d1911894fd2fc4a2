"""Termination of the Ray driver's session, even if the user's process is killed. No other process is affected."""

import os
import shutil
import subprocess
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

import psutil


def kill_processes(processes: Collection[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):  # psutil also raises this if the pid has been reused.
            process.kill()
    psutil.wait_procs(processes, timeout=0.5)


def _kill_session(session_id: int) -> None:
    """Kill by session, which orphaned processes such as vLLM's workers and Ray's agents still belong to."""
    for _ in range(3):  # A process may spawn a child just before it is killed.
        members = set()
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                if os.getsid(process.pid) == session_id and process.status() != psutil.STATUS_ZOMBIE:
                    members |= {process, *process.children(recursive=True)}
        kill_processes(members)


@contextmanager
def reap_session_on_exit(session_id: int, ray_directory: str | None) -> Iterator[None]:
    """Kill the session after the block. If this process dies first, a watchdog does so and removes `ray_directory`."""
    command = [sys.executable, "-P", __file__, str(session_id), *filter(None, [ray_directory])]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as watchdog:
        try:
            yield
        finally:
            _kill_session(session_id)
            watchdog.kill()


if __name__ == "__main__":
    sys.stdin.read()  # Returns when the parent's end of the pipe closes.
    _kill_session(int(sys.argv[1]))
    for path in sys.argv[2:]:
        shutil.rmtree(path, ignore_errors=True)

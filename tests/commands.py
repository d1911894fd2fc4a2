"""Helpers that run the command line in a subprocess, and wait for its effects."""

import os
import subprocess
import sys
import time

import psutil

# This only guards against a hang, so it allows for a slow and busy machine.
HANG_TIMEOUT_SECONDS = 1000


def start_cli(*arguments, cwd=None, **environment):
    """Start `metaphor` in a new session. A variable of `environment` whose value is None is unset."""
    return subprocess.Popen(
        [sys.executable, "-m", "metaphor", *map(str, arguments)],
        cwd=cwd,
        env={name: value for name, value in (os.environ | environment).items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def run_cli(*arguments, timeout_seconds=HANG_TIMEOUT_SECONDS, **options):
    with start_cli(*arguments, **options) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout_seconds)
        finally:
            process.kill()
    return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)


def wait_until(condition, timeout_seconds=HANG_TIMEOUT_SECONDS):
    """Poll `condition`, and return its first truthy result."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"the condition was still false after {timeout_seconds=}")
        time.sleep(0.05)
    return result


def find_running_processes(processes):
    def is_running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(is_running, processes))

"""Run a command, and print its wall time and the peak memory of its process tree.

Memory is the sum of proportional set sizes, in which shared pages count once. This works only on Linux.
"""

import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psutil


def _get_memory_bytes(root: psutil.Process) -> int:
    total = 0
    with suppress(psutil.NoSuchProcess):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
    return total


def measure_process(arguments: Sequence[object], **options: Any) -> tuple[float, float, int]:
    """Run `arguments`, and return the elapsed seconds, peak gigabytes and exit status."""
    start_time, peak = time.perf_counter(), 0
    with psutil.Popen(list(map(str, arguments)), **options) as command:
        while command.poll() is None:
            peak = max(peak, _get_memory_bytes(command))
            # Polling takes CPU time from the command, so poll less often once the model has loaded.
            with suppress(psutil.TimeoutExpired):
                command.wait(0.5 if time.perf_counter() - start_time < 30 else 10)
    return time.perf_counter() - start_time, peak / 1e9, command.returncode


def main() -> None:
    print("{:.1f} s, peak {:.2f} GB, exit status {}".format(*measure_process(sys.argv[1:])))


if __name__ == "__main__":
    main()

"""Count billed calls in a file that the engine appends to and the driver reads.

An API engine runs ahead of its batches, and on Ray in another process. Counting from the stored batches would therefore
miss most calls of a run that is stopped.
"""

import os
from pathlib import Path


def record_billed_call(path: Path, input_tokens: int, output_tokens: int) -> None:
    """Append one call. Raise `FileNotFoundError` once the driver has collected the file."""
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags & ~os.O_CREAT)) as file:
        file.write(f"{input_tokens} {output_tokens}\n".encode())


def collect_billed_calls(path: Path) -> tuple[int, int, int]:
    """Delete the file, and return its totals of calls, input tokens and output tokens."""
    with path.open("rb") as file:
        path.unlink()
        calls = [line.split() for line in file if line.endswith(b"\n")]
    return len(calls), sum(int(call[0]) for call in calls), sum(int(call[1]) for call in calls)

"""Garbage collector settings for processes that this package owns. `benchmarks.garbage_collection` measures them."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# At the default threshold, collections take about a tenth of the import time.
GC_THRESHOLD = 1_000_000


@contextmanager
def tune_gc_for_command() -> Iterator[None]:
    """Reduce collection time in a process that exits after the block. The Python interface must not use this."""
    gc.set_threshold(GC_THRESHOLD)
    try:
        yield
    finally:
        # Freezing skips the collections at exit. Torch imports Triton, which would report frozen objects as leaks.
        if "torch" not in sys.modules:
            gc.freeze()

"""glibc allocator settings for CPU inference. `benchmarks.allocator` measures them."""

import ctypes
import platform

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_RETAINING_OPTIONS = {_M_TRIM_THRESHOLD: 1 << 30, _M_MMAP_MAX: 0}
# After any `mallopt` call, glibc stops adapting its two thresholds. These are the upper limits of that adaptation.
_DEFAULT_OPTIONS = {_M_TRIM_THRESHOLD: 64 << 20, _M_MMAP_THRESHOLD: 32 << 20, _M_MMAP_MAX: 1 << 16}


def keep_freed_memory(*, keep: bool = True) -> None:
    """Retain freed memory, so that a layer reuses the previous layer's pages without page faults.

    With `keep=False`, reset the options and return the retained memory to the operating system.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        for option, value in (_RETAINING_OPTIONS if keep else _DEFAULT_OPTIONS).items():
            libc.mallopt(option, value)
        if not keep:
            libc.malloc_trim(0)

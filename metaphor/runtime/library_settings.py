"""Process-wide settings of third-party libraries. Each context manager restores the caller's values on exit."""

import gc
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from metaphor.runtime.allocator import keep_freed_memory

# Torch would JIT-compile kernels for a few small operations, which is slow and requires a C compiler.
WORKER_ENVIRONMENT = {"TORCH_DISABLE_NATIVE_JIT": "1"}
# Every forward pass has a new shape, and by default oneDNN caches kernels for 1,024 shapes, in almost 1 GB.
KERNEL_CACHE_ENVIRONMENT = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "64"}


@contextmanager
def set_environment_defaults(defaults: Mapping[str, str]) -> Iterator[None]:
    """Set each variable of `defaults` that is unset, for the duration of the block."""
    with ExitStack() as cleanup:
        for name in defaults.keys() - os.environ.keys():
            os.environ[name] = defaults[name]
            cleanup.callback(os.environ.pop, name, None)
        yield


@contextmanager
def silence_library_logs() -> Iterator[None]:
    """Limit Matplotlib and Transformers to errors, without the cost of importing them."""
    # Matplotlib warns about a read-only home directory, although it works without one.
    default_levels = {"matplotlib": logging.NOTSET}
    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        default_levels["transformers"] = logging.WARNING
    # Transformers reads the variable on import, in this process or in a worker.
    with set_environment_defaults({"TRANSFORMERS_VERBOSITY": "error"}), ExitStack() as cleanup:
        for name, default_level in default_levels.items():
            logger = logging.getLogger(name)
            cleanup.callback(logger.setLevel, logger.level or default_level)
            logger.setLevel(logging.ERROR)
        yield


@contextmanager
def clean_up_local_model() -> Iterator[None]:
    """On exit, free the memory of a model loaded in the block, and restore the settings that loading changes."""
    import torch
    from transformers.utils import logging as transformers_logging

    with set_environment_defaults(KERNEL_CACHE_ENVIRONMENT), ExitStack() as cleanup:
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        cleanup.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
        if transformers_logging.is_progress_bar_enabled():
            cleanup.callback(transformers_logging.enable_progress_bar)
        cleanup.callback(keep_freed_memory, keep=False)
        # Freezing lets the collection skip the libraries' objects. `unfreeze` would also undo a freeze by the caller.
        if not gc.get_freeze_count():
            gc.freeze()
            cleanup.callback(gc.unfreeze)
        cleanup.callback(gc.collect)
        yield


def build_child_environment() -> dict[str, str]:
    """Return the environment in which a child `python -P` process imports the same code as this process."""
    return dict(os.environ) | {"PYTHONPATH": os.pathsep.join(directory or "." for directory in sys.path)}

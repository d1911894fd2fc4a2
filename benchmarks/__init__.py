"""Speed and memory benchmarks. Run each from the checkout as `python -m benchmarks.NAME`."""

import os

from metaphor.runtime.library_settings import WORKER_ENVIRONMENT

# Torch reads these variables on import. They select the same kernels here as in a worker.
os.environ.update(WORKER_ENVIRONMENT | dict(os.environ))

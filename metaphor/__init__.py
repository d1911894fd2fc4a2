"""Measure how well language models interpret metaphor."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from metaphor.errors import UserError

__all__ = ["UserError", "audit", "drop", "load", "load_data", "merge", "paraphrase", "rename", "report", "run"]

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

# In a checkout, datasets/ is importable as a namespace package, which Transformers mistakes for Hugging Face Datasets.
_datasets_spec = None if "datasets" in sys.modules else find_spec("datasets")
if (
    _datasets_spec
    and not _datasets_spec.origin
    and str(Path(__file__).parents[1] / "datasets") in (_datasets_spec.submodule_search_locations or ())
):
    sys.modules["datasets"] = None  # type: ignore[assignment]

if TYPE_CHECKING:
    from metaphor.api import audit, drop, load, load_data, merge, paraphrase, rename, report, run
else:

    def __getattr__(name: str) -> object:
        """Import the public functions lazily, to keep the startup of the command line fast."""
        if name not in __all__:
            raise AttributeError(f"module 'metaphor' has no attribute '{name}'")
        from metaphor import api

        return getattr(api, name)

    def __dir__() -> list[str]:
        return __all__

"""The Transformers engine, for a CPU, Apple hardware and CUDA."""

from pathlib import Path

from metaphor.engines.local.backend import Backend
from metaphor.engines.local.engine import LocalEngine
from metaphor.engines.local.transformers.backend_selection import select_backend
from metaphor.engines.local.transformers.model_loader import load_model, should_use_eager_attention
from metaphor.engines.protocol import ReplicaSettings
from metaphor.models.definitions import LocalModel


def open_engine(model: LocalModel, settings: ReplicaSettings) -> LocalEngine:
    def load_backend(model_directory: Path, stop_token_ids: set[int], _context_length: int) -> Backend:
        return select_backend(
            load_model(model_directory, model, settings),
            stop_token_ids,
            allow_tree="attn_implementation" not in model.engine_options,
            is_eager=should_use_eager_attention(model, settings),
            longrope_threshold=model.config.longrope_threshold,
        )

    return LocalEngine(model, settings, load_backend)

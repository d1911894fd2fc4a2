"""The engine registry. A new engine needs a module, and an entry in `LOCAL_ENGINES` or `API_ENGINES`."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from metaphor.config.sweep import ModelEntry
from metaphor.engines.api.cohere import CohereEngine
from metaphor.engines.api.engine import ApiEngine
from metaphor.engines.api.openai import OpenAIEngine
from metaphor.engines.protocol import Engine, ReplicaSettings
from metaphor.engines.specs import EngineSpec, TransformersSpec, VllmSpec
from metaphor.models.definitions import Model

EngineFactory = Callable[[Model, ReplicaSettings], Engine]

# Each key names a module in `engines.local` that defines `open_engine(model, settings)`.
LOCAL_ENGINES = {"transformers": TransformersSpec(), "vllm": VllmSpec(), "classifier": EngineSpec()}

# An API model is named `PROVIDER/NAME`, so a provider must not also be a Hugging Face organization. `openai` is one, so
# that engine is selected by `base_url` instead.
_BASE_URL_ENGINE = "openai"
API_ENGINES: dict[str, type[ApiEngine]] = {"cohere": CohereEngine, _BASE_URL_ENGINE: OpenAIEngine}


def open_engine(model: Model, settings: ReplicaSettings) -> Engine:
    """Load the weights of `model`, or connect to its API."""
    if not model.is_local:
        return API_ENGINES[model.engine](model, settings)
    engine: Engine = import_module(f"{__package__}.local.{model.engine}").open_engine(model, settings)
    return engine


def get_api_provider(entry: ModelEntry) -> str | None:
    """Return the key in `API_ENGINES` for `entry`, or None for a local model."""
    if entry.base_url:
        return _BASE_URL_ENGINE
    provider, separator, _ = entry.model.partition("/")
    has_provider_prefix = separator and provider in API_ENGINES.keys() - {_BASE_URL_ENGINE}
    return provider if has_provider_prefix and not Path(entry.model).is_dir() else None

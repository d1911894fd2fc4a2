"""Read a model's config without loading its weights."""

import math
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    GenerationConfig,
    PreTrainedConfig,
)

from metaphor.errors import UserError
from metaphor.models.definitions import ModelConfig

# Some configs, such as those of T5 and Mamba, set no limit, and XLNet's gives -1.
_DEFAULT_CONTEXT_LENGTH = 4096
# These models' other modalities need additional packages, and Transformers can load the text model alone.
_TEXT_ONLY_MODEL_TYPES = ("gemma3n",)


def read_config(model_directory: Path, trust_remote_code: bool = False) -> PreTrainedConfig:
    config: PreTrainedConfig = AutoConfig.from_pretrained(model_directory, trust_remote_code=trust_remote_code)
    return config


def is_classifier_config(config: PreTrainedConfig) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def get_auto_class_and_config(config: PreTrainedConfig) -> tuple[Any, PreTrainedConfig]:
    """Return the auto class that loads a model with `config` for text input, and the config to pass to it."""
    if is_classifier_config(config):
        return AutoModelForSequenceClassification, config
    if config.is_encoder_decoder:
        return AutoModelForSeq2SeqLM, config
    if config.model_type in _TEXT_ONLY_MODEL_TYPES:
        text_config = config.get_text_config()
        if quantization_config := getattr(config, "quantization_config", None):
            text_config.quantization_config = quantization_config
        return AutoModelForCausalLM, text_config
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForImageTextToText, config
    return AutoModelForCausalLM, config


def summarize_config(model_directory: Path, trust_remote_code: bool = False) -> ModelConfig:
    config: Any = read_config(model_directory, trust_remote_code)
    for name in config.architectures or ():
        # Transformers would silently add a randomly initialized LM head to such a model.
        if name.endswith(("TokenClassification", "MaskedLM", "QuestionAnswering")):
            raise UserError(f"it is a {name}, which does not generate text")
    auto_class, load_config = get_auto_class_and_config(config)
    with torch.device("meta"):
        model = auto_class.from_config(load_config, trust_remote_code=trust_remote_code)
    text_config = config.get_text_config()
    quantization_config = getattr(config, "quantization_config", None) or getattr(
        text_config, "quantization_config", None
    )
    intermediate_size = getattr(text_config, "intermediate_size", None)
    head_count = getattr(text_config, "num_attention_heads", None)
    max_positions = max(getattr(text_config, "max_position_embeddings", None) or 0, 0) or _DEFAULT_CONTEXT_LENGTH
    return ModelConfig(
        model_type=config.model_type,
        is_classifier=is_classifier_config(config),
        classes=tuple(name for _, name in sorted(config.id2label.items()) if is_classifier_config(config)),
        parameters=model.num_parameters(),
        attention_heads=head_count,
        key_value_heads=getattr(text_config, "num_key_value_heads", head_count),
        context_length=max_positions - _get_position_offset(model),
        is_encoder_decoder=bool(config.is_encoder_decoder),
        rigid_architecture=None if model.is_backend_compatible() else type(model).__name__,
        intermediate_size=math.gcd(*intermediate_size) if isinstance(intermediate_size, list) else intermediate_size,
        quantisation=_get_quantization_method(quantization_config) if quantization_config else None,
        has_text_config=text_config is not config,
        longrope_threshold=_get_longrope_threshold(text_config, max_positions),
    )


def _get_quantization_method(quantization_config: dict[str, Any]) -> str:
    """Older ModelOpt and bitsandbytes checkpoints have no `quant_method`."""
    default = quantization_config.get("producer", {}).get("name", "bitsandbytes")
    return str(quantization_config.get("quant_method", default)).lower()


def _get_longrope_threshold(config: PreTrainedConfig, context_length: int) -> int | None:
    """Return the length above which RoPE's factors change, or None if they are constant within `context_length`.

    Dynamic RoPE rescales only above `max_position_embeddings`, which is `context_length`, so it has no threshold.
    """
    parameters = getattr(config, "rope_parameters", None) or {}
    for layer_parameters in (parameters, *parameters.values()):  # They can be keyed by layer type.
        if isinstance(layer_parameters, dict) and layer_parameters.get("rope_type") in ("longrope", "su"):
            default = getattr(config, "original_max_position_embeddings", context_length)
            threshold = int(layer_parameters.get("original_max_position_embeddings", default))
            return threshold if threshold < context_length else None
    return None


def _get_position_offset(model: Any) -> int:
    """Return the first position id. RoBERTa models start at `padding_idx` + 1, which shortens the context."""
    embeddings = (layer for name, layer in model.named_modules() if name.endswith("embeddings.position_embeddings"))
    padding_index = getattr(next(embeddings, None), "padding_idx", None)
    return 0 if padding_index is None else int(padding_index) + 1


def read_eos_token_ids(model_directory: Path, trust_remote_code: bool) -> set[int]:
    """Return the ids of the tokens that end a response. The rest of the generation config is ignored."""
    if (model_directory / "generation_config.json").is_file():
        generation_config = GenerationConfig.from_pretrained(model_directory)
    else:
        generation_config = GenerationConfig.from_model_config(read_config(model_directory, trust_remote_code))
    eos_token_ids = generation_config.eos_token_id
    return {eos_token_ids} if isinstance(eos_token_ids, int) else set(eos_token_ids or ())

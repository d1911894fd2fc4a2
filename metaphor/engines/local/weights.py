"""Load a model's weights with Transformers, and apply its PEFT adapter if it has one."""

import warnings
from pathlib import Path
from typing import Any

import torch
from transformers.utils import logging

from metaphor.errors import UserError
from metaphor.models.config import get_auto_class_and_config, read_config
from metaphor.models.definitions import LocalModel
from metaphor.models.hub import fetch_files
from metaphor.models.tokenizer import load_hf_tokenizer


def load_weights(model_directory: Path, definition: LocalModel, **options: Any) -> Any:
    """Load the checkpoint in `model_directory`, passing `options` to `from_pretrained`."""
    logging.disable_progress_bar()
    config = read_config(model_directory, definition.trust_remote_code)
    auto_class, model_config = get_auto_class_and_config(config)
    model, loading_info = auto_class.from_pretrained(
        model_directory,
        dtype=getattr(torch, definition.dtype),
        output_loading_info=True,
        trust_remote_code=definition.trust_remote_code,
        **({} if model_config is config else {"config": model_config}) | options,
    )
    # Transformers initializes missing weights randomly, and only warns.
    if missing_keys := sorted(loading_info["missing_keys"]):
        raise UserError(
            f"{definition.source} is missing {len(missing_keys)} of its tensors, such as {missing_keys[0]}."
        )
    if any("lora_" in name for name in loading_info["unexpected_keys"]):
        raise UserError(
            f"{definition.source} contains unmerged PEFT adapter weights, which would be ignored. Save the adapter "
            "with `save_pretrained`, or save the result of `merge_and_unload()`."
        )
    return _apply_adapter(model, model_directory, definition) if definition.base else model


def is_quantized(model: Any) -> bool:
    return getattr(model, "hf_quantizer", None) is not None


def _get_saved_vocabulary_size(model: Any, adapter_weights: dict[str, torch.Tensor]) -> int | None:
    """Return the row count of the embeddings that an adapter was saved with, which need not be its tokenizer's size."""
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    keys = (
        f"base_model.model.{name}.{suffix}"
        for name, layer in model.named_modules()
        if layer in layers
        for suffix in ("weight", "base_layer.weight", "token_adapter.base_layer.weight")
    )
    return next((len(adapter_weights[key]) for key in keys if key in adapter_weights), None)


def _apply_adapter(model: Any, model_directory: Path, definition: LocalModel) -> Any:
    """Merge the adapter into `model`. With a quantized `model` it stays unmerged, since rounding would erase it."""
    from peft import PeftModel, get_peft_model_state_dict, load_peft_weights

    source = definition.source
    adapter_directory = fetch_files(source, definition.is_folder, definition.revision, weights=True)
    saved_weights = load_peft_weights(str(adapter_directory), "cpu")
    vocabulary_size = _get_saved_vocabulary_size(model, saved_weights)
    if not vocabulary_size and (adapter_directory / "tokenizer_config.json").is_file():
        token_count = len(load_hf_tokenizer(model_directory, definition.trust_remote_code))
        vocabulary_size = max(token_count, model.get_input_embeddings().num_embeddings)
    if vocabulary_size and vocabulary_size != model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(vocabulary_size, mean_resizing=False)  # The adapter has the new rows.
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        peft_model = PeftModel.from_pretrained(model, adapter_directory, torch_device="cpu")
    # PEFT only warns if a target layer has no saved weights, and leaves that layer unadapted.
    if any("missing adapter keys" in str(warning.message) for warning in caught_warnings):
        raise UserError(f"{source} is missing weights for some of its target layers. Check its `base_model`.")
    # It also drops the weights of a layer that is absent from the base model.
    loaded_weights = get_peft_model_state_dict(peft_model, save_embedding_layers=False)
    if sum("lora_" in name for name in saved_weights) > sum("lora_" in name for name in loaded_weights):
        raise UserError(f"{source} has weights for layers that are not in its base model. Check its `base_model`.")
    if is_quantized(model):
        return peft_model.get_base_model()
    embeddings = model.get_input_embeddings(), model.get_output_embeddings()
    if any(type(layer).__module__.startswith("peft.") for layer in embeddings):
        # Untie the embeddings, or merging into one would also change the other.
        for base_layer in (layer.get_base_layer() for layer in embeddings if hasattr(layer, "get_base_layer")):
            base_layer.weight = torch.nn.Parameter(base_layer.weight.detach().clone())
        model.config.tie_word_embeddings = False
    return peft_model.merge_and_unload()

"""Load a model's weights, and optimize its layers for this machine."""

import os
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch

from metaphor.engines.local.transformers.fused_layers import fuse_layers, pack_linear_layers
from metaphor.engines.local.transformers.logits import Float32Logits
from metaphor.engines.local.weights import is_quantized, load_weights
from metaphor.engines.protocol import ReplicaSettings
from metaphor.models.definitions import LocalModel
from metaphor.runtime import hardware
from metaphor.runtime.allocator import keep_freed_memory
from metaphor.runtime.library_settings import KERNEL_CACHE_ENVIRONMENT

_PASSES_PER_GRAPH_CACHE = 64
# Eager attention rounds its scores to the model's dtype, which would ruin large scores, such as Qwen2's.
_EAGER_MODEL_TYPES = ("bart", "llama", "t5")


def should_use_eager_attention(definition: LocalModel, settings: ReplicaSettings) -> bool:
    """Eager attention is faster than the fused kernel on a CPU with native bfloat16."""
    return (
        definition.config.model_type in _EAGER_MODEL_TYPES
        and definition.dtype == "bfloat16"
        and hardware.get_device(settings.force_cpu).type == "cpu"
        and hardware.has_cpu_bfloat16()
    )


def load_model(model_directory: Path, definition: LocalModel, settings: ReplicaSettings) -> Any:
    torch.set_num_threads(min(torch.get_num_threads(), settings.cpu_count or torch.get_num_threads()))
    for name, value in KERNEL_CACHE_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    # Torch prefers cuDNN's attention on recent GPUs, and that makes a new plan for every shape.
    torch.backends.cuda.enable_cudnn_sdp(False)
    device = hardware.get_device(settings.force_cpu)
    options: dict[str, Any] = {
        "attn_implementation": "eager" if should_use_eager_attention(definition, settings) else None
    }
    if definition.config.quantisation or "quantization_config" in definition.engine_options:
        options["device_map"] = device  # Quantized weights cannot always be moved once they are loaded.
    options |= definition.engine_options
    model = load_weights(model_directory, definition, **options).eval()
    if "device_map" not in options:
        model = model.to(device)
    head_name, head = _find_output_layer(model)
    should_optimize = "device_map" not in options and not is_quantized(model) and not definition.trust_remote_code
    is_tied = head.weight is model.get_input_embeddings().weight
    copy_weights = should_optimize and head.weight.is_cpu and not is_tied
    model.float32_logits = Float32Logits(head, copy_weights=copy_weights)
    if should_optimize:
        fuse_layers(model)
        pack_linear_layers(model)
    if not is_quantized(model) or (type(head) is torch.nn.Linear and head is model.get_output_embeddings()):
        model.get_submodule(head_name).register_forward_hook(model.float32_logits)
    if device.type == "cpu":
        keep_freed_memory()
    if device.type == "mps":
        model.register_forward_hook(partial(_clear_graph_cache, count(1)))
    return model


def _clear_graph_cache(pass_counter: Iterator[int], *_: Any) -> None:
    """Apple's GPUs keep a compiled graph for every shape, until the cache is cleared."""
    if next(pass_counter) % _PASSES_PER_GRAPH_CACHE == 0:
        torch.mps.empty_cache()


def _find_output_layer(model: Any) -> tuple[str, Any]:
    """Return the name and the layer that computes the logits. In a classifier, that is the last linear layer."""
    head = model.get_output_embeddings()
    layers = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)]
    return next(((name, layer) for name, layer in layers if layer is head), layers[-1])

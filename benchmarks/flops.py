"""The model FLOPs of a workload, and this machine's peak matrix-multiplication rate."""

import time
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from metaphor.engines.local.prefix_tree import count_tree_nodes
from metaphor.engines.local.transformers.fused_layers import pack_linear_layers
from metaphor.models.config import get_auto_class_and_config, read_config
from metaphor.runtime import hardware


def count_model_flops(model_directory: Path, prompts: Sequence[list[int]], generated_counts: Sequence[int]) -> float:
    """Count two FLOPs per weight for each node of one prefix tree over `prompts` and for each generated token.

    Attention is excluded, and the last feed-forward layer counts only where a token is generated.
    """
    config = read_config(model_directory)
    with torch.device("meta"):
        model = get_auto_class_and_config(config)[0].from_config(config)
    layers = next(child for child in model.get_decoder().children() if isinstance(child, nn.ModuleList))
    layer_weights, last_mlp_weights = (
        sum(weights.numel() for weights in part.parameters()) for part in (layers, layers[-1].mlp)
    )
    # The last token of a response is never an input.
    input_token_count = count_tree_nodes(prompts) + sum(generated_counts) - len(generated_counts)
    return 2.0 * (
        (layer_weights - last_mlp_weights) * input_token_count
        + (last_mlp_weights + model.get_output_embeddings().weight.numel()) * sum(generated_counts)
    )


@torch.inference_mode()
def measure_matmul_flops(dtype: str) -> float:
    """Return the highest FLOP/s of several large matrix products in `dtype`, with plain and packed weights."""
    device, best = hardware.get_device(), 0.0
    for size in (4096, 8192) if device.type == "cuda" else (1024, 2048):
        layer = nn.Sequential(nn.Linear(size, size, bias=False, device=device, dtype=getattr(torch, dtype)))
        inputs = torch.randn(size, size, device=device, dtype=getattr(torch, dtype))
        for is_packed in (False, True):
            if is_packed:
                pack_linear_layers(layer)
            for _ in range(20):
                start_time = time.perf_counter()
                layer(inputs)[0, 0].item()
                best = max(best, 2 * size**3 / (time.perf_counter() - start_time))
    return best

"""Select LongRoPE's factors by each request's length, as `generate` does. vLLM selects them once, by max_model_len."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from metaphor.engines.local.backend import Completion, TokenRequest


class RopeWorkerExtension:
    """Mixed into vLLM's worker class by `worker_extension_cls`."""

    def set_long_rope(self: Any, use_long_rope: bool) -> None:
        for module in self.get_model().modules():
            if hasattr(module, "use_long_rope"):  # This is vLLM's own rotary embedding.
                module.use_long_rope = use_long_rope
            elif hasattr(module, "max_seq_len_cached"):  # This is Transformers', which vLLM runs for Phi-3 and others.
                _set_inverse_frequencies(module, use_long_rope)


@torch.inference_mode()
def _set_inverse_frequencies(module: Any, use_long_rope: bool) -> None:
    parameters = module.config.rope_parameters
    by_layer_type = parameters if isinstance(module.rope_type, dict) else {None: parameters}
    for layer_type, layer_parameters in by_layer_type.items():
        buffer = getattr(module, f"{layer_type}_inv_freq" if layer_type else "inv_freq", None)
        if buffer is not None and layer_parameters["rope_type"] == "longrope":
            length = layer_parameters["original_max_position_embeddings"] + (1 if use_long_rope else 0)
            buffer.copy_(ROPE_INIT_FUNCTIONS["longrope"](module.config, None, seq_len=length, layer_type=layer_type)[0])


# CUDA graphs and compiled code would capture the value that `use_long_rope` has at start-up.
ROPE_SWITCHING_OPTIONS = {"enforce_eager": True, "worker_extension_cls": f"{__name__}.{RopeWorkerExtension.__name__}"}


def generate_by_length(
    generate: Callable[[Sequence[TokenRequest], bool], list[Completion]],
    requests: Sequence[TokenRequest],
    threshold: int,
    stop_token_ids: Sequence[int],
) -> list[Completion]:
    """Decode with the short factors up to `threshold` positions, and recompute longer sequences with the long ones.

    `generate` takes the requests and whether to use the long factors.
    """
    completions = [Completion() for _ in requests]
    short_requests = {
        index: replace(request, max_tokens=min(request.max_tokens, threshold + 1 - len(request.token_ids)))
        for index, request in enumerate(requests)
        if len(request.token_ids) <= threshold
    }
    for index, completion in zip(short_requests, generate(list(short_requests.values()), False), strict=True):
        completions[index] = completion
    long_requests = {
        index: replace(
            request,
            token_ids=request.token_ids + completion.token_ids,
            max_tokens=request.max_tokens - len(completion.token_ids),
            seed=request.seed + len(completion.token_ids),  # The same seed would repeat the first tokens' noise.
        )
        for index, (request, completion) in enumerate(zip(requests, completions, strict=True))
        if len(completion.token_ids) < request.max_tokens and set(completion.token_ids).isdisjoint(stop_token_ids)
    }
    for index, suffix in zip(long_requests, generate(list(long_requests.values()), True), strict=True):
        prefix = completions[index]
        completions[index] = Completion(
            prefix.token_ids + suffix.token_ids,
            prefix.logprobs or suffix.logprobs,
            prefix.has_overflow or suffix.has_overflow,
        )
    return completions

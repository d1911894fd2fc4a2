"""Select the fastest backend that reproduces a model's plain forward pass."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from metaphor.engines.local.backend import Backend, Completion, TokenRequest
from metaphor.engines.local.scoring import score_stepwise
from metaphor.engines.local.transformers.attention import UnsupportedModelError
from metaphor.engines.local.transformers.forking_backend import ForkingBackend
from metaphor.engines.local.transformers.gathered_attention import GatheredAttention
from metaphor.engines.local.transformers.generate_backend import GenerateBackend
from metaphor.engines.local.transformers.overrides import select_logit_rows
from metaphor.engines.local.transformers.tree_backend import TreeBackend
from metaphor.models.tokenizer import TokenIds, TokenizedScoringRequest

log = logging.getLogger(__name__)

# These prompts fork at three depths, and have equal lengths so that the reference needs no padding.
_PROBE_PROMPTS = [[5, 6, 7, 8, 9, 10], [5, 6, 7, 8, 9, 11], [5, 6, 7, 12, 13, 14], [5, 6, 15, 16, 17, 18]]
_PROBE_TOKEN_COUNT = 64
# The error of the log probabilities may be this fraction of their standard deviation.
_FLOAT32_TOLERANCE, _HALF_PRECISION_TOLERANCE = 1e-3, 0.15


class LengthRouter:
    """Send sequences longer than `max_length` to `long_backend`, which gives each pass sequences of one length."""

    def __init__(self, short_backend: Backend, long_backend: Backend, max_length: int) -> None:
        self.short_backend, self._long_backend, self._max_length = short_backend, long_backend, max_length

    def generate_tokens(self, requests: Sequence[TokenRequest]) -> list[Completion]:
        backends = [
            self._long_backend
            if len(request.token_ids) + request.max_tokens - 1 > self._max_length
            else self.short_backend
            for request in requests
        ]
        completions = {
            backend: iter(
                backend.generate_tokens(
                    [request for request, target in zip(requests, backends, strict=True) if target is backend]
                )
            )
            for backend in dict.fromkeys(backends)
        }
        return [next(completions[backend]) for backend in backends]

    def score_continuations(self, prompts: Sequence[TokenizedScoringRequest]) -> list[dict[TokenIds, float]]:
        return score_stepwise(self.generate_tokens, prompts)

    def close(self) -> None:
        self.short_backend.close()
        self._long_backend.close()


def select_backend(
    model: Any, stop_token_ids: set[int], *, allow_tree: bool, is_eager: bool, longrope_threshold: int | None
) -> Backend:
    """Return the first backend that passes the equality check, or else plain `generate`."""
    backend: Backend
    backend = fallback = GenerateBackend(model, stop_token_ids)
    if model.config.is_encoder_decoder:
        return fallback
    for rank, make_backend in enumerate(_get_candidates(allow_tree=allow_tree, is_eager=is_eager)):
        try:
            _validate_backend(candidate := make_backend(model, stop_token_ids), model)
        except Exception as error:  # A model's own code can reject the tree's inputs in any way.
            log.debug("%s cannot use backend candidate %s: %r", type(model).__name__, rank, error)
        else:
            backend = candidate
            break
    # Beyond these lengths a token's output depends on its forward pass: LongRoPE selects its factors by the largest
    # position in the pass, and Llama 4 scales each query by its index in the pass.
    config = model.config.get_text_config()
    max_length = config.floor_scale - 1 if getattr(config, "attn_temperature_tuning", False) else longrope_threshold
    return LengthRouter(backend, fallback, max_length) if max_length else backend


def _get_candidates(*, allow_tree: bool, is_eager: bool) -> Iterator[Callable[[Any, set[int]], Backend]]:
    if allow_tree:
        yield partial(TreeBackend, make_step=partial(GatheredAttention, is_eager=is_eager))
    yield ForkingBackend
    yield partial(ForkingBackend, max_step_tokens=1)  # Mamba ignores its cached state when it is given several tokens.


@torch.inference_mode()
def _validate_backend(backend: Backend, model: Any) -> None:
    """Raise `UnsupportedModelError` if `backend` and a plain forward pass of `model` give different logits."""
    prompts = torch.tensor(_PROBE_PROMPTS, device=model.device)
    with select_logit_rows(model, torch.arange(len(prompts), device=model.device), -1):
        logprobs = model(input_ids=prompts, use_cache=False).logits[0].float().log_softmax(-1).cpu()
    token_ids = logprobs.mean(0).topk(min(_PROBE_TOKEN_COUNT, logprobs.shape[-1])).indices
    completions = backend.generate_tokens(
        [TokenRequest(prompt, logprob_token_ids=tuple(token_ids.tolist())) for prompt in _PROBE_PROMPTS]
    )
    errors = torch.tensor([completion.logprobs for completion in completions]) - logprobs[:, token_ids]
    # In half precision, rounding can change an expert router's choice, so one prompt may deviate.
    is_float32 = model.dtype == torch.float32
    error = (
        errors.square().mean(-1).sqrt().sort().values[-1 if is_float32 else -2] / logprobs.nan_to_num(neginf=-100).std()
    )
    if not error <= (_FLOAT32_TOLERANCE if is_float32 else _HALF_PRECISION_TOLERANCE):
        raise UnsupportedModelError(f"its log probabilities differ from a plain forward pass by {error:.2g} SD")

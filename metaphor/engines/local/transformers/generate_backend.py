"""Run plain batched `generate`, for encoder-decoders and for the decoders that cannot share prefixes."""

from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from metaphor.engines.local.backend import Completion, TokenRequest
from metaphor.engines.local.transformers.base_backend import MAX_BATCH_TOKENS, TransformersBackend
from metaphor.engines.local.transformers.sampling import Sampler
from metaphor.engines.local.transformers.teacher_forcing import pad_right, score_by_teacher_forcing
from metaphor.models.tokenizer import TokenIds, TokenizedScoringRequest


class _ForceSampledToken(LogitsProcessor):
    """Mask every token but the one that `sampler` draws, so that `generate` selects it."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Any:
        rows = list(filter(self._sampler.is_unfinished, range(len(scores))))
        self._sampler.append_tokens(rows, scores[rows])
        tokens = torch.tensor([completion.token_ids[-1:] for completion in self._sampler.completions])
        return torch.full_like(scores, -torch.inf).scatter(1, tokens.to(scores.device), 0.0)


class GenerateBackend(TransformersBackend):
    def __init__(self, model: Any, stop_token_ids: set[int]) -> None:
        super().__init__(model, stop_token_ids)
        # The config is new, so that none of the model's own penalties apply.
        model.generation_config = GenerationConfig(
            do_sample=False,
            eos_token_id=sorted(stop_token_ids) or None,
            pad_token_id=min(stop_token_ids, default=0),
            bos_token_id=model.generation_config.bos_token_id,
            decoder_start_token_id=model.generation_config.decoder_start_token_id,
        )

    @torch.inference_mode()
    def score_continuations(self, prompts: Sequence[TokenizedScoringRequest]) -> list[dict[TokenIds, float]]:
        return score_by_teacher_forcing(self._model, prompts)

    def _split_groups(self, requests: Sequence[TokenRequest]) -> Iterator[list[int]]:
        if self._model.config.model_type == "rwkv":  # Transformers' RWKV mixes the rows of a batch while decoding.
            return ([row] for row in range(len(requests)))
        batch_sequences = batch_similar_lengths if self._model.config.is_encoder_decoder else batch_equal_lengths
        return batch_sequences([request.token_ids for request in requests])

    def _generate_group(self, requests: Sequence[TokenRequest]) -> list[Completion]:
        sampler = Sampler(requests, self._stop_token_ids)
        tokens, attention_mask = pad_right([request.token_ids for request in requests], self._device)
        self._model.float32_logits.request_tokens(sampler.get_logprob_token_ids(range(len(requests))))
        self._model.generate(
            tokens,
            attention_mask=attention_mask,
            logits_processor=LogitsProcessorList([_ForceSampledToken(sampler)]),
            max_new_tokens=max(request.max_tokens for request in requests),
        )
        return sampler.completions


def batch_equal_lengths(sequences: Sequence[list[int]]) -> Iterator[list[int]]:
    """Yield the indices of batches that need no padding, which some recurrent models would read as text."""
    rows_by_length: dict[int, list[int]] = {}
    for row, tokens in enumerate(sequences):
        rows_by_length.setdefault(len(tokens), []).append(row)
    for length, rows in rows_by_length.items():
        yield from map(list, batched(rows, max(1, MAX_BATCH_TOKENS // length), strict=False))


def batch_similar_lengths(sequences: Sequence[list[int]]) -> Iterator[list[int]]:
    """Yield the indices of batches to pad. An encoder masks padding exactly, and full batches decode faster."""
    rows = sorted(range(len(sequences)), key=lambda row: len(sequences[row]))
    while rows:
        batch_size = max(1, MAX_BATCH_TOKENS // len(sequences[rows[-1]]))
        yield rows[-batch_size:]
        del rows[-batch_size:]

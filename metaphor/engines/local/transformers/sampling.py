"""Sample the tokens of each completion from its request's own random stream."""

import random
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from itertools import islice

import torch

from metaphor.engines.local.backend import Completion, TokenRequest

# This many logits are processed at once. A CPU keeps them in its cache, and a GPU synchronizes rarely.
_CPU_CHUNK_LOGITS, _GPU_CHUNK_LOGITS = 3 << 19, 1 << 26


class Sampler:
    """The completions of a group of requests, which grow one token at a time."""

    def __init__(self, requests: Sequence[TokenRequest], stop_token_ids: Collection[int]) -> None:
        self._requests = requests
        self._stop_token_ids = stop_token_ids
        self._get_generator = cache(lambda row: random.Random(requests[row].seed))  # Seeding is slow.
        self.completions = [Completion() for _ in requests]

    def is_unfinished(self, row: int) -> bool:
        tokens = self.completions[row].token_ids
        return not tokens or (len(tokens) < self._requests[row].max_tokens and tokens[-1] not in self._stop_token_ids)

    def get_logprob_token_ids(self, rows: Iterable[int]) -> list[tuple[int, ...]]:
        """Return the tokens whose log probability the next step must record for each of `rows`."""
        return [() if self.completions[row].token_ids else self._requests[row].logprob_token_ids for row in rows]

    def append_tokens(self, rows: Sequence[int], logits: torch.Tensor) -> None:
        """Append to the completion of each of `rows` a token sampled from its row of `logits`."""
        chunk_size = max(1, (_CPU_CHUNK_LOGITS if logits.is_cpu else _GPU_CHUNK_LOGITS) // logits.shape[-1])
        for start in range(0, len(rows), chunk_size):
            chunk, scores = rows[start : start + chunk_size], logits[start : start + chunk_size].float()
            self._record_first_logprobs(chunk, scores)
            max_scores, argmax_tokens = scores.max(-1)
            tokens = self._sample_tokens(chunk, scores, argmax_tokens).tolist()
            for row, token, is_finite in zip(chunk, tokens, max_scores.isfinite().tolist(), strict=True):
                self.completions[row].token_ids.append(token)
                self.completions[row].has_overflow |= not is_finite

    def _record_first_logprobs(self, rows: Sequence[int], scores: torch.Tensor) -> None:
        token_ids = {index: tokens for index, tokens in enumerate(self.get_logprob_token_ids(rows)) if tokens}
        if flat_indices := [index * scores.shape[-1] + token for index in token_ids for token in token_ids[index]]:
            logprobs = iter(scores.log_softmax(-1).flatten()[flat_indices].tolist())
            for index, tokens in token_ids.items():
                self.completions[rows[index]].logprobs = list(islice(logprobs, len(tokens)))

    def _sample_tokens(self, rows: Sequence[int], scores: torch.Tensor, argmax_tokens: torch.Tensor) -> torch.Tensor:
        if not any(self._requests[row].temperature for row in rows):
            return argmax_tokens
        temperatures = torch.tensor([[self._requests[row].temperature] for row in rows], device=scores.device)
        cumulative = (scores / temperatures).softmax(-1).cumsum(-1)
        # A draw is above 0 and at most the total, so a token of zero probability is never drawn.
        draws = torch.tensor([[1 - self._get_generator(row).random()] for row in rows], device=scores.device)
        sampled_tokens = torch.searchsorted(cumulative, draws * cumulative[:, -1:]).clamp(max=scores.shape[-1] - 1)
        return sampled_tokens.flatten().where(temperatures.flatten() > 0, argmax_tokens)

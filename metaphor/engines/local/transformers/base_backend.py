"""Define what the Transformers backends share: splitting requests into groups, and scoring by single steps."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from metaphor.engines.local.backend import Completion, TokenRequest
from metaphor.engines.local.scoring import score_stepwise
from metaphor.models.tokenizer import TokenIds, TokenizedScoringRequest

# A padded or equal-length forward pass has about this many tokens.
MAX_BATCH_TOKENS = 4096
# A forward pass keeps the logits of about this many positions. In float32, each can take a megabyte.
MAX_LOGIT_ROWS = 1024
_CPU_CACHE_BYTES = 3 << 30


class TransformersBackend(ABC):
    def __init__(self, model: Any, stop_token_ids: set[int]) -> None:
        self._model, self._stop_token_ids = model, stop_token_ids
        self._device: torch.device = model.get_input_embeddings().weight.device

    @abstractmethod
    def _split_groups(self, requests: Sequence[TokenRequest]) -> Iterator[list[int]]:
        """Yield the indices of the requests that run together."""

    @abstractmethod
    def _generate_group(self, requests: Sequence[TokenRequest]) -> list[Completion]:
        """Generate for one group of requests, in the order that `_split_groups` gave them."""

    @torch.inference_mode()
    def generate_tokens(self, requests: Sequence[TokenRequest]) -> list[Completion]:
        completions: dict[int, Completion] = {}
        for rows in self._split_groups(requests):
            completions.update(zip(rows, self._generate_group([requests[row] for row in rows]), strict=True))
        return [completions[row] for row in range(len(requests))]

    def score_continuations(self, prompts: Sequence[TokenizedScoringRequest]) -> list[dict[TokenIds, float]]:
        return score_stepwise(self.generate_tokens, prompts)

    def close(self) -> None:
        vars(self).clear()  # Several attributes refer to the weights or to caches.

    def _get_cache_budget(self) -> int:
        """Return the bytes that the cache of one group may occupy."""
        return torch.cuda.mem_get_info()[0] // 2 if self._device.type == "cuda" else _CPU_CACHE_BYTES

"""Share prefixes for recurrent and hybrid models, by forking the model's own cache.

All sequences of a group advance together, position by position. The batch has one row for each distinct prefix, so
each shared token is computed once, and no padding enters a recurrent state.
"""

from collections.abc import Iterator, Sequence
from inspect import signature
from itertools import batched
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from transformers import Cache

from metaphor.engines.local.backend import Completion, TokenRequest
from metaphor.engines.local.prefix_tree import get_shared_lengths
from metaphor.engines.local.transformers.attention import UnsupportedModelError
from metaphor.engines.local.transformers.base_backend import MAX_BATCH_TOKENS, MAX_LOGIT_ROWS, TransformersBackend
from metaphor.engines.local.transformers.overrides import select_logit_rows
from metaphor.engines.local.transformers.sampling import Sampler

# More rows would not make a CPU's matrix products faster, and would push the states out of its cache.
_MAX_CPU_ROWS = 512


class ForkingBackend(TransformersBackend):
    def __init__(self, model: Any, stop_token_ids: set[int], *, max_step_tokens: int = MAX_BATCH_TOKENS) -> None:
        """Raise `UnsupportedModelError` unless `model` returns its state as a Transformers `Cache`."""
        super().__init__(model, stop_token_ids)
        self._max_step_tokens = max_step_tokens  # This limits the steps that continue from a cache.
        self._takes_positions = "position_ids" in signature(model.forward).parameters
        with torch.inference_mode():
            _, caches = self._run_step([[0]], 0, [0], {})
            self._state_bytes = _count_cache_bytes(caches)
            _, caches = self._run_step([[0]], 1, [0], caches)
            self._token_bytes = _count_cache_bytes(caches) - self._state_bytes
        self._cache_budget = self._get_cache_budget() // 2  # Forking copies the cache.

    def _split_groups(self, requests: Sequence[TokenRequest]) -> Iterator[list[int]]:
        max_length = max(len(request.token_ids) + request.max_tokens for request in requests)
        row_count = self._cache_budget // (self._state_bytes + max_length * self._token_bytes)
        row_count = max(1, min(row_count, _MAX_CPU_ROWS if self._device.type == "cpu" else MAX_LOGIT_ROWS))
        return map(
            list,
            batched(sorted(range(len(requests)), key=lambda row: requests[row].token_ids), row_count, strict=False),
        )

    def _generate_group(self, requests: Sequence[TokenRequest]) -> list[Completion]:
        sampler, sequences = Sampler(requests, self._stop_token_ids), [list(request.token_ids) for request in requests]
        fork_positions = list(get_shared_lengths(sequences))
        cache_rows = dict.fromkeys(range(len(requests)), 0)  # This maps each unfinished request to its batch row.
        position, row_count, caches = 0, 1, dict[str, Cache]()
        while cache_rows:
            # A step ends where a sequence needs logits, or where two sequences that share a row diverge.
            ends = [len(sequences[index]) for index in cache_rows]
            ends += [fork_positions[index] for index in cache_rows if fork_positions[index] > position]
            end = min(
                position + max(1, (self._max_step_tokens if caches else MAX_BATCH_TOKENS) // len(cache_rows)), *ends
            )
            branches: dict[tuple[int, tuple[int, ...]], int] = {}
            cache_rows = {
                index: branches.setdefault((row, tuple(sequences[index][position:end])), len(branches))
                for index, row in cache_rows.items()
            }
            if (parent_rows := [row for row, _ in branches]) != list(range(row_count)):
                for cache in caches.values():
                    cache.reorder_cache(torch.tensor(parent_rows, device=self._device))  # type: ignore[arg-type]
            sampled = [index for index in cache_rows if len(sequences[index]) == end]
            logit_rows = [cache_rows[index] for index in sampled]
            self._model.float32_logits.request_tokens(sampler.get_logprob_token_ids(sampled))
            logits, caches = self._run_step([tokens for _, tokens in branches], position, logit_rows, caches)
            sampler.append_tokens(sampled, logits)
            for index in sampled:
                sequences[index].append(sampler.completions[index].token_ids[-1])
                if not sampler.is_unfinished(index):
                    del cache_rows[index]
            position, row_count = end, len(branches)
        return sampler.completions

    def _run_step(
        self, tokens: Sequence[Sequence[int]], position: int, logit_rows: list[int], caches: dict[str, Cache]
    ) -> tuple[torch.Tensor, dict[str, Cache]]:
        """Return the last position's logits for `logit_rows`, and the cache under the name that the model gives it."""
        inputs = {"input_ids": torch.tensor(tokens, device=self._device)}
        if self._takes_positions:
            positions = torch.arange(position, position + len(tokens[0]), device=self._device)
            inputs["position_ids"] = positions.expand(len(tokens), -1)
        with select_logit_rows(self._model, torch.tensor(logit_rows, dtype=torch.long, device=self._device), -1):
            outputs = self._model(**inputs, **caches, use_cache=True)
        if not (caches := {name: value for name, value in outputs.items() if isinstance(value, Cache)}):
            raise UnsupportedModelError("it does not return a Cache")
        return outputs.logits[0], caches


def _count_cache_bytes(caches: dict[str, Cache]) -> int:
    attributes = tree_leaves([vars(layer) for cache in caches.values() for layer in cache.layers])
    return sum(attribute.nbytes for attribute in attributes if torch.is_tensor(attribute))

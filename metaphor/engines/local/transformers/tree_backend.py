"""Run a batch as one prefix tree, so that there is no padding and each shared token is computed once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from metaphor.engines.local.backend import Completion, TokenRequest
from metaphor.engines.local.prefix_tree import Indices, PrefixTree, get_shared_lengths
from metaphor.engines.local.scoring import map_next_tokens, score_stepwise
from metaphor.engines.local.transformers.attention import (
    TREE_ATTENTION,
    AttentionOptions,
    AttentionStep,
    KVCache,
    UnsupportedModelError,
    copy_kv_cache,
    use_attention_step,
)
from metaphor.engines.local.transformers.base_backend import MAX_LOGIT_ROWS, TransformersBackend
from metaphor.engines.local.transformers.overrides import override_attribute
from metaphor.engines.local.transformers.sampling import Sampler
from metaphor.models.tokenizer import TokenIds, TokenizedScoringRequest

# The prefix that all prompts of a tree share is rounded down to a multiple of this, so that the next tree can reuse it.
_PREFIX_MULTIPLE = 16
# Llama 4 scales its queries by their index in the forward pass from 8,191 on.
_MAX_STEP_NODES = 8064
_MAX_PAGE_TABLE_ENTRIES = 1 << 25


@dataclass(frozen=True)
class _TreeState:
    tree: PrefixTree
    kv_cache: KVCache
    is_cached: NDArray[np.bool_]  # This is indexed by prompt node.


class TreeBackend(TransformersBackend):
    def __init__(
        self,
        model: Any,
        stop_token_ids: set[int],
        make_step: Callable[[PrefixTree, Indices, KVCache], AttentionStep],
    ) -> None:
        """Raise `UnsupportedModelError` unless attention is the only operation of `model` that mixes tokens."""
        super().__init__(model, stop_token_ids)
        self._make_step = make_step
        self._prefix_cache: tuple[list[int], KVCache] = [], []
        self._last_mlp: torch.nn.Module | None = None
        hidden_size = model.config.get_text_config().hidden_size
        self.max_step_nodes = min(_MAX_STEP_NODES, max(512, (1 << 21) // hidden_size))
        if self._device.type == "cuda":
            self.max_step_nodes = _MAX_STEP_NODES
        node_bytes = self._probe_model()
        self.max_tree_nodes = self._get_cache_budget() // node_bytes

    @torch.inference_mode()
    def score_continuations(self, prompts: Sequence[TokenizedScoringRequest]) -> list[dict[TokenIds, float]]:
        """Score in rounds that share one cache, so that a negligible spelling is never computed."""
        # Each prefix of a continuation takes a node, as a generated token does.
        sizes = [
            TokenRequest(prompt.token_ids, max_tokens=len(map_next_tokens(prompt.get_sequences())))
            for prompt in prompts
        ]
        scores: dict[int, dict[TokenIds, float]] = {}
        for rows in self._split_groups(sizes):
            scores.update(zip(rows, self._score_group([prompts[row] for row in rows]), strict=True))
        return [scores[row] for row in range(len(prompts))]

    def _score_group(self, prompts: Sequence[TokenizedScoringRequest]) -> list[dict[TokenIds, float]]:
        sequences = sorted(
            {(*prompt.token_ids, *prefix) for prompt in prompts for prefix in map_next_tokens(prompt.get_sequences())}
        )
        rows = {sequence: row for row, sequence in enumerate(sequences)}
        with self._use_tree_attention():
            state = self._start_tree(list(map(list, sequences)), [0] * len(sequences))

            def generate_tokens(requests: Sequence[TokenRequest]) -> list[Completion]:
                sampler = Sampler(requests, ())
                self._prefill(state, np.array([rows[tuple(request.token_ids)] for request in requests]), sampler)
                return sampler.completions

            return score_stepwise(generate_tokens, prompts, torch.finfo(self._model.dtype).eps / 2)

    def _generate_group(self, requests: Sequence[TokenRequest]) -> list[Completion]:
        sampler, active_rows = Sampler(requests, self._stop_token_ids), list(range(len(requests)))
        with self._use_tree_attention():
            state = self._start_tree(
                [request.token_ids for request in requests], [request.max_tokens - 1 for request in requests]
            )
            self._prefill(state, np.array(active_rows), sampler)
            while active_rows := list(filter(sampler.is_unfinished, active_rows)):
                tokens = [sampler.completions[row].token_ids[-1] for row in active_rows]
                nodes = state.tree.append_tokens(active_rows, tokens)
                sampler.append_tokens(active_rows, self._run_step(state.tree, nodes, nodes, state.kv_cache))
        return sampler.completions

    def _start_tree(self, sequences: Sequence[list[int]], max_appended: Sequence[int]) -> _TreeState:
        """Build the tree of the sorted `sequences`, with the prefix that all of them share already in its cache."""
        tree = PrefixTree(sequences, max_appended)
        *_, shared_length = get_shared_lengths([sequences[0][:-1], sequences[-1]])
        prefix = sequences[0][: shared_length - shared_length % _PREFIX_MULTIPLE]
        if prefix != self._prefix_cache[0]:
            # The prefix always has its own pass, so rounding never depends on earlier batches.
            prefix_tree, kv_cache = PrefixTree([prefix], [0]), KVCache()
            for nodes in self._split_steps(np.arange(len(prefix)), np.zeros(0, dtype=np.int64)):
                self._run_step(prefix_tree, nodes, nodes[:0], kv_cache)
            self._prefix_cache = prefix, kv_cache
        return _TreeState(tree, copy_kv_cache(self._prefix_cache[1], tree.capacity), np.arange(tree.size) < len(prefix))

    def _prefill(self, state: _TreeState, sequence_indices: Indices, sampler: Sampler) -> None:
        """Compute what is not yet cached of these sequences, and give `sampler` the logits after each."""
        leaves = state.tree.get_leaves()[sequence_indices]
        is_needed = state.tree.find_path_nodes(sequence_indices) & ~state.is_cached
        is_needed[leaves] = True
        state.is_cached[is_needed] = True
        for nodes in self._split_steps(np.flatnonzero(is_needed), np.sort(leaves)):
            rows = np.flatnonzero((nodes[0] <= leaves) & (leaves <= nodes[-1])).tolist()
            self._model.float32_logits.request_tokens(sampler.get_logprob_token_ids(rows))
            sampler.append_tokens(rows, self._run_step(state.tree, nodes, leaves[rows], state.kv_cache))

    def _split_groups(self, requests: Sequence[TokenRequest]) -> Iterator[list[int]]:
        """Sort `requests` by their tokens, and split them into trees that fit the memory and one decode step."""
        order = sorted(range(len(requests)), key=lambda row: requests[row].token_ids)
        rows: list[int] = []
        node_count = max_length = 0
        for row, shared_length in zip(
            order, get_shared_lengths([requests[row].token_ids for row in order]), strict=True
        ):
            length = len(requests[row].token_ids) + requests[row].max_tokens - 1
            node_count, max_length = node_count + length - shared_length, max(max_length, length)
            is_full = len(rows) >= min(self.max_step_nodes, _MAX_PAGE_TABLE_ENTRIES // max_length)
            if rows and (is_full or node_count > self.max_tree_nodes):
                yield rows
                rows, node_count, max_length = [], length, length
            rows.append(row)
        yield rows

    def _split_steps(self, nodes: Indices, leaves: Indices) -> Iterator[Indices]:
        """Split `nodes` into passes of at most `max_step_nodes` nodes and `MAX_LOGIT_ROWS` of the sorted `leaves`."""
        while len(nodes):
            excess_leaves = np.searchsorted(nodes, leaves[leaves > nodes[0]][MAX_LOGIT_ROWS:][:1])
            step, nodes = np.split(nodes, [min([self.max_step_nodes, *excess_leaves])])
            yield step

    def _run_step(self, tree: PrefixTree, nodes: Indices, logit_nodes: Indices, kv_cache: KVCache) -> torch.Tensor:
        arrays = tree.tokens[nodes], tree.positions[nodes], np.searchsorted(nodes, logit_nodes)
        tokens, positions, logit_indices = (torch.from_numpy(array).to(self._device) for array in arrays)
        return self._compute_logits(tokens, positions, logit_indices, self._make_step(tree, nodes, kv_cache))

    def _compute_logits(
        self, tokens: torch.Tensor, positions: torch.Tensor, logit_indices: torch.Tensor, step: Callable[..., Any]
    ) -> torch.Tensor:
        with use_attention_step(step), ExitStack() as stack:
            if self._last_mlp and 0 < len(logit_indices) < len(tokens):
                forward = partial(_run_on_rows, self._last_mlp.forward, logit_indices)
                stack.enter_context(override_attribute(self._last_mlp, "forward", forward))
            logits: torch.Tensor = self._model(
                input_ids=tokens[None],
                position_ids=positions[None],
                # Without a mask, Transformers would infer packed sequences from the positions.
                attention_mask=torch.ones_like(tokens, dtype=torch.bool)[None],
                logits_to_keep=logit_indices,
                use_cache=False,
            ).logits[0]
        return logits

    @contextmanager
    def _use_tree_attention(self) -> Iterator[None]:
        previous = self._model.config._attn_implementation
        self._model.set_attn_implementation(TREE_ATTENTION)
        try:
            yield
        finally:
            self._model.set_attn_implementation(previous)

    @torch.inference_mode()
    def _probe_model(self) -> int:
        """Check that all but attention acts on each token alone, and return the cache's bytes for one node.

        The probe is one token repeated at one position, with attention replaced by zeros. The first copy's embedding is
        NaN, which a convolution or a recurrence spreads to the others. If the model takes positions from the index in
        the pass, the copies differ. Neither signal can be mistaken for rounding.
        """
        node_bytes, mlp_calls, earlier_mlps = 0, list[torch.nn.Module](), set[torch.nn.Module]()

        def validate_states(states: torch.Tensor) -> None:
            copies = states[1:].float()
            if not (copies - copies[0]).norm() <= 2 * torch.finfo(self._model.dtype).eps ** 0.75 * copies.norm():
                raise UnsupportedModelError("it mixes tokens outside attention, or ignores position_ids")

        def record_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, _: AttentionOptions) -> Any:
            nonlocal node_bytes
            node_bytes += key[0].nbytes + value[0].nbytes
            earlier_mlps.update(mlp_calls)
            for states in (query, key, value):
                validate_states(states)
            return value.new_zeros(*query.shape[:-1], value.shape[-1])

        def record_mlp(mlp: torch.nn.Module, inputs: tuple[torch.Tensor, ...], options: Any, output: object) -> None:
            if len(inputs) == 1 and not options and torch.is_tensor(output) and inputs[0].shape == output.shape:
                mlp_calls.extend([mlp] if output.shape[:-1] == (1, len(indices)) else [])

        indices = torch.arange(8, device=self._device)
        with self._use_tree_attention(), ExitStack() as hooks:
            hooks.enter_context(
                self._model.get_input_embeddings().register_forward_hook(
                    lambda _module, _inputs, embeddings: embeddings.index_fill(1, indices[:1], torch.nan)
                )
            )
            for name, module in self._model.named_modules():
                if name.endswith(".mlp"):
                    hooks.enter_context(module.register_forward_hook(record_mlp, with_kwargs=True))
            tokens = torch.full_like(indices, 7)
            logits = self._compute_logits(tokens, tokens, indices, record_attention)
        validate_states(logits)
        if not node_bytes:
            raise UnsupportedModelError("it does not use the attention interface")
        # After the last attention call, only the nodes that need logits affect the result.
        self._last_mlp = next((mlp for mlp in mlp_calls if mlp not in earlier_mlps), None)
        return node_bytes


def _run_on_rows(forward: Callable[..., torch.Tensor], indices: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
    output = torch.zeros_like(states)
    output[:, indices] = forward(states[:, indices])
    return output

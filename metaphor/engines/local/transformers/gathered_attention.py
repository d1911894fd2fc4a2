"""Compute attention over a prefix tree in plain Torch.

Each segment of a sequence gathers that sequence's keys in order of position. Padding only appends masked keys and extra
queries, so a query's output does not depend on what else is in the batch.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from metaphor.engines.local.prefix_tree import Indices, PrefixTree
from metaphor.engines.local.transformers.attention import AttentionOptions, AttentionStep, AttentionWindow, KVCache

_MAX_SEGMENT_SIZE = 32
# The fused CPU kernel rounds differently with fewer query rows than this.
_MIN_QUERY_ROWS = 4
_KEY_MULTIPLE = 16
# This many key elements are gathered at once. A CPU keeps them in its cache.
_CPU_CHUNK_ELEMENTS, _GPU_CHUNK_ELEMENTS = 1 << 19, 1 << 28


@dataclass(frozen=True)
class _Chunk:
    """Segments that are padded to one shape. A row is one head of one node.

    Query heads that share a key head become more rows of one matrix product.
    """

    query_rows: torch.Tensor  # segment × key head × query
    key_rows: torch.Tensor  # segment × key head × key
    mask: torch.Tensor  # segment × 1 × query × key


class GatheredAttention(AttentionStep):
    def __init__(self, tree: PrefixTree, nodes: Indices, kv_cache: KVCache, *, is_eager: bool) -> None:
        super().__init__(tree, nodes, kv_cache)
        self._tree, self._nodes, self._is_eager = tree, nodes, is_eager
        self._layouts: dict[tuple[Any, ...], tuple[list[_Chunk], torch.Tensor]] = {}

    def compute_attention(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, options: AttentionOptions
    ) -> torch.Tensor:
        if (layout_key := (query.shape, keys.shape, options.window)) not in self._layouts:
            self._layouts[layout_key] = self._build_layout(query, keys.shape[1], options.window)
        chunks, output_rows = self._layouts[layout_key]
        if options.softcap or options.sinks is not None:
            attend = _attend_with_adjusted_scores
        else:
            attend = _attend_eagerly if self._is_eager else _attend_fused
        query = query.contiguous()
        outputs = [
            attend(
                _gather_rows(query, chunk.query_rows),
                _gather_rows(keys, chunk.key_rows),
                _gather_rows(values, chunk.key_rows),
                chunk.mask,
                options,
            ).flatten(0, -2)
            for chunk in chunks
        ]
        return _gather_rows(torch.cat(outputs), output_rows)

    def _build_layout(
        self, query: torch.Tensor, key_head_count: int, window: AttentionWindow | None
    ) -> tuple[list[_Chunk], torch.Tensor]:
        """Return the chunks, and the row of each node and head in their concatenated outputs."""

        def to_tensor(array: NDArray[Any]) -> torch.Tensor:
            return torch.from_numpy(array).to(query.device)

        tree, (node_count, head_count, head_dim) = self._tree, query.shape
        group_size, positions = head_count // key_head_count, tree.positions[self._nodes]
        starts, sizes = tree.split_segments(self._nodes, _MAX_SEGMENT_SIZE)
        last_positions = positions[starts + sizes - 1]
        padded_sizes = np.where(sizes > 4, _round_up(sizes, 8), np.maximum(sizes, -(-_MIN_QUERY_ROWS // group_size)))
        key_counts = _round_up(last_positions + 1, _KEY_MULTIPLE)
        max_elements = _CPU_CHUNK_ELEMENTS if query.is_cpu else _GPU_CHUNK_ELEMENTS
        chunks, query_rows = [], []
        for size in np.unique(padded_sizes):
            pending = np.flatnonzero(padded_sizes == size)
            pending = pending[np.argsort(-key_counts[pending], kind="stable")]
            while len(pending):
                key_positions = np.arange(key_counts[pending[0]])
                segments, pending = np.split(
                    pending, [max(1, max_elements // (len(key_positions) * key_head_count * head_dim))]
                )
                # Padding repeats a segment's last query and its last key.
                indices = starts[segments, None] + np.minimum(np.arange(size), sizes[segments, None] - 1)
                sequences = tree.sequence_indices[self._nodes[starts[segments]], None]
                key_nodes = tree.page_table[sequences, np.minimum(key_positions, last_positions[segments, None])]
                key_rows = key_nodes[:, None].astype(np.int64) * key_head_count + np.arange(key_head_count)[:, None]
                rows = indices[:, None, :, None] * head_count + np.arange(head_count).reshape(key_head_count, 1, -1)
                query_rows.append(rows.ravel())
                is_masked = to_tensor(_build_mask(positions[indices].repeat(group_size, 1), key_positions, window))
                mask = torch.zeros_like(is_masked, dtype=query.dtype).masked_fill_(is_masked, -torch.inf)
                chunks.append(_Chunk(to_tensor(rows).flatten(2), to_tensor(key_rows), mask[:, None]))
        _, output_rows = np.unique(np.concatenate(query_rows), return_index=True)
        return chunks, to_tensor(output_rows).view(node_count, head_count)


def _round_up(counts: Indices, multiple: int) -> Indices:
    return -(-counts // multiple) * multiple


def _build_mask(query_positions: Indices, key_positions: Indices, window: AttentionWindow | None) -> NDArray[np.bool_]:
    """Return whether each key is hidden from each query, shaped segment × query × key."""
    positions = query_positions[..., None]
    if window is None:
        return key_positions > positions
    first_positions = positions - (positions % window.size if window.is_chunked else window.size - 1)
    return (key_positions > positions) | (key_positions < first_positions)


def _gather_rows(states: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return states.flatten(0, -2).index_select(0, rows.flatten()).view(*rows.shape, -1)


def _attend_fused(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor, options: AttentionOptions
) -> torch.Tensor:
    return functional.scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=options.scale)


def _attend_eagerly(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor, options: AttentionOptions
) -> torch.Tensor:
    """Each operation here runs on oneDNN, which the fused CPU kernel does not use."""
    scores = query @ key.mT
    return torch.add(mask, scores, alpha=options.scale, out=scores).to_mkldnn().softmax(-1).to_dense() @ value


def _attend_with_adjusted_scores(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor, options: AttentionOptions
) -> torch.Tensor:
    scores = (query @ key.mT).float().mul_(options.scale)
    if options.softcap:
        scores.div_(options.softcap).tanh_().mul_(options.softcap)
    scores += mask
    if options.sinks is not None:
        sinks = options.sinks.view(key.shape[1], -1)
        sinks = sinks.repeat(1, query.shape[2] // sinks.shape[1]).expand(query.shape[:-1])
        scores = torch.cat([scores, sinks[..., None]], dim=-1)
    return scores.softmax(-1)[..., : key.shape[2]].to(value.dtype) @ value

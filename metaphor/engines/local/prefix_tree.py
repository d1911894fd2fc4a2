"""Store sorted token sequences as a prefix tree, in which each shared token is one node."""

from collections.abc import Iterator, Sequence
from itertools import chain, pairwise, starmap

import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import Prefix

Indices = NDArray[np.int64]


def get_shared_lengths(sequences: Sequence[list[int]]) -> Iterator[int]:
    """Yield the length of the prefix that each sequence shares with its predecessor."""
    return starmap(Prefix.similarity, pairwise([[], *sequences]))


def count_tree_nodes(sequences: Sequence[list[int]]) -> int:
    """Return the number of tokens to compute if every shared prefix is computed once."""
    return sum(map(len, sequences)) - sum(get_shared_lengths(sorted(sequences)))


class PrefixTree:
    """Nodes are numbered depth first.

    `tokens`, `positions` and `sequence_indices` are indexed by node, and the last gives the first sequence that
    contains the node. `page_table[sequence, position]` is the node of that token.
    """

    def __init__(self, sequences: Sequence[list[int]], max_appended: Sequence[int]) -> None:
        """Build the tree of the sorted `sequences`, with capacity to append `max_appended` tokens to each."""
        shared_lengths = list(get_shared_lengths(sequences))
        self._lengths = np.array([len(sequence) for sequence in sequences])
        node_counts = self._lengths - shared_lengths
        self.size, self.capacity = 0, int(node_counts.sum()) + sum(max_appended)
        self.tokens, self.positions, self.sequence_indices = np.zeros((3, self.capacity), dtype=np.int64)
        self.page_table = np.zeros((len(sequences), (self._lengths + max_appended).max()), dtype=np.int32)
        suffixes = (sequence[length:] for sequence, length in zip(sequences, shared_lengths, strict=True))
        self._add_nodes(
            list(chain.from_iterable(suffixes)),
            np.arange(node_counts.sum()) - np.repeat(node_counts.cumsum() - self._lengths, node_counts),
            np.repeat(np.arange(len(sequences)), node_counts),
        )
        # Node numbers grow with the sequence, so a running maximum copies each shared prefix from its predecessor.
        np.maximum.accumulate(self.page_table, out=self.page_table)

    def get_leaves(self) -> Indices:
        """Return the last node of each sequence. Equal sequences have the same leaf."""
        return self.page_table[np.arange(len(self._lengths)), self._lengths - 1].astype(np.int64)

    def find_path_nodes(self, sequence_indices: Indices) -> NDArray[np.bool_]:
        """Return whether each node belongs to one of these sequences."""
        is_on_path = np.zeros(self.size, dtype=np.bool_)
        is_token = np.arange(self.page_table.shape[1]) < self._lengths[sequence_indices, None]
        is_on_path[self.page_table[sequence_indices][is_token]] = True
        return is_on_path

    def append_tokens(self, sequence_indices: Sequence[int], tokens: Sequence[int]) -> Indices:
        """Append one token to each of these sequences, and return the new nodes."""
        indices = np.array(sequence_indices)
        nodes = self._add_nodes(tokens, self._lengths[indices], indices)
        self._lengths[indices] += 1
        return nodes

    def split_segments(self, nodes: Indices, max_size: int) -> tuple[Indices, Indices]:
        """Return the start in `nodes` and the size of each run of up to `max_size` adjacent tokens of one sequence."""
        indices = np.arange(len(nodes))
        is_run_start = (np.diff(self.sequence_indices[nodes], prepend=-1) != 0) | (np.diff(nodes, prepend=-1) != 1)
        starts = np.flatnonzero((indices - np.maximum.accumulate(indices * is_run_start)) % max_size == 0)
        return starts, np.diff(starts, append=len(nodes))

    def _add_nodes(self, tokens: Sequence[int], positions: Indices, sequence_indices: Indices) -> Indices:
        nodes = np.arange(self.size, self.size + len(tokens))
        self.tokens[nodes], self.positions[nodes], self.sequence_indices[nodes] = tokens, positions, sequence_indices
        self.page_table[sequence_indices, positions] = nodes
        self.size += len(tokens)
        return nodes

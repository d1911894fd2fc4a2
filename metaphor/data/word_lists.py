"""Build the word lists that the probes `echo` and `decoy` append to a premise.

Decoys are sampled by consistent hashing. The words of the hypotheses are sorted by a key of length, then hash. Each
`echo` word is hashed with its pair to a key of the same length, and its decoy is the next available word. So adding or
removing a word changes only the samples that select it, and the row order has no effect.
"""

import numpy as np
import polars as pl

from metaphor.data.words import (
    BATCH_SIZE,
    BoolArray,
    HashArray,
    IntArray,
    WordIndex,
    apply_splitmix64,
    compute_group_positions,
    hash_texts,
    join_words,
)

WORD_LIST_SCHEMA = pl.Schema({"pair": pl.Int64, "echo": pl.String, "decoy": pl.String})

_MAX_WORD_LENGTH = 15  # Lengths are clamped to fit the top four bits of a sort key.


def build_word_lists(words: WordIndex, pair_indices: IntArray, seeds: HashArray) -> pl.DataFrame:
    """Return the lists for each of `pair_indices` whose hypothesis has a word that its premise lacks.

    `words` indexes all premises, then all hypotheses, and `seeds` has a hash of every pair. Decoys come only from
    `pair_indices`. `decoy` is null if the other hypotheses have too few words.
    """
    batches = np.split(pair_indices, range(BATCH_SIZE, len(pair_indices), BATCH_SIZE))
    spelling_count, frames = len(words.spellings), []
    is_candidate = np.zeros(spelling_count, bool)
    for batch in batches:
        is_candidate[words.gather_words(batch + len(seeds))[1]] = True
    sampler = _DecoySampler(words, np.flatnonzero(is_candidate))

    def format_lists(name: str, batch: IntArray, pairs: IntArray, spelling_ids: IntArray) -> pl.DataFrame:
        spellings = words.spellings.gather(np.sort(pairs * spelling_count + spelling_ids) % spelling_count)
        lists = join_words(pairs, spellings, ", ")
        return pl.DataFrame({"pair": batch[np.flatnonzero(np.bincount(pairs))], name: lists})

    for batch in batches:
        premise_words, hypothesis_words = words.gather_words(batch), words.gather_words(batch + len(seeds))
        pairs, spelling_ids = np.concatenate([premise_words, hypothesis_words], axis=1)
        # A word is new if its first occurrence in the pair is in the hypothesis.
        _, first_indices = np.unique(pairs * spelling_count + words.vocabulary_ids[spelling_ids], return_index=True)
        pairs, spelling_ids = pairs[first_indices], spelling_ids[first_indices]
        is_new = first_indices >= len(premise_words[0])
        decoys = sampler.sample_decoys(seeds[batch], pairs, words.vocabulary_ids[spelling_ids], is_new)
        echo_lists = format_lists("echo", batch, pairs[is_new], spelling_ids[is_new])
        decoy_lists = format_lists("decoy", batch, *decoys)
        frames.append(echo_lists.join(decoy_lists, on="pair", how="left").cast(WORD_LIST_SCHEMA))
    return pl.concat(frames)


class _DecoySampler:
    """The candidate decoys, ordered by sort key."""

    def __init__(self, words: WordIndex, spelling_ids: IntArray) -> None:
        word_ids, first_indices = np.unique(words.vocabulary_ids[spelling_ids], return_index=True)
        hashes = hash_texts(texts := words.vocabulary.gather(word_ids))
        lengths = np.minimum(texts.str.len_chars().to_numpy(), _MAX_WORD_LENGTH).astype(np.uint64)
        order = np.argsort(_make_sort_keys(lengths, hashes), kind="stable")
        self._lengths, self._hashes = lengths[order], hashes[order]
        self._spelling_ids = spelling_ids[first_indices][order]
        self._keys = _make_sort_keys(self._lengths, self._hashes)
        self._positions = np.full(len(words.vocabulary), -1)  # -1 for a word that is not a candidate.
        self._positions[word_ids[order]] = np.arange(len(word_ids))

    def sample_decoys(
        self, seeds: HashArray, pairs: IntArray, word_ids: IntArray, is_new: BoolArray
    ) -> tuple[IntArray, IntArray]:
        """Return the pair index and spelling id of one decoy per new word. `pairs` must be sorted.

        `word_ids` has each pair's distinct words, which its decoys differ from, as they do from each other. A pair
        with too few available candidates gets no decoys.
        """
        # Each pair has a disjoint range of `stride` integers, so that one sorted array serves all pairs.
        positions, stride = self._positions[word_ids], len(self._keys) + 1
        excluded = np.sort((pairs * stride + positions)[positions >= 0])
        excluded_counts = np.bincount(excluded // stride, minlength=len(seeds))
        slack = len(self._keys) - excluded_counts - np.bincount(pairs[is_new], minlength=len(seeds))
        needs_decoy = is_new & (slack[pairs] >= 0)
        pairs, positions = pairs[needs_decoy], positions[needs_decoy]
        starts, excluded_offsets = pairs * stride, (np.cumsum(excluded_counts) - excluded_counts)[pairs]
        keys = _make_sort_keys(self._lengths[positions], apply_splitmix64(seeds[pairs] + self._hashes[positions]))
        samples = np.sort(starts + np.searchsorted(self._keys, keys))

        # Convert to ranks among the available words. Collisions shift forward, or backward at the end of the range.
        ranks = samples - (np.searchsorted(excluded, samples) - excluded_offsets)
        shifts = compute_group_positions(pairs)
        ranks = np.minimum(np.maximum.accumulate(np.maximum(ranks - shifts, starts)), starts + slack[pairs]) + shifts
        excluded_ranks = excluded - compute_group_positions(excluded // stride)
        skipped_counts = np.searchsorted(excluded_ranks, ranks, side="right") - excluded_offsets
        return pairs, self._spelling_ids[ranks - starts + skipped_counts]


def _make_sort_keys(lengths: HashArray, hashes: HashArray) -> HashArray:
    keys: HashArray = (lengths << np.uint64(60)) | (hashes >> np.uint64(4))
    return keys

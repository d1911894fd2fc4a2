"""Tokenize sentences into a case-insensitive word index, and hash text deterministically."""

import unicodedata
import zlib
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

IntArray = NDArray[np.int64]
HashArray = NDArray[np.uint64]
BoolArray = NDArray[np.bool_]

# Vowel signs and tone marks (\p{M}), zero-width joiners and internal apostrophes are part of a word.
_LETTERS_PATTERN = r"[\p{L}\p{N}][\p{L}\p{M}\p{N}\u{200c}\u{200d}\u{ad}]*"
PROBE_WORD_PATTERN = rf"\d+(?:[.,]\d+)+|{_LETTERS_PATTERN}(?:['’]{_LETTERS_PATTERN})*"

_NORMALIZATION_TABLE = str.maketrans({"’": "'", "ʼ": "'", "\u200c": None, "\u200d": None, "\xad": None})

BATCH_SIZE = 20_000  # Sentences per batch. Batching reduces both memory and time.


@dataclass(frozen=True)
class WordIndex:
    """The words of a list of sentences in flat arrays, so that no Python loop iterates over sentences."""

    offsets: IntArray  # The words of sentence n are `spelling_ids[offsets[n] : offsets[n + 1]]`.
    spelling_ids: NDArray[np.int32]  # Each word's index in `spellings`.
    spellings: pl.Series  # The distinct lowercase spellings, sorted.
    vocabulary_ids: IntArray  # Each spelling's index in `vocabulary`.
    vocabulary: pl.Series  # The distinct normalized words, sorted.

    def gather_words(self, sentence_indices: IntArray) -> tuple[IntArray, IntArray]:
        """Return, for each word of these sentences, its sentence's index in `sentence_indices` and its spelling id."""
        starts = self.offsets[sentence_indices]
        group_ids = np.repeat(np.arange(len(starts)), self.offsets[sentence_indices + 1] - starts)
        return group_ids, self.spelling_ids[starts[group_ids] + compute_group_positions(group_ids)].astype(np.int64)

    def count_matches(self, spelling_mask: pl.Series) -> IntArray:
        """Count each sentence's words whose spelling is selected by `spelling_mask`."""
        return np.diff(np.searchsorted(np.flatnonzero(spelling_mask.to_numpy()[self.spelling_ids]), self.offsets))


def build_word_index(sentences: pl.Series) -> WordIndex:
    token_ids: dict[str, int] = {}  # A token is a word in its original case.
    word_counts, token_id_batches = [np.zeros(1, np.int64)], []
    for start in range(0, len(sentences), BATCH_SIZE):
        token_lists = sentences.slice(start, BATCH_SIZE).str.extract_all(PROBE_WORD_PATTERN)
        tokens = token_lists.explode().drop_nulls()
        distinct_tokens = tokens.unique()
        ids = np.array([token_ids.setdefault(token, len(token_ids)) for token in distinct_tokens.to_list()], np.int32)
        token_id_batches.append(ids[tokens.cast(pl.Enum(distinct_tokens)).to_physical().to_numpy()])
        word_counts.append(token_lists.list.len().to_numpy())
    lowercase_tokens = pl.Series([token.lower().replace("i\u0307", "i") for token in token_ids], dtype=pl.String)
    spellings = lowercase_tokens.unique().sort()
    normalized_words = pl.Series([_normalize_word(word) for word in spellings.to_list()], dtype=pl.String)
    return WordIndex(
        offsets=np.concatenate(word_counts).cumsum(),
        spelling_ids=_compute_ranks(lowercase_tokens).astype(np.int32)[np.concatenate(token_id_batches)],
        spellings=spellings,
        vocabulary_ids=_compute_ranks(normalized_words),
        vocabulary=normalized_words.unique().sort(),
    )


def _normalize_word(word: str) -> str:
    return word if word.isascii() else unicodedata.normalize("NFKC", word.casefold().translate(_NORMALIZATION_TABLE))


def _compute_ranks(values: pl.Series) -> IntArray:
    return (values.rank("dense") - 1).to_numpy().astype(np.int64)


def join_words(group_ids: IntArray, words: pl.Series, separator: str) -> pl.Series:
    """Join the `words` of each group with `separator`. `group_ids` must be sorted."""
    groups = pl.DataFrame({"id": group_ids, "word": words}).set_sorted("id").group_by("id", maintain_order=True)
    return groups.agg("word")["word"].list.join(separator)


def compute_group_positions(group_ids: IntArray) -> IntArray:
    """Return each element's zero-based position within its group. `group_ids` must be sorted."""
    counts = np.bincount(group_ids)
    starts: IntArray = np.repeat(np.cumsum(counts) - counts, counts)
    return np.arange(len(group_ids)) - starts


def hash_texts(texts: pl.Series) -> HashArray:
    """Hash each text with CRC-32 and SplitMix64, which are platform-independent."""
    return apply_splitmix64(np.fromiter(map(zlib.crc32, texts.cast(pl.Binary).to_list()), np.uint64, len(texts)))


def apply_splitmix64(values: HashArray) -> HashArray:
    """Map similar `values` to uncorrelated hashes."""
    hashes: HashArray = values + np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        hashes ^= hashes >> np.uint64(shift)
        hashes *= np.uint64(multiplier)
    hashes ^= hashes >> np.uint64(31)
    return hashes

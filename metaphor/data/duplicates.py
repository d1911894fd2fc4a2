"""Count the pairs that occur more than once in a dataset, with the same label or with both labels."""

from dataclasses import dataclass

import polars as pl

from metaphor.data.normalization import compute_sentence_keys
from metaphor.schema import SIDES


@dataclass(frozen=True)
class DuplicateCounts:
    pair_count: int
    duplicate_count: int  # Pairs with the same sentences and label as an earlier pair.
    contradictory_count: int  # Distinct sentence pairs that occur with both labels.

    def format_summary(self) -> str:
        """Format each nonzero count as a sentence."""
        sentences = []
        if self.duplicate_count:
            verb = "repeats" if self.duplicate_count == 1 else "repeat"
            sentences.append(
                f"{self.duplicate_count:,} of {self.pair_count:,} pairs {verb} an earlier pair and its label."
            )
        if self.contradictory_count:
            subject = "pair occurs" if self.contradictory_count == 1 else "pairs occur"
            sentences.append(f"{self.contradictory_count:,} {subject} with both labels, so accuracy cannot reach 100%.")
        return " ".join(sentences)


def count_duplicates(pairs: pl.DataFrame, sentence_keys: pl.DataFrame | None = None) -> DuplicateCounts:
    """Count the duplicates in `pairs`, one variant of one dataset, by `gold` and `sentence_keys`."""
    keys = compute_sentence_keys(pairs) if sentence_keys is None else sentence_keys
    distinct = keys.with_columns(pairs["gold"]).unique()
    return DuplicateCounts(pairs.height, pairs.height - distinct.height, distinct.height - distinct.n_unique(SIDES))

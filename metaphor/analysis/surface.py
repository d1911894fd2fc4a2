"""Surface features of a pair: overlap and length."""

import polars as pl

from metaphor.data.normalization import count_words
from metaphor.data.overlap import compute_edit_distance, compute_overlap


def add_surface_features(instances: pl.DataFrame) -> pl.DataFrame:
    """Add the `levenshtein` distance in characters, the `overlap` from 0 to 1, and the mean `length` in words."""
    sides = instances["premise"], instances["hypothesis"]
    levenshtein = compute_edit_distance(*sides)
    word_counts = count_words(pl.col("premise", "hypothesis"))
    return instances.with_columns(
        levenshtein, compute_overlap(*sides, levenshtein), length=pl.mean_horizontal(word_counts)
    )


def summarize_surface_features(instances: pl.DataFrame) -> pl.DataFrame:
    """Compute the paper's Table 3 from the result of `add_surface_features`."""
    return instances.group_by("dataset", "variant", maintain_order=True).agg(
        pl.len().cast(pl.Int64).alias("n"), pl.col("levenshtein", "length").mean()
    )

"""Character-level similarity of two sentences, without normalization."""

import polars as pl
from rapidfuzz import process
from rapidfuzz.distance import Levenshtein


def compute_edit_distance(first: pl.Series, second: pl.Series) -> pl.Series:
    distances = process.cpdist(first.to_list(), second.to_list(), scorer=Levenshtein.distance, workers=-1)
    return pl.Series("levenshtein", distances).cast(pl.Int64)


def compute_overlap(first: pl.Series, second: pl.Series, levenshtein: pl.Series | None = None) -> pl.Series:
    """Compute 1 minus the Levenshtein distance divided by the length of the longer sentence."""
    max_length = pl.select(pl.max_horizontal(first.str.len_chars(), second.str.len_chars(), 1)).to_series()
    return (1 - (compute_edit_distance(first, second) if levenshtein is None else levenshtein) / max_length).alias(
        "overlap"
    )

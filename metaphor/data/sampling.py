"""Compute the pseudorandom order in which `--limit` samples pairs. It depends only on their text."""

import polars as pl

from metaphor.data.groups import compute_connected_groups
from metaphor.runs.identity import compute_pair_keys
from metaphor.schema import SIDES


def add_sample_order(pairs: pl.DataFrame, sentence_keys: pl.DataFrame) -> pl.DataFrame:
    """Add `pair_key` and `sample_rank` to `pairs`.

    A contrast is an entailed and a non-entailed pair that share a sentence. Pairs connected by contrasts form one
    sampling unit. Units are ordered by the XOR of their keys, which is uniform for a unit of any size.
    """
    labeled_keys = sentence_keys.with_columns(pairs["gold"])
    contrast_keys = (
        labeled_keys.select(pl.when(pl.col("gold").n_unique().over(side) > 1).then(side)).to_series() for side in SIDES
    )
    indices = pl.int_range(pairs.height, eager=True)
    key = pl.col("pair_key")
    pairs = pairs.with_columns(
        compute_pair_keys(pairs), unit=compute_connected_groups(indices, indices, *contrast_keys)
    )
    # If a sample splits its last unit, the pairs that share a premise are still adjacent.
    order = pl.arg_sort_by(key.bitwise_xor().over("unit"), key.bitwise_xor().over(sentence_keys["premise"]), key)
    return pairs.with_columns(sample_rank=order.arg_sort() + 1).drop("unit")

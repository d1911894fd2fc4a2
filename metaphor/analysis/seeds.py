"""Variation of accuracy between seeds."""

import polars as pl

from metaphor.analysis.pairs import CELL, IS_PROBE


def compute_seed_variation(predictions: pl.LazyFrame, accuracy: pl.DataFrame) -> pl.DataFrame:
    """Compute the spread of accuracy in each cell with several seeds, on the pairs that every seed answered.

    `unstable` counts the pairs whose correctness depends on the seed. `flips` is the mean number that differ between
    two seeds, which is the expected `lost` plus `gained` of a variant that has no effect.
    """
    scored = predictions.filter(pl.col("prediction").is_not_null(), ~IS_PROBE, pl.col("seed").is_not_null())
    if scored.select(pl.col("seed").n_unique()).collect().item() < 2:
        scored = scored.clear()
    rows = scored.select(
        pl.col(*CELL, "pair_id").cast(pl.Categorical), "seed", correct=pl.col("prediction") == pl.col("gold")
    )
    seed_count = pl.col("seed").n_unique()
    shared = rows.filter(
        seed_count.over(CELL) > 1, seed_count.over(*CELL, "pair_id") == seed_count.over(CELL)
    ).collect()
    correct = pl.col("correct")
    spread = (
        shared.group_by(*CELL, "seed", maintain_order=True)
        .agg(correct.mean())
        .group_by(CELL, maintain_order=True)
        .agg(seeds=pl.len().cast(pl.Int64), lowest=correct.min(), highest=correct.max(), sd=correct.std())
    )
    sample_count = pl.col("sample_count")
    pairs = shared.group_by(*CELL, "pair_id").agg(correct.mean(), sample_count=seed_count)
    counts = pairs.group_by(CELL).agg(
        n=pl.len().cast(pl.Int64),
        unstable=correct.is_between(0, 1, closed="none").sum().cast(pl.Int64),
        flips=(2 * correct * (1 - correct) * sample_count / (sample_count - 1)).sum(),
    )
    cells = spread.join(counts, on=CELL, maintain_order="left").with_columns(pl.col(CELL).cast(pl.String))
    return cells.join(accuracy.select(*CELL, "marks"), on=CELL, maintain_order="left")

"""Example pairs whose prediction changed under paraphrasing."""

import polars as pl

from metaphor.analysis.marks import MERGED_MARKS
from metaphor.analysis.pairs import CELL, IS_PARAPHRASE, IS_PROBE, join_met
from metaphor.schema import MET, PAIR_COLUMNS


def build_paraphrase_table(instances: pl.DataFrame, pairs: pl.DataFrame) -> pl.DataFrame:
    """Join each paraphrased pair to its original. `times_lost` counts the cases that scored lower on the paraphrase."""
    is_lost = pl.col("correct") < pl.col("correct_met")
    counts = join_met(pairs, "correct").group_by(PAIR_COLUMNS).agg(times_lost=is_lost.sum())
    return _join_originals(instances).join(counts, on=PAIR_COLUMNS, maintain_order="left")


def sample_lost_pairs(predictions: pl.LazyFrame, instances: pl.DataFrame, accuracy: pl.DataFrame) -> pl.DataFrame:
    """Sample one lost pair per model, dataset and variant from the first seed, as in the paper's Table 4."""
    seed = pl.col("seed").fill_null(0)
    first_seed_rows = predictions.filter(
        pl.col("prediction").is_not_null(), ~IS_PROBE, seed == seed.min().over("model", "prompt")
    )
    rows = first_seed_rows.select(
        *CELL, "pair_id", "gold", "prediction", answer=pl.col("answer").str.head(200)
    ).collect()
    rows = rows.join(accuracy.select(*CELL, "marks"), on=CELL, maintain_order="left")
    gold, sort_key = pl.col("gold"), pl.col("pair_id").hash(0)
    lost = join_met(rows, "prediction", "answer").filter(pl.col("prediction_met") == gold, pl.col("prediction") != gold)
    sampled = lost.filter(sort_key == sort_key.min().over(CELL)).unique(
        ["model", "dataset", "variant"], keep="first", maintain_order=True
    )
    pair_columns = ("premise", "hypothesis", "overlap")
    return sampled.join(_join_originals(instances).drop("gold"), on=PAIR_COLUMNS, maintain_order="left").select(
        *CELL,
        *("pair_id", pl.lit("lost").alias("kind"), "gold"),
        *(f"{name}_met" for name in (*pair_columns, "prediction", "answer")),
        *(*pair_columns, "prediction", "answer"),
        MERGED_MARKS.over(*CELL),
    )


def _join_originals(instances: pl.DataFrame) -> pl.DataFrame:
    """Join each paraphrased pair to its original, whose columns get the suffix `_met`."""
    met = instances.filter(variant=MET).select(
        "dataset", "pair_id", pl.col("premise", "hypothesis", "overlap").name.suffix("_met")
    )
    return instances.filter(IS_PARAPHRASE).join(met, on=["dataset", "pair_id"], maintain_order="left")

"""The pair table, with one row per pair and cell, from which every analysis starts."""

from collections.abc import Sequence

import polars as pl

from metaphor.analysis.marks import CELL_MARKS, CONSTANT, IS_CONSTANT, MISSING_SCORE_MARKS, PROBABILITY_MARKS
from metaphor.config.sweep import INTERVENTIONS
from metaphor.schema import BASE_INSTANCE, CLASSIFIER, ENTAILMENT, LIT, MET, PAIR_COLUMNS, SAMPLE_DATASET, UNPARSED

# A case is one model with one prompt on one dataset. A cell is one variant of a case.
CASE = ("model", "prompt", "dataset")
CELL = (*CASE, "variant")

# The variant name for `met` and `lit` combined.
MET_AND_LIT = f"{MET}+{LIT}"

# First-token probabilities are uninformative if the model almost never starts with a label.
MIN_LABEL_MASS = 0.01
MAX_LOW_MASS_RATE = 0.1

IS_ENTAILED = pl.col("gold") == ENTAILMENT
# True for a pair that has a label or a score.
IS_ANSWERED = pl.col("errors") < pl.col("rows")
IS_PROBE = pl.col("variant").is_in(INTERVENTIONS)
IS_PARAPHRASE = (pl.col("variant") != MET) & ~IS_PROBE


def build_instance_table(predictions: pl.LazyFrame) -> pl.DataFrame:
    """List each pair once, in file order."""
    return (
        predictions.select(*BASE_INSTANCE, "metaphor_in")
        .unique(PAIR_COLUMNS, keep="first", maintain_order=True)
        .collect()
    )


def build_pair_table(predictions: pl.LazyFrame) -> pl.DataFrame:
    """Average each pair over its seeds, and add its cell's `marks`. A pair whose rows all failed has null scores.

    `likelier` is the correctness of the argmax label. It and `score` come from the first token, so both are null
    throughout a cell whose responses rarely start with a label. Their marks are `score_marks`.
    """
    is_scored, prediction, probability = pl.col("error").is_null(), pl.col("prediction"), pl.col("p_entailment")
    # A classifier or a likelihood-scored model generates no text. Its prediction is its argmax label.
    is_argmax = (pl.col("prompt") == CLASSIFIER) | pl.col("by_likelihood")
    first_token_correct = 0.5 + (probability - 0.5).sign() * (IS_ENTAILED - 0.5)
    argmax_correct = pl.when(is_argmax).then(prediction == pl.col("gold")).when(is_scored).then(first_token_correct)
    has_low_mass = pl.col("score").is_null() | (~is_argmax & (pl.col("label_mass") < MIN_LABEL_MASS).fill_null(False))
    pairs = (
        predictions.with_columns(
            likelier=argmax_correct, low_mass=pl.when(is_scored).then(has_low_mass), is_argmax=is_argmax
        )
        .group_by(*CELL, "pair_id", maintain_order=True)
        .agg(
            pl.col("group_id", "gold").first(),
            pl.col("score", "likelier", "low_mass").mean().fill_nan(None),
            pl.col("lost_text").fill_null(0).max(),
            pl.col("score_is_bound").any(),
            pl.col("is_argmax").any(),
            correct=(prediction == pl.col("gold")).mean(),
            unk=(prediction == UNPARSED).mean(),
            # Most short responses reach `max_tokens` after their label, which is harmless.
            cut_off=pl.when(prediction.is_not_null())
            .then((prediction == UNPARSED) & pl.col("cut_off").fill_null(False))
            .mean(),
            predicts_entailment=(prediction == ENTAILMENT).mean(),
            errors=(~is_scored).sum().cast(pl.Int64),
            rows=pl.len(),
        )
        .collect()
    )
    low_mass_rate = pl.when(pl.col("score").count() > 0).then(pl.mean("low_mass"))
    cells = (
        pairs.with_columns(is_score_missing=pl.when(IS_ANSWERED).then(pl.col("score").is_null()))
        .group_by(CELL)
        .agg(CELL_MARKS, low_mass_rate=low_mass_rate, missing_marks=MISSING_SCORE_MARKS)
    )
    # A probe can make any model constant. That is the probe's effect, unless the model is constant without it too.
    is_probe_effect = IS_PROBE & ~(IS_CONSTANT & ~IS_PROBE).any().over(CASE)
    marks = pl.when(is_probe_effect).then(pl.col("marks").str.replace(CONSTANT.symbol, "")).otherwise("marks")
    missing_marks = pl.when(pl.col("low_mass_rate") <= MAX_LOW_MASS_RATE).then("missing_marks").otherwise(pl.lit(""))
    cells = cells.select(*CELL, "low_mass_rate", marks=marks, score_marks=PROBABILITY_MARKS + missing_marks)
    has_usable_scores = pl.col("low_mass_rate").fill_null(0) <= MAX_LOW_MASS_RATE
    marked = pairs.drop("low_mass").join(cells, on=CELL, maintain_order="left")
    return marked.with_columns(pl.when(has_usable_scores).then(pl.col("score", "likelier")))


def get_scored_pairs(pairs: pl.DataFrame, column: str = "score") -> pl.DataFrame:
    """Return the pairs that have a value in `column`, with their `score_marks` as `marks`."""
    return pairs.drop_nulls(column).with_columns(marks="score_marks")


def find_relabeled_variants(instances: pl.DataFrame) -> pl.DataFrame:
    """List each `dataset` and `variant` in which a pair's gold label differs from that of its `met` version."""
    met = instances.filter(variant=MET).select("dataset", "pair_id", gold_met="gold")
    rows = instances.select(*PAIR_COLUMNS, "gold").join(met, on=["dataset", "pair_id"], maintain_order="left")
    return rows.filter(pl.col("gold") != pl.col("gold_met")).select("dataset", "variant").unique(maintain_order=True)


def exclude_variants(table: pl.DataFrame, variants: pl.DataFrame) -> pl.DataFrame:
    """Drop the rows whose `dataset` and `variant` are listed in `variants`."""
    if variants.is_empty():
        return table
    return table.join(variants, on=["dataset", "variant"], how="anti", maintain_order="left")


def join_met(pairs: pl.DataFrame, *columns: str) -> pl.DataFrame:
    """Join each paraphrased pair to its `met` version, whose `columns` and `marks` get the suffix `_met`."""
    keys = [*CASE, "pair_id"]
    met = pairs.filter(variant=MET).select(*keys, pl.col(*columns, "marks").name.suffix("_met"))
    return pairs.filter(IS_PARAPHRASE).join(met, on=keys, maintain_order="left")


def exclude_probes(table: pl.DataFrame) -> pl.DataFrame:
    """Drop the probes and masks, which are interventions and do not measure performance."""
    return table.filter(~IS_PROBE)


def exclude_demo_dataset(table: pl.DataFrame) -> pl.DataFrame:
    """Drop the demonstration dataset, except for a model that has no other."""
    is_real = pl.col("dataset") != SAMPLE_DATASET
    return table.filter(is_real | ~is_real.any().over("model"))


def sort_by_appearance(table: pl.DataFrame, by: Sequence[str], *sort_columns: str) -> pl.DataFrame:
    """Group the rows of `table` by `by` in order of first appearance, and sort each group by `sort_columns`."""
    first_index = pl.col("index").min().over(by)
    return table.with_row_index().sort(first_index, *sort_columns, "index").drop("index")

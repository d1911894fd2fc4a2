"""Accuracy on the slices of each dataset, such as its languages or genres."""

import polars as pl

from metaphor.analysis.intervals import aggregate_macro_average, estimate_proportion
from metaphor.analysis.marks import CELL_MARKS, MERGED_MARKS, MISSING_SCORE_MARKS, PROBABILITY_MARKS
from metaphor.analysis.pairs import CELL, IS_ANSWERED, MAX_LOW_MASS_RATE, exclude_probes, sort_by_appearance
from metaphor.analysis.pairwise import compute_main_pairwise_accuracy
from metaphor.data.normalization import canonicalize_slice_value
from metaphor.schema import AVERAGE, LANGUAGE_SLICE_NAMES, PAIR_COLUMNS

IS_LANGUAGE = pl.col("slice").str.to_lowercase().is_in(LANGUAGE_SLICE_NAMES)

_SLICE_KEY = (*CELL, "slice")


def list_slice_members(predictions: pl.LazyFrame) -> pl.DataFrame:
    """List each pair once per `slice` and `value`."""
    sliced = predictions.select(*PAIR_COLUMNS, "slices").filter(pl.col("slices").list.len() > 0)
    members = sliced.unique(PAIR_COLUMNS, keep="first", maintain_order=True).explode("slices").unnest("slices")
    canonical = members.drop_nulls().with_columns(canonicalize_slice_value(pl.col("value"), "dataset", "slice"))
    return canonical.unique(maintain_order=True).collect()


def compute_slice_accuracy(pairs: pl.DataFrame, members: pl.DataFrame, sentences: pl.DataFrame) -> pl.DataFrame:
    """Score each value of each slice. A slice with several languages also gets their macro-average."""
    # `compute_clustered_mean` reserves the column name `value`.
    rows = exclude_probes(pairs).join(
        members.rename({"value": "slice_value"}), on=PAIR_COLUMNS, maintain_order="left_right"
    )
    by = (*_SLICE_KEY, "slice_value")
    has_scores = (pl.col("low_mass_rate") <= MAX_LOW_MASS_RATE) & IS_ANSWERED
    rows = rows.with_columns(is_score_missing=pl.when(has_scores).then(pl.col("score").is_null()))
    cells = rows.group_by(by, maintain_order=True).agg(
        IS_ANSWERED.sum().cast(pl.Int64).alias("n"), CELL_MARKS, missing_marks=MISSING_SCORE_MARKS
    )
    rows = rows.filter(IS_ANSWERED)
    scores = estimate_proportion(rows.drop("marks"), by, pl.col("correct"), "accuracy").drop("n")
    for table in (scores, compute_main_pairwise_accuracy(rows.drop("marks"), sentences, by)):
        cells = cells.join(table, on=by, how="left", maintain_order="left")
    choice_marks = PROBABILITY_MARKS + pl.col("missing_marks") + pl.col("choice_marks").fill_null("")
    cells = cells.with_columns(pl.col("contrasts").fill_null(0), choice_marks=choice_marks)
    cells = cells.rename({"slice_value": "value"}).drop("missing_marks")
    table = pl.concat([cells.sort("value", maintain_order=True), _average_languages(cells)], how="diagonal")
    order = cells.select(_SLICE_KEY).unique(maintain_order=True)
    table = sort_by_appearance(order.join(table, on=_SLICE_KEY, maintain_order="left_right"), CELL)
    return table.select(pl.exclude("marks", "choice_marks"), "marks", "choice_marks")


def _average_languages(cells: pl.DataFrame) -> pl.DataFrame:
    """Macro-average the scored languages. The average also has the marks of the unscored ones."""
    languages = cells.filter(IS_LANGUAGE, pl.len().over(_SLICE_KEY) > 1)
    choice_marks = languages.with_columns(marks="choice_marks").select(MERGED_MARKS.over(_SLICE_KEY)).to_series()
    languages = languages.with_columns(MERGED_MARKS.over(_SLICE_KEY), choice_marks=choice_marks).filter(pl.col("n") > 0)
    return languages.group_by(_SLICE_KEY, maintain_order=True).agg(
        pl.lit(AVERAGE).alias("value"),
        pl.sum("n", "contrasts"),
        pl.first("choice_marks"),
        *aggregate_macro_average("accuracy", "ci_low", "ci_high"),
        *aggregate_macro_average("choice", "choice_low", "choice_high"),
        MERGED_MARKS,
    )

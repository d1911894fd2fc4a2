"""Diagnostics that separate three causes of low accuracy: response format, label bias and poor discrimination."""

import polars as pl

from metaphor.analysis.intervals import add_wilson_interval, compute_clustered_mean
from metaphor.analysis.marks import UNDETERMINED_MARKS
from metaphor.analysis.pairs import CELL, IS_ANSWERED, IS_ENTAILED, MAX_LOW_MASS_RATE, MIN_LABEL_MASS
from metaphor.analysis.pairwise import get_extreme_scores, widen_interval

_LABEL_COUNT = pl.len().over(*CELL, "gold")


def compute_diagnostics(pairs: pl.DataFrame) -> pl.DataFrame:
    """Compute each cell's `unk_rate`, `bias`, balanced accuracy, AUC, and entailment `precision`, `recall` and `f1`.

    `bias` is the predicted minus the gold rate of entailment, among parsed responses. `likelier_bias` is the same for
    the argmax labels.
    """
    answered = pairs.filter(IS_ANSWERED)
    parsed_share = 1 - pl.col("unk")
    predicted_rate, gold_rate = pl.mean("predicts_entailment"), IS_ENTAILED.mean()
    true_positive_rate = (pl.col("predicts_entailment") * IS_ENTAILED).mean()
    cells = answered.group_by(CELL, maintain_order=True).agg(
        unk_rate=pl.col("unk").mean(),
        bias=((pl.col("predicts_entailment") - parsed_share * IS_ENTAILED).sum() / parsed_share.sum()).fill_nan(None),
        likelier_bias=((1 - pl.col("likelier")) * (1 - 2 * IS_ENTAILED.cast(pl.Int8))).mean(),
        precision=(true_positive_rate / predicted_rate).fill_nan(None),
        recall=(true_positive_rate / gold_rate).fill_nan(None),
        f1=(2 * true_positive_rate / (predicted_rate + gold_rate)).fill_nan(None),
        marks=pl.first("marks"),
        likelier_bias_marks=pl.first("score_marks"),
        note=_explain_missing_auc(),
    )
    unmarked = answered.drop("marks")
    auc_pairs = unmarked.join(cells.filter(pl.col("note").is_null()), on=CELL, how="semi", maintain_order="left")
    balanced = _rename_estimate(
        add_wilson_interval(compute_balanced_accuracy(unmarked.drop_nulls("correct"))), "balanced"
    )
    for table in (balanced, _compute_auc(auc_pairs)):
        cells = cells.join(table, on=CELL, how="left", maintain_order="left")
    return cells.select(
        pl.exclude("note", "^.+_marks$"),
        "note",
        "likelier_bias_marks",
        auc_marks=pl.col("likelier_bias_marks") + pl.col("auc_marks").fill_null(""),
    )


def _explain_missing_auc() -> pl.Expr:
    """Aggregate a cell's pairs into the reason that it has no AUC, or null if it has one."""
    low_mass_rate = pl.first("low_mass_rate")
    low_mass_note = (
        f"no AUC, likelier label or choice: in {{}}% of pairs, the labels have under {MIN_LABEL_MASS:.0%} of the first "
        "token's probability, or none was recorded"
    )
    return (
        pl.when(low_mass_rate > MAX_LOW_MASS_RATE)
        .then(pl.format(low_mass_note, (100 * low_mass_rate).round().cast(pl.Int64)))
        .when(pl.col("score").count() == 0)
        .then(pl.lit("no AUC: the labels' probabilities were not recorded"))
        .when(pl.col("gold").filter(pl.col("score").is_not_null()).n_unique() < 2)
        .then(pl.lit("no AUC: it needs pairs of both gold labels"))
    )


def compute_balanced_accuracy(scored_pairs: pl.DataFrame) -> pl.DataFrame:
    """Compute the clustered mean of the two gold labels' recalls, in each cell that has both."""
    correct = pl.col("correct")
    # The difference between the two recalls is not sampling error, so both are centered on their mean.
    centered = correct - correct.mean().over(*CELL, "gold") + pl.col("contribution").sum().over(CELL)
    rows = _filter_cells_with_both_labels(scored_pairs).with_columns(contribution=correct / _LABEL_COUNT / 2)
    return compute_clustered_mean(rows, CELL, centered, 1 / _LABEL_COUNT).with_columns(pl.col("estimate").clip(0, 1))


def _compute_auc(scored_pairs: pl.DataFrame) -> pl.DataFrame:
    """Compute the AUC by DeLong's method: a pair's placement is the share of the other label's pairs that it beats."""
    rank = pl.col("extreme").rank()
    fraction_below = (rank.over(CELL) - rank.over(*CELL, "gold")) / (pl.len().over(CELL) - _LABEL_COUNT)
    rows = scored_pairs.drop_nulls("score")
    placement = pl.when(IS_ENTAILED).then(fraction_below).otherwise(1 - fraction_below)
    placements = [rows.with_columns(extreme=score).select(placement).to_series() for score in get_extreme_scores(rows)]
    rows = rows.with_columns(
        placement=(placements[0] + placements[-1]) / 2, undetermined=placements[-1] - placements[0], contrasts=1
    )
    cells = compute_clustered_mean(rows, CELL, pl.col("placement"), 1 / _LABEL_COUNT)
    # The AUC's variance is the sum of the two labels' variances, which is four times the variance of their mean.
    cells = add_wilson_interval(cells.with_columns(pl.col("variance") * 4))
    bounds = rows.group_by(CELL).agg(margin=pl.mean("undetermined") / 2, auc_marks=UNDETERMINED_MARKS)
    cells = cells.join(bounds, on=CELL, maintain_order="left").with_columns(*widen_interval(pl.col("margin")))
    return _rename_estimate(cells, "auc").with_columns(cells["auc_marks"])


def _filter_cells_with_both_labels(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.filter(pl.col("gold").n_unique().over(CELL) == 2)


def _rename_estimate(cells: pl.DataFrame, name: str) -> pl.DataFrame:
    return cells.select(*CELL, **{name: "estimate", f"{name}_low": "ci_low", f"{name}_high": "ci_high"})

"""Pairwise accuracy (`choice`): the rate at which the entailed pair of a contrast has the higher score.

A contrast is an entailed and a non-entailed pair that share a sentence. The pairs that share one sentence form a set.
Contrasts are counted per set and never materialized, since 1,000 pairs can form 250,000 of them.

A bounded score represents every score of its sign with at least its magnitude. A contrast whose bounds allow either
order is undetermined: it counts half, and the confidence interval covers both outcomes.
"""

from collections.abc import Sequence

import polars as pl

from metaphor.analysis.intervals import add_wilson_interval, compute_difference_test, compute_mean_of_totals
from metaphor.analysis.marks import UNDETERMINED_MARKS
from metaphor.analysis.pairs import (
    CELL,
    IS_ENTAILED,
    IS_PROBE,
    exclude_variants,
    find_relabeled_variants,
    get_scored_pairs,
    join_met,
)
from metaphor.data.normalization import normalize_sentence
from metaphor.schema import MET, PAIR_COLUMNS, SIDES

# With fewer contrasts than this, `choice` is null.
MIN_CONTRASTS = 10

_MARK_COLUMNS = pl.col("^marks(_.+)?$")
_UNDETERMINED_MARGIN = pl.sum("undetermined") / pl.sum("contrasts") / 2


def find_shared_sentences(instances: pl.DataFrame) -> pl.DataFrame:
    """List each pair that is in a contrast, with its `shared` side and an integer id for that `sentence`.

    A variant with the gold labels of `met` inherits the contrasts of `met`. `main` marks the side that represents the
    dataset: the premise, unless over twice as many pairs share a hypothesis.
    """
    met = instances.filter(variant=MET).select("dataset", "pair_id", *SIDES)
    comparable = exclude_variants(instances, find_relabeled_variants(instances)).select(PAIR_COLUMNS)
    sides = instances.update(comparable.join(met, on=["dataset", "pair_id"]), on=PAIR_COLUMNS).unpivot(
        list(SIDES), index=[*PAIR_COLUMNS, "gold"], variable_name="shared", value_name="sentence"
    )
    keys = sides.select("sentence").unique().with_columns(key=normalize_sentence(pl.col("sentence")))
    sides = (
        sides.join(keys, on="sentence", maintain_order="left")
        .with_columns(sentence="key")
        .filter(pl.col("sentence") != "")
        .with_columns(pl.col("sentence").rank("dense"))
        .filter(pl.col("gold").n_unique().over("dataset", "variant", "shared", "sentence") == 2)
    )
    is_premise = pl.col("shared") == "premise"
    # An intervention can cover a subset of the pairs, and must not change the side on which `met` is scored.
    is_counted = ~IS_PROBE | IS_PROBE.all()
    premise_is_main = (2 * (is_premise & is_counted).sum() >= (~is_premise & is_counted).sum()).over("dataset")
    return sides.select(*PAIR_COLUMNS, "shared", "sentence", main=is_premise == premise_is_main)


def compute_pairwise_accuracy(pairs: pl.DataFrame, sentences: pl.DataFrame) -> pl.DataFrame:
    """Score each cell's `n` contrasts per shared side. A cell with labels but no scores has only `both_right`."""
    by, has_score = (*CELL, "shared"), pl.col("score").is_not_null()
    answered = pairs.filter(has_score | (~has_score.any().over(CELL) & pl.col("correct").is_not_null()))
    rows = answered.join(sentences, on=PAIR_COLUMNS, maintain_order="left")
    sets = count_contrasts(rows.with_columns(marks_answers="marks", marks="score_marks"), by, ["score"])
    has_estimate = (pl.col("both_right").count() > 0) & (pl.sum("contrasts") >= MIN_CONTRASTS)
    cells = sets.group_by(by, maintain_order=True).agg(
        n=pl.sum("contrasts"),
        both_right=pl.when(has_estimate).then(pl.sum("both_right") / pl.sum("contrasts")),
        both_right_marks=pl.when(has_estimate).then(pl.first("marks_answers")).otherwise(pl.lit("")),
        marks=pl.first("marks"),
    )
    return cells.join(_summarize_sets(sets, by).drop("n", "marks"), on=by, how="left", maintain_order="left").select(
        *by, "n", pl.col("choice").alias("accuracy"), "ci_low", "ci_high", "both_right", "both_right_marks", "marks"
    )


def compute_main_pairwise_accuracy(pairs: pl.DataFrame, sentences: pl.DataFrame, by: Sequence[str]) -> pl.DataFrame:
    """Compute `choice`, its interval, marks and `contrasts` per value of `by`, on each dataset's main side."""
    rows = pairs.drop_nulls("score").join(sentences.filter("main"), on=PAIR_COLUMNS, maintain_order="left")
    cells = _summarize_sets(count_contrasts(rows, by, ["score"]), by)
    return cells.select(*by, "choice", choice_low="ci_low", choice_high="ci_high", contrasts="n", choice_marks="marks")


def compare_pairwise_accuracy_with_met(pairs: pl.DataFrame, sentences: pl.DataFrame) -> pl.DataFrame:
    """Test each paraphrased variant's pairwise accuracy minus that of `met`, on their common contrasts."""
    by = (*CELL, "shared")
    rows = join_met(get_scored_pairs(pairs), "score", "score_is_bound").join(
        sentences, on=PAIR_COLUMNS, maintain_order="left"
    )
    return compute_pairwise_difference_test(rows.rename({"score_is_bound_met": "score_met_is_bound"}), by, "score_met")


def compute_pairwise_difference_test(rows: pl.DataFrame, by: Sequence[str], other_score: str) -> pl.DataFrame:
    """Test the pairwise accuracy of the column `score` minus that of the column `other_score`."""
    sets = count_contrasts(rows, by, ["score", other_score])
    tests = compute_difference_test(
        compute_mean_of_totals(sets, by, pl.col("score") - pl.col(other_score), pl.col("contrasts")), by
    )
    margins = sets.group_by(by).agg(margin=_UNDETERMINED_MARGIN)
    tests = tests.join(margins, on=by, maintain_order="left").with_columns(*widen_interval(pl.col("margin"), -1))
    return tests.filter(pl.col("n") >= MIN_CONTRASTS).drop("margin")


def _summarize_sets(sets: pl.DataFrame, by: Sequence[str]) -> pl.DataFrame:
    cells = add_wilson_interval(
        compute_mean_of_totals(sets.drop_nulls("score"), by, pl.col("score"), pl.col("contrasts"))
    )
    cells = cells.join(sets.group_by(by).agg(margin=_UNDETERMINED_MARGIN), on=by, maintain_order="left")
    values = cells.select(*by, "n", "marks", *widen_interval(pl.col("margin")), choice="estimate")
    return values.with_columns(pl.when(pl.col("n") >= MIN_CONTRASTS).then(pl.col("choice", "ci_low", "ci_high")))


def widen_interval(margin: pl.Expr, minimum: float = 0) -> list[pl.Expr]:
    """Move `ci_low` and `ci_high` outward by `margin`, within `minimum` and 1."""
    return [(pl.col("ci_low") - margin).clip(minimum), (pl.col("ci_high") + margin).clip(upper_bound=1)]


def get_extreme_scores(rows: pl.DataFrame, score: str = "score") -> list[pl.Expr]:
    """Return the least and the most favorable scores that the bounds allow, or only `score` if none is a bound."""
    value, flag_column = pl.col(score), f"{score}_is_bound"
    if flag_column not in rows.columns or not rows[flag_column].any():
        return [value]
    is_correct = (value > 0) == IS_ENTAILED
    return [
        pl.when(pl.col(flag_column), value != 0, is_extended).then(value * float("inf")).otherwise(value)
        for is_extended in (~is_correct, is_correct)
    ]


def count_contrasts(rows: pl.DataFrame, by: Sequence[str], scores: Sequence[str]) -> pl.DataFrame:
    """Count each set's `contrasts`, those with `both_right`, and the wins of each column in `scores`.

    `undetermined` counts the contrasts that bounds leave undetermined, summed over `scores`. They extend `marks`.
    """
    rows = rows.with_columns(set=pl.struct(*by, "sentence").hash(), entailed=IS_ENTAILED.cast(pl.Int64))
    entailed, not_entailed, correct = pl.col("entailed"), 1 - pl.col("entailed"), pl.col("correct")
    sets = rows.group_by("set", maintain_order=True).agg(
        pl.col(*by, "sentence").first(),
        _MARK_COLUMNS.first(),
        pl.col("group_id").min(),
        contrasts=entailed.sum() * not_entailed.sum(),
        both_right=pl.when(correct.count() > 0).then((correct * entailed).sum() * (correct * not_entailed).sum()),
    )
    sets = sets.with_columns(undetermined=0.0)
    for score in scores:
        extremes = pl.concat(
            _count_wins(rows.with_columns(bound.alias(score)), score) for bound in get_extreme_scores(rows, score)
        )
        wins = extremes.group_by("set").agg(pl.mean(score), win_range=pl.max(score) - pl.min(score))
        sets = sets.join(wins, on="set", how="left", maintain_order="left")
        sets = sets.with_columns(pl.col("undetermined") + pl.col("win_range").fill_null(0)).drop("win_range")
    cells = sets.group_by(by).agg(added_marks=UNDETERMINED_MARKS)
    marks = (pl.col("marks") if "marks" in sets.columns else pl.lit("")) + pl.col("added_marks")
    sets = sets.filter(pl.col("contrasts") > 0).join(cells, on=by, maintain_order="left")
    return sets.with_columns(marks=marks).drop("added_marks")


def _count_wins(rows: pl.DataFrame, score: str) -> pl.DataFrame:
    """Count each set's contrasts in which the entailed pair has the higher `score`. A tie counts half."""
    entailed, negatives, below = pl.col("entailed"), pl.col("negatives"), pl.col("below")
    levels = rows.drop_nulls(score).group_by("set", score).agg(entailed.sum(), negatives=(1 - entailed).sum())
    # The cumulative sum spans all sets, so each set subtracts its starting value.
    levels = levels.sort("set", score).with_columns(below=negatives.cum_sum() - negatives)
    wins = (entailed * (below + negatives / 2)).sum() - entailed.sum() * below.min()
    return levels.group_by("set").agg(wins.alias(score))

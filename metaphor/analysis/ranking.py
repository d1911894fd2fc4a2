"""Ranking of models on their common pairs, with each model's margin over the best baseline on those pairs."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from metaphor.analysis.baselines import SAMPLE_HASH
from metaphor.analysis.common_pairs import CommonPairs, Measure, find_common_pairs
from metaphor.analysis.intervals import (
    IS_SIGNIFICANT,
    MIN_PSEUDO_COUNT,
    add_holm_p_values,
    add_wilson_interval,
    average_over_datasets,
    compute_clustered_mean,
    compute_macro_average_test,
    compute_mean_of_totals,
    compute_pseudo_count,
)
from metaphor.analysis.marks import MERGED_MARKS
from metaphor.analysis.pairs import CELL
from metaphor.analysis.pairwise import count_contrasts, widen_interval
from metaphor.schema import PAIR_COLUMNS

_MODEL_DATASET = ("model", "dataset")
_TOTAL, _COUNT = pl.col("total"), pl.col("count")


@dataclass(frozen=True)
class Ranking:
    """The ranking by one measure. As in the `choice` table, the column `accuracy` holds either measure."""

    measure: Measure
    common: CommonPairs
    table: pl.DataFrame  # One row per model, best first.
    by_dataset: pl.DataFrame  # Each model's score per dataset, with the best baseline as `floor`.
    differences: pl.DataFrame  # Tests of `model` minus `other`, for every ordered pair of models.
    above_baseline: pl.DataFrame  # Tests of each model minus the best baseline.


def rank_models(
    pairs: pl.DataFrame, instances: pl.DataFrame, accuracy: pl.DataFrame, baselines: pl.DataFrame, measure: Measure
) -> Ranking:
    """Rank models by `measure`, averaged over prompts and then over datasets.

    `rank` is one plus the number of models in the verdict that are significantly better. It is null for a marked model
    that lacks some of the verdict's pairs.
    """
    common = find_common_pairs(pairs, instances, accuracy, measure)
    units = _aggregate_units(common.rows, common.sentences, measure)
    margins = units.group_by(_MODEL_DATASET).agg(margin=pl.sum("undetermined") / _COUNT.sum() / 2)
    scores = (
        add_wilson_interval(_average_units(units, _MODEL_DATASET, _TOTAL, measure))
        .with_columns(MIN_PSEUDO_COUNT)
        .rename({"estimate": "accuracy"})
    )
    scores = scores.join(margins, on=_MODEL_DATASET, maintain_order="left").with_columns(
        *widen_interval(pl.col("margin"))
    )
    baseline_units = _find_best_baseline(_select_baselines(baselines, pairs, common), common, measure)
    baseline_scores = baseline_units.group_by("dataset").agg(floor=_TOTAL.sum() / _COUNT.sum())
    joined_units = units.join(
        baseline_units.select("dataset", "unit", "count", floor="total"), on=["dataset", "unit", "count"]
    )
    baseline_gaps = _average_units(joined_units, _MODEL_DATASET, _TOTAL - pl.col("floor"), measure).join(
        scores.select(*_MODEL_DATASET, "min_pseudo_count"), on=_MODEL_DATASET, maintain_order="left"
    )
    above_baseline = compute_macro_average_test(
        baseline_gaps.with_columns(compute_pseudo_count("min_pseudo_count")), ["model"]
    )

    is_complete = ~pl.col("model").is_in(common.incomplete_models)
    differences = _test_model_differences(units.filter(is_complete), scores.filter(is_complete))
    better_counts = (
        differences.filter(IS_SIGNIFICANT, pl.col("difference") < 0, pl.col("other").is_in(common.models))
        .group_by("model")
        .len("better")
    )
    prompts = common.rows.group_by("model").agg(prompts=pl.col("prompt").unique(maintain_order=True).str.join(", "))
    table = (
        average_over_datasets(scores, ["model"], "accuracy")
        .join(better_counts, on="model", how="left", maintain_order="left")
        .join(prompts, on="model", maintain_order="left")
        .with_columns(
            rank=pl.when(is_complete).then(pl.col("better").fill_null(0).cast(pl.Int64) + 1), measure=pl.lit(measure)
        )
        .sort("rank", pl.col("accuracy").round(12), descending=[False, True], nulls_last=True, maintain_order=True)
        .select("model", "rank", "accuracy", "ci_low", "ci_high", "measure", "prompts", "datasets", "n", "marks")
    )
    by_dataset = scores.join(baseline_scores, on="dataset", maintain_order="left").select(
        *_MODEL_DATASET, "n", "accuracy", "ci_low", "ci_high", "floor", "marks"
    )
    return Ranking(measure, common, table, by_dataset, differences, above_baseline)


def _aggregate_units(rows: pl.DataFrame, sentences: pl.DataFrame, measure: Measure) -> pl.DataFrame:
    """Compute each model's `total` correct out of `count` per pair or contrast set, averaged over prompts."""
    if measure == "accuracy":
        counted = rows.with_columns(unit="pair_id", total="correct", count=1, undetermined=0.0)
    else:
        sets = count_contrasts(
            rows.join(sentences, on=PAIR_COLUMNS, maintain_order="left"), (*_MODEL_DATASET, "prompt"), ["score"]
        )
        counted = sets.rename({"sentence": "unit", "score": "total", "contrasts": "count"})
    units = counted.group_by(*_MODEL_DATASET, "unit", maintain_order=True).agg(
        pl.first("group_id", "count"), pl.mean("total", "undetermined")
    )
    return units.join(rows.group_by(_MODEL_DATASET).agg(MERGED_MARKS), on=_MODEL_DATASET, maintain_order="left")


def _average_units(units: pl.DataFrame, by: tuple[str, ...], total: pl.Expr, measure: Measure) -> pl.DataFrame:
    return (
        compute_clustered_mean(units, by, total)
        if measure == "accuracy"
        else compute_mean_of_totals(units, by, total, _COUNT)
    )


def _select_baselines(baselines: pl.DataFrame, pairs: pl.DataFrame, common: CommonPairs) -> pl.DataFrame:
    """Keep the baselines that were fitted on the largest sample that a model in the verdict ran, in each dataset."""
    cells = common.rows.select(CELL).unique().filter(pl.col("model").is_in(common.models))
    samples = pairs.join(cells, on=CELL, how="semi").group_by(CELL).agg(SAMPLE_HASH, pl.len())
    largest = samples.sort("len", "sample").unique("dataset", keep="last")
    return baselines.join(largest, on=["dataset", "variant", "sample"], how="semi", maintain_order="left")


def _find_best_baseline(baselines: pl.DataFrame, common: CommonPairs, measure: Measure) -> pl.DataFrame:
    """Return the units of the best baseline on each dataset's common pairs."""
    rows = baselines.join(common.rows.select(PAIR_COLUMNS).unique(), on=PAIR_COLUMNS, how="semi", maintain_order="left")
    units = _aggregate_units(
        rows.with_columns(model="floor", prompt=pl.lit(""), marks=pl.lit("")), common.sentences, measure
    )
    totals = units.group_by(_MODEL_DATASET, maintain_order=True).agg(_TOTAL.sum(), _COUNT.sum())
    best = totals.sort("count", "total", descending=True, maintain_order=True).unique("dataset", keep="first")
    return units.join(best, on=_MODEL_DATASET, how="semi")


def _test_model_differences(units: pl.DataFrame, scores: pl.DataFrame) -> pl.DataFrame:
    """Test every pair of models. For speed, one matrix product per dataset yields all the variances."""
    groups = units.group_by(*_MODEL_DATASET, "group_id").agg(_TOTAL.sum(), _COUNT.sum()).sort("model", "group_id")
    variances = []
    for part in groups.partition_by("dataset"):
        model_count = part["model"].n_unique()
        totals, counts = (part[name].to_numpy().reshape(model_count, -1) for name in ("total", "count"))
        size = counts[0].sum()
        residuals = (totals - counts * totals.sum(1, keepdims=True) / size) / size
        products = residuals @ residuals.T
        squares = (np.diag(products)[:, None] + np.diag(products) - 2 * products).clip(0)
        max_group_effects = np.array([np.abs(totals - model_totals).max(1) for model_totals in totals]) / size
        names = part.select(_MODEL_DATASET).unique(maintain_order=True)
        model_pairs = names.join(names.select(other="model"), how="cross", maintain_order="left_right")
        variances.append(
            model_pairs.with_columns(squares=squares.ravel(), largest_group_effect=max_group_effects.ravel())
        )
    empty = scores.clear().select(*_MODEL_DATASET, other="model", squares="accuracy", largest_group_effect="accuracy")
    other_scores = scores.select(
        "dataset",
        other="model",
        other_accuracy="accuracy",
        other_min_pseudo_count="min_pseudo_count",
        marks_other="marks",
    )
    means = (
        pl.concat([empty, *variances])
        .filter(pl.col("model") < pl.col("other"))
        .join(scores, on=_MODEL_DATASET)
        .join(other_scores, on=["other", "dataset"])
        .sort("model", "other", "dataset")
        .with_columns(
            MERGED_MARKS.over("model", "other"),
            compute_pseudo_count("min_pseudo_count", "other_min_pseudo_count"),
            estimate=pl.col("accuracy") - pl.col("other_accuracy"),
            variance=pl.when(pl.col("groups") >= 2).then(pl.col("squares") / (1 - 1 / pl.col("groups"))),
        )
    )
    tests = add_holm_p_values(
        compute_macro_average_test(means, ["model", "other"]).with_columns(family=0), ["family"]
    ).drop("family")
    reversed_tests = tests.with_columns(
        model="other",
        other="model",
        difference=-pl.col("difference"),
        ci_low=-pl.col("ci_high"),
        ci_high=-pl.col("ci_low"),
    )
    return pl.concat([tests, reversed_tests])

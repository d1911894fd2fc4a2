"""Each model's headline estimates, on the pairs of the ranking."""

import polars as pl

from metaphor.analysis.intervals import add_holm_p_values, compute_macro_average_test, compute_mean_difference
from metaphor.analysis.marks import IS_CONSTANT, IS_USABLE, MERGED_MARKS, PROBABILITY_MARKS
from metaphor.analysis.pairs import CASE, get_scored_pairs
from metaphor.analysis.ranking import Ranking

_MODEL_DATASET = ("model", "dataset")
_VALUE = pl.col("value")


def compute_headlines(ranking: Ranking, pairs: pl.DataFrame) -> pl.DataFrame:
    """Add five estimates to `ranking`, each with its confidence interval, marks and `p_holm` over the models.

    `format_cost` is the accuracy gain from replacing unparsed responses with their argmax labels. An unknown argmax
    label counts as correct, and sets `format_at_most`. `decoding_cost` is the gain from replacing the parsed responses,
    which differ from the argmax label mainly through sampling.
    """
    labeled = ranking.common.rows if ranking.measure == "accuracy" else ranking.common.rows.clear()
    argmax_correct, unparsed = pl.col("likelier"), pl.col("unk")
    models = labeled.group_by("model").agg(
        format_at_most=(argmax_correct.count() == 0) | (argmax_correct.is_null() & (unparsed > 0)).any(),
        is_argmax=pl.col("is_argmax").all(),
        is_constant=IS_CONSTANT.all(),
    )
    # A constant predictor's labels do not depend on the pairs, so no effect on them is estimated.
    nonconstant = labeled.join(models.filter(~pl.col("is_constant")), on="model", how="semi", maintain_order="left")
    generated = nonconstant.join(models.filter(~pl.col("is_argmax")), on="model", how="semi", maintain_order="left")
    # `format_cost` measures unparsed responses, so their marks do not apply to it.
    format_cost = _test_mean_value(
        _average_over_prompts(generated.with_columns(PROBABILITY_MARKS), unparsed * argmax_correct.fill_null(1))
    )
    zero_cost = models.filter("is_argmax").select("model", difference=0.0, marks=pl.lit(""))
    decoded = get_scored_pairs(generated.filter(~IS_CONSTANT), "likelier")
    overlap = _compute_overlap_slopes(
        _average_over_prompts(nonconstant, pl.col("predicts_entailment"), "gold", "overlap")
    )
    estimates = {
        "above_floor": ranking.above_baseline,
        "format_cost": pl.concat([format_cost.with_columns(pl.col("ci_low").clip(0)), zero_cost], how="diagonal"),
        "decoding_cost": _test_mean_value(
            _average_over_prompts(decoded, (1 - unparsed) * argmax_correct - pl.col("correct"))
        ),
        "shared_words": _test_mean_value(_average_over_prompts(_compare_echo_with_decoy(pairs, labeled), _VALUE)),
        "overlap": _test_mean_value(overlap.drop("correct")),
    }
    baselines = ranking.by_dataset.group_by("model").agg(pl.mean("floor"))
    table = ranking.table.with_columns(rank_marks="marks", accuracy_marks="marks")
    for part in (baselines, models.select("model", "format_at_most")):
        table = table.join(part, on="model", how="left", maintain_order="left")
    is_in_verdict = pl.col("model").is_in(ranking.table.filter(IS_USABLE)["model"].implode())
    for name, tests in estimates.items():
        columns = {name: "difference", f"{name}_low": "ci_low", f"{name}_high": "ci_high"}
        columns |= {f"{name}_p_holm": "p_holm", f"{name}_marks": "marks"}
        corrected = add_holm_p_values(tests.with_columns(family=is_in_verdict), ["family"]).select("model", **columns)
        table = table.join(corrected, on="model", how="left", maintain_order="left")
    return table.with_columns(pl.col("^.+_marks$").fill_null(""))


def _average_over_prompts(rows: pl.DataFrame, value: pl.Expr, *extra_columns: str) -> pl.DataFrame:
    means = rows.group_by(*_MODEL_DATASET, "pair_id", maintain_order=True).agg(
        pl.first("group_id", *extra_columns), pl.mean("correct"), value=value.mean()
    )
    return means.join(rows.group_by(_MODEL_DATASET).agg(MERGED_MARKS), on=_MODEL_DATASET, maintain_order="left")


def _test_mean_value(rows: pl.DataFrame) -> pl.DataFrame:
    return compute_macro_average_test(compute_mean_difference(rows, _MODEL_DATASET, _VALUE), ["model"])


def _compare_echo_with_decoy(pairs: pl.DataFrame, common: pl.DataFrame) -> pl.DataFrame:
    """Compute the `shared-words` probe's `value` for each common pair that all unmarked, probed models have."""
    keys = [*CASE, "pair_id"]
    echo, decoy = (pairs.filter(variant=name).drop_nulls("correct") for name in ("echo", "decoy"))
    controls = decoy.select(*keys, control="predicts_entailment", marks_control="marks")
    rows = echo.join(controls, on=keys, maintain_order="left").join(common, on=keys, how="semi", maintain_order="left")
    marks = pl.concat(
        part.select("model", "marks").unique() for part in (common, rows, rows.with_columns(marks="marks_control"))
    )
    unmarked = rows.join(marks.filter(~IS_USABLE), on="model", how="anti")
    reference = unmarked if unmarked.height else rows
    shared = reference.filter(pl.n_unique("model").over("dataset", "pair_id") == pl.n_unique("model"))
    rows = rows.join(shared, on=["dataset", "pair_id"], how="semi", maintain_order="left")
    return rows.with_columns(value=pl.col("predicts_entailment") - pl.col("control"))


def _compute_overlap_slopes(rows: pl.DataFrame) -> pl.DataFrame:
    """Compare the predicted entailment rate in the high-overlap and low-overlap halves of each gold label.

    Each pair's new `value` is its influence function, so the mean and variance of `value` are the difference's.
    """
    stratum, rank = (*_MODEL_DATASET, "gold"), pl.col("overlap").rank()
    rows = rows.with_columns(high=(rank > rank.mean()).over(stratum).cast(pl.Float64))
    rows = rows.with_columns((pl.col(name) - pl.mean(name).over(stratum)) for name in ("high", "value"))
    high, variance = pl.col("high"), (pl.col("high") ** 2).mean().over(_MODEL_DATASET)
    slope = (high * _VALUE).mean().over(_MODEL_DATASET) / variance
    return rows.filter(variance > 0).with_columns(value=slope + high * (_VALUE - slope * high) / variance)

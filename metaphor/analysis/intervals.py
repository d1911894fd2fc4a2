"""95% confidence intervals and tests, clustered by group because pairs that share a sentence are not independent."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from scipy.special import stdtr, stdtrit

from metaphor.analysis.marks import IS_USABLE, MERGED_MARKS

ALPHA = 0.05
QUANTILE = 1 - ALPHA / 2
# The statistical power that defines the minimum detectable effect.
POWER = 0.8
# With fewer groups than this, a fitted model's cluster-robust intervals are too narrow.
MIN_GROUPS = 20
IS_SIGNIFICANT = pl.col("p_holm") < ALPHA

# Selects `marks` if the table has it. Values that no model produced, such as baselines, have none.
_MARKS = pl.col("^marks$")
_ESTIMATE, _VARIANCE, _GROUPS = pl.col("estimate"), pl.col("variance"), pl.col("groups")
_EFFECTIVE_N = pl.col("effective_n")


def compute_clustered_mean(
    rows: pl.DataFrame, by: Sequence[str], value: pl.Expr, weight: pl.Expr | None = None
) -> pl.DataFrame:
    """Compute a weighted mean and its cluster-robust variance for each value of `by`.

    Args:
        rows: Observations, clustered by their `group_id`.
        by: The columns that identify a cell.
        value: The quantity to average. Nulls are skipped.
        weight: Each row's weight. The default is 1.

    Returns:
        Each cell's `estimate`, `variance`, `n`, `groups`, critical value `t`, and merged `marks` if `rows` has them.
    """
    # Grouping by one hash is much faster than grouping by several strings.
    rows = rows.with_columns(_key=pl.struct(by).hash())
    weighted = rows.select("_key", "group_id", value=value, weight=pl.lit(1.0) if weight is None else weight)
    groups = (
        weighted.drop_nulls("value")
        .with_columns(squares=pl.col("weight") ** 2, total=pl.col("value") * pl.col("weight"))
        .group_by("_key", "group_id", maintain_order=True)
        .agg(pl.sum("weight", "squares", "total"), size=pl.len())
    )
    total, weights = pl.col("total"), pl.col("weight")
    mean = total.sum() / weights.sum()
    cells = groups.group_by("_key", maintain_order=True).agg(
        n=pl.col("size").sum().cast(pl.Int64),
        groups=pl.len().cast(pl.Float64),
        weight=weights.sum(),
        effective_n=weights.sum() ** 2 / pl.col("squares").sum(),  # Kish's effective sample size.
        estimate=mean,
        largest_group_effect=total.abs().max() / weights.sum(),
        variance=((total - weights * mean) ** 2).sum() / weights.sum() ** 2 * pl.len() / (pl.len() - 1.0),
    )
    distinct_marks = rows.group_by("_key", pl.col("^marks(_.+)?$")).agg(pl.first(*by))
    marks = [MERGED_MARKS] if "marks" in rows.columns else []
    names = distinct_marks.group_by("_key").agg(pl.first(*by), *marks)
    return _add_critical_value(cells.join(names, on="_key", maintain_order="left").select(*by, pl.exclude(*by, "_key")))


def compute_mean_of_totals(rows: pl.DataFrame, by: Sequence[str], total: pl.Expr, count: pl.Expr) -> pl.DataFrame:
    """Compute a clustered mean where each row is the `total` of `count` values, and `n` counts the values.

    A few groups can hold most of the values, so the variance and degrees of freedom use the effective number of groups.
    """
    groups = rows.group_by(*by, "group_id", maintain_order=True).agg(
        pl.col("^marks(_.+)?$").first(), total=total.sum(), count=count.sum()
    )
    cells, effective_groups = (
        compute_clustered_mean(groups, by, pl.col("total") / pl.col("count"), pl.col("count")),
        _EFFECTIVE_N,
    )
    return _add_critical_value(
        cells.with_columns(
            n=pl.col("weight"),
            effective_n=pl.col("weight"),
            groups=effective_groups,
            variance=_VARIANCE * (_GROUPS - 1) / _GROUPS * effective_groups / (effective_groups - 1),
        )
    )


def _add_critical_value(cells: pl.DataFrame) -> pl.DataFrame:
    t = pl.Series(stdtrit(cells["groups"].to_numpy() - 1.0, QUANTILE))
    # A variance needs at least two groups.
    return cells.with_columns(variance=pl.when(_GROUPS >= 2).then(_VARIANCE), t=pl.when(_GROUPS >= 2).then(t))


def _compute_effective_size() -> pl.Expr:
    """Compute the number of independent pairs that would give a proportion the same variance."""
    p = _ESTIMATE
    # At 0% and 100% the intra-cluster correlation cannot be estimated, so each group counts once.
    return (
        pl.when(p * (1 - p) < 1e-12)
        .then(pl.min_horizontal(_GROUPS, "effective_n"))
        .otherwise((p * (1 - p) / _VARIANCE).clip(upper_bound=pl.col("effective_n")))
    )


# With this pseudo-count, a difference with no discordant pair gets the Wilson interval of a rate of 0.
MIN_PSEUDO_COUNT = (1 / (_compute_effective_size() + pl.col("t") ** 2)).alias("min_pseudo_count")


def compute_pseudo_count(*lower_bounds: str) -> pl.Expr:
    """Compute the effect of one more discordant group on a mean: the largest observed, up to a whole group."""
    return pl.max_horizontal("largest_group_effect", *lower_bounds).clip(upper_bound=1 / _GROUPS).alias("pseudo_count")


def add_wilson_interval(cells: pl.DataFrame) -> pl.DataFrame:
    """Add the Wilson interval of the proportion `estimate`, at its effective sample size."""
    p, t, size = _ESTIMATE, pl.col("t"), _compute_effective_size()
    center = (p + t**2 / (2 * size)) / (1 + t**2 / size)
    margin = t * ((p * (1 - p)).clip(0) / size + t**2 / (4 * size**2)).sqrt() / (1 + t**2 / size)
    return cells.with_columns(
        ci_low=(center - margin).clip(0, p).fill_null(0.0), ci_high=(center + margin).clip(p, 1).fill_null(1.0)
    )


def estimate_proportion(rows: pl.DataFrame, by: Sequence[str], value: pl.Expr, name: str) -> pl.DataFrame:
    """Compute the mean of `value`, which is between 0 and 1, as the column `name` with its confidence interval."""
    return add_wilson_interval(compute_clustered_mean(rows, by, value)).select(
        *by, "n", _ESTIMATE.alias(name), "ci_low", "ci_high", _MARKS
    )


def compute_paired_test(rows: pl.DataFrame, by: Sequence[str], difference: pl.Expr) -> pl.DataFrame:
    """Compute the mean of a paired `difference`, with its confidence interval and two-sided t test."""
    return compute_difference_test(compute_mean_difference(rows, by, difference), by)


def compute_mean_difference(rows: pl.DataFrame, by: Sequence[str], difference: pl.Expr) -> pl.DataFrame:
    """Compute the clustered mean of a paired `difference`, and the `pseudo_count` that its test adds.

    The lower bound comes from the effective sample size of the column `correct`, so that the interval assumes no
    stronger clustering than accuracy's does. Without that column, the pseudo-count is a whole group.
    """
    means = compute_clustered_mean(rows, by, difference)
    if "correct" not in rows.columns:
        return means
    accuracy = compute_clustered_mean(rows.select(*by, "group_id", "correct"), by, pl.col("correct"))
    means = means.join(accuracy.select(*by, MIN_PSEUDO_COUNT), on=by, how="left", maintain_order="left")
    return means.with_columns(compute_pseudo_count("min_pseudo_count"))


def _get_pseudo_count(means: pl.DataFrame) -> pl.Expr:
    return pl.col("pseudo_count") if "pseudo_count" in means.columns else 1 / _GROUPS


def compute_difference_test(means: pl.DataFrame, by: Sequence[str]) -> pl.DataFrame:
    """Test clustered `means` against 0. `apply_holm_correction` consumes `error`, `variance` and `groups`."""
    # The variance is too small when few pairs are discordant. Following Agresti and Min, half a discordant group is
    # added in each direction, and the interval is at least as wide as Wilson's for a count of 0.
    pseudo_count = _get_pseudo_count(means)
    error = pl.max_horizontal((_VARIANCE + pseudo_count**2).sqrt(), pl.col("t") * pseudo_count)
    cells = means.with_columns(error=error)
    statistic = (cells["estimate"].abs() / cells["error"]).to_numpy()
    return cells.select(
        *by,
        "n",
        _MARKS,
        difference=_ESTIMATE,
        ci_low=(_ESTIMATE - pl.col("t") * pl.col("error")).clip(-1).fill_null(-1.0),
        ci_high=(_ESTIMATE + pl.col("t") * pl.col("error")).clip(upper_bound=1).fill_null(1.0),
        p_value=pl.Series(np.asarray(2 * stdtr(cells["groups"].to_numpy() - 1.0, -statistic))).fill_nan(None),
        error="error",
        variance=_VARIANCE,
        groups=_GROUPS,
    )


def compute_macro_average_test(means: pl.DataFrame, by: Sequence[str]) -> pl.DataFrame:
    """Test the unweighted average of several datasets' `means` against 0, with Satterthwaite's degrees of freedom."""
    # The pseudo-count is added once, for the dataset that needs the largest.
    pseudo_count = _get_pseudo_count(means)
    total_error = pl.max_horizontal(
        (_VARIANCE.sum() + pseudo_count.max() ** 2).sqrt(), (pl.col("t") * pseudo_count).max()
    )
    squares = _VARIANCE + pseudo_count**2
    cells = means.group_by(by, maintain_order=True).agg(
        MERGED_MARKS,
        difference=_ESTIMATE.mean(),
        error=pl.when(_VARIANCE.null_count() == 0).then(total_error / pl.len()),
        degrees_of_freedom=squares.sum() ** 2 / (squares**2 / (_GROUPS - 1)).sum(),
    )
    difference, error, degrees_of_freedom = (
        cells[name].to_numpy() for name in ("difference", "error", "degrees_of_freedom")
    )
    margin = stdtrit(degrees_of_freedom, QUANTILE) * error
    return cells.select(*by, "difference", "marks").with_columns(
        ci_low=pl.Series(np.fmax(difference - margin, -1)),
        ci_high=pl.Series(np.fmin(difference + margin, 1)),
        p_value=pl.Series(2 * stdtr(degrees_of_freedom, -np.abs(difference) / error)).fill_nan(None),
    )


def apply_holm_correction(tests: pl.DataFrame, family: Sequence[str]) -> pl.DataFrame:
    """Add `p_holm` to `tests`, and the minimum detectable effect (`detectable`) to each that is not significant.

    `detectable` is the smallest true difference that has a power of `POWER` as the only effect in its `family`. It is
    null if the sample is too small to detect any difference.
    """
    tests = add_holm_p_values(tests, family)
    family_size = pl.col("p_value").count().over(_get_family_keys(tests, family))
    level = tests.select(ALPHA / 2 / family_size.clip(1)).to_series().to_numpy()
    degrees_of_freedom = tests["groups"].to_numpy() - 1.0
    multiplier = pl.lit(pl.Series(stdtrit(degrees_of_freedom, 1 - level) + stdtrit(degrees_of_freedom, POWER)))
    # A true difference d adds discordant pairs, so solve d² = multiplier² × (variance + d × (1 - d) / n).
    scale = multiplier**2 / pl.col("n")
    root = (scale + (scale**2 + 4 * (1 + scale) * multiplier**2 * _VARIANCE).sqrt()) / (2 + 2 * scale)
    min_effect = pl.max_horizontal(multiplier * pl.col("error"), root)
    detectable = pl.when(~IS_SIGNIFICANT, min_effect <= 1).then(min_effect)
    return tests.with_columns(detectable=detectable).drop("error", "variance", "groups")


def add_holm_p_values(tests: pl.DataFrame, family: Sequence[str]) -> pl.DataFrame:
    """Add `p_holm`, Holm-corrected within each `family`. Tests with a null `p_value` do not count."""
    p = pl.col("p_value")
    keys = _get_family_keys(tests, family)
    adjusted = ((p.count() - pl.int_range(pl.len())) * p).cum_max().clip(upper_bound=1).over(keys)
    return tests.with_row_index().sort(p, nulls_last=True).with_columns(p_holm=adjusted).sort("index").drop("index")


def _get_family_keys(tests: pl.DataFrame, family: Sequence[str]) -> list[pl.Expr]:
    """Put tests with disqualifying marks in a separate family, so that they do not affect the other tests."""
    return [*map(pl.col, family), *[IS_USABLE.alias("is_usable")] * ("marks" in tests.columns)]


def aggregate_macro_average(name: str, low: str, high: str) -> list[pl.Expr]:
    """Aggregate the column `name` into its unweighted mean, and `low` and `high` into a MOVER interval."""
    value = pl.col(name)
    mean = pl.when(value.null_count() == 0).then(value.mean())
    below, above = (((pl.col(end) - value) ** 2).sum().sqrt() / pl.len() for end in (low, high))
    return [mean.alias(name), (mean - below).alias(low), (mean + above).alias(high)]


def average_over_datasets(cells: pl.DataFrame, by: Sequence[str], name: str) -> pl.DataFrame:
    """Macro-average the column `name` over datasets, with its confidence interval."""
    datasets = pl.col("dataset").sort().str.join(", ").alias("datasets")
    groups = cells.drop_nulls(name).group_by(by, maintain_order=True)
    return groups.agg(datasets, pl.sum("n"), *aggregate_macro_average(name, "ci_low", "ci_high"), MERGED_MARKS)

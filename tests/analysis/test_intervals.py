from unittest.mock import patch

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.proportion import proportion_confint

from metaphor.analysis.diagnostics import compute_diagnostics
from metaphor.analysis.intervals import (
    add_holm_p_values,
    average_over_datasets,
    compute_paired_test,
    estimate_proportion,
)

STUDY_COUNT = 3000


def simulate_clustered_outcomes(rate, groups, seed):
    """Simulate `STUDY_COUNT` studies with groups of 1 to 7 pairs and an intra-cluster correlation of 2/3."""
    rng = np.random.default_rng(seed)
    group = np.repeat(np.arange(STUDY_COUNT * groups), np.tile(np.arange(groups) % 7 + 1, STUDY_COUNT))
    probability = rng.beta(rate / 2, (1 - rate) / 2, STUDY_COUNT * groups)[group]
    return pl.DataFrame(
        {"study": group // groups, "group_id": group, "correct": 1.0 * (rng.random(len(group)) < probability)}
    )


def compute_coverage(cells, true_value):
    return ((cells["ci_low"] <= true_value) & (true_value <= cells["ci_high"])).mean()


@pytest.mark.parametrize(("rate", "groups"), [(0.5, 30), (0.7, 126), (0.93, 126)])
def test_accuracy_interval_coverage_under_clustering(rate, groups):
    rows = simulate_clustered_outcomes(rate, groups, 0)
    assert 0.93 <= compute_coverage(estimate_proportion(rows, ["study"], pl.col("correct"), "accuracy"), rate) <= 0.97
    unclustered = estimate_proportion(
        rows.with_columns(group_id=pl.int_range(pl.len())), ["study"], pl.col("correct"), "accuracy"
    )
    assert compute_coverage(unclustered, rate) < 0.8


@pytest.mark.parametrize(("other", "groups"), [(0.8, 30), (0.8, 126), (0.65, 126)])
def test_paired_test_coverage_and_type_1_error(other, groups):
    rows = simulate_clustered_outcomes(0.8, groups, 1).with_columns(
        other=simulate_clustered_outcomes(other, groups, 2)["correct"]
    )
    tests = compute_paired_test(rows, ["study"], pl.col("other") - pl.col("correct"))
    assert 0.93 <= compute_coverage(tests, other - 0.8) <= 0.97
    rejection_rate = (tests["p_value"] < 0.05).mean()
    assert 0.03 <= rejection_rate <= 0.06 if other == 0.8 else rejection_rate > 0.6


def test_macro_average_interval_coverage():
    parts = [
        estimate_proportion(
            simulate_clustered_outcomes(rate, groups, groups), ["study"], pl.col("correct"), "accuracy"
        ).with_columns(dataset=pl.lit(str(rate)), marks=pl.lit(""))
        for rate, groups in ((0.6, 40), (0.9, 120))
    ]
    assert 0.93 <= compute_coverage(average_over_datasets(pl.concat(parts), ["study"], "accuracy"), 0.75) <= 0.97


def make_cell(values, group_size=1):
    return pl.DataFrame({"cell": 0, "group_id": np.arange(len(values)) // group_size, "value": 1.0 * np.array(values)})


@pytest.mark.parametrize("correct_count", [0, 700, 1000])
def test_independent_pairs_match_wilson_interval(correct_count):
    cell = estimate_proportion(
        make_cell([1] * correct_count + [0] * (1000 - correct_count)), ["cell"], pl.col("value"), "accuracy"
    )
    assert cell["ci_low", "ci_high"].row(0) == pytest.approx(
        proportion_confint(correct_count, 1000, method="wilson"), abs=1e-4
    )


def test_each_group_counts_once_at_100_percent():
    cell = estimate_proportion(make_cell([1] * 1000, 10), ["cell"], pl.col("value"), "accuracy")
    assert cell["ci_low"].item() == pytest.approx(proportion_confint(100, 100, method="wilson")[0], abs=2e-3)


def test_few_flips_give_nonzero_width_and_no_significance():
    unchanged = compute_paired_test(make_cell([0] * 100), ["cell"], pl.col("value")).row(0, named=True)
    assert (unchanged["p_value"], unchanged["ci_high"]) == (1, pytest.approx(0.039, abs=0.002))
    for differences in ([-1] * 4 + [0] * 500, [-1] * 5):
        assert compute_paired_test(make_cell(differences), ["cell"], pl.col("value"))["p_value"].item() > 0.05


@given(st.lists(st.sampled_from([0, 0.5, 1]), min_size=1, max_size=40), st.integers(1, 5))
def test_interval_contains_estimate_and_agrees_with_p_value(values, group_size):
    rows = make_cell(values, group_size)
    _, _, rate, low, high = estimate_proportion(rows, ["cell"], pl.col("value"), "rate").row(0)
    assert 0 <= low <= rate <= high <= 1
    assert low < high
    _, _, difference, low, high, p = compute_paired_test(rows, ["cell"], -pl.col("value")).row(0)[:6]
    assert -1 <= low <= difference <= high <= 1
    assert (p is not None and p < 0.05) == (high < 0)


@given(st.lists(st.floats(0, 1), min_size=1, max_size=12))
def test_holm_correction_matches_statsmodels(p_values):
    tests = pl.DataFrame({"family": [0] * len(p_values) + [0, 1], "p_value": [*p_values, None, 0.04]})
    with patch("gc.collect"):  # statsmodels collects garbage at every call, which is slow.
        expected = [*multipletests(p_values, method="holm")[1], None, 0.04]
    assert add_holm_p_values(tests, ["family"])["p_holm"].to_list() == pytest.approx(expected)


@pytest.mark.parametrize(("share", "recalls"), [(0.5, (0.8, 0.3)), (0.15, (0.75, 0.9))])
def test_balanced_accuracy_and_auc_interval_coverage(share, recalls):
    rng = np.random.default_rng(3)
    group = np.repeat(np.arange(1500 * 200), 2)
    is_entailed = rng.random(len(group)) < share
    # The two pairs of a group share most of their noise.
    noise = 0.8 * rng.normal(size=len(group) // 2)[group] + 0.6 * rng.normal(size=len(group))
    pairs = pl.DataFrame(
        {
            "model": group // 200,
            "group_id": group,
            "gold": np.where(is_entailed, "entailment", "not_entailment"),
            "correct": 1.0 * (norm.cdf(noise) < np.where(is_entailed, *recalls)),
            "score": norm.cdf(noise + is_entailed),
        }
    ).with_columns(prompt=0, dataset=0, variant=0, unk=0.0, predicts_entailment=0.0, marks=pl.lit(""))
    pairs = pairs.with_columns(likelier="correct", low_mass_rate=0.0, errors=0, rows=1, score_marks="marks")
    table = compute_diagnostics(pairs)
    for name, true_value in {"balanced": np.mean(recalls), "auc": norm.cdf(0.5**0.5)}.items():
        assert (
            0.93
            <= compute_coverage(table.select(ci_low=f"{name}_low", ci_high=f"{name}_high"), float(true_value))
            <= 0.99
        )

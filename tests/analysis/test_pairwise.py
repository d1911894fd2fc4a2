import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm

from metaphor.analysis.intervals import apply_holm_correction, compute_paired_test
from metaphor.analysis.pairs import build_instance_table, build_pair_table
from metaphor.analysis.pairwise import MIN_CONTRASTS, compute_pairwise_accuracy, find_shared_sentences
from metaphor.analysis.validation import validate_predictions
from tests.simulate import ENTAILMENT, NOT_ENTAILMENT, build_study, make_predictions, simulate_contrasts


def compute_pairwise_table(rows):
    validated = validate_predictions(rows.lazy())
    return compute_pairwise_accuracy(
        build_pair_table(validated), find_shared_sentences(build_instance_table(validated))
    )


@settings(max_examples=10)
@given(st.lists(st.tuples(st.sampled_from("ab"), st.booleans(), st.integers(-1, 2)), min_size=8, max_size=20))
def test_pairwise_accuracy_matches_brute_force(pairs):
    rows = make_predictions(
        *(
            ("met", index, ENTAILMENT if gold else NOT_ENTAILMENT, ENTAILMENT if score > 0 else NOT_ENTAILMENT)
            for index, (_, gold, score) in enumerate(pairs)
        )
    )
    premises, _, scores = map(pl.Series, zip(*pairs, strict=True))
    actual = compute_pairwise_table(rows.with_columns(premise=premises, score=scores))[
        "n", "accuracy", "both_right"
    ].rows()
    score_pairs = [(a[2], b[2]) for a in pairs for b in pairs if a[0] == b[0] and a[1] and not b[1]]
    expected = (
        [(len(score_pairs), *np.mean([((np.sign(a - b) + 1) / 2, a > 0 >= b) for a, b in score_pairs], 0))]
        if score_pairs
        else []
    )
    assert actual == [pytest.approx(row) if row[0] >= MIN_CONTRASTS else (row[0], None, None) for row in expected]


@pytest.mark.parametrize(("groups", "max_pairs_per_label"), [(60, 1), (40, 4)])
def test_interval_coverage_with_shared_sentences(groups, max_pairs_per_label):
    rows = simulate_contrasts(1000 * groups, max_pairs_per_label=max_pairs_per_label).with_columns(
        dataset=pl.col("group_id") // groups
    )
    table, true_value = compute_pairwise_table(rows), float(norm.cdf(0.5**0.5))
    assert 0.93 <= ((table["ci_low"] <= true_value) & (true_value <= table["ci_high"])).mean() <= 0.97


def test_contrasts_are_counted_without_materializing():
    table = compute_pairwise_table(simulate_contrasts(10_000).with_columns(premise=pl.lit("one")))
    assert table["n", "accuracy"].row(0) == (10**8, pytest.approx(norm.cdf(0.5**0.5), abs=0.01))


def test_variant_inherits_met_contrasts_and_is_tested_on_each_measure():
    lit = simulate_contrasts(skill=0).with_columns(variant=pl.lit("lit"), premise=pl.format("own {}", "pair_id"))
    result = build_study(simulate_contrasts(skill=2), lit)
    met, paraphrased = result.pairwise_accuracy["accuracy"]
    assert result.pairwise_accuracy["n"].to_list() == [200, 200]
    assert result.measure_flips["measure"].to_list() == ["accuracy", "likelier", "choice"]
    assert result.measure_flips["difference"][-1] == pytest.approx(paraphrased - met)
    assert (result.measure_flips["p_holm"] < 0.001).all()
    assert result.baselines.filter(floor="majority")["choice"].to_list() == [0.5, 0.5]


@pytest.mark.parametrize("answer", [None, "Well,"])
def test_low_label_mass_withholds_scores_only_for_generated_responses(answer):
    cell = build_study(
        simulate_contrasts(15).with_columns(answer=pl.lit(answer, pl.String), label_mass=1e-6)
    ).accuracy.row(0, named=True)
    assert cell["likelier"] == (None if answer else cell["accuracy"])
    assert (cell["choice"] is None) == bool(answer)


@pytest.mark.parametrize(("noise", "min_power", "max_power"), [(0.1, 0.72, 0.86), (0.0, 0.75, 0.95)])
def test_minimum_detectable_effect_has_80_percent_power(noise, min_power, max_power):
    rng, size, family_size = np.random.default_rng(0), 400, 5

    def simulate_tests(shift):
        """Simulate studies of five tests each, of which only the first has a true difference."""
        test = np.repeat(np.arange(500 * family_size), size)
        uniform, effect = rng.random(len(test)), shift * (test % family_size == 0)
        value = 1.0 * (uniform < noise + effect) - (uniform > 1 - noise)
        rows = pl.DataFrame({"study": test // family_size, "test": test % family_size, "value": value}).with_row_index(
            "group_id"
        )
        return apply_holm_correction(compute_paired_test(rows, ["study", "test"], pl.col("value")), ["study"]).filter(
            test=0
        )

    actual = simulate_tests(simulate_tests(0)["detectable"].mean())
    assert min_power <= (actual["p_holm"] < 0.05).mean() <= max_power
    assert actual.filter(pl.col("p_holm") < 0.05)["detectable"].count() == 0

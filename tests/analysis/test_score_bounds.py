"""Bounded or missing scores neither bias a measure nor disappear without a mark."""

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from metaphor.analysis.comparisons import compare_models_by_pairwise_accuracy
from metaphor.analysis.pairwise import count_contrasts
from metaphor.reporting.narrative.findings import build_findings
from metaphor.reporting.narrative.warnings import list_terminal_notes
from tests.simulate import ENTAILMENT, NOT_ENTAILMENT, build_study, simulate_contrasts


def make_scored_rows(**options):
    probability = pl.col("p_entailment")
    return simulate_contrasts(**options).with_columns(score=(probability / (1 - probability)).log())


def clip_scores(rows, limit):
    score = pl.col("score").clip(-limit, limit)
    return rows.with_columns(
        score=score, p_entailment=1 / (1 + (-score).exp()), score_is_bound=pl.col("score").abs() > limit
    )


def test_bounds_that_determine_every_contrast_give_the_exact_values():
    exact = make_scored_rows(skill=3)
    bounded = clip_scores(exact, 2.5)
    assert bounded["score_is_bound"].sum() > 40
    columns = ("n", "likelier", "choice", "choice_low", "choice_high", "contrasts", "choice_marks")
    assert build_study(bounded).accuracy[columns].row(0) == pytest.approx(build_study(exact).accuracy[columns].row(0))


def test_undetermined_contrasts_are_marked_and_covered_by_the_interval():
    exact = make_scored_rows(skill=2, bias=4)
    expected, result = build_study(exact), build_study(clip_scores(exact, 2))
    cell, diagnostics = result.accuracy.row(0, named=True), result.diagnostics.row(0, named=True)
    assert (cell["contrasts"], cell["choice_marks"], cell["likelier_marks"]) == (200, "##", "")
    assert cell["choice_low"] < expected.accuracy["choice"].item() < cell["choice_high"]
    assert diagnostics["auc_low"] < expected.diagnostics["auc"].item() < diagnostics["auc_high"]
    assert diagnostics["auc_marks"] == "##"
    assert any(note.startswith("## ") for note in list_terminal_notes(result))
    assert not any("Pairwise accuracy on" in sentence for sentence in build_findings(result)["m"])


def test_bounds_propagate_to_model_and_variant_comparisons():
    exact = make_scored_rows(skill=2, bias=4)
    bounded = clip_scores(exact, 2)
    result = build_study(bounded, exact.with_columns(variant=pl.lit("lit")), exact.with_columns(model=pl.lit("other")))
    for tests in (
        result.measure_flips.filter(measure="choice"),
        compare_models_by_pairwise_accuracy(result.pairs, result.sentences),
    ):
        [test] = tests.rows(named=True)
        assert (test["marks"], test["n"]) == ("##", 200)
        assert test["ci_low"] < 0 < test["ci_high"]


@pytest.mark.parametrize(("missing_count", "marks"), [(0, ""), (2, "^"), (33, "^^")])
def test_missing_scores_mark_only_the_measures_that_use_them(missing_count, marks):
    rows = simulate_contrasts().with_columns(
        pl.when(pl.col("pair_id") >= missing_count).then("p_entailment"),
        slices=pl.concat_list(pl.struct(slice=pl.lit("genre"), value=pl.lit("news"))),
    )
    result = build_study(rows)
    assert result.accuracy["n", "marks", "likelier_marks", "choice_marks"].row(0) == (400, "", marks, marks)
    assert {result.diagnostics["auc_marks"].item(), result.slices["choice_marks"].item()} == {marks}


def test_withheld_measures_are_reported():
    rows = simulate_contrasts().with_columns(pl.when(pl.col("pair_id") >= 100).then("p_entailment"))
    assert any("argmax and pairwise accuracy are n/a" in note for note in list_terminal_notes(build_study(rows)))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.booleans(), st.integers(-4, 4).filter(bool), st.integers(0, 3)), min_size=2, max_size=10))
def test_true_wins_lie_within_the_undetermined_range(pairs):
    """Each pair has a gold label, a stored score, and the excess of its true score over that bound."""
    pairs = [(True, 1, 0), (False, 1, 0), *pairs]
    rows = pl.DataFrame(
        [(ENTAILMENT if gold else NOT_ENTAILMENT, float(score), excess > 0) for gold, score, excess in pairs],
        ["gold", "score", "score_is_bound"],
        orient="row",
    ).with_columns(cell=0, sentence=0, group_id=0, correct=1.0)
    true_scores = [(gold, score + excess * (1 if score > 0 else -1)) for gold, score, excess in pairs]
    outcomes = [(a > b) + (a == b) / 2 for gold, a in true_scores if gold for other, b in true_scores if not other]
    wins, undetermined, contrast_count = count_contrasts(rows, ["cell"], ["score"])[
        "score", "undetermined", "contrasts"
    ].row(0)
    assert contrast_count == len(outcomes)
    assert abs(sum(outcomes) - wins) <= undetermined / 2

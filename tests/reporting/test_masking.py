"""The `masking` table, its confidence intervals and its findings, on planted models."""

import numpy as np
import polars as pl
import pytest
from scipy.stats import norm

from metaphor.analysis.examples import build_paraphrase_table
from metaphor.analysis.masking import SCORE_VARIANTS, estimate_masking_effects
from metaphor.reporting.figures import per_model
from metaphor.reporting.narrative.caveats import list_caveats
from metaphor.reporting.narrative.masking_findings import describe_masking
from metaphor.reporting.narrative.summary import build_summary
from metaphor.reporting.review import build_review
from metaphor.reporting.review_file import parse_entries
from metaphor.reporting.tables.registry import build_tables
from metaphor.reporting.terminal import print_masking
from tests.simulate import ENTAILMENT, NOT_ENTAILMENT, build_study, inject_unparsed


def simulate_masking(skills, model="m", group_count=200, replicate_count=1, seed=0):
    """Simulate groups of 1 to 3 contrasts, with one dataset per replicate. `skills` is for met, masked and control.

    The margin of a pair is its skill plus standard normal noise, of which half the variance is shared by its group.
    """
    rng = np.random.default_rng(seed)
    group = np.repeat(np.arange(group_count * replicate_count), 2 * rng.integers(1, 4, group_count * replicate_count))
    index = np.arange(len(group))
    pairs = pl.DataFrame({"pair_id": index, "group_id": group, "dataset": group // group_count}).cast(pl.String)
    pairs = pairs.with_columns(
        model=pl.lit(model),
        prompt=pl.lit("cot"),
        premise=pl.Series(index // 2).cast(pl.String),
        hypothesis=pl.format("hypothesis {}", "pair_id"),
        gold=np.where(index % 2, NOT_ENTAILMENT, ENTAILMENT),
    )

    def sample_noise():
        return (rng.normal(size=group[-1] + 1)[group] + rng.normal(size=len(group))) / 2

    shared_noise, parts = sample_noise(), []
    for variant, skill in zip(SCORE_VARIANTS.values(), skills, strict=True):
        score = (skill + shared_noise + sample_noise()) * np.where(index % 2, -1, 1)
        prediction = np.where(score > 0, ENTAILMENT, NOT_ENTAILMENT)
        parts.append(pairs.with_columns(variant=pl.lit(variant), score=score, prediction=prediction))
    return pl.concat(parts).with_columns(p_entailment=1 / (1 + (-pl.col("score")).exp()), label_mass=1.0)


def build_tables_by_name(study):
    review = build_review(build_paraphrase_table(study.instances, study.pairs), parse_entries(None), study.audit)
    return {table.name: table for section in build_tables(study, review).values() for table in section}


def estimate_replicates(rows):
    """Compute the `masking` table of valid `rows` without a `Study`, whose validation dominates the time."""
    pairs = rows.drop("premise", "hypothesis").with_columns(
        correct=(pl.col("prediction") == pl.col("gold")).cast(float),
        score_is_bound=False,
        marks=pl.lit(""),
        score_marks=pl.lit(""),
    )
    return estimate_masking_effects(pairs, rows.select("dataset", "variant", "pair_id", sentence="premise", main=True))


@pytest.fixture(scope="module")
def planted():
    skills = {"ignores": (1.5, 1.5, 1.5), "needs": (1.5, 0, 1.5), "guesses": (0, 0, 0)}
    return build_study(*(simulate_masking(values, model, 400) for model, values in skills.items()))


def test_retained_separates_planted_models(planted):
    for measure in ("accuracy", "choice"):
        rows = planted.masking.filter(measure=measure)
        assert rows["retained"].to_list() == [pytest.approx(1, abs=0.1), pytest.approx(0, abs=0.1), None]
        assert (rows["p_holm"] < 0.05).to_list() == [False, True, False]
        assert rows["estimate"].to_list() == pytest.approx(rows["masked"] - rows["control"])
        assert rows["met"].to_list() == pytest.approx(planted.accuracy.filter(variant="met")[measure])


def test_findings_state_the_size_of_the_effect(planted, capsys):
    findings = {model: " ".join(describe_masking(planted, model)) for model in planted.masking["model"]}
    row = planted.masking.filter(model="needs", measure="choice").row(0, named=True)
    assert f"is {row['met']:.1%} with the metaphor and {row['masked']:.1%} with it masked" in findings["needs"]
    assert "which is significant" in findings["needs"]
    assert "which is not significant. The minimum detectable effect" in findings["ignores"]
    assert "no retained share is estimated" in findings["guesses"]
    [item] = [item for item in build_summary(planted) if item.question == "Does the score need the metaphor?"]
    assert "is retained with the metaphor masked" in item.text
    print_masking(planted.masking)
    assert f"{100 * row['control']:.1f}" in capsys.readouterr().out


def test_masks_enter_no_average_ranking_or_comparison():
    rows = simulate_masking((1.5, 0, 1), "a", 10)
    rows = pl.concat([rows, rows.with_columns(model=pl.lit("b"))])
    with_masks, without_masks = (build_tables_by_name(build_study(part)) for part in (rows, rows.filter(variant="met")))
    changed = {name for name, table in with_masks.items() if table.rows != without_masks[name].rows}
    assert changed == {"masking", "accuracy", "diagnostics", "choice", "surface"}


def test_figure_shows_models_with_and_without_retained(planted, monkeypatch):
    monkeypatch.setattr(per_model, "FIGURES", [spec for spec in per_model.FIGURES if spec.name == "masking"])
    figures = {figure.model: figure.contents["svg"] for figure in per_model.draw_model_figures(planted)}
    assert [b"n/a" in svg for svg in figures.values()] == [False, False, True]


def test_predicting_the_majority_label_retains_nothing():
    rows = simulate_masking((2, 0, 2)).filter((pl.col("gold") == ENTAILMENT) | pl.col("pair_id").str.ends_with("1"))
    is_masked = pl.col("variant") == "masked"
    rows = rows.with_columns(prediction=pl.when(is_masked).then(pl.lit(ENTAILMENT)).otherwise("prediction"))
    row = build_study(rows).masking.row(0, named=True)
    assert (row["masked"] > 0.8, row["retained"], row["marks"]) == (True, pytest.approx(0), "")


def test_only_pairs_with_all_three_variants_count():
    rows = simulate_masking((1, 0, 1), group_count=30, replicate_count=2)
    rows = rows.filter((pl.col("variant") == "met") | (pl.col("pair_id").cast(int) < 40))
    study = build_study(rows)
    assert study.masking["dataset", "measure", "n"].rows() == [("0", "accuracy", 40), ("0", "choice", 20)]
    caveats = " ".join(caveat.text for caveat in list_caveats(study))
    assert "0: masking uses 40 of the" in caveats
    assert "Masking leaves out 1:" in caveats
    assert build_study(rows.remove(variant="masked-control")).masking.is_empty()


@pytest.mark.parametrize(("columns", "measure"), [(("score", "p_entailment"), "accuracy"), (("prediction",), "choice")])
def test_labels_or_scores_alone_give_their_measure(columns, measure):
    rows = simulate_masking((2, 0, 2), group_count=30).with_columns(pl.when(False).then(pl.col(columns)))
    assert build_study(rows).masking.drop_nulls("retained")["measure"].to_list() == [measure]


def test_unparsed_responses_mark_accuracy_only():
    study = build_study(inject_unparsed(simulate_masking((2, 0, 2), group_count=30)))
    assert study.masking["marks"].to_list() == ["?", ""]


@pytest.mark.parametrize(
    ("replicate_count", "tolerance"), [(100, 0.06), pytest.param(2000, 0.02, marks=pytest.mark.soak)]
)
def test_intervals_cover_true_values_with_correlated_groups(replicate_count, tolerance):
    skills = np.array([1.0, 0.5, 0.8])
    table = estimate_replicates(simulate_masking(skills, group_count=100, replicate_count=replicate_count))
    # The sum of a contrast's two margins has twice the skill as its mean, and a variance of 3.
    for measure, (met, masked, control) in {
        "accuracy": norm.cdf(skills),
        "choice": norm.cdf(2 * skills / 3**0.5),
    }.items():
        coverage = table.filter(measure=measure).select(
            estimate=pl.lit(masked - control).is_between("ci_low", "ci_high").mean(),
            retained=pl.lit((masked - 0.5) / (met - 0.5)).is_between("retained_low", "retained_high").mean(),
        )
        print(measure, coverage.row(0, named=True))
        assert coverage.row(0) == pytest.approx((0.95, 0.95), abs=tolerance)


def test_retained_is_rarely_estimated_at_chance_and_never_below_it():
    at_chance, below_chance = (
        estimate_replicates(simulate_masking((skill, 0, 0), group_count=30, replicate_count=count))["retained"]
        for skill, count in ((0, 200), (-1, 5))
    )
    assert at_chance.is_not_null().mean() < 0.05
    assert below_chance.is_null().all()

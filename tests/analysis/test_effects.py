import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf
from rapidfuzz.distance import Levenshtein

from metaphor.analysis.comparisons import compute_flips
from metaphor.analysis.effects import build_design_table, estimate_effects
from metaphor.analysis.intervals import IS_SIGNIFICANT
from metaphor.analysis.pairs import build_instance_table, build_pair_table
from metaphor.analysis.surface import add_surface_features
from metaphor.analysis.validation import validate_predictions
from tests.simulate import ENTAILMENT, NOT_ENTAILMENT, build_study, simulate_predictions


def fit_effects(predictions):
    rows = validate_predictions(predictions.lazy())
    pairs = build_pair_table(rows)
    return estimate_effects(
        build_design_table(pairs, add_surface_features(build_instance_table(rows))), compute_flips(pairs)
    )


def compute_detection_rate(effects, term):
    return effects.filter(term=term).select((pl.col("ci_low") > 0) | (pl.col("ci_high") < 0)).to_series().mean()


def simulate_studies(count, **effects):
    return fit_effects(
        pl.concat(
            simulate_predictions(seed=seed, model=str(seed), dataset=str(seed), **effects) for seed in range(count)
        )
    )


# The number of simulated studies, and the allowed range of a 5% error rate. For 100 it is the 99% binomial interval.
with_calibration_sizes = pytest.mark.parametrize(
    ("study_count", "min_rate", "max_rate"), [(100, 0.01, 0.11), pytest.param(400, 0.03, 0.07, marks=pytest.mark.soak)]
)


@with_calibration_sizes
def test_overlap_effect_is_not_attributed_to_paraphrasing(study_count, min_rate, max_rate):
    effects, gap = simulate_studies(study_count, overlap=0.5)
    assert compute_detection_rate(effects, "overlap") > 0.95
    assert min_rate <= compute_detection_rate(effects, "literal") <= max_rate
    assert gap["before"].mean() < -0.1
    assert gap["after"].count() == study_count
    assert min_rate <= ((gap["after_low"] >= 0) | (gap["after_high"] <= 0)).mean() <= max_rate


@with_calibration_sizes
def test_paraphrasing_effect_is_not_attributed_to_overlap(study_count, min_rate, max_rate):
    effects, gap = simulate_studies(study_count, literal=-1.2)
    assert compute_detection_rate(effects, "literal") > 0.95
    for term in ("overlap", "overlap:gold", "length"):
        assert min_rate <= compute_detection_rate(effects, term) <= max_rate
    assert gap["after"].mean() == pytest.approx(gap["before"].mean(), abs=0.005)


def test_simulated_effects_are_recovered_in_documented_units():
    effects, _ = fit_effects(simulate_predictions(5000, literal=-0.5, overlap=0.2, overlap_bias=0.6, group_sd=0))
    estimates = dict(effects["term", "estimate"].rows())
    assert [estimates[term] for term in ("literal", "overlap", "overlap:gold", "length")] == pytest.approx(
        [-0.5, 0.2, 0.6, 0], abs=0.06
    )


def test_pooled_fit_matches_statsmodels():
    rows = pl.concat(
        [simulate_predictions(overlap_bias=0.5), simulate_predictions(seed=1, intercept=1.5, literal=-1, dataset="e")]
    )
    frame = rows.to_pandas()
    frame["overlap"] = [10 * Levenshtein.normalized_similarity(*pair) for pair in rows["premise", "hypothesis"].rows()]
    frame["overlap"] -= frame.groupby("dataset")["overlap"].transform("mean")
    frame = frame.assign(
        correct=1.0 * (frame.gold == frame.prediction),
        gold=(frame.gold == ENTAILMENT) - 0.5,
        literal=1.0 * (frame.variant == "lit"),
        length=np.log2(frame.premise.str.split().str.len()),
    )
    groups = (frame.dataset + frame.group_id).factorize()[0]
    formula = smf.logit("correct ~ literal + length + overlap * gold + C(dataset, Sum) * gold", frame)
    reference = formula.fit(cov_type="cluster", cov_kwds={"groups": groups}, use_t=True, disp=0)
    for term, *actual in fit_effects(rows)[0].filter(dataset="all")["term", "estimate", "ci_low", "ci_high"].rows():
        assert actual == pytest.approx([reference.params[term], *reference.conf_int().loc[term]], abs=2e-3)


def test_separation_gives_significant_term_with_wide_interval():
    rows = simulate_predictions().with_columns(prediction=pl.when(variant="met").then("gold").otherwise("prediction"))
    effects, gap = fit_effects(rows)
    [literal] = effects.filter(IS_SIGNIFICANT).rows(named=True)
    assert literal["term"] == "literal"
    assert -20 < literal["ci_low"] < literal["ci_high"] - 4 < literal["ci_high"] < -2
    assert "perfectly" in literal["note"]
    assert gap["after_low"].item() < gap["before"].item() < gap["after_high"].item()
    assert fit_effects(simulate_predictions(intercept=3, literal=-2))[0]["note"].count() == 0


@pytest.mark.parametrize(("quantile", "sign"), [(0.5, 1), (0.8, 1), (0.3, -1)])
def test_overlap_only_model_has_finite_significant_overlap_bias(paper_datasets, quantile, sign):
    pairs = add_surface_features(pl.concat(paper_datasets["figurative-nli"][variant] for variant in ("met", "lit")))
    is_high_overlap = sign * (pl.col("overlap") - pl.col("overlap").quantile(quantile)) > 0
    prediction = pl.when(is_high_overlap).then(pl.lit(ENTAILMENT)).otherwise(pl.lit(NOT_ENTAILMENT))
    result = build_study(pairs.with_columns(model=pl.lit("m"), prompt=pl.lit("p"), prediction=prediction))
    [bias] = result.overlap_bias.rows(named=True)
    assert 5 < sign * bias["estimate"] < 100
    assert bias["ci_high"] - bias["ci_low"] > 5
    assert bias["p_holm"] < 0.001
    assert set(result.effects.filter(IS_SIGNIFICANT)["term"]) <= {"gold", "overlap:gold"}


@pytest.mark.parametrize(
    ("transform", "expected_terms", "note"),
    [
        (lambda rows: rows.filter(pl.col("group_id").cast(int) < 5), set(), "fewer than 20"),
        (lambda rows: rows.with_columns(prediction=pl.lit(ENTAILMENT)), set(), "hardly vary"),
        (lambda rows: rows.with_columns(prediction=pl.lit("unk")), set(), "hardly vary"),
        (lambda rows: rows.filter(gold=ENTAILMENT), {"literal", "overlap", "length"}, "one gold label"),
        (
            lambda rows: rows.with_columns(premise=pl.lit("a"), hypothesis=pl.lit("b")),
            {"literal", "gold"},
            "cannot separate overlap, length",
        ),
    ],
)
def test_inestimable_terms_are_null_with_note(transform, expected_terms, note):
    effects, gap = fit_effects(transform(simulate_predictions()))
    assert set(effects.drop_nulls("estimate")["term"]) == expected_terms
    assert note in effects["note"][0]
    assert gap["before"].count() == 1

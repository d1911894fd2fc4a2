"""Matched and calibrated accuracy, the heuristic subsets, and precision and recall."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.metrics import precision_recall_fscore_support

from metaphor.analysis.baselines import SAMPLE_HASH
from metaphor.analysis.calibration import compute_calibrated_accuracy
from metaphor.analysis.matching import compute_heuristic_accuracy, compute_matched_accuracy, list_heuristic_members
from metaphor.analysis.surface import add_surface_features
from metaphor.reporting.html.table_data import TablePacker, list_subset_members
from metaphor.reporting.narrative import surface_findings
from metaphor.reporting.tables.table import build_table
from tests.confounded import add_predictions, plant_surface_models, simulate_confounded_pairs
from tests.simulate import ENTAILMENT, NOT_ENTAILMENT, build_study, inject_unparsed, make_predictions

IS_ENTAILED = pl.col("gold") == ENTAILMENT


def get_values(table, column):
    return dict(table["model", column].rows())


def make_scored_predictions(labels, scores, is_bound=False):
    names = [ENTAILMENT if label else NOT_ENTAILMENT for label in labels]
    rows = make_predictions(*(("met", index, name, name) for index, name in enumerate(names)))
    return rows.with_columns(score=np.array(scores, float), score_is_bound=np.broadcast_to(is_bound, len(names)).copy())


@pytest.fixture(scope="module")
def planted_study():
    return build_study(plant_surface_models(simulate_confounded_pairs(700)))


def test_surface_models_score_chance_on_matched_and_an_informed_model_keeps_its_score(planted_study):
    accuracy, matched = (get_values(planted_study.adjusted_accuracy, name) for name in ("accuracy", "matched"))
    for model in ("overlap", "length", "both"):
        assert accuracy[model] > 0.58
        assert matched[model] == pytest.approx(0.5, abs=0.03)
    assert matched["informed"] == pytest.approx(accuracy["informed"], abs=0.02)
    assert matched["oracle"] == pytest.approx(1)


def test_heuristic_subsets_partition_each_cell_by_the_surface_baseline(planted_study):
    table = planted_study.heuristics
    baseline = planted_study.baselines.filter(floor="surface").row(0, named=True)
    aligned, misleading = table.filter(subset="aligned"), table.filter(subset="misleading")
    assert table["subset"].to_list() == ["aligned", "misleading"] * 5
    assert set(aligned["n"]) == {round(baseline["n"] * baseline["accuracy"])}
    assert set(aligned["n"] + misleading["n"]) == {baseline["n"]}
    assert get_values(aligned, "accuracy")["both"] > 0.9
    assert get_values(misleading, "accuracy")["both"] < 0.15
    assert get_values(misleading, "accuracy")["informed"] == pytest.approx(0.85, abs=0.04)


def test_page_query_of_a_heuristics_row_selects_the_pairs_of_its_own_sample():
    rows = plant_surface_models(simulate_confounded_pairs(40))
    study = build_study(rows.filter(model="both"), rows.filter(model="oracle").head(120))
    packed = TablePacker(study).pack_table(build_table("heuristics", "", "", study.heuristics, ["subset"]))
    members = list_subset_members(study)
    counts = [members.filter(subset=row["query"]["pairs"][0]).height for row in packed["rows"]]
    assert len(counts) == 4
    assert counts == study.heuristics["n"].to_list()


def test_findings_distinguish_a_surface_model_from_an_informed_one(planted_study):
    def describe_model(model):
        describers = surface_findings.describe_matched_accuracy, surface_findings.describe_heuristics
        return " ".join(sentence for describe in describers for sentence in describe(planted_study, model))

    assert "above 50% in no case" in describe_model("both")
    assert "above the second in 1 of 1 case" in describe_model("both")
    assert "by 0.0 points. It is then 100.0%, with a confidence interval above 50% in 1 of 1" in describe_model(
        "oracle"
    )
    assert "above the second in no case" in describe_model("informed")


def test_matching_uses_only_the_answered_pairs_if_many_requests_failed():
    rows = plant_surface_models(simulate_confounded_pairs(300)).filter(model="both")
    has_failed = IS_ENTAILED & (pl.col("premise").str.len_chars() > 30)
    with_errors = build_study(rows.with_columns(error=pl.when(has_failed).then(pl.lit("timeout")))).adjusted_accuracy
    assert with_errors["matched"].item() == pytest.approx(
        build_study(rows.remove(has_failed)).adjusted_accuracy["matched"].item()
    )
    assert with_errors["marks"].item() == "!!"


def test_one_failed_request_and_the_row_order_barely_change_matched():
    rows = plant_surface_models(simulate_confounded_pairs(100)).filter(model="informed")
    failed = rows.with_columns(model=pl.lit("failed"), error=pl.when(pl.row_index() == 0).then(pl.lit("timeout")))
    matched = get_values(
        build_study(rows, failed, rows.reverse().with_columns(model=pl.lit("reversed"))).adjusted_accuracy, "matched"
    )
    assert matched["reversed"] == pytest.approx(matched["informed"])
    assert matched["failed"] == pytest.approx(matched["informed"], abs=0.01)


@pytest.mark.parametrize("case", ["few groups", "one label", "separated", "probe", "no labels"])
def test_matched_is_null_where_it_cannot_be_estimated(case):
    rows = plant_surface_models(simulate_confounded_pairs(19 if case == "few groups" else 400)).filter(model="overlap")
    changes = {
        "one label": {"gold": pl.lit(ENTAILMENT)},
        "separated": {"gold": "prediction"},
        "probe": {"variant": pl.lit("shuffled")},
        "no labels": {"prediction": None, "score": 1.0},
    }
    study = build_study(rows.with_columns(**changes.get(case, {})))
    assert study.adjusted_accuracy["matched", "matched_low", "matched_high"].row(0) == (None, None, None)
    assert not list(surface_findings.describe_matched_accuracy(study, "overlap"))


def test_unparsed_responses_mark_matched_and_heuristics_but_not_calibrated():
    rows = plant_surface_models(simulate_confounded_pairs(60)).filter(model="oracle")
    study = build_study(inject_unparsed(rows.with_columns(score=IS_ENTAILED - 0.5)))
    assert study.adjusted_accuracy["marks", "calibrated", "calibrated_marks"].row(0) == ("?", 1, "")
    assert set(study.heuristics["marks"]) == {"?"}
    assert not list(surface_findings.describe_heuristics(study, "oracle"))
    assert "is 100.0%" in next(surface_findings.describe_calibrated_accuracy(study, "oracle"))


@pytest.mark.parametrize(
    ("labels", "scores", "is_bound", "expected", "marks"),
    [
        ([1, 1, 0, 0], [9, 8, 7, 6], False, 1, ""),
        ([1, 0, 1, 0, 0], [5, 4, 3, 2, 1], False, 0.6, ""),
        ([1, 0, 0, 0], [1, 1, 1, 1], False, 0.25**2 + 0.75**2, ""),
        ([1, 1, 0, 0], [np.inf, 1, 1, -np.inf], False, 0.75, ""),
        ([1, 1, 0, 0], [2, 1, -1, -2], True, 1, ""),
        ([1, 1, 0, 0], [3, 1, 2, -2], [False, True, False, False], 0.75, "##"),
        ([1, 1, 1], [1, 2, 3], False, None, ""),
    ],
)
def test_calibrated_accuracy_handles_bias_ties_and_bounds(labels, scores, is_bound, expected, marks):
    table = build_study(make_scored_predictions(labels, scores, is_bound)).adjusted_accuracy
    assert table["calibrated", "calibrated_marks"].row(0) == (pytest.approx(expected), marks)


@settings(max_examples=6)
@given(st.lists(st.tuples(st.booleans(), st.sampled_from([-2, -1, 1, 2]), st.integers(1, 3)), max_size=12))
def test_calibrated_interval_covers_every_outcome_that_bounded_scores_allow(rows):
    labels, scores, factors = map(np.array, zip((True, 1, 1), (False, 1, 1), *rows, strict=True))
    bounded = make_scored_predictions(labels, scores, factors > 1)
    exact = make_scored_predictions(labels, scores * factors).with_columns(model=pl.lit("exact"))
    table = compute_calibrated_accuracy(build_study(bounded, exact).pairs)
    assert 0 <= table["calibrated_low"][0] <= table["calibrated"][1] <= table["calibrated_high"][0] <= 1


def test_precision_recall_and_f1_match_scikit_learn():
    rows = inject_unparsed(plant_surface_models(simulate_confounded_pairs(30)).filter(model="both"), 0.2)
    expected = precision_recall_fscore_support(rows["gold"], rows["prediction"], labels=[ENTAILMENT], average=None)[:3]
    constant = rows.with_columns(model=pl.lit("constant"), prediction=pl.lit(NOT_ENTAILMENT))
    score_only = rows.with_columns(model=pl.lit("score-only"), prediction=None, score=1.0)
    assert build_study(rows, constant, score_only).diagnostics["precision", "recall", "f1"].rows() == [
        pytest.approx(np.concatenate(expected)),
        (None, 0, 0),
        (None, None, None),
    ]


def simulate_scored_dataset(group_count, seed):
    """Simulate a model that uses the label and the surface features, with a label bias and correlated groups."""
    pairs, rng = simulate_confounded_pairs(group_count, seed), np.random.default_rng([seed, 1])
    groups, sign = pairs["group_id"].cast(int).to_numpy(), np.where(pairs["gold"] == ENTAILMENT, 1, -1)
    skill, bias = rng.normal([[1.0], [0.5]], [[1.0], [0.5]], (2, group_count))[:, groups]
    score = sign * skill + bias + 0.5 * pairs["log_odds"].to_numpy() + rng.normal(size=pairs.height)
    return add_predictions(pairs, "m", score > 0).with_columns(
        score=score,
        score_is_bound=False,
        sign=sign,
        correct=(score * sign > 0) * 1.0,
        marks=pl.lit(""),
    )


def compute_population_values(rows):
    is_entailed, score = (rows["gold"] == ENTAILMENT).to_numpy(), rows["score"].to_numpy()
    correct, weights = (score > 0) == is_entailed, np.abs(is_entailed - expit(rows["log_odds"].to_numpy()))
    return {
        "matched": np.mean([np.average(correct[mask], weights=weights[mask]) for mask in (is_entailed, ~is_entailed)]),
        "calibrated": ((score > np.quantile(score, 1 - is_entailed.mean())) == is_entailed).mean(),
    }


def cross_validate_baseline(rows, population):
    """Add a linear baseline's `correct`, and each subset's population accuracy under that baseline's five fits."""
    (features, signs), (population_features, population_signs) = (
        (table.select(1.0, "overlap_effect", "length_effect").to_numpy(), table["sign"].to_numpy())
        for table in (rows, population)
    )
    folds = rows["group_id"].cast(int).to_numpy() % 5
    fits = np.array([np.linalg.lstsq(features[folds != fold], signs[folds != fold])[0] for fold in range(5)])
    aligned_share = (fits @ population_features.T * population_signs > 0).mean(axis=0)
    return rows.with_columns(
        SAMPLE_HASH,
        floor=pl.lit("surface"),
        correct=((features * fits[folds]).sum(axis=1) * signs > 0) * 1.0,
        aligned=np.average(population["correct"], weights=aligned_share),
        misleading=np.average(population["correct"], weights=1 - aligned_share),
    )


@pytest.mark.parametrize(
    ("dataset_count", "limits"), [(10, (0.7, 1)), pytest.param(800, (0.93, 0.97), marks=pytest.mark.soak)]
)
def test_interval_coverage_with_correlated_groups(dataset_count, limits):
    population, pairs = (simulate_scored_dataset(size * dataset_count, seed) for seed, size in enumerate((50, 100)))
    pairs = pairs.with_columns(dataset=(pl.col("group_id").cast(int) // 100).cast(str))
    baseline = pl.concat(cross_validate_baseline(rows, population) for rows in pairs.partition_by("dataset"))
    expected = baseline.unique("dataset").select(
        "dataset", "aligned", "misleading", **compute_population_values(population)
    )
    heuristics = compute_heuristic_accuracy(pairs, list_heuristic_members(baseline))
    intervals = {
        "matched": compute_matched_accuracy(pairs, add_surface_features(pairs)),
        "calibrated": compute_calibrated_accuracy(pairs),
        **{subset: heuristics.filter(subset=subset) for subset in ("aligned", "misleading")},
    }
    coverage = {}
    for name, table in intervals.items():
        rows = table.select("dataset", low=pl.col("^.+_low$"), high=pl.col("^.+_high$")).join(expected, on="dataset")
        coverage[name] = rows.filter(pl.col(name).is_between("low", "high")).height / dataset_count
    assert all(limits[0] <= rate <= limits[1] for rate in coverage.values()), coverage

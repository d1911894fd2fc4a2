import numpy as np
import polars as pl
import pytest

from metaphor.analysis.intervals import compute_clustered_mean, compute_macro_average_test, compute_paired_test
from metaphor.reporting.narrative.summary import build_summary, describe_scope
from metaphor.reporting.terminal import print_summary
from tests.simulate import ENTAILMENT, NOT_ENTAILMENT, build_study, inject_unparsed, simulate_contrasts, simulate_models

ACCURACY = (pl.col("gold") == pl.col("prediction")).mean()


def simulate_met(rates, groups=60, **names):
    return simulate_models(rates, groups, **names).filter(variant="met")


def test_ranking_finds_best_model_ties_and_overlap_bias():
    rows = simulate_met({"twin-a": 0.75, "best": 0.9, "twin-b": 0.75, "shallow": None}, 500)
    result = build_study(rows)
    [ranking], [headlines] = result.rankings, result.headlines
    assert dict(ranking.table["model", "rank"].rows()) == {"best": 1, "twin-a": 2, "twin-b": 2, "shallow": 4}
    assert dict(ranking.table["model", "accuracy"].rows()) == pytest.approx(
        dict(rows.group_by("model").agg(ACCURACY).rows())
    )
    assert headlines["above_floor"].to_list() == pytest.approx(
        headlines["accuracy"] - result.baselines["accuracy"].max()
    )
    assert headlines.filter(pl.col("overlap_p_holm") < 0.05)["model"].to_list() == ["shallow"]
    best, _, _, words = build_summary(result)
    assert best.text.startswith("best is significantly best")
    assert "share rank 2" in best.text
    assert "answers from shallow, by" in words.text
    assert "association" in words.evidence


def test_ranking_uses_common_data_and_lists_exclusions():
    rates = {"a": 0.7, "b": 0.7}
    shared = [simulate_met(rates, groups, dataset=name) for name, groups in (("d", 60), ("e", 25))]
    shared[0] = shared[0].remove(model="b", pair_id="0")
    extras = [
        simulate_met({"a": 1.0}, prompt="lucky"),
        simulate_met({"a": 1.0}, dataset="own"),
        simulate_met(rates, dataset="munch"),
    ]
    classifier = (
        pl.concat([*shared, extras[2]]).filter(model="b").with_columns(model=pl.lit("c"), prompt=pl.lit("classifier"))
    )
    [ranking] = build_study(*shared, *extras, classifier).rankings
    by_dataset = pl.concat(shared).remove(dataset="d", pair_id="0").group_by("model", "dataset").agg(ACCURACY)
    expected = dict(by_dataset.group_by("model").agg(pl.mean("gold")).rows())
    assert dict(ranking.table["model", "accuracy"].rows()) == pytest.approx(expected | {"c": expected["b"]})
    for words in ("pairs of d and e, under the prompt cot", "prompt lucky", "dataset own", "1 of the pairs", "munch"):
        assert words in describe_scope(ranking)


def test_model_difference_matches_paired_clustered_test():
    result = build_study(simulate_met({"a": 0.8, "b": 0.6}))
    a, b = (result.pairs.filter(model=name) for name in "ab")
    tests = compute_paired_test(a, ["model"], pl.lit(a["correct"] - b["correct"]))
    [expected] = tests.select("difference", "ci_low", "ci_high", "p_value").to_dicts()
    [actual] = result.rankings[0].differences.filter(model="a").select(*expected).to_dicts()
    assert actual == pytest.approx(expected)


def test_macro_average_coverage_with_unequal_datasets():
    rng, trial_count = np.random.default_rng(0), 600
    parts = []
    for dataset, groups in (("small", 20), ("large", 120)):
        group = np.repeat(np.arange(trial_count * groups), 3)
        value = np.sign(rng.normal(size=trial_count * groups)[group] + rng.normal(size=len(group)))
        parts.append(
            pl.DataFrame({"trial": group // groups, "dataset": dataset, "group_id": group, "v": value, "marks": ""})
        )
    tests = compute_macro_average_test(
        compute_clustered_mean(pl.concat(parts), ["trial", "dataset"], pl.col("v")), ["trial"]
    )
    assert 0.93 <= ((tests["ci_low"] < 0) & (tests["ci_high"] > 0)).mean() <= 0.98


def test_score_only_models_are_ranked_by_pairwise_accuracy():
    def make_base_model_rows(name, skill):
        rows = simulate_contrasts(skill=skill, model=name, prompt="continuation")
        return rows.with_columns(prediction=None, answer=None, score="p_entailment")

    base_rows = make_base_model_rows("strong", 2.5), make_base_model_rows("weak", 0.3)
    base_result = build_study(*base_rows)
    assert base_result.rankings[0].table["model", "rank", "measure"].rows() == [
        ("strong", 1, "choice"),
        ("weak", 2, "choice"),
    ]
    assert base_result.rankings[0].table["accuracy"].to_list() == pytest.approx(
        base_result.pairwise_accuracy["accuracy"]
    )
    by_accuracy, by_pairwise = build_study(*base_rows, simulate_contrasts(model="chat")).rankings
    assert "strong, weak, which gave no labels" in describe_scope(by_accuracy)
    assert by_pairwise.table["model"].to_list() == ["strong", "chat", "weak"]
    assert "share no prompt" in describe_scope(by_pairwise)


def test_marked_model_is_excluded_from_headlines_but_has_format_cost():
    parsed_rows = simulate_contrasts(skill=3.0, model="verbose")
    unparsed_rows = inject_unparsed(parsed_rows, 0.15)
    result = build_study(unparsed_rows, simulate_contrasts(skill=0.2, model="plain"))
    row = result.headlines[0].row(0, named=True)
    assert (row["model"], row["marks"], row["format_cost_marks"]) == ("verbose", "?", "")
    assert row["format_cost"] == pytest.approx(
        parsed_rows.select(ACCURACY).item() - unparsed_rows.select(ACCURACY).item()
    )
    best, baseline_item, format_item, words, by_pairwise = build_summary(result)
    assert best.text.startswith("plain scores")
    assert "Marks exclude verbose (" in best.text
    assert all(item.text.endswith("excludes verbose, for marked scores.") for item in (baseline_item, words))
    assert "lowers the score of verbose" in format_item.text
    assert by_pairwise.text.startswith("verbose is significantly best")


def test_shared_words_estimate_uses_probes():
    rows = simulate_met({"m": 0.8})
    echo = rows.with_columns(variant=pl.lit("echo"), prediction=pl.lit(ENTAILMENT))
    result = build_study(rows, echo, rows.with_columns(variant=pl.lit("decoy")))
    assert result.headlines[0]["shared_words"].item() == pytest.approx((rows["prediction"] != ENTAILMENT).mean())
    assert "are an experiment" in build_summary(result)[-1].evidence


def test_models_with_disjoint_pairs_are_not_compared():
    rows = simulate_met({"a": 0.9, "b": 0.6})
    result = build_study(rows.filter((pl.col("pair_id").cast(int) < 120) == (pl.col("model") == "a")))
    assert result.rankings[0].table["model"].to_list() == ["a"]
    assert "the model b, which ran on other prompts or pairs" in describe_scope(result.rankings[0])


@pytest.mark.parametrize("third", [{"groups": 3}, {"dataset": "sample"}])
def test_small_sample_model_does_not_shrink_comparison(third):
    rates = {"a": 0.9, "b": 0.6}
    third_rows = (
        simulate_met({"c": 0.7}).filter(pl.col("group_id").rank("dense") <= 3)
        if "groups" in third
        else simulate_met(rates | {"c": 0.7}, **third)
    )
    result = build_study(simulate_met(rates), third_rows)
    assert (
        result.rankings[0].table["model", "n"].rows()
        == build_study(simulate_met(rates)).rankings[0].table["model", "n"].rows()
    )
    assert build_summary(result)[0].text.startswith("This compares 2 of the 3 models. a is significantly best")
    assert "excludes c" in build_summary(result)[0].text


def test_dataset_with_lost_text_for_every_model_is_excluded():
    rows = (
        simulate_met({"m": 0.9}).with_columns(lost_text=0.0),
        simulate_met({"m": 0.5}, dataset="hi").with_columns(lost_text=0.3),
    )
    result = build_study(*rows)
    assert build_summary(result)[0].text.startswith("m scores")
    assert "the dataset hi, where every model has" in describe_scope(result.rankings[0])


def test_summary_reports_marked_probe_and_score_below_baseline():
    rows = simulate_met({"m": 0.2})
    echo = inject_unparsed(rows.with_columns(variant=pl.lit("echo")), 0.2)
    _, baseline_item, _, words = build_summary(build_study(rows, echo, rows.with_columns(variant=pl.lit("decoy"))))
    assert "Significantly below it: m" in baseline_item.text
    assert "excludes m, for marked scores" in words.text
    assert "--variant probes" not in words.evidence


@pytest.mark.parametrize(("other_count", "is_explained"), [(0, False), (5, True)])
def test_nonsignificant_interval_excluding_zero_is_explained(other_count, is_explained):
    # The predictions must vary, or the summary reports a constant predictor instead of an estimate.
    group_number = pl.col("group_id").rank("dense")
    prediction = pl.when(group_number > 30).then(pl.lit(ENTAILMENT)).otherwise(pl.lit(NOT_ENTAILMENT))
    rows = simulate_met({"m": 0.8}).with_columns(prediction=prediction)
    biased_prediction = pl.when(group_number <= 6).then(pl.lit(ENTAILMENT)).otherwise("prediction")
    decoy, echo = (rows.with_columns(variant=pl.lit(name)) for name in ("decoy", "echo"))
    unbiased = [
        pl.concat([rows, decoy, echo]).with_columns(model=pl.lit(f"steady-{index}")) for index in range(other_count)
    ]
    result = build_study(rows, decoy, echo.with_columns(prediction=biased_prediction), *unbiased)
    assert result.headlines[0].filter(model="m")["shared_words_low"].item() > 0
    text = build_summary(result)[-1].text
    assert ("exclude 0 by chance" in text, "answers from m, by" in text) == (is_explained, not is_explained)


def test_terminal_prints_rankings_separately_with_full_names(capsys):
    rows = pl.concat(
        [inject_unparsed(simulate_contrasts(model="SmolLM2-360M-base")), simulate_contrasts(model="SmolLM2-360M")]
    )
    print_summary(build_study(*(rows.with_columns(variant=pl.lit(name)) for name in ("met", "echo", "decoy"))))
    _, by_accuracy, by_pairwise = capsys.readouterr().out.partition("Which model")[0].split("Ranking by ")
    assert all("\nSmolLM2-360M-base " in section for section in (by_accuracy, by_pairwise))
    assert "n/a" not in by_pairwise

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from scipy.stats import mannwhitneyu

from metaphor.analysis.accuracy import compute_prompt_spread
from metaphor.analysis.comparisons import compare_models, compare_prompts
from metaphor.analysis.diagnostics import compute_diagnostics
from metaphor.analysis.published import compare_with_published, find_published_results
from tests.simulate import ENTAILMENT, NOT_ENTAILMENT, build_study, make_predictions, simulate_predictions
from tests.tiny_models import make_local_model


def test_accuracy_averages_seeds_counts_unparsed_and_excludes_errors():
    rows = make_predictions(
        ("met", 1, ENTAILMENT, ENTAILMENT),
        ("met", 1, ENTAILMENT, NOT_ENTAILMENT),
        ("met", 2, NOT_ENTAILMENT, NOT_ENTAILMENT),
        ("met", 2, NOT_ENTAILMENT, None),
        ("met", 3, NOT_ENTAILMENT, "unk"),
    )
    rows = rows.with_columns(seed=pl.int_range(pl.len()).over("pair_id"))
    failed = make_predictions(("met", 4, ENTAILMENT, ENTAILMENT), ("lit", 4, ENTAILMENT, ENTAILMENT)).with_columns(
        error=pl.lit("too long")
    )
    result = build_study(rows, failed)
    assert result.accuracy["n", "accuracy", "unk_rate", "errors"].rows() == [(3, 0.5, 1 / 3, 2), (0, None, None, 1)]
    assert result.errors["error", "rows"].rows() == [("too long", 2), ("no prediction", 1)]


def test_flips_use_common_pairs():
    met = [
        ("met", 1, ENTAILMENT, ENTAILMENT),
        ("met", 2, ENTAILMENT, ENTAILMENT),
        ("met", 3, ENTAILMENT, NOT_ENTAILMENT),
        ("met", 4, ENTAILMENT, ENTAILMENT),
        ("met", 5, ENTAILMENT, NOT_ENTAILMENT),
    ]
    lit = [
        ("lit", 1, ENTAILMENT, NOT_ENTAILMENT),
        ("lit", 2, ENTAILMENT, "unk"),
        ("lit", 3, ENTAILMENT, ENTAILMENT),
        ("lit", 4, ENTAILMENT, ENTAILMENT),
    ]
    result = build_study(make_predictions(*met, *lit))
    assert result.flips["n", "lost", "gained", "difference"].rows() == [(4, 2, 1, -0.25)]
    assert result.lost_pairs["pair_id"].item() in ("1", "2")


def test_averages_are_unweighted_and_exclude_demo_dataset():
    small = make_predictions(("met", 1, ENTAILMENT, ENTAILMENT), dataset="small")
    large = make_predictions(
        *(("met", pair, ENTAILMENT, ENTAILMENT if pair else NOT_ENTAILMENT) for pair in range(4)), dataset="large"
    )
    averages = build_study(
        small, large, make_predictions(("met", 1, ENTAILMENT, NOT_ENTAILMENT), dataset="sample")
    ).averages
    assert averages["datasets", "accuracy"].rows() == [("large, small", 0.875)]


def test_bands_preserve_dataset_order_and_count_every_pair():
    result = build_study(simulate_predictions(dataset="z"), simulate_predictions(seed=1, dataset="a"))
    assert result.bands["dataset"].rle().struct["value"].to_list() == ["z", "a"]
    assert result.bands["n"].sum() == result.accuracy["n"].sum()


def test_adding_a_model_changes_no_p_value():
    parts = [simulate_predictions(literal=-0.4, model=model, prompt=prompt) for model in "ab" for prompt in "pq"]
    parts += [simulate_predictions(model=model, prompt="classifier") for model in "xy"]
    before, after = (
        build_study(*parts),
        build_study(*parts, *(simulate_predictions(literal=-2, model="c", prompt=prompt) for prompt in "pr")),
    )
    old, new = (
        [result.flips, result.effects, compare_prompts(result.pairs), compare_models(result.pairs)]
        for result in (before, after)
    )
    for table, extended_table in zip(old, new, strict=True):
        assert extended_table.filter(pl.col("model") != "c").equals(table)
    assert (before.flips["p_holm"] > before.flips["p_value"]).any()


def test_models_and_prompts_are_compared_on_the_same_pairs():
    good, poor = (
        simulate_predictions(intercept=3, model="good"),
        simulate_predictions(intercept=0, model="good", prompt="qa-few"),
    )
    result = build_study(good, poor, simulate_predictions(intercept=0, model="nli", prompt="classifier"))
    score = {
        (prompt, variant): value for prompt, variant, value in result.accuracy["prompt", "variant", "accuracy"].rows()
    }
    [prompts] = compare_prompts(result.pairs).filter(variant="met").rows(named=True)
    assert (prompts["prompt"], prompts["other"]) == ("qa-few", "cot")
    assert prompts["difference"] == pytest.approx(score["qa-few", "met"] - score["cot", "met"])
    assert prompts["p_holm"] < 0.001
    assert compute_prompt_spread(result.accuracy).filter(variant="met")["spread"].item() == pytest.approx(
        -prompts["difference"]
    )
    assert compare_models(result.pairs).filter(variant="met")["difference"].to_list() == pytest.approx(
        [score["classifier", "met"] - score[prompt, "met"] for prompt in ("cot", "qa-few")]
    )


def test_auc_is_independent_of_unparsed_responses():
    rows = simulate_predictions().filter(variant="met")
    is_entailed = (rows["gold"] == ENTAILMENT).to_numpy()
    probability = (0.3 * is_entailed + 0.7 * np.random.default_rng(0).random(len(is_entailed))).round(1)
    [row] = compute_diagnostics(
        build_study(rows.with_columns(prediction=pl.lit("unk"), p_entailment=probability)).pairs
    ).rows(named=True)
    assert row["auc"] == pytest.approx(
        mannwhitneyu(probability[is_entailed], probability[~is_entailed])[0] / is_entailed.sum() / (~is_entailed).sum()
    )
    assert 0.5 < row["auc_low"] < row["auc"] < row["auc_high"]
    assert (row["unk_rate"], row["balanced"], row["bias"]) == (1, 0, None)


def test_constant_predictor_has_maximum_bias_and_chance_balanced_accuracy():
    rows = make_predictions(
        ("met", 1, ENTAILMENT, ENTAILMENT),
        ("met", 2, ENTAILMENT, ENTAILMENT),
        ("met", 3, ENTAILMENT, ENTAILMENT),
        ("met", 4, NOT_ENTAILMENT, ENTAILMENT),
    )
    assert compute_diagnostics(build_study(rows).pairs)["bias", "balanced", "auc"].row(0) == (
        0.25,
        pytest.approx(0.5),
        None,
    )


@pytest.mark.parametrize(("low_mass_rate", "has_auc"), [(0.05, True), (0.5, False), (1, False)])
def test_low_label_mass_withholds_auc_with_note(low_mass_rate, has_auc):
    rows = simulate_predictions(40).filter(variant="met")
    mass = pl.when(pl.int_range(pl.len()) < low_mass_rate * pl.len()).then(0.002).otherwise(0.6)
    rows = rows.with_columns(p_entailment=0.8 * (pl.col("gold") == ENTAILMENT), label_mass=mass)
    auc, note = compute_diagnostics(build_study(rows).pairs)["auc", "note"].row(0)
    assert (auc, note) == (1, None) if has_auc else auc is None and "under 1% of the first token's probability" in note


def test_published_values_need_complete_datasets_and_list_differences():
    def make_flute_rows(model, pairs):
        return make_predictions(
            *(("lit", pair, ENTAILMENT, ENTAILMENT) for pair in range(pairs)), model=model, dataset="flute"
        )

    models = {"mine": make_local_model(source="Qwen/Qwen2.5-7B-Instruct", dtype="float32", parser="authors")}
    parts = (
        make_flute_rows("mine", 248),
        make_flute_rows("mistral-7b", 248),
        make_flute_rows("qwen2.5-72b", 100),
        make_flute_rows("other", 248),
    )
    assert compare_with_published(build_study(*parts).accuracy, models)[
        "model", "published", "doubtful", "differs"
    ].rows() == [
        ("mine", pytest.approx(0.8418), True, "dtype float32, not bfloat16"),
        ("mistral-7b", pytest.approx(0.8306), False, "settings unknown"),
    ]


def test_tables_are_computed_on_first_access_and_once_across_threads():
    result = build_study(simulate_predictions(30))
    assert result.accuracy.height == 2
    assert vars(result).keys().isdisjoint({"flips", "effects", "baselines", "rankings"})
    with ThreadPoolExecutor(4) as pool:
        tables = list(pool.map(lambda _: result.overlap_bias, range(4)))
    assert all(table is tables[0] for table in tables)


@pytest.mark.parametrize(
    ("variant", "pair_count", "is_complete"), [("met", 668, True), ("met", 663, False), ("lit-mistral", 663, True)]
)
def test_complete_dataset_size_comes_from_the_card(variant, pair_count, is_complete):
    rows = make_predictions(*((variant, pair, ENTAILMENT, ENTAILMENT) for pair in range(pair_count)), dataset="impli")
    published = find_published_results(build_study(rows).accuracy)
    assert [results.fine_tuned_accuracy for results in published.values()] == ([0.8555] if is_complete else [])

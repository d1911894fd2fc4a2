"""Simulated models get the effects and findings that were simulated, and no others."""

import numpy as np
import polars as pl
import pytest

from metaphor.analysis.accuracy import compute_prompt_spread
from metaphor.analysis.comparisons import compare_models_by_pairwise_accuracy
from metaphor.analysis.examples import build_paraphrase_table
from metaphor.analysis.probes import estimate_probe_effects
from metaphor.config.sweep import PROBES
from metaphor.data.probes import build_probes
from metaphor.reporting.narrative.findings import build_findings
from metaphor.reporting.narrative.warnings import list_page_warnings, list_terminal_notes
from metaphor.reporting.terminal import print_accuracy
from metaphor.schema import SLICES
from tests.reporting.helpers import build_single_table, build_tables_by_name, generate_report
from tests.simulate import (
    ENTAILMENT,
    NOT_ENTAILMENT,
    build_study,
    inject_unparsed,
    simulate_contrasts,
    simulate_predictions,
)


@pytest.fixture(scope="module")
def probed_study():
    """Three models on real probes of synthetic sentences. Each non-entailed hypothesis contains "never"."""
    rng, rows = np.random.default_rng(0), simulate_contrasts(50)
    vocabulary = ["".join(rng.choice(list("bcdfgklmo"), 5)) for _ in range(400)]
    premises = [f"the {' '.join(rng.choice(vocabulary, 4))}." for _ in range(50)]
    hypotheses = [
        f"the {' '.join(rng.choice(vocabulary, 3))}{' never' if gold == NOT_ENTAILMENT else ''}."
        for gold in rows["gold"]
    ]
    met = rows.drop("p_entailment", "answer").with_columns(
        premise=pl.Series(premises).gather(rows["group_id"]),
        hypothesis=pl.Series(hypotheses),
        slices=pl.lit(pl.Series([[{"slice": "language", "value": "en"}]], dtype=SLICES)).first(),
    )
    pairs = pl.concat([met, *build_probes(met).values()])
    premise, hypothesis = (pl.col(side).str.extract_all(r"\w+") for side in ("premise", "hypothesis"))
    entailment_rules = {
        "overlap": hypothesis.list.set_difference(premise).list.len() == 0,
        "hypothesis": ~hypothesis.list.contains("never"),
        "oracle": (pl.col("gold") == ENTAILMENT) & (premise.list.len() > 0) & (hypothesis.list.len() > 0),
    }
    return build_study(
        *(
            pairs.with_columns(
                model=pl.lit(name), prediction=pl.when(rule).then(pl.lit(ENTAILMENT)).otherwise(pl.lit(NOT_ENTAILMENT))
            )
            for name, rule in entailment_rules.items()
        )
    )


def test_each_probe_detects_only_its_simulated_model(probed_study):
    significant_effects = probed_study.probes.filter(pl.col("p_holm") < 0.05)["model", "probe", "estimate"].rows()
    assert significant_effects == [
        ("overlap", "shared-words", 1),
        ("hypothesis", "hypothesis-only", pytest.approx(0.5)),
    ]
    findings = {model: " ".join(sentences) for model, sentences in build_findings(probed_study).items()}
    assert "makes it answer “entailed” 100.0 points more often" in findings["overlap"]
    assert "hypothesis alone, it still scores 50.0 points above chance" in findings["hypothesis"]
    assert "has no significant effect on its answers. The minimum detectable effect is" in findings["oracle"]


def test_probes_are_excluded_from_averages_comparisons_and_review(probed_study):
    tables = build_tables_by_name(probed_study)
    tables_with_probes = {
        name for name, table in tables.items() if "variant" in table.data and "echo" in table.data["variant"]
    }
    assert tables_with_probes == {"accuracy", "diagnostics", "choice", "surface"}
    assert build_paraphrase_table(probed_study.instances, probed_study.pairs).is_empty()
    assert list(list_page_warnings(probed_study)) == []


def test_probe_false_positive_rate_is_nominal():
    rng = np.random.default_rng(0)
    pairs = pl.DataFrame({"variant": ["met", *PROBES]}).join(pl.DataFrame({"pair_id": range(300 * 400)}), how="cross")
    entailment_probability = rng.random(pairs.height // 4).repeat(4)  # Correlated within groups of four pairs.
    pairs = pairs.with_columns(
        **dict.fromkeys(("prompt", "dataset", "marks"), pl.lit("")),
        model=pl.col("pair_id") // 400,
        group_id=pl.col("pair_id") // 4,
        gold=pl.Series(np.tile(rng.choice([ENTAILMENT, NOT_ENTAILMENT], 300 * 400), 6)),
        predicts_entailment=1.0 * (rng.random(pairs.height) < entailment_probability),
    ).with_columns(correct=1.0 * ((pl.col("predicts_entailment") == 1) == (pl.col("gold") == ENTAILMENT)))
    table = estimate_probe_effects(pairs, pairs.with_columns(premise="pair_id", hypothesis="pair_id"))
    assert 0.035 <= (table["p_value"] < 0.05).mean() <= 0.065


def test_terminal_output_fits_100_columns(probed_study, capsys):
    rows = inject_unparsed(simulate_contrasts(15, dataset="figurative-nli-similes")).with_columns(
        variant=pl.lit("lit-mistral")
    )
    print_accuracy(build_study(rows).accuracy)
    print_accuracy(probed_study.accuracy, probed_study.probes)
    output = capsys.readouterr().out
    assert max(map(len, output.splitlines())) <= 100
    assert all(word in output for word in ("argmax accuracy", "pairwise accuracy", "shared-words", "100.0*"))


@pytest.mark.parametrize(
    ("rows", "causes"),
    [
        (inject_unparsed(simulate_contrasts(skill=2)), ["Answer format"]),
        (simulate_contrasts(skill=2, bias=4), []),
        (simulate_contrasts(skill=2, bias=1.8), ["Label bias"]),
        (inject_unparsed(simulate_contrasts(skill=0, bias=4)), []),
        (simulate_contrasts(skill=2), []),
    ],
)
def test_accuracy_shortfall_is_reported_only_for_discriminating_models(rows, causes):
    assert [
        sentence.partition(" masks")[0] for sentence in build_findings(build_study(rows))["m"] if " masks " in sentence
    ] == causes


def test_score_only_run_has_pairwise_accuracy_and_no_errors(tmp_path):
    rows = simulate_contrasts(40, skill=3, prompt="continuation", dataset="munch").rename({"p_entailment": "score"})
    rows = pl.concat([rows, rows.with_columns(variant=pl.lit("lit"))]).with_columns(prediction=None, answer=None)
    study = generate_report(rows, tmp_path).study
    assert study.accuracy["n", "accuracy", "errors", "marks"].row(0) == (80, None, 0, "")
    assert min(study.pairwise_accuracy["accuracy"][0], study.diagnostics["auc"][0]) > 0.9
    assert study.pairwise_accuracy["both_right"].count() == 0
    page = (tmp_path / "report.html").read_text()
    assert all(
        phrase in page
        for phrase in ("Pairwise accuracy on met", "fair measure", "pairwise accuracy shows no significant")
    )
    assert list(tmp_path.glob("figures/choice-m*.png"))


def test_swapped_prompt_counts_changed_labels_and_is_excluded_from_spread():
    rows = simulate_contrasts(15, skill=0)
    study = build_study(rows, rows.with_columns(prompt=pl.lit("cot-swapped"), prediction="gold"))
    error_rate = (rows["prediction"] != rows["gold"]).mean()
    assert study.order_effects["prompt", "changed"].rows() == [("cot", pytest.approx(error_rate))]
    assert compute_prompt_spread(study.accuracy).is_empty()
    findings = " ".join(build_findings(study)["m"])
    assert f"{error_rate:.1%} of its labels change" in findings
    assert "cot-swapped" not in findings
    assert "not a chain of thought" in build_single_table(study, "table2").get_notes()[-1]


def test_language_imbalance_duplicates_and_long_prompts_are_reported():
    rows = simulate_contrasts(5).with_columns(
        prediction=pl.Series([ENTAILMENT, NOT_ENTAILMENT] * 4 + [NOT_ENTAILMENT, ENTAILMENT]),
        hypothesis="gold",
        group_id=0,
    )
    languages = [[{"slice": "language", "value": value}] for value in ["hi"] * 8 + ["yo"] * 2]
    study = build_study(rows.with_columns(slices=pl.Series(languages), premise=pl.lit("same")))
    assert study.slices["value", "n", "accuracy"].rows() == [("hi", 8, 1), ("yo", 2, 0), ("(average)", 10, 0.5)]
    assert "The macro average is 50.0%" in " ".join(build_findings(study)["m"])
    warnings = " ".join(list_page_warnings(study))
    assert "2 languages have 2 to 8 pairs" in warnings
    assert "8 of 10 pairs repeat" in warnings
    failed_rows = rows.with_columns(error=pl.lit("the prompt has 900 tokens, and the model has room for 507"))
    notes = " ".join(list_terminal_notes(build_study(failed_rows)))
    assert "longer context" in notes
    assert "again" not in notes


def test_sentence_with_both_labels_rules_out_its_probe(probed_study):
    assert probed_study.probes.filter("ruled_out").select("probe", "detectable").unique().rows() == [
        ("premise-only", None)
    ]
    assert "the same premise occurs with both labels" in " ".join(build_findings(probed_study)["oracle"])


def test_models_are_compared_by_pairwise_accuracy_on_common_contrasts():
    study = build_study(
        simulate_contrasts(skill=0.0, seed=1, model="poor"), simulate_contrasts(skill=2.0, model="good")
    )
    [test] = compare_models_by_pairwise_accuracy(study.pairs, study.sentences).rows(named=True)
    assert test["difference"] == pytest.approx(study.accuracy["choice"][1] - study.accuracy["choice"][0])
    assert (test["model"], test["other"], test["n"], test["ci_low"] > 0) == ("good", "poor", 200, True)


def test_swapped_prompt_does_not_affect_tests_of_original():
    original, swapped = (simulate_predictions(literal=0.5, prompt=name) for name in ("q", "q-swapped"))
    study = build_study(original, swapped)
    assert study.order_effects.height == 2
    assert study.flips.equals(build_study(original).flips)
    assert set(study.effects["prompt"]) == {"q"}


def test_failed_language_keeps_its_row_and_marks_only_itself_and_the_average():
    language = pl.when(pl.col("group_id") < 10).then(pl.lit("hi")).otherwise(pl.lit("id"))
    rows = simulate_contrasts(40).with_columns(
        slices=pl.concat_list(pl.struct(slice=pl.lit("language"), value=language)),
        error=pl.when(language == "hi").then(pl.lit("unreadable")),
    )
    assert build_study(rows).slices["value", "n", "marks"].rows() == [
        ("hi", 0, "!!"),
        ("id", 60, ""),
        ("(average)", 60, "!!"),
    ]


@pytest.mark.parametrize(("group_count", "warning_count"), [(19, 1), (20, 0)])
def test_sample_too_small_for_fitted_baselines_gets_warning(group_count, warning_count):
    study = build_study(simulate_contrasts(group_count))
    assert (study.baselines["floor"].to_list() == ["majority"]) == warning_count
    for notes in (list_terminal_notes(study), list_page_warnings(study)):
        assert sum("The true best baseline may be much higher" in note for note in notes) == warning_count

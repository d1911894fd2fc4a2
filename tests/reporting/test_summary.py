"""The summary names the correct cause, and its warnings reach every format."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from metaphor.analysis.accuracy import compute_prompt_spread
from metaphor.reporting.narrative.findings import build_findings
from metaphor.reporting.narrative.summary import build_summary
from metaphor.reporting.narrative.warnings import list_page_warnings, list_terminal_notes
from metaphor.reporting.terminal import print_accuracy
from tests.reporting.helpers import build_single_table, build_tables_by_name, generate_report
from tests.simulate import (
    ENTAILMENT,
    NOT_ENTAILMENT,
    build_study,
    inject_unparsed,
    make_predictions,
    simulate_contrasts,
    simulate_predictions,
)


def test_sampling_is_not_a_format_cost():
    rows = simulate_contrasts(skill=1.5)
    is_entailed = pl.lit(pl.Series(np.random.default_rng(0).random(rows.height))) < pl.col("p_entailment")
    study = build_study(
        rows.with_columns(prediction=pl.when(is_entailed).then(pl.lit(ENTAILMENT)).otherwise(pl.lit(NOT_ENTAILMENT)))
    )
    headline, cell = study.headlines[0].row(0, named=True), study.accuracy.row(0, named=True)
    assert headline["format_cost"] == 0
    assert headline["decoding_cost"] == pytest.approx(cell["likelier"] - cell["accuracy"])
    text = build_summary(study)[2].text
    assert text.startswith("It costs 0 points")
    assert "Apart from format, sampling" in text
    assert "sampling cost" in build_single_table(study, "headlines").headings


@pytest.mark.parametrize("columns", [{"answer": pl.lit(None, pl.String)}, {"prompt": pl.lit("classifier")}])
def test_format_cost_has_no_interval_when_nothing_is_generated(columns):
    study = build_study(simulate_contrasts(15).with_columns(**columns))
    assert study.headlines[0]["format_cost", "format_cost_low", "format_cost_p_holm"].row(0) == (0, None, None)
    table = build_single_table(study, "headlines")
    value = table.rows[0][table.headings.index("format cost")]
    assert (value.text, value.detail) == ("0.0", "")


@pytest.mark.parametrize("group_count", [10, 18, 50])
def test_interval_with_no_observed_event_is_no_wider_than_that_of_accuracy(group_count):
    rows = simulate_contrasts(50).with_columns(group_id=pl.col("group_id") % group_count)
    study = build_study(rows, rows.with_columns(variant=pl.lit("lit")), rows.with_columns(model=pl.lit("twin")))
    headline = study.headlines[0].row(0, named=True)
    width = headline["ci_high"] - headline["ci_low"]
    assert headline["format_cost_low"] == 0 < headline["format_cost_high"] <= width
    for tests in (study.flips, study.rankings[0].differences):
        assert 0 < tests["ci_high"][0] - tests["ci_low"][0] <= width


@pytest.mark.parametrize(("label", "exception_count"), [(ENTAILMENT, 0), (NOT_ENTAILMENT, 0), (ENTAILMENT, 1)])
def test_constant_predictor_is_named_first_and_is_not_called_robust(label, exception_count, capsys):
    other_label = {ENTAILMENT: NOT_ENTAILMENT, NOT_ENTAILMENT: ENTAILMENT}[label]
    prediction = pl.when(pl.col("pair_id") < exception_count).then(pl.lit(other_label)).otherwise(pl.lit(label))
    rows = simulate_contrasts(45, skill=5).with_columns(prediction=prediction)
    study = build_study(
        *(
            rows.with_columns(prompt=pl.lit(prompt), variant=pl.lit(variant))
            for prompt in ("p", "q", "q-swapped")
            for variant in ("met", "lit", "echo", "decoy")
        )
    )
    print_accuracy(study.accuracy, study.probes)
    for text in (capsys.readouterr().out.strip(), build_summary(study)[0].text, build_findings(study)["m"][0]):
        assert text.startswith("m is a constant predictor")
    summary = " ".join(item.text for item in build_summary(study))
    assert "no significant change" not in summary
    assert "lowers" not in summary
    for claim in (
        "masks its ability",
        "has no significant effect",
        "does not significantly",
        "does not score significantly",
        "Accuracy on lit does not",
        "of its labels change",
    ):
        assert claim not in " ".join(build_findings(study)["m"])
    assert compute_prompt_spread(study.accuracy)["spread", "marks"].unique().rows() == [(None, "&")]


def test_correct_model_on_skewed_data_is_not_constant():
    labels = [ENTAILMENT] * 98 + [NOT_ENTAILMENT] * 2
    rows = make_predictions(*(("met", index, label, label) for index, label in enumerate(labels)))
    assert build_study(rows).accuracy["marks"][0] == ""


@pytest.mark.parametrize("contrast_count", [1, 9, 10])
def test_pairwise_accuracy_needs_enough_contrasts_and_shows_their_count(contrast_count, capsys):
    premise = pl.when(pl.col("group_id") < contrast_count).then("premise").otherwise(pl.format("unique {}", "pair_id"))
    rows = simulate_contrasts(30).with_columns(
        premise=premise, slices=pl.concat_list(pl.struct(slice=pl.lit("genre"), value=pl.lit("news")))
    )
    study = build_study(rows, rows.with_columns(variant=pl.lit("lit")))
    is_known = contrast_count >= 10
    for table in (study.accuracy, study.slices, study.baselines):
        assert set(table.select("contrasts", pl.col("choice").is_not_null()).rows()) == {(contrast_count, is_known)}
    assert ("choice" in study.measure_flips["measure"]) == is_known
    assert bool(build_study(rows.with_columns(prediction=None, answer=None)).rankings[0].table.height) == is_known
    print_accuracy(study.accuracy)
    *_, heading, _, row, _ = capsys.readouterr().out.strip().splitlines()
    assert (heading.split()[-1], row.split()[-1], "n/a" in row) == ("contrasts", str(contrast_count), not is_known)


def test_terminal_warnings_reach_every_format(tmp_path):
    rows = [simulate_contrasts(12, model=model, dataset=dataset) for model in "ab" for dataset in ("small", "sample")]
    study = generate_report(pl.concat(rows), tmp_path).study
    expected = {"true best baseline": ("main", "headlines", "floors"), "demonstration": ("main", "accuracy", "table2")}
    for warning, tables in expected.items():
        assert all(warning in " ".join(list_notes(study)) for list_notes in (list_terminal_notes, list_page_warnings))
        for name in tables:
            assert warning in (tmp_path / f"tables/{name}.tex").read_text().partition(r"\bottomrule")[2]
            assert all(warning in (tmp_path / f"tables/{name}.{suffix}").read_text() for suffix in ("md", "csv"))
    accuracy = pl.read_parquet(tmp_path / "tables/accuracy.parquet")
    assert accuracy["caveats"].str.contains("demonstration").equals(accuracy["dataset"] == "sample")
    assert "independent groups" in (tmp_path / "figures/models-accuracy.svg").read_text()


def test_small_sample_of_one_model_is_reported():
    study = build_study(simulate_contrasts(40, model="a"), inject_unparsed(simulate_contrasts(10, model="b")))
    caveats = build_tables_by_name(study)["accuracy"].to_frame()["caveats"]
    assert caveats.str.contains("true best baseline").to_list() == [False, True]


@pytest.mark.parametrize("variant", ["negation", "lit"])
def test_relabeled_variant_is_scored_on_its_labels_and_not_compared_with_met(variant):
    met = simulate_contrasts(40, skill=9)
    inverted_gold = pl.col("gold").replace({ENTAILMENT: NOT_ENTAILMENT, NOT_ENTAILMENT: ENTAILMENT})
    study = build_study(met, met.with_columns(variant=pl.lit(variant), gold=inverted_gold))
    assert study.accuracy["accuracy", "choice"].rows() == [(1, 1), (0, 0)]
    tables = build_tables_by_name(study)
    assert not any(tables[name].rows for name in ("flips", "measure_flips", "lost_pairs", "gap", "effects", "leaning"))
    assert tables["bands"].data["n"].sum() == met.height
    assert any("has its own gold labels" in note for note in list_terminal_notes(study))


def test_spelling_of_shared_sentences_and_slice_values_changes_no_result():
    rows = simulate_contrasts(40).with_columns(genre=pl.lit("Work"))
    is_changed = pl.col("pair_id") % 4 == 1
    respelled_rows = rows.with_columns(
        premise=pl.when(is_changed).then(pl.col("premise") + " ").otherwise("premise"),
        genre=pl.when(is_changed).then(pl.lit("work")).otherwise("genre"),
        group_id=pl.when(is_changed).then(1000 + pl.col("group_id")).otherwise("group_id"),
    )
    slices = pl.concat_list(pl.struct(slice=pl.lit("genre"), value="genre"))
    expected, actual = (build_study(frame.with_columns(slices=slices)) for frame in (rows, respelled_rows))
    for name in ("accuracy", "pairwise_accuracy", "slices"):
        assert_frame_equal(getattr(actual, name), getattr(expected, name))
    assert actual.instances["premise"].equals(respelled_rows["premise"])


def test_length_counts_characters_in_scripts_without_spaces():
    rows = simulate_predictions(5).with_columns(premise=pl.lit("时间就是金钱。"), hypothesis=pl.lit("时间宝贵。"))
    assert build_study(rows).surface["length"].to_list() == [5, 5]

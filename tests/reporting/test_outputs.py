"""The content and escaping of the report's files, terminal output and findings."""

import csv
import shutil
import subprocess

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from metaphor.reporting.narrative.findings import build_findings
from metaphor.reporting.narrative.warnings import list_terminal_notes
from metaphor.reporting.tables.paper_tables import build_main_prompts_table
from metaphor.reporting.tables.registry import TABLE_NAMES
from metaphor.reporting.terminal import print_accuracy
from metaphor.reporting.word_diff import diff_words
from tests.reporting.helpers import generate_report
from tests.simulate import ENTAILMENT, NOT_ENTAILMENT, build_study, make_predictions, simulate_predictions


def get_findings_text(*parts):
    return " ".join(build_findings(build_study(*parts))["m"])


def test_every_table_and_figure_is_written_in_every_format(report_directory):
    tables = {path.stem for path in (report_directory / "tables").iterdir()}
    assert sorted([*tables, "choice_ranking"]) == sorted(TABLE_NAMES)
    assert len(list((report_directory / "tables").iterdir())) == 4 * len(tables)
    assert [len(list(report_directory.glob(f"figures/*.{suffix}"))) for suffix in ("pdf", "png", "svg")] == [9] * 3


def test_markdown_escapes_markup(report_directory, markup_text):
    tokens = MarkdownIt().enable("table").parse((report_directory / "tables" / "accuracy.md").read_text())
    cells = [token.children for token in tokens if token.type == "inline" and "=1" in token.content]
    texts = {"".join(part.content for part in cell).partition(": with cot, up to")[0] for cell in cells}
    assert texts == {markup_text, f"[{markup_text}"}
    assert {part.type for cell in cells for part in cell} == {"text"}


def test_csv_contains_no_formula(report_directory):
    paths = list(report_directory.rglob("*.csv"))
    cells = [cell for path in paths for row in csv.reader(path.read_text().splitlines()) for cell in row]
    assert any(cell.startswith("'=1+1") for cell in cells)
    assert not any(cell.startswith(("=", "+", "@")) for cell in cells)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_every_latex_table_compiles_with_only_booktabs(report_directory, tmp_path):
    body = "".join(f"\\input{{{path}}}\\clearpage\n" for path in report_directory.glob("tables/*.tex"))
    (tmp_path / "all.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    )
    result = subprocess.run(["pdflatex", "-halt-on-error", "all.tex"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-1500:]


def test_terminal_explains_unparsed_and_failed_responses_and_escapes_markup(capsys):
    rows = make_predictions(
        ("met", 1, ENTAILMENT, ENTAILMENT), ("met", 2, ENTAILMENT, "unk"), ("met", 3, ENTAILMENT, None), model="[red]m"
    )
    study = build_study(rows.with_columns(answer=pl.lit("[/bold]\x1b[2J")))
    print_accuracy(study.accuracy)
    output = capsys.readouterr().out
    assert "[red]m" in output
    assert "50.0?!!" in output
    notes = "\n".join(list_terminal_notes(study))
    assert r"50% unparsed, such as '[/bold]\x1b[2J'" in notes
    assert "1 × no prediction" in notes


def test_paper_table_shows_best_score_published_results_and_averages_only_if_comparable():
    def make_cell(model, dataset, pair_count, correct_count):
        return make_predictions(
            *(
                ("met", pair, ENTAILMENT, ENTAILMENT if pair < correct_count else NOT_ENTAILMENT)
                for pair in range(pair_count)
            ),
            model=model,
            dataset=dataset,
        )

    parts = [
        make_cell("a", "flute", 248, 124),
        make_cell("a", "impli", 10, 10),
        make_cell("b", "flute", 248, 200),
        make_cell("c", "flute", 5, 5),
    ]
    table = build_main_prompts_table("table2", build_study(*parts))
    assert [[(value.text, value.is_bold) for value in row[3:]] for row in table.rows] == [
        [("81.80", False), ("", False), ("", False)],
        [("50.0", False), ("100.0", False), ("75.0", False)],
        [("80.6", True), ("", False), ("", False)],
        [("100.0", False), ("", False), ("", False)],
    ]
    assert table.rows[-1][3].detail.endswith("n=5")


def test_findings_report_only_simulated_effects():
    effect_findings = get_findings_text(simulate_predictions(400, literal=-1.5, overlap_bias=1.0))
    for claim in ("lower than on met in 1 of 1", "lit is harder than met", "answering “entailed”", "Length has no"):
        assert claim in effect_findings
    null_findings = get_findings_text(simulate_predictions(intercept=0))
    for claim in ("does not differ significantly", "not significantly harder or easier", "baselines in no case"):
        assert claim in null_findings


def test_label_bias_from_paraphrasing_is_not_attributed_to_overlap():
    rows = simulate_predictions(600)
    log_odds = np.where(rows["gold"] == ENTAILMENT, 1.2, -1.2) + np.where(rows["variant"] == "met", 0.7, -0.7)
    predicts_entailment = np.random.default_rng(0).logistic(size=rows.height) < log_odds
    assert "no significant overlap bias" in get_findings_text(
        rows.with_columns(prediction=pl.Series(np.where(predicts_entailment, ENTAILMENT, NOT_ENTAILMENT)))
    )


def test_model_with_only_sample_dataset_has_findings():
    assert "Accuracy on met, in sample, is" in get_findings_text(
        simulate_predictions(dataset="sample"), simulate_predictions(model="other")
    )


def test_datasets_with_opposite_effects_are_named_and_not_pooled():
    text = get_findings_text(
        simulate_predictions(600, literal=1.5, dataset="big"), simulate_predictions(literal=-1.5, dataset="small")
    )
    assert "lit is harder than met in 1 of 2 cases (small), and easier than met in 1 of 2 cases (big)." in text


@pytest.mark.parametrize(
    ("transform_rows", "expected_text"),
    [
        (lambda rows: rows.filter(variant="met"), "the effect of paraphrasing cannot be estimated"),
        (lambda rows: rows.filter(variant="lit"), "Accuracy on lit"),
        (lambda rows: rows.filter(gold=ENTAILMENT), "fitted on one gold label only"),
        (lambda rows: rows.with_columns(prediction=pl.lit("unk")), "measure format and not understanding"),
        (
            lambda rows: rows.filter(pl.col("pair_id").cast(int) < 5),
            "cannot be estimated in 1 of 1 case: fewer than 20",
        ),
        (lambda rows: rows.filter(pair_id="0"), "(0.0, 100.0)"),
        (lambda rows: rows.with_columns(error=pl.lit("out of memory")), "nothing can be estimated"),
    ],
)
def test_degenerate_run_reports_what_cannot_be_estimated(transform_rows, expected_text, tmp_path):
    generate_report(transform_rows(simulate_predictions()), tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert expected_text in page + (tmp_path / "tables" / "effects.md").read_text()
    assert 'id="accuracy"' in page
    assert not any(
        word in path.read_text().lower().split() for path in tmp_path.glob("tables/*.md") for word in ("nan", "inf")
    )


def test_diff_finds_changed_words():
    before, after = diff_words("he devoured the book", "He eagerly read the book.")
    assert (list(filter(None, before[1::2])), list(filter(None, after[1::2]))) == (["devoured"], ["eagerly read"])


@given(*[st.lists(st.sampled_from("abc")).map(" ".join)] * 2)
def test_diff_preserves_words_and_unchanged_runs_are_equal(first, second):
    before, after = diff_words(first, second)
    assert (" ".join(before).split(), " ".join(after).split()) == (first.split(), second.split())
    assert before[::2] == after[::2]

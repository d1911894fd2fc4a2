"""A cell's marks propagate to every value computed from it, and to no other."""

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from metaphor.analysis.controls import compare_with_controls
from metaphor.analysis.marks import MERGED_MARKS, explain_marks
from metaphor.reporting.columns import build_estimate_column
from metaphor.reporting.narrative.findings import build_findings
from metaphor.reporting.narrative.warnings import list_page_warnings, list_terminal_notes
from metaphor.reporting.tables.formats import to_latex, to_markdown
from metaphor.reporting.tables.paper_tables import build_main_prompts_table
from metaphor.reporting.tables.table import build_table
from tests.reporting.helpers import build_single_table, build_tables_by_name
from tests.simulate import (
    ENTAILMENT,
    NOT_ENTAILMENT,
    build_study,
    inject_unparsed,
    make_predictions,
    simulate_predictions,
)

MARKED_CELL = {"model": "base", "prompt": "cot", "dataset": "d", "variant": "met"}


@pytest.fixture(scope="module")
def marked_study():
    """Two models, prompts, datasets and seeds, and a classifier. Only one cell has many unparsed responses."""
    cases = [(model, prompt) for model in ("base", "chat") for prompt in ("cot", "qa-few")] + [("nli", "classifier")]
    rows = pl.concat(
        simulate_predictions(40, intercept=1.5, model=model, prompt=prompt, dataset=dataset).with_columns(seed=seed)
        for model, prompt in cases
        for dataset in "de"
        for seed in (0, 1)
    ).with_columns(p_entailment=0.8 * (pl.col("gold") == ENTAILMENT))
    return build_study(rows.remove(**MARKED_CELL), inject_unparsed(rows.filter(**MARKED_CELL)))


def test_every_table_marks_exactly_the_rows_derived_from_the_marked_cell(marked_study):
    def match_columns(**names):
        return pl.all_horizontal(pl.col(name).is_in(values.split()) for name, values in names.items())

    is_marked_case = match_columns(model="base", prompt="cot", dataset="d")
    is_compared_with_base = match_columns(other="base", prompt="cot", dataset="d", variant="met")
    expected = {
        **dict.fromkeys(("accuracy", "diagnostics", "heuristics", "seeds"), match_columns(**MARKED_CELL)),
        **dict.fromkeys(("flips", "gap", "leaning", "lost_pairs"), is_marked_case),
        "bands": is_marked_case & (pl.col("band") >= 0.6),  # The lower bands contain only pairs of lit.
        **dict.fromkeys(
            ("averages", "table2", "table10"), match_columns(model="base", prompt="cot", variant="met met+lit")
        ),
        "table9": pl.lit(False),
        **dict.fromkeys(("ranking", "main", "headlines"), match_columns(model="base", measure="accuracy")),
        **dict.fromkeys(("choice_ranking", "model_choices"), pl.lit(False)),
        "leads": match_columns(measure="accuracy") & (match_columns(model="base") | match_columns(other="base")),
        "choice": pl.lit(False),
        "measure_flips": is_marked_case & match_columns(measure="accuracy"),
        "average_flips": match_columns(model="base", prompt="cot"),
        "effects": match_columns(model="base", prompt="cot", dataset="d all"),
        **dict.fromkeys(("spread", "prompts"), match_columns(model="base", dataset="d", variant="met")),
        "models": match_columns(**MARKED_CELL) | is_compared_with_base,
    }
    tables = {
        name: table
        for name, table in build_tables_by_name(marked_study).items()
        if table.rows and "model" in table.data
    }
    assert set(tables) == set(expected)
    for name, table in tables.items():
        data = table.to_frame()
        is_marked = data.with_columns(is_marked=expected[name])["is_marked"].to_list()
        assert data["marks"].to_list() == ["?" if value else "" for value in is_marked], name
        if name == "choice":  # Only `both_right` uses the generated labels.
            is_marked = data.select(match_columns(**MARKED_CELL)).to_series().to_list()
        assert data["caveats"].str.contains("are unparsed").to_list() == is_marked, name
        assert [any(value.text.endswith("?") for value in row) for row in table.rows] == is_marked, name
        assert not any(value.is_bold and "?" in value.text for row in table.rows for value in row), name
        for content in (to_markdown(table), to_latex(table).partition(b"bottomrule")[2]):
            assert (b"are unparsed (unk)" in content) == any(is_marked), name
    assert tables["table2"].data.filter(model="base", prompt="cot", variant="met").select(
        "d_marks", "e_marks", "(average)_marks"
    ).rows() == [("?", "", "?")]


def test_findings_use_only_usable_cells_and_list_exclusions(marked_study):
    sentences = build_findings(marked_study)
    base, chat = (" ".join(sentences[model]) for model in ("base", "chat"))
    assert "No finding on accuracy uses 1 of its 8 scores (prompt cot; dataset d; variant met)" in base
    assert "Accuracy on lit does not differ significantly from met in any of 3 cases." in base
    assert "No finding" not in chat
    assert "any of 4 cases" in chat


@pytest.mark.parametrize(
    ("row_count", "columns", "marks", "auc_marks"),
    [
        (10, {"prediction": "unk", "cut_off": True}, "", ""),
        (100, {"cut_off": True}, "", ""),
        (11, {"prediction": "unk"}, "?", ""),
        (11, {"prediction": "unk", "cut_off": True}, "?>", ""),
        (1, {"error": "timeout"}, "!", "!"),
        (2, {"error": "timeout"}, "!!", "!!"),
        (1, {"lost_text": 0.01}, "~", "~"),
        (6, {"lost_text": 0.1}, "~~", "~~"),
        (100, {"lost_text": 0.0}, "", ""),
    ],
)
def test_each_mark_applies_only_to_affected_measures(row_count, columns, marks, auc_marks):
    correct_rows = make_predictions(
        *(("met", pair, *[(ENTAILMENT, NOT_ENTAILMENT)[pair % 2]] * 2) for pair in range(100))
    )
    correct_rows = correct_rows.with_columns(
        p_entailment=0.8 * (pl.col("gold") == ENTAILMENT), group_id=pl.col("pair_id") % 10
    )
    modified_rows = correct_rows.head(row_count).with_columns(
        **{name: pl.lit(value) for name, value in columns.items()}
    )
    study = build_study(modified_rows, correct_rows.slice(row_count))
    assert study.accuracy["marks"].item() == marks
    assert build_single_table(study, "diagnostics").rows[0][-2].text == f"100.0{auc_marks}"
    assert ("Raise --max-tokens" in " ".join(list_terminal_notes(study))) == ({"prediction", "cut_off"} <= set(columns))
    sentences = [sentence for sentence in build_findings(study)["m"] if sentence.startswith("Accuracy on met")]
    assert ["(! Some rows" in sentence for sentence in sentences] == {"": [False], "~": [False], "!": [True]}.get(
        marks, []
    )


def test_lost_text_is_counted_without_retry_advice():
    rows = make_predictions(
        ("met", 1, ENTAILMENT, ENTAILMENT), ("met", 2, ENTAILMENT, ENTAILMENT), ("met", 3, ENTAILMENT, None)
    )
    study = build_study(
        rows.with_columns(lost_text=pl.Series([0.0, 0.1, 0.9]), error=pl.Series([None, None, "unreadable"]))
    )
    for list_notes in (list_terminal_notes, list_page_warnings):
        text = " ".join(list_notes(study))
        assert "m cannot encode some of the text in 2 of the 3 pairs of d, and 1 of those are not scored." in text
        assert "again" not in text


def test_control_components_take_marks_of_their_own_variants():
    rows = make_predictions(
        *((name, 1, ENTAILMENT, "unk" if name == "control" else ENTAILMENT) for name in ("met", "lit", "control"))
    )
    study = build_study(rows)
    controls = compare_with_controls(study.pairs, study.instances, {"control": "keep-metaphor"})
    assert controls["gap_marks", "rewording_marks", "rest_marks", "marks"].rows() == [("", "?", "?", "?")]


def test_marked_score_is_never_bold_and_reserved_dataset_name_gets_suffix():
    correct_counts = {"marked": 3, "good": 2, "poor": 1}
    study = build_study(
        *(
            make_predictions(
                *(("met", pair, ENTAILMENT, ENTAILMENT if pair < count else NOT_ENTAILMENT) for pair in range(3)),
                model=model,
                dataset="marks",
            ).with_columns(lost_text=0.1 if model == "marked" else 0.0)
            for model, count in correct_counts.items()
        )
    )
    table = build_main_prompts_table("table2", study)
    assert [(row[3].text, row[3].is_bold) for row in table.rows] == [
        ("100.0~~", False),
        ("66.7", True),
        ("33.3", False),
    ]
    assert table.to_frame()["marks (dataset)", "marks"].row(0) == (1, "~~")


def test_result_table_without_marks_is_rejected():
    data = pl.DataFrame({"model": "m", "choice": 0.5, "ci_low": 0.4, "ci_high": 0.6})
    with pytest.raises(ValueError, match="no marks"):
        build_table("choice", "Choice", "", data, ["model", build_estimate_column("choice")])


@given(st.lists(st.tuples(*[st.sampled_from(["", "?", "?>", "!", "!!", "~", "?!~~"])] * 2), min_size=1, max_size=5))
def test_merged_marks_equal_union_of_inputs(rows):
    merged = pl.DataFrame(rows, ["marks", "marks_met"], orient="row").select(MERGED_MARKS).item()
    parts = [marks for row in rows for marks in row]
    assert all(merged.count(symbol) == max(marks.count(symbol) for marks in parts) for symbol in "?>!~")
    assert "".join(line.split()[0] for line in explain_marks([merged])) == merged

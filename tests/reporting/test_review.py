"""The selection, parsing and saving of review.csv."""

import csv
import io

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from metaphor.analysis.examples import build_paraphrase_table
from metaphor.analysis.study import Study
from metaphor.errors import UserError, locate_file_errors
from metaphor.reporting.csv_format import to_csv
from metaphor.reporting.review import build_review
from metaphor.reporting.review_file import parse_entries
from metaphor.schema import AUDIT
from tests.commands import run_cli
from tests.reporting.helpers import generate_report
from tests.simulate import ENTAILMENT, NOT_ENTAILMENT, make_predictions


def make_lost_pair_predictions(pair_ids):
    """Make predictions in which every tenth pair is lost."""
    return make_predictions(
        *(
            (variant, pair_id, ENTAILMENT, NOT_ENTAILMENT if variant == "lit" and pair_id % 10 == 0 else ENTAILMENT)
            for pair_id in pair_ids
            for variant in ("met", "lit")
        )
    )


def make_paraphrases(pair_ids):
    study = Study(make_lost_pair_predictions(pair_ids).lazy())
    return build_paraphrase_table(study.instances, study.pairs)


def build_rows_and_rates(pairs, entries):
    review = build_review(pairs, entries, AUDIT.to_frame())
    return review.rows, review.rates


PARAPHRASES = make_paraphrases(range(100))
BLANK_ROWS, _ = build_rows_and_rates(PARAPHRASES, parse_entries(None))


def serialize_rows(rows, preamble="", **dialect):
    text = io.StringIO(preamble)
    text.seek(len(preamble))
    csv.writer(text, **dialect).writerows([rows.columns, *rows.rows()])
    return text.getvalue().encode("utf-8-sig")


def fill_verdicts(*verdicts, **columns):
    return BLANK_ROWS.head(len(verdicts)).with_columns(label_shift=pl.Series(verdicts), **columns)


def test_review_includes_every_lost_pair_and_a_random_sample():
    assert (BLANK_ROWS["random_sample"] == "yes").sum() == 50
    assert set(BLANK_ROWS.filter(times_lost="1")["pair_id"]) == {str(pair_id) for pair_id in range(0, 100, 10)}
    assert BLANK_ROWS.filter(random_sample="no", times_lost="0").height == 0


@pytest.mark.parametrize(
    "dialect",
    [{}, {"delimiter": ";"}, {"delimiter": "\t"}, {"quoting": csv.QUOTE_ALL}, {"preamble": "My review,,\r\n\r\n"}],
)
def test_spreadsheet_dialects_are_parsed(dialect):
    rows = fill_verdicts("Yes", " no", "TRUE", "0", "n", None).reverse()
    _, rates = build_rows_and_rates(
        PARAPHRASES, parse_entries(serialize_rows(rows.select(rows.columns[::-1]), **dialect))
    )
    assert rates.filter(pairs="random sample")["fault", "n", "rate"].rows() == [("label shift", 5, 0.4)]


def test_entries_and_added_columns_survive_added_removed_and_renumbered_pairs():
    entries = parse_entries(
        serialize_rows(fill_verdicts("yes", "no", notes=pl.lit("-1, unsure"), overlap=pl.lit("custom")))
    )
    renumbered = make_paraphrases(range(300)).with_columns(pair_id="x" + pl.col("pair_id"))
    for new_paraphrases in (renumbered, make_paraphrases(range(500, 520))):
        rows, _ = build_rows_and_rates(new_paraphrases, entries)
        preserved_entries = parse_entries(to_csv(rows, for_excel=True))
        columns = ["key", "premise", "label_shift", "notes", "overlap"]
        assert sorted(preserved_entries[columns].rows()) == sorted(entries[columns].rows())
        assert rows["key"].is_unique().all()


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r'")).filter(str.strip))
def test_note_round_trips(note):
    rows = BLANK_ROWS.head(1).with_columns(notes=pl.lit(note.strip()))
    assert parse_entries(to_csv(rows, for_excel=True))["notes"].item() == note.strip()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (serialize_rows(fill_verdicts("yes", "maybe")), 'row 3: it has "maybe" under label_shift'),
        (serialize_rows(fill_verdicts("yes", "no", key=pl.lit(BLANK_ROWS["key"][0]))), "repeats the key"),
        (serialize_rows(fill_verdicts("yes", key=None)), "its key is missing"),
        (serialize_rows(fill_verdicts("yes").drop("key")), "no header"),
        (serialize_rows(fill_verdicts("yes", Notes=pl.lit("x"))), "duplicate column names: notes"),
        (serialize_rows(fill_verdicts("yes", notes=pl.lit("é"))).decode("utf-8-sig").encode("cp1252"), "not UTF-8"),
    ],
    ids=["verdict", "conflict", "key", "header", "duplicate", "encoding"],
)
def test_invalid_file_is_rejected_with_cause(content, message):
    with pytest.raises(UserError, match=message), locate_file_errors("review.csv"):
        parse_entries(content)


def test_invalid_file_is_unchanged_and_command_exits_2_after_writing_report(tmp_path):
    make_lost_pair_predictions(range(10)).write_parquet(tmp_path / "predictions.parquet")
    (tmp_path / "review.csv").write_bytes(content := serialize_rows(fill_verdicts("perhaps")))
    result = run_cli("report", tmp_path)
    assert result.returncode == 2
    assert 'it has "perhaps" under label_shift' in result.stderr
    assert (tmp_path / "review.csv").read_bytes() == content
    assert "review.csv was not counted" in (tmp_path / "report.html").read_text()


def test_entries_are_counted_and_previous_file_is_backed_up(tmp_path):
    (tmp_path / "review.csv").write_bytes(serialize_rows(fill_verdicts("yes")))
    assert generate_report(make_lost_pair_predictions(range(100)), tmp_path).errors == []
    assert set(pl.read_parquet(tmp_path / "tables" / "review.parquet")["rate"]) == {1}
    assert pl.read_csv(tmp_path / "review.csv").height == BLANK_ROWS.height
    assert [path.read_bytes() for path in tmp_path.glob("reviews/*")] == [serialize_rows(fill_verdicts("yes"))]

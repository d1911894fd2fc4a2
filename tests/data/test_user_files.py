"""Users' files in the dialects that spreadsheets and libraries write."""

import csv
import hashlib
import io
import json
import tempfile
from pathlib import Path

import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from hypothesis import strategies as st

from metaphor.data.card import find_cards
from metaphor.data.instances import load_dataset
from metaphor.data.io import download, sheets
from metaphor.errors import UserError
from tests.data.helpers import load_variants, make_property_test
from tests.servers import serve_http

E, N = "entailment", "not_entailment"
HEADER = ["premise", "hypothesis", "label"]
ROWS = [["NA", "007", E], ['He said "go", {x}; then left.', "null", N], ["=1+1", " Ünï\u2028code ", E]]


def make_delimited(rows, prefix="", **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return (prefix + text.getvalue()).encode()


def make_workbook(*tables, origin=(0, 0)):
    content = io.BytesIO()
    with xlsxwriter.Workbook(content, {"strings_to_formulas": False, "strings_to_urls": False}) as workbook:
        for rows in tables:
            sheet = workbook.add_worksheet()
            for index, row in enumerate(rows):
                sheet.write_row(origin[0] + index, origin[1], row)
    return content.getvalue()


def make_records(rows):
    return [dict(zip(HEADER, row, strict=True)) for row in rows]


def make_parquet(rows):
    content = io.BytesIO()
    pl.DataFrame(make_records(rows)).write_parquet(content)
    return content.getvalue()


SERIALIZERS = {
    "plain.csv": lambda rows: make_delimited([HEADER, *rows]),
    "windows.CSV": lambda rows: make_delimited([HEADER, *rows], "\ufeff", lineterminator="\r\n"),
    "semicolons.csv": lambda rows: make_delimited([HEADER, *rows], "sep=;\n", delimiter=";"),
    "titled.csv": lambda rows: make_delimited([[], HEADER, ["", "", ""], *rows, [], []], 'My "pairs, by label\n'),
    "all-quoted.csv": lambda rows: make_delimited([HEADER, *rows], quoting=csv.QUOTE_ALL),
    "renamed.csv": lambda rows: make_delimited(
        [[" Gold Label", "Sentence_2", "SENTENCE 1", ""], *([*row[::-1], ""] for row in rows)]
    ),
    "joined.csv": lambda rows: make_delimited([HEADER, rows[0], HEADER, *rows[1:]]),
    "quoted.tsv": lambda rows: make_delimited([HEADER, *rows], delimiter="\t"),
    "array.json": lambda rows: json.dumps(make_records(rows), indent=2).encode(),
    "wrapped.json": lambda rows: json.dumps({"version": 1, "data": make_records(rows)}).encode(),
    "pandas.json": lambda rows: pd.DataFrame(make_records(rows)).to_json().encode(),
    "lines.jsonl": lambda rows: "\r\n\r\n".join(
        json.dumps(record, ensure_ascii=False) for record in make_records(rows)
    ).encode("utf-8-sig"),
    "table.parquet": make_parquet,
    "book.xlsx": lambda rows: make_workbook([["Notes"]], [["Title"], [], HEADER, *rows], origin=(2, 1)),
}


def get_pairs(variant):
    return [list(row) for row in variant["premise", "hypothesis", "gold"].rows()]


@pytest.mark.parametrize("name", SERIALIZERS)
def test_every_format_yields_the_same_instances(name, tmp_path):
    met = load_variants(tmp_path, {name: SERIALIZERS[name](ROWS)})["met"]
    assert get_pairs(met) == ROWS
    assert met["pair_id"].to_list() == ["1", "2", "3"]


SENTENCE = st.text(st.sampled_from("ab0 ,;|\"'\\{}\n=é中😀"), min_size=1, max_size=12).filter(str.strip)


@make_property_test(
    st.lists(st.tuples(SENTENCE, SENTENCE, st.sampled_from([E, N])).map(list), min_size=1, max_size=4),
    st.sampled_from(list(SERIALIZERS)),
    default_examples=30,
    soak_examples=200,
)
def test_sentences_round_trip_verbatim(rows, name):
    with tempfile.TemporaryDirectory() as directory:
        card = f"files: {name}\nquoted: true" if any("\n" in cell for row in rows for cell in row) else f"files: {name}"
        assert (
            get_pairs(load_variants(Path(directory), {"card.yaml": card, name: SERIALIZERS[name](rows)})["met"]) == rows
        )


@pytest.mark.parametrize(
    "rows",
    [
        [['"Go," he said.', 'a 5" nail', E], ['"Whole."', "b", N]],
        [['"Open', 'shut"', E], ["a", "b", N]],
        [['"Never closed', "b", E], ["c", "d", N]],
    ],
)
def test_quote_in_unquoted_tsv_is_literal(rows, tmp_path):
    assert get_pairs(load_variants(tmp_path, {"a.tsv": "\n".join(map("\t".join, [HEADER, *rows]))})["met"]) == rows


def test_padding_after_separators_is_stripped(tmp_path):
    assert get_pairs(load_variants(tmp_path, {"a.csv": 'premise, hypothesis, label\na, "b, c", Yes\n'})["met"]) == [
        ["a", "b, c", E]
    ]


def test_vertically_merged_cell_is_copied_to_each_row(tmp_path):
    with xlsxwriter.Workbook(content := io.BytesIO()) as workbook:
        sheet = workbook.add_worksheet()
        for index, row in enumerate([HEADER, ["", "b", E], ["", "c", N]]):
            sheet.write_row(1 + index, 2, row)
        sheet.merge_range(2, 2, 3, 2, "a")
    assert get_pairs(load_variants(tmp_path, {"a.xlsx": content.getvalue()})["met"]) == [["a", "b", E], ["a", "c", N]]


def test_labels_ignore_case_and_spacing(tmp_path):
    words = {
        " Entailment ": E,
        "ENTAILED": E,
        "Not Entailment": N,
        "non-entailment": N,
        "Neutral": N,
        "contradiction": N,
    }
    met = load_variants(tmp_path, {"a.csv": make_delimited([HEADER, *(["a", "b", word] for word in words)])})["met"]
    assert met["gold"].to_list() == list(words.values())


def test_optional_columns_set_ids_groups_sides_and_the_literal_variant(tmp_path, caplog):
    text = (
        "ID,Group,premise,hypothesis,label,Literal premise,Literal hypothesis,Metaphor side\n"
        "x,g,a,b,yes,A,,\ny,g,c,d,no,,D,\nz,,e,d,no,E,,both\nw,,f,h,no,,,\n"
    )
    met, lit = load_variants(tmp_path, {"custom.csv": text}).values()
    assert met["pair_id", "group_id", "metaphor_in"].rows() == [
        *(
            ("x", "custom/x", "premise"),
            ("y", "custom/x", "hypothesis"),
            ("z", "custom/x", "both"),
            ("w", "custom/w", None),
        )
    ]
    assert get_pairs(lit) == [["A", "b", E], ["c", "D", N]]
    assert "2 of 4 pairs have no usable paraphrase" in caplog.text


def test_card_renames_columns_maps_labels_and_filters_rows(tmp_path, caplog):
    caplog.set_level("INFO")
    card = "files: a.xlsx\ncolumns: {premise: Frase, gold: 2024}\nlabels: {0: entailment, 1: not_entailment}\n"
    card += "keep: {lang: es}\ndrop: {2024: -1}\nmetaphor_in: premise"
    rows = [
        ["Frase", "hypothesis", 2024, "lang"],
        ["a", 7, 0, "ES"],
        ["c", "d", 1.0, "es"],
        ["e", "f", -1, "es"],
        ["", "h", 9, "en"],
    ]
    assert get_pairs(load_variants(tmp_path, {"card.yaml": card, "a.xlsx": make_workbook(rows)})["met"]) == [
        ["a", "7", E],
        ["c", "d", N],
    ]
    assert "keeps 2 of 4 rows" in caplog.text


def test_filter_values_are_matched_as_strings(tmp_path):
    text = "id,premise,hypothesis,label\n" + "".join(
        f"{row_id},a,b,yes\n" for row_id in ("1-11", "11-1", "111", "007", "7")
    )
    met = load_variants(tmp_path, {"card.yaml": "files: a.csv\ndrop: {id: [1-11, 007]}", "a.csv": text})["met"]
    assert met["pair_id"].to_list() == ["11-1", "111", "7"]


def test_card_reads_endings_from_a_hub_file(tmp_path, monkeypatch):
    content = b"id,start,end1,end2,label\nq,s,x,y,1\n"
    headers = {"X-Repo-Commit": "0" * 40, "ETag": hashlib.sha1(content).hexdigest()}
    card = "files: hf://datasets/owner/name@v1/data/dev.csv\ncolumns: {premise: start}\nendings: [end1, end2]"
    with serve_http(
        lambda path: (200 if path == "/datasets/owner/name/resolve/v1/data/dev.csv" else 404, headers, content)
    ) as hub_url:
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr(
            "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE",
            hub_url + "/{repo_id}/resolve/{revision}/{filename}",
        )
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
        met = load_variants(tmp_path, {"card.yaml": card})["met"]
    assert get_pairs(met) == [["s", "x", N], ["s", "y", E]]
    assert met["pair_id"].to_list() == ["q-0", "q-1"]


VALID_CSV = "premise,hypothesis,label\na,b,yes\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "Title\n\n" + VALID_CSV + "\nc,d,1\n", "a.csv, row 6: the label 1 is a number"),
        ("a.csv", VALID_CSV + "c,d,entails?\n", 'row 3: the label "entails?" is not known'),
        ("a.csv", VALID_CSV + "c,d\n", "row 3: the label is empty"),
        ("a.csv", VALID_CSV + " ,d,no\n", "row 3: the premise is empty"),
        ("a.csv", VALID_CSV + "c, then,d,no\n", "row 3: the row has more cells than the header"),
        ("a.csv", VALID_CSV + '"c,d,no\ne,f,no\n', "row 3: invalid quoting"),
        (
            "a.csv",
            VALID_CSV + '"c,d,no\ne,f,no\n6 ft 2",g,no\n',
            "row 3: a quote here opens a cell whose lines look like rows",
        ),
        ("a.csv", VALID_CSV + "c" * 100_001 + ",d,no\n", "row 3: the premise exceeds the limit of 100,000 characters"),
        ("a.csv", (VALID_CSV + "é,d,no\n").encode("cp1252"), "not UTF-8 text (see line 3)"),
        ("a.csv", VALID_CSV.encode("utf-16"), "not UTF-8"),
        *(
            ("a.csv", VALID_CSV.encode(encoding), "as UTF-16 does")
            for encoding in ("utf-16-le", "utf-16-be", "utf-32-le")
        ),
        ("a.jsonl", '{"premise": "a"}'.encode("utf-16-le"), "as UTF-16 does"),
        ("a.yaml", "files: a.csv".encode("utf-16-be"), "as UTF-16 does"),
        ("a.csv", "a,b,yes\n", "If the file has no header row, name its columns with `header:`"),
        ("a.csv", "My data\ntext;claim;y\na, b, c, d;e;yes\nf;g;no\n", "Its columns are: text, claim, y."),
        ("a.tsv", "text\tclaim\ty\na\tb\tyes\n", "no column premise or sentence1; no column hypothesis or sentence2"),
        ("a.xlsx", make_workbook([["Title"], ["text", "claim"], ["a", "b"]]), "Its columns are: text, claim."),
        ("a.json", "[" * 100_000 + "]" * 100_000, "nested too deeply"),
        ("a.jsonl", "{}\n" + '{"a":' * 100_000 + "1" + "}" * 100_000, "row 2: the JSON is nested too deeply"),
        ("a.json", "[]", "no rows of data"),
        ("a.csv", "premise,hypotesis,label\na,b,yes\n", "no column hypothesis or sentence2"),
        ("a.csv", "premise,hypothesis,label,gold\na,b,yes,no\n", '"label" and "gold" could each be the gold'),
        ("a.csv", "premise,hypothesis,label\n", "no rows of data"),
        ("a.csv", "", "the file is empty"),
        (
            "a.tsv",
            'premise\thypothesis\tlabel\n"a\tb\tyes\nc"\td\tno\n',
            "may open a multiline cell",
        ),
        ("a.jsonl", '{"premise": "a", "hypothesis": "b", "label": "yes"}\n{"premise"', "row 2: invalid JSON"),
        ("a.json", '[{"premise": ["a"], "hypothesis": "b", "label": "yes"}]', "row 1: the premise is a list"),
        ("a.json", '[{"premise": "a", "hypothesis": "b", "label": "yes", "label": "no"}]', '"label" twice'),
        ("a.xlsx", make_workbook([HEADER, *ROWS], [HEADER, *ROWS]), "Choose one with `sheet:`"),
        ("a.xlsx", make_workbook([HEADER, ["a", "b", 0]], origin=(3, 2)), "row 5: the label 0 is a number"),
        ("a.xlsx", VALID_CSV, "not a workbook"),
        ("a.parquet", VALID_CSV, "not Parquet"),
        ("a.docx", VALID_CSV, "should end in one of"),
        ("a.yaml", "files: absent.csv", "absent.csv: there is no such file"),
        ("a.yaml", "files: a.csv\ncolums: {}", 'Did you mean "columns"'),
        ("a.yaml", "files: a.csv\ncolumns: {premis: x}", 'Did you mean "premise"'),
        ("a.yaml", "files: a.csv\nname: flute", "is built in"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_invalid_file_is_rejected_with_its_location(name, content, message, tmp_path):
    with pytest.raises(UserError) as exc_info:
        load_variants(tmp_path, {name: content})
    assert message in str(exc_info.value)


@pytest.mark.parametrize("name", ["plain.csv", "lines.jsonl", "array.json", "table.parquet", "book.xlsx"])
def test_row_and_byte_limits_are_enforced(name, tmp_path, monkeypatch):
    monkeypatch.setattr(sheets, "MAX_ROWS", 2)
    with pytest.raises(UserError, match="limit of 2 rows"):
        load_variants(tmp_path, {name: SERIALIZERS[name](ROWS)})
    monkeypatch.setattr(download, "MAX_BYTES", 20)
    with pytest.raises(UserError, match="the limit is"):
        load_variants(tmp_path, {name: SERIALIZERS[name](ROWS)})


def test_dataset_names_are_unique_and_distinct_from_built_in_names():
    with pytest.raises(UserError, match='Two datasets are named "pairs"'):
        find_cards(["a/pairs.csv", "b/pairs.tsv"])
    assert [card.name for card in find_cards(["flute", "flute.csv", "./flute.csv"])] == ["flute", "flute.csv"]


def test_example_card_loads():
    [card] = find_cards([str(Path(__file__).parents[2] / "datasets" / "example" / "refranes.yaml")])
    assert load_dataset(card).variants["met"]["gold"].value_counts()["count"].to_list() == [4, 4]


def test_control_datasets_have_expected_sizes(paper_datasets):
    sizes = [load_dataset(card).variants["met"].height for card in find_cards(["meta4xnli-es", "meta4xnli-nomet"])]
    assert sizes == [250, 1403]

"""Text that differs only in whitespace, invisible characters or Unicode form is treated as equal."""

import tempfile
import unicodedata
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from metaphor.data.normalization import count_words, extract_words, normalize_sentence
from tests.data.helpers import load_variants

PERTURBATIONS = [
    lambda text: text,
    lambda text: text + " ",
    lambda text: "\ufeff " + text,
    lambda text: text.replace(" ", "  "),
    lambda text: text.replace(" ", "\xa0"),
    lambda text: text.replace(" ", " \u200b\n"),
    lambda text: text.replace("f", "f\xad") + "\u200e",
    lambda text: text.replace("'", "’").replace(".", " ."),
    lambda text: unicodedata.normalize("NFD", text),
]
PREMISES = [f"The café's door {index // 2} is a mouth." for index in range(6)]


def evaluate_expression(function, text):
    return pl.select(function(pl.lit(text))).to_series().to_list()[0]


def load_rows(directory, premises, genres):
    labels = ["yes", "no"] * (len(premises) // 2)
    rows = pl.DataFrame({"premise": premises, "label": labels, "genre": genres})
    content = rows.with_columns(hypothesis=pl.format("h{}", pl.int_range(pl.len()))).write_ndjson()
    return load_variants(Path(directory), {"a.jsonl": content})["met"]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PERTURBATIONS), min_size=6, max_size=6))
def test_perturbed_sentences_keep_their_groups_and_their_text(perturbations):
    premises = [perturb(text) for perturb, text in zip(perturbations, PREMISES, strict=True)]
    with tempfile.TemporaryDirectory() as directory:
        met = load_rows(directory, premises, [""] * 6)
    assert met["premise"].to_list() == premises
    assert met["group_id"].to_list() == ["a/1", "a/1", "a/3", "a/3", "a/5", "a/5"]
    assert met.sort("sample_rank")["group_id"].rle().len() == 3  # A sample includes both pairs of a contrast.


@pytest.mark.parametrize(("first", "second"), [("a part", "apart"), ("si", "sí"), ("Go.", "Go?"), ("US", "us")])
def test_different_sentences_have_different_keys(first, second):
    assert evaluate_expression(normalize_sentence, first) != evaluate_expression(normalize_sentence, second)


def test_slice_values_take_their_most_frequent_spelling(tmp_path):
    # Five spellings would be too many for a slice of six pairs.
    met = load_rows(tmp_path, PREMISES, ["work", "Work", "Work\u200b", "Café", "CAFE\u0301", "Café"])
    assert met["slices"].explode().struct["value"].to_list() == ["Work"] * 3 + ["Café"] * 3


def test_card_values_filters_joins_and_variants_match_normalized_text(tmp_path):
    card = (
        "files: a.csv\ndrop: {state: draft}\njoin: {path: b.csv, on: premise}\nvariants: {lit: lit.csv}\n"
        "slices: {register: {column: code, values: {F: formal}}}"
    )
    files = {
        "a.yaml": card,
        "a.csv": "premise,hypothesis,label,state\na  b,c,yes,done\nd,e,no,Draft\u200b\n",
        "b.csv": "premise,code\na b,f\n",
        "lit.csv": "premise,hypothesis,original_premise\nliteral,c,a\xa0b\n",
    }
    lit = load_variants(tmp_path, files)["lit"]
    assert lit["premise", "slices"].rows() == [("literal", [{"slice": "register", "value": "formal"}])]


def test_group_names_and_slice_headings_match_across_files(tmp_path):
    header = "premise,hypothesis,label,group,"
    files = {
        "a.yaml": "files: [a.csv, b.csv]",
        "a.csv": f"{header}Genre\na,b,yes,Item 1,x\nc,d,no,,x\n",
        "b.csv": f"{header}genre\ne,f,yes,item\xa01,y\ng,h,no,,y\n",
    }
    met = load_variants(tmp_path, files)["met"]
    assert met["group_id"].to_list() == ["a/1", "a/2", "a/1", "a/4"]
    assert met["slices"].explode().struct.unnest().rows() == [("Genre", value) for value in "xxyy"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Time’s a well-known thief.", ["time's", "a", "well-known", "thief"]),
        ("他的心是石头。", list("他的心是石头")),
        ("「時は金なり」", list("時は金なり")),
        ("AI是镜子", ["ai", "是", "镜", "子"]),
        ("समय धन है।", ["समय", "धन", "है"]),
    ],
)
def test_words_are_counted_as_they_are_extracted(text, words):
    assert (evaluate_expression(extract_words, text), evaluate_expression(count_words, text)) == (words, len(words))

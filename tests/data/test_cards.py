"""Card options: several pairs per row, joins, markup, duplicates and slices."""

import logging

import polars as pl
import pytest

from metaphor.config.sweep import PROBES
from metaphor.data.duplicates import DuplicateCounts, count_duplicates
from metaphor.errors import UserError
from metaphor.schema import INSTANCES
from tests.data.helpers import load_variants

PAIRS_CSV = "id,premise,hypothesis,label\n1,a,b,yes\n2,c,d,no\n3,e,f,yes\n"


def get_slices(met):
    return [[(entry["slice"], entry["value"]) for entry in entries] for entries in met["slices"].to_list()]


def make_csv_with_column(name, cells):
    rows = (f"p{index},h{index},{['yes', 'no'][index % 2]},{cell}\n" for index, cell in enumerate(cells))
    return f"premise,hypothesis,label,{name}\n{''.join(rows)}"


def test_row_yields_several_pairs_in_one_group(tmp_path):
    card = """files: a.csv
strip: [<b>, </b>]
metaphor_in: premise
slices: {figure: {value: idiom}}
pairs:
  - columns: {premise: s, hypothesis: h, gold: apt}
  - columns: {premise: literal_premise, hypothesis: other}
    gold: entailment
    metaphor_in: neither
    slices: {figure: {value: none}}
"""
    rows = "id,s,h,apt,literal_premise,other\n7,a <b>b</b>,c,no,d,e\n8,f,g < h,yes,i,j\n"
    variants = load_variants(tmp_path, {"card.yaml": card, "a.csv": rows})
    assert list(variants) == ["met"]
    assert variants["met"]["pair_id", "group_id", "premise", "hypothesis", "gold", "metaphor_in"].rows() == [
        ("7-0", "card/7-0", "a b", "c", "not_entailment", "premise"),
        ("7-1", "card/7-0", "d", "e", "entailment", "neither"),
        ("8-0", "card/8-0", "f", "g < h", "entailment", "premise"),
        ("8-1", "card/8-0", "i", "j", "entailment", "neither"),
    ]
    assert get_slices(variants["met"]) == [[("figure", "idiom")], [("figure", "none")]] * 2


def test_join_matches_by_key_and_keeps_unmatched_rows(tmp_path, caplog):
    card = "files: a.csv\njoin: {path: b.csv, on: {id: idx}}\nslices: [genre]\n"
    joined_csv = "idx,genre,premise\n3.0,news,x\n1,fiction,y\n1,fiction,y\n9,poetry,z\n"
    met = load_variants(tmp_path, {"card.yaml": card, "a.csv": PAIRS_CSV, "b.csv": joined_csv})["met"]
    assert met["premise"].to_list() == ["a", "c", "e"]
    assert get_slices(met) == [[("genre", "fiction")], [], [("genre", "news")]]
    assert "b.csv has no match for 1 of 3 rows" in caplog.text


@pytest.mark.parametrize(
    ("option", "joined_csv", "message"),
    [
        ("join: {path: b.csv, on: id}", "id,genre\n1,a\n1,b\n", "b.csv, row 3.*same id"),
        ("join: {path: b.csv, on: id}", "id,genre\n9,a\n", "no row has a match in b.csv"),
        ("join: {path: b.csv, on: id}", "idx,genre\n1,a\n", 'b.csv.*no column "id"'),
        ("slices: [genre]", "", 'no column "genre"'),
        ("slices: {n: {column: premise, bands: [1]}}", "", "row 2.*should be a number"),
        ("slices: {n: {column: id, bands: [2, 1]}}", "", "ascending order"),
        ("slices: {n: {flags: [id]}}", "", "row 3.*1, 0 or empty"),
        ("slices: {n: {column: id, value: x}}", "", "one of `column`, `flags` and `value`"),
        ("pairs: [{}]\nendings: [a, b]", "", "not both"),
        ('echo: "Palabras: {palabras}"', "", "no other placeholder"),
        ("variants: {lit: {path: b.csv, slices: [id]}}", "", "applies to `files`"),
        *((f"variants: {{{name}: b.csv}}", "", "reserved for the probes") for name in (*PROBES, "probes")),
    ],
)
def test_invalid_card_is_rejected(tmp_path, option, joined_csv, message):
    with pytest.raises(UserError, match=message):
        load_variants(tmp_path, {"card.yaml": f"files: a.csv\n{option}\n", "a.csv": PAIRS_CSV, "b.csv": joined_csv})


def test_slices_from_bands_separators_flags_and_values(tmp_path):
    card = """slices:
  novelty: {column: score, bands: [0, 0.25]}
  topic: {column: tags, separator: ;}
  knowledge: {flags: {vis: visual, soc: social}}
  register: {column: reg, values: {F: formal}}
files:
  - {path: a.csv, language: en}
"""
    rows = (
        "premise,hypothesis,label,score,tags,vis,soc,reg\n"
        "a,b,yes,-1,x; y;x,1,1,F\nc,d,no,0,,0,,I\ne,f,no,0.25,y,,1,\ng,h,no,n/a,,,,\n"
    )
    met = load_variants(tmp_path, {"card.yaml": card, "a.csv": rows})["met"]
    assert [[value for _, value in entries] for entries in get_slices(met)] == [
        ["en", "under 0", "x", "y", "visual", "social", "formal"],
        ["en", "0 to under 0.25"],
        ["en", "0.25 or more", "y", "social"],
        ["en"],
    ]


def test_low_cardinality_extra_column_is_a_slice_in_every_variant(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    rows = make_csv_with_column("literal_premise,Genre,url", ["v,news,1", "y, news,2", "z,poem,3", "w,,4"])
    variants = load_variants(tmp_path, {"a.csv": rows})
    for pairs in variants.values():
        assert pairs.schema == INSTANCES
        assert get_slices(pairs) == [[("Genre", "news")], [("Genre", "news")], [("Genre", "poem")], []]
    assert "used as slices: Genre." in caplog.text
    assert "not used: url." in caplog.text
    assert get_slices(load_variants(tmp_path, {"card.yaml": "files: a.csv\nslices: []"})["met"]) == [[]] * 4


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("item_id", "1122"),
        ("itemID", "1122"),
        ("Explanation", "aabb"),
        ("label2", "aabb"),
        ("why", ["long " * 9, "long " * 9, "b", "b"]),
        ("y", "1010"),
        ("three_way", "012101"),
        ("annotator", ["entailment", "entailment", "neutral", "neutral"]),
        ("split", "aaaa"),
        ("word", "abcd"),
        ("many", [index // 2 for index in range(42)]),
    ],
)
def test_ids_explanations_and_copies_of_the_label_are_not_slices(tmp_path, name, cells):
    assert not any(get_slices(load_variants(tmp_path, {"a.csv": make_csv_with_column(name, cells)})["met"]))


def test_duplicates_are_logged_and_kept_unless_distinct_is_set(tmp_path, caplog):
    rows = "premise,hypothesis,label,genre\na,b,yes,x\nc,d,no,\na,b,yes,y\na,b,no,x\na,b,yes,x\n"
    met = load_variants(tmp_path, {"a.csv": rows})["met"]
    assert count_duplicates(met) == DuplicateCounts(pair_count=5, duplicate_count=2, contradictory_count=1)
    [line] = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert line.startswith("a: 2 of 5 pairs repeat an earlier pair and its label. 1 pair occurs with both labels")
    met = load_variants(tmp_path, {"card.yaml": "files: a.csv\ndistinct: true\nslices: genre"})["met"]
    assert met["pair_id", "premise"].rows() == [("1", "a"), ("2", "c"), ("3", "a")]
    assert get_slices(met) == [[("genre", "x"), ("genre", "y")], [], [("genre", "x")]]
    assert count_duplicates(pl.DataFrame(schema=INSTANCES)) == DuplicateCounts(0, 0, 0)

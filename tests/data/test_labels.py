"""Label words, source labels, the labels of `endings`, and variant-specific labels."""

import logging

import pytest

from metaphor.errors import UserError
from metaphor.schema import ENTAILMENT as E
from metaphor.schema import NOT_ENTAILMENT as N
from tests.data.helpers import load_variants


def make_csv(*labels):
    return "premise,hypothesis,label\n" + "".join(f"p{index},h{index},{label}\n" for index, label in enumerate(labels))


@pytest.mark.parametrize("labels", [("Y", "N"), ("t", "f"), ("Entails", "does not entail"), ("E", "contradictory")])
def test_both_labels_of_a_convention_are_recognized(labels, tmp_path):
    assert load_variants(tmp_path, {"a.csv": make_csv(*labels)})["met"]["gold"].to_list() == [E, N]


def test_merged_labels_are_logged_and_preserved(tmp_path, caplog):
    caplog.set_level(logging.INFO, "metaphor")
    met = load_variants(tmp_path, {"a.csv": make_csv("entailment", "neutral", " Neutral", "contradiction")})["met"]
    assert met["source_label"].to_list() == ["entailment", "neutral", "Neutral", "contradiction"]
    assert "neutral (2), contradiction (1) are merged into not_entailment" in caplog.text


def test_spellings_of_one_label_are_not_logged_as_merged(tmp_path, caplog):
    caplog.set_level(logging.INFO, "metaphor")
    load_variants(tmp_path, {"a.csv": make_csv("yes", "Yes", "no")})
    assert "merged" not in caplog.text


def load_endings(tmp_path, headings, labels):
    rows = "".join(f"p{index},first {index},second {index},{label}\n" for index, label in enumerate(labels))
    files = {"a.yaml": f"files: a.csv\nendings: [{headings}]", "a.csv": f"premise,{headings},label\n{rows}"}
    return load_variants(tmp_path, files)["met"].filter(gold=E)["hypothesis"].to_list()


@pytest.mark.parametrize(
    ("headings", "labels"),
    [
        ("option1,option2", ["option2", "Option 1"]),
        ("option1,option2", ["1", "0"]),
        ("option_b,option_a", ["A", "B"]),
        ("1,2", ["2", "1"]),
        ("x,y", ["second 0", "first 1 "]),
    ],
)
def test_label_selects_the_ending(headings, labels, tmp_path):
    assert load_endings(tmp_path, headings, labels) == ["second 0", "first 1"]


@pytest.mark.parametrize(
    ("headings", "labels", "message"),
    [
        ("option1,option2", ["1", "2"], 'row 3: the label "2"'),
        ("option1,option2", ["option1", "option3"], 'row 3: the label "option3"'),
        ("1,2", ["1", "1"], "could be indices from 0, or the names"),
    ],
)
def test_unknown_or_ambiguous_ending_label_is_rejected(headings, labels, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load_endings(tmp_path, headings, labels)


def load_variant(tmp_path, heading, labels, options=""):
    card = "files: a.csv\ncolumns: {gold: juicio}\nlabels: {si: entailment}\n"
    card += f"variants: {{negation: {{path: neg.csv, {options}}}}}"
    rows = "".join(f"p{index},not h{index},h{index},{label}\n" for index, label in reversed(list(enumerate(labels))))
    files = {
        "a.yaml": card,
        "a.csv": make_csv("si", "contradiction").replace("label", "juicio"),
        "neg.csv": f"premise,hypothesis,original_hypothesis,{heading}\n{rows}",
    }
    variants = load_variants(tmp_path, files)
    assert variants["negation"]["pair_id", "pair_key"].equals(variants["met"]["pair_id", "pair_key"])
    return variants["negation"]["gold", "source_label"].rows()


@pytest.mark.parametrize(
    ("heading", "options", "expected"),
    [
        ("label", "", [(N, "neutral"), (E, "si")]),
        ("juicio", "", [(N, "neutral"), (E, "si")]),
        ("new", "columns: {gold: new}", [(N, "neutral"), (E, "si")]),
        ("note", "gold: not_entailment", [(N, None), (N, None)]),
        ("note", "", [(E, "si"), (N, "contradiction")]),
        ("label", "columns: {gold: null}", [(E, "si"), (N, "contradiction")]),
    ],
)
def test_variant_labels_override_original_labels(heading, options, expected, tmp_path):
    assert load_variant(tmp_path, heading, ["neutral", "si"], options) == expected


@pytest.mark.parametrize(("label", "message"), [("maybe", "is not known"), ("", "is empty")])
def test_invalid_variant_label_is_rejected(label, message, tmp_path):
    with pytest.raises(UserError, match=f"neg.csv, row 2: the label .*{message}"):
        load_variant(tmp_path, "label", ["no", label])

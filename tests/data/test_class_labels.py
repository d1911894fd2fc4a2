"""Parquet files whose Hugging Face metadata names the label classes."""

import io
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from metaphor.errors import UserError
from tests.data.helpers import load_variants

E, N = "entailment", "not_entailment"

METADATA_LAYOUTS = {
    "new": lambda names: {"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}},
    "old": lambda names: {
        "info": {
            "description": "",
            "features": {
                "premise": {"dtype": "string", "id": None, "_type": "Value"},
                "tokens": [{"dtype": "string", "_type": "Value"}],
                "label": {"num_classes": len(names), "names": names, "names_file": None, "_type": "ClassLabel"},
            },
        }
    },
    "list": lambda names: {
        "features": [{"name": "label", "dtype": {"class_label": {"names": dict(enumerate(names))}}}]
    },
}


def load_gold_labels(directory, names, labels, card="", layout=METADATA_LAYOUTS["new"]):
    table = pa.table({"premise": ["a"] * len(labels), "hypothesis": ["b"] * len(labels), "label": labels})
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(layout(names))}), content := io.BytesIO())
    return load_variants(directory, {"a.yaml": f"files: a.parquet\n{card}", "a.parquet": content.getvalue()})["met"][
        "gold"
    ].to_list()


@pytest.mark.parametrize("layout", METADATA_LAYOUTS)
@pytest.mark.parametrize(
    ("names", "expected"), [([E, N], [E, N]), ([N, E], [N, E]), (["contradiction", "neutral", "Entailment"], [N, N, E])]
)
def test_class_names_determine_gold_labels(layout, names, expected, tmp_path):
    assert load_gold_labels(tmp_path, names, list(range(len(names))), layout=METADATA_LAYOUTS[layout]) == expected


@pytest.mark.parametrize(
    ("names", "labels", "card", "expected"),
    [
        ([E, N], [0, 1], "labels: {0: entailment, 1: not_entailment}", [E, N]),
        (["apt", "inapt"], [0, 1], "labels: {apt: entailment, inapt: not_entailment}", [E, N]),
        (["LABEL_0", "LABEL_1"], [0, 1], "labels: {1: entailment, 0: not_entailment}", [N, E]),
        (["1", "0"], [0, 1], "labels: {1: entailment, 0: not_entailment}", [N, E]),
        ([E, N], [0, -1, 1], "drop: {label: -1}", [E, N]),
        ([E, "neutral", "contradiction"], [0, 1, 2], "drop: {label: Neutral}", [E, N]),
        ([E, N], [N, E], "keep: {label: entailment}", [E]),
    ],
)
def test_card_can_confirm_extend_or_filter_by_class_names(names, labels, card, expected, tmp_path):
    assert load_gold_labels(tmp_path, names, labels, card) == expected


@pytest.mark.parametrize(
    ("names", "labels", "card", "message"),
    [
        ([E, N], [0, -1], "", "row 2: the label is -1.*hidden test set"),
        ([E, N], [-1], "labels: {-1: not_entailment}", "hidden test set"),
        ([E, N], [2], "", "not one of the file's classes"),
        (["apt", "inapt"], [1], "", 'the label "inapt" is not known'),
        ([E, N], [0, 1], "labels: {1: entailment, 0: not_entailment}", 'names its label 0 "entailment", but the card'),
        ("broken", [0], "", "the label 0 is a number"),
    ],
)
def test_invalid_labels_are_rejected_without_suggesting_a_mapping(names, labels, card, message, tmp_path):
    with pytest.raises(UserError, match=message) as exc_info:
        load_gold_labels(tmp_path, names, labels, card)
    assert not re.search(r"\d: (not_)?entailment", str(exc_info.value))

"""YAML parsing, for sweeps, dataset cards and prompts."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from metaphor.config.validation import parse_yaml
from metaphor.errors import UserError


def build_alias_chain(level_count, template):
    """Return YAML in which each line fills `template` with aliases of the line above."""
    return "a0: &a0 {x: y}\n" + "".join(
        f"a{level + 1}: &a{level + 1} {template.replace('*', f'*a{level}')}\n" for level in range(level_count)
    )


@pytest.mark.parametrize("scalars_as_strings", [False, True])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param(build_alias_chain(9, "[*, *, *, *, *, *, *, *, *]"), "aliases expand", id="lists"),
        pytest.param(build_alias_chain(40, "{<<: [*, *]}"), "aliases expand", id="merges"),
        pytest.param(f"a: &a {'x' * 5000}\nb: [{'*a, ' * 300}]", "aliases expand", id="long text"),
        pytest.param("a: &a [*a]", "aliases expand", id="cycle"),
        pytest.param(build_alias_chain(60, "[*]"), "nested more than 50", id="deep aliases"),
        pytest.param("a: " + "[" * 100 + "]" * 100, "nested more than 50", id="deep brackets"),
        pytest.param("a:\n" + "- " * 5000 + "x", "line 2: it is nested", id="deep dashes"),
    ],
)
def test_excessive_expansion_or_nesting_is_rejected(text, message, scalars_as_strings):
    with pytest.raises(UserError, match=message):
        parse_yaml(text, "a.yaml", scalars_as_strings=scalars_as_strings)


@pytest.mark.parametrize(("scalars_as_strings", "expected"), [(False, 7), (True, "7")])
def test_anchors_and_merges_are_supported(scalars_as_strings, expected):
    parsed = parse_yaml(
        "a: &a {x: 7, y: no}\nb: {<<: *a, y: z}\nc: *a", "a.yaml", scalars_as_strings=scalars_as_strings
    )
    assert parsed == {"a": {"x": expected, "y": "no"}, "b": {"x": expected, "y": "z"}, "c": {"x": expected, "y": "no"}}


def test_scalars_as_strings_preserves_source_text():
    values = ["007", "true", "null", "~", "1e3", "2024-01-02", "=", "<<"]
    assert parse_yaml(f"a: [{', '.join(values)}]\n1:", "a.yaml", scalars_as_strings=True) == {"a": values, "1": ""}
    with pytest.raises(UserError, match="duplicate key"):
        parse_yaml("a: 1\na: 2", "a.yaml", scalars_as_strings=True)


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("a:_b", 1),
        ("a:_b\nc: d", 1),
        ("a: b\nc:_d\ne: f", 2),
        ("a: b\nc:_d", 2),
        ("a: b\nc:_\n  - d", 2),
        ("a_: b", 1),
        ("a:\n  - b:_c", 2),
        ("a:\n  -_b", 2),
        ("a:\n__b: c", 2),
        ("a: {b: c, d:_e}", 1),
    ],
)
def test_no_break_space_next_to_key_is_reported(text, line):
    with pytest.raises(UserError, match=f"line {line}: it has a no-break space"):
        parse_yaml(text.replace("_", "\xa0"), "a.yaml")


@pytest.mark.parametrize(
    "text", ["a: Oui:_non", "a: |\n  Prémisse:_x", "a: x, y:_z", "a: x\n  y:_z", "a: x_y # b, c:_d"]
)
def test_no_break_space_in_value_is_preserved(text):
    assert "\xa0" in parse_yaml(text.replace("_", "\xa0"), "a.yaml")["a"]


SPECIAL_TEXT = st.text("ab ,:-{*&\xa0", max_size=8)


@settings(max_examples=60)
@given(
    st.recursive(
        SPECIAL_TEXT,
        lambda children: st.lists(children, max_size=3) | st.dictionaries(SPECIAL_TEXT, children, max_size=3),
    )
)
def test_json_document_round_trips(value):
    assert parse_yaml(json.dumps({"a": value}, ensure_ascii=False), "a.yaml") == {"a": value}

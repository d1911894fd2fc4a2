"""Another tool's predictions give the correct metrics, or raise an error that names the rows."""

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from metaphor.analysis.accuracy import compute_accuracy
from metaphor.analysis.pairs import build_pair_table
from metaphor.analysis.validation import validate_predictions
from metaphor.errors import UserError
from tests.simulate import ENTAILMENT, NOT_ENTAILMENT, make_predictions

ROWS = make_predictions(
    ("met", 1, ENTAILMENT, ENTAILMENT), ("met", 2, ENTAILMENT, NOT_ENTAILMENT), ("lit", 1, ENTAILMENT, ENTAILMENT)
)


def compute_accuracy_rows(rows):
    return compute_accuracy(build_pair_table(validate_predictions(rows.lazy())))["n", "accuracy", "errors"].rows()


def replace_column(name, *values):
    return ROWS.with_columns(pl.Series(name, values))


def append_row(**changes):
    """Append a copy of the first row with `changes`."""
    return pl.concat([ROWS, ROWS.head(1).with_columns(**{name: pl.lit(value) for name, value in changes.items()})])


@pytest.mark.parametrize(
    ("no_error", "error"),
    [
        (False, True),
        (float("nan"), 1.0),
        (0.0, 1.0),
        (0, 500),
        *((no_error, "timeout") for no_error in ("nan", " ", "None", None)),
    ],
)
def test_only_nonempty_error_fails_a_row(no_error, error):
    assert compute_accuracy_rows(replace_column("error", no_error, error, no_error)) == [(1, 1, 1), (1, 1, 0)]


@settings(max_examples=15)
@given(st.lists(st.integers(0, 3), max_size=8))
def test_duplicate_rows_count_once(repeats):
    rows = pl.concat([ROWS, make_predictions(("met", 1, ENTAILMENT, None))]).with_columns(seed=pl.Series([0, 0, 0, 1]))
    assert compute_accuracy_rows(pl.concat([rows, rows[repeats]])) == [(2, 0.5, 1), (1, 1, 0)]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (ROWS.drop("group_id"), "lacks the columns group_id"),
        (ROWS.clear(), "has no rows"),
        (replace_column("prediction", ENTAILMENT, "neutral", "neutral"), 'the prediction "neutral" in rows 2, 3 '),
        (ROWS.with_columns(gold=1), 'the gold "1"'),
        (ROWS.with_columns(group_id=None), "empty values under group_id"),
        (replace_column("group_id", 1.0, float("nan"), 1.0), "empty values under group_id in row 2 "),
        (replace_column("pair_id", "1", " ", "1"), "empty values under pair_id in row 2 "),
        (ROWS.with_columns(seed=pl.lit("first")), "wrong type"),
        (replace_column("error", [], ["a"], []), "wrong type"),
        (ROWS.with_columns(pair_id=1), 'of premise and hypothesis for .* pair_id "1" in rows 1, 2 '),
        (append_row(prediction=NOT_ENTAILMENT), 'of prediction for .* pair_id "1" in rows 1, 4 .* its own seed'),
        (append_row(prediction=None), "of prediction for .* in rows 1, 4 "),
        (append_row().with_columns(p_entailment=pl.Series([0.6, 0.1, 0.6, 0.9])), "of p_entailment for .* rows 1, 4 "),
        (append_row(model="other", gold=NOT_ENTAILMENT), "of gold for .* in rows 1, 4 "),
        (replace_column("group_id", 1, 2, 3), "of group_id for .* in rows 1, 3 "),
        (append_row(prompt="classifier"), 'of prompt for model "m" in rows 1, 4 '),
        (append_row(dataset="all"), 'the dataset "all" in row 4 '),
        (append_row(dataset="(average)"), r'the dataset "\(average\)" in row 4 '),
        (append_row(variant="met+lit"), r'the variant "met\+lit" in row 4 '),
        (replace_column("p_entailment", 0.5, 73.0, 0.5), "the p_entailment 73.0 in row 2 "),
        (replace_column("label_mass", -2.3, 1.0, 1.0), "the label_mass -2.3 in row 1 "),
        (replace_column("lost_text", 0.0, 0.0, float("inf")), "the lost_text inf in row 3 "),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_rows_are_rejected_with_row_numbers(rows, message):
    with pytest.raises(UserError, match=message):
        validate_predictions(rows.lazy())

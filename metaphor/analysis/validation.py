"""Validation of predictions, which may come from another tool."""

from collections.abc import Sequence

import polars as pl

from metaphor.analysis.pairs import CELL, MET_AND_LIT
from metaphor.errors import ErrorCode, UserError
from metaphor.runs.migrations.responses import infer_error_code
from metaphor.schema import (
    AVERAGE,
    BASE_INSTANCE,
    CLASSIFIER,
    ENTAILMENT,
    MAX_LOST_TEXT,
    NOT_ENTAILMENT,
    PAIR_COLUMNS,
    POOLED,
    PREDICTIONS,
    SIDES,
    UNPARSED,
)

_REQUIRED_COLUMNS = ("model", "prompt", *BASE_INSTANCE)
_FRACTION_COLUMNS = ("p_entailment", "label_mass", "lost_text")
_OPTIONAL_COLUMNS = (
    "seed",
    "answer",
    "error",
    "cut_off",
    "score",
    "slices",
    "metaphor_in",
    "error_code",
    "score_is_bound",
    *_FRACTION_COLUMNS,
)
_ROW_KEY = (*CELL, "pair_id", "seed")
# Other tools' spellings of an empty value and of no error.
_EMPTY_VALUES = ("", "nan", "<na>")
_NO_ERROR_VALUES = (*_EMPTY_VALUES, "none", "null", "na", "n/a", "-", "false", "0", "0.0", "no", "ok", "success")
_MAX_LISTED_ROWS = 5


def validate_predictions(predictions: pl.LazyFrame) -> pl.LazyFrame:
    """Validate `predictions`, fill in the optional columns and drop duplicate rows.

    Returns:
        The predictions with a new column `by_likelihood`, which is true for a label without generated text.

    Raises:
        UserError: If a column is missing, or rows are invalid or inconsistent.
    """
    present = predictions.collect_schema().names()
    if missing := [name for name in (*_REQUIRED_COLUMNS, "prediction") if name not in present]:
        raise UserError(f"predictions.parquet lacks the columns {', '.join(missing)}.")
    columns = [
        (pl.col(name) if name in present else pl.lit(None)).cast(PREDICTIONS[name]).alias(name)
        for name in (*_REQUIRED_COLUMNS, "prediction", *_OPTIONAL_COLUMNS)
    ]
    table = predictions.select(columns).with_columns(pl.col(*_FRACTION_COLUMNS, "score").fill_nan(None))
    by_likelihood = pl.col("answer").is_null() & (pl.col("prediction") != UNPARSED) & ("answer" in present)
    probability = pl.col("p_entailment").clip(0, 1)
    lost_text_code = pl.when(pl.col("lost_text") > MAX_LOST_TEXT).then(pl.lit(ErrorCode.LOST_TEXT.value))
    try:
        error = pl.coalesce(
            pl.when(~_is_one_of("error", _NO_ERROR_VALUES)).then("error"),
            pl.when(pl.col("prediction").is_null(), ~_is_score_only(table)).then(pl.lit("no prediction")),
        )
        table = table.with_columns(
            error=error, score=pl.coalesce("score", (probability / (1 - probability)).log())
        ).with_columns(
            pl.when(pl.col("error").is_null()).then(pl.col("prediction", "score")),
            error_code=pl.when(pl.col("error").is_not_null()).then(
                pl.coalesce("error_code", lost_text_code, infer_error_code(pl.col("error")))
            ),
            by_likelihood=by_likelihood.fill_null(False),
            score_is_bound=pl.col("score_is_bound") & pl.col("error").is_null(),
        )
        # Counting forces the casts, so that a value of the wrong type fails here.
        row_count = (
            table.select(pl.len(), pl.col("seed", "cut_off", "slices", "metaphor_in", "score_is_bound").count())
            .collect()["len"]
            .item()
        )
        if not row_count:
            raise UserError("predictions.parquet has no rows.")
        _validate_values(table)
    except pl.exceptions.PolarsError as error:
        raise UserError(f"predictions.parquet has a column of the wrong type: {str(error).splitlines()[0]}") from error
    _validate_consistency(table)
    if table.select(pl.struct(_ROW_KEY).hash().n_unique()).collect().item() == row_count:
        return table
    fix = "Keep one of them, or give each its own seed."
    _validate_agreement(table, _ROW_KEY, ("prediction", "p_entailment"), fix)
    _validate_agreement(table, _ROW_KEY, ("score",), fix)
    return table.unique(_ROW_KEY, keep="first", maintain_order=True).collect().lazy()


def _is_score_only(table: pl.LazyFrame) -> pl.Expr:
    """Test for a row with a `score` under a prompt that yields no labels, such as `continuation`."""
    prompts = table.group_by("model", "prompt").agg(pl.col("prediction").count()).filter(prediction=0).collect()
    if prompts.is_empty():
        return pl.lit(False)
    unlabeled = prompts.select("model", "prompt").to_struct().implode()
    return pl.struct("model", "prompt").is_in(unlabeled) & pl.coalesce("score", "p_entailment").is_not_null()


def _is_one_of(column: str, spellings: Sequence[str]) -> pl.Expr:
    return pl.col(column).str.strip_chars().str.to_lowercase().is_in(spellings)


def _validate_values(table: pl.LazyFrame) -> None:
    """Validate each rule: a column, an invalid row's condition, a problem with {} for its value, and a fix."""
    labels = {"gold": [ENTAILMENT, NOT_ENTAILMENT], "prediction": [ENTAILMENT, NOT_ENTAILMENT, UNPARSED]}
    reserved = {"dataset": [POOLED, AVERAGE], "variant": [MET_AND_LIT]}
    rules = []
    for name in _REQUIRED_COLUMNS:
        is_empty = pl.col(name).is_null() | (_is_one_of(name, _EMPTY_VALUES) if name.endswith("_id") else False)
        rules.append((name, is_empty, f"empty values under {name}", "Every row needs one."))
    for name, valid_values in labels.items():
        rules.append(
            (name, ~pl.col(name).is_in(valid_values), f'the {name} "{{}}"', f"Write one of: {', '.join(valid_values)}.")
        )
    for name, reserved_values in reserved.items():
        fix = "That name is reserved for the report's aggregates. Choose another."
        rules.append((name, pl.col(name).is_in(reserved_values), f'the {name} "{{}}"', fix))
    for name in _FRACTION_COLUMNS:
        # A sum of rounded probabilities can be a little over 1.
        rules.append((name, ~pl.col(name).is_between(0, 1.01), f"the {name} {{}}", "It must lie between 0 and 1."))
    violations = table.select(
        is_invalid.any().alias(str(index)) for index, (_, is_invalid, _, _) in enumerate(rules)
    ).collect()
    for (name, is_invalid, problem, fix), is_violated in zip(rules, violations.row(0), strict=True):
        if is_violated:
            rows = table.with_row_index("row", 1).filter(is_invalid).select("row", name).collect()
            value = rows[name][0]
            raise _make_row_error(problem.format(value), rows.filter(pl.col(name).eq_missing(value))["row"], fix)


def _validate_consistency(table: pl.LazyFrame) -> None:
    _validate_agreement(table, PAIR_COLUMNS, SIDES, "Give different pairs different ids.")
    _validate_agreement(table, PAIR_COLUMNS, ("gold",), "A pair has one gold label in each variant, under every model.")
    fix = "A pair has one group, under every model and variant."
    _validate_agreement(table, ("dataset", "pair_id"), ("group_id",), fix)
    classifier_flags = table.with_columns(prompt=pl.col("prompt") == CLASSIFIER)
    fix = f'The prompt "{CLASSIFIER}" means that a model takes no prompt, so such a model can have no other.'
    _validate_agreement(classifier_flags, ("model",), ("prompt",), fix)


def _validate_agreement(table: pl.LazyFrame, key: Sequence[str], columns: Sequence[str], fix: str) -> None:
    """Raise `UserError` if rows with the same `key` differ in one of `columns`."""
    versions = table.select(*key, *columns).unique(maintain_order=True).collect()
    conflicts = versions.filter(pl.len().over(key) > 1)
    if conflicts.is_empty():
        return
    first_key = conflicts.select(key).row(0, named=True)
    same_key = [pl.col(name).eq_missing(value) for name, value in first_key.items()]
    rows = table.with_row_index("row", 1).filter(same_key).unique(columns, keep="first", maintain_order=True).collect()
    differing = " and ".join(name for name in columns if rows[name].n_unique() > 1)
    key_description = ", ".join(f'{name} "{value}"' for name, value in first_key.items() if value is not None)
    raise _make_row_error(f"different values of {differing} for {key_description}", rows["row"], fix)


def _make_row_error(problem: str, row_numbers: pl.Series, fix: str) -> UserError:
    noun = "row" if len(row_numbers) == 1 else "rows"
    listed = ", ".join(map(str, row_numbers.head(_MAX_LISTED_ROWS)))
    if len(row_numbers) > _MAX_LISTED_ROWS:
        listed += f" and {len(row_numbers) - _MAX_LISTED_ROWS:,} more"
    return UserError(f"predictions.parquet has {problem} in {noun} {listed} (counting from 1). {fix}")

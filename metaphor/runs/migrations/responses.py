"""Convert response rows of formats 1 to 3, which lack some columns of `GENERATIONS`."""

import polars as pl

from metaphor.errors import ErrorCode
from metaphor.schema import GENERATIONS

_ADDED_COLUMNS = ("cut_off", "score", "error_code", "score_is_bound")
# These patterns match messages of formats 1 to 3 and of common servers. They are independent of current messages.
_ERROR_PATTERNS = {
    ErrorCode.NOT_RUN: r"^not run yet$",
    ErrorCode.LOAD_FAILED: r"^the model failed to load",
    ErrorCode.CONTEXT_LENGTH: (
        r"(?i)the model has room for|context[ _](length|window|size)|too many tokens|(prompt|input|text) is too long"
    ),
    ErrorCode.LOST_TEXT: r"tokeniser cannot read most of this text",
    ErrorCode.TOKENIZATION: r"has no tokens of its own for|spells a control token",
    ErrorCode.OVERFLOW: r"^the model overflowed",
    ErrorCode.THINKING_ONLY: r"nothing but thinking",
}


def add_missing_columns(generations: pl.DataFrame) -> pl.DataFrame:
    """Return one file's `generations` with the schema `GENERATIONS`. Raise a `PolarsError` if no format matches."""
    return generations.match_to_schema(GENERATIONS, missing_columns=dict.fromkeys(_ADDED_COLUMNS, "insert"))


def upgrade_responses(responses: pl.DataFrame) -> pl.DataFrame:
    """Fill in the `score` and `error_code` that older formats did not store, and add the column `is_ambiguous`.

    An empty answer with no recorded finish reason is ambiguous: an API may have returned only thinking tokens.
    """
    return responses.with_columns(
        pl.col("score").fill_null(compute_log_odds(pl.col("p_entailment"))),
        pl.col("error_code").fill_null(infer_error_code(pl.col("error"))),
        is_ambiguous=pl.col("answer").eq_missing("") & pl.col("cut_off").is_null(),
    )


def compute_log_odds(probability: pl.Expr) -> pl.Expr:
    """Return finite log odds, even if `probability` was rounded to 0 or 1."""
    clipped = probability.clip(1e-300, 1 - 1e-16)
    return (clipped / (1 - clipped)).log()


def infer_error_code(error: pl.Expr) -> pl.Expr:
    """Return the `ErrorCode` value that the message in `error` implies, or null where `error` is null."""
    codes = (pl.when(error.str.contains(regex)).then(pl.lit(code.value)) for code, regex in _ERROR_PATTERNS.items())
    return pl.coalesce(*codes, pl.when(error.is_not_null()).then(pl.lit(ErrorCode.UNKNOWN.value)))

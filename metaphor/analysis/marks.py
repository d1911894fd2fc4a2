"""Marks flag a value computed from flawed responses, such as "58.8?" where many responses are unparsed.

`build_pair_table` assigns each cell's marks once, as the column `marks` of its pairs, and they propagate from there. A
join keeps the other side's marks in a column such as `marks_met`, and every aggregation merges all such columns with
`MERGED_MARKS`. The functions in `intervals` do this automatically, and the report rejects a table of model results
without `marks`. A metric with separate marks, such as `auc`, has them in `auc_marks`.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import polars as pl

from metaphor.schema import ENTAILMENT

# Above this rate, accuracy measures the response format more than understanding.
MAX_UNPARSED_RATE = 0.1
# Excluding this share of rows moves an accuracy by at most one point, so findings may still use the cell.
MAX_ERROR_RATE = 0.01
# A few unknown symbols stay below this share of the text. A language's missing letters exceed it.
MAX_LOST_TEXT_RATE = 0.005
# An undetermined comparison counts half, so this share of them moves `choice` or `auc` by one point at most.
MAX_UNDETERMINED_RATE = 0.02
# A constant predictor assigns one label to over this share of a cell's parsed pairs.
MIN_CONSTANT_RATE = 0.95
_MIN_CONSTANT_RATE_PER_GOLD = 0.8
_MIN_CONSTANT_PAIRS = 10


@dataclass(frozen=True)
class Mark:
    symbol: str
    description: str
    condition: pl.Expr  # An aggregation over the pairs, or the comparisons, of one cell.
    affects_probabilities: bool = True  # False if it affects only the generated labels, and not `choice` or `auc`.
    blocks_findings: bool = True


_ERROR_COUNT = pl.col("errors").sum()
MANY_UNPARSED = Mark(
    "?",
    f"Over {MAX_UNPARSED_RATE:.0%} of the responses are unparsed (unk) and count as incorrect.",
    pl.col("unk").mean() > MAX_UNPARSED_RATE,
    affects_probabilities=False,
)
TRUNCATED = Mark(
    ">",
    f"Over {MAX_UNPARSED_RATE:.0%} of the responses were truncated before any label.",
    pl.col("cut_off").mean() > MAX_UNPARSED_RATE,
    affects_probabilities=False,
)
ERRORS = Mark("!", "Some rows have no response and are excluded.", _ERROR_COUNT > 0, blocks_findings=False)
MANY_ERRORS = Mark(
    "!!",
    f"Over {MAX_ERROR_RATE:.0%} of the rows have no response and are excluded.",
    _ERROR_COUNT / pl.col("rows").sum() > MAX_ERROR_RATE,
)
_LOST_TEXT_RATE = pl.col("lost_text").mean()
LOST_TEXT = Mark(
    "~", "The model's tokenizer cannot encode some of the text.", _LOST_TEXT_RATE > 0, blocks_findings=False
)
MUCH_LOST_TEXT = Mark(
    "~~",
    f"The model's tokenizer cannot encode over {MAX_LOST_TEXT_RATE:.1%} of the text.",
    _LOST_TEXT_RATE > MAX_LOST_TEXT_RATE,
)


def _is_constant(label_share: pl.Expr) -> pl.Expr:
    """Test whether one label dominates under both gold labels, which a correct model on skewed data does not do."""
    parsed, is_entailed = 1 - pl.col("unk"), pl.col("gold") == ENTAILMENT
    per_gold = (
        (label_share * has_gold).sum() > _MIN_CONSTANT_RATE_PER_GOLD * (parsed * has_gold).sum()
        for has_gold in (is_entailed, ~is_entailed)
    )
    return pl.all_horizontal(
        parsed.sum() >= _MIN_CONSTANT_PAIRS, label_share.sum() > MIN_CONSTANT_RATE * parsed.sum(), *per_gold
    )


# The accuracy of a constant predictor is valid. Its stability is not evidence of robustness.
CONSTANT = Mark(
    "&",
    f"Over {MIN_CONSTANT_RATE:.0%} of the parsed responses have the same label, whatever the input.",
    _is_constant(pl.col("predicts_entailment")) | _is_constant(1 - pl.col("unk") - pl.col("predicts_entailment")),
    affects_probabilities=False,
    blocks_findings=False,
)
_MISSING_SCORE_RATE = pl.col("is_score_missing").mean()
MISSING_SCORES = Mark(
    "^", "Some responses have no probabilities and are excluded.", _MISSING_SCORE_RATE > 0, blocks_findings=False
)
MANY_MISSING_SCORES = Mark(
    "^^",
    f"Over {MAX_ERROR_RATE:.0%} of the responses have no probabilities and are excluded.",
    _MISSING_SCORE_RATE > MAX_ERROR_RATE,
)
_UNDETERMINED_RATE = pl.col("undetermined").sum() / pl.col("contrasts").sum().clip(1)
UNDETERMINED = Mark(
    "#",
    "Some scores are only bounds, and an undetermined comparison counts as a tie.",
    _UNDETERMINED_RATE > 0,
    blocks_findings=False,
)
MANY_UNDETERMINED = Mark(
    "##",
    f"Over {MAX_UNDETERMINED_RATE:.0%} of the comparisons are undetermined by bounded scores, and count as ties.",
    _UNDETERMINED_RATE > MAX_UNDETERMINED_RATE,
)
_RESPONSE_MARKS = (MANY_UNPARSED, TRUNCATED, ERRORS, MANY_ERRORS, LOST_TEXT, MUCH_LOST_TEXT, CONSTANT)
MARKS = (*_RESPONSE_MARKS, MISSING_SCORES, MANY_MISSING_SCORES, UNDETERMINED, MANY_UNDETERMINED)


def _concat_symbols(conditions: Iterable[tuple[Mark, pl.Expr]]) -> pl.Expr:
    """Concatenate the symbols whose condition holds. A doubled symbol implies the single one, so adds one character."""
    parts = [pl.when(condition).then(pl.lit(mark.symbol[-1])).otherwise(pl.lit("")) for mark, condition in conditions]
    return pl.concat_str(parts).alias("marks")


def _has_mark(marks: pl.Expr, mark: Mark) -> pl.Expr:
    return marks.str.contains(mark.symbol, literal=True)


_ALL_MARKS = pl.concat_str(pl.col("^marks(_.+)?$").unique().str.join(" "), separator=" ")

# Aggregations: the marks that a cell's pairs trigger, and the union of the marks in a set of rows.
CELL_MARKS = _concat_symbols((mark, mark.condition) for mark in _RESPONSE_MARKS)
MERGED_MARKS = _concat_symbols((mark, _has_mark(_ALL_MARKS, mark)) for mark in MARKS)
# Aggregations for the metrics that are computed from scores.
MISSING_SCORE_MARKS = _concat_symbols((mark, mark.condition) for mark in (MISSING_SCORES, MANY_MISSING_SCORES))
UNDETERMINED_MARKS = _concat_symbols((mark, mark.condition) for mark in (UNDETERMINED, MANY_UNDETERMINED))
# The subset of `marks` that affects a metric computed from label probabilities.
PROBABILITY_MARKS = _concat_symbols(
    (mark, _has_mark(pl.col("marks"), mark)) for mark in MARKS if mark.affects_probabilities
)
# True for the rows that a finding may use.
IS_USABLE = ~pl.any_horizontal(_has_mark(pl.col("marks"), mark) for mark in MARKS if mark.blocks_findings)
IS_CONSTANT = _has_mark(pl.col("marks"), CONSTANT)


def find_marks(values: Iterable[str]) -> list[Mark]:
    """List the marks that occur in `values` of a `marks` column."""
    symbols = {symbol for marks in set(values) for symbol in re.findall(r"!!|~~|\^\^|##|.", marks)}
    return [mark for mark in MARKS if mark.symbol in symbols]


def explain_marks(values: Iterable[str]) -> list[str]:
    """Return a legend line for each mark that occurs in `values` of a `marks` column."""
    return [f"{mark.symbol} {mark.description}" for mark in find_marks(values)]

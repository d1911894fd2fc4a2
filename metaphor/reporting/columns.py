"""Number formatting, and the column types of a table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from metaphor.analysis.intervals import ALPHA

Row = Mapping[str, Any]

NOT_AVAILABLE = "n/a"
# The display name of each value of a `measure` column.
MEASURE_NAMES = {"accuracy": "accuracy", "likelier": "argmax accuracy", "choice": "pairwise accuracy"}


@dataclass(frozen=True)
class FormattedValue:
    text: str
    detail: str = ""  # Set in smaller type; usually a confidence interval.
    is_bold: bool = False

    def with_marks(self, marks: str) -> FormattedValue:
        """Append `marks` to the text. A marked value is never bold."""
        return FormattedValue(self.text + marks, self.detail) if marks else self


@dataclass(frozen=True)
class Column:
    name: str
    heading: str
    formatter: Callable[[Row], FormattedValue]
    is_numeric: bool = True
    has_marks: bool = True

    def format_cell(self, row: Row) -> FormattedValue:
        """Format this column of `row`, with the marks in `NAME_marks` if `row` has that key, and else in `marks`."""
        marks = row.get(f"{self.name}_marks", row.get("marks")) if self.has_marks else ""
        return self.formatter(row).with_marks(marks or "")


def strip_marks(column: Column) -> Column:
    """Return `column` without marks. Use it only for a value that no marked response affects, such as a pair count."""
    return replace(column, has_marks=False)


def format_number(value: float | None, scale: float = 100, digits: int = 1) -> str:
    return NOT_AVAILABLE if value is None else f"{value * scale:z.{digits}f}".replace("-", "−")


def format_interval(low: float | None, high: float | None, scale: float = 100, digits: int = 1) -> str:
    return "" if low is None else f"({format_number(low, scale, digits)}, {format_number(high, scale, digits)})"


def is_significant(p_holm: float | None) -> bool:
    return p_holm is not None and p_holm < ALPHA


def build_text_column(name: str, heading: str | None = None) -> Column:
    def format_text(row: Row) -> FormattedValue:
        return FormattedValue(MEASURE_NAMES[row[name]] if name == "measure" else row[name] or "")

    return Column(name, heading or name.replace("_", " "), format_text, is_numeric=False, has_marks=False)


def build_count_column(name: str, heading: str | None = None) -> Column:
    def format_count(row: Row) -> FormattedValue:
        return FormattedValue(NOT_AVAILABLE if row[name] is None else f"{row[name]:,.1f}".removesuffix(".0"))

    return Column(name, heading or name, format_count)


def build_decimal_column(name: str, heading: str | None = None, scale: float = 100, digits: int = 1) -> Column:
    return Column(name, heading or name, lambda row: FormattedValue(format_number(row[name], scale, digits)))


def build_estimate_column(name: str, heading: str | None = None, scale: float = 100, digits: int = 1) -> Column:
    """Build a column with a confidence interval, from `NAME_low` and `NAME_high`, or else `ci_low` and `ci_high`."""

    def format_estimate(row: Row) -> FormattedValue:
        prefix = name if f"{name}_low" in row else "ci"
        interval = format_interval(row[f"{prefix}_low"], row[f"{prefix}_high"], scale, digits)
        return FormattedValue(format_number(row[name], scale, digits), interval)

    return Column(name, heading or MEASURE_NAMES.get(name, name), format_estimate)


def build_detectable_column(prefix: str = "") -> Column:
    """Build a column of the minimum detectable effect, which is empty where `PREFIXp_holm` is significant."""
    name = f"{prefix}detectable"

    def format_effect(row: Row) -> FormattedValue:
        return FormattedValue("" if is_significant(row[f"{prefix}p_holm"]) else format_number(row[name]))

    return Column(name, "MDE", format_effect, has_marks=False)


def _format_p_value(value: float | None) -> str:
    return "<0.001" if value is not None and value < 0.001 else format_number(value, scale=1, digits=3)


P_VALUE_COLUMNS = (
    Column("p_value", "p", lambda row: FormattedValue(_format_p_value(row["p_value"]))),
    Column(
        "p_holm",
        "p (Holm)",
        lambda row: FormattedValue(_format_p_value(row["p_holm"]), is_bold=is_significant(row["p_holm"])),
    ),
)

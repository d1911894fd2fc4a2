"""A table of the report, independent of its output format."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import polars as pl
import polars.selectors as cs

from metaphor.analysis.marks import explain_marks
from metaphor.reporting.columns import Column, FormattedValue, build_text_column
from metaphor.reporting.narrative.notes import Caveat, get_name_notes

_MARK_COLUMNS = cs.ends_with("marks") & cs.string()


@dataclass(frozen=True)
class Table:
    """`data` has rates as fractions, for CSV and Parquet. `rows` has the same rows formatted for display."""

    name: str
    title: str
    caption: str
    data: pl.DataFrame
    headings: Sequence[str]
    is_numeric: Sequence[bool]
    rows: Sequence[Sequence[FormattedValue]]
    footnotes: Sequence[str] = ()  # Definitions of symbols that are not marks, such as †.
    datasets: Sequence[str] = ()  # If the last columns are one per dataset, their names.
    column_names: Sequence[str] = ()  # Otherwise, the `Column.name` for each heading.
    caveats: Sequence[tuple[str, pl.Series]] = ()  # Each text, with a mask of the rows that it applies to.

    def __post_init__(self) -> None:
        if "model" in self.data.columns and "marks" not in self.data.columns:
            raise ValueError(f"Table {self.name} has a model column but no marks column. See metaphor.analysis.marks.")

    def with_caveats(self, caveats: Sequence[Caveat], default_datasets: Sequence[str]) -> Table:
        """Add the `caveats` that match a row. A table that names no dataset covers `default_datasets`."""
        masks = [
            (caveat.text, caveat.match_rows(self.data, self.datasets or default_datasets))
            for caveat in caveats
            if not caveat.tables or self.name in caveat.tables
        ]
        return replace(self, caveats=[*self.caveats, *((text, mask) for text, mask in masks if mask.any())])

    def get_notes(self) -> list[str]:
        """Return the lines that every format prints below the table: its marks, footnotes and caveats."""
        marks = (value for column in self.data.select(_MARK_COLUMNS) for value in column.unique())
        return [*explain_marks(marks), *self.footnotes, *(text for text, _ in self.caveats), *get_name_notes(self.data)]

    def to_frame(self) -> pl.DataFrame:
        """Return `data` with a last column, `caveats`, that describes each row's marks and caveats."""
        marks = self.data.select(_MARK_COLUMNS)
        texts = [pl.lit(None, pl.String), *(pl.when(mask).then(pl.lit(text)) for text, mask in self.caveats)]
        if marks.width:
            symbols = marks.select(pl.concat_str(pl.all(), separator=" ", ignore_nulls=True)).to_series()
            descriptions = {value: " ".join(explain_marks([value])) or None for value in symbols.unique()}
            texts.insert(0, pl.lit(symbols.replace_strict(descriptions, return_dtype=pl.String)))
        caveats = pl.concat_str(texts, separator=" ", ignore_nulls=True)
        return self.data.select(pl.exclude("marks"), pl.col("^marks$")).with_columns(caveats=caveats)


def build_table(
    name: str, title: str, caption: str, data: pl.DataFrame, columns: Sequence[Column | str], *footnotes: str
) -> Table:
    """Format each row of `data`. A string in `columns` is the name of a text column."""
    resolved_columns = [build_text_column(column) if isinstance(column, str) else column for column in columns]
    return Table(
        name,
        title,
        caption,
        data,
        headings=[column.heading for column in resolved_columns],
        is_numeric=[column.is_numeric for column in resolved_columns],
        rows=[[column.format_cell(row) for column in resolved_columns] for row in data.iter_rows(named=True)],
        footnotes=footnotes,
        column_names=[column.name for column in resolved_columns],
    )

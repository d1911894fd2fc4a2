"""Define `Sheet`, and parse delimited text: detect the header, separator and quoting, and keep cells verbatim."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import polars as pl

from metaphor.errors import FileFormatError, decode_utf8

MAX_ROWS = 5_000_000
HEADER_SEARCH_ROWS = 100
CHUNK_ROWS = 20_000
ROW_NUMBER = "row"

# Counts the expected column names in a row. The header is the first row with the highest score.
HeaderScorer = Callable[[Sequence[str]], int]

_SEPARATORS = "\t,;|"
_QUOTED_CELL_PATTERN = re.compile(r'(?<![^\t\n])"(?:[^"]++|"")*+"(?![^\t\n])')


class NoRowsError(FileFormatError):
    """A file has no usable rows. The loader skips such a file if it is one of several shards."""


@dataclass(frozen=True)
class Sheet:
    """A table of text. `cells` has the column `ROW_NUMBER`, then columns named by their index in `header`."""

    header: list[str]
    cells: pl.DataFrame
    class_names: dict[str, list[str]] = field(default_factory=dict)  # Heading -> names of the classes 0, 1, ...
    slices: pl.Series | None = None  # A Parquet file's nested `slices` column, indexed by `ROW_NUMBER` - 1.

    def get_column(self, index: int) -> pl.Series:
        return self.cells[str(index)]


def find_header(rows: Iterable[Sequence[str]], score_header: HeaderScorer) -> tuple[int, int]:
    """Return the score and index of the header row."""
    scores = [score_header(row) for row in islice(rows, HEADER_SEARCH_ROWS)] or [0]
    return max(scores), scores.index(max(scores))


def guess_header(tables: Iterable[Iterable[Sequence[str]]]) -> list[str]:
    """Return the first full row of the most regular table, for the error message if no column name is recognized."""
    best: tuple[int, int, list[str]] = (0, 0, [])
    for table in tables:
        rows = [cells for row in islice(table, HEADER_SEARCH_ROWS) if (cells := [cell for cell in row if cell.strip()])]
        for width, row_count in Counter(map(len, rows)).items():
            best = max(best, (row_count if width > 1 else 0, width, next(row for row in rows if len(row) >= width)))
    return best[2]


def guess_delimited_header(content: bytes) -> list[str]:
    lines = _get_first_lines(decode_utf8(content))
    return guess_header(_split_lines(lines, separator) for separator in _SEPARATORS)


def build_sheet(header: Sequence[str], rows: Iterator[Sequence[str]], first_row_number: int) -> Sheet:
    """Build a sheet from `rows`, skipping empty rows and duplicates of `header`."""
    width = len(header)
    schema = {ROW_NUMBER: pl.Int64} | {str(index): pl.String for index in range(width)}
    frames = [pl.DataFrame(schema=schema)]
    start = first_row_number
    while chunk := list(islice(rows, CHUNK_ROWS)):
        if set(map(len, chunk)) != {width}:
            chunk = [_pad_row(row, width, row_number) for row_number, row in enumerate(chunk, start)]
        frames.append(pl.DataFrame([range(start, start + len(chunk)), *zip(*chunk, strict=True)], schema, orient="col"))
        start += len(chunk)
        validate_row_count(start - first_row_number)
    cells = [pl.col(str(index)).str.strip_chars().str.strip_prefix("\ufeff") for index in range(width)]
    is_empty = pl.all_horizontal(cell == "" for cell in cells)
    is_header = pl.all_horizontal(cell == heading.strip() for cell, heading in zip(cells, header, strict=True))
    return Sheet(list(header), pl.concat(frames).filter(~is_empty, ~is_header))


def validate_row_count(row_count: int) -> None:
    if row_count > MAX_ROWS:
        raise FileFormatError(f"the file exceeds the limit of {MAX_ROWS:,} rows. Split or sample it.")


def read_delimited(
    content: bytes, score_header: HeaderScorer, header: Sequence[str] | None = None, quoted: bool | None = None
) -> Sheet | None:
    """Parse CSV or TSV, or return None if no header row is recognized. Pass `header` for a file without one."""
    validate_row_count(content.count(b"\n") - 1)
    text = decode_utf8(content)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = _get_first_lines(text)
    if header:
        line = next((line for line in lines if line.strip()), "")
        candidates = (separator for separator in _SEPARATORS if len(_split_line(line, separator)) == len(header))
        separator, start_index, is_padded = "\t" if "\t" in line else next(candidates, ","), 0, False
    else:
        matches = {separator: find_header(_split_lines(lines, separator), score_header) for separator in _SEPARATORS}
        separator = max(matches, key=lambda separator: matches[separator][0])
        score, start_index = matches[separator]
        if not score:
            return None
        # If the header has a space after each separator, those spaces are padding in the other rows too.
        is_padded = all(cell.startswith(" ") for cell in lines[start_index].split(separator)[1:] if cell)
    body = text.split("\n", start_index)[-1]
    is_quoted = quoted if quoted is not None else separator != "\t" or _is_quoted_tsv(body)
    rows = _parse_rows(body, separator, is_quoted, is_padded, start_index + 1)
    sheet = build_sheet(header or next(rows), rows, start_index + (1 if header else 2))
    if is_padded and any(heading.endswith(" ") for heading in sheet.header[:-1]):
        sheet = Sheet(sheet.header, sheet.cells.with_columns(pl.col(pl.String).str.strip_chars(" ")))
    if quoted is None and separator != "\t" and '"' in body:
        _validate_multiline_cells(sheet, separator)
    return sheet


def _validate_multiline_cells(sheet: Sheet, separator: str) -> None:
    """Reject a cell whose lines look like whole rows, which happens when two unescaped quotes enclose those rows."""
    width = len(sheet.header)
    for index in range(width):
        cells = sheet.cells.filter(pl.col(str(index)).str.contains("\n", literal=True))
        for row_number, cell in cells[ROW_NUMBER, str(index)].iter_rows():
            counts = [line.count(separator) for line in cell.split("\n")]
            if counts == [width - 1 - index, *[width - 1] * (len(counts) - 2), index]:
                raise FileFormatError(
                    "a quote here opens a cell whose lines look like rows. Remove the unescaped quote; or, if this is "
                    "one cell, set `quoted: true` in a dataset card.",
                    row_number,
                )


def _is_quoted_tsv(body: str) -> bool:
    """Test whether every quote in `body` belongs to a well-formed quoted cell. Raise if the quoting is ambiguous."""
    cells = _QUOTED_CELL_PATTERN.findall(body) if '"' in body else []
    hint = "Set `quoted: true` or `quoted: false` in a dataset card, or save the file as CSV."
    if not cells or sum(cell.count('"') for cell in cells) < body.count('"'):
        if escaped_cell := next((cell for cell in cells if '""' in cell[1:-1] and "\t" not in cell), None):
            raise FileFormatError(
                f"this row has CSV quoting, and other rows have literal quotes. {hint}",
                body.count("\n", 0, body.index(escaped_cell)) + 1,
            )
        return False
    # Two literal quotes can look like one quoted cell that contains everything between them.
    spanning_cell = next((cell for cell in cells if "\t" in cell), None)
    if spanning_cell and len({line.count("\t") for line in body.split("\n") if line.strip()}) == 1:
        if "\n" not in spanning_cell:
            return False
        raise FileFormatError(
            f"a quote here may open a multiline cell, or be a literal character. {hint}",
            body.count("\n", 0, body.index(spanning_cell)) + 1,
        )
    return True


def _get_first_lines(text: str) -> list[str]:
    return [line[:100_000] for line in text.split("\n", HEADER_SEARCH_ROWS)[:HEADER_SEARCH_ROWS]]


def _split_line(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _split_lines(lines: list[str], separator: str) -> list[list[str]]:
    return [_split_line(line, separator) for line in lines]


def _parse_rows(body: str, separator: str, is_quoted: bool, is_padded: bool, row_number: int) -> Iterator[list[str]]:
    """Yield the rows of `body`, which starts at `row_number` in its file."""
    lines = io.TextIOWrapper(io.BytesIO(body.encode()), "utf-8")  # StringIO would use four bytes per character.
    quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    try:
        for row in csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=is_padded, strict=True):
            yield row
            row_number += 1
    except csv.Error as error:
        raise FileFormatError(
            f"invalid quoting ({error}). Put the whole cell in double quotes, and double each quote inside it.",
            row_number,
        ) from None


def _pad_row(row: Sequence[str], width: int, row_number: int) -> Sequence[str]:
    if any(cell.strip() for cell in row[width:]):
        raise FileFormatError(
            f"the row has more cells than the header's {width}. Double-quote any cell that contains the separator.",
            row_number,
        )
    return [*row[:width], *[""] * (width - len(row))]

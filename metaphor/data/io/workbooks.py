"""Read the sheet that contains the pairs from an Excel or OpenDocument workbook."""

import io
import logging
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import islice
from typing import IO
from xml.etree.ElementTree import Element, ParseError, iterparse

import polars as pl
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, CellError

from metaphor.data.io.cells import SPREADSHEET_ERROR_PATTERN
from metaphor.data.io.download import validate_size
from metaphor.data.io.options import FormatOptions
from metaphor.data.io.sheets import HeaderScorer, Sheet, build_sheet, find_header, guess_header
from metaphor.errors import FileFormatError, format_error, format_suggestion

log = logging.getLogger(__name__)

# Calamine allocates the bounding box of a sheet's cells, so these limit the bounding box of a sparse sheet.
MAX_SPARSE_CELLS = 2_000_000
MAX_SPARSE_COLUMNS = 2_000

_ODS_TABLE_NAMESPACE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


def read_workbook(content: bytes, options: FormatOptions, score_header: HeaderScorer) -> Sheet:
    supports_merges = b"opendocument" not in content[:100]  # Calamine cannot list the merged cells of an ODS file.
    try:
        if zipfile.is_zipfile(io.BytesIO(content)):
            _validate_archive(zipfile.ZipFile(io.BytesIO(content)))
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        names = workbook.sheet_names
        if options.sheet:
            if options.sheet not in names:
                raise FileFormatError(f'there is no sheet "{options.sheet}". {format_suggestion(options.sheet, names)}')
            names = [options.sheet]
        sheets = {name: workbook.get_sheet_by_name(name, load_merged_cells=supports_merges) for name in names}
    except (CalamineError, zipfile.BadZipFile, zlib.error, ParseError, RuntimeError, ValueError) as error:
        raise FileFormatError(f"the file is corrupt, encrypted, or not a workbook ({format_error(error)}).") from None

    def read_rows(name: str) -> Iterator[list[str]]:
        return _read_rows(sheets[name], sheets[name].merged_cell_ranges if supports_merges else [])

    names = [name for name in names if sheets[name].height]
    matches = {name: (2, -1) if options.header else find_header(read_rows(name), score_header) for name in names}
    if len(candidates := [name for name, (score, _) in matches.items() if score >= 2]) > 1:
        raise FileFormatError(
            f"the sheets {', '.join(candidates)} all contain pairs. Choose one with `sheet:` in a dataset card."
        )
    if not any(score for score, _ in matches.values()):
        return Sheet(guess_header(map(read_rows, names)), pl.DataFrame())
    sheet_name = max(matches, key=lambda name: matches[name][0])
    header_index = matches[sheet_name][1]
    if ignored_names := [name for name in names if name != sheet_name]:
        log.warning("Reading the pairs from the sheet %s, and ignoring %s.", sheet_name, ", ".join(ignored_names))
    rows = islice(read_rows(sheet_name), max(header_index, 0), None)
    return build_sheet(options.header or next(rows), rows, header_index + 2)


def _read_rows(
    sheet: CalamineSheet, merged_ranges: list[tuple[tuple[int, int], tuple[int, int]]]
) -> Iterator[list[str]]:
    """Yield each row as text. A vertically merged cell is copied to each of its rows."""
    merged_columns_by_row: dict[int, list[int]] = {}
    for (top, left), (bottom, _) in merged_ranges:
        for row_index in range(top + 1, min(bottom, sheet.total_height) + 1):
            merged_columns_by_row.setdefault(row_index, []).append(left - (sheet.start or (0, 0))[1])
    previous_row: list[str] = []
    rows: Iterator[Sequence[object]] = sheet.iter_rows(preserve_errors=True)
    for row_index, cells in enumerate(rows):
        row = [cell if type(cell) is str else _format_cell(cell) for cell in cells]
        for column_index in merged_columns_by_row.get(row_index, ()):
            if 0 <= column_index < len(previous_row) and any(row):
                row[column_index] = previous_row[column_index]
        yield (previous_row := row)


def _format_cell(cell: object) -> str:
    """Format `cell` as a spreadsheet displays it. A workbook stores integers as floats."""
    if isinstance(cell, CellError):
        return cell.value if re.match(SPREADSHEET_ERROR_PATTERN, cell.value) else "#ERROR!"
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def _validate_archive(archive: zipfile.ZipFile) -> None:
    """Reject a workbook that would exhaust memory, because it is too large or has an isolated, distant cell."""
    validate_size(sum(member.file_size for member in archive.infolist()))
    for name in archive.namelist():
        if re.fullmatch(r"(?i)content\.xml|.*worksheets/[^/]+\.xml", name):
            cell_count, width = 0, 0
            for row, column, run_length in _scan_nonempty_cells(archive.open(name)):
                cell_count, width = (cell_count + run_length, max(width, column)) if run_length else (0, 0)
                if row * width > 20 * cell_count and (row * width > MAX_SPARSE_CELLS or width > MAX_SPARSE_COLUMNS):
                    raise FileFormatError(
                        f"a sheet has an isolated cell at {_format_column_letters(column)}{row}, far from the others. "
                        "Delete it, or copy the table to a new workbook."
                    )
                if run_length > 1 and cell_count > MAX_SPARSE_CELLS:
                    raise FileFormatError("a value repeats over millions of cells. Copy the table to a new workbook.")


def _scan_nonempty_cells(xml: IO[bytes]) -> Iterator[tuple[int, int, int]]:
    """Yield (row, column, run length) at the end of each run of nonempty cells, and zeros at the start of a sheet."""
    row = column = height = 0
    for event, element in iterparse(xml, ("start", "end")):
        tag = element.tag.rpartition("}")[2]
        if event == "start":
            if tag == "table":
                yield (row := 0), 0, 0
            elif tag in ("row", "table-row"):
                height = _get_repeat_count(element, "rows")
                row, column = int(element.get("r", row + height)), 0
        elif tag in ("c", "table-cell", "covered-table-cell"):
            column += (width := _get_repeat_count(element, "columns"))
            if reference := re.fullmatch(r"([A-Z]+)(\d+)", element.get("r", "").upper()):
                row = int(reference[2])
                column = reduce(lambda total, letter: total * 26 + ord(letter) - 64, reference[1], 0)
            if len(element) or any(key.endswith("}value-type") for key in element.attrib):
                yield row, column, height * width
        elif tag in ("row", "table-row"):
            element.clear()


def _get_repeat_count(element: Element, axis: str) -> int:
    return int(element.get(f"{_ODS_TABLE_NAMESPACE}number-{axis}-repeated", 1))


def _format_column_letters(column: int) -> str:
    return _format_column_letters((column - 1) // 26) + chr(65 + (column - 1) % 26) if column > 0 else ""

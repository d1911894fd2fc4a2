"""Parse a data file of any supported format into a `Sheet`."""

import io
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import batched, chain
from pathlib import PurePosixPath
from typing import Any

import polars as pl
import pyarrow.parquet as pq

from metaphor.data.io.cells import NON_TEXT_MARKER
from metaphor.data.io.download import validate_size
from metaphor.data.io.file_types import COMPRESSION_SUFFIXES, FORMAT_BY_SUFFIX, decompress_file, get_file_name
from metaphor.data.io.options import FormatOptions
from metaphor.data.io.sheets import (
    CHUNK_ROWS,
    ROW_NUMBER,
    HeaderScorer,
    NoRowsError,
    Sheet,
    guess_delimited_header,
    read_delimited,
    validate_row_count,
)
from metaphor.data.io.workbooks import read_workbook
from metaphor.errors import FileFormatError, decode_utf8, format_error
from metaphor.schema import SLICES

_NESTING_MESSAGE = "the JSON is nested too deeply. Write each pair as one flat object."


def read_sheet(content: bytes, uri: str, options: FormatOptions, score_header: HeaderScorer) -> Sheet:
    """Parse `content`. If `score_header` matches no row, return only a guessed header, for the error message."""
    content, file_name = decompress_file(content, get_file_name(uri))
    if not (file_format := options.format or FORMAT_BY_SUFFIX.get(PurePosixPath(file_name).suffix.lower())):
        raise FileFormatError(
            f"the name {file_name} should end in one of {', '.join(FORMAT_BY_SUFFIX)}, optionally followed by one of "
            f"{', '.join(COMPRESSION_SUFFIXES)}. Or set `format` in a dataset card."
        )
    if not content.strip():
        raise NoRowsError("the file is empty.")
    if file_format in ("csv", "tsv"):
        sheet = read_delimited(content, score_header, options.header, options.quoted)
        return sheet or Sheet(guess_delimited_header(content), pl.DataFrame())
    if file_format == "excel":
        return read_workbook(content, options, score_header)
    if file_format == "parquet":
        return _read_parquet(content)
    return _read_json(decode_utf8(content), score_header, options.header)


def _read_parquet(content: bytes) -> Sheet:
    try:
        metadata = pq.read_metadata(io.BytesIO(content))
        validate_row_count(metadata.num_rows)
        validate_size(sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups)))
        table = pl.read_parquet(content)
        columns = [pl.int_range(1, pl.len() + 1).alias(ROW_NUMBER)]
        for index, dtype in enumerate(table.dtypes):
            is_non_text = dtype.is_nested() or dtype in (pl.Binary, pl.Duration)
            column = pl.lit(NON_TEXT_MARKER) if is_non_text else pl.nth(index).cast(pl.String).fill_null("")
            columns.append(column.alias(str(index)))
        class_names = _parse_class_names((metadata.schema.to_arrow_schema().metadata or {}) | (metadata.metadata or {}))
        slices = table["slices"] if table.schema.get("slices") == SLICES else None
        return Sheet(table.columns, table.select(columns), class_names, slices)
    except (OSError, ValueError, pl.exceptions.PolarsError) as error:
        raise FileFormatError(f"the file is corrupt, or is not Parquet ({format_error(error)}).") from None


def _parse_class_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    """Return the class names of each ClassLabel column in the `metadata` that Hugging Face Datasets writes."""
    try:
        document = json.loads(metadata.get(b"huggingface", b"{}"))
        features = document.get("info", document).get("features") or {}
        if isinstance(features, list):
            features = {feature["name"]: feature.get("dtype") for feature in features}
        class_names = {}
        for column, feature in features.items():
            names = feature.get("class_label", feature).get("names") if isinstance(feature, dict) else None
            if isinstance(names, dict):
                names = [names.get(str(index)) for index in range(len(names))]
            if isinstance(names, list) and all(isinstance(name, str) for name in names):
                class_names[column] = names
        return class_names
    except ValueError, LookupError, TypeError, AttributeError, RecursionError:
        return {}  # Without class names, numeric labels are rejected unless the card maps them.


def _read_json(text: str, score_header: HeaderScorer, header: Sequence[str] | None) -> Sheet:
    """Parse JSON or JSON Lines regardless of the suffix, which tools often get wrong. Numbers are kept verbatim."""
    decoder = json.JSONDecoder(
        object_pairs_hook=_build_object, parse_int=str, parse_float=str, parse_constant=lambda _: ""
    )
    try:
        document, end_index = decoder.raw_decode(text, len(text) - len(text.lstrip()))
    except json.JSONDecodeError as error:
        raise FileFormatError(f"invalid JSON: {error}.") from None
    except RecursionError:
        raise FileFormatError(_NESTING_MESSAGE) from None
    numbered_records = (
        _parse_json_lines(text, decoder.decode)
        if text[end_index:].strip()
        else enumerate(_extract_records(document, score_header, header), start=1)
    )
    column_by_key: dict[str, str] = {}
    frames = [pl.DataFrame(schema={ROW_NUMBER: pl.Int64})]
    for chunk in batched(numbered_records, CHUNK_ROWS, strict=False):
        row_numbers, records = zip(*chunk, strict=True)
        validate_row_count(row_numbers[-1])
        if invalid_row := next((row_number for row_number, record in chunk if type(record) is not dict), None):
            raise FileFormatError(
                'expected an object, such as {"premise": …, "hypothesis": …, "label": …}.', invalid_row
            )
        columns = {ROW_NUMBER: pl.Series(row_numbers)}
        for key in dict.fromkeys(chain.from_iterable(records)):
            cells = [cell if type(cell := record.get(key)) is str else _format_non_string(cell) for record in records]
            try:
                columns[column_by_key.setdefault(key, str(len(column_by_key)))] = pl.Series(cells, dtype=pl.String)
            except UnicodeEncodeError as error:
                raise FileFormatError("unpaired \\u surrogate.", row_numbers[cells.index(error.object)]) from None
        frames.append(pl.DataFrame(columns))
    return Sheet(list(column_by_key), pl.concat(frames, how="diagonal").fill_null(""))


def _build_object(members: list[tuple[str, Any]]) -> dict[str, Any]:
    """Convert `members` to a dict, rejecting duplicate keys."""
    if len(record := dict(members)) < len(members):
        [(duplicate_key, _)] = Counter(key for key, _ in members).most_common(1)
        raise FileFormatError(f'an object has the key "{duplicate_key}" twice. Remove one.')
    return record


def _format_non_string(value: object) -> str:
    if value is None:
        return ""
    return str(value).lower() if isinstance(value, bool) else NON_TEXT_MARKER


def _parse_json_lines(text: str, decode: Callable[[str], Any]) -> Iterator[tuple[int, Any]]:
    validate_row_count(text.count("\n"))
    for line_number, line in enumerate(text.split("\n"), start=1):
        try:
            if line.strip():
                yield line_number, decode(line.removeprefix("\ufeff"))
        except json.JSONDecodeError as error:
            raise FileFormatError(f"invalid JSON ({error.msg}). Write one object per line.", line_number) from None
        except RecursionError:
            raise FileFormatError(_NESTING_MESSAGE, line_number) from None
        except FileFormatError as error:
            raise FileFormatError(str(error), line_number) from None


def _extract_records(document: Any, score_header: HeaderScorer, header: Sequence[str] | None) -> list[Any]:
    """Return the records of a list of objects, optionally under one key, or of any `orient` of pandas' `to_json`."""
    if not isinstance(document, dict):
        rows = document if isinstance(document, list) else [document]
        return _convert_to_records(header, rows) if header else rows
    if isinstance(names := document.get("columns"), list) and isinstance(data := document.get("data"), list):
        return _convert_to_records([name if type(name) is str else _format_non_string(name) for name in names], data)
    list_keys = [key for key, value in document.items() if isinstance(value, list) and value and type(value[0]) is dict]
    if len(list_keys) > 1:
        raise FileFormatError(f"the JSON has lists under {', '.join(list_keys)}. Save each in a separate file.")
    if list_keys:
        return list(document[list_keys[0]])
    if document and all(isinstance(value, list | dict) for value in document.values()):
        columns = {key: cells if isinstance(cells, dict) else dict(enumerate(cells)) for key, cells in document.items()}
        inner_keys = list(dict.fromkeys(chain.from_iterable(columns.values())))
        # The orients `index` and `columns` differ only in which level has the column names. Rows outnumber columns.
        inner_score, outer_score = (score_header(list(map(str, keys))) for keys in (inner_keys, columns))
        if (inner_score, len(columns)) > (outer_score, len(inner_keys)):
            return list(document.values())
        return [{key: column.get(row_key) for key, column in columns.items()} for row_key in inner_keys]
    return [document]


def _convert_to_records(header: Sequence[str], rows: list[Any]) -> list[Any]:
    """Convert each row that is a list of cells to an object with the keys in `header`."""
    for row_number, row in enumerate(rows, start=1):
        if isinstance(row, list) and len(row) != len(header):
            raise FileFormatError(f"expected {len(header)} cells, one per column name, but got {len(row)}.", row_number)
    return [_build_object(list(zip(header, row, strict=True))) if isinstance(row, list) else row for row in rows]

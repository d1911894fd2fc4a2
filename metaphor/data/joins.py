"""Left-join a second file, such as one of annotations, to a data file by key columns."""

import logging
from collections.abc import Iterable
from pathlib import PurePosixPath

import polars as pl

from metaphor.data.card import JoinedFile
from metaphor.data.columns import get_column_index, normalize_column_name
from metaphor.data.io.formats import read_sheet
from metaphor.data.io.sheets import ROW_NUMBER, Sheet
from metaphor.data.normalization import normalize_sentence
from metaphor.errors import FileFormatError, redact_secrets

log = logging.getLogger(__name__)

_KEY = "key"


def read_joined_sheet(content: bytes, source: JoinedFile) -> Sheet:
    """Parse the second file into a sheet with one row per key."""
    key_names = set(map(normalize_column_name, source.on.values()))
    sheet = read_sheet(
        content, source.path, source, lambda row: len(key_names.intersection(map(normalize_column_name, row)))
    )
    key = _build_key(sheet, source.on.values())
    if not sheet.cells.height:
        raise FileFormatError("the file has no rows of data.")
    cells = sheet.cells.with_columns(key).drop_nulls(_KEY).filter(pl.struct(pl.exclude(ROW_NUMBER)).is_first_distinct())
    if (conflicts := cells.filter(~pl.col(_KEY).is_first_distinct())).height:
        raise FileFormatError(
            f"an earlier row has the same {' and '.join(source.on.values())} but different values, so a pair would "
            "match both. Remove one, or add a column to `on`.",
            conflicts[ROW_NUMBER][0],
        )
    return Sheet(sheet.header, cells, sheet.class_names)


def join_sheets(left: Sheet, right: Sheet, source: JoinedFile) -> Sheet:
    """Add to `left` the columns of `right` whose names it lacks. Unmatched rows get empty cells."""
    existing_names = set(map(normalize_column_name, [*left.header, *source.on.values()]))
    new_indices = [
        index for index, name in enumerate(right.header) if normalize_column_name(name) not in existing_names
    ]
    aliases = {str(position): str(index) for position, index in enumerate(new_indices, start=len(left.header))}
    keys = _resolve_keys(left.cells.select(_build_key(left, source.on)), right.cells.select(_KEY))
    cells = left.cells.with_columns(keys).join(
        right.cells.select(_KEY, matched=True, **aliases), on=_KEY, how="left", maintain_order="left"
    )
    file_name = redact_secrets(PurePosixPath(source.path).name)
    if (unmatched_count := cells["matched"].null_count()) == cells.height:
        raise FileFormatError(f"no row has a match in {file_name}. Check the columns under `on` in the card.")
    if unmatched_count:
        log.warning("%s has no match for %s of %s rows.", file_name, f"{unmatched_count:,}", f"{cells.height:,}")
    header = [*left.header, *(right.header[index] for index in new_indices)]
    return Sheet(header, cells.drop(_KEY, "matched").fill_null(""), right.class_names | left.class_names, left.slices)


def _resolve_keys(left_keys: pl.DataFrame, right_keys: pl.DataFrame) -> pl.Series:
    """Replace each left key that has no exact match with the one right key that equals it after normalization."""
    unmatched_keys = left_keys.drop_nulls().unique().join(right_keys, on=_KEY, how="anti")
    if unmatched_keys.is_empty():
        return left_keys[_KEY]
    normalized = pl.col(_KEY).str.split("\x1f").list.eval(normalize_sentence(pl.element())).list.join("\x1f")
    candidates = right_keys.with_columns(normalized=normalized).unique("normalized", keep="none")
    matches = unmatched_keys.with_columns(normalized=normalized).join(candidates, on="normalized")
    return left_keys[_KEY].replace(matches[_KEY], matches[f"{_KEY}_right"])


def _build_key(sheet: Sheet, names: Iterable[str]) -> pl.Expr:
    """Concatenate the columns `names`. An integer matches its float form, and an empty key is null."""
    cells = (pl.col(str(get_column_index(sheet, name))).str.strip_chars() for name in names)
    key = pl.concat_str((cell.str.replace(r"^(-?\d+)\.0$", "$1") for cell in cells), separator="\x1f")
    return pl.when(key.str.strip_chars("\x1f") != "").then(key).alias(_KEY)

"""Loads, merges and saves review.csv, which holds a reviewer's verdicts on paraphrases. No entry is ever discarded."""

import logging
import re
from collections.abc import Sequence

import polars as pl

from metaphor.data.io.sheets import Sheet, read_delimited
from metaphor.errors import FileFormatError, locate_file_errors
from metaphor.reporting.csv_format import FORMULA_PREFIX, to_csv
from metaphor.schema import COMPUTED_FLAGS, JUDGE_FLAGS
from metaphor.storage.store import Store, get_timestamp

log = logging.getLogger(__name__)

REVIEW_FILE = "review.csv"
FAULT_COLUMNS = ("still_metaphorical", "label_shift", "overlap_decrease")
# These two map a column of review.csv to the column of the paraphrase table or the audit that fills it.
TEXT_COLUMNS = {
    "premise": "premise_met",
    "hypothesis": "hypothesis_met",
    "paraphrased_premise": "premise",
    "paraphrased_hypothesis": "hypothesis",
}
FLAG_COLUMNS = {
    **{f"model_labelled_{name}": name for name in JUDGE_FLAGS},
    **{f"computed_{name}": name for name in COMPUTED_FLAGS},
}
JUDGE_COLUMN = "model_labelled_by"
GENERATED_COLUMNS = (
    *("key", "dataset", "variant", "pair_id", "random_sample", "times_lost", "gold"),
    *(*TEXT_COLUMNS, *FLAG_COLUMNS, JUDGE_COLUMN),
)
VERDICT_VALUES = dict.fromkeys(("yes", "y", "true", "1"), 1.0) | dict.fromkeys(("no", "n", "false", "0"), 0.0)

_REQUIRED_COLUMNS = frozenset({"key", *FAULT_COLUMNS})
_STANDARD_COLUMNS = (*GENERATED_COLUMNS, *FAULT_COLUMNS, "notes")


def parse_entries(content: bytes | None) -> pl.DataFrame:
    """Return the rows of `content` that have a reviewer's entry, with any columns that the reviewer added.

    Raises:
        FileFormatError: If the header, a verdict or a key is invalid.
    """
    empty = pl.DataFrame(schema=dict.fromkeys(_STANDARD_COLUMNS, pl.String))
    if not content:
        return empty
    sheet = read_delimited(
        content, lambda row: len(_REQUIRED_COLUMNS.intersection(map(_normalize_heading, row))), quoted=True
    )
    if sheet is None or not _REQUIRED_COLUMNS.issubset(map(_normalize_heading, sheet.header)):
        raise FileFormatError(f"it has no header with the columns key, {', '.join(FAULT_COLUMNS)}.")
    header = _parse_header(sheet)
    entries: dict[str, dict[str, str]] = {}
    for row_number, *cells in sheet.cells.iter_rows():
        row = {name: re.sub(f"^'(?={FORMULA_PREFIX})", "", cell) for name, cell in zip(header, cells, strict=True)}
        if not (entry := {name: cell for name, cell in row.items() if name not in GENERATED_COLUMNS and cell.strip()}):
            continue
        for name in FAULT_COLUMNS:
            if name in entry and entry[name].strip().lower() not in VERDICT_VALUES:
                message = f'it has "{entry[name]}" under {name}. Write yes or no, or leave it empty.'
                raise FileFormatError(message, row_number)
        key = row["key"] = row["key"].strip().lower()
        if not re.fullmatch("k[0-9a-f]{16}", key):
            raise FileFormatError("it has entries, but its key is missing or changed.", row_number)
        if any(entries.get(key, {}).get(name, "").strip() not in ("", cell.strip()) for name, cell in entry.items()):
            raise FileFormatError(f"it repeats the key {key} with different entries.", row_number)
        entries[key] = entries.get(key, row) | entry
    # A column with no heading is kept only if it has content.
    columns = [
        name for name in header if not name.startswith("column ") or any(row.get(name) for row in entries.values())
    ]
    table = pl.DataFrame(list(entries.values()), dict.fromkeys(columns, pl.String))
    return pl.concat([empty, table], how="diagonal").with_columns(pl.all().replace("", None))


def load_entries(store: Store) -> pl.DataFrame:
    with locate_file_errors(f"{store.uri}/{REVIEW_FILE}"):
        return parse_entries(store.read_optional(REVIEW_FILE))


def merge_entries(stores: Sequence[Store]) -> pl.DataFrame:
    """Merge the entries of `stores`. Every note is preserved, and the first of two conflicting verdicts is used."""
    rows = pl.concat(map(load_entries, stores), how="diagonal")
    entries: dict[str, dict[str, str]] = {}
    conflicting_keys = set()
    for row in rows.iter_rows(named=True):
        entry = entries.setdefault(row["key"], {})
        for column, cell in row.items():
            if not (cell and cell.strip()):
                continue
            if column in GENERATED_COLUMNS:
                entry.setdefault(column, cell)
            elif column not in FAULT_COLUMNS:
                entry[column] = _merge_notes(entry.get(column, ""), cell)
            elif _parse_verdict(entry.setdefault(column, cell)) != _parse_verdict(cell):
                conflicting_keys.add(row["key"])
                note = f"Another reviewer entered {column}: {'yes' if _parse_verdict(cell) else 'no'}"
                entry["notes"] = _merge_notes(entry.get("notes", ""), note)
    if conflicting_keys:
        log.warning(
            "The %s files disagree on %s pairs. The first run directory's verdict is used; the other is in notes.",
            REVIEW_FILE,
            len(conflicting_keys),
        )
    return pl.DataFrame(list(entries.values()), rows.schema)


def save_entries(store: Store, rows: pl.DataFrame) -> None:
    """Write `rows` to review.csv, and back up the previous version in `reviews/`."""
    previous_content, content = store.read_optional(REVIEW_FILE), to_csv(rows, for_excel=True)
    if content != previous_content:
        if previous_content:  # A title above the header, or an edit to a generated column, would otherwise be lost.
            store.write_bytes(f"reviews/{get_timestamp()}.csv", previous_content)
        store.write_bytes(REVIEW_FILE, content)


def _parse_verdict(cell: str) -> float:
    return VERDICT_VALUES[cell.strip().lower()]


def _merge_notes(first: str, second: str) -> str:
    """Join two notes with a newline. A note that the other contains as whole lines is omitted, for idempotence."""
    first, second = first.strip(), second.strip()
    if f"\n{second}\n" in f"\n{first}\n":
        return first
    return second if not first or f"\n{first}\n" in f"\n{second}\n" else f"{first}\n{second}"


def _normalize_heading(heading: str) -> str:
    return re.sub(r"[\s-]+", "_", heading.strip().lower())


def _parse_header(sheet: Sheet) -> list[str]:
    """Return the column names of `sheet`. Standard names are normalized, and added ones keep their spelling."""
    header = [
        name if (name := _normalize_heading(cell)) in _STANDARD_COLUMNS else cell.strip() or f"column {number}"
        for number, cell in enumerate(sheet.header, start=1)
    ]
    if duplicates := sorted({name for name in header if header.count(name) > 1}):
        raise FileFormatError(f"it has duplicate column names: {', '.join(duplicates)}.")
    return header

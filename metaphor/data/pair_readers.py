"""Read one data file into validated rows with standard column names, keeping every sentence verbatim."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

import polars as pl

from metaphor.data.card import Card, ColumnRole, DataFile
from metaphor.data.columns import ColumnFinder, get_column_index
from metaphor.data.instance_tables import add_instance_columns, drop_probe_rows
from metaphor.data.io.cells import NON_TEXT_MARKER, CellKind, is_blank, is_placeholder, is_spreadsheet_error
from metaphor.data.io.formats import read_sheet
from metaphor.data.io.sheets import ROW_NUMBER, NoRowsError, Sheet
from metaphor.data.joins import join_sheets
from metaphor.data.labels import read_ending_indices, read_labels, read_metaphor_sides
from metaphor.data.metaphor_words import MARKED_PREFIX, extract_markup
from metaphor.data.normalization import normalize_slice_value
from metaphor.data.slices import get_extra_columns, read_slices
from metaphor.errors import FileFormatError, redact_secrets
from metaphor.schema import ENTAILMENT, NOT_ENTAILMENT, SIDES, is_instance_table

log = logging.getLogger(__name__)

MAX_CELL_CHARACTERS = 100_000

_OPTIONAL_ROLES: tuple[ColumnRole, ...] = (
    "id",
    "group",
    "metaphor_in",
    "metaphor_words",
    "literal_premise",
    "literal_hypothesis",
)


def read_pairs(content: bytes, source: DataFile, labels: Mapping[str, str], joined_sheet: Sheet | None) -> pl.DataFrame:
    """Return `row`, `premise`, `hypothesis` and `gold`, any optional columns, the slices and the extra columns."""
    pair_options = source.expand_pair_options()
    finders = [_make_column_finder(options) for options in pair_options]
    sheet = read_sheet(content, source.path, source, lambda row: sum(finder.score_header(row) for finder in finders))
    if source.join and joined_sheet and sheet.cells.height:
        sheet = join_sheets(sheet, joined_sheet, source.join)
    sheet = _filter_rows(sheet, source, finders)
    has_variants = (
        is_instance_table(sheet.header) and "id" in finders[0].headings and not (source.pairs or source.endings)
    )
    if has_variants:
        sheet = drop_probe_rows(sheet)
    frames = [
        _make_pairs(sheet, options, finder, labels) for options, finder in zip(pair_options, finders, strict=True)
    ]
    rows = add_instance_columns(frames[0], sheet, source, finders[0]) if has_variants else frames[0]
    if source.pairs:
        for side in SIDES:
            heading_pairs = {(finder.headings.get(f"literal_{side}"), finder.headings[side]) for finder in finders}
            if len(literal_headings := [heading for heading, _ in heading_pairs if heading]) > len(
                set(literal_headings)
            ):
                raise FileFormatError(
                    f"one literal {side} column applies to several pairs. Name its column in its entry of `pairs`."
                )
        frames = [
            frame.with_columns(pl.col("^id$") + f"-{index}", item=ROW_NUMBER) for index, frame in enumerate(frames)
        ]
        rows = pl.concat(frames, how="diagonal").sort(ROW_NUMBER, maintain_order=True)
    used_indices = {index for finder in finders for index in finder.used_indices}
    return rows.join(get_extra_columns(sheet, used_indices), on=ROW_NUMBER, maintain_order="left")


def _make_column_finder(source: DataFile) -> ColumnFinder:
    required_roles: list[ColumnRole] = ["premise"]
    if not source.endings:
        required_roles.append("hypothesis")
    if not source.gold:
        required_roles.append("gold")
    return ColumnFinder(source, [*required_roles, *_OPTIONAL_ROLES], required_roles)


def _make_pairs(sheet: Sheet, source: DataFile, finder: ColumnFinder, labels: Mapping[str, str]) -> pl.DataFrame:
    rows = _read_role_columns(sheet, source, finder).with_columns(read_slices(sheet, source, finder))
    class_names = {role: sheet.class_names.get(heading, []) for role, heading in finder.headings.items()}
    if "id" in rows:
        _validate_rows(rows, pl.col("id").str.strip_chars() == "", "the id is empty. Fill it in, or remove the column.")
    if source.endings:
        rows = _expand_endings(rows, source, class_names.get("gold", ()))
    for side in SIDES:
        _validate_rows(rows, is_blank(pl.col(side)), f"the {side} is empty. Fill it in, or remove the row.")
    if "id" in rows:
        rows = rows.with_columns(pl.col("id").str.strip_chars())
        # Integers are sometimes saved as floats, which must not change the ids.
        if rows["id"].str.contains(r"^\d+\.0$").all():
            rows = rows.with_columns(pl.col("id").str.strip_suffix(".0"))
    if "metaphor_in" in rows:
        rows = rows.with_columns(read_metaphor_sides(rows, class_names.get("metaphor_in", ())))
    if source.metaphor_in != "either":
        rows = rows.with_columns(metaphor_in=pl.coalesce(pl.col("^metaphor_in$"), pl.lit(source.metaphor_in)))
    return _add_labels(rows, source, labels, class_names.get("gold", ()))


def _add_labels(
    rows: pl.DataFrame, source: DataFile, labels: Mapping[str, str], class_names: Sequence[str]
) -> pl.DataFrame:
    """Set `gold` and `source_label`. The latter is null if the file has no label for the individual pair."""
    if source.gold or source.endings:
        return rows.with_columns(
            gold=pl.lit(source.gold) if source.gold else "gold", source_label=pl.lit(None, pl.String)
        )
    return rows.with_columns(read_labels(rows, labels, class_names))


def read_paraphrases(content: bytes, source: DataFile, card: Card) -> pl.DataFrame:
    """Return the paraphrased `premise` and `hypothesis`, with `original_premise`, `original_hypothesis` or both.

    `gold` and `source_label` are included if the variant has labels.
    """
    roles: list[ColumnRole] = ["premise", "hypothesis", "original_premise", "original_hypothesis"]
    label_headings = [name for file in card.files if not file.endings and (name := file.columns.get("gold"))]
    finder = ColumnFinder(source, roles if source.gold else [*roles, "gold"], roles[:2], {"gold": label_headings})
    sheet = read_sheet(content, source.path, source, finder.score_header)
    rows = _read_role_columns(_filter_rows(sheet, source, [finder]), source, finder)
    if not any(f"original_{side}" in rows for side in SIDES):
        raise FileFormatError("a variant's file needs original_premise or original_hypothesis to match rows to pairs.")
    if not source.gold and "gold" not in rows:
        return rows
    # A row without a paraphrase is excluded from the variant, so it needs no label.
    has_text = ~pl.any_horizontal(is_blank(pl.col(SIDES)))
    class_names = sheet.class_names.get(finder.headings.get("gold", ""), ())
    labels = _add_labels(rows.filter(has_text), source, card.labels, class_names)[ROW_NUMBER, "gold", "source_label"]
    return rows.drop("^gold$").join(labels, on=ROW_NUMBER, how="left", maintain_order="left")


def _filter_rows(sheet: Sheet, source: DataFile, finders: Sequence[ColumnFinder]) -> Sheet:
    """Validate that `sheet` has the required columns, and apply `source.keep` and `source.drop`."""
    if not sheet.header or not all(finder.select_columns(sheet) for finder in finders) or not sheet.cells.height:
        raise NoRowsError("the file has no rows of data.")
    cells = sheet.cells.filter(_compute_filter_mask(sheet, source))
    if not cells.height:
        raise NoRowsError("no row passes the card's `keep` and `drop` filters.")
    if cells.height < sheet.cells.height:
        file_name = redact_secrets(PurePosixPath(source.path).name)
        log.info("%s: the card keeps %s of %s rows.", file_name, f"{cells.height:,}", f"{sheet.cells.height:,}")
    return replace(sheet, cells=cells)


def _read_role_columns(sheet: Sheet, source: DataFile, finder: ColumnFinder) -> pl.DataFrame:
    """Select the columns that `finder` matches, remove the markup in `source.strip`, and validate every cell."""
    rows = pl.DataFrame([sheet.cells[ROW_NUMBER], *finder.select_columns(sheet)])
    sentences = pl.col("^(.*premise|.*hypothesis|.*ending .*)$")
    # Only masking reads `metaphor_words`, and it reports the cells that it cannot use.
    validated_columns = [name for name in rows.columns[1:] if name != "metaphor_words"]
    if source.metaphor_markup:
        rows = extract_markup(rows, sentences, source.metaphor_markup)
    for markup in filter(None, source.strip):
        rows = rows.with_columns(sentences.str.replace_all(markup, "", literal=True))
    for column in validated_columns:
        _validate_rows(rows, pl.col(column) == NON_TEXT_MARKER, f"the {column} is a list or an object; expected text.")
        is_too_long = pl.col(column).str.len_chars() > MAX_CELL_CHARACTERS
        _validate_rows(rows, is_too_long, f"the {column} exceeds the limit of {MAX_CELL_CHARACTERS:,} characters.")
        _validate_no_missing_values(rows, column, finder.headings[column].strip())
    return rows.with_columns(pl.col(pl.String).str.replace_all(r"\r\n?", "\n"))


def _validate_no_missing_values(rows: pl.DataFrame, column: str, heading: str) -> None:
    """Reject spreadsheet errors and placeholders, which would otherwise be read as a sentence, an id or a group."""
    cell = pl.col(column)
    checks = [(is_spreadsheet_error(cell), "a spreadsheet error. Correct the formula, or type the value")]
    original_column = column.removeprefix("literal_") if column.startswith("literal_") else f"original_{column}"
    if column not in ("gold", "metaphor_in"):
        kind: CellKind = "key" if column in ("id", "group") else "sentence"
        is_changed = pl.lit(True)
        if original_column in rows:
            kind, is_changed = "paraphrase", cell != pl.col(original_column)
        hint = "leave the cell empty" if kind == "paraphrase" or column == "group" else "remove the row"
        checks.append((is_placeholder(cell, kind) & is_changed, f"a placeholder. Fill it in, or {hint}"))
    for is_invalid, problem in checks:
        if (invalid_cells := rows.filter(is_invalid)[column]).len():
            value = invalid_cells[0].strip()[:60]
            _validate_rows(rows, is_invalid, f'the column "{heading}" contains "{value}", which is {problem}.')


def _compute_filter_mask(sheet: Sheet, source: DataFile) -> pl.Series:
    def normalize_values(values: pl.Series | Sequence[str]) -> pl.Series:
        return pl.select(normalize_slice_value(pl.lit(pl.Series(values, dtype=pl.String)))).to_series()

    mask = pl.repeat(True, sheet.cells.height, eager=True)
    for filters, should_match in ((source.keep, True), (source.drop, False)):
        for name, values in filters.items():
            index = get_column_index(sheet, name)
            cells, keys = normalize_values(sheet.get_column(index)), normalize_values(values)
            # A filter may refer to a class by name where the file stores its id.
            class_names = normalize_values(sheet.class_names.get(sheet.header[index], []))
            class_ids = {class_name: str(class_id) for class_id, class_name in enumerate(class_names)}
            keys = keys.zip_with(keys.is_in(cells.implode()), keys.replace(class_ids))
            for key in keys.filter(~keys.is_in(cells.implode())):
                log.warning('The card\'s filter value "%s" matches no row of the column %s.', key, name)
            mask &= cells.is_in(keys.implode()) == should_match
    return mask


def _expand_endings(rows: pl.DataFrame, source: DataFile, class_names: Sequence[str]) -> pl.DataFrame:
    if "literal_hypothesis" in rows:
        raise FileFormatError("one literal hypothesis cannot apply to several endings. Write one row per pair.")
    if source.gold:
        raise FileFormatError("`gold` cannot be used with `endings`, which requires a label column. Remove one.")
    rows = rows.with_columns(read_ending_indices(rows, source.endings, class_names))
    frames = (
        rows.with_columns(
            pl.col("^id$") + f"-{index}",
            pl.col(f"^{MARKED_PREFIX}ending {index}$").alias(f"{MARKED_PREFIX}hypothesis"),
            hypothesis=f"ending {index}",
            gold=pl.when(pl.col("gold") == str(index)).then(pl.lit(ENTAILMENT)).otherwise(pl.lit(NOT_ENTAILMENT)),
        )
        for index in range(len(source.endings))
    )
    return pl.concat(frames).sort(ROW_NUMBER, maintain_order=True).drop("^.*ending .*$")


def _validate_rows(rows: pl.DataFrame, is_invalid: pl.Expr, message: str) -> None:
    if (row_numbers := rows.select(pl.col(ROW_NUMBER).filter(is_invalid)).to_series()).len():
        suffix = f" Later rows with the same problem: {row_numbers.len() - 1:,}." if row_numbers.len() > 1 else ""
        raise FileFormatError(message + suffix, row_numbers[0])

"""Read or infer a dataset's slices: subsets, such as a language or a genre, with separate accuracies."""

import logging
import re
from collections.abc import Collection, Sequence
from itertools import pairwise

import polars as pl

from metaphor.data.card import Card, DataFile, SliceSpec
from metaphor.data.columns import ColumnFinder, normalize_column_name
from metaphor.data.io.cells import NON_TEXT_MARKER, is_blank, is_placeholder, is_spreadsheet_error
from metaphor.data.io.sheets import ROW_NUMBER, Sheet
from metaphor.data.normalization import canonicalize_slices, normalize_sentence, normalize_slice_value
from metaphor.errors import FileFormatError
from metaphor.schema import INSTANCES, LANGUAGE_SLICE_NAMES

log = logging.getLogger(__name__)

MAX_SLICE_VALUES = 20
MAX_SLICE_VALUE_CHARACTERS = 40

# While files are read, each slice and each extra column (one that has no role) is a column with this prefix.
_SLICE_PREFIX, _EXTRA_PREFIX = "slice ", "extra "

# Matches the headings of ids, explanations and labels, which are never inferred to be slices.
_NON_SLICE_HEADING_PATTERN = re.compile(
    r"\b(?:[pqsu]?id|uuid|idx|index|unnamed|explanation|rationale|reason|justification|comment|note|label|gold)s?\b"
    r"|^(?:item|row|pair|no|nr|number|pairid|promptid|itemid)$"
)
_LABEL_PATTERN = r"(?i)^(?:(?:not?|non)[ _-]?)?entail|^contradict"
_FLAGS = dict.fromkeys(("1", "1.0", "true", "yes", "x"), True) | dict.fromkeys(("0", "0.0", "false", "no", ""), False)


def read_slices(sheet: Sheet, source: DataFile, finder: ColumnFinder) -> list[pl.Series]:
    """Return one column per slice that `source` declares. Each cell is a list of values."""
    specs = ({"language": SliceSpec(value=source.language)} if source.language else {}) | (source.slices or {})
    return [_read_slice_values(sheet, spec, finder).alias(_SLICE_PREFIX + name) for name, spec in specs.items()]


def unpack_slices(slices: pl.Series) -> list[pl.Series]:
    """Convert a `slices` column to the form that `read_slices` returns."""
    entry = pl.element().struct
    return [
        slices.list.eval(entry["value"].filter(entry["slice"] == name)).alias(_SLICE_PREFIX + name)
        for name in slices.explode().struct["slice"].drop_nulls().unique(maintain_order=True)
    ]


def get_extra_columns(sheet: Sheet, used_indices: Collection[int]) -> pl.DataFrame:
    """Return the row numbers, and the named columns that are not in `used_indices`."""
    indices = {heading.strip(): index for index, heading in enumerate(sheet.header) if index not in used_indices}
    columns = {_EXTRA_PREFIX + name: _read_cells(sheet, index) for name, index in indices.items() if name}
    return pl.DataFrame({ROW_NUMBER: sheet.cells[ROW_NUMBER]} | columns)


def collect_slices(rows: pl.DataFrame, card: Card) -> pl.DataFrame:
    """Combine each pair's slices in the column `slices`. If `card` declares none, infer them from extra columns."""
    extra_names = [name.removeprefix(_EXTRA_PREFIX) for name in rows.columns if name.startswith(_EXTRA_PREFIX)]
    if all(options.slices is None for source in card.files for options in source.expand_pair_options()):
        inferred_names = [name for name in extra_names if _is_slice(name, rows)]
        for name in inferred_names:
            column, values = _SLICE_PREFIX + name, pl.concat_list(_nullify_invalid(pl.col(_EXTRA_PREFIX + name)))
            rows = rows.with_columns(pl.coalesce(column, values) if column in rows else values.alias(column))
        if inferred_names:
            log.info("%s: these columns are used as slices: %s.", card.name, _format_headings(inferred_names))
        extra_names = [name for name in extra_names if name not in inferred_names]
    filter_names = {normalize_column_name(name) for source in card.files for name in (*source.keep, *source.drop)}
    unused_names = [name for name in extra_names if normalize_column_name(name) not in filter_names]
    if unused_names and not all(source.sha256 for source in card.files):
        log.info("%s: these columns are not used: %s.", card.name, _format_headings(unused_names))
    entries = [
        pl.col(name)
        .fill_null([])
        .list.drop_nulls()
        .list.eval(pl.struct(slice=pl.lit(name.removeprefix(_SLICE_PREFIX)), value=pl.element()))
        for name in rows.columns
        if name.startswith(_SLICE_PREFIX)
    ]
    rows = rows.with_columns(slices=pl.concat_list(entries) if entries else pl.lit([], INSTANCES["slices"]))
    rows = rows.drop(name for name in rows.columns if name.startswith((_SLICE_PREFIX, _EXTRA_PREFIX)))
    return rows.with_columns(canonicalize_slices(rows["slices"]))


def concat_files(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Concatenate the rows of several files. An extra column takes the first spelling of its heading in any file."""
    spellings: dict[str, str] = {}
    renamed_frames = []
    for frame in frames:
        headings = {normalize_column_name(name): name for name in frame.columns if name.startswith(_EXTRA_PREFIX)}
        spellings = headings | spellings
        renamed_frames.append(
            frame.rename({name: spellings[key] for key, name in headings.items() if spellings[key] not in frame})
        )
    return pl.concat(renamed_frames, how="diagonal")


def _is_slice(name: str, rows: pl.DataFrame) -> bool:
    """Test whether the extra column `name` has a few short values, and is not an id, an explanation or a label."""
    heading_words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W\d_]+", " ", name).lower().strip()
    if _NON_SLICE_HEADING_PATTERN.search(heading_words):
        return False
    spellings = rows.select(value=_EXTRA_PREFIX + name).unique().select(_nullify_invalid(pl.col("value"))).drop_nulls()
    if spellings.is_empty() or (spellings["value"].str.len_chars() > MAX_SLICE_VALUE_CHARACTERS).any():
        return False
    if name.lower() in LANGUAGE_SLICE_NAMES:
        return True
    keys = spellings.select(normalize_slice_value(pl.col("value"))).to_series()
    values = keys.unique()
    if not 2 <= len(values) <= min(MAX_SLICE_VALUES, rows.height / 2) or values.str.contains(_LABEL_PATTERN).any():
        return False
    cells = rows.select("premise", "gold", value=pl.col(_EXTRA_PREFIX + name).replace(spellings["value"], keys))
    determines_label = cells["gold"].n_unique() > 1 and cells.n_unique(["value", "gold"]) == cells["value"].n_unique()
    # A subset is enough to show that there are more premises than values, and avoids normalizing them all.
    cells = cells.select("value", "premise").unique().head(50 * MAX_SLICE_VALUES)
    cells = cells.with_columns(normalize_sentence(pl.col("premise")))
    identifies_premise = 2 < len(values) == cells["premise"].n_unique() == cells.n_unique()
    return not determines_label and not identifies_premise


def _read_slice_values(sheet: Sheet, spec: SliceSpec, finder: ColumnFinder) -> pl.Series:
    if spec.value:
        return pl.Series([[spec.value]]).new_from_index(0, sheet.cells.height)
    if spec.column is None:
        flag_values = []
        for name, value in spec.flags.items():
            cells = _read_cells(sheet, finder.claim_column_index(sheet, name)).fill_null("")
            is_set = cells.str.to_lowercase().replace_strict(_FLAGS, default=None)
            _validate_cells(sheet, name, cells, is_set.is_null(), "should be 1, 0 or empty")
            flag_values.append(pl.when(is_set).then(pl.lit(value)))
        return pl.select(pl.concat_list(flag_values).list.unique(maintain_order=True)).to_series()
    cells = _read_cells(sheet, finder.claim_column_index(sheet, spec.column))
    is_invalid = pl.select(_nullify_invalid(pl.lit(cells)).is_null()).to_series() & cells.is_not_null()
    _validate_cells(sheet, spec.column, cells, is_invalid, "cannot be the value of a slice")
    if spec.bands:
        cells = _assign_bands(sheet, spec.column, cells, spec.bands)
    lists = cells.str.split(spec.separator) if spec.separator else cells.reshape((-1, 1)).arr.to_list()
    element = pl.element().str.strip_chars().replace("", None)
    values = lists.list.eval(_rename_values(element, spec.values) if spec.values else element).list.drop_nulls()
    if spec.values and not values.list.len().sum():
        log.warning("No row has any of the `values` that the card lists for the column %s.", spec.column)
    return values.list.unique(maintain_order=True) if spec.separator else values


def _rename_values(value: pl.Expr, names: dict[str, str]) -> pl.Expr:
    """Look each value up in `names`, exactly or else by its comparison key. An unlisted value becomes null."""
    keys = pl.select(normalize_slice_value(pl.lit(pl.Series(list(names))))).to_series()
    by_key = normalize_slice_value(value).replace_strict(dict(zip(keys, names.values(), strict=True)), default=None)
    return value.replace_strict(names, default=None).fill_null(by_key)


def _assign_bands(sheet: Sheet, heading: str, cells: pl.Series, edges: tuple[float, ...]) -> pl.Series:
    """Return the name of the band of each number in `cells`. A band includes its lower edge."""
    numbers = cells.cast(pl.Float64, strict=False).fill_nan(None)
    is_present = ~pl.select(is_placeholder(pl.lit(cells), "key")).to_series()
    _validate_cells(sheet, heading, cells, is_present & numbers.is_null(), "should be a number, such as 0.5, or empty")
    bounds = [f"{edge:.15g}" for edge in edges]
    names = [
        f"under {bounds[0]}",
        *(f"{low} to under {high}" for low, high in pairwise(bounds)),
        f"{bounds[-1]} or more",
    ]
    band_index = pl.sum_horizontal((pl.lit(numbers) >= edge for edge in edges), ignore_nulls=False)
    return pl.Series(names).gather(pl.select(band_index).to_series())


def _read_cells(sheet: Sheet, index: int) -> pl.Series:
    """Return the stripped cells of column `index`, with null for an empty cell and the class name for a class id."""
    names = {str(class_id): name for class_id, name in enumerate(sheet.class_names.get(sheet.header[index], []))}
    cells = sheet.get_column(index).str.strip_chars().replace("", None)
    return cells.replace(names) if names else cells


def _nullify_invalid(cell: pl.Expr) -> pl.Expr:
    return pl.when(~is_blank(cell), cell != NON_TEXT_MARKER, ~is_spreadsheet_error(cell)).then(cell)


def _validate_cells(sheet: Sheet, heading: str, cells: pl.Series, is_invalid: pl.Series, problem: str) -> None:
    if is_invalid.any():
        index = is_invalid.arg_true()[0]
        value = "a list or an object" if cells[index] == NON_TEXT_MARKER else f'"{cells[index][:60]}"'
        raise FileFormatError(
            f'the column "{heading}" contains {value}, which {problem}.', sheet.cells[ROW_NUMBER][index]
        )


def _format_headings(headings: list[str]) -> str:
    return ", ".join(heading[:40] for heading in headings[:30])

"""Read the columns that are specific to an `instances.parquet`, which has a row for each pair in each variant."""

from dataclasses import replace

import polars as pl

from metaphor.config.sweep import PROBES
from metaphor.data.card import DataFile
from metaphor.data.columns import ColumnFinder, get_column_index
from metaphor.data.io.sheets import ROW_NUMBER, Sheet
from metaphor.data.slices import unpack_slices
from metaphor.errors import FileFormatError
from metaphor.schema import MET, SURFACE_FEATURES


def drop_probe_rows(sheet: Sheet) -> Sheet:
    """Drop the rows of the probes, which are rebuilt from the original pairs on request."""
    variants = sheet.get_column(get_column_index(sheet, "variant"))
    return replace(sheet, cells=sheet.cells.filter(~variants.is_in(list(PROBES))))


def add_instance_columns(rows: pl.DataFrame, sheet: Sheet, source: DataFile, finder: ColumnFinder) -> pl.DataFrame:
    """Add `variant`, `source_label` and the slices to `rows`, which has one row for each row of `sheet`."""
    stored_names = ("variant", "source_label", "slices", "sample_rank", "pair_key", *SURFACE_FEATURES)
    names = [name for name in stored_names if name in sheet.header]
    stored_columns = pl.DataFrame({name: sheet.get_column(finder.claim_column_index(sheet, name)) for name in names})
    rows = rows.with_columns(stored_columns.select(pl.col("^(variant|source_label)$").replace("", None)))
    if "variant" in source.keep and rows["variant"].n_unique() == 1:
        rows = rows.with_columns(variant=pl.lit(MET))
    if MET not in rows["variant"]:
        raise FileFormatError(
            f"the file has no original pairs (variant={MET}). To evaluate another variant alone, select it with "
            "`keep: {variant: NAME}` in a dataset card."
        )
    if (datasets := sheet.get_column(get_column_index(sheet, "dataset"))).n_unique() > 1:
        rows = rows.with_columns(id=datasets + "/" + rows["id"])
    is_invalid = ~pl.struct("variant", "id").is_first_distinct() | pl.col("variant").is_null()
    if (row_numbers := rows.filter(is_invalid)[ROW_NUMBER]).len():
        raise FileFormatError(
            "the variant is empty, or an earlier row has the same variant and pair_id. Remove the row.", row_numbers[0]
        )
    if sheet.slices is not None and source.slices is None:
        slices = unpack_slices(sheet.slices.gather(rows[ROW_NUMBER] - 1))
        rows = rows.with_columns(column for column in slices if column.name not in rows)
    return rows


def split_variants(rows: pl.DataFrame) -> tuple[pl.DataFrame, dict[str, pl.DataFrame]]:
    """Return the original pairs, and the rows of each other variant by its name."""
    if "variant" not in rows:
        return rows, {}
    variants = rows.with_columns(pl.col("variant").fill_null(MET)).group_by("variant", maintain_order=True)
    frames = {name: frame for (name,), frame in variants}
    return frames.pop(MET), frames

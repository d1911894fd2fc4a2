"""Serializes a frame as CSV that is safe to open in a spreadsheet."""

import re

import polars as pl

# A spreadsheet evaluates text with this prefix as a formula, unless an apostrophe precedes it.
FORMULA_PREFIX = r"\s*[=+\-@]"


def to_csv(data: pl.DataFrame, *, for_excel: bool = False) -> bytes:
    """Serialize `data` with formulas escaped. `for_excel` adds the byte-order mark that Excel needs to read UTF-8."""
    escaped = data.with_columns(pl.col(pl.String).str.replace(f"^({FORMULA_PREFIX})", "'$1"))
    escaped = escaped.rename(lambda name: re.sub(f"^({FORMULA_PREFIX})", r"'\1", name))
    return escaped.write_csv().encode("utf-8-sig" if for_excel else "utf-8")

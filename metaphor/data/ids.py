"""Assign each pair of a dataset a unique id and a group."""

import hashlib
import logging

import polars as pl

from metaphor.data.groups import compute_connected_groups
from metaphor.data.normalization import normalize_slice_value
from metaphor.errors import UserError
from metaphor.schema import SIDES

log = logging.getLogger(__name__)

# A group of up to this many pairs is a plausible item in a dataset of any size.
_MAX_ITEM_SIZE = 8

_IGNORE_IDS_HINT = "set `columns: {id: null}` in a dataset card to number the pairs by position"


def assign_ids(rows: pl.DataFrame, dataset_name: str) -> pl.DataFrame:
    """Add `pair_id` and `group_id` to `rows`. Pairs that share a sentence, a group or an id form one group."""
    keys = [rows["group"].str.strip_chars().replace("", None)] if "group" in rows else []
    if "item" in rows:  # The pairs from one row of a file are one item.
        keys.append(rows["file"].cast(pl.String) + "/" + rows["item"].cast(pl.String))
    groups = compute_connected_groups(rows["premise"], rows["hypothesis"], *keys)
    if "id" not in rows:
        pair_ids = pl.int_range(1, rows.height + 1, eager=True).cast(pl.String)
    elif rows["id"].has_nulls():
        raise UserError(f"{dataset_name}: only some of its files have ids. Add ids to all, or {_IGNORE_IDS_HINT}.")
    elif (duplicate_ids := rows["id"].filter(rows["id"].is_duplicated())).len():
        merged_groups = compute_connected_groups(rows["premise"], rows["hypothesis"], *keys, rows["id"])
        # Confidence intervals resample whole groups, so they are uninformative if one group dominates the dataset.
        max_size = _compute_max_group_size(merged_groups)
        if max_size > max(_MAX_ITEM_SIZE, rows.height / 4, 2 * _compute_max_group_size(groups)):
            raise UserError(
                f"{dataset_name}: pairs that share an id are one group, and its ids would put {max_size:,} of "
                f"{rows.height:,} pairs in one, which leaves too few groups for confidence intervals. If the column "
                f"does not identify items, rename it, or {_IGNORE_IDS_HINT}. If it does, name it `group`."
            )
        log.warning(
            '%s: %s of %s pairs share an id, such as "%s"%s. Pairs that share an id are treated as one group.',
            *(dataset_name, f"{duplicate_ids.len():,}", f"{rows.height:,}", duplicate_ids[0][:60]),
            ", within or across its files" if rows["file"].n_unique() > 1 else "",
        )
        pair_ids, groups = _make_unique_ids(rows), merged_groups
    else:
        pair_ids = rows["id"]
    rows = rows.with_columns(pair_id=pair_ids)
    return rows.with_columns(group_id=pl.lit(f"{dataset_name}/") + pl.col("pair_id").first().over(groups))


def merge_equivalent_groups(rows: pl.DataFrame, sentence_keys: pl.DataFrame) -> pl.Series:
    """Return `group_id`, after merging the groups whose sentences or names are equal once they are normalized."""
    names = rows.select(normalize_slice_value(pl.col("^group$")).replace("", None))
    groups = compute_connected_groups(sentence_keys["premise"], sentence_keys["hypothesis"], rows["group_id"], *names)
    return rows.select(pl.col("group_id").first().over(groups)).to_series()


def _compute_max_group_size(groups: pl.Series) -> int:
    return int(groups.unique_counts().to_numpy().max())


def _make_unique_ids(rows: pl.DataFrame) -> pl.Series:
    """Append a hash of the pair's text to each duplicate id, so that ids are independent of the row order."""
    records = rows.select("id", *SIDES, is_duplicate=pl.col("id").is_duplicated()).rows()
    ids = pl.Series(
        f"{row_id}#{hashlib.sha256(f'{premise}|{hypothesis}'.encode()).hexdigest()[:8]}" if is_duplicate else row_id
        for row_id, premise, hypothesis, is_duplicate in records
    ).to_frame("id")
    occurrence = pl.int_range(1, pl.len() + 1).over("id")
    while ids.is_duplicated().any():  # Number the exact duplicates of a pair.
        ids = ids.select(id=pl.when(occurrence > 1).then(pl.format("{}#{}", "id", occurrence)).otherwise("id"))
    return ids["id"]

"""Merging of groups that differ only in the spelling of a shared sentence, as in imported or older predictions."""

import polars as pl

from metaphor.data.groups import compute_connected_groups
from metaphor.data.normalization import normalize_sentence
from metaphor.schema import MET, SIDES

_GROUP = ("dataset", "group_id")


def merge_equivalent_groups(predictions: pl.LazyFrame, instances: pl.DataFrame) -> tuple[pl.LazyFrame, pl.DataFrame]:
    """Return both tables with one `group_id` for all groups that hold different spellings of one sentence.

    The spellings are those of `met`, or of each variant in a dataset that has no `met`.
    """
    is_met = pl.col("variant") == MET
    sentences = (
        instances.filter(is_met | ~is_met.any().over("dataset"))
        .unpivot(list(SIDES), index=list(_GROUP), value_name="sentence")
        .unique([*_GROUP, "sentence"], maintain_order=True)
        .with_columns(key=normalize_sentence(pl.col("sentence")))
    )
    links = sentences.filter(pl.col("key") != "", pl.n_unique("sentence").over("dataset", "key") > 1)
    if links.is_empty():
        return predictions, instances
    keys = links.select(
        pl.struct("dataset", name).rank("dense").cast(pl.String).alias(name) for name in ("key", "group_id")
    )
    merged = (
        links.with_columns(component=compute_connected_groups(keys["key"], keys["key"], keys["group_id"]))
        .select(*_GROUP, merged_id=pl.first("group_id").over("component"))
        .unique(_GROUP)
    )

    def replace_group_ids(table: pl.LazyFrame) -> pl.LazyFrame:
        joined = table.join(merged.lazy(), on=_GROUP, how="left", maintain_order="left")
        return joined.with_columns(group_id=pl.coalesce("merged_id", "group_id")).drop("merged_id")

    return replace_group_ids(predictions), replace_group_ids(instances.lazy()).collect()

"""A plan: the definitions and instances that determine every request."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import polars as pl

from metaphor.runs.manifest import DatasetSubset, Manifest
from metaphor.schema import INSTANCES, MET

# These columns identify an instance, even after its file is edited.
INSTANCE_KEY = ("dataset", "variant", "pair_key")


@dataclass(frozen=True)
class Plan:
    manifest: Manifest = field(default_factory=Manifest)
    # Includes the `met` version of every pair. In a record, a row with a null `gold` deletes that instance.
    instances: pl.DataFrame = field(default_factory=INSTANCES.to_frame)
    samples: Mapping[str, pl.Series] = field(default_factory=dict)  # The `pair_key` values, by sample id.

    def select_instances(self, subsets: Iterable[DatasetSubset]) -> pl.DataFrame:
        """Return the instances that are in any of `subsets`."""
        key_tables = (
            self.samples[sample].to_frame("pair_key").with_columns(dataset=pl.lit(dataset), variant=pl.lit(variant))
            for dataset, variant, sample in {(subset.dataset, subset.variant, subset.sample) for subset in subsets}
        )
        keys = pl.concat(table.select(INSTANCE_KEY) for table in (self.instances.clear(), *key_tables))
        return self.instances.join(keys, on=INSTANCE_KEY, how="semi", maintain_order="left")

    def select_originals(self, subset: DatasetSubset) -> pl.DataFrame:
        """Return the `met` version of the pairs in `subset`."""
        return self.select_instances([subset.model_copy(update={"variant": MET})])


def sort_instances(instances: pl.DataFrame) -> pl.DataFrame:
    """Sort `instances` by dataset, variant and `pair_id`, with `9` before `10`."""
    pair_id = pl.col("pair_id")
    return instances.sort("dataset", pl.col("variant") != MET, "variant", pair_id.str.len_bytes(), pair_id)

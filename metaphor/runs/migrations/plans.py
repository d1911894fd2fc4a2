"""Read the plan of formats 1 and 2 from `run.json` and `instances.parquet`, and convert older instance tables."""

import json

import polars as pl

from metaphor.errors import UserError, format_error
from metaphor.runs import paths
from metaphor.runs.identity import compute_pair_keys, compute_sample_id
from metaphor.runs.manifest import RECOVERY_HINT, DatasetSubset, Manifest, validate_format_version
from metaphor.runs.migrations.models import upgrade_manifest
from metaphor.runs.plan import Plan
from metaphor.schema import INSTANCES, MET
from metaphor.storage.store import Store

_PAIR_ID = ["dataset", "pair_id"]


def load_legacy_plan(store: Store) -> Plan | None:
    """Return the plan of a directory that has no records, or None if metaphor did not write its `run.json`."""
    if not store.exists(paths.MANIFEST):
        return None
    try:
        content = json.loads(store.read_bytes(paths.MANIFEST))
        validate_format_version(content["format_version"], store.uri)
        manifest = Manifest.model_validate(upgrade_manifest(content))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        if not store.list_files("generations"):
            return None
        cause = format_error(error)[:200]
        raise UserError(f"{store.uri}/{paths.MANIFEST} is damaged ({cause}). {RECOVERY_HINT}") from error
    if manifest.format_version > 2:
        if not store.list_files("generations"):  # The directory is a copy of the results alone.
            return None
        raise UserError(f"{store.uri}/records is missing. {RECOVERY_HINT}")
    instances = _read_instances(store, manifest) if manifest.get_work_items() else INSTANCES.to_frame()
    samples: dict[str, pl.Series] = {}

    def assign_sample(item: DatasetSubset) -> DatasetSubset:
        keys = instances.filter(pl.col("sample_rank") <= item.size, dataset=item.dataset, variant=MET)["pair_key"]
        is_generated = item.variant in manifest.get_variant_kinds()
        has_pairs = is_generated or instances.filter(dataset=item.dataset, variant=item.variant).height > 0
        if not has_pairs or (item.variant == MET and len(keys) < item.size):
            raise UserError(
                f"{store.uri}/{paths.INSTANCES} lacks pairs that {paths.MANIFEST} references. {RECOVERY_HINT}"
            )
        samples[sample_id := compute_sample_id(keys)] = keys
        return item.model_copy(update={"sample": sample_id})

    return Plan(manifest.replace_work_items(map(assign_sample, manifest.get_work_items())), instances, samples)


def upgrade_instances(instances: pl.DataFrame) -> pl.DataFrame:
    """Add each column of `INSTANCES` that `instances` lacks, as nulls."""
    return pl.concat([INSTANCES.to_frame(), instances], how="diagonal")


def _read_instances(store: Store, manifest: Manifest) -> pl.DataFrame:
    try:
        stored = upgrade_instances(store.read_table(paths.INSTANCES))
    except UserError as error:
        raise UserError(f"{error} {RECOVERY_HINT}") from error
    # If `met` was never requested, it is absent, and another variant's text is a placeholder until it is loaded.
    met = stored.sort(pl.col("variant") != MET, maintain_order=True).unique(_PAIR_ID, keep="first", maintain_order=True)
    met = met.with_columns(compute_pair_keys(met), variant=pl.lit(MET))
    is_generated = pl.format("{}:{}", "dataset", "variant").is_in([item.get_label() for item in manifest.paraphrasings])
    variants = stored.remove((pl.col("variant") == MET) | is_generated)
    variants = variants.update(met.select(*_PAIR_ID, "pair_key"), on=_PAIR_ID)
    return pl.concat([met, variants]).with_columns(pl.col("slices").fill_null([]))

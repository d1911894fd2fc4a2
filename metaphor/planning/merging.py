"""Plan what a merge adds to the target run directory, and reject conflicting definitions."""

from collections.abc import Iterator, Sequence
from itertools import product

import polars as pl

from metaphor.errors import UserError
from metaphor.planning.edits import REMOVED, assign_recorded_keys, format_edits, reconcile_instances
from metaphor.runs.identity import compute_sample_id
from metaphor.runs.manifest import DatasetSubset, DefinitionKey, Manifest, diff_definitions
from metaphor.runs.plan import Plan
from metaphor.runs.replay import Replay
from metaphor.runs.run_directory import RunDirectory
from metaphor.schema import INSTANCES, MET


def plan_merge(target: RunDirectory, sources: Sequence[RunDirectory]) -> list[Plan]:
    """Return the plan to add for each of `sources`, with its pair keys mapped to those of `target`."""
    for index, source in enumerate(sources):
        for other in (target, *sources[:index]):
            if conflicts := "".join(f"\n  {conflict}" for conflict in _find_conflicts(other.plan, source.plan)):
                raise UserError(
                    f"A name is defined differently in {other.uri} (was) and {source.uri} (now):{conflicts}\n"
                    "Nothing was merged. To keep both, use `metaphor rename` in one run directory. If a dataset was "
                    "edited, repeat the command of each run on the same version of the file."
                )
    replay, plans = Replay(), []
    replay.apply_change(target.plan)
    for source in sources:
        plans.append(_remap_pair_keys(replay.build_plan(), source.plan))
        replay.apply_change(plans[-1])
    return plans


def _find_conflicts(first: Plan, second: Plan) -> Iterator[str]:
    changes = diff_definitions(_get_merge_definitions(first.manifest), _get_merge_definitions(second.manifest))
    for (kind, name), difference in changes.items():
        yield f'{kind} "{name}": {difference}'
    for dataset in first.manifest.datasets.keys() & second.manifest.datasets.keys():
        yield from _find_dataset_conflicts(first, second, dataset)
    for first_name, second_name in product(first.manifest.get_variant_kinds(), second.manifest.get_variant_kinds()):
        if first_name != second_name and first_name.casefold() == second_name.casefold():
            yield f'variants "{first_name}" and "{second_name}" differ only in case, so their files could collide'


def _find_dataset_conflicts(first: Plan, second: Plan, dataset: str) -> Iterator[str]:
    first_metadata, second_metadata = first.manifest.datasets[dataset], second.manifest.datasets[dataset]
    for plan, other_metadata in ((second, first_metadata), (first, second_metadata)):
        for work_item in plan.manifest.paraphrasings:
            if work_item.dataset == dataset and work_item.variant in other_metadata:
                yield f'variant "{work_item.variant}" of {dataset}: one is generated, and the other is read from a file'
    first_rows, second_rows = _group_by_variant(first, dataset), _group_by_variant(second, dataset)
    shared_variants = [
        variant
        for variant in first_metadata
        if variant in second_metadata and variant in first_rows and variant in second_rows
    ]
    for variant in shared_variants:
        first_variant, second_variant = first_metadata[variant], second_metadata[variant]
        if first_variant.content_sha256 != second_variant.content_sha256:
            yield (
                f'dataset "{dataset}": its content or its order differs; {variant} had {first_variant.pairs:,} pairs, '
                f"and now has {second_variant.pairs:,}"
                f"{_format_edited_pairs(first.instances.filter(dataset=dataset), second_rows)}"
            )
            return
    if "decoy" in shared_variants:
        decoys = first_rows["decoy"].join(second_rows["decoy"], on="pair_id")
        if mismatch_count := (decoys["premise"] != decoys["premise_right"]).sum():
            yield (
                f'dataset "{dataset}": {mismatch_count:,} pairs have other decoys, drawn before its file was edited. '
                "Run the probes of one run into the other run directory instead"
            )


def _get_merge_definitions(manifest: Manifest) -> dict[DefinitionKey, dict[str, object]]:
    """Return the definitions with each model's parser and corrections, which a run may change but a merge may not."""
    definitions = manifest.get_definitions()
    for name, model in manifest.models.items():
        key = ("model", name)
        definitions[key] = definitions[key] | {"parser": model.parser, "applied corrections": model.corrections}
    return definitions


def _format_edited_pairs(recorded_instances: pl.DataFrame, variants: dict[str, pl.DataFrame]) -> str:
    edits = reconcile_instances(
        variants, recorded_instances, variants, is_unchanged=False, has_source_ids=False, compare_metaphor_side=False
    ).edits
    return format_edits(edits.filter(pl.col("change") != REMOVED))  # The other run may have a smaller sample.


def _group_by_variant(plan: Plan, dataset: str) -> dict[str, pl.DataFrame]:
    groups = plan.instances.filter(dataset=dataset).group_by("variant", maintain_order=True)
    return {variant: rows for (variant,), rows in groups}


def _remap_pair_keys(target: Plan, source: Plan) -> Plan:
    """Give `source` the pair keys of `target`. Their shared datasets are identical, so pairs match by `pair_id`."""
    instance_tables, key_mappings = [INSTANCES.to_frame()], {}
    for dataset in source.manifest.datasets:
        source_variants = _group_by_variant(source, dataset)
        target_pairs = target.instances.filter(dataset=dataset, variant=MET)
        variants = assign_recorded_keys(source_variants, target_pairs, match_ids=True, fuzzy=False)
        key_mappings[dataset] = source_variants[MET]["pair_key"], variants[MET]["pair_key"]
        if not any(subset.dataset == dataset and subset.variant == MET for subset in source.manifest.iter_subsets()):
            # The source never evaluated `met`, so its text may be a placeholder.
            variants[MET] = variants[MET].join(target_pairs, on="pair_key", how="anti")
        instance_tables += variants.values()
    samples = dict(source.samples)

    def remap_sample(work_item: DatasetSubset) -> DatasetSubset:
        keys = source.samples[work_item.sample].replace_strict(*key_mappings[work_item.dataset])
        samples[sample_id := compute_sample_id(keys)] = keys
        return work_item.model_copy(update={"sample": sample_id})

    manifest = source.manifest.replace_work_items(map(remap_sample, source.manifest.get_work_items()))
    return Plan(manifest, pl.concat(instance_tables), samples)

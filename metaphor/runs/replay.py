"""Replay a run directory's records in order to compute its plan."""

from functools import cache
from typing import Any

import polars as pl

from metaphor.runs.identity import compute_sample_id
from metaphor.runs.manifest import (
    Cell,
    DatasetSubset,
    DefinitionKey,
    Manifest,
    Paraphrasing,
    diff_definitions,
    find_invalidated_definitions,
)
from metaphor.runs.plan import INSTANCE_KEY, Plan, sort_instances
from metaphor.runs.records import Change, Drop, Rename
from metaphor.schema import INSTANCES, MET, SIDES

_PAIR_KEY = ["dataset", "pair_key"]
# Each variant has its own values in these columns, and inherits the other columns from `met`.
_CONTENT_COLUMNS = (*SIDES, "gold", "source_label")

# A work item, and the ids of all samples that were requested for it.
_SampledItem = tuple[DatasetSubset, set[str]]


class Replay:
    def __init__(self) -> None:
        self._sections: dict[str, dict[str, Any]] = {"models": {}, "prompts": {}, "datasets": {}, "invocations": {}}
        self._renamed: dict[str, dict[str, str]] = {}
        self._definitions: dict[DefinitionKey, dict[str, Any]] = {}
        self._active_items: dict[object, _SampledItem] = {}
        self._dropped_items: list[_SampledItem] = []
        self._samples: dict[str, pl.Series] = {}
        # Keyed by `id`, so a table that several records share occurs once, at the position of the last.
        self._instance_tables: dict[int, pl.DataFrame] = {}

    def apply_change(self, change: Change) -> None:
        if isinstance(change, Drop):
            keys = [key for key, (item, _) in self._active_items.items() if change.is_match(item)]
            self._dropped_items += map(self._active_items.pop, keys)
        elif isinstance(change, Rename):
            self._apply_rename(change.kind, change.old, change.new)
        else:
            self._apply_plan(change)

    def build_plan(self) -> Plan:
        """Return the active work items with the latest text of their pairs. Unused definitions are omitted."""
        return self._build_plan([*self._active_items.values()])

    def build_plan_with_dropped(self) -> Plan | None:
        """Return the plan including dropped work items, or None if there are none."""
        return self._build_plan([*self._dropped_items, *self._active_items.values()]) if self._dropped_items else None

    def get_previous_texts(self) -> pl.DataFrame:
        """Return each past `premise` and `hypothesis` of an edited pair, with `premise_now` and `hypothesis_now`."""
        originals = self._concat_instances().filter(variant=MET)
        versions = originals.unique([*_PAIR_KEY, *SIDES], keep="last", maintain_order=True)
        edited = versions.filter(pl.len().over(_PAIR_KEY) > 1)
        return edited.select(*SIDES, pl.col(SIDES).last().over(_PAIR_KEY).name.suffix("_now"))

    def _build_plan(self, sampled_items: list[_SampledItem]) -> Plan:
        instances = self._concat_instances().unique(INSTANCE_KEY, keep="last").drop_nulls("gold")
        dataset_keys = {name: rows["pair_key"] for (name,), rows in instances.filter(variant=MET).group_by("dataset")}
        union_ids: dict[object, str] = {}
        samples: dict[str, pl.Series] = {}
        work_items = []
        for item, sample_ids in sampled_items:
            if (union := (item.dataset, frozenset(sample_ids))) not in union_ids:
                keys = pl.concat(self._samples[sample_id] for sample_id in sample_ids).unique()
                keys = keys.filter(keys.is_in(dataset_keys.get(item.dataset, keys.clear()).implode()))
                union_ids[union] = compute_sample_id(keys)
                samples[union_ids[union]] = keys.sort()
            if size := len(samples[union_ids[union]]):
                work_items.append(item.model_copy(update={"sample": union_ids[union], "size": size}))
        manifest = self._build_manifest(work_items)
        full_sample_ids = (variants[MET].keys for variants in manifest.datasets.values() if MET in variants)
        samples |= {sample_id: self._samples[sample_id] for sample_id in full_sample_ids if sample_id}
        originals = (item.model_copy(update={"variant": MET}) for item in work_items)
        instances = Plan(manifest, instances, samples).select_instances([*work_items, *originals])
        return Plan(manifest, _normalize_instances(instances), samples)

    def _apply_plan(self, plan: Plan) -> None:
        manifest, definitions = plan.manifest, plan.manifest.get_definitions()
        if diffs := diff_definitions(self._definitions, definitions):
            invalidated = find_invalidated_definitions(diffs.keys(), self._get_work_items())
            self._active_items = {
                key: (item, sample_ids)
                for key, (item, sample_ids) in self._active_items.items()
                if invalidated.isdisjoint(item.get_dependencies())
            }
        self._definitions |= definitions
        if plan.instances["gold"].has_nulls():
            self._remove_from_samples(plan.instances.filter(pl.col("gold").is_null(), variant=MET))
        for section in ("models", "prompts", "invocations"):
            self._sections[section] |= getattr(manifest, section)
        for name, variants in manifest.datasets.items():
            self._sections["datasets"][name] = self._sections["datasets"].get(name, {}) | variants
        for kind, names in manifest.renamed.items():
            self._renamed[kind] = self._renamed.get(kind, {}) | names
        for item in manifest.get_work_items():
            _, sample_ids = self._active_items.get(_get_item_key(item), (item, set()))
            sample_ids.add(item.sample)
            self._active_items[_get_item_key(item)] = item, sample_ids
        self._samples |= plan.samples
        self._instance_tables.pop(id(plan.instances), None)
        self._instance_tables[id(plan.instances)] = plan.instances

    def _remove_from_samples(self, removed_pairs: pl.DataFrame) -> None:
        """Remove `removed_pairs` from all samples, so that a restored pair belongs only to samples that redraw it."""

        @cache
        def filter_sample(dataset: str, sample_id: str) -> str:
            keys = self._samples[sample_id]
            keys = keys.filter(~keys.is_in(removed_pairs.filter(dataset=dataset)["pair_key"].implode()))
            self._samples[filtered_id := compute_sample_id(keys)] = keys
            return filtered_id

        for item, sample_ids in (*self._dropped_items, *self._active_items.values()):
            filtered_ids = {filter_sample(item.dataset, sample_id) for sample_id in sample_ids}
            sample_ids.clear()
            sample_ids.update(filtered_ids)

    def _apply_rename(self, kind: str, old: str, new: str) -> None:
        # Another dataset can provide its own variant under the name of a generated variant.
        generated_labels = {item.get_label() for item in self._get_work_items() if isinstance(item, Paraphrasing)}

        def rename_item(item: DatasetSubset) -> DatasetSubset:
            is_renamed = _get_name(item, kind) == old and (kind != "variant" or item.get_label() in generated_labels)
            return item.model_copy(update={kind: new}) if is_renamed else item

        active_items = [(rename_item(item), sample_ids) for item, sample_ids in self._active_items.values()]
        self._active_items = {_get_item_key(item): (item, sample_ids) for item, sample_ids in active_items}
        self._dropped_items = [
            (rename_item(item), sample_ids) for item, sample_ids in self._dropped_items if _get_name(item, kind) != new
        ]
        if kind != "variant" and old in (section := self._sections[f"{kind}s"]):
            self._sections[f"{kind}s"] = {
                new if name == old else name: definition for name, definition in section.items() if name != new
            }
        if kind == "dataset":
            rows = self._concat_instances().remove(dataset=new).with_columns(pl.col("dataset").replace(old, new))
            self._instance_tables = {id(rows): rows}
        aliases = {alias: new if name == old else name for alias, name in self._renamed.get(kind, {}).items()}
        self._renamed[kind] = {alias: name for alias, name in (aliases | {old: new}).items() if alias != new}
        self._definitions = self._build_manifest(self._get_work_items()).get_definitions()

    def _get_work_items(self) -> list[DatasetSubset]:
        return [item for item, _ in self._active_items.values()]

    def _concat_instances(self) -> pl.DataFrame:
        return pl.concat([INSTANCES.to_frame(), *self._instance_tables.values()])

    def _build_manifest(self, work_items: list[DatasetSubset]) -> Manifest:
        def get_used_definitions(kind: str) -> dict[str, Any]:
            used_names = {_get_name(item, kind) for item in work_items}
            return {name: definition for name, definition in self._sections[f"{kind}s"].items() if name in used_names}

        return Manifest(
            models=get_used_definitions("model"),
            prompts=get_used_definitions("prompt"),
            datasets=get_used_definitions("dataset"),
            invocations=self._sections["invocations"],
            renamed=self._renamed,
        ).replace_work_items(work_items)


def _get_item_key(work_item: DatasetSubset) -> object:
    return type(work_item), work_item.get_key()


def _get_name(work_item: DatasetSubset, kind: str) -> str | None:
    return getattr(work_item, kind) if isinstance(work_item, Cell) or kind in ("dataset", "variant") else None


def _normalize_instances(instances: pl.DataFrame) -> pl.DataFrame:
    """Renumber `sample_rank` from 1 in each dataset, and copy each pair's metadata from `met` to its variants."""
    metadata = instances.filter(variant=MET).sort("sample_rank", "pair_key").drop("variant", *_CONTENT_COLUMNS)
    # Concurrent runs that read different versions of a file can record two pairs with the same id.
    occurrence = pl.int_range(1, pl.len() + 1).over("dataset", "pair_id")
    metadata = metadata.with_columns(
        sample_rank=pl.int_range(1, pl.len() + 1).over("dataset"),
        pair_id=pl.when(occurrence > 1).then(pl.format("{}#{}", "pair_id", occurrence)).otherwise("pair_id"),
    )
    contents = instances.select(*INSTANCE_KEY, *_CONTENT_COLUMNS)
    return sort_instances(contents.join(metadata, on=_PAIR_KEY).select(INSTANCES.names()))

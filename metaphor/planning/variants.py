"""Load a sweep's datasets, reconcile them with the run directory, and draw each model's sample."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

import polars as pl

from metaphor.config.sweep import INTERVENTIONS, Command, Sweep
from metaphor.data.card import Card, find_cards, get_built_in_card_paths
from metaphor.data.instances import Dataset, DatasetLoader
from metaphor.errors import UserError, make_unknown_name_error
from metaphor.planning.edits import reconcile_instances
from metaphor.runs.identity import compute_sample_id
from metaphor.runs.manifest import DatasetSubset, Paraphrasing, VariantMetadata
from metaphor.runs.run_directory import RunDirectory
from metaphor.schema import LIT, MET, SIDES

log = logging.getLogger(__name__)


class VariantPlanner:
    """Tracks the variants available to a sweep: those in its datasets' files, and generated ones."""

    def __init__(self, sweep: Sweep, run_directory: RunDirectory, command: Command) -> None:
        self.datasets: dict[str, Dataset] = {}
        self.variant_records: dict[str, dict[str, VariantMetadata]] = {}  # The variants that were read from files.
        self.edits: dict[str, pl.DataFrame] = {}  # The recorded pairs of each dataset that have changed.
        self.samples: dict[str, pl.Series] = {}
        self._sweep = sweep
        self._plan = run_directory.plan
        self._plan_with_dropped = run_directory.plan_with_dropped
        self._dataset_names: dict[str, str] = {}
        self._removals: list[pl.DataFrame] = []
        # The keys of the pairs for which each variant of each dataset exists. None means every pair.
        self._available_keys: dict[str, dict[str, pl.Series | None]] = {}
        self._default_variants = {
            MET,
            LIT,
            *(run_directory.plan.manifest.get_variant_kinds() if command == "audit" else ()),
        }
        if command == "audit" and "datasets" not in sweep.model_fields_set:
            self._load_recorded_datasets()
        else:
            self._load_datasets()

    def get_dataset_name(self, card: Card) -> str:
        """Return the dataset's name in the run directory, which differs from `card.name` after a rename."""
        return self._dataset_names.get(card.name, card.name)

    def select_model_subsets(
        self, requested: Sequence[tuple[str, str]], limit: int | None, model: str, prompt: str
    ) -> list[DatasetSubset]:
        """Return the sample of each `requested` dataset and variant for `model` and `prompt`."""
        model_cells = [cell for cell in self._plan_with_dropped.manifest.cells if cell.model == model]
        prompt_cells = [cell for cell in model_cells if cell.prompt == prompt]
        return self._select_subsets(requested, limit, prompt_cells, model_cells)

    def select_audit_subsets(self, requested: Sequence[tuple[str, str]], limit: int | None) -> list[DatasetSubset]:
        return self._select_subsets(requested, limit, self._plan_with_dropped.manifest.audits)

    def _select_subsets(
        self, requested: Sequence[tuple[str, str]], limit: int | None, *preferred_groups: Sequence[DatasetSubset]
    ) -> list[DatasetSubset]:
        samples = {dataset: self._draw_sample(dataset, limit, *preferred_groups) for dataset in dict(requested)}
        return [self._build_subset(dataset, variant, samples[dataset]) for dataset, variant in requested]

    def _draw_sample(self, dataset: str, limit: int | None, *preferred_groups: Iterable[DatasetSubset]) -> pl.Series:
        """Return `limit` pair keys: those of `preferred_groups` in order, then other recorded keys, then new ones."""
        pairs = self.datasets[dataset].variants[MET].select("pair_key", "sample_rank")
        if limit is None or limit >= pairs.height:
            return pairs["pair_key"]
        sample_ids = dict.fromkeys(
            sample_id
            for group in preferred_groups
            for _, sample_id in sorted({(subset.size, subset.sample) for subset in group if subset.dataset == dataset})
        )
        preferred_keys = [self._plan_with_dropped.samples[sample_id] for sample_id in sample_ids]
        preferred_keys.append(self._plan.instances.filter(dataset=dataset, variant=MET)["pair_key"])
        is_new = (~pl.col("pair_key").is_in(keys.implode()) for keys in preferred_keys)
        return pairs.sort(*is_new, "sample_rank")["pair_key"].head(limit)

    def _build_subset(self, dataset: str, variant: str, keys: pl.Series) -> DatasetSubset:
        """Build the subset of `keys` for which `variant` exists."""
        if (available := self._available_keys[dataset][variant]) is not None:
            keys = keys.filter(keys.is_in(available.implode()))
        if not len(keys):
            raise UserError(f"{variant} of {dataset} has none of the sample's pairs. Generate it with this --limit.")
        return DatasetSubset(dataset=dataset, variant=variant, sample=self._register_sample(keys), size=len(keys))

    def _register_sample(self, keys: pl.Series) -> str:
        sample_id = compute_sample_id(keys)
        self.samples[sample_id] = keys.sort()
        return sample_id

    def add_generated_variant(self, dataset: str, variant: str, limit: int | None) -> DatasetSubset:
        """Register `variant` as generated by this sweep, and return the subset to paraphrase."""
        self._validate_variant_unused(dataset, variant)
        recorded_items = (item for item in self._plan_with_dropped.manifest.paraphrasings if item.variant == variant)
        keys = self._available_keys[dataset][variant] = self._draw_sample(dataset, limit, recorded_items)
        self._default_variants.add(variant)
        return self._build_subset(dataset, variant, keys)

    def remove_generated_variant(self, work_item: Paraphrasing) -> None:
        self._available_keys.get(work_item.dataset, {}).pop(work_item.variant, None)

    def get_requested_variants(self) -> list[tuple[str, str]]:
        """Return each (dataset, variant) to run. The default variants are `met`, `lit` and the generated ones."""
        requested_names = list(dict.fromkeys(self._sweep.variants or ()))
        for variant in requested_names:
            # The loader has already logged why a probe is missing.
            missing_datasets = [
                name for name, variants in self._available_keys.items() if variant not in (*variants, *INTERVENTIONS)
            ]
            if len(missing_datasets) == len(self._available_keys):
                raise self._make_unknown_variant_error(missing_datasets[0], variant)
            if missing_datasets:
                log.warning("There is no variant %s of %s.", variant, ", ".join(missing_datasets))
        requested = [
            (dataset, variant)
            for dataset, variants in self._available_keys.items()
            for variant in requested_names or [name for name in variants if name in self._default_variants]
            if variant in variants
        ]
        if not requested:
            raise UserError(f"No pair is eligible for {', '.join(requested_names)}, for the reasons above.")
        return requested

    def collect_instances(self, subsets: Iterable[DatasetSubset]) -> pl.DataFrame:
        """Return the current rows of `subsets` and of all recorded pairs, followed by the removals."""
        used_samples = {(subset.dataset, subset.sample) for subset in subsets}
        parts = []
        for name, dataset in self.datasets.items():
            recorded_keys = self._plan_with_dropped.instances.filter(dataset=name, variant=MET)["pair_key"]
            samples = (self.samples[sample_id] for dataset_name, sample_id in used_samples if dataset_name == name)
            keys = pl.concat([recorded_keys, *samples])
            parts += [rows.filter(pl.col("pair_key").is_in(keys.implode())) for rows in dataset.variants.values()]
        return pl.concat([*parts, *self._removals])

    def _load_datasets(self) -> None:
        manifest = self._plan.manifest
        for name in manifest.datasets.keys() & set(self._sweep.datasets) - get_built_in_card_paths().keys():
            if not Path(name).exists():
                files = ", ".join(manifest.datasets[name][MET].files)
                raise UserError(f"Give the dataset {name} by its file or its card. It was read from {files}.")
        for card in find_cards(self._sweep.datasets):
            loader = DatasetLoader(card)
            name = self._dataset_names[card.name] = self._resolve_dataset_name(loader.dataset)
            generated = [work_item for work_item in manifest.paraphrasings if work_item.dataset == name]
            self.datasets[name] = self._load_dataset(loader, name, bool(generated))
            self._available_keys[name] = dict.fromkeys(self.datasets[name].variants)
            for work_item in generated:
                self._validate_variant_unused(name, work_item.variant)
                self._available_keys[name][work_item.variant] = self._plan.samples[work_item.sample]

    def _resolve_dataset_name(self, dataset: Dataset) -> str:
        """Return the new name of a renamed `dataset`, if its file still contains most of the recorded sentences."""
        manifest = self._plan_with_dropped.manifest
        new_name = manifest.renamed.get("dataset", {}).get(dataset.name)
        if dataset.name in self._plan.manifest.datasets or new_name not in manifest.datasets:
            return dataset.name
        recorded = self._plan_with_dropped.instances.filter(dataset=new_name, variant=MET)
        current = dataset.variants[MET]
        is_same = any(2 * recorded[side].is_in(current[side].implode()).sum() > recorded.height for side in SIDES)
        return new_name if is_same else dataset.name

    def _load_dataset(self, loader: DatasetLoader, name: str, is_paraphrased: bool) -> Dataset:
        """Load the requested variants. If `met` has changed, also reload every recorded variant."""
        recorded = self._plan_with_dropped.instances.filter(dataset=name)
        recorded_metadata = self._plan_with_dropped.manifest.datasets.get(name, {}).get(MET)
        metadata = loader.dataset.describe_variant(MET)
        is_unchanged = recorded_metadata is None or recorded_metadata.content_sha256 == metadata.content_sha256
        variant_names = set(self._sweep.variants or [LIT])
        if not is_unchanged:
            variant_names.update(recorded["variant"].unique())
        dataset = loader.load_variants(variant_names)
        sample_id = self._register_sample(dataset.variants[MET]["pair_key"])
        self.variant_records[name] = {MET: metadata.model_copy(update={"keys": sample_id})} | {
            variant: dataset.describe_variant(variant) for variant in dataset.variants if variant != MET
        }
        variants = {variant: rows.with_columns(dataset=pl.lit(name)) for variant, rows in dataset.variants.items()}
        previous_keys = self._plan_with_dropped.samples.get(recorded_metadata.keys or "") if recorded_metadata else None
        reconciliation = reconcile_instances(
            variants,
            recorded,
            variants if is_unchanged else {MET, *variant_names},
            is_unchanged=is_unchanged,
            has_source_ids=dataset.has_source_ids,
            compare_metaphor_side=is_paraphrased,
            previous_keys=previous_keys,
        )
        self._removals.append(reconciliation.removals)
        self.edits[name] = reconciliation.edits.join(
            self._plan.instances.filter(dataset=name), on=["variant", "pair_key"], how="semi", maintain_order="left"
        )
        dataset.name, dataset.variants = name, reconciliation.variants
        return dataset

    def _load_recorded_datasets(self) -> None:
        for (name, variant), pairs in self._plan.instances.group_by("dataset", "variant", maintain_order=True):
            self.datasets.setdefault(name, Dataset(name)).variants[variant] = pairs
            if variant not in INTERVENTIONS:
                self._available_keys.setdefault(name, {})[variant] = pairs["pair_key"]
                self._default_variants.add(variant)
        for work_item in self._plan.manifest.paraphrasings:
            self._available_keys[work_item.dataset][work_item.variant] = self._plan.samples[work_item.sample]
        datasets_with_originals = {
            subset.dataset for subset in self._plan.manifest.iter_subsets() if subset.variant == MET
        }
        if not self._available_keys or self._available_keys.keys() - datasets_with_originals:
            raise UserError(
                "The run directory does not contain both paraphrases and their originals. Name them with --dataset."
            )

    def _make_unknown_variant_error(self, dataset: str, variant: str) -> UserError:
        known_variants = dict.fromkeys(
            name
            for loaded in self.datasets.values()
            for name in (*loaded.available_variants, *self._available_keys[loaded.name])
        )
        error = make_unknown_name_error(f"{dataset} variant", variant, known_variants)
        if datasets := [item.dataset for item in self._plan.manifest.paraphrasings if item.variant == variant]:
            return UserError(
                f"{error} The run directory has it for {', '.join(datasets)}: give the same --dataset as when it was "
                "generated."
            )
        return error

    def _validate_variant_unused(self, dataset: str, variant: str) -> None:
        if variant in self.datasets[dataset].available_variants:
            raise UserError(f'{dataset} already has a variant "{variant}". Choose another name for the paraphrases.')

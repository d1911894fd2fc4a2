"""Plan how each dataset is paraphrased, from a sweep's `paraphrases`."""

import logging
from collections.abc import Sequence

import polars as pl

from metaphor.config.sweep import ParaphraseEntry
from metaphor.data.card import find_cards
from metaphor.data.instances import Dataset
from metaphor.errors import UserError
from metaphor.planning.resolver import ModelResolver
from metaphor.planning.variants import VariantPlanner
from metaphor.runs.manifest import Paraphrasing
from metaphor.schema import MET, SIDES
from metaphor.tasks.paraphrase import select_paraphrased_sides
from metaphor.tasks.prompts.catalog import load_paraphrase_prompt

log = logging.getLogger(__name__)


def plan_paraphrasings(
    entries: Sequence[ParaphraseEntry],
    variants: VariantPlanner,
    resolver: ModelResolver,
    recorded: Sequence[Paraphrasing],
) -> tuple[Paraphrasing, ...]:
    planned: list[Paraphrasing] = []
    for entry in entries:
        prompt = load_paraphrase_prompt(entry.kind, entry.prompt)
        datasets = [dataset.name for dataset in _select_datasets(entry, variants) if _has_sentences(dataset, entry)]
        if not datasets:
            raise UserError(f"No pair has a sentence for a paraphrase of kind {entry.kind}.")
        recorded_items = sorted(
            (work_item for work_item in recorded if work_item.variant == entry.name),
            key=lambda work_item: work_item.dataset in datasets,
        )
        model = resolver.resolve_auxiliary_model(entry.to_model_entry(), "paraphrasing", recorded_items)
        if entry.seed and not model.temperature:
            log.warning("%s uses greedy decoding, so a seed changes none of its paraphrases.", entry.name)
        for dataset in datasets:
            side = entry.side
            if not variants.datasets[dataset].variants[MET]["metaphor_in"].has_nulls():  # `side` has no effect.
                side = next((work_item.side for work_item in recorded_items if work_item.dataset == dataset), side)
            work_item = Paraphrasing(
                **dict(variants.add_generated_variant(dataset, entry.name, entry.limit)),
                **entry.model_dump(include={"kind", "seed"}),
                model_name=entry.model,
                model=model,
                prompt=prompt,
                side=side,
            )
            _validate_variant_name(work_item, planned, recorded)
            planned.append(work_item)
        # A different paraphraser replaces the variant in every dataset, including those that `entry` omits.
        planned_keys = {work_item.get_key() for work_item in planned}
        identity = planned[-1].get_paraphraser_identity()
        for recorded_item in recorded_items:
            if recorded_item.get_key() not in planned_keys and recorded_item.get_paraphraser_identity() != identity:
                variants.remove_generated_variant(recorded_item)
    return tuple(planned)


def _select_datasets(entry: ParaphraseEntry, variants: VariantPlanner) -> list[Dataset]:
    """Return the datasets of `entry`, each of which is given by name or by path."""
    requested, loaded_datasets = entry.datasets or variants.datasets, variants.datasets
    names = [
        variants.get_dataset_name(card)
        for card in find_cards(name for name in requested if name not in loaded_datasets)
    ]
    if missing := [name for name in names if name not in loaded_datasets]:
        raise UserError(f"The paraphrase {entry.name} is of {missing[0]}, which is not among the sweep's `datasets`.")
    return [loaded_datasets[name] for name in dict.fromkeys([*names, *requested]) if name in loaded_datasets]


def _has_sentences(dataset: Dataset, entry: ParaphraseEntry) -> bool:
    """Return whether any pair has a sentence to paraphrase. Reject a `dataset` whose metaphor side is unknown."""
    name, pairs = dataset.name, dataset.variants[MET]
    sides = select_paraphrased_sides(pairs, entry.kind, entry.side)
    if unspecified_count := sides["premise"].null_count():
        raise UserError(
            f"{name} does not specify the metaphor's side in {unspecified_count:,} of its pairs. Give "
            "--side premise, --side hypothesis or --side both (`side:` in a sweep file)."
        )
    if entry.side and not pairs["metaphor_in"].has_nulls() and (pairs["metaphor_in"] != entry.side).any():
        log.warning("%s specifies each metaphor's side, so `side` does not apply to it.", name)
    if skipped_count := sides.filter(~pl.any_horizontal(SIDES)).height:
        log.warning(
            "%s: %s of its pairs have no sentence to paraphrase for %s.", name, f"{skipped_count:,}", entry.name
        )
    return skipped_count < pairs.height


def _validate_variant_name(
    work_item: Paraphrasing, planned: Sequence[Paraphrasing], recorded: Sequence[Paraphrasing]
) -> None:
    for other in (*recorded, *planned):
        if other.variant != work_item.variant and other.variant.lower() == work_item.variant.lower():
            raise UserError(f'The variants "{other.variant}" and "{work_item.variant}" differ only in case.')
    for other in planned:
        if other.variant == work_item.variant and (
            other.dataset == work_item.dataset
            or other.get_paraphraser_identity() != work_item.get_paraphraser_identity()
        ):
            raise UserError(
                f'Two paraphrases are named "{work_item.variant}". They may share a name only with the same model and '
                "kind, and other `datasets`."
            )

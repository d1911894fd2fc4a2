"""Caveats about particular models or datasets, which every output format repeats."""

from collections.abc import Iterator

import polars as pl

from metaphor.analysis.intervals import MIN_GROUPS
from metaphor.analysis.pairs import CELL, MAX_LOW_MASS_RATE, exclude_probes
from metaphor.analysis.pairwise import MIN_CONTRASTS
from metaphor.analysis.probes import COMPARED_VARIANTS
from metaphor.analysis.slices import IS_LANGUAGE
from metaphor.analysis.study import Study
from metaphor.reporting.narrative.masking_findings import describe_unmasked_pairs
from metaphor.reporting.narrative.notes import Caveat
from metaphor.reporting.narrative.phrases import format_unique_values
from metaphor.schema import MET, SAMPLE_DATASET

_PAIRWISE_ACCURACY_TABLES = ("accuracy", "choice", "slices", "floors", "measure_flips", "model_choices")
_MET_COMPARISON_TABLES = ("flips", "measure_flips", "average_flips", "table9", "gap", "effects", "controls")


def list_caveats(study: Study) -> list[Caveat]:
    """List the warnings that no mark conveys. The terminal, the page, the tables and the figures all use this list."""
    return [
        *_describe_truncation(study),
        *_describe_unchecked_models(study),
        *_describe_small_samples(study),
        *_describe_few_contrasts(study),
        *_describe_withheld_scores(study),
        *_describe_missing_controls(study),
        *describe_unmasked_pairs(study),
        *_describe_relabeled_variants(study),
        *_describe_language_imbalance(study),
        *_describe_demo_dataset(study),
    ]


def _describe_truncation(study: Study) -> Iterator[Caveat]:
    for (model,), cells in study.accuracy.filter(pl.col("cut_off_rate") > 0).group_by("model", maintain_order=True):
        truncated_rate, other_rate = cells.sort("cut_off_rate")["cut_off_rate", "other_unk_rate"].row(-1)
        suffix = f", and another {other_rate:.1%} were unparsed" if other_rate > 0 else ""
        text = (
            f"{model}: with {format_unique_values(cells['prompt'])}, up to {truncated_rate:.1%} of the responses were "
            f"truncated before a label{suffix}. Raise --max-tokens, or use --scoring likelihood."
        )
        yield Caveat(text, [model], cells["dataset"].unique().to_list())


def _describe_unchecked_models(study: Study) -> Iterator[Caveat]:
    if models := [name for name, model in study.manifest.models.items() if model.has_unchecked_prompts]:
        text = (
            f"An earlier release ran {', '.join(models)}. It sent some models incorrect prompts, and scored text that "
            "they could not encode. Run the command again to check: only an affected model is run again."
        )
        yield Caveat(text, models)


def _describe_small_samples(study: Study) -> Iterator[Caveat]:
    samples = (
        exclude_probes(study.pairs)
        .group_by(CELL, maintain_order=True)
        .agg(is_small=pl.n_unique("group_id") < MIN_GROUPS)
        .group_by("dataset", maintain_order=True)
        .agg(models=pl.col("model").filter("is_small").unique(maintain_order=True), all_small=pl.col("is_small").all())
        .filter(pl.col("models").list.len() > 0)
        .group_by("models", "all_small", maintain_order=True)
        .agg("dataset")
    )
    for models, all_small, datasets in samples.rows():
        sample = ", ".join(datasets) if all_small else f"a sample of {', '.join(datasets)} that {', '.join(models)} ran"
        text = (
            f"There are under {MIN_GROUPS} independent groups of pairs in {sample}. Confidence intervals are very "
            "wide, and only the majority baseline is computed. The true best baseline may be much higher."
        )
        yield Caveat(text, () if all_small else models, datasets)


def _describe_few_contrasts(study: Study) -> Iterator[Caveat]:
    cells = study.accuracy.filter(pl.col("contrasts").is_between(1, MIN_CONTRASTS, closed="left"))
    scored_cells = cells.join(study.pairs.drop_nulls("score"), on=CELL, how="semi", maintain_order="left")
    if datasets := scored_cells["dataset"].unique(maintain_order=True).to_list():
        text = f"Pairwise accuracy is n/a where there are under {MIN_CONTRASTS} contrasts, as in {', '.join(datasets)}."
        yield Caveat(text, datasets=datasets, tables=_PAIRWISE_ACCURACY_TABLES)


def _describe_withheld_scores(study: Study) -> Iterator[Caveat]:
    withheld = study.pairs.filter(pl.col("low_mass_rate") > MAX_LOW_MASS_RATE).select("model", "prompt")
    for (model,), pairs in withheld.group_by("model", maintain_order=True):
        text = (
            f"{model}: with {format_unique_values(pairs['prompt'])}, argmax and pairwise accuracy are n/a where over "
            f"{MAX_LOW_MASS_RATE:.0%} of the responses have no usable probabilities for the labels."
        )
        yield Caveat(text, [model], tables=_PAIRWISE_ACCURACY_TABLES)


def _describe_missing_controls(study: Study) -> Iterator[Caveat]:
    variants = set(study.accuracy["variant"])
    for probe, (variant, *controls) in COMPARED_VARIANTS.items():
        for control in controls:
            if variant in variants and control not in variants:
                text = f"The {probe} probe compares {variant} with {control}. Add --variant {control} to get it."
                yield Caveat(text, tables=["probes"])


def _describe_relabeled_variants(study: Study) -> Iterator[Caveat]:
    for dataset, variant in study.relabeled_variants.rows():
        text = f"{dataset}: {variant} has its own gold labels, so the comparisons with {MET} leave it out."
        yield Caveat(text, datasets=[dataset], tables=_MET_COMPARISON_TABLES)


def _describe_language_imbalance(study: Study) -> Iterator[Caveat]:
    language_members = study.slice_members.filter(IS_LANGUAGE, variant=MET)
    for (dataset, _), members in language_members.group_by("dataset", "slice", maintain_order=True):
        sizes = members["value"].value_counts()["count"].sort()
        if sizes[0] != sizes[-1]:
            text = (
                f"{dataset}: its {len(sizes)} languages have {sizes[0]:,} to {sizes[-1]:,} pairs, so the larger ones "
                "weigh more in its scores. The slices table has each language, and their unweighted average."
            )
            yield Caveat(text, datasets=[dataset])


def _describe_demo_dataset(study: Study) -> Iterator[Caveat]:
    if SAMPLE_DATASET in study.accuracy["dataset"]:
        text = f"The {SAMPLE_DATASET} dataset is model-written and model-labelled: a demonstration, not a benchmark."
        yield Caveat(text, datasets=[SAMPLE_DATASET])

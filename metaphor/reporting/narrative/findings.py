"""The findings about each model. A difference is claimed only if its corrected test or confidence interval supports it.

Every topic takes its rows from `get_usable_rows`, which drops those with a mark that blocks findings, and appends
`format_marks_note`, which explains the remaining marks.
"""

from collections.abc import Iterator

import polars as pl

from metaphor.analysis.intervals import average_over_datasets
from metaphor.analysis.label_order import exclude_swapped_prompts
from metaphor.analysis.marks import IS_USABLE, find_marks
from metaphor.analysis.pairs import exclude_demo_dataset, exclude_probes
from metaphor.analysis.slices import IS_LANGUAGE
from metaphor.analysis.study import Study
from metaphor.reporting.columns import MEASURE_NAMES, format_number
from metaphor.reporting.narrative import experiment_findings, masking_findings, probability_findings, surface_findings
from metaphor.reporting.narrative.phrases import (
    MET_DIRECTIONS,
    describe_constant_predictors,
    describe_tests,
    format_case_count,
    format_cell_keys,
    format_marks_note,
    format_percent_with_interval,
    format_prompt_suffix,
    format_range,
    get_informative_rows,
    get_main_variant,
    get_usable_rows,
)
from metaphor.schema import AVERAGE, LIT, MET, POOLED

# For each regression term: the sentence's subject, the phrases for each sign, and the null result.
_TERM_PHRASES = {
    "literal": (
        f"Controlling for overlap and length, {LIT} is",
        (f"harder than {MET}", f"easier than {MET}"),
        f"Controlling for overlap and length, {LIT} is not significantly harder or easier than {MET}",
    ),
    "overlap:gold": (
        "Higher Levenshtein overlap is associated with answering",
        ("“not entailed”", "“entailed”"),
        "There is no significant overlap bias",
    ),
    "length": ("Longer pairs are", ("harder", "easier"), "Length has no significant association with accuracy"),
}


def build_findings(study: Study) -> dict[str, list[str]]:
    """Return the sentences about each model, keyed by its name."""
    describers = (
        _describe_constant_predictions,
        _describe_excluded_scores,
        _describe_accuracy,
        probability_findings.describe_pairwise_accuracy,
        _describe_unparsed_answers,
        probability_findings.describe_accuracy_shortfall,
        surface_findings.describe_calibrated_accuracy,
        surface_findings.describe_matched_accuracy,
        surface_findings.describe_heuristics,
        _describe_languages,
        masking_findings.describe_masking,
        experiment_findings.describe_probes,
        experiment_findings.describe_option_order,
        _describe_seed_variation,
        _describe_flips,
        probability_findings.describe_paraphrase_effects,
        _describe_controls,
        _describe_passing_pairs,
        _describe_surface_effects,
    )
    return {
        model: [sentence for describe_topic in describers for sentence in describe_topic(study, model)]
        for model in study.accuracy["model"].unique(maintain_order=True)
    }


def _describe_constant_predictions(study: Study, model: str) -> Iterator[str]:
    for sentence in describe_constant_predictors(study.accuracy.filter(model=model)):
        yield f"{sentence} No finding treats that as robustness."


def _describe_excluded_scores(study: Study, model: str) -> Iterator[str]:
    cells = study.accuracy.filter(model=model)
    if not cells["n"].sum():
        yield "It has no predictions, so nothing can be estimated."
    for (marks,), excluded in cells.filter(~IS_USABLE).group_by("marks", maintain_order=True):
        yield (
            f"No finding on accuracy uses {excluded.height} of its {cells.height} scores "
            f"({format_cell_keys(excluded)}), which are marked {marks} in the tables. "
            + " ".join(mark.description for mark in find_marks([marks]))
        )


def _describe_accuracy(study: Study, model: str) -> Iterator[str]:
    scores = exclude_demo_dataset(exclude_probes(study.accuracy).drop_nulls("accuracy"))
    if (scores := exclude_swapped_prompts(get_usable_rows(scores, model))).is_empty():
        return
    variant = get_main_variant(scores)
    averages = average_over_datasets(scores.filter(variant=variant), ["prompt"], "accuracy")
    averages = averages.filter(pl.col("datasets") == pl.col("datasets").get(pl.col("n").arg_max())).sort("accuracy")
    worst, best = (
        format_percent_with_interval(row, "accuracy", "ci") + format_prompt_suffix(row["prompt"])
        for row in (averages.row(0, named=True), averages.row(-1, named=True))
    )
    datasets = averages["datasets"][0]
    scope = f"averaged over {datasets}" if ", " in datasets else f"in {datasets}"
    result = f"ranges from {worst} to {best}" if averages.height > 1 else f"is {best}"
    yield f"Accuracy on {variant}, {scope}, {result}.{format_marks_note(averages)}"
    cells = exclude_swapped_prompts(get_usable_rows(study.accuracy_with_baselines, model).drop_nulls("accuracy"))
    cells = cells.filter(variant=variant)
    matches = cells.filter(pl.col("ci_low") > pl.col("floor_high"))
    case_count = format_case_count(matches, cells) if matches.height else "no case"
    yield (
        f"Its confidence interval lies above those of the majority, surface and partial-input baselines in "
        f"{case_count}.{format_marks_note(cells)}"
    )


def _describe_unparsed_answers(study: Study, model: str) -> Iterator[str]:
    if (rows := study.unparsed_answers.filter(model=model)).height:
        yield (
            f"With {', '.join(rows['prompt'])}, up to {rows['unk_rate'].sort()[-1]:.0%} of its responses on a dataset "
            "are unparsed, so those scores measure format and not understanding. Under a prompt that asks for the "
            "label alone, --scoring likelihood needs no format."
        )


def _describe_languages(study: Study, model: str) -> Iterator[str]:
    slices = get_usable_rows(study.slices, model).filter(IS_LANGUAGE, variant=MET)
    slices = slices.filter((pl.col("value") == AVERAGE).any().over("prompt", "dataset", "slice"))
    for (dataset,), dataset_slices in slices.group_by("dataset", maintain_order=True):
        rows = dataset_slices.filter(pl.struct("prompt", "slice").rle_id() == 0)
        measure = "accuracy" if rows["accuracy"].count() else "choice"
        if (average := rows.filter(value=AVERAGE)[measure][0]) is None:
            continue
        scores = rows.filter(pl.col("value") != AVERAGE).sort(measure)
        yield (
            f"In {dataset}{format_prompt_suffix(rows['prompt'][0])}, {MEASURE_NAMES[measure]} is "
            f"{format_range(scores[measure])}% depending on the language, lowest in {scores['value'][0]} and highest "
            f"in {scores['value'][-1]}. The macro average is {format_number(average)}%.{format_marks_note(rows)}"
        )


def _describe_flips(study: Study, model: str) -> Iterator[str]:
    if model not in study.measure_flips["model"] and study.relabeled_variants.is_empty():
        yield f"No pair was answered on both {MET} and a paraphrase, so the effect of paraphrasing cannot be estimated."
    for (variant,), tests in get_informative_rows(study.flips, model).group_by("variant", maintain_order=True):
        yield describe_tests(
            tests.rename({"difference": "estimate"}),
            f"On {variant}, accuracy is",
            MET_DIRECTIONS,
            f"Accuracy on {variant} does not differ significantly from {MET}",
        )


def _describe_seed_variation(study: Study, model: str) -> Iterator[str]:
    if (cells := get_informative_rows(study.seed_variation, model)).height:
        max_range = cells.select((pl.col("highest") - pl.col("lowest")).max()).item()
        flip_rate = cells.select(pl.sum("flips") / pl.sum("n")).item()
        yield (
            f"From sampling alone, {format_number(flip_rate)}% of pairs flip between correct and incorrect from one "
            f"seed to another, and accuracy varies by up to {format_number(max_range)} points."
            + format_marks_note(cells)
        )


def _describe_controls(study: Study, model: str) -> Iterator[str]:
    rows = get_informative_rows(study.controls, model)
    for (variant, control), tests in rows.group_by("variant", "control", maintain_order=True):
        gap, rewording = (format_number(mean) for mean in tests.select(pl.mean("gap", "rewording")).row(0))
        residual = describe_tests(
            tests.rename({"rest": "estimate", "rest_p_holm": "p_holm", "rest_detectable": "detectable"}),
            f"Beyond that, {variant} is",
            ("harder", "easier"),
            "The two do not differ significantly",
        )
        yield (
            f"On average {variant} changes accuracy by {gap} points, and rewording alone ({control}) by {rewording}. "
            + residual
        )


def _describe_passing_pairs(study: Study, model: str) -> Iterator[str]:
    passing_flips = get_informative_rows(study.passing_flips, model).filter(pairs="pass")
    audited_flips = study.flips.filter(model=model).join(study.flag_rates, on=["dataset", "variant"], how="semi")
    for variant in audited_flips["variant"].unique().sort():
        passes = study.audit.filter(variant=variant)["passes"]
        text = f"The audit (model-labelled) passes {passes.sum():,} of {len(passes):,} pairs of {variant}."
        if (tests := passing_flips.filter(variant=variant)).height:
            text += " " + describe_tests(
                tests.rename({"difference": "estimate"}),
                "On those, accuracy is",
                MET_DIRECTIONS,
                f"On those, accuracy does not differ significantly from {MET}",
            )
        yield text


def _describe_surface_effects(study: Study, model: str) -> Iterator[str]:
    # The pooled fit is only in the table: one large dataset can give it a sign that the others do not share.
    fits = get_informative_rows(study.effects, model).filter(pl.col("dataset") != POOLED)
    for term, phrases in _TERM_PHRASES.items():
        rows = get_informative_rows(study.overlap_bias, model) if term == "overlap:gold" else fits.filter(term=term)
        if (tests := rows.drop_nulls("estimate")).height:
            yield describe_tests(tests, *phrases)
    cases = fits.filter(term="literal")
    for (note,), failures in cases.filter(pl.col("estimate").is_null()).group_by("note", maintain_order=True):
        yield f"The effects of overlap and length cannot be estimated in {format_case_count(failures, cases)}: {note}."

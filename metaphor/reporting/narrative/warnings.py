"""Warnings about the validity of the results, for the terminal and for the top of the page."""

from collections.abc import Iterator

import polars as pl

from metaphor.analysis.marks import ERRORS, LOST_TEXT, MANY_ERRORS, MANY_UNPARSED, MUCH_LOST_TEXT, find_marks
from metaphor.analysis.pairs import exclude_probes
from metaphor.analysis.study import Study
from metaphor.data.duplicates import count_duplicates
from metaphor.reporting.narrative.caveats import list_caveats
from metaphor.reporting.narrative.notes import get_name_notes
from metaphor.schema import LIT, MET

_MAX_LISTED_ERRORS = 3
_MAX_EXAMPLE_LENGTH = 60


def list_terminal_notes(study: Study) -> Iterator[str]:
    """Yield the lines below the accuracy tables: the measures, each mark with its causes, and the caveats."""
    yield from _define_measures(study)
    yield from get_name_notes(study.accuracy)
    marks = find_marks(study.accuracy["marks", "likelier_marks", "choice_marks"].unpivot()["value"])
    # A mark and its doubled form have the same causes, which are listed once, under the more severe one.
    error_mark = MANY_ERRORS if MANY_ERRORS in marks else ERRORS
    lost_text_mark = MUCH_LOST_TEXT if MUCH_LOST_TEXT in marks else LOST_TEXT
    describers = {
        MANY_UNPARSED.symbol: _describe_unparsed_answers,
        error_mark.symbol: _describe_errors,
        lost_text_mark.symbol: _describe_lost_text,
    }
    for mark in marks:
        yield f"{mark.symbol} {mark.description}"
        if mark.symbol in describers:
            yield from (f"  {line}" for line in describers[mark.symbol](study))
    yield from (caveat.text for caveat in list_caveats(study))


def list_page_warnings(study: Study) -> Iterator[str]:
    yield from (caveat.text for caveat in list_caveats(study))
    for (model,), errors in study.errors.group_by("model", maintain_order=True):
        yield (
            f"{model}: {errors['rows'].sum():,} rows have no response and are excluded from every metric. "
            f"The most frequent cause: {errors['error'][0]}"
        )
    yield from _describe_lost_text(study)
    yield from _describe_data_quality(study)
    yield from _describe_partial_samples(study)
    for dataset, variant in study.lit_substitutes.items():
        yield f"This run has no {LIT} for {dataset}, so {variant} replaces it in the effects of overlap and length."


def _define_measures(study: Study) -> Iterator[str]:
    if study.accuracy["likelier"].count():
        yield "argmax accuracy: the accuracy of the label with the higher probability, whatever was generated."
    if study.accuracy["choice"].count():
        yield "pairwise accuracy: how often the entailed one of two pairs with one premise scores higher. Chance is 50."
    if datasets := study.accuracy.filter(shared="hypothesis")["dataset"].unique().sort().to_list():
        yield f"  The two pairs share a hypothesis instead in {', '.join(datasets)}."


def _describe_data_quality(study: Study) -> Iterator[str]:
    for (dataset,), pairs in study.instances.filter(variant=MET).group_by("dataset", maintain_order=True):
        if duplicates := count_duplicates(pairs).format_summary():
            yield f"{dataset}: {duplicates} Every copy is scored."
        if count := (pairs["metaphor_in"] == "neither").sum():
            yield f"{dataset}: {count:,} of its {pairs.height:,} pairs have no figure of speech, and are scored too."


def _describe_partial_samples(study: Study) -> Iterator[str]:
    is_partial = pl.col("n") < pl.col("total")
    if study.accuracy["model"].n_unique() > 1:
        totals = study.surface.select("dataset", "variant", total="n")
        cells = exclude_probes(study.accuracy).join(totals, on=["dataset", "variant"], maintain_order="left")
        for model in cells.filter(pl.col("n") > 0, is_partial)["model"].unique(maintain_order=True):
            yield f"{model} was scored on only some of the run's pairs. Compare it by the paired tables."
    met_totals = study.surface.filter(variant=MET).select("dataset", total="n")
    variants = exclude_probes(study.surface).join(met_totals, on="dataset", maintain_order="left").filter(is_partial)
    for dataset, variant, count, total in variants["dataset", "variant", "n", "total"].rows():
        yield f"{dataset}: {variant} has {count:,} of the {total:,} pairs of {MET}. Compare them by the paired tables."


def _describe_unparsed_answers(study: Study) -> Iterator[str]:
    for model, prompt, rate, examples in study.unparsed_answers.rows():
        suffix = f", such as {', '.join(repr(text[:_MAX_EXAMPLE_LENGTH]) for text in examples)}" if examples else ""
        yield f"{model}, {prompt}: up to {rate:.0%} unparsed{suffix}"
    yield "These scores measure format and not understanding."


def _describe_errors(study: Study) -> Iterator[str]:
    for (model,), errors in study.errors.group_by("model", maintain_order=True):
        for error, row_count in errors.head(_MAX_LISTED_ERRORS)["error", "rows"].rows():
            yield f"{model}: {row_count:,} × {error}"
        if errors.height > _MAX_LISTED_ERRORS:
            yield f"{model}: {errors['rows'][_MAX_LISTED_ERRORS:].sum():,} × other errors"
    if study.errors["too_long"].any():
        yield "Where a prompt is too long, shorten it, lower --max-tokens, or use a model with a longer context."
    if not (is_permanent := study.errors["is_permanent"]).all():
        exception = ", except those that are too long or that the tokenizer cannot encode" if is_permanent.any() else ""
        yield f"Run the command again to retry them{exception}."


def _describe_lost_text(study: Study) -> Iterator[str]:
    for model, dataset, lost_count, pair_count, unscored_count in study.lost_text.rows():
        suffix = f", and {unscored_count:,} of those are not scored" if unscored_count else ""
        pairs = f"{lost_count:,} of the {pair_count:,} pairs of {dataset}"
        yield f"{model} cannot encode some of the text in {pairs}{suffix}."

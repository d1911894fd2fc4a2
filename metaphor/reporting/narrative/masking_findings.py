"""Findings from masking: how much of a score survives without the metaphor, and which pairs had no mask."""

from collections.abc import Iterator

import polars as pl

from metaphor.analysis.marks import IS_CONSTANT, IS_USABLE
from metaphor.analysis.pairs import CASE
from metaphor.analysis.study import Study
from metaphor.config.sweep import MASKED
from metaphor.reporting.columns import MEASURE_NAMES, Row, format_interval, format_number, is_significant
from metaphor.reporting.narrative.notes import Caveat
from metaphor.reporting.narrative.phrases import (
    describe_detectable_effect,
    describe_tests,
    format_case_count,
    format_marks_note,
    format_percent_with_interval,
    format_prompt_suffix,
    format_range,
    format_unique_values,
)
from metaphor.schema import MET

MASKING_METHOD = (
    "To test whether a score needs the metaphor, we replace each metaphorical word with a blank (masked), and compare "
    "the score with that for as many other content words of the same sentence (masked-control). We report the share of "
    "the score above chance that survives masking, with a clustered Fieller interval."
)


def describe_masking(study: Study, model: str) -> Iterator[str]:
    return describe_masking_effects(study.masking.filter(model=model), has_model_names=False)


def describe_masking_effects(masking: pl.DataFrame, *, has_model_names: bool) -> Iterator[str]:
    """Yield a finding for each dataset and measure. A case uses pairwise accuracy if it has it, and else accuracy."""
    rows = masking.filter(IS_USABLE, ~IS_CONSTANT).filter(pl.col("measure") == pl.col("measure").last().over(CASE))
    for (dataset, measure), tests in rows.group_by("dataset", "measure", maintain_order=True):
        if tests.height == 1:
            row = tests.row(0, named=True)
            subject = f"{row['model']}'s" if has_model_names else "its"
            opening = f"In {dataset}{format_prompt_suffix(row['prompt'])}, {subject} {MEASURE_NAMES[measure]}"
            yield f"{opening} {_describe_case(row)}{describe_detectable_effect(tests)}{format_marks_note(tests)}"
        else:
            yield f"In {dataset}, {_describe_cases(tests, MEASURE_NAMES[measure])}"


def _describe_case(row: Row) -> str:
    text = f"is {format_number(row['met'])}% with the metaphor and {format_number(row['masked'])}% with it masked"
    if row["retained"] is None:
        text += ". The unmasked score is not significantly above chance, so no retained share is estimated."
    else:
        text += f": {format_percent_with_interval(row, 'retained', 'retained')} of its margin over chance is retained."
    difference = f"{format_number(row['estimate'])} points {format_interval(row['ci_low'], row['ci_high'])}"
    verdict = "significant" if is_significant(row["p_holm"]) else "not significant"
    return (
        f"{text} With other words masked it is {format_number(row['control'])}%, so the effect of the metaphor's mask "
        f"is {difference}, which is {verdict}."
    )


def _describe_cases(tests: pl.DataFrame, measure_name: str) -> str:
    if (estimated := tests.drop_nulls("retained")).height:
        text = (
            f"{format_range(estimated['retained'])}% of the {measure_name} above chance is retained with the metaphor "
            f"masked, in the {format_case_count(estimated, tests)} significantly above chance without a mask."
        )
    else:
        text = f"unmasked {measure_name} is not significantly above chance, so no retained share is estimated."
    comparison = describe_tests(
        tests,
        "Compared with masking other words, masking the metaphor",
        ("lowers the score by {} points", "raises the score by {} points"),
        "Masking the metaphor does not differ significantly from masking other words",
    )
    return f"{text} {comparison}"


def describe_unmasked_pairs(study: Study) -> Iterator[Caveat]:
    """Count the pairs and datasets that masking leaves out, in a run that has masks."""
    if MASKED not in study.accuracy["variant"]:
        return
    variant = pl.col("variant")
    counts = study.instances.group_by("dataset", maintain_order=True).agg(
        masked=(variant == MASKED).sum(), total=(variant == MET).sum()
    )
    counts = counts.filter(pl.col("masked") < pl.col("total"))
    for dataset, masked_count, pair_count in counts.filter(pl.col("masked") > 0).rows():
        text = (
            f"{dataset}: masking uses {masked_count:,} of the {pair_count:,} pairs of {MET}. The others have no mask."
        )
        yield Caveat(text, datasets=[dataset], tables=["masking"])
    if (omitted := counts.filter(masked=0)).height:
        datasets, pair_count = format_unique_values(omitted["dataset"]), omitted["total"].sum()
        text = f"Masking leaves out {datasets}: none of those {pair_count:,} pairs was masked."
        yield Caveat(text, tables=["masking"])

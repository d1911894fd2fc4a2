"""Findings on the accuracy that remains after controlling for surface features and for label bias."""

from collections.abc import Iterator

import polars as pl

from metaphor.analysis.label_order import exclude_swapped_prompts
from metaphor.analysis.marks import IS_CONSTANT
from metaphor.analysis.matching import ALIGNED, MISLEADING
from metaphor.analysis.pairs import CELL, exclude_demo_dataset, exclude_probes
from metaphor.analysis.study import Study
from metaphor.reporting.narrative.phrases import (
    format_case_count,
    format_marks_note,
    format_range,
    get_main_variant,
    get_usable_rows,
)


def describe_matched_accuracy(study: Study, model: str) -> Iterator[str]:
    if (cells := _get_main_rows(study.adjusted_accuracy, model, "matched")).height:
        cells = cells.join(study.diagnostics.select(*CELL, "balanced"), on=CELL, maintain_order="left")
        matches = cells.filter(pl.col("matched_low") > 0.5)
        yield (
            f"Matching on overlap and length changes balanced accuracy on {cells['variant'][0]} by "
            f"{format_range(cells['matched'] - cells['balanced'])} points. It is then {format_range(cells['matched'])}"
            f"%, with a confidence interval above 50% in {_format_count(matches, cells)}.{format_marks_note(cells)}"
        )


def describe_heuristics(study: Study, model: str) -> Iterator[str]:
    rows = _get_main_rows(study.heuristics, model, "accuracy").filter(~IS_CONSTANT)
    cells = rows.filter(subset=ALIGNED).join(rows.filter(subset=MISLEADING), on=CELL, maintain_order="left")
    if cells.height:
        matches = cells.filter(pl.col("ci_low") > pl.col("ci_high_right"))
        yield (
            f"Accuracy is {format_range(cells['accuracy'])}% where the surface baseline is correct, and "
            f"{format_range(cells['accuracy_right'])}% where it is incorrect. The first confidence interval lies above "
            f"the second in {_format_count(matches, cells)}.{format_marks_note(cells)}"
        )


def describe_calibrated_accuracy(study: Study, model: str) -> Iterator[str]:
    cells = _get_main_rows(study.adjusted_accuracy.with_columns(marks="calibrated_marks"), model, "calibrated")
    if cells.height:
        changes = (cells["calibrated"] - cells["likelier"]).drop_nulls()
        comparison = f", a change of {format_range(changes)} points from argmax accuracy" if len(changes) else ""
        yield (
            f"With its threshold calibrated to the gold label rate, accuracy on {cells['variant'][0]} is "
            f"{format_range(cells['calibrated'])}%{comparison}.{format_marks_note(cells)}"
        )


def _get_main_rows(table: pl.DataFrame, model: str, column: str) -> pl.DataFrame:
    """Return the usable rows of `model` on its main variant that have a value in `column`."""
    rows = exclude_demo_dataset(exclude_probes(table.filter(model=model)).drop_nulls(column))
    rows = exclude_swapped_prompts(get_usable_rows(rows, model))
    return rows.filter(variant=get_main_variant(rows))


def _format_count(matches: pl.DataFrame, cells: pl.DataFrame) -> str:
    return format_case_count(matches, cells) if matches.height else "no case"

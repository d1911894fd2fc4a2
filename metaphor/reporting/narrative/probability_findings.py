"""Findings on pairwise and argmax accuracy, which use the label probabilities and not the generated answers."""

from collections.abc import Iterator

import polars as pl
from scipy.special import ndtri

from metaphor.analysis.intervals import ALPHA, QUANTILE
from metaphor.analysis.label_order import exclude_swapped_prompts
from metaphor.analysis.marks import IS_USABLE
from metaphor.analysis.pairs import CELL
from metaphor.analysis.study import Study
from metaphor.reporting.columns import MEASURE_NAMES, Row, format_number
from metaphor.reporting.narrative.phrases import (
    MET_DIRECTIONS,
    describe_tests,
    format_case_count,
    format_marks_note,
    format_percent_with_interval,
    format_prompt_suffix,
    format_range,
    get_informative_rows,
    get_main_variant,
)
from metaphor.schema import MET

# Label bias is reported if a label's predicted rate exceeds its gold rate by more than this.
_LABEL_BIAS_THRESHOLD = 0.2


def describe_pairwise_accuracy(study: Study, model: str) -> Iterator[str]:
    if (cells := _get_main_cells(study, model).drop_nulls("choice")).height:
        matches = cells.filter(pl.col("choice_low") > pl.col("choice_floor_high").clip(0.5))
        case_count = format_case_count(matches, cells) if matches.height else "no case"
        yield (
            f"Pairwise accuracy on {cells['variant'][0]} is {format_range(cells['choice'])}%, where chance is 50%. Its "
            f"confidence interval lies above those of all baselines in {case_count}.{format_marks_note(cells)}"
        )


def describe_accuracy_shortfall(study: Study, model: str) -> Iterator[str]:
    """Report the cases where `model` ranks pairs above chance, but its format or label bias keeps its accuracy low."""
    diagnostics = study.diagnostics.select(*CELL, "likelier_bias", "auc", "auc_low")
    cells = _get_main_cells(study, model).join(diagnostics, on=CELL, maintain_order="left")
    cells = cells.drop_nulls(["accuracy", "auc"]).filter(pl.col("constant_label").is_null())
    if cells.is_empty():
        return
    # One claim covers all of the model's cases, so the confidence interval gets a Bonferroni correction.
    interval_scale = ndtri(1 - ALPHA / 2 / cells.height) / ndtri(QUANTILE)
    score, score_low = pl.coalesce("choice", "auc"), pl.coalesce("choice_low", "auc_low")
    exceeds_accuracy = score - interval_scale * (score - score_low) > pl.max_horizontal("ci_high", 0.5)
    has_label_bias = (pl.col("likelier_bias").abs() > _LABEL_BIAS_THRESHOLD) & (score_low > pl.col("likelier_high"))
    for cause, condition, describe_example in (
        ("Answer format", pl.col("has_format_marks"), _describe_format_example),
        ("Label bias", has_label_bias, _describe_bias_example),
    ):
        if (matches := cells.filter(exceeds_accuracy, condition)).height:
            row = matches.sort(score - pl.col("accuracy")).row(-1, named=True)
            yield (
                f"{cause} masks its ability to discriminate in {format_case_count(matches, cells)}. In "
                f"{row['dataset']}{format_prompt_suffix(row['prompt'])}, {describe_example(row)}, yet "
                f"{_describe_discrimination(row)}.{format_marks_note(matches)}"
            )


def describe_paraphrase_effects(study: Study, model: str) -> Iterator[str]:
    shared_sides = study.accuracy.select("dataset", "shared").unique()
    tests = get_informative_rows(study.measure_flips, model).rename({"difference": "estimate"})
    # If argmax accuracy always equals accuracy, its test duplicates that of accuracy.
    is_argmax_distinct = study.accuracy.filter(pl.col("likelier") != pl.col("accuracy"), model=model).height > 0
    tests_by_measure = {
        MEASURE_NAMES["likelier"]: tests.filter(is_argmax_distinct, measure="likelier"),
        MEASURE_NAMES["choice"]: tests.join(shared_sides, on=["dataset", "shared"], how="semi", maintain_order="left"),
    }
    for measure_name, measure_tests in tests_by_measure.items():
        for (variant,), variant_tests in measure_tests.group_by("variant", maintain_order=True):
            subject = f"On {variant}, {measure_name}"
            null_result = f"{subject} shows no significant change from {MET}"
            yield describe_tests(variant_tests, f"{subject} is", MET_DIRECTIONS, null_result)


def _get_main_cells(study: Study, model: str) -> pl.DataFrame:
    """Return the cells of `model` on its main variant that have usable probabilities, with only those marks."""
    cells = exclude_swapped_prompts(study.accuracy_with_baselines.filter(model=model))
    cells = cells.with_columns(marks="choice_marks", has_format_marks=~IS_USABLE).filter(IS_USABLE)
    return cells.filter(variant=get_main_variant(cells))


def _describe_format_example(row: Row) -> str:
    argmax_accuracy = format_percent_with_interval(row, "likelier", "likelier")
    return f"its accuracy is {format_number(row['accuracy'])}% and its argmax accuracy {argmax_accuracy}"


def _describe_bias_example(row: Row) -> str:
    label = "entailed" if row["likelier_bias"] > 0 else "not entailed"
    return (
        f"“{label}” is its argmax label {format_number(abs(row['likelier_bias']))} points more often than the gold "
        f"label, so its argmax accuracy is {format_number(row['likelier'])}%"
    )


def _describe_discrimination(row: Row) -> str:
    if row["choice"] is None:
        return f"its AUC is {format_number(row['auc'])}%"
    return f"its pairwise accuracy is {format_percent_with_interval(row, 'choice', 'choice')}"

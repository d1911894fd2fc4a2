"""Phrases shared by the summary and the findings, and the filters for the rows that a finding may use."""

from collections.abc import Iterable, Iterator

import polars as pl

from metaphor.analysis.intervals import IS_SIGNIFICANT
from metaphor.analysis.marks import IS_CONSTANT, IS_USABLE, explain_marks
from metaphor.analysis.pairs import exclude_probes
from metaphor.reporting.columns import Row, format_interval, format_number
from metaphor.schema import CLASSIFIER, ENTAILMENT, MET

MET_DIRECTIONS = (f"lower than on {MET}", f"higher than on {MET}")


def get_usable_rows(table: pl.DataFrame, model: str) -> pl.DataFrame:
    return table.filter(IS_USABLE, model=model)


def get_informative_rows(table: pl.DataFrame, model: str) -> pl.DataFrame:
    """Return the usable rows of `model`, except those in which a constant predictor would only appear to be robust."""
    is_significant = IS_SIGNIFICANT.fill_null(False) if "p_holm" in table.columns else pl.lit(False)
    return get_usable_rows(table, model).filter(~IS_CONSTANT | is_significant)


def get_main_variant(cells: pl.DataFrame) -> str:
    """Return the first variant of `cells` if it has no `met` rows, and otherwise `met`."""
    return MET if cells.is_empty() or MET in cells["variant"] else cells["variant"][0]


def pluralize_noun(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"


def format_list(names: Iterable[str], conjunction: str = "and") -> str:
    """Format `names` as "a, b and c"."""
    *leading_names, last_name = names
    return f"{', '.join(leading_names)} {conjunction} {last_name}" if leading_names else last_name


def format_unique_values(values: pl.Series) -> str:
    return ", ".join(values.unique(maintain_order=True))


def format_cell_keys(cells: pl.DataFrame) -> str:
    """Format the keys of `cells` as "prompt a, b; dataset c; variant d"."""
    return "; ".join(f"{key} {format_unique_values(cells[key])}" for key in ("prompt", "dataset", "variant"))


def format_prompt_suffix(prompt: str) -> str:
    return "" if prompt == CLASSIFIER else f" with {prompt}"


def format_marks_note(rows: pl.DataFrame) -> str:
    return "".join(f" ({line})" for line in explain_marks(rows["marks"]))


def format_percent_with_interval(row: Row, column: str, interval_prefix: str) -> str:
    interval = format_interval(row[f"{interval_prefix}_low"], row[f"{interval_prefix}_high"])
    return f"{format_number(row[column])}% {interval}"


def format_range(rates: pl.Series) -> str:
    """Format `rates` as "8.0 to 30.0", or as one number if the minimum and the maximum round to it."""
    return " to ".join(dict.fromkeys(format_number(rate) for rate in rates.sort().gather([0, -1])))


def format_case_count(subset: pl.DataFrame, cases: pl.DataFrame) -> str:
    """Format "2 of 5 cases", followed by the datasets of `subset` if `cases` has others."""
    has_other_datasets = 0 < subset["dataset"].n_unique() < cases["dataset"].n_unique()
    datasets = f" ({format_unique_values(subset['dataset'])})" if has_other_datasets else ""
    return f"{subset.height} of {cases.height} {pluralize_noun('case', cases.height)}{datasets}"


def describe_constant_predictors(accuracy: pl.DataFrame) -> Iterator[str]:
    """Yield a sentence for each model and label that it predicts for nearly every pair of a cell."""
    for (model,), cells in exclude_probes(accuracy).drop_nulls("accuracy").group_by("model", maintain_order=True):
        for (label,), matches in cells.drop_nulls("constant_label").group_by("constant_label", maintain_order=True):
            scope = ""
            if matches.height < cells.height:
                scope = f" in {matches.height} of its {cells.height} cells ({format_cell_keys(matches)})"
            label_name = "entailed" if label == ENTAILMENT else "not entailed"
            yield f"{model} is a constant predictor{scope}: it predicts “{label_name}” for (nearly) all pairs."


def describe_significant_effects(tests: pl.DataFrame, directions: tuple[str, str]) -> str:
    """Count the significant negative and positive `tests`, or return "" if there are none.

    `directions` has a phrase for each sign, in which `{}` is replaced by the range of the absolute estimates.
    """
    return ", and ".join(
        f"{direction.format(format_range(matches['estimate'].abs()))} in {format_case_count(matches, tests)}"
        for direction, has_sign in zip(directions, (pl.col("estimate") < 0, pl.col("estimate") > 0), strict=True)
        if (matches := tests.filter(IS_SIGNIFICANT, has_sign)).height
    )


def describe_tests(tests: pl.DataFrame, subject: str, directions: tuple[str, str], null_result: str) -> str:
    """Report the significant effects of `subject` in `tests`, or state `null_result` if there are none."""
    if effects := describe_significant_effects(tests, directions):
        claim = f"{subject} {effects}."
    else:
        claim = f"{null_result} in {'the one case' if tests.height == 1 else f'any of {tests.height} cases'}."
    return claim + describe_detectable_effect(tests) + format_marks_note(tests)


def describe_detectable_effect(tests: pl.DataFrame) -> str:
    """State the minimum detectable effect of the `tests` that are not significant."""
    null_tests = tests.filter(~IS_SIGNIFICANT.fill_null(False))
    if "detectable" not in tests.columns or null_tests.is_empty():
        return ""
    opening = " The" if null_tests.height == tests.height else " In the other cases, the"
    if (effects := null_tests["detectable"].drop_nulls()).is_empty():
        return f"{opening} sample is too small to detect any effect."
    qualifier = ", depending on the case" if null_tests.height > 1 else ""
    caveat = " Some cases have too few pairs to detect any effect." if len(effects) < null_tests.height else ""
    return f"{opening} minimum detectable effect is {format_range(effects)} points{qualifier}.{caveat}"

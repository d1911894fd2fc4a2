"""Paired comparisons of variants, prompts and models, on the pairs that both sides have."""

from collections.abc import Iterator
from itertools import combinations

import polars as pl

from metaphor.analysis.intervals import apply_holm_correction, average_over_datasets, compute_paired_test
from metaphor.analysis.label_order import exclude_swapped_prompts
from metaphor.analysis.pairs import (
    CELL,
    exclude_demo_dataset,
    exclude_probes,
    get_scored_pairs,
    join_met,
    sort_by_appearance,
)
from metaphor.analysis.pairwise import compare_pairwise_accuracy_with_met, compute_pairwise_difference_test
from metaphor.schema import CLASSIFIER, PAIR_COLUMNS

# Models or prompts beyond this count are compared only with the first, to avoid quadratic growth.
MAX_COMPARED = 8


def compute_flips(pairs: pl.DataFrame) -> pl.DataFrame:
    """Compare each variant with `met`, as in the paper's Table 5. The Holm family is each model's tests.

    With several seeds, `lost` and `gained` are mean counts per seed.
    """
    rows = join_met(pairs.drop_nulls("correct"), "correct")
    met, variant = pl.col("correct_met"), pl.col("correct")
    counts = rows.group_by(CELL).agg(lost=(met * (1 - variant)).sum(), gained=(variant * (1 - met)).sum())
    tests = apply_holm_correction(compute_paired_test(rows, CELL, variant - met), ["model"])
    return tests.join(counts, on=CELL, maintain_order="left").select(
        *CELL, "n", "lost", "gained", "difference", "ci_low", "ci_high", "p_value", "p_holm", "detectable", "marks"
    )


def compute_measure_flips(pairs: pl.DataFrame, sentences: pl.DataFrame, flips: pl.DataFrame) -> pl.DataFrame:
    """Compare each variant with `met` on each `measure`. The Holm family is each model's tests of a measure."""
    argmax_rows = join_met(get_scored_pairs(pairs, "likelier"), "likelier").with_columns(correct="likelier")
    tests = {
        "likelier": compute_paired_test(argmax_rows, CELL, pl.col("likelier") - pl.col("likelier_met")),
        "choice": compare_pairwise_accuracy_with_met(pairs, sentences),
    }
    parts = {name: apply_holm_correction(part, ["model"]) for name, part in tests.items()}
    parts = {"accuracy": flips.drop("lost", "gained")} | parts
    table = pl.concat((part.with_columns(measure=pl.lit(name)) for name, part in parts.items()), how="diagonal")
    return sort_by_appearance(table, CELL).select(*CELL, "measure", "shared", pl.exclude(*CELL, "measure", "shared"))


def compute_average_flips(flips: pl.DataFrame) -> pl.DataFrame:
    return average_over_datasets(exclude_demo_dataset(flips), ("model", "prompt", "variant"), "difference")


def compare_prompts(pairs: pl.DataFrame) -> pl.DataFrame:
    """Compute the paired accuracy difference, `prompt` minus `other`. The Holm family is each model's tests."""
    return apply_holm_correction(
        _compare_accuracy(exclude_swapped_prompts(pairs).filter(pl.col("prompt") != CLASSIFIER), "prompt"), ["model"]
    )


def compare_models(pairs: pl.DataFrame) -> pl.DataFrame:
    """Compute the paired accuracy difference, `model` minus `other`. The Holm family is the tests of those two."""
    return apply_holm_correction(_compare_accuracy(pairs, "model"), ["model", "other"])


def compare_models_by_pairwise_accuracy(pairs: pl.DataFrame, sentences: pl.DataFrame) -> pl.DataFrame:
    """Compute the pairwise accuracy of `model` minus that of `other`, on their common main-side contrasts."""
    scored = get_scored_pairs(exclude_probes(pairs)).join(
        sentences.filter("main"), on=PAIR_COLUMNS, maintain_order="left"
    )
    joined_rows = _join_combinations(
        scored.select(*CELL, "pair_id", "group_id", "gold", "sentence", "correct", "score", "score_is_bound", "marks"),
        "model",
        "score",
    )
    tests = pl.concat(compute_pairwise_difference_test(rows, (*CELL, "other"), "other_value") for rows in joined_rows)
    return apply_holm_correction(tests, ["model", "other"])


def _compare_accuracy(pairs: pl.DataFrame, column: str) -> pl.DataFrame:
    scored = exclude_probes(pairs).drop_nulls("correct").select(*CELL, "pair_id", "group_id", "correct", "marks")
    # Each row is joined and grouped many times, which is faster on categoricals than on strings.
    scored = scored.with_columns(pl.exclude("correct", "marks").cast(pl.Categorical))
    difference = pl.col("correct") - pl.col("other_value")
    tests = (
        compute_paired_test(rows, (*CELL, "other"), difference)
        for rows in _join_combinations(scored, column, "correct")
    )
    return pl.concat(tests).cast({pl.Categorical: pl.String})


def _join_combinations(scored: pl.DataFrame, column: str, measure: str) -> Iterator[pl.DataFrame]:
    """Yield the rows that each two values of `column` share, with the second as `other` and its `other_value`."""
    keys = [name for name in (*CELL, "pair_id") if name != column]
    measures = pl.col(f"^{measure}(_is_bound)?$").name.map(lambda name: name.replace(measure, "other_value"))
    parts = scored.partition_by(column, maintain_order=True)
    comparisons = [*combinations(parts[:MAX_COMPARED], 2), *((parts[0], part) for part in parts[MAX_COMPARED:])]
    for first, second in [(scored.clear(), scored.clear()), *comparisons]:
        other_rows = _align_prompts(first, second).select(*keys, measures, other=column, marks_other="marks")
        yield _align_prompts(second, first).join(other_rows, on=keys, maintain_order="left")


def _align_prompts(rows: pl.DataFrame, other_rows: pl.DataFrame) -> pl.DataFrame:
    """Repeat a classifier's `rows` under each prompt of `other_rows`, since a classifier has no prompt."""
    if not (rows["prompt"] == CLASSIFIER).any():
        return rows
    return (
        other_rows.select("prompt")
        .unique(maintain_order=True)
        .join(rows.drop("prompt"), how="cross", maintain_order="left_right")
    )

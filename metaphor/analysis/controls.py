"""Comparison of literal paraphrases, which change metaphor and wording, with controls, which change only wording."""

from collections.abc import Mapping

import polars as pl

from metaphor.analysis.intervals import apply_holm_correction, compute_paired_test
from metaphor.analysis.marks import MERGED_MARKS
from metaphor.analysis.pairs import CASE, CELL, join_met
from metaphor.config.sweep import ParaphraseKind
from metaphor.schema import LIT, MET, PAIR_COLUMNS


def compare_with_controls(
    pairs: pl.DataFrame, instances: pl.DataFrame, kinds: Mapping[str, ParaphraseKind]
) -> pl.DataFrame:
    """Split a literal variant's `gap` from `met` into `rewording` (the control's gap) and the remainder (`rest`).

    Only pairs that were scored in all three variants count.
    """
    controls = {name: kind for name, kind in kinds.items() if kind != "literal"}
    scored = (pairs if controls else pairs.clear()).drop_nulls("correct")
    measured = scored.join(instances.select(*PAIR_COLUMNS, "overlap"), on=PAIR_COLUMNS, maintain_order="left")
    changes = join_met(measured, "correct", "overlap").select(
        *(*CELL, "pair_id", "group_id", "correct", "marks", "marks_met"),
        change=pl.col("correct") - pl.col("correct_met"),
        overlap_change=pl.col("overlap") - pl.col("overlap_met"),
    )
    is_control = pl.col("variant").is_in(list(controls))
    control_changes = changes.filter(is_control).select(
        *CASE,
        "pair_id",
        control="variant",
        control_change="change",
        control_overlap_change="overlap_change",
        marks_control="marks",
    )
    rows = changes.filter(~is_control).join(control_changes, on=[*CASE, "pair_id"], maintain_order="left_right")
    by = (*CELL, "control")
    table = rows.group_by(by, maintain_order=True).agg(
        kind=pl.col("control").first().replace(controls),
        n=pl.len().cast(pl.Int64),
        overlap_change=pl.col("overlap_change").mean(),
        control_overlap_change=pl.col("control_overlap_change").mean(),
        marks=MERGED_MARKS,
    )
    # Each component is a difference between two of the three variants, and has the marks of those two.
    components = {
        "gap": (pl.col("change"), "marks", "marks_met"),
        "rewording": (pl.col("control_change"), "marks_control", "marks_met"),
        "rest": (pl.col("change") - pl.col("control_change"), "marks", "marks_control"),
    }
    for name, (difference, marks, other_marks) in components.items():
        sides = rows.select(*by, "group_id", "correct", difference=difference, marks=marks, marks_other=other_marks)
        tests = apply_holm_correction(compute_paired_test(sides, by, pl.col("difference")), ["model"])
        columns = {name: "difference", f"{name}_low": "ci_low", f"{name}_high": "ci_high"}
        columns |= {f"{name}_p_holm": "p_holm", f"{name}_detectable": "detectable", f"{name}_marks": "marks"}
        table = table.join(tests.select(*by, **columns), on=by, maintain_order="left")
    return table


def find_lit_substitutes(instances: pl.DataFrame, kinds: Mapping[str, ParaphraseKind]) -> dict[str, str]:
    """Map each dataset that has no `lit` to the first literal variant that was generated for it."""
    present = set(instances.select("dataset", "variant").unique().rows())
    literal_variants = [name for name, kind in kinds.items() if kind == "literal"]
    return {
        dataset: variant
        for variant in reversed(literal_variants)
        for dataset, dataset_variant in sorted(present)
        if dataset_variant == variant and (dataset, LIT) not in present and (dataset, MET) in present
    }


def rename_to_lit(table: pl.DataFrame, substitutes: Mapping[str, str]) -> pl.DataFrame:
    """Rename each dataset's variant in `substitutes` to `lit`."""
    if not substitutes:
        return table
    is_substitute = pl.col("variant") == pl.col("dataset").replace_strict(substitutes, default=None)
    return table.with_columns(variant=pl.when(is_substitute).then(pl.lit(LIT)).otherwise("variant"))

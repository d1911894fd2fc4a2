"""The causal effect of each probe on a model's predictions."""

import polars as pl

from metaphor.analysis.diagnostics import compute_balanced_accuracy
from metaphor.analysis.intervals import (
    IS_SIGNIFICANT,
    apply_holm_correction,
    compute_difference_test,
    compute_paired_test,
)
from metaphor.analysis.marks import CONSTANT
from metaphor.analysis.pairs import CASE, CELL, IS_ENTAILED, sort_by_appearance
from metaphor.config.sweep import PROBES
from metaphor.schema import MET, PAIR_COLUMNS, SIDES

SHARED_WORDS, LENGTH, WORD_ORDER = "shared-words", "length", "word-order"
PARTIAL_INPUT_PROBES = ("hypothesis-only", "premise-only")
_MIN_CEILING = 0.01

# Each probe's effect is a column on one variant minus the same column on its control.
_DIFFERENCES = {
    SHARED_WORDS: ("predicts_entailment", "echo", "decoy"),
    LENGTH: ("correct", "decoy", MET),
    WORD_ORDER: ("correct", "shuffled", MET),
}
# The variants that each probe compares. The first is the treatment.
COMPARED_VARIANTS = {probe: parts[1:] for probe, parts in _DIFFERENCES.items()} | {
    probe: (probe,) for probe in PARTIAL_INPUT_PROBES
}
PROBED_VARIANTS = {probe: variants[0] for probe, variants in COMPARED_VARIANTS.items()}


def estimate_probe_effects(pairs: pl.DataFrame, instances: pl.DataFrame) -> pl.DataFrame:
    """Estimate the effect of each probe whose variants were run. The Holm family is each model's tests.

    A partial-input probe is `ruled_out` if its largest possible effect is below the minimum detectable effect.
    """
    scored, by, keys = pairs.filter(pl.col("variant").is_in([MET, *PROBES])), (*CASE, "probe"), [*CASE, "pair_id"]
    scored = scored.drop_nulls("correct")
    tests = []
    for probe, (measure, variant, control) in _DIFFERENCES.items():
        controls = scored.filter(variant=control).select(*keys, control=measure, marks_control="marks")
        rows = scored.filter(variant=variant).join(controls, on=keys, maintain_order="left")
        tests.append(
            compute_paired_test(rows.with_columns(probe=pl.lit(probe)), by, pl.col(measure) - pl.col("control"))
        )
    partial_input = compute_balanced_accuracy(scored.filter(pl.col("variant").is_in(PARTIAL_INPUT_PROBES)))
    # Balanced accuracy minus 0.5 is half the difference between the gold labels' predicted entailment rates.
    doubled = partial_input.with_columns(pl.col("estimate") * 2 - 1, pl.col("variance") * 4)
    halved = compute_difference_test(doubled, CELL).with_columns(pl.col("difference", "ci_low", "ci_high", "error") / 2)
    tests.append(halved.with_columns(pl.col("variance") / 4).rename({"variant": "probe"}))
    table = apply_holm_correction(pl.concat(tests), ["model"]).rename({"difference": "estimate"})
    table = table.join(_compute_ceilings(scored, instances), on=by, how="left", maintain_order="left")
    is_ruled_out = (pl.col("ceiling") < pl.col("detectable").fill_null(_MIN_CEILING)).fill_null(False)
    table = table.with_columns(pl.when(~is_ruled_out).then("detectable"), ruled_out=is_ruled_out).drop("ceiling")
    # A significant effect shows that the model is not constant under that probe.
    marks = pl.when(IS_SIGNIFICANT).then(pl.col("marks").str.replace(CONSTANT.symbol, "")).otherwise("marks")
    return sort_by_appearance(table, CASE).select(pl.exclude("marks"), marks=marks)


def _compute_ceilings(scored: pl.DataFrame, instances: pl.DataFrame) -> pl.DataFrame:
    """Compute the largest margin over chance that one sentence allows: 0 if each has both labels equally often."""
    rows = scored.filter(pl.col("variant").is_in(PARTIAL_INPUT_PROBES)).join(
        instances.select(*PAIR_COLUMNS, *SIDES), on=PAIR_COLUMNS
    )
    weight = pl.when(IS_ENTAILED).then(1).otherwise(-1) / pl.len().over(*CELL, "gold")
    imbalances = rows.with_columns(weight=weight).group_by(*CELL, *SIDES).agg(pl.sum("weight").abs())
    return imbalances.group_by(CELL).agg(ceiling=pl.sum("weight") / 4).rename({"variant": "probe"})

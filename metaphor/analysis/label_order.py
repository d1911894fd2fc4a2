"""Comparison of each prompt with its swapped version, which lists the two labels in the opposite order."""

import polars as pl

from metaphor.analysis.intervals import apply_holm_correction, compute_paired_test, estimate_proportion
from metaphor.analysis.pairs import CELL, exclude_probes

_SUFFIX = "-swapped"
_IS_SWAPPED = pl.col("prompt").str.ends_with(_SUFFIX)
_ORIGINAL_PROMPT = pl.col("prompt").str.strip_suffix(_SUFFIX)


def exclude_swapped_prompts(table: pl.DataFrame) -> pl.DataFrame:
    """Drop each swapped prompt whose original the model also ran, so that no prompt counts twice in a maximum."""
    prompts = table.select("model", "prompt").unique()
    duplicates = prompts.filter(_IS_SWAPPED, pl.len().over("model", _ORIGINAL_PROMPT) > 1)
    return table.join(duplicates, on=["model", "prompt"], how="anti", maintain_order="left")


def compute_order_effects(pairs: pl.DataFrame) -> pl.DataFrame:
    """Compute the rate of labels that `changed` with the order, and the `difference` in predicted entailment.

    With several seeds, a pair's change is the total variation distance between its two prediction distributions.
    """
    keys = [*CELL, "pair_id"]
    scored = exclude_probes(pairs).drop_nulls("correct")
    swapped = scored.filter(_IS_SWAPPED).with_columns(_ORIGINAL_PROMPT)
    swapped_columns = pl.col("predicts_entailment", "unk", "marks").name.suffix("_swapped")
    rows = scored.join(swapped.select(*keys, swapped_columns), on=keys, maintain_order="left")
    entailed, unparsed = (pl.col(f"{name}_swapped") - pl.col(name) for name in ("predicts_entailment", "unk"))
    changed = estimate_proportion(
        rows, CELL, (entailed.abs() + unparsed.abs() + (entailed + unparsed).abs()) / 2, "changed"
    )
    tests = apply_holm_correction(compute_paired_test(rows, CELL, entailed), ["model"]).drop("n")
    change_rates = changed.select(*CELL, "n", "changed", changed_low="ci_low", changed_high="ci_high")
    # The entailment rate cannot change by more than the rate of changed labels.
    bounded = pl.col("ci_low", "ci_high").clip(-pl.col("changed_high"), pl.col("changed_high"))
    return change_rates.join(tests, on=CELL, maintain_order="left").with_columns(bounded)

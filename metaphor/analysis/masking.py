"""The effect of hiding the metaphor, compared with hiding other words, and the share of a score that survives it."""

import polars as pl

from metaphor.analysis.diagnostics import compute_balanced_accuracy
from metaphor.analysis.intervals import apply_holm_correction, compute_mean_of_totals, compute_paired_test
from metaphor.analysis.pairs import CASE, get_scored_pairs, sort_by_appearance
from metaphor.analysis.pairwise import compute_pairwise_difference_test, count_contrasts
from metaphor.config.sweep import MASKED, MASKED_CONTROL
from metaphor.schema import MET

CHANCE = 0.5
# The variant behind each score column.
SCORE_VARIANTS = {"met": MET, "masked": MASKED, "control": MASKED_CONTROL}

_PAIR_KEY = (*CASE, "pair_id")
# The variance of the midpoint of two scores gives their covariance.
_RATIO_TERMS = {"met": pl.col("met"), "masked": pl.col("masked"), "midpoint": (pl.col("met") + pl.col("masked")) / 2}
_SCHEMA = pl.Schema(
    dict.fromkeys((*CASE, "measure"), pl.String)
    | {"n": pl.Int64}
    | dict.fromkeys((*SCORE_VARIANTS, "estimate", "ci_low", "ci_high", "p_value", "p_holm", "detectable"), pl.Float64)
    | dict.fromkeys(("retained", "retained_low", "retained_high"), pl.Float64)
    | {"marks": pl.String}
)


def estimate_masking_effects(pairs: pl.DataFrame, sentences: pl.DataFrame) -> pl.DataFrame:
    """Compare `met`, `masked` and `masked-control` on their common pairs or contrasts, by each `measure`.

    `estimate` is `masked` minus `control`, and its Holm family is each model's tests of one measure. `retained` is the
    margin over chance on `masked` divided by that on `met`. It is null unless the latter is significantly positive.
    """
    if MASKED not in pairs["variant"]:
        return _SCHEMA.to_frame()
    tests = pl.concat([_compare_accuracy(pairs), _compare_pairwise_accuracy(pairs, sentences)], how="diagonal_relaxed")
    table = apply_holm_correction(tests, ["model", "measure"]).rename({"difference": "estimate"})
    return sort_by_appearance(table, CASE).select(_SCHEMA.names()).cast(_SCHEMA)


def _join_variants(pairs: pl.DataFrame, column: str) -> pl.DataFrame:
    """Return the pairs that have `column` in all three variants, with its values named as in `SCORE_VARIANTS`."""
    rows = pairs.filter(variant=MET).select(*_PAIR_KEY, "group_id", "gold", "correct", "marks")
    for name, variant in SCORE_VARIANTS.items():
        names = {column: name, "marks": f"marks_{name}", "score_is_bound": f"{name}_is_bound"}
        values = pairs.filter(variant=variant).drop_nulls(column).select(*_PAIR_KEY, *names).rename(names)
        rows = rows.join(values, on=_PAIR_KEY, maintain_order="left")
    return rows


def _compare_accuracy(pairs: pl.DataFrame) -> pl.DataFrame:
    rows = _join_variants(pairs, "correct").with_columns(correct="masked")
    tests = compute_paired_test(rows, CASE, pl.col("masked") - pl.col("control"))
    scores = rows.group_by(CASE).agg(pl.mean(*SCORE_VARIANTS), margin=0.0)
    # Chance is 0.5 for balanced accuracy, even if masking makes a model predict the majority label.
    means = {
        name: compute_balanced_accuracy(rows.select(*CASE, "group_id", "gold", variant=pl.lit(name), correct=term))
        for name, term in _RATIO_TERMS.items()
    }
    return _add_retained(tests.join(scores, on=CASE, maintain_order="left"), means).with_columns(
        measure=pl.lit("accuracy")
    )


def _compare_pairwise_accuracy(pairs: pl.DataFrame, sentences: pl.DataFrame) -> pl.DataFrame:
    main_side = sentences.filter("main", variant=MET).select("dataset", "pair_id", "sentence")
    rows = _join_variants(get_scored_pairs(pairs), "score").join(
        main_side, on=["dataset", "pair_id"], maintain_order="left"
    )
    tests = compute_pairwise_difference_test(
        rows.with_columns(score="masked", score_is_bound="masked_is_bound"), CASE, "control"
    )
    sets, contrasts = count_contrasts(rows, CASE, list(SCORE_VARIANTS)), pl.col("contrasts")
    scores = sets.group_by(CASE).agg(
        pl.sum(*SCORE_VARIANTS) / contrasts.sum(), margin=pl.sum("undetermined") / contrasts.sum() / 2
    )
    means = {name: compute_mean_of_totals(sets, CASE, term, contrasts) for name, term in _RATIO_TERMS.items()}
    # The marks of `sets` also cover the contrasts that bounds leave undetermined on `met`.
    tests = tests.drop("marks").join(means["met"].select(*CASE, "marks"), on=CASE, maintain_order="left")
    return _add_retained(tests.join(scores, on=CASE, maintain_order="left"), means).with_columns(
        measure=pl.lit("choice")
    )


def _add_retained(tests: pl.DataFrame, means: dict[str, pl.DataFrame]) -> pl.DataFrame:
    """Add `retained` with Fieller's interval, from the clustered `means` of each of `_RATIO_TERMS`.

    The column `margin` of `tests` is the most by which undetermined contrasts can move a score.
    """
    cells = means["met"].select(*CASE, "t", pseudo_count=1 / pl.col("groups"))
    for name, frame in means.items():
        cells = cells.join(frame.select(*CASE, pl.col("estimate", "variance").name.prefix(f"{name}_")), on=CASE)
    denominator, numerator = pl.col("met_estimate") - CHANCE, pl.col("masked_estimate") - CHANCE
    covariance = 2 * pl.col("midpoint_variance") - (pl.col("met_variance") + pl.col("masked_variance")) / 2
    # As in the paired tests, a pseudo-count keeps the interval from collapsing when no group is discordant.
    met_variance, masked_variance = (
        pl.col(f"{name}_variance") + pl.col("pseudo_count") ** 2 for name in ("met", "masked")
    )
    # The bounds are the roots of a·r² - 2b·r + c. They are finite only if a > 0, when the denominator is significant.
    t, margin = pl.col("t"), pl.col("margin")
    a = denominator**2 - t**2 * met_variance
    b = denominator * numerator - t**2 * covariance
    c = numerator**2 - t**2 * masked_variance
    ratio = numerator / denominator
    half_width = (b**2 - a * c).clip(0).sqrt() / a + margin * ratio.abs().clip(1) / (denominator - margin)
    is_above_chance = denominator - margin > t * met_variance.sqrt()
    columns = {"retained": ratio, "retained_low": b / a - half_width, "retained_high": b / a + half_width}
    return tests.join(cells, on=CASE, how="left", maintain_order="left").select(
        *tests.columns, **{name: pl.when(is_above_chance).then(value) for name, value in columns.items()}
    )

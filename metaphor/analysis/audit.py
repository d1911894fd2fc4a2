"""Summaries of the paraphrase audit, and the accuracy gap on the pairs that pass it."""

import polars as pl

from metaphor.analysis.comparisons import compute_flips
from metaphor.analysis.intervals import estimate_proportion
from metaphor.analysis.pairs import CELL, sort_by_appearance
from metaphor.schema import COMPUTED_FLAGS, JUDGE_FLAGS, MET, PAIR_COLUMNS

_VARIANT_KEY = ("dataset", "variant", "judge")


def compute_flag_rates(audit: pl.DataFrame) -> pl.DataFrame:
    """Compute the rate of each flag among the pairs for which it is not null."""
    rows = audit.unpivot(
        [*JUDGE_FLAGS, *COMPUTED_FLAGS, "passes"], index=[*_VARIANT_KEY, "group_id"], variable_name="flag"
    )
    rates = estimate_proportion(rows, (*_VARIANT_KEY, "flag"), pl.col("value").cast(pl.Float64), "rate")
    totals = audit.group_by(_VARIANT_KEY).agg(pairs=pl.len().cast(pl.Int64))
    source = pl.when(pl.col("flag").is_in(COMPUTED_FLAGS)).then(pl.lit("computed")).otherwise(pl.lit("model-labelled"))
    return (
        sort_by_appearance(rates, _VARIANT_KEY)
        .join(totals, on=_VARIANT_KEY, maintain_order="left")
        .with_columns(source=source)
    )


def compare_passing_pairs(pairs: pl.DataFrame, audit: pl.DataFrame) -> pl.DataFrame:
    """Compare each variant with `met` on the passing pairs, and on those whose overlap also did not decrease."""
    passes = pl.col("passes").fill_null(False)
    tables = []
    for name, condition in {"pass": passes, "pass, overlap kept": passes & ~pl.col("overlap_decrease")}.items():
        passed = pairs.join(audit.filter(condition), on=PAIR_COLUMNS, how="semi", maintain_order="left")
        tables.append(compute_flips(pl.concat([pairs.filter(variant=MET), passed])).with_columns(pairs=pl.lit(name)))
    return sort_by_appearance(pl.concat(tables), CELL).select(*CELL, "pairs", pl.exclude(*CELL, "pairs"))


def compute_reviewer_agreement(verdicts: pl.DataFrame) -> pl.DataFrame:
    """Compute the agreement and Cohen's kappa between a reviewer (`person`) and the audit (`flagged`)."""
    by = ("dataset", "variant", "fault")
    reviewed = verdicts.drop_nulls(["person", "flagged"])
    reviewer_rate, flagged_rate = pl.col("person").mean(), pl.col("flagged").mean()
    chance_agreement = reviewer_rate * flagged_rate + (1 - reviewer_rate) * (1 - flagged_rate)
    agreement = (pl.col("person") == pl.col("flagged")).cast(pl.Float64)
    rates = reviewed.group_by(by).agg(
        person_rate=reviewer_rate,
        flagged_rate=flagged_rate,
        kappa=((agreement.mean() - chance_agreement) / (1 - chance_agreement)).fill_nan(None),
    )
    return estimate_proportion(reviewed, by, agreement, "agreement").join(rates, on=by, maintain_order="left")

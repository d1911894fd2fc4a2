"""Synthetic predictions with known effects."""

import numpy as np
import polars as pl
from scipy.special import expit

from metaphor.analysis.study import Study

ENTAILMENT, NOT_ENTAILMENT = "entailment", "not_entailment"


def simulate_predictions(
    groups=150, seed=0, literal=0.0, overlap=0.0, overlap_bias=0.0, intercept=0.5, group_sd=1.0, **names
):
    """Simulate groups of 2 to 6 pairs. Paraphrasing lowers overlap, and `group_sd` scales the random effects."""
    data_rng, response_rng = (
        np.random.default_rng(seed),
        np.random.default_rng([seed, *"".join(names.values()).encode()]),
    )
    group = np.repeat(np.arange(groups), data_rng.integers(2, 7, groups))
    is_entailed = data_rng.random(len(group)) < 0.5
    length = data_rng.integers(3, 12, len(group))
    group_effect = response_rng.normal(0, group_sd, groups)[group]
    parts = []
    for variant, max_overlap in (("met", 1.0), ("lit", 0.7)):
        # Both sentences consist of one-letter words, and this many of them are equal.
        shared_counts = (data_rng.uniform(max_overlap - 0.6, max_overlap, len(group)) * length).round().astype(int)
        centered_overlap = (0.25 - (length - shared_counts) / (2 * length - 1)) / 0.1
        log_odds = (
            intercept + group_effect + response_rng.normal(0, group_sd, groups)[group] + literal * (variant == "lit")
        )
        is_correct = response_rng.random(len(group)) < expit(
            log_odds + centered_overlap * (overlap + overlap_bias * (is_entailed - 0.5))
        )
        parts.append(
            pl.DataFrame(
                {
                    "variant": variant,
                    "pair_id": np.arange(len(group)).astype(str),
                    "group_id": group.astype(str),
                    "premise": [" ".join("a" * word_count) for word_count in length],
                    "hypothesis": [
                        " ".join("a" * shared_count + "b" * (word_count - shared_count))
                        for word_count, shared_count in zip(length, shared_counts, strict=True)
                    ],
                    "gold": np.where(is_entailed, ENTAILMENT, NOT_ENTAILMENT),
                    "prediction": np.where(is_entailed == is_correct, ENTAILMENT, NOT_ENTAILMENT),
                }
            )
        )
    names = {"model": "m", "prompt": "cot", "dataset": "d"} | names
    return pl.concat(parts).with_columns(**{column: pl.lit(name) for column, name in names.items()})


def build_study(*parts, **options):
    return Study(pl.concat(parts, how="diagonal_relaxed").lazy(), **options)


def inject_unparsed(rows, share=0.85):
    """Replace a random `share` of the predictions with unk."""
    is_unparsed = pl.Series(np.random.default_rng(0).random(rows.height) < share)
    return rows.with_columns(prediction=pl.when(is_unparsed).then(pl.lit("unk")).otherwise("prediction"))


def make_predictions(*rows, **names):
    """Build predictions from (variant, pair_id, gold, prediction) tuples. Each pair is its own group."""
    names = {"model": "m", "prompt": "cot", "dataset": "d"} | names
    return pl.DataFrame(rows, ["variant", "pair_id", "gold", "prediction"], orient="row").with_columns(
        group_id="pair_id",
        premise=pl.format("{} premise {}", "variant", "pair_id"),
        hypothesis=pl.format("hypothesis {}", "pair_id"),
        **{column: pl.lit(name) for column, name in names.items()},
    )


def simulate_contrasts(groups=200, seed=0, skill=1.0, bias=0.0, max_pairs_per_label=1, **names):
    """Simulate premises with pairs of both labels. A score is noise plus `bias`, and `skill` separates the labels."""
    rng = np.random.default_rng(seed)
    cluster = np.repeat(np.arange(2 * groups), rng.integers(1, max_pairs_per_label + 1, 2 * groups))
    group, is_entailed = cluster // 2, cluster % 2 == 0
    # The contrasts of a premise share a random effect. The difference of two scores has variance 2.
    noise = 0.7 * rng.normal(size=2 * groups)[cluster] + 0.51**0.5 * rng.normal(size=len(cluster))
    log_odds = bias + skill * (is_entailed - 0.5) + noise
    rows = make_predictions(
        *(
            ("met", pair, ENTAILMENT if gold else NOT_ENTAILMENT, ENTAILMENT if log_odds[pair] > 0 else NOT_ENTAILMENT)
            for pair, gold in enumerate(is_entailed)
        ),
        **names,
    )
    return rows.with_columns(group_id=group, p_entailment=expit(log_odds), answer="prediction").with_columns(
        premise=pl.format("premise {}", "group_id")
    )


def simulate_models(rates, groups=500, **names):
    """Simulate one model per accuracy in `rates`. A rate of None predicts entailment exactly where overlap is high."""
    rows = simulate_predictions(groups, **names)
    overlap = 1 - pl.col("hypothesis").str.count_matches("b") / pl.col("hypothesis").str.len_chars()
    parts = []
    for seed, (model, rate) in enumerate(rates.items(), start=1):
        is_correct = pl.lit(
            pl.Series(
                np.random.default_rng([seed, *"".join(names.values()).encode()]).random(rows.height) < (rate or 0)
            )
        )
        is_entailed = overlap > overlap.median() if rate is None else is_correct == (pl.col("gold") == ENTAILMENT)
        parts.append(
            rows.with_columns(
                model=pl.lit(model),
                prediction=pl.when(is_entailed).then(pl.lit(ENTAILMENT)).otherwise(pl.lit(NOT_ENTAILMENT)),
            )
        )
    return pl.concat(parts)

"""Synthetic pairs whose gold label depends on overlap and length, and models that exploit this."""

import numpy as np
import polars as pl
from scipy.special import expit

from tests.simulate import ENTAILMENT, NOT_ENTAILMENT


def simulate_confounded_pairs(group_count, seed=0):
    """Simulate groups of 2 to 6 pairs with equal lengths and correlated labels. `log_odds` is the true propensity."""
    rng = np.random.default_rng(seed)
    groups = np.repeat(np.arange(group_count), rng.integers(2, 7, group_count))
    word_counts = rng.integers(6, 25, group_count)[groups]
    changed_counts = (rng.uniform(0.1, 0.9, len(groups)) * word_counts).round().astype(int)
    overlap_effect, length_effect = 5 * (0.5 - changed_counts / word_counts), 0.12 * (15 - word_counts)
    # Half of the pairs use their group's uniform variate, which correlates the labels and preserves the propensity.
    uniform = np.where(rng.random(len(groups)) < 0.5, rng.random(group_count)[groups], rng.random(len(groups)))
    log_odds = overlap_effect + length_effect

    def repeat_word(word, counts):
        return pl.Series([f" {word}" * count for count in range(25)]).gather(counts)

    pair_ids, group_ids = pl.Series(np.arange(len(groups))).cast(str), pl.Series(groups).cast(str)
    prefix = pair_ids.str.zfill(6)
    return pl.DataFrame(
        {
            "pair_id": pair_ids,
            "group_id": group_ids,
            "premise": prefix + repeat_word("a", word_counts),
            "hypothesis": prefix + repeat_word("a", word_counts - changed_counts) + repeat_word("b", changed_counts),
            "gold": to_labels(uniform < expit(log_odds)),
            "overlap_effect": overlap_effect,
            "length_effect": length_effect,
            "log_odds": log_odds,
        }
    )


def to_labels(is_entailed):
    return pl.Series([NOT_ENTAILMENT, ENTAILMENT]).gather(np.asarray(is_entailed, int))


def add_predictions(pairs, model, predicts_entailment):
    names = {"model": model, "prompt": "cot", "dataset": "d", "variant": "met"}
    return pairs.with_columns(
        prediction=to_labels(predicts_entailment), **{column: pl.lit(name) for column, name in names.items()}
    )


def plant_surface_models(pairs):
    """Add three models that use only surface features, one that is 85% accurate on any pair, and an oracle."""
    is_entailed = (pairs["gold"] == ENTAILMENT).to_numpy()
    predictions = {
        "overlap": pairs["overlap_effect"] > 0,
        "length": pairs["length_effect"] > 0,
        "both": pairs["log_odds"] > 0,
        "informed": is_entailed == (np.random.default_rng(1).random(pairs.height) < 0.85),
        "oracle": is_entailed,
    }
    return pl.concat(add_predictions(pairs, model, labels) for model, labels in predictions.items())

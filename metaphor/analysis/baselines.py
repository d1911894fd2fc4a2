"""Baselines that predict the label from shallow features. The output columns call them `floor`."""

from typing import Any

import numpy as np
import polars as pl

from metaphor.analysis.intervals import MIN_GROUPS, estimate_proportion
from metaphor.analysis.pairs import CELL, exclude_probes, sort_by_appearance
from metaphor.analysis.pairwise import compute_main_pairwise_accuracy
from metaphor.data.normalization import extract_words
from metaphor.schema import ENTAILMENT, PAIR_COLUMNS, SIDES

# Every bag of words has these two tokens, so no vocabulary is empty. They act as an intercept with half the penalty.
_INTERCEPT_TOKENS = ("", " ")
_FOLD_COUNT = 5
SAMPLE_HASH = pl.col("pair_id").hash(0).bitwise_xor().alias("sample")
_SAMPLE_KEY = ("dataset", "variant", "sample")


def compute_baselines(
    pairs: pl.DataFrame, instances: pl.DataFrame, sentences: pl.DataFrame
) -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame]:
    """Cross-validate the baselines on each distinct sample of pairs.

    Returns:
        Each baseline's scores per sample; each cell's best baseline (`floor`, `choice_floor`) and highest upper
        confidence limit (`floor_high`, `choice_floor_high`); and each baseline's prediction for each pair of each
        `sample`, which is a `SAMPLE_HASH`.
    """
    pairs, by = exclude_probes(pairs), (*_SAMPLE_KEY, "floor")
    cells = pairs.group_by(CELL, maintain_order=True).agg(SAMPLE_HASH)
    members = pairs.join(cells.unique(_SAMPLE_KEY, keep="first"), on=CELL, maintain_order="left").select(
        *PAIR_COLUMNS, "sample"
    )
    rows = instances.join(members, on=PAIR_COLUMNS, maintain_order="left_right")
    samples = rows.partition_by(_SAMPLE_KEY, maintain_order=True) or [rows]
    predictions = pl.concat(_score_baselines(sample.sort("pair_id")) for sample in samples)
    baselines = estimate_proportion(predictions, by, pl.col("correct"), "accuracy")
    baselines = baselines.join(
        compute_main_pairwise_accuracy(predictions, sentences, by).drop("choice_marks"),
        on=by,
        how="left",
        maintain_order="left",
    )
    best = baselines.group_by(_SAMPLE_KEY).agg(
        floor=pl.max("accuracy"),
        floor_high=pl.max("ci_high"),
        choice_floor=pl.max("choice"),
        choice_floor_high=pl.max("choice_high"),
    )
    baselines = sort_by_appearance(baselines, ("dataset", "variant"), "n")
    baselines = baselines.with_columns(pl.col("contrasts").fill_null(0))
    return baselines.drop("sample"), cells.join(best, on=_SAMPLE_KEY).drop("sample"), predictions


def _score_baselines(pairs: pl.DataFrame) -> pl.DataFrame:
    """Compute each baseline's `score` and `correct` for each pair. Fitting needs both labels and `MIN_GROUPS`."""
    is_entailed = (pairs["gold"] == ENTAILMENT).to_numpy()
    scores = {"majority": np.full(len(is_entailed), 1.0 if 2 * is_entailed.sum() >= len(is_entailed) else -1.0)}
    if pairs["group_id"].n_unique() >= MIN_GROUPS and pairs["gold"].n_unique() == 2:
        # Imported lazily: the import is slow, and small runs do not need it.
        from sklearn.feature_extraction.text import CountVectorizer
        from sklearn.linear_model import LogisticRegression

        folds = pairs["group_id"].rank("dense").to_numpy() % _FOLD_COUNT
        words = extract_pair_words(pairs)
        unpenalized = LogisticRegression(alpha=1e-6, solver="newton-cholesky", tol=1e-8)
        scores["surface"] = _cross_validate(unpenalized, compute_surface_features(words), is_entailed, folds)
        for side in reversed(SIDES):
            bags = CountVectorizer(analyzer=lambda tokens: [*tokens, *_INTERCEPT_TOKENS]).fit_transform(
                words[side].to_list()
            )
            model = LogisticRegression(fit_intercept=False, solver="newton-cg", tol=1e-6)
            scores[f"{side}-words"] = _cross_validate(model, bags, is_entailed, folds)
    keys = pairs.select(*_SAMPLE_KEY, "pair_id", "group_id", "gold")
    return pl.concat(
        # Rounding stops the summation order from breaking a tie between equal features.
        keys.with_columns(floor=pl.lit(name), score=score.round(9), correct=((score > 0) == is_entailed) * 1.0)
        for name, score in scores.items()
    )


def extract_pair_words(pairs: pl.DataFrame) -> pl.DataFrame:
    """Return each pair's `overlap`, and the word lists of its `premise` and `hypothesis`."""
    return pairs.select("overlap", *(extract_words(pl.col(side)) for side in SIDES))


def compute_surface_features(words: pl.DataFrame) -> Any:
    """Compute the `surface` baseline's feature matrix from the result of `extract_pair_words`."""
    premise, hypothesis = map(pl.col, SIDES)
    shared_count = premise.list.set_intersection(hypothesis).list.len()
    return words.select(
        "overlap",
        hypothesis_covered=shared_count / hypothesis.list.n_unique().clip(1),
        premise_covered=shared_count / premise.list.n_unique().clip(1),
        premise_length=premise.list.len().log1p(),
        hypothesis_length=hypothesis.list.len().log1p(),
    ).to_numpy()


def _cross_validate(model: Any, features: Any, is_entailed: Any, folds: Any) -> Any:
    """Predict each fold's log odds of entailment with `model` fitted on the other folds."""
    log_odds = np.zeros(len(is_entailed))
    for fold in range(_FOLD_COUNT):
        test, train = folds == fold, folds != fold
        if is_entailed[train].min() == is_entailed[train].max():  # scikit-learn cannot fit a single label.
            log_odds[test] = 1 if is_entailed[train][0] else -1
        else:
            log_odds[test] = model.fit(features[train], is_entailed[train]).decision_function(features[test])
    return log_odds

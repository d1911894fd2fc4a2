"""Selection of a subset in which the two gold labels have the same distribution of surface features.

The method is cardinality matching with fine balance: a linear program keeps as many pairs as it can, such that every
quantile bin of every feature and of the propensity score has equally many pairs of each label.
"""

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.optimize import linprog
from scipy.sparse import csr_array

from metaphor.analysis.intervals import MIN_GROUPS
from metaphor.analysis.logistic import Matrix
from metaphor.analysis.pairs import IS_ENTAILED
from metaphor.analysis.propensity import compute_matching_features, fit_propensity_model
from metaphor.errors import UserError

# The solver's time is superlinear, so blocks of at most this size are balanced separately. Their union is balanced.
_MAX_BLOCK_SIZE = 5000
_WEIGHT_PER_BIN, _MIN_BINS, _MAX_BINS = 5, 2, 20


def select_balanced_pairs(pairs: pl.DataFrame) -> pl.DataFrame:
    """Return the balanced subset of one dataset's `pairs`, which have `overlap` and `length`, in their original order.

    The subset depends on `sample_rank`, and not on the row order.

    Raises:
        UserError: If `pairs` has too few groups, or its labels have no common support.
    """
    ranked = pairs.with_row_index().sort("sample_rank")
    features, is_entailed = compute_matching_features(ranked), ranked.select(IS_ENTAILED).to_series().to_numpy()
    group_count, is_selected = pairs["group_id"].n_unique(), np.zeros(pairs.height, bool)
    if model := fit_propensity_model(features, is_entailed, group_count):
        covariates, weights = np.column_stack([features, model.probability.round(9)]), model.weights
        for block in np.array_split(np.arange(pairs.height), -(-pairs.height // _MAX_BLOCK_SIZE)):
            is_selected[block] = _balance_block(covariates[block], is_entailed[block], weights[block])
    if not is_selected.any():
        raise UserError(
            f'The dataset "{pairs["dataset"][0]}" cannot be balanced: it has {is_entailed.sum():,} entailed and '
            f"{(~is_entailed).sum():,} non-entailed pairs in {group_count:,} groups. Balancing requires {MIN_GROUPS} "
            "groups, and pairs of both labels with similar overlap and length. Add such pairs, or omit the dataset."
        )
    return ranked.filter(is_selected).sort("index").drop("index")


def _balance_block(covariates: Matrix, is_entailed: NDArray[np.bool_], weights: Matrix) -> NDArray[np.bool_]:
    """Return a mask with equally many pairs of each label. Quantiles use `weights`, to resolve the common support."""
    pair_count, covariate_count = covariates.shape
    bin_count = int(np.clip(weights.sum() / 2 // _WEIGHT_PER_BIN, _MIN_BINS, _MAX_BINS))
    levels = np.arange(1, bin_count) / bin_count
    edges = np.quantile(covariates, levels, axis=0, weights=weights, method="inverted_cdf")
    bins = (covariates[:, None] > edges).sum(axis=1).T
    row_indices = (bins + bin_count * np.arange(covariate_count)[:, None]).ravel()
    column_indices = np.tile(np.arange(pair_count), covariate_count)
    imbalance = csr_array((np.where(is_entailed, 1.0, -1.0)[column_indices], (row_indices, column_indices)))
    # Earlier ranks win ties, which tends to keep the pairs of a contrast together.
    cost = np.linspace(-1.01, -1, pair_count)
    inclusion = linprog(cost, A_eq=imbalance, b_eq=np.zeros(imbalance.shape[0]), bounds=(0, 1)).x.round(6)
    # At most one pair per constraint has a fractional value.
    order, is_selected = np.argsort(-inclusion, kind="stable"), np.zeros(pair_count, bool)
    for label in (True, False):
        is_selected[order[is_entailed[order] == label][: round(inclusion.sum() / 2)]] = True
    return is_selected

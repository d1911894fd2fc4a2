"""The propensity model: a logistic regression of the gold label on splines of the surface features."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.special import expit

from metaphor.analysis.baselines import compute_surface_features, extract_pair_words
from metaphor.analysis.intervals import MIN_GROUPS
from metaphor.analysis.logistic import Matrix

# The precision of each coefficient's normal prior. A stronger penalty would leave the weighted features imbalanced.
_PRIOR_PRECISION = 0.1
_PAIRS_PER_KNOT, _MIN_KNOTS, _MAX_KNOTS = 25, 2, 8
# Outside these limits, the two labels have too little common support for any weighting to match them.
_MIN_LABEL_WEIGHT = 5.0
_MAX_RESIDUAL_ACCURACY = 0.6


@dataclass(frozen=True)
class PropensityModel:
    """A fit on one sample of pairs. Every array has one row per pair."""

    is_entailed: NDArray[np.bool_]
    probability: Matrix  # Of entailment.
    design: Matrix
    inverse_hessian: Matrix
    leverage: Matrix

    @property
    def weights(self) -> Matrix:
        """The overlap weights: 1 minus the probability of the gold label."""
        return np.asarray(np.abs(self.is_entailed - self.probability))

    def estimate_accuracy(self, correct: Matrix) -> tuple[float, Matrix, float]:
        """Compute the weighted balanced accuracy of `correct`, in which NaN is a pair without a response.

        Returns:
            The estimate; each pair's influence on it, directly and through the fitted weights; and Kish's effective
            sample size.
        """
        labels, is_answered = self.is_entailed.astype(np.intp), ~np.isnan(correct)
        correct, weights = np.nan_to_num(correct), self.weights * is_answered
        totals = np.bincount(labels, weights)
        recalls = np.bincount(labels, weights * correct) / totals
        weight_gradient = is_answered * (correct - recalls[labels]) / (2 * totals[labels])
        weight_slope = (1 - 2 * labels) * self.probability * (1 - self.probability)
        coefficient_gradient = (weight_gradient * weight_slope) @ self.design
        fit_influence = (labels - self.probability) * (self.design @ (self.inverse_hessian @ coefficient_gradient))
        effective_size = 4 / ((weights / totals[labels]) ** 2).sum()
        # An in-sample fit shrinks each influence by its leverage. This is the HC3 correction.
        influence = (weights * weight_gradient + fit_influence) / (1 - self.leverage)
        return float(recalls.mean()), influence, float(effective_size)


def compute_matching_features(instances: pl.DataFrame) -> Matrix:
    """Return `length`, followed by the `surface` baseline's features, of which `overlap` is the first."""
    return np.column_stack([instances["length"].to_numpy(), compute_surface_features(extract_pair_words(instances))])


def fit_propensity_model(features: Matrix, is_entailed: NDArray[np.bool_], group_count: int) -> PropensityModel | None:
    """Fit `is_entailed` on the result of `compute_matching_features`.

    The fit is not cross-validated, because its in-sample overlap weights equalize the labels' means of every spline.

    Returns:
        None if `group_count` is below `MIN_GROUPS`, a label is too rare, or the features nearly separate the labels.
    """
    minority_count = min(np.bincount(is_entailed, minlength=2))
    if group_count < MIN_GROUPS or minority_count < _MIN_LABEL_WEIGHT:
        return None
    # Imported lazily: the import is slow, and small runs do not need it.
    from sklearn.linear_model import LogisticRegression

    knot_count = int(np.clip(minority_count // _PAIRS_PER_KNOT, _MIN_KNOTS, _MAX_KNOTS))
    terms = _build_spline_terms(features, is_entailed, knot_count)
    regression = LogisticRegression(alpha=_PRIOR_PRECISION, solver="newton-cholesky", tol=1e-8)
    probability = expit(regression.fit(terms, is_entailed).decision_function(terms))
    design = np.column_stack([terms, np.ones(len(terms))])
    penalty = np.diag([*[_PRIOR_PRECISION] * terms.shape[1], 0])
    weighted_design = design * (probability * (1 - probability))[:, None]
    inverse_hessian = np.linalg.inv(weighted_design.T @ design + penalty)
    leverage = (weighted_design @ inverse_hessian * design).sum(axis=1)
    model = PropensityModel(is_entailed, probability, design, inverse_hessian, leverage)
    if model.weights.sum() / 2 < _MIN_LABEL_WEIGHT:
        return None
    residual_accuracy, _, _ = model.estimate_accuracy(((probability > is_entailed.mean()) == is_entailed) * 1.0)
    return model if residual_accuracy <= _MAX_RESIDUAL_ACCURACY else None


def _build_spline_terms(features: Matrix, is_entailed: NDArray[np.bool_], knot_count: int) -> Any:
    """Return quadratic splines of the ranked features, of their linear fit, and of `length` times `overlap`."""
    from scipy.stats import rankdata
    from sklearn.preprocessing import SplineTransformer

    centered = features - features.mean(axis=0)
    # Rounding stops the summation order from breaking a tie between equal features.
    features = np.column_stack([features, (centered @ np.linalg.lstsq(centered, is_entailed * 1.0)[0]).round(9)])
    # Quantile knots on the raw values would coincide for a discrete feature.
    ranks = (2 * rankdata(features, axis=0) - 1) / len(features) - 1
    columns = np.column_stack([ranks, ranks[:, 0] * ranks[:, 1]])
    knots = np.linspace(-np.ones(columns.shape[1]), 1, knot_count)
    return SplineTransformer(degree=2, knots=knots).fit_transform(columns)

"""Logistic regression with cluster-robust errors, which stays finite under separation."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import block_diag
from scipy.sparse import csr_array, hstack
from scipy.special import expit

Matrix = NDArray[np.float64]

# The standard deviation of each coefficient's normal prior, in log odds. It barely moves an ordinary estimate.
PRIOR_SD = 5.0
_MAX_STEPS = 100


@dataclass(frozen=True)
class DesignMatrix:
    """A design matrix whose first columns are constant within each stratum, such as a dataset's intercept.

    Those columns are stored once per stratum, so that a fit's time is not quadratic in their number.
    """

    strata: NDArray[Any]  # Each observation's row index in `constants`.
    constants: Matrix
    terms: Matrix  # The other columns, transposed.

    def predict_log_odds(self, coefficients: Matrix) -> Matrix:
        constant_coefficients, term_coefficients = np.split(coefficients, [self.constants.shape[1]])
        return np.asarray((self.constants @ constant_coefficients)[self.strata] + term_coefficients @ self.terms)

    def sum_columns(self, weights: Matrix) -> Matrix:
        """Compute the weighted sum of each column."""
        return np.concatenate([self._sum_by_stratum(weights) @ self.constants, self.terms @ weights])

    def compute_gram(self, weights: Matrix) -> Matrix:
        """Compute the weighted Gram matrix."""
        weighted = self.terms * weights
        cross_block = np.reshape([*map(self._sum_by_stratum, weighted)], (-1, len(self.constants))) @ self.constants
        constant_block = (self.constants.T * self._sum_by_stratum(weights)) @ self.constants
        return np.block([[constant_block, cross_block.T], [cross_block, weighted @ self.terms.T]])

    def compute_clustered_gram(self, weights: Matrix, groups: NDArray[Any]) -> Matrix:
        """Compute the Gram matrix of each group's weighted column sums. `groups` are numbered from 0."""
        by_stratum = csr_array((weights, (groups, self.strata)), (groups.max() + 1, len(self.constants)))
        by_term = np.reshape([np.bincount(groups, term * weights) for term in self.terms], (-1, groups.max() + 1))
        totals = hstack([by_stratum, csr_array(by_term.T)], format="csr")
        basis = block_diag(self.constants, np.eye(len(self.terms)))
        return np.asarray(basis.T @ (totals.T @ totals).toarray() @ basis)

    def _sum_by_stratum(self, values: Matrix) -> Matrix:
        return np.asarray(np.bincount(self.strata, values, len(self.constants)), dtype=np.float64)


@dataclass(frozen=True)
class LogisticFit:
    coefficients: Matrix
    covariance: Matrix
    is_separated: bool  # The terms predict some outcomes perfectly, so only the prior keeps the fit finite.


def fit_logistic_regression(outcome: Matrix, design: DesignMatrix, groups: NDArray[Any]) -> LogisticFit:
    """Fit `outcome`, from 0 to 1, clustered by `groups`. `design` must have full rank and include an intercept."""
    row_count, column_count = len(outcome), design.constants.shape[1] + len(design.terms)

    def compute_loss(coefficients: Matrix) -> float:
        log_odds = design.predict_log_odds(coefficients)
        return float(
            np.logaddexp(0, log_odds).sum() - outcome @ log_odds + coefficients @ coefficients / PRIOR_SD**2 / 2
        )

    coefficients = np.zeros(column_count)
    for _ in range(_MAX_STEPS):  # Newton's method. A long step is halved until it reduces the loss.
        probability = expit(design.predict_log_odds(coefficients))
        bread = np.linalg.inv(design.compute_gram(probability * (1 - probability)) + np.eye(column_count) / PRIOR_SD**2)
        step = bread @ (design.sum_columns(outcome - probability) - coefficients / PRIOR_SD**2)
        if np.abs(step).max() < 1e-8:
            break
        while np.abs(design.predict_log_odds(step)).max() > 1 and compute_loss(coefficients + step) > compute_loss(
            coefficients
        ):
            step /= 2
        coefficients = coefficients + step

    group_ids, group_indices = np.unique(groups, return_inverse=True)
    small_sample_factor = len(group_ids) / (len(group_ids) - 1) * (row_count - 1) / (row_count - column_count)
    sandwich = small_sample_factor * bread @ design.compute_clustered_gram(outcome - probability, group_indices) @ bread

    # Under separation, a further Newton step without the prior would move some log odds by about 1, and not about 0.
    is_separated = bool(np.abs(design.predict_log_odds(bread @ coefficients)).max() / PRIOR_SD**2 > 0.5)
    # Residuals near 0 then make the sandwich far too small, so the model-based covariance is added.
    return LogisticFit(coefficients, sandwich + bread if is_separated else sandwich, is_separated)

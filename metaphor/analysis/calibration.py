"""Calibrated accuracy: the accuracy of the score threshold at which the predicted rate of entailment is the gold rate.

Pairs that tie at the threshold share the remaining predictions equally. With bounded scores, the estimate is the
midpoint of the least and the most favorable outcome, and the confidence interval covers both.
"""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from metaphor.analysis.intervals import add_wilson_interval, compute_clustered_mean
from metaphor.analysis.logistic import Matrix
from metaphor.analysis.marks import UNDETERMINED_MARKS
from metaphor.analysis.pairs import CELL, IS_ENTAILED
from metaphor.analysis.pairwise import get_extreme_scores, widen_interval


def compute_calibrated_accuracy(pairs: pl.DataFrame) -> pl.DataFrame:
    """Compute `calibrated` for each cell with scores for both gold labels. `calibrated_marks` has only `#` or `##`."""
    rows = pairs.select(*CELL, "group_id", "gold", "score", "score_is_bound").drop_nulls("score")
    cells = rows.with_row_index().group_by(CELL, maintain_order=True).agg("index").with_row_index("cell")
    is_entailed = rows.select(IS_ENTAILED).to_series().to_numpy()
    extreme_scores = [rows.select(score).to_series().to_numpy() for score in get_extreme_scores(rows)]
    values, cell_indices = np.full((len(extreme_scores), rows.height), np.nan), np.zeros(rows.height, np.uint32)
    for cell, row_indices in enumerate(cells["index"]):
        indices = row_indices.to_numpy()
        cell_indices[indices] = cell
        if 0 < is_entailed[indices].sum() < len(indices):
            values[:, indices] = [_linearize_accuracy(score[indices], is_entailed[indices]) for score in extreme_scores]
    linearized = rows.select(
        "group_id", cell=cell_indices, value=values.mean(axis=0), value_range=values[-1] - values[0]
    ).drop_nans("value")
    means = compute_clustered_mean(linearized, ["cell"], pl.col("value")).with_columns(pl.col("estimate").clip(0, 1))
    # Rounding stops floating-point error from counting as an undetermined outcome.
    ranges = linearized.group_by("cell").agg(undetermined=pl.mean("value_range").round(12), contrasts=1)
    ranges = ranges.group_by("cell").agg(margin=pl.first("undetermined") / 2, calibrated_marks=UNDETERMINED_MARKS)
    estimates = add_wilson_interval(means).join(ranges, on="cell").with_columns(*widen_interval(pl.col("margin")))
    return cells.join(estimates, on="cell", maintain_order="left").select(
        *CELL, "calibrated_marks", calibrated="estimate", calibrated_low="ci_low", calibrated_high="ci_high"
    )


def _linearize_accuracy(scores: Matrix, is_entailed: NDArray[np.bool_]) -> Matrix:
    """Return each pair's correctness plus its influence through the threshold. The influences sum to 0."""
    entailed_count, descending_scores = int(is_entailed.sum()), np.sort(scores)[::-1]
    threshold = descending_scores[entailed_count - 1]
    is_above, is_tied = scores > threshold, scores == threshold
    predicted = is_above + is_tied * (entailed_count - is_above.sum()) / is_tied.sum()
    # Lowering the threshold past a pair gains 1 if it is entailed and loses 1 otherwise. The pairs ranked within
    # `radius` of the threshold estimate the mean gain.
    radius = round(min(entailed_count, len(scores) - entailed_count) ** (2 / 3))
    highest, lowest = descending_scores[[entailed_count - radius, entailed_count + radius - 1]]
    mean_gain = 2 * is_entailed[(lowest <= scores) & (scores <= highest)].mean() - 1
    residual = is_entailed - predicted
    return np.asarray(1 - np.abs(residual) + mean_gain * residual)

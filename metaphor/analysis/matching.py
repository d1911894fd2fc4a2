"""Accuracy that surface features cannot explain: with overlap weights, and by the `surface` baseline's outcome."""

import numpy as np
import polars as pl

from metaphor.analysis.baselines import SAMPLE_HASH
from metaphor.analysis.intervals import add_wilson_interval, compute_clustered_mean, estimate_proportion
from metaphor.analysis.marks import MAX_ERROR_RATE
from metaphor.analysis.pairs import CELL, IS_ENTAILED, exclude_probes, sort_by_appearance
from metaphor.analysis.propensity import PropensityModel, compute_matching_features, fit_propensity_model
from metaphor.schema import PAIR_COLUMNS

ALIGNED, MISLEADING = "aligned", "misleading"


def compute_matched_accuracy(pairs: pl.DataFrame, instances: pl.DataFrame) -> pl.DataFrame:
    """Compute `matched`, the balanced accuracy under overlap weights, for each cell that has a propensity model."""
    instances = exclude_probes(instances).with_row_index("instance")
    features, is_entailed = compute_matching_features(instances), instances.select(IS_ENTAILED).to_series().to_numpy()
    groups = instances["group_id"].rank("dense").to_numpy()
    rows = pairs.select(*CELL, "pair_id", "correct").join(
        instances.select(*PAIR_COLUMNS, "instance"), on=PAIR_COLUMNS, maintain_order="left"
    )
    cells = rows.group_by(CELL, maintain_order=True).agg("instance", "correct").with_row_index("cell")
    models: dict[bytes, PropensityModel | None] = {}
    cell_rows = [pl.DataFrame(schema={"cell": pl.Int64, "group_id": pl.UInt32, "value": float, "size": float})]
    for cell, (cell_instances, cell_correct) in enumerate(zip(cells["instance"], cells["correct"], strict=True)):
        order = np.argsort(cell_instances.to_numpy())
        indices, correct = cell_instances.to_numpy()[order], cell_correct.to_numpy()[order]
        # A cell with a few failed requests shares the fit of its whole sample.
        if (is_missing := np.isnan(correct)).mean() > MAX_ERROR_RATE:
            indices, correct = indices[~is_missing], correct[~is_missing]
        if (key := indices.tobytes()) not in models:
            models[key] = fit_propensity_model(features[indices], is_entailed[indices], len(np.unique(groups[indices])))
        if (model := models[key]) is None or len(np.unique(model.is_entailed[~np.isnan(correct)])) < 2:
            continue
        estimate, influence, effective_size = model.estimate_accuracy(correct)
        # The mean of these values is the estimate, and its cluster-robust variance is that of the estimate.
        values = estimate + len(indices) * (influence - influence.mean())
        columns = {"cell": cell, "group_id": groups[indices], "value": values, "size": effective_size}
        cell_rows.append(pl.DataFrame(columns, cell_rows[0].schema))
    linearized = pl.concat(cell_rows, rechunk=True)
    means = compute_clustered_mean(linearized, ["cell"], pl.col("value")).with_columns(
        pl.col("estimate").clip(0, 1), effective_n=linearized.group_by("cell", maintain_order=True).first()["size"]
    )
    estimates = add_wilson_interval(means).join(cells.select("cell", *CELL), on="cell", maintain_order="left")
    return estimates.select(*CELL, matched="estimate", matched_low="ci_low", matched_high="ci_high")


def list_heuristic_members(baseline_predictions: pl.DataFrame) -> pl.DataFrame:
    """List each pair of each `sample` with its `subset`, which is whether the `surface` baseline is correct on it."""
    subset = pl.when(pl.col("correct") == 1).then(pl.lit(ALIGNED)).otherwise(pl.lit(MISLEADING))
    return baseline_predictions.filter(floor="surface").select(*PAIR_COLUMNS, "sample", subset=subset)


def compute_heuristic_accuracy(pairs: pl.DataFrame, members: pl.DataFrame) -> pl.DataFrame:
    """Compute each cell's accuracy on each `subset` of its own sample in `members`."""
    rows = pairs.select(*CELL, "pair_id", "group_id", "correct", "marks", SAMPLE_HASH.over(CELL))
    rows = rows.drop_nulls("correct").join(members, on=[*PAIR_COLUMNS, "sample"], maintain_order="left")
    table = estimate_proportion(rows, (*CELL, "subset"), pl.col("correct"), "accuracy")
    return sort_by_appearance(table, CELL, "subset")

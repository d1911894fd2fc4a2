"""Group the pairs that are not statistically independent."""

import numpy as np
import polars as pl
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components


def compute_connected_groups(premises: pl.Series, hypotheses: pl.Series, *keys: pl.Series) -> pl.Series:
    """Return each pair's connected component, where pairs that share a sentence or a non-null key are connected."""
    sentence_nodes = pl.concat([premises, hypotheses]).rank("dense").to_numpy().astype(np.int64)
    premise_nodes, hypothesis_nodes = np.split(sentence_nodes, 2)
    sources, targets, node_count = premise_nodes, hypothesis_nodes, int(sentence_nodes.max()) + 1
    for key in keys:
        sources = np.concatenate([sources, premise_nodes[key.is_not_null().to_numpy()]])
        targets = np.concatenate([targets, key.drop_nulls().rank("dense").to_numpy().astype(np.int64) + node_count])
        node_count += len(key) + 1
    graph = coo_array((np.ones(len(sources)), (sources, targets)), (node_count, node_count))
    _, components = connected_components(graph, directed=False)
    return pl.Series(components[premise_nodes])

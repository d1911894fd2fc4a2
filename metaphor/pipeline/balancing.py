"""Build the balanced subset of datasets, for `metaphor data --balanced`."""

import logging
from collections.abc import Sequence

import polars as pl

from metaphor.analysis.balancing import select_balanced_pairs
from metaphor.analysis.surface import add_surface_features
from metaphor.data.card import Card
from metaphor.data.instances import load_dataset
from metaphor.reporting.hub_card import BALANCED_SUFFIX, build_hub_card
from metaphor.schema import INSTANCES_FILE, MET

log = logging.getLogger(__name__)


def build_balanced_subset(cards: Sequence[Card]) -> tuple[pl.DataFrame, bytes]:
    """Return the selected `met` pairs of `cards` under new dataset names, and their Hugging Face dataset card.

    Other variants are omitted, because paraphrasing changes overlap and length.
    """
    subsets, source_counts = [], []
    for card in cards:
        pairs = add_surface_features(load_dataset(card, [MET]).variants[MET])
        subset = select_balanced_pairs(pairs)
        log.info("%s: balancing keeps %s of %s pairs.", card.name, f"{subset.height:,}", f"{pairs.height:,}")
        subsets.append(subset.with_columns(pl.col("dataset") + BALANCED_SUFFIX, pl.col("sample_rank").rank("ordinal")))
        source_counts.append(pairs.height)
    instances = pl.concat(subsets).select(INSTANCES_FILE.names()).cast(INSTANCES_FILE)
    return instances, build_hub_card(cards, source_counts, instances)

"""Time the probes and masks on synthetic pairs, and measure how many decoys change when one row is edited.

Run it as `python -m benchmarks.probes [PAIRS [DATASET]...]`, with English datasets.
"""

import logging
import resource
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import polars as pl

from metaphor.data.card import find_cards
from metaphor.data.instances import load_dataset
from metaphor.data.masks import build_masks
from metaphor.data.metaphor_words import extract_markup
from metaphor.data.probes import build_probes
from metaphor.schema import INSTANCES, MET

VOCABULARY_SIZE = 50_000
EDIT_COUNT = 100


def make_synthetic_pairs(count: int) -> pl.DataFrame:
    """Return `count` pairs with 14 words in the premise and 9 in the hypothesis. Word frequencies follow Zipf's law."""
    rng = np.random.default_rng(0)
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    vocabulary = ["".join(rng.choice(letters, rng.integers(4, 11))) for _ in range(VOCABULARY_SIZE)]
    words = pl.Series(["the", "of", "and", "was", *vocabulary])
    weights = 1 / np.arange(1, len(words) + 1)

    def sample_sentences(length: int) -> pl.Series:
        indices = rng.choice(len(words), count * length, p=weights / weights.sum())
        return words.gather(indices).reshape((count, length)).arr.join(" ") + "."

    pairs = pl.DataFrame({"premise": sample_sentences(14), "hypothesis": sample_sentences(9)})
    return pairs.with_columns(dataset=pl.lit("invented"), slices=pl.lit([], INSTANCES["slices"]))


def make_mask_inputs(pairs: pl.DataFrame) -> dict[str, tuple[pl.DataFrame, pl.DataFrame]]:
    """Return the pairs and annotations for each source of metaphorical words. The metaphor is the fourth word."""
    met = pairs.with_row_index("pair_id").with_columns(metaphor_in=pl.lit("premise"))
    premise, pattern = pl.col("premise"), r"^((?:\w+ ){3})(\w+)"
    marked = met.select(premise.str.replace(pattern, "${1}<b>${2}</b>"), "hypothesis")
    contrasts = met.with_columns(premise.gather(pl.col("pair_id") // 2))
    return {
        "metaphor_words": (met, met.select(metaphor_words=premise.str.extract(pattern, 2))),
        "metaphor_markup": (met, extract_markup(marked, pl.all(), ("<b>", "</b>"))),
        "substitution": (
            contrasts.with_columns(hypothesis=premise.str.replace(pattern, "${1}substitute")),
            met.select(substitution=pl.repeat(True, pl.len())),
        ),
    }


def time_variants(label: str, build_variants: Callable[[], dict[str, pl.DataFrame]]) -> None:
    cpu, wall = time.process_time(), time.perf_counter()
    pair_count = max(pairs.height for pairs in build_variants().values())
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
    print(f"{label}, {pair_count:,} pairs: {cpu:.1f} s CPU, {wall:.1f} s wall, process peak {peak:.1f} GB")


def measure_decoy_changes(met: pl.DataFrame) -> list[float]:
    """Replace one hypothesis of `met` at a time, and return each edit's share of other pairs whose decoy changed.

    Every copy of the hypothesis is replaced, so that its rare words leave the vocabulary and one new word enters it.
    """
    before, shares = build_probes(met, ["decoy"])["decoy"], []
    for hypothesis in met.sort("sample_rank")["hypothesis"].head(EDIT_COUNT):
        replacement = f"It was {max(hypothesis.split(), key=len)[::-1]}."
        edited = met.with_columns(pl.col("hypothesis").replace(hypothesis, replacement))
        after = build_probes(edited, ["decoy"])["decoy"].join(before, on=["pair_id", "hypothesis"])
        shares.append((after["premise"] != after["premise_right"]).sum() / after.height)
    return shares


def main(count: str = "1000000", *datasets: str) -> None:
    logging.disable(logging.WARNING)
    pairs = make_synthetic_pairs(int(count))
    time_variants("5 probes", partial(build_probes, pairs))
    for source, inputs in make_mask_inputs(pairs).items():
        time_variants(f"masks from {source}", partial(build_masks, *inputs))
    for card in find_cards(datasets):
        shares = measure_decoy_changes(load_dataset(card, []).variants[MET])
        print(f"{card.name}: an edit changes {np.mean(shares):.3%} of other decoys, at most {max(shares):.2%}")


if __name__ == "__main__":
    main(*sys.argv[1:])

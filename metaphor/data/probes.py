"""Build the probes: rule-based variants of the original pairs that each change one surface feature."""

import logging
from collections.abc import Collection

import numpy as np
import polars as pl

from metaphor.config.sweep import PROBES
from metaphor.data.card import WORDS_PLACEHOLDER
from metaphor.data.languages import get_declared_languages, is_non_english, is_unspaced_script
from metaphor.data.word_lists import WORD_LIST_SCHEMA, build_word_lists
from metaphor.data.words import (
    BATCH_SIZE,
    BoolArray,
    IntArray,
    apply_splitmix64,
    build_word_index,
    compute_group_positions,
    hash_texts,
    join_words,
)
from metaphor.schema import SIDES

log = logging.getLogger(__name__)

# The carrier sentence only mentions the words, so it asserts nothing about them and preserves the label.
ENGLISH_CARRIER_TEMPLATE = f"The spelling list has these words: {WORDS_PLACEHOLDER}."

UNSPACED_REASON = "are in a script without spaces between words (segment the words with spaces to include them)"
_NON_ENGLISH_REASON = (
    "are not in English (in a dataset card, set `echo:` to a sentence in their language, or `language: en` if they "
    "are English)"
)
_NO_NEW_WORD_REASON = "have no hypothesis word that the premise lacks"
_TOO_FEW_WORDS_REASON = "need more decoy words than the other hypotheses have (add more pairs to include them)"
_SINGLE_WORD_REASON = "have no sentence with two different words to reorder"


def build_probes(
    met: pl.DataFrame, names: Collection[str] = PROBES, carriers: pl.Series | None = None
) -> dict[str, pl.DataFrame]:
    """Build the probes in `names` from `met`, one dataset's original pairs. Omit a probe that applies to no pair.

    `carriers` has the sentence that `echo` and `decoy` append to each premise, or null for the English default.
    """
    probes = {
        "hypothesis-only": met.with_columns(premise=pl.lit("")),
        "premise-only": met.with_columns(hypothesis=pl.lit("")),
    }
    word_list_names = [name for name in ("echo", "decoy") if name in names]
    if word_list_names or "shuffled" in names:
        is_unspaced = is_unspaced_script(met["premise"]) | is_unspaced_script(met["hypothesis"])
        if word_list_names:
            if carriers is None:
                carriers = pl.repeat(None, met.height, dtype=pl.String, eager=True)
            probes |= _build_word_list_probes(met, word_list_names, carriers, is_unspaced)
        if "shuffled" in names:
            probes["shuffled"] = _build_shuffled_probe(met, is_unspaced)
    return {
        name: probes[name].with_columns(variant=pl.lit(name))
        for name in PROBES
        if name in names and probes[name].height
    }


def apply_exclusions(met: pl.DataFrame, probe_name: str, masks_by_reason: dict[str, BoolArray]) -> BoolArray:
    """Return the mask of included pairs, and log the count of excluded pairs by the first reason that applies."""
    is_included, reasons = np.ones(met.height, bool), []
    for reason, mask in masks_by_reason.items():
        if count := (is_included & mask).sum():
            reasons.append(f"{count:,} {reason}")
        is_included &= ~mask
    if reasons:
        log.warning(
            "%s: %s of %s pairs are excluded from %s: %s.",
            *(met["dataset"][0], f"{(~is_included).sum():,}", f"{met.height:,}", probe_name, "; ".join(reasons)),
        )
    return is_included


def _build_word_list_probes(
    met: pl.DataFrame, names: list[str], carriers: pl.Series, is_unspaced: BoolArray
) -> dict[str, pl.DataFrame]:
    """Build `echo`, `decoy` or both. They include the same pairs, whichever of them is in `names`."""
    words = build_word_index(pl.concat([met["premise"], met["hypothesis"]]))
    languages = get_declared_languages(met["slices"])
    needs_carrier = carriers.is_null().to_numpy() & is_non_english(languages, words)
    seeds = apply_splitmix64(hash_texts(met["premise"])) + hash_texts(met["hypothesis"])
    # Each language has a separate vocabulary, so that a Hindi pair gets no Swahili decoys.
    pairs = pl.DataFrame({"language": languages, "carrier": carriers}).with_row_index()
    partitions = pairs.filter(~(is_unspaced | needs_carrier)).group_by("language", "carrier").agg("index")["index"]
    frames = [build_word_lists(words, indices.to_numpy().astype(np.int64), seeds) for indices in partitions]
    word_lists = pl.select(pair=pl.int_range(met.height)).join(
        pl.concat([WORD_LIST_SCHEMA.to_frame(), *frames]), on="pair", how="left", maintain_order="left"
    )
    masks_by_reason = {
        UNSPACED_REASON: is_unspaced,
        _NON_ENGLISH_REASON: needs_carrier,
        _NO_NEW_WORD_REASON: word_lists["echo"].is_null().to_numpy(),
        _TOO_FEW_WORDS_REASON: word_lists["decoy"].is_null().to_numpy(),
    }
    is_included = apply_exclusions(met, " and ".join(names), masks_by_reason)
    return {name: _append_word_lists(met, carriers, word_lists[name]).filter(is_included) for name in names}


def _append_word_lists(pairs: pl.DataFrame, carriers: pl.Series, word_lists: pl.Series) -> pl.DataFrame:
    """Append the carrier sentence to each premise, after terminal punctuation if the premise has none."""
    premise, carrier = pl.col("premise"), pl.lit(carriers).fill_null(ENGLISH_CARRIER_TEMPLATE)
    is_terminated = premise.str.contains(r"[\p{Sentence_Terminal}…][\s\p{Pe}\p{Pf}\p{Pi}\"']*$")
    carrier_terminator = carrier.str.extract(r"(\p{Sentence_Terminal})$").fill_null(".")
    parts = carrier.str.split_exact(WORDS_PLACEHOLDER, 1).struct
    terminator = pl.when(is_terminated).then(pl.lit("")).otherwise(carrier_terminator)
    return pairs.with_columns(pl.concat_str(premise, terminator, pl.lit(" "), parts[0], word_lists, parts[1]))


def _build_shuffled_probe(met: pl.DataFrame, is_unspaced: BoolArray) -> pl.DataFrame:
    premises, hypotheses = (
        pl.concat(_shuffle_tokens(batch[side]) for batch in met.iter_slices(BATCH_SIZE)) for side in SIDES
    )
    is_changed = (premises["is_changed"] | hypotheses["is_changed"]).to_numpy()
    is_included = apply_exclusions(met, "shuffled", {UNSPACED_REASON: is_unspaced, _SINGLE_WORD_REASON: ~is_changed})
    return met.with_columns(premise=premises["text"], hypothesis=hypotheses["text"]).filter(is_included)


def _shuffle_tokens(sentences: pl.Series) -> pl.DataFrame:
    """Permute the whitespace-delimited tokens of each sentence. Return the columns `text` and `is_changed`."""
    token_lists = sentences.str.extract_all(r"\S+")
    tokens, token_counts = token_lists.explode(), token_lists.list.len().to_numpy()
    sentence_ids = np.repeat(np.arange(len(sentences)), token_counts)
    positions = compute_group_positions(sentence_ids)
    sort_keys = apply_splitmix64(hash_texts(sentences)[sentence_ids] + positions.astype(np.uint64)) >> np.uint64(32)
    order = np.argsort(sentence_ids << 32 | sort_keys.astype(np.int64), kind="stable")

    def is_changed(order: IntArray) -> BoolArray:
        return np.bincount(sentence_ids[(tokens.gather(order) != tokens).to_numpy()], minlength=len(sentences)) > 0

    # If the permutation leaves a sentence unchanged, rotate it left by one token.
    rotated_order = np.arange(len(tokens)) - positions + (positions + 1) % token_counts[sentence_ids]
    order = np.where(is_changed(order)[sentence_ids], order, rotated_order)
    return pl.DataFrame({"text": join_words(sentence_ids, tokens.gather(order), " "), "is_changed": is_changed(order)})

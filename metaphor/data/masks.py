"""Build `masked`, which hides the metaphorical words, and `masked-control`, which hides as many other content words."""

import numpy as np
import polars as pl

from metaphor.config.sweep import MASKED, MASKED_CONTROL, MASKS
from metaphor.data.languages import is_content_word, is_unspaced_script
from metaphor.data.metaphor_words import MAX_SUBSTITUTED_WORDS, MetaphorWords, locate_metaphor_words
from metaphor.data.probes import UNSPACED_REASON, apply_exclusions
from metaphor.data.words import (
    BATCH_SIZE,
    PROBE_WORD_PATTERN,
    BoolArray,
    IntArray,
    apply_splitmix64,
    compute_group_positions,
    join_words,
)
from metaphor.schema import SIDES

MASK_TOKEN = "___"

# Each match is one word with the text before it. The last match also has the text after its word.
_CHUNK_PATTERN = rf"[^\p{{L}}\p{{N}}]*(?:{PROBE_WORD_PATTERN})(?:[^\p{{L}}\p{{N}}]+$)?"

_NO_SOURCE_REASON = (
    "have no source of metaphorical words (add a column metaphor_words, or set `metaphor_markup` or `substitution` in "
    "a dataset card)"
)
_NO_SIDE_REASON = "have no single figurative sentence, which `substitution` needs (set `metaphor_in`)"
_NO_SUBSTITUTION_REASON = (
    f"have no shared sentence with 1 to {MAX_SUBSTITUTED_WORDS} words that every sentence paired with it replaces"
)
_NO_ANNOTATION_REASON = "have no annotated metaphorical word"
_NO_CONTROL_REASON = "have too few other content words for the control"


def build_masks(met: pl.DataFrame, annotations: pl.DataFrame) -> dict[str, pl.DataFrame]:
    """Build both variants, which have the same pairs, or neither if no pair can be masked.

    Args:
        met: One dataset's original pairs.
        annotations: The sources of the metaphorical words, as `locate_metaphor_words` takes them.
    """
    if not annotations.width:
        apply_exclusions(met, MASKED, {_NO_SOURCE_REASON: np.ones(met.height, bool)})
        return {}
    metaphors = locate_metaphor_words(met, annotations)
    sentences = pl.concat(met.select(SIDES))
    masked = _mask_sentences(sentences, metaphors)
    indices = masked["sentence"].to_numpy()

    def mark_pairs(sentence_indices: IntArray) -> BoolArray:
        return np.bincount(sentence_indices % met.height, minlength=met.height) > 0

    has_no_mask = ~mark_pairs(indices)
    is_unspaced = is_unspaced_script(met["premise"]) | is_unspaced_script(met["hypothesis"])
    uses_substitution = annotations.get_column("substitution", default=pl.Series([False])).to_numpy()
    has_one_side = met["metaphor_in"].is_in(SIDES).fill_null(False).to_numpy()
    masks_by_reason = {
        UNSPACED_REASON: is_unspaced,
        _NO_SIDE_REASON: has_no_mask & uses_substitution & ~has_one_side,
        _NO_SUBSTITUTION_REASON: has_no_mask & uses_substitution,
        _NO_ANNOTATION_REASON: has_no_mask,
        _NO_CONTROL_REASON: mark_pairs(indices[~masked["has_control"].to_numpy()]),
    }
    if not (is_included := apply_exclusions(met, MASKED, masks_by_reason)).any():
        return {}
    texts = {name: sentences.clone().scatter(indices, masked[name]) for name in MASKS}
    return {
        name: met.with_columns(
            variant=pl.lit(name), premise=text.head(met.height), hypothesis=text.tail(met.height)
        ).filter(is_included)
        for name, text in texts.items()
    }


def _mask_sentences(sentences: pl.Series, metaphors: MetaphorWords) -> pl.DataFrame:
    """Return `masked`, `masked-control` and `has_control` for each `sentence` that has a metaphorical word.

    A valid control hides as many words as the mask, and at least as many content words.
    """
    words, locations = metaphors.words, metaphors.locations
    is_content = is_content_word(words.vocabulary)
    is_metaphor = np.zeros(len(words.spelling_ids), bool)
    is_metaphor[words.offsets[locations["sentence"].to_numpy()] + locations["position"].to_numpy()] = True
    frames = [pl.DataFrame(schema={"sentence": pl.Int64, "has_control": pl.Boolean} | dict.fromkeys(MASKS, pl.String))]
    for batch in locations.select(pl.col("sentence").unique(maintain_order=True)).iter_slices(BATCH_SIZE):
        indices = batch["sentence"].to_numpy()
        rows, spelling_ids = words.gather_words(indices)
        positions, word_ids = compute_group_positions(rows), words.vocabulary_ids[spelling_ids]
        masked = np.flatnonzero(is_metaphor[words.offsets[indices][rows] + positions])
        # The order depends only on the sentence's words, with content words first.
        hashes = apply_splitmix64(metaphors.sentence_hashes[indices][rows] + positions.astype(np.uint64))
        priorities = (hashes >> np.uint64(33)).astype(np.int64) + np.where(is_content[word_ids], 0, 1 << 31)
        controls = _select_control_words(rows, word_ids, masked, priorities)
        mask_counts, control_counts = (
            np.array(
                [np.bincount(rows[tokens], weights, len(indices)) for weights in (None, is_content[word_ids[tokens]])]
            )
            for tokens in (masked, controls)
        )
        chunks = sentences.gather(indices).str.extract_all(_CHUNK_PATTERN).explode()
        frames.append(
            batch.with_columns(
                pl.Series("has_control", (control_counts >= mask_counts).all(axis=0)),
                _replace_words(chunks, rows, masked).alias(MASKED),
                _replace_words(chunks, rows, controls).alias(MASKED_CONTROL),
            )
        )
    return pl.concat(frames)


def _select_control_words(rows: IntArray, word_ids: IntArray, masked: IntArray, priorities: IntArray) -> IntArray:
    """Select up to one token per `masked` token of each row, by lowest 32-bit priority. None repeats a masked word."""
    word_keys = pl.Series(rows << 32 | word_ids)
    candidates = np.flatnonzero(~word_keys.is_in(word_keys.gather(masked).implode()).to_numpy())
    candidate_rows = rows[candidates]
    order = np.argsort(candidate_rows << 32 | priorities[candidates], kind="stable")
    is_selected = compute_group_positions(candidate_rows) < np.bincount(rows[masked])[candidate_rows]
    return np.sort(candidates[order][is_selected])


def _replace_words(chunks: pl.Series, rows: IntArray, indices: IntArray) -> pl.Series:
    """Replace the word in each of the `chunks` at `indices`, and join the chunks of each row."""
    replacements = chunks.gather(indices).str.replace(PROBE_WORD_PATTERN, MASK_TOKEN)
    return join_words(rows, chunks.clone().scatter(indices, replacements), "")

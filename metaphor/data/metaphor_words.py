"""Locate the metaphorical words of each pair: from the column `metaphor_words`, from markup, or by substitution.

Sentences are numbered with all premises first, then all hypotheses. A location is a `sentence` and the zero-based
`position` of one of its words.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from metaphor.data.io.cells import NON_TEXT_MARKER, is_placeholder
from metaphor.data.words import (
    BATCH_SIZE,
    PROBE_WORD_PATTERN,
    HashArray,
    IntArray,
    WordIndex,
    apply_splitmix64,
    build_word_index,
    compute_group_positions,
    hash_texts,
)
from metaphor.schema import SIDES

log = logging.getLogger(__name__)

MAX_LISTED_WORDS = 20
MAX_SUBSTITUTED_WORDS = 3

# A column with this prefix is a copy of a sentence column, with `_DELIMITER` before and after each marked span.
MARKED_PREFIX = "marked_"
_DELIMITER = "\x00"
_LOCATIONS = pl.Schema({"sentence": pl.Int64, "position": pl.Int64})


@dataclass(frozen=True)
class MetaphorWords:
    words: WordIndex
    sentence_hashes: HashArray  # Equal for sentences on one side that have the same words in the same order.
    locations: pl.DataFrame  # Sorted and distinct.


def extract_markup(rows: pl.DataFrame, columns: pl.Expr, markup: tuple[str, str]) -> pl.DataFrame:
    """Remove the opening and closing `markup` from `columns`, and add a copy of each with `MARKED_PREFIX`."""
    pattern = "(?s){}(.*?){}".format(*map(pl.escape_regex, markup))
    marked = columns.str.replace_all(_DELIMITER, " ").str.replace_all(pattern, f"{_DELIMITER}${{1}}{_DELIMITER}")
    return rows.with_columns(columns.str.replace_all(pattern, "${1}"), marked.name.prefix(MARKED_PREFIX))


def locate_metaphor_words(met: pl.DataFrame, annotations: pl.DataFrame) -> MetaphorWords:
    """Locate the metaphorical words of one dataset. A sentence that several pairs share gets the union of theirs.

    Args:
        met: The original pairs.
        annotations: One row per pair, with any of the columns `metaphor_words`, `marked_premise`, `marked_hypothesis`
            and `substitution`. The substitution rule applies only to a sentence that has no other annotation.
    """
    phrases = _split_phrases(annotations)
    words = build_word_index(pl.concat([*met.select(SIDES), phrases["phrase"]]))
    hashes = _hash_sentences(words, met.height)
    side = pl.col("metaphor_in")
    sentences = pl.concat(
        met.select(
            pair=pl.int_range(pl.len()),
            is_figurative=side.is_in([name, "both"]).fill_null(True),
            is_only_side=side.eq_missing(name),
        )
        for name in SIDES
    ).with_columns(sentence=pl.int_range(pl.len()), hash=hashes)
    sentences = sentences.filter("is_figurative")
    listed = _locate_phrases(words, phrases.with_columns(index=pl.int_range(pl.len()) + 2 * met.height), sentences)
    _log_unmatched_phrases(met, annotations, listed)
    locations = _resolve_unknown_sides(met, pl.concat([listed, _locate_markup(annotations, sentences)]))
    if "substitution" in annotations:
        candidates = sentences.filter(
            "is_only_side",
            pl.lit(annotations["substitution"]).gather("pair"),
            ~pl.col("hash").is_in(pl.Series(hashes[locations["sentence"].to_numpy()]).implode()),
        )
        locations = pl.concat([locations, _locate_substitutions(words, candidates, met.height)])
    shared = locations.select("position", hash=hashes[locations["sentence"].to_numpy()]).unique()
    return MetaphorWords(words, hashes, sentences.join(shared, on="hash")[_LOCATIONS.names()].sort(pl.all()))


def _iter_batches(indices: IntArray) -> Iterator[IntArray]:
    return (indices[start : start + BATCH_SIZE] for start in range(0, len(indices), BATCH_SIZE))


def _gather_tokens(words: WordIndex, sentence_indices: IntArray) -> pl.DataFrame:
    """Return the `position` and normalized `word` of each token, and its sentence's `row` in `sentence_indices`."""
    rows, spelling_ids = words.gather_words(sentence_indices)
    return pl.DataFrame(
        {"row": rows, "position": compute_group_positions(rows), "word": words.vocabulary_ids[spelling_ids]}
    )


def _hash_sentences(words: WordIndex, pair_count: int) -> HashArray:
    word_hashes = hash_texts(words.vocabulary)[words.vocabulary_ids]
    hashes = np.repeat(np.arange(len(SIDES), dtype=np.uint64), pair_count)
    for batch in _iter_batches(np.arange(len(hashes))):
        rows, spelling_ids = words.gather_words(batch)
        positions = compute_group_positions(rows).astype(np.uint64)
        np.add.at(hashes, batch[rows], apply_splitmix64(word_hashes[spelling_ids] + positions))
    return hashes


def _split_phrases(annotations: pl.DataFrame) -> pl.DataFrame:
    """Return each `pair` and `phrase` of the column `metaphor_words`, whose cells can list several phrases."""
    if "metaphor_words" not in annotations:
        return pl.DataFrame(schema={"pair": pl.Int64, "phrase": pl.String})
    cell = pl.col("metaphor_words")
    cells = annotations.select(cell, pair=pl.int_range(pl.len())).filter(
        cell != NON_TEXT_MARKER,
        cell.str.count_matches(PROBE_WORD_PATTERN) <= MAX_LISTED_WORDS,
    )
    phrases = cells.select("pair", phrase=cell.str.extract_all(r"(?:\d,\d|[^,;|\n])+")).explode("phrase")
    return phrases.filter(pl.col("phrase").str.contains(r"[\p{L}\p{N}]"))


def _locate_phrases(words: WordIndex, phrases: pl.DataFrame, sentences: pl.DataFrame) -> pl.DataFrame:
    """Locate each occurrence of each phrase, or else of each of its words. A pair needs a match for every phrase.

    The column `index` of `phrases` is the phrase's sentence index in `words`.
    """
    candidates = phrases.join(sentences, on="pair", maintain_order="left").select("pair", "index", "sentence")
    frames = [candidates.clear().with_columns(position=pl.lit(0, pl.Int64))]
    offset, length, is_contiguous = map(pl.col, ("offset", "length", "is_contiguous"))
    for batch in candidates.iter_slices(BATCH_SIZE):
        phrase_tokens = _gather_tokens(words, batch["index"].to_numpy()).rename({"position": "offset"})
        matches = (
            _gather_tokens(words, batch["sentence"].to_numpy())
            .join(phrase_tokens.with_columns(length=pl.len().over("row")), on=["row", "word"])
            .with_columns(start=pl.col("position") - offset)
            .with_columns(is_contiguous=pl.len().over("row", "start") == length)
            .filter(offset.n_unique().over("row") == length, is_contiguous | ~is_contiguous.any().over("row"))
        )
        frames.append(batch[matches["row"]].with_columns(matches["position"]))
    matches = pl.concat(frames)
    incomplete = phrases.join(matches, on="index", how="anti")
    return matches.join(incomplete, on="pair", how="anti").select(_LOCATIONS.names())


def _log_unmatched_phrases(met: pl.DataFrame, annotations: pl.DataFrame, locations: pl.DataFrame) -> None:
    if "metaphor_words" not in annotations:
        return
    cell = pl.col("metaphor_words")
    rows = met.select("pair_id", "metaphor_in", annotations["metaphor_words"], pair=pl.int_range(pl.len())).filter(
        pl.col("metaphor_in").ne_missing("neither"),
        ~is_placeholder(cell, "key"),
        cell.str.contains(r"[\p{L}\p{N}]") | (cell == NON_TEXT_MARKER),
        ~pl.col("pair").is_in((locations["sentence"] % met.height).implode()),
    )
    if rows.height:
        pair_id, value = rows["pair_id", "metaphor_words"].row(0)
        log.warning(
            "%s: metaphor_words is ignored in %s of %s pairs, such as pair %s (%s). Write at most %d whole words of "
            "the figurative sentence, as text, with commas between phrases.",
            *(met["dataset"][0], f"{rows.height:,}", f"{met.height:,}", pair_id),
            *("a list or an object" if value == NON_TEXT_MARKER else f'"{value[:60]}"', MAX_LISTED_WORDS),
        )


def _locate_markup(annotations: pl.DataFrame, sentences: pl.DataFrame) -> pl.DataFrame:
    """Locate each word that is wholly or partly inside a marked span."""
    frames = [_LOCATIONS.to_frame()]
    if MARKED_PREFIX + SIDES[0] not in annotations:
        return frames[0]
    texts = pl.concat(annotations[MARKED_PREFIX + side] for side in SIDES)
    rows = sentences.select("sentence", text=texts.gather(sentences["sentence"]))
    text = pl.col("text")
    # Runs of letters become "a" and runs of digits "0", or "b" and "1" inside a span. This preserves word boundaries.
    outside = text.str.replace_all(r"[\p{L}\p{N}--\d]+", "a").str.replace_all(r"\d+", "0")
    inside = text.str.replace_many(["a", "0"], ["b", "1"])
    for batch in rows.filter(text.str.contains(_DELIMITER, literal=True)).iter_slices(BATCH_SIZE):
        segments = batch.with_columns(outside.str.split(_DELIMITER)).explode("text")
        is_inside = compute_group_positions(segments["sentence"].rle_id().to_numpy().astype(np.int64)) % 2 == 1
        skeletons = (
            segments.with_columns(pl.when(pl.Series(is_inside)).then(inside).otherwise(text))
            .group_by("sentence", maintain_order=True)
            .agg(text)
            .with_columns(text.list.join("").str.extract_all(PROBE_WORD_PATTERN))
        )
        tokens = skeletons.with_columns(position=pl.int_ranges(text.list.len())).explode("text", "position")
        frames.append(tokens.filter(text.str.contains("[b1]")).select(_LOCATIONS.names()))
    return pl.concat(frames)


def _resolve_unknown_sides(met: pl.DataFrame, locations: pl.DataFrame) -> pl.DataFrame:
    """Where `metaphor_in` is null and both sentences match, keep the side that matches in more of the pairs."""
    sentence = pl.col("sentence")
    rows = locations.with_columns(pair=sentence % met.height, is_premise=sentence < met.height)
    rows = rows.with_columns(is_unknown=met["metaphor_in"].is_null().gather(rows["pair"]))
    unknown_sides = rows.filter("is_unknown").unique("sentence")["is_premise"]
    is_main_side = pl.col("is_premise") == (2 * unknown_sides.sum() >= len(unknown_sides))
    return rows.filter(~pl.col("is_unknown") | is_main_side | ~is_main_side.any().over("pair"))[_LOCATIONS.names()]


def _locate_substitutions(words: WordIndex, sentences: pl.DataFrame, pair_count: int) -> pl.DataFrame:
    """Locate the words of each shared sentence that no sentence paired with it has, if there are few enough."""
    shared = sentences.select("sentence", "hash", partner_count=pl.len().over("hash")).filter(
        pl.col("partner_count") > 1
    )
    frames = [shared.clear().with_columns(position=pl.lit(0, pl.Int64))]
    for batch in shared.iter_slices(BATCH_SIZE):
        indices = batch["sentence"].to_numpy()
        partner_tokens = _gather_tokens(words, (indices + pair_count) % (2 * pair_count))
        replaced = _gather_tokens(words, indices).join(partner_tokens, on=["row", "word"], how="anti")
        frames.append(batch[replaced["row"]].with_columns(replaced["position"]))
    counts = pl.concat(frames).group_by("hash", "position").agg(pl.first("sentence", "partner_count"), pl.len())
    locations = counts.filter(pl.col("len") == pl.col("partner_count"))
    return locations.filter(pl.len().over("hash") <= MAX_SUBSTITUTED_WORDS).select(_LOCATIONS.names())

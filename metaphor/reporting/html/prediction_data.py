"""Serializes the predictions for the page's search, with each sentence and each distinct answer stored once."""

import base64
import gzip
from dataclasses import dataclass

import polars as pl

from metaphor.analysis.study import Study
from metaphor.reporting.html.table_data import list_subset_members
from metaphor.reporting.word_diff import diff_words
from metaphor.schema import ENTAILMENT, MET, NOT_ENTAILMENT, PAIR_COLUMNS, SIDES, UNPARSED

# A browser can scan this many predictions on each key press.
MAX_PREDICTIONS = 1_000_000
_TRUNCATED_ANSWER_LENGTH = 60
# Text rarely compresses by more than this ratio, so larger input is truncated without a trial compression.
_MAX_COMPRESSION_RATIO = 10
# In the order of `LABEL_NAMES` in page.js. The empty label is a prediction with only a score.
_LABELS = [ENTAILMENT, NOT_ENTAILMENT, UNPARSED, "failed", ""]
_PAIR_KEY = ("dataset", "pair_id")
_SOURCE_KEY = ("model", "prompt", "seed")


@dataclass(frozen=True)
class PackedPredictions:
    content: str
    omissions: list[str]  # One sentence for each kind of data that exceeded a limit.


def compress_json(text: str) -> str:
    """Return `text` gzipped and in base64."""
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=4, mtime=0)).decode()


def pack_predictions(study: Study, max_bytes: int) -> PackedPredictions:
    """Fit the predictions into `max_bytes`: first by truncating long answers, then by sampling pairs."""
    label = pl.when(pl.col("error").is_not_null()).then(pl.lit("failed")).otherwise(pl.col("prediction").fill_null(""))
    rows = study.predictions.select(
        *PAIR_COLUMNS,
        *_SOURCE_KEY,
        label=label.replace_strict(_LABELS, range(len(_LABELS)), return_dtype=pl.Int8),
        answer=pl.coalesce("error", "answer", pl.lit("")),
        score=(100 * pl.col("score").clip(-9999, 9999)).round().cast(pl.Int32),
        is_bound=pl.col("score_is_bound").fill_null(False).cast(pl.Int8),
    ).collect()
    shuffled_pairs = study.instances.select(_PAIR_KEY).unique(maintain_order=True).sort(pl.struct(_PAIR_KEY).hash(0))
    pair_count = shuffled_pairs.height
    sample_size, is_truncated = min(pair_count, pair_count * MAX_PREDICTIONS // rows.height), False
    subset_members = list_subset_members(study)
    is_long = pl.col("answer").str.len_chars() > _TRUNCATED_ANSWER_LENGTH
    while True:
        sample = rows
        if sample_size < pair_count:
            sample = rows.join(shuffled_pairs.head(sample_size), on=_PAIR_KEY, how="semi", maintain_order="left")
        can_truncate = not is_truncated and sample.select(is_long.any()).item()
        if not can_truncate or sample["answer"].unique().str.len_bytes().sum() < _MAX_COMPRESSION_RATIO * max_bytes:
            content = compress_json(_encode_columns(sample, study.instances, subset_members).write_ndjson())
            if len(content) <= max_bytes or not sample_size:
                break
        if can_truncate:
            tail = "…" + pl.col("answer").str.tail(_TRUNCATED_ANSWER_LENGTH)
            rows, is_truncated = rows.with_columns(answer=pl.when(is_long).then(tail).otherwise("answer")), True
        else:
            sample_size = int(0.9 * sample_size * max_bytes / len(content))
    omissions = []
    if is_truncated:
        omissions.append(f"Long answers are truncated to their last {_TRUNCATED_ANSWER_LENGTH} characters.")
    if sample_size < pair_count:
        omissions.append(
            f"The search and its counts cover a random {sample_size:,} of the {pair_count:,} pairs, with "
            f"{sample.height:,} of the {rows.height:,} predictions. The tables use them all."
        )
    return PackedPredictions(content, omissions)


def _encode_columns(rows: pl.DataFrame, instances: pl.DataFrame, subset_members: pl.DataFrame) -> pl.DataFrame:
    """Return one row of lists. A pair's instances are contiguous, with `met` first, and so are their predictions."""
    instances = (
        instances.join(rows.select(PAIR_COLUMNS).unique(), on=PAIR_COLUMNS, how="semi", maintain_order="left")
        .with_row_index("pair_index")
        .with_columns(pl.col("pair_index").min().over(_PAIR_KEY))
        .sort("pair_index", pl.col("variant") != MET, maintain_order=True)
        .with_row_index("instance_index")
    )
    instance_indices = instances.select(*PAIR_COLUMNS, "instance_index")
    sources = rows.select(_SOURCE_KEY).unique(maintain_order=True).with_row_index("source_index")
    answers = rows.select("answer").unique(maintain_order=True).with_row_index("answer_index")
    encoded_rows = (
        rows.join(instance_indices, on=PAIR_COLUMNS)
        .join(sources, on=_SOURCE_KEY, nulls_equal=True)
        .join(answers, on="answer")
        .sort("instance_index", "source_index")
    )
    encoded_instances = instances.select(
        *("pair_index", *PAIR_COLUMNS, "gold", *SIDES, pl.col("overlap").round(2)),
        count=encoded_rows.group_by("instance_index", maintain_order=True).len()["len"],
        diff=_compute_diff_lengths(instances),
    )
    subsets = (
        subset_members.join(instance_indices, on=PAIR_COLUMNS, maintain_order="left")
        .group_by("subset", maintain_order=True)
        .agg(instance_indices="instance_index")
    )
    parts = [
        encoded_rows.select(pl.col("source_index", "label", "answer_index", "score", "is_bound").implode()),
        encoded_instances.select(instances=pl.struct(pl.all()).implode()),
        sources.select(sources=pl.struct(_SOURCE_KEY).implode()),
        answers.select(answers=pl.col("answer").implode()),
        subsets.select(subsets=pl.struct(pl.all()).implode()),
    ]
    return pl.DataFrame([column for part in parts for column in part])


def _compute_diff_lengths(instances: pl.DataFrame) -> pl.Series:
    """Return, for each sentence of `instances`, the word counts of its runs in a diff against `met`."""

    def count_run_words(original: str | None, sentence: str) -> list[int]:
        if original is None or original == sentence:
            return []
        return [len(run.split()) for run in diff_words(original, sentence)[1]]

    originals = instances.filter(variant=MET)
    joined = instances.join(originals, on="pair_index", how="left", suffix="_met", maintain_order="left")
    sentences = joined.select(name for side in SIDES for name in (f"{side}_met", side))
    lengths = [[count_run_words(*row[:2]), count_run_words(*row[2:])] for row in sentences.rows()]
    return pl.Series(lengths, dtype=pl.List(pl.List(pl.Int64)))

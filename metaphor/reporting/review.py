"""Selects the paraphrases for manual review in review.csv, and summarizes the verdicts entered there."""

import hashlib
import json
from dataclasses import dataclass

import polars as pl
from rapidfuzz.distance import OSA

from metaphor.analysis.audit import compute_reviewer_agreement
from metaphor.analysis.intervals import estimate_proportion
from metaphor.reporting.review_file import (
    FAULT_COLUMNS,
    FLAG_COLUMNS,
    GENERATED_COLUMNS,
    JUDGE_COLUMN,
    TEXT_COLUMNS,
    VERDICT_VALUES,
)
from metaphor.schema import PAIR_COLUMNS, SIDES

_SAMPLE_SIZE = 50
# An entry stays with a pair if the edit distance of each of its sentences is at most this.
_MAX_TYPO_DISTANCE = 3


@dataclass(frozen=True)
class Review:
    rows: pl.DataFrame  # The content of the next review.csv.
    rates: pl.DataFrame  # The rate of each fault, according to the reviewer.
    agreement: pl.DataFrame  # The agreement between the reviewer and the audit.


def build_review(
    paraphrases: pl.DataFrame, entries: pl.DataFrame, audit: pl.DataFrame, previous_texts: pl.DataFrame | None = None
) -> Review:
    """Join the reviewer's `entries` to `paraphrases`. `previous_texts` maps edited sentences to their current text."""
    contents = paraphrases.select(*TEXT_COLUMNS.values(), "gold").rows()
    keys = [f"k{hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]}" for content in contents]
    paraphrases = paraphrases.with_columns(key=pl.Series(keys, dtype=pl.String))
    entries = _rekey_edited_entries(entries, paraphrases, previous_texts)
    # The keys are hashes of the text, so their order is random. A sampled pair with an entry stays in the sample.
    was_sampled = pl.col("key").is_in(entries.filter(random_sample="yes")["key"].implode())
    sample_rank = pl.struct(~was_sampled.alias("was_sampled"), "key").rank("dense").over("dataset", "variant")
    reviewer_cells = entries.select("key", pl.exclude(GENERATED_COLUMNS)).rename(_prefix_reviewer_column)
    pairs = (
        paraphrases.with_columns(is_sampled=was_sampled | (sample_rank <= _SAMPLE_SIZE))
        .join(reviewer_cells, on="key", how="left", maintain_order="left")
        .join(
            audit.select(*PAIR_COLUMNS, "judge", *FLAG_COLUMNS.values()),
            on=PAIR_COLUMNS,
            how="left",
            maintain_order="left",
        )
    )
    flags = [
        pl.col(flag).replace_strict({True: "yes", False: "no"}, default=None).alias(name)
        for name, flag in FLAG_COLUMNS.items()
    ]
    reviewer_columns = [name for name in entries.columns if name not in GENERATED_COLUMNS]
    is_selected = pl.col("is_sampled") | (pl.col("times_lost") > 0) | pl.col("key").is_in(entries["key"].implode())
    selected_rows = (
        pairs.filter(is_selected)
        .sort("is_sampled", "times_lost", descending=True, maintain_order=True)
        .unique("key", keep="first", maintain_order=True)
        .select(
            *("key", "dataset", "variant", "pair_id"),
            pl.when("is_sampled").then(pl.lit("yes")).otherwise(pl.lit("no")).alias("random_sample"),
            pl.col("times_lost").cast(pl.String),
            "gold",
            *(pl.col(source).alias(name) for name, source in TEXT_COLUMNS.items()),
            *(pl.col(_prefix_reviewer_column(name)).alias(name) for name in reviewer_columns),
            *([*flags, pl.col("judge").alias(JUDGE_COLUMN)] if audit.height else []),
        )
    )
    # Entries for pairs that are no longer in the run are preserved.
    unmatched_entries = entries.join(selected_rows, on="key", how="anti").select(selected_rows.columns)
    return Review(pl.concat([selected_rows, unmatched_entries]), _compute_fault_rates(pairs), _compute_agreement(pairs))


def _rekey_edited_entries(
    entries: pl.DataFrame, pairs: pl.DataFrame, previous_texts: pl.DataFrame | None
) -> pl.DataFrame:
    """Update the key of each entry whose pair has had a typo fixed, in the original or in the paraphrase."""
    unmatched_entries = entries.join(pairs, on="key", how="anti").select("key", "variant", "gold", *TEXT_COLUMNS)
    unmatched_entries = unmatched_entries.drop_nulls()
    if previous_texts is not None:
        unmatched_entries = unmatched_entries.join(previous_texts, on=SIDES, how="left")
    originals = {f"{side}_met": pl.coalesce(f"^{side}_now$", side) for side in SIDES}
    unmatched_pairs = pairs.join(entries, on="key", how="anti").select(
        "variant", "gold", *originals, new_key="key", new_texts=pl.concat_list(TEXT_COLUMNS.values())
    )
    candidates = unmatched_entries.select(
        "key", "variant", "gold", old_texts=pl.concat_list(list(TEXT_COLUMNS)), **originals
    ).join(unmatched_pairs, on=["variant", "gold", *originals])
    old_keys = {
        new_key: old_key
        for old_key, new_key, old_texts, new_texts in candidates["key", "new_key", "old_texts", "new_texts"].rows()
        if max(map(OSA.distance, old_texts, new_texts, strict=True)) <= _MAX_TYPO_DISTANCE
    }
    return entries.with_columns(pl.col("key").replace({old_key: new_key for new_key, old_key in old_keys.items()}))


def _prefix_reviewer_column(name: str) -> str:
    """Prefix `name`, so that a column that the reviewer added cannot collide with a column of the analysis."""
    return name if name == "key" else f"entered {name}"


def _parse_verdicts(fault: str) -> pl.Expr:
    verdicts = pl.col(_prefix_reviewer_column(fault)).str.strip_chars().str.to_lowercase()
    return verdicts.replace_strict(VERDICT_VALUES, default=None)


def _compute_fault_rates(pairs: pl.DataFrame) -> pl.DataFrame:
    verdicts = pl.concat(
        pairs.filter(condition).select(
            *("dataset", "variant", "group_id"),
            pairs=pl.lit(subset),
            fault=pl.lit(fault.replace("_", " ")),
            has_fault=_parse_verdicts(fault),
        )
        for subset, condition in {"random sample": pl.col("is_sampled"), "lost": pl.col("times_lost") > 0}.items()
        for fault in FAULT_COLUMNS
    )
    rates = estimate_proportion(verdicts, ("dataset", "variant", "pairs", "fault"), pl.col("has_fault"), "rate")
    return rates.sort("dataset", "variant", maintain_order=True)


def _compute_agreement(pairs: pl.DataFrame) -> pl.DataFrame:
    verdicts = pl.concat(
        pairs.select(
            *("dataset", "variant", "group_id"),
            fault=pl.lit(fault.replace("_", " ")),
            person=_parse_verdicts(fault),
            flagged=pl.col(fault).cast(pl.Float64),
        )
        for fault in FAULT_COLUMNS
    )
    return compute_reviewer_agreement(verdicts).sort("dataset", "variant", maintain_order=True)

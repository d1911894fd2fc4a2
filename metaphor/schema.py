"""Define the table schemas and their reserved values."""

from collections.abc import Collection
from typing import Any

import polars as pl

ENTAILMENT = "entailment"
NOT_ENTAILMENT = "not_entailment"
UNPARSED = "unk"

MET = "met"
LIT = "lit"

SIDES = ("premise", "hypothesis")
PAIR_COLUMNS = ("dataset", "variant", "pair_id")

# The `dataset` value of a row that pools all datasets.
POOLED = "all"
# The name of an average over datasets or languages.
AVERAGE = "(average)"

SAMPLE_DATASET = "sample"

# The `prompt` value for a classifier, which takes no prompt.
CLASSIFIER = "classifier"

# A row is not scored if the tokenizer cannot encode more than this fraction of one of its sentences.
MAX_LOST_TEXT = 0.5

# The names of the slice that identifies a pair's language.
LANGUAGE_SLICE_NAMES = ("language", "lang")
# These scripts are written without spaces between words.
UNSPACED_SCRIPTS = (
    r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\p{Javanese}\p{Balinese}\p{Yi}"
)

BASE_INSTANCE = pl.Schema(
    dict.fromkeys(("dataset", "variant", "pair_id", "group_id", "premise", "hypothesis", "gold"), pl.String)
)

# The subsets of its dataset that a pair belongs to, such as a genre. A slice can have several values.
SLICES: Any = pl.List(pl.Struct({"slice": pl.String, "value": pl.String}))

# A sample of N pairs is those whose `sample_rank` is at most N. `metaphor_in` is null if it is not annotated.
# `pair_key` is initially a hash of the original pair. A run directory preserves it across edits to the data file.
INSTANCES = pl.Schema(
    [
        *BASE_INSTANCE.items(),
        ("sample_rank", pl.Int64),
        ("metaphor_in", pl.String),
        ("slices", SLICES),
        ("pair_key", pl.UInt64),
        ("source_label", pl.String),  # The label in the data file, such as `neutral`.
    ]
)

# `text` is the pair rendered in the prompt's layout. The instruction and label words are stored once, in `run.json`.
REQUESTS = pl.Schema(
    {
        "request_id": pl.String,
        "model": pl.String,
        "prompt": pl.String,
        "seed": pl.Int64,
        "text": pl.String,
    }
)

# The `answer` to a scoring request is its most probable continuation.
GENERATIONS = pl.Schema(
    {
        "request_id": pl.String,
        "input": pl.String,
        "prompt_tokens": pl.Int64,
        "answer": pl.String,
        "p_entailment": pl.Float64,
        "label_mass": pl.Float64,
        "error": pl.String,
        "cut_off": pl.Boolean,
        "score": pl.Float64,  # The log odds of the labels, or the log probability of a single continuation.
        "error_code": pl.String,
        "score_is_bound": pl.Boolean,  # The true log odds have the sign of `score`, and at least its magnitude.
    }
)

# Each row has the fraction of `text` that the tokenizer of the model at `revision` cannot encode.
LOST_TEXT = pl.Schema({"revision": pl.String, "text": pl.String, "lost_text": pl.Float64})

PREDICTIONS = pl.Schema(
    {
        "model": pl.String,
        "prompt": pl.String,
        "seed": pl.Int64,
        "request_id": pl.String,
        **dict.fromkeys(BASE_INSTANCE, pl.String),
        "answer": pl.String,
        "prediction": pl.String,
        "correct": pl.Boolean,
        "p_entailment": pl.Float64,
        "label_mass": pl.Float64,
        "error": pl.String,
        "cut_off": pl.Boolean,  # Whether the response was truncated at `max_tokens`, or null if not recorded.
        "score": pl.Float64,  # Higher values favor entailment. In log odds if `p_entailment` is not null.
        "metaphor_in": pl.String,
        "slices": SLICES,
        "lost_text": pl.Float64,  # The largest fraction of a sentence that the tokenizer cannot encode.
        "error_code": pl.String,
        "score_is_bound": pl.Boolean,
        "source_label": pl.String,
    }
)

# These are computed from a pair's text when `instances.parquet` and `predictions.parquet` are written.
SURFACE_FEATURES = pl.Schema({"overlap": pl.Float64, "length": pl.Float64})
INSTANCES_FILE = pl.Schema({**INSTANCES, **SURFACE_FEATURES})
PREDICTIONS_FILE = pl.Schema({**PREDICTIONS, **SURFACE_FEATURES})

REWRITES = pl.Schema(dict.fromkeys(("dataset", "sentence", "paraphrase", "error", "reply", "request_id"), pl.String))

# These flags are null if the judge's response is missing or unparsed.
JUDGE_FLAGS = ("still_metaphorical", "label_shift")
COMPUTED_FLAGS = ("overlap_decrease", "unchanged")
AUDIT = pl.Schema(
    dict.fromkeys((*PAIR_COLUMNS, "group_id", *SIDES, "judge"), pl.String)
    | dict.fromkeys((*JUDGE_FLAGS, *COMPUTED_FLAGS, "passes"), pl.Boolean)
)


def is_instance_table(column_names: Collection[str]) -> bool:
    """Return whether `column_names` are the columns of an `instances.parquet`, of any format version."""
    return {*BASE_INSTANCE, "sample_rank"} <= set(column_names)

"""Splitting of sorted requests into batches of a few seconds each, because responses are saved once per batch.

Batch sizes are estimated, never timed: in bfloat16 a response depends on its batch, so equal runs need equal batches.
"""

import math
from collections.abc import Mapping, Sequence

import polars as pl
from rapidfuzz import process
from rapidfuzz.distance import Prefix

from metaphor.engines.protocol import Request, ScoringRequest
from metaphor.engines.registry import LOCAL_ENGINES
from metaphor.execution.placement import Placement
from metaphor.models.definitions import LocalModel

BYTES_PER_TOKEN = 4
_TARGET_BATCH_SECONDS = 15
_CHAT_TEMPLATE_TOKENS = 10
_MAX_BATCH_SIZE = 4096
_MAX_API_BATCH_SIZE = 256
_PREFIX_CHUNK_SIZE = 50_000
# A decode step reads all the weights, however few sequences are unfinished. Long responses therefore get a multiple
# of the token budget, and a minimum batch size.
_MAX_SHORT_RESPONSE_TOKENS = 32
_LONG_BUDGET_FACTOR = 6
_MIN_LONG_BATCH_SIZE = 8
# Each replica gets several batches, so that all have work and progress is visible, but not below these batch sizes.
_BATCHES_PER_REPLICA = 8
_MIN_SHORT_SPLIT_SIZE = 64
_MIN_LONG_SPLIT_SIZE = 256
# Without prefix sharing, a decoder prefills a prompt about this many times to score the spellings of two labels.
_SPELLING_PASSES = 4
# Low estimates of FLOP/s, so that a slow machine still saves a batch within 30 seconds.
_GPU_FLOPS = 100e12
_CORE_FLOPS = 40e9
_CORE_FLOPS_BFLOAT16 = 300e9
# Assumed values, because vLLM has not been timed on a GPU.
_COMPILE_SECONDS = 60
_COMPILE_SAVING_FRACTION = 0.1
_CUDA_GRAPH_SAVING_SECONDS = 0.01  # Per decode step.


def batch_by_calls(requests: pl.DataFrame, calls_per_minute: float | None) -> list[pl.DataFrame]:
    """Batch API requests. The engine prefetches across batches, so small batches do not limit throughput."""
    calls_per_batch = (calls_per_minute or math.inf) * _TARGET_BATCH_SECONDS / 60
    return list(requests.iter_slices(math.ceil(min(_MAX_API_BATCH_SIZE, calls_per_batch))))


def batch_by_tokens(
    requests: pl.DataFrame,
    model: LocalModel,
    templates: Mapping[str, Request],
    placement: Placement,
    has_native_bfloat16: bool,
) -> list[pl.DataFrame]:
    """Batch a local model's requests by their estimated prefill and decode tokens."""
    prompt_bytes = pl.col("text").str.len_bytes()
    if LOCAL_ENGINES[model.engine].shares_prefixes(model):
        prompt_bytes -= _compute_shared_prefix_lengths(requests["text"])
    else:
        prompt_bytes += pl.col("prompt").replace_strict(
            {name: len(template.instruction) for name, template in templates.items()}
        )
        # Only requests of equal length share a forward pass.
        requests = requests.sort("prompt", prompt_bytes, maintain_order=True)
        if not model.config.is_encoder_decoder:
            word_scoring_prompts = [
                name
                for name, template in templates.items()
                if isinstance(template, ScoringRequest) and template.as_words
            ]
            prompt_bytes *= pl.when(pl.col("prompt").is_in(word_scoring_prompts)).then(_SPELLING_PASSES).otherwise(1)
    token_count = prompt_bytes / BYTES_PER_TOKEN + _CHAT_TEMPLATE_TOKENS + pl.col("expected_tokens")
    token_budget = _compute_token_budget(model, placement, has_native_bfloat16)
    is_long = pl.col("expected_tokens") > _MAX_SHORT_RESPONSE_TOKENS
    split_size = pl.lit(math.ceil(requests.height / (_BATCHES_PER_REPLICA * placement.replica_count)))
    min_split_size = pl.when(is_long).then(_MIN_LONG_SPLIT_SIZE).otherwise(_MIN_SHORT_SPLIT_SIZE)
    max_batch_size = split_size.clip(min_split_size, _MAX_BATCH_SIZE)
    # A request's cost is the fraction of a batch that it fills.
    long_cost = (token_count / (token_budget * _LONG_BUDGET_FACTOR)).clip(upper_bound=1 / _MIN_LONG_BATCH_SIZE)
    cost = pl.when(is_long).then(long_cost).otherwise(token_count / token_budget).clip(1 / max_batch_size, 1)
    batch_index = ((cost.cum_sum() - cost) + 1e-6).floor()
    batch_sizes = requests.select(batch_index.rle().struct.field("len")).to_series()
    return [requests.slice(end - size, size) for size, end in zip(batch_sizes, batch_sizes.cum_sum(), strict=True)]


def should_compile(batches: Sequence[pl.DataFrame], model: LocalModel, placement: Placement) -> bool:
    """Estimate whether compilation and CUDA graph capture save a replica more time than they cost."""
    if not placement.gpus_per_replica:
        return False
    decode_steps = sum(batch.select(pl.col("expected_tokens").max()).item() for batch in batches)
    token_count = (pl.col("text").str.len_bytes() / BYTES_PER_TOKEN + pl.col("expected_tokens")).sum()
    flop_count = 2 * model.config.parameters * sum(batch.select(token_count).item() for batch in batches)
    compute_seconds = flop_count / (_GPU_FLOPS * placement.gpus_per_replica)
    saved_seconds = _COMPILE_SAVING_FRACTION * compute_seconds + _CUDA_GRAPH_SAVING_SECONDS * decode_steps
    return bool(saved_seconds / placement.replica_count > _COMPILE_SECONDS)


def _compute_token_budget(model: LocalModel, placement: Placement, has_native_bfloat16: bool) -> float:
    """Estimate the number of tokens that one replica processes in `_TARGET_BATCH_SECONDS`."""
    min_tokens = 0
    if not placement.gpus_per_replica:
        core_flops = _CORE_FLOPS_BFLOAT16 if has_native_bfloat16 and model.dtype == "bfloat16" else _CORE_FLOPS
        flops = placement.cpus_per_replica**0.8 * core_flops
    elif model.dtype == "float32":
        flops = placement.gpus_per_replica * _GPU_FLOPS / 10
    else:
        flops = placement.gpus_per_replica * _GPU_FLOPS
        min_tokens = LOCAL_ENGINES[model.engine].min_gpu_batch_tokens
    return float(max(min_tokens, _TARGET_BATCH_SECONDS * flops / (2 * model.config.parameters)))


def _compute_shared_prefix_lengths(texts: pl.Series) -> pl.Series:
    """Return the number of leading characters that each text shares with the previous text."""
    offsets = range(0, len(texts) - 1, _PREFIX_CHUNK_SIZE)
    chunks = (texts.slice(offset, _PREFIX_CHUNK_SIZE + 1).to_list() for offset in offsets)
    lengths = (pl.Series(process.cpdist(chunk[:-1], chunk[1:], scorer=Prefix.similarity)) for chunk in chunks)
    return pl.concat([pl.Series([0]), *(chunk_lengths.cast(pl.Int64) for chunk_lengths in lengths)])

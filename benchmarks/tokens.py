"""Count the prompt tokens that vLLM must prefill on a GPU, from the real requests in their real order.

Nothing is timed and no GPU is needed. vLLM reuses whole blocks, and always computes a prompt's last token. The cache is
assumed never to evict a block, which favors the unsorted orders.
"""

import argparse
import tempfile
from collections.abc import Iterable
from pathlib import Path

import polars as pl

from benchmarks.workload import add_options, make_workload
from metaphor.engines.local.prefix_tree import count_tree_nodes
from metaphor.engines.local.vllm import GPU_BLOCK_SIZE
from metaphor.execution.batching import batch_by_tokens
from metaphor.execution.nodes import NodeGroup
from metaphor.execution.placement import Placement
from metaphor.models.tokenizer import Tokenizer
from metaphor.reporting.terminal import print_table

_DEFAULT_BLOCK_SIZE = 64
# The parameter count, the GPU count, and each GPU's published dense bfloat16 FLOP/s and memory bytes per second.
_PLACEMENTS = {
    "4B on an H100": (4e9, 1, 989e12, 3.35e12),
    "8B on an H100": (8e9, 1, 989e12, 3.35e12),
    "70B on 4 H100s": (70e9, 4, 989e12, 3.35e12),
    "8B on an A10G": (8e9, 1, 70e12, 0.6e12),
    "70B on 4 L40Ss": (70e9, 4, 362e12, 0.864e12),
}
_EFFICIENCY = 0.6


def count_prefill_tokens(engines: Iterable[Iterable[list[int]]], block_size: int) -> int:
    """Count the prefill tokens. Each of `engines` starts with an empty cache, and processes its prompts in order."""
    total = 0
    for prompts in engines:
        cached: set[int] = set()
        for tokens in prompts:
            block_hashes = [hash(tuple(tokens[:end])) for end in range(block_size, len(tokens) + 1, block_size)]
            reused_count = min(
                sum(block_hash in cached for block_hash in block_hashes), (len(tokens) - 1) // block_size
            )
            total += len(tokens) - reused_count * block_size
            cached.update(block_hashes)
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser, job="paper")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        workload = make_workload(options, Path(temp_directory))
    rows, sorted_requests = (
        pl.concat(task.build_requests() for task in workload.requests.tasks),
        workload.requests.build_requests(),
    )
    model, prompts = workload.model.model_copy(update={"engine": "vllm"}), workload.requests.build_request_templates()
    encoded = Tokenizer(workload.model_directory, model.format, model.template_options).encode(
        workload.build_engine_requests(workload.table)
    )
    tokens = dict(zip(workload.table["request_id"], (prompt.token_ids for prompt in encoded), strict=True))

    def get_tokens(part: pl.DataFrame) -> list[list[int]]:
        return [tokens[request_id] for request_id in part["request_id"]]

    def make_batches(parameters: float, gpus: int) -> list[pl.DataFrame]:
        resized_model = model.model_copy(update={"config": model.config.model_copy(update={"parameters": parameters})})
        return batch_by_tokens(
            sorted_requests, resized_model, prompts, Placement(NodeGroup(1, 80, 0, gpus), gpus, 1), True
        )

    paper_engines = [get_tokens(part) for part in rows.partition_by("prompt", "dataset", "variant")]
    batch_tokens = [get_tokens(batch) for batch in make_batches(8e9, 1)]
    counts = {
        "No sharing": sum(map(len, get_tokens(rows))),
        f"The authors' way: {len(paper_engines)} engines, default blocks": count_prefill_tokens(
            paper_engines, _DEFAULT_BLOCK_SIZE
        ),
        f"The same with blocks of {GPU_BLOCK_SIZE}": count_prefill_tokens(paper_engines, GPU_BLOCK_SIZE),
        "One engine, default blocks": count_prefill_tokens([get_tokens(rows)], _DEFAULT_BLOCK_SIZE),
        "Ours, one replica": count_prefill_tokens([get_tokens(sorted_requests)], GPU_BLOCK_SIZE),
        "Ours, if no block outlived its batch (8B)": count_prefill_tokens(batch_tokens, GPU_BLOCK_SIZE),
        "One prefix tree": count_tree_nodes(list(tokens.values())),
    }
    table = pl.DataFrame({"strategy": counts.keys(), "tokens": counts.values()})
    print_table("Prompt tokens computed", table.with_columns((pl.col("tokens") / pl.min("tokens")).alias("× the tree")))

    # As a batch drains, each of its last decode steps reads all the weights for only a few requests.
    drains = []
    for name, (parameters, gpus, flops, bandwidth) in _PLACEMENTS.items():
        batch_count = len(make_batches(parameters, gpus))
        prefill_seconds = 2 * parameters * counts["Ours, one replica"] / (gpus * flops * _EFFICIENCY)
        drain_seconds = batch_count * model.max_tokens * 2 * parameters / (gpus * bandwidth * _EFFICIENCY)
        drains.append(
            (name, batch_count, prefill_seconds / batch_count, 100 * drain_seconds / (prefill_seconds + drain_seconds))
        )
    columns = ["placement", "batches", "seconds per batch", "draining (%)"]
    print_table(f"Estimated at {_EFFICIENCY:.0%} of the published rates", pl.DataFrame(drains, columns, orient="row"))


if __name__ == "__main__":
    main()

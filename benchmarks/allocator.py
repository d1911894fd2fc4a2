"""Measure the CPU time and page faults that `keep_freed_memory` saves in a CPU forward pass.

Usage: python -m benchmarks.allocator
"""

import resource
import time

import torch
from transformers import LlamaConfig, LlamaModel

from metaphor.runtime.allocator import keep_freed_memory

_PASS_COUNT = 3


def main() -> None:
    # Two layers of a 0.5B model, whose MLP activations exceed glibc's largest mmap threshold at 2,048 tokens.
    config = LlamaConfig(
        vocab_size=8, hidden_size=896, intermediate_size=4864, num_hidden_layers=2, num_attention_heads=14
    )
    model, token_ids = LlamaModel(config).eval(), torch.zeros((16, 128), dtype=torch.long)
    for keep in (False, True, False, True):
        keep_freed_memory(keep=keep)
        with torch.inference_mode():
            model(token_ids, use_cache=False)  # Warm-up.
            start_seconds, start_faults = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            for _ in range(_PASS_COUNT):
                model(token_ids, use_cache=False)
        cpu_seconds = (time.process_time() - start_seconds) / _PASS_COUNT
        fault_count = (resource.getrusage(resource.RUSAGE_SELF).ru_minflt - start_faults) // _PASS_COUNT
        print(f"{keep=}: {cpu_seconds:.2f} CPU seconds and {fault_count:,} page faults per pass", flush=True)


if __name__ == "__main__":
    main()

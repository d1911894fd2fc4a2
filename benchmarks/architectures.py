"""Time the Transformers engine on several architectures of SmolLM2-135M's shape, relative to Llama.

The weights are random, and every response runs to its five tokens. The times exclude loading.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import polars as pl
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gpu import SETTINGS, measure_seconds
from benchmarks.synthetic import build_local_model, make_requests, make_tokenizer
from metaphor.engines.local.transformers import open_engine
from metaphor.reporting.terminal import print_table
from metaphor.runtime import hardware

SHAPE = {
    **{"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152},
    **{"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64, "tie_word_embeddings": True},
    **{"pad_token_id": 2, "bos_token_id": 1, "eos_token_id": 2},
}
# Each entry sizes the parts that Llama lacks, so that a token costs about the same FLOPs.
ARCHITECTURES = {
    "llama": {},
    "phi3": {},
    "olmo3": {},
    "gemma4_text": {"global_head_dim": 64, "hidden_size_per_layer_input": 0},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 768},
    "lfm2": {"layer_types": ["conv", "conv", "full_attention"] * 10, "block_auto_adjust_ff_dim": False},
    "qwen3_5_text": {
        **{"linear_num_key_heads": 4, "linear_num_value_heads": 4},
        **{"linear_key_head_dim": 64, "linear_value_head_dim": 64},
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architectures", nargs="+", choices=ARCHITECTURES, default=list(ARCHITECTURES))
    parser.add_argument("--requests", type=int, default=128, help="all of one prompt, as in a run's batch")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    requests = make_requests(5 * options.requests)
    requests, tokenizer, rows = requests[2 * options.requests :][: options.requests], make_tokenizer(), []
    for model_type in options.architectures:
        with tempfile.TemporaryDirectory() as model_directory:
            config = AutoConfig.for_model(model_type, **SHAPE | ARCHITECTURES[model_type])
            AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(model_directory)
            tokenizer.save_pretrained(model_directory)
            engine = open_engine(build_local_model(Path(model_directory), hardware.get_preferred_dtype()), SETTINGS)
            seconds = measure_seconds(partial(engine.process_requests, requests))
            rows.append(
                (
                    model_type,
                    type(engine.backend).__name__,
                    seconds,
                    f"{seconds / (rows[0][2] if rows else seconds):.2f}×",
                )
            )
            engine.close()
    columns = ["architecture", "backend", "seconds", "relative to the first"]
    print_table(
        f"{len(requests)} requests in {hardware.get_preferred_dtype()}", pl.DataFrame(rows, columns, orient="row")
    )


if __name__ == "__main__":
    main()

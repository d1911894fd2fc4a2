"""Check the Transformers engine on this machine's accelerator, and time it on a 7B model with random weights.

It needs no Ray, Polars or downloads. The check compares each backend's float32 responses with plain `generate`. The
peer in the timings is `generate` on batches of similar lengths, at the best of three batch sizes. `--shape tiny` is
quick enough for a CPU.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from benchmarks.flops import count_model_flops, measure_matmul_flops
from benchmarks.synthetic import build_local_model, make_requests, make_tokenizer
from metaphor.engines.local.engine import LocalEngine, encode_scoring_requests
from metaphor.engines.local.transformers import open_engine
from metaphor.engines.protocol import GenerationRequest, ReplicaSettings, ScoringRequest
from metaphor.runtime import hardware
from tests.architectures import save_random_weights

SHAPES = {
    "7b": {  # The shape of Mistral-7B.
        **{"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 32768},
        **{"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "initializer_range": 0.02},
    },
    "tiny": {"vocab_size": 32768},
}
SETTINGS = ReplicaSettings(max_request_length=4000)
TOLERANCE = 1e-3


def load_reference_model(model_directory: Path, dtype: str) -> Any:
    is_seq2seq = transformers.AutoConfig.from_pretrained(model_directory).is_encoder_decoder
    auto_class = AutoModelForSeq2SeqLM if is_seq2seq else AutoModelForCausalLM
    return auto_class.from_pretrained(model_directory, dtype=getattr(torch, dtype), device_map=hardware.get_device())


def generate_reference(
    model: Any, prompt: list[int], max_tokens: int, forced_tokens: Sequence[int] = ()
) -> tuple[list[int], Any]:
    """Return the tokens of plain `generate` on one prompt, and each step's log probabilities."""
    tokens, steps = torch.tensor([prompt], device=model.device), iter(forced_tokens)
    output = model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        max_new_tokens=max_tokens,
        prefix_allowed_tokens_fn=(lambda *_: [next(steps)]) if forced_tokens else None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return output.sequences[0, -len(output.logits) :].tolist(), torch.cat(output.logits).log_softmax(-1)


def compare_with_reference(engine: LocalEngine, model: Any, requests: Sequence[GenerationRequest]) -> tuple[int, float]:
    """Return the number of answers that differ from plain `generate`, and the largest log probability error."""
    tokenizer, mismatch_count, errors = engine.tokenizer, 0, []
    for request, prompt, response in zip(
        requests, tokenizer.encode(requests), engine.process_requests(requests), strict=True
    ):
        tokens, logprobs = generate_reference(model, prompt.token_ids, request.max_tokens)
        mismatch_count += response.answer != tokenizer.decode(tokens)
        errors.append(
            response.logprobs[0] - logprobs[0, list(tokenizer.get_first_token_ids("yes"))].logsumexp(0).item()
        )
    scoring_requests = [
        ScoringRequest(request.instruction, request.text, continuations=("yes no yes",)) for request in requests
    ]
    prompts = encode_scoring_requests(tokenizer, scoring_requests)
    for prompt, response in zip(prompts, engine.process_requests(scoring_requests), strict=True):
        [continuation] = prompt.get_sequences()
        _, logprobs = generate_reference(model, prompt.token_ids, len(continuation), continuation)
        errors.append(response.logprobs[0] - logprobs[range(len(continuation)), list(continuation)].sum().item())
    return mismatch_count, max(map(abs, errors))


def validate_architectures(temp_directory: Path, tokenizer: Any, model_types: Sequence[str]) -> None:
    requests, is_valid = make_requests(20), True
    for model_type in model_types:
        save_random_weights(model_type, model_directory := temp_directory / model_type)
        tokenizer.save_pretrained(model_directory)
        engine = open_engine(build_local_model(model_directory, "float32"), SETTINGS)
        mismatch_count, max_error = compare_with_reference(
            engine, load_reference_model(model_directory, "float32"), requests
        )
        print(f"{model_type}: {mismatch_count} of {len(requests)} answers differ; max logprob error {max_error:.0e}.")
        is_valid &= not mismatch_count and max_error < TOLERANCE
    if not is_valid:
        sys.exit("The engine's responses differ from those of plain generate.")


def measure_seconds(action: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    action()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter() - start_time


def process_batches(engine: LocalEngine, requests: Sequence[GenerationRequest], *, thread_count: int) -> None:
    """With two threads, one tokenizes the next batch while the other runs the model, as in a GPU worker."""
    with ThreadPoolExecutor(1) as model_thread, ThreadPoolExecutor(thread_count) as callers:
        list(
            callers.map(
                lambda batch: model_thread.submit(engine.prepare_requests(batch)).result(), batched(requests, 2048)
            )
        )


def time_batched_generate(model: Any, tokenizer: Any, requests: Sequence[GenerationRequest], batch_size: int) -> float:
    def generate_batches() -> None:
        for batch in batched(sorted(requests, key=lambda request: len(request.to_plain_text())), batch_size):
            chats = [request.to_messages() for request in batch]
            inputs = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt").to(model.device)
            max_tokens = max(request.max_tokens for request in batch)
            tokenizer.decode(model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)[:, -max_tokens:])

    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    return measure_seconds(generate_batches)


def benchmark_engine(model_directory: Path, tokenizer: Any, request_count: int, *, with_peer: bool) -> None:
    dtype, start_time = hardware.get_preferred_dtype(), time.perf_counter()
    engine = open_engine(build_local_model(model_directory, dtype), SETTINGS)
    print(f"Loading took {time.perf_counter() - start_time:.1f} s.")
    print(f"The first 100 prompts took {measure_seconds(lambda: engine.process_requests(make_requests(100))):.1f} s.")
    jobs = {"Labels": make_requests(request_count), "Long responses": make_requests(request_count // 20, long=True)}
    peak_flops, engine_seconds = measure_matmul_flops(dtype), {}
    for name, requests in jobs.items():
        engine.process_requests(requests[:2048][::2])  # A warm-up, so that the first timing is not the slower.
        serial_seconds = measure_seconds(partial(process_batches, engine, requests, thread_count=1))
        engine_seconds[name] = measure_seconds(partial(process_batches, engine, requests, thread_count=2))
        prompts = [prompt.token_ids for prompt in engine.tokenizer.encode(requests)]
        flops = (
            count_model_flops(model_directory, prompts, [request.max_tokens for request in requests])
            / engine_seconds[name]
        )
        print(
            f"{name}: {len(requests):,} prompts in {engine_seconds[name]:.1f} s, which is {flops / 1e12:.3g} TFLOP/s, "
            f"or {flops / peak_flops:.0%} of {peak_flops / 1e12:.3g}. With one thread they take {serial_seconds:.1f} s."
        )
    engine.close()
    if with_peer:
        model = load_reference_model(model_directory, dtype)
        for name, requests in jobs.items():
            sample = requests[:: max(1, len(requests) // 2048)]
            seconds, batch_size = min(
                (time_batched_generate(model, tokenizer, sample, size), size) for size in (128, 256, 512)
            )
            speedup = seconds / len(sample) * len(requests) / engine_seconds[name]
            print(f"{name}: {speedup:.1f}× plain generate, in batches of {batch_size}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="7b")
    parser.add_argument("--requests", type=int, default=10_240)
    parser.add_argument(
        "--check", nargs="*", default=["gemma3", "gpt2", "llama", "qwen3", "bart", "bloom", "mamba", "t5"]
    )
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(
        hardware.find_gpus() or hardware.get_device(),
        f"Torch {torch.__version__}, Transformers {transformers.__version__}",
    )
    with tempfile.TemporaryDirectory() as temp_directory:
        model_directory, tokenizer = Path(temp_directory, "timed"), make_tokenizer()
        validate_architectures(Path(temp_directory), tokenizer, options.check)
        with hardware.get_device():
            save_random_weights("llama", model_directory, dtype=hardware.get_preferred_dtype(), **SHAPES[options.shape])
        tokenizer.save_pretrained(model_directory)
        benchmark_engine(model_directory, tokenizer, options.requests, with_peer=not options.no_peer)


if __name__ == "__main__":
    main()

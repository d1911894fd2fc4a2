"""Run a job with another tool, in a process that imports nothing of ours: `python peers.py PEER JOB.json RESULT.json`.

The harness is called through its model class, so it loads no task or dataset. The peer `harness-trial` writes the batch
size at which the harness is fastest on a sample of the job.
"""

import json
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Job = dict[str, Any]


def run_stock_vllm(job: Job) -> list[str]:
    from vllm import LLM, SamplingParams
    from vllm.platforms import current_platform

    # The full context length may not fit in GPU memory. Blocks, caching and scheduling keep their defaults.
    options: dict[str, object] = {"max_model_len": min(job["context"], 8192)}
    if current_platform.is_cpu():  # A CPU build needs an explicit memory size, and ours runs without compilation.
        options |= {"enforce_eager": True, "kv_cache_memory_bytes": 4 << 30, "gpu_memory_utilization": 0.3}
    llm = LLM(job["model_directory"], dtype=job["dtype"], **options)
    sampling = [SamplingParams(temperature=0, max_tokens=request["max_tokens"]) for request in job["requests"]]
    results = llm.generate([request["text"] for request in job["requests"]], sampling, use_tqdm=False)
    return [result.outputs[0].text for result in results]


def _load_harness(job: Job) -> Callable[[list[Job], int], list[Any]]:
    """Return a function from requests and a batch size to each request's text or continuation scores."""
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    model = HFLM(job["model_directory"], dtype=job["dtype"], device=job["device"])

    def process_requests(requests: list[Job], batch_size: int) -> list[Any]:
        model.batch_size_per_gpu = batch_size
        if "continuations" in requests[0]:
            pairs = [(request["text"], text) for request in requests for text in request["continuations"]]
            scores = iter(model.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in pairs], True))
            return [[next(scores)[0] for _ in request["continuations"]] for request in requests]
        greedy = {"until": [], "do_sample": False}
        arguments = [(request["text"], greedy | {"max_gen_toks": request["max_tokens"]}) for request in requests]
        return model.generate_until([Instance("generate_until", {}, pair, 0) for pair in arguments], True)

    return process_requests


def run_harness(job: Job) -> list[Any]:
    return _load_harness(job)(job["requests"], job["batch_size"])


def find_harness_batch_size(job: Job) -> int:
    import torch

    process_requests = _load_harness(job)
    sizes = [size * (8 if job["device"] == "cuda" else 1) for size in (8, 16, 32, 64)]
    # The harness sorts by length, so a long run has almost no padding. The trial must match that.
    by_length = sorted(
        job["requests"], key=lambda request: len(request["text"] + "".join(request.get("continuations", "")))
    )
    sample = by_length if len(by_length) < 2 * sizes[-1] else by_length[len(by_length) // 2 :][: sizes[-1]]

    def measure_seconds(size: int) -> float:
        start_time = time.perf_counter()
        try:
            process_requests(sample, size)
        except torch.OutOfMemoryError:
            return math.inf
        return time.perf_counter() - start_time

    process_requests(sample[:4], 4)
    return min(sizes, key=measure_seconds)


if __name__ == "__main__":
    peer, job_file, result_file = sys.argv[1:]
    run_peer = {"stock-vllm": run_stock_vllm, "harness": run_harness, "harness-trial": find_harness_batch_size}[peer]
    Path(result_file).write_text(json.dumps(run_peer(json.loads(Path(job_file).read_text()))))

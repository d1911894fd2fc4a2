"""Benchmark `metaphor run` against stock vLLM or lm-evaluation-harness, with the same model, prompts, dtype and cores.

Every system decodes greedily and is timed as a whole process. Ours also plans, stores its responses and writes the
report, while a peer gets rendered prompts. The peers are not dependencies: install `lm-eval[hf]` and vLLM.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import polars as pl

from benchmarks.flops import count_model_flops, measure_matmul_flops
from benchmarks.footprint import measure_process
from benchmarks.workload import JOBS, Workload, add_options, make_workload
from metaphor.engines.protocol import GenerationRequest
from metaphor.models.hub import load_model_tokenizer
from metaphor.reporting.terminal import print_table
from metaphor.runtime import hardware

ENGINES = ("transformers", "vllm")
PEERS = ("stock-vllm", "harness")


def _measure_python(*arguments: object) -> tuple[float, float]:
    """Run Python with `arguments`, and return the elapsed seconds and peak gigabytes."""
    seconds, peak, status = measure_process([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    # `paraphrase` exits with status 1 if a paraphrase was truncated.
    if status not in ((0, 1) if "paraphrase" in arguments else (0,)):
        sys.exit(f"{arguments} ended with status {status}.")
    return seconds, peak


def _run_command(engine: str, workload: Workload, temp_directory: Path) -> tuple[float, float, pl.DataFrame]:
    (sweep := temp_directory / "sweep.yaml").write_text(workload.sweep.model_dump_json(exclude_unset=True))
    command, run_directory = "paraphrase" if workload.sweep.paraphrases else "run", temp_directory / engine
    measurements = _measure_python("-m", "metaphor", command, sweep, "--engine", engine, "--out", run_directory)
    requests, responses = (pl.read_parquet(run_directory / part / "*.parquet") for part in ("requests", "generations"))
    joined = requests.join(responses, on="request_id").select("prompt", "text", "answer", "score")
    ordered_responses = workload.table.join(joined, on=["prompt", "text"], how="left", maintain_order="left")
    if ordered_responses["answer"].has_nulls():
        sys.exit("Some requests have no response.")
    return *measurements, ordered_responses


def _run_peer(peer: str, job: dict[str, Any], temp_directory: Path) -> tuple[float, float, Any]:
    (temp_directory / "job.json").write_text(json.dumps(job))
    measurements = _measure_python(
        "-P", Path(__file__).with_name("peers.py"), peer, temp_directory / "job.json", temp_directory / "result.json"
    )
    return *measurements, json.loads((temp_directory / "result.json").read_text())


def _build_peer_job(workload: Workload) -> dict[str, Any]:
    """Build a peer's job. A peer scores one spelling of each label, where we score up to six."""
    model, requests = workload.model, workload.build_engine_requests(workload.table)
    peer_requests: list[dict[str, Any]] = []
    for request, text in zip(requests, load_model_tokenizer(model).render_prompts(requests), strict=True):
        if isinstance(request, GenerationRequest):
            peer_requests.append({"text": text, "max_tokens": request.max_tokens})
        else:
            peer_requests.append(
                {"text": request.to_plain_text() if request.raw else text, "continuations": request.continuations}
            )
    settings = {"dtype": model.dtype, "context": model.config.context_length, "device": hardware.get_device().type}
    return {"model_directory": str(workload.model_directory), "requests": peer_requests, **settings}


def _describe_agreement(responses: pl.DataFrame, peer_results: list[Any]) -> str:
    if isinstance(peer_results[0], str):
        return f"{(responses['answer'] == pl.Series(peer_results)).mean():.0%} of texts are equal"
    if len(peer_results[0]) == 1:
        error = (responses["score"] - pl.Series(peer_results).list.first()).abs().mean()
        return f"scores differ by {error:.2g} on average"
    peer_labels = pl.Series([yes > no for yes, no in peer_results])
    return f"{((responses['score'] > 0) == peer_labels).mean():.0%} of labels are equal"


def _print_flops_utilization(
    workload: Workload, responses: pl.DataFrame, run_directory: Path, total_seconds: float, peak_flops: float
) -> None:
    tokenizer, requests = load_model_tokenizer(workload.model), workload.build_engine_requests(workload.table)
    if workload.model.config.is_encoder_decoder or not all(
        isinstance(request, GenerationRequest) for request in requests
    ):
        return
    # A response that stopped early also generated its stop token.
    pairs = zip(requests, responses["answer"], strict=True)
    generated_counts = [min(tokenizer.count_tokens(answer) + 1, request.max_tokens) for request, answer in pairs]
    flops = count_model_flops(
        workload.model_directory, [prompt.token_ids for prompt in tokenizer.encode(requests)], generated_counts
    )
    [invocation] = json.loads((run_directory / "run.json").read_text())["invocations"].values()
    [inference_seconds] = (usage["time"]["answering"] for usage in invocation["work"].values())
    print(
        f"Model FLOPs utilization is {flops / inference_seconds / peak_flops:.0%} of {peak_flops / 1e9:,.0f} GFLOP/s "
        f"in {inference_seconds:.0f} s of inference, and {flops / total_seconds / peak_flops:.0%} end to end."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    parser.add_argument(
        "--racers", nargs="+", choices=(*ENGINES, *PEERS), help="by default, ours and the job's usual peer"
    )
    parser.add_argument("--batch-size", type=int, help="for the harness; by default, the best in a trial")
    options = parser.parse_args()
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="WARNING")
    rows, reference = [], None
    with tempfile.TemporaryDirectory() as directory:
        workload = make_workload(options, temp_directory := Path(directory))
        os.environ["OMP_NUM_THREADS"] = str(workload.placement.node_group.cpu_count)
        for system in options.racers or ["transformers", JOBS[options.job].peer]:
            if system in ENGINES:
                initial_peak_flops = measure_matmul_flops(workload.model.dtype)
                seconds, peak, responses = _run_command(system, workload, temp_directory)
                reference = responses if reference is None else reference
                if system == "transformers":
                    peak_flops = max(initial_peak_flops, measure_matmul_flops(workload.model.dtype))
                    _print_flops_utilization(workload, responses, temp_directory / system, seconds, peak_flops)
                system, agreement = f"metaphor, {system}", ""
            else:
                job = _build_peer_job(workload)
                if system == "harness":
                    job["batch_size"] = options.batch_size or _run_peer("harness-trial", job, temp_directory)[2]
                seconds, peak, peer_results = _run_peer(system, job, temp_directory)
                agreement = "" if reference is None else _describe_agreement(reference, peer_results)
                system += f", batch {job['batch_size']}" if "batch_size" in job else ""
            print(f"{system}: {seconds:.1f} s", flush=True)
            rows.append((system, seconds, f"{seconds / (rows[0][1] if rows else seconds):.2f}×", peak, agreement))
    columns = ["system", "seconds", "time relative to the first", "peak GB", "agreement with the first"]
    title = f"{options.job}: {options.model}, {workload.model.dtype}, {workload.table.height:,} requests"
    print_table(f"{title}, {workload.placement}", pl.DataFrame(rows, columns, orient="row"))


if __name__ == "__main__":
    main()

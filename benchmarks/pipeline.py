"""Time the pipeline alone, from the plan to predictions.parquet, with a fake engine that responds immediately.

The paper's data, five prompts and seven models give 450,000 rows per seed. Each size runs in a separate process.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

import polars as pl
from ray import cloudpickle

from metaphor.config.sweep import Sweep
from metaphor.engines.protocol import GenerationRequest, Outcome, Response
from metaphor.pipeline.runner import Runner
from metaphor.reporting.terminal import print_table
from metaphor.runs.paths import PREDICTIONS

# A model this small gets batches as large as a GPU's. Its weights are never loaded.
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class FakeEngine:
    def __init__(self, *_: object) -> None:
        pass

    def process_requests(self, requests: Sequence[GenerationRequest]) -> list[Response]:
        return [
            Response(Outcome.FINISHED, request.first_words[1], (-2.0, -1.0), request.to_plain_text(), 90)
            for request in requests
        ]

    def close(self) -> None:
        pass


def measure_pipeline(model_count: int, seed_count: int, executor: str) -> dict[str, float]:
    cloudpickle.register_pickle_by_value(sys.modules[__name__])  # Workers cannot import this script.
    with tempfile.TemporaryDirectory() as run_directory:
        entries = [{"model": MODEL, "name": f"m{index}", "temperature": index + 1} for index in range(model_count)]
        settings = {"datasets": "paper", "variants": ["met", "lit", "lit-mistral"], "seeds": list(range(seed_count))}
        sweep = Sweep.model_validate({"models": entries, "out": run_directory, "executor": executor, **settings})
        start_time = time.perf_counter()
        Runner(sweep, open_engine=FakeEngine).run(with_report=False)
        seconds = time.perf_counter() - start_time
        row_count, error_count = (
            pl.scan_parquet(f"{run_directory}/{PREDICTIONS}").select(pl.len(), pl.col("error").count()).collect().row(0)
        )
        if error_count:
            sys.exit("Some requests have no response.")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "models": model_count,
        "rows": row_count,
        "seconds": seconds,
        "rows/s": round(row_count / seconds),
        "driver GB": peak / 1e9,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=7)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--executor", choices=["ray", "local"], default="ray")
    options = parser.parse_args()
    results = []
    for seeds in options.seeds:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results.append(process.submit(measure_pipeline, options.models, seeds, options.executor).result())
    print_table("The pipeline with a fake engine", pl.DataFrame(results))


if __name__ == "__main__":
    main()

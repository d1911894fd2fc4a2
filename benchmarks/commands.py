"""Time every command through the shell, Python and a Ray job, on a small and a large input.

The small input is 20 Spanish pairs. The large one is a CSV file of synthetic pairs, whose responses come from a fake
engine; commands that need a real model sample it. The Python calls share one process with warm imports, as in a
notebook. Jobs go to a head node that is already running.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import polars as pl
from ray import cloudpickle

import metaphor
from benchmarks import pipeline
from metaphor.config.sweep import Sweep
from metaphor.pipeline import commands
from metaphor.pipeline.runner import Runner
from metaphor.reporting.terminal import print_table
from tests.cluster.ray_clusters import start_ray_head
from tests.servers import find_free_port

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLASSIFIER = "facebook/bart-large-mnli"

# A name, the command line for a given run directory, and the equivalent Python call.
Case = tuple[str, Callable[[str], list[object]], Callable[[str], object]]


def write_synthetic_dataset(pair_count: int, temp_directory: Path) -> str:
    sample = commands.export_instances(["sample"], str(temp_directory / "sample"))
    rows = sample.filter(variant="met").with_columns(literal_premise=sample.filter(variant="lit")["premise"])
    rows = rows.sample(pair_count, with_replacement=True, seed=0).with_row_index()
    numbered = (
        pl.format("{} ({})", side, "index").alias(side) for side in ("premise", "hypothesis", "literal_premise")
    )
    rows.select(*numbered, "gold").write_csv(temp_directory / "synthetic.csv")
    return str(temp_directory / "synthetic.csv")


def list_cases(dataset: str, limit: int | None, finished_run: str) -> Iterator[Case]:
    sweep = Sweep.model_validate({"models": MODEL, "datasets": dataset, "limit": limit, "out": finished_run})
    Runner(sweep, open_engine=pipeline.FakeEngine).run(with_report=False)
    full_arguments = ["--model", MODEL, "--dataset", dataset, *(["--limit", limit] if limit else [])]
    sample_arguments = ["--dataset", dataset, "--limit", 20]
    entry = {"model": MODEL, "name": "new", "side": "premise"}
    yield (
        "data",
        lambda out: ["data", "--dataset", dataset, "--out", out],
        lambda out: commands.export_instances([dataset], out),
    )
    yield (
        "run --dry-run",
        lambda out: ["run", *full_arguments, "--dry-run", "--out", out],
        lambda out: Runner(sweep.model_copy(update={"out": out})).dry_run(),
    )
    yield "run, finished, no report", lambda _: [], lambda _: Runner(sweep).run(with_report=False)
    yield (
        "run, finished",
        lambda _: ["run", *full_arguments, "--out", finished_run],
        lambda _: metaphor.run(models=MODEL, datasets=dataset, limit=limit, out=finished_run),
    )
    yield "status", lambda _: ["status", finished_run], lambda _: commands.get_status(finished_run)
    yield "report", lambda _: ["report", finished_run], lambda _: metaphor.report(finished_run)
    for name, model in {"run, cold, 20 pairs": MODEL, "the classifier, 20 pairs": CLASSIFIER}.items():
        yield (
            name,
            lambda out, model=model: ["run", "--model", model, *sample_arguments, "--out", out],
            lambda out, model=model: metaphor.run(models=model, datasets=dataset, limit=20, out=out),
        )
    yield (
        "paraphrase, 20 pairs",
        lambda out: [
            "paraphrase",
            *(f"--{key}={value}" for key, value in entry.items()),
            *sample_arguments,
            "--out",
            out,
        ],
        lambda out: metaphor.paraphrase(paraphrases=entry, datasets=dataset, limit=20, out=out),
    )


def measure_seconds(action: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    with redirect_stdout(sys.stderr):
        action()
    return time.perf_counter() - start_time


def run_in_shell(
    arguments: list[object], prefix: tuple[str, ...] = (), environment: dict[str, str] | None = None
) -> None:
    command = [*prefix, sys.executable, "-m", "metaphor", *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    # A small model's paraphrases may be truncated, which gives exit status 1.
    if result.returncode and "no paraphrase" not in result.stdout + result.stderr:
        sys.exit(result.stdout + result.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--pairs", type=int, default=43_150, help="pairs in the large input; the default is ten times the paper's"
    )
    parser.add_argument("--interfaces", nargs="+", default=["shell", "python", "job"])
    options = parser.parse_args()
    cloudpickle.register_pickle_by_value(pipeline)
    with tempfile.TemporaryDirectory() as directory:
        temp_directory, times = Path(directory), {}
        inputs = {
            "small": ("meta4xnli-es", 20),
            "large": (write_synthetic_dataset(options.pairs, temp_directory), None),
        }
        sized_cases = [
            (size, case)
            for size, dataset in inputs.items()
            for case in list_cases(*dataset, str(temp_directory / size))
        ]

        def measure_interface(interface: str, run_command: Callable[[list[object]], None] | None) -> None:
            for index, (size, (name, arguments, function)) in enumerate(sized_cases):
                out = str(temp_directory / f"{interface}-{index}")
                if run_command is None or arguments(out):
                    action = partial(run_command, arguments(out)) if run_command else partial(function, out)
                    elapsed = measure_seconds(action)
                    times.setdefault(name, {"command": name})[f"{size}, {interface}"] = elapsed
                    print(f"{name}; {size}; {interface}: {elapsed:.1f} s", flush=True)

        if "shell" in options.interfaces:
            measure_interface("shell", run_in_shell)
        if "python" in options.interfaces:
            measure_interface("python", None)
        if "job" in options.interfaces:
            with start_ray_head(find_free_port(), f"--num-cpus={os.cpu_count()}") as environment:
                submit = (str(Path(sys.executable).with_name("ray")), "job", "submit", "--working-dir", ".", "--")
                measure_interface("job", partial(run_in_shell, prefix=submit, environment=environment))
    print_table("Seconds", pl.DataFrame(list(times.values())))


if __name__ == "__main__":
    main()

"""Time the loading and downloading of weights in a run of several models, as whole commands.

`checkpoints` compares a run of ten checkpoints of one model with a run of one. `downloads` serves three models from a
slow hub on loopback, and compares a run with `metaphor download` followed by the same run.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from safetensors.torch import load_file, save_file

from metaphor.config.sweep import DEFAULT_MODEL
from metaphor.models import hub
from tests.commands import run_cli
from tests.hub_server import serve_model_hub


def time_command(*arguments: object, **environment: str) -> float:
    start_time = time.perf_counter()
    if (result := run_cli(*arguments, **environment)).returncode:
        sys.exit(result.stderr)
    return time.perf_counter() - start_time


def read_time_breakdown(run_directory: Path) -> dict[str, float]:
    [invocation] = json.loads((run_directory / "run.json").read_text())["invocations"].values()
    times = [usage["time"] for usage in invocation["work"].values()]
    return {phase: round(sum(breakdown[phase] for breakdown in times), 1) for phase in times[0]}


def benchmark_checkpoints(model_directory: Path, temp_directory: Path, limit: int) -> None:
    weights = load_file(model_directory / "model.safetensors")
    directories = [temp_directory / f"checkpoint-{step}" for step in range(10)]
    for step, directory in enumerate(directories):
        directory.mkdir()
        for file in model_directory.iterdir():
            if file.suffix != ".safetensors":
                (directory / file.name).symlink_to(file)
        save_file(weights, directory / "model.safetensors", {"format": "pt", "step": str(step)})
    seconds = {}
    for name, selected in {"one": directories[:1], "ten": directories}.items():
        models = (f"--model={directory}" for directory in selected)
        seconds[name] = time_command(
            "run",
            *models,
            "--limit",
            limit,
            "--out",
            temp_directory / name,
            METAPHOR_CACHE=str(temp_directory / f"{name}-cache"),
        )
        print(f"{name}: {seconds[name]:.1f} s in total; {read_time_breakdown(temp_directory / name)}")
    overhead = {name: seconds[name] - read_time_breakdown(temp_directory / name)["answering"] for name in seconds}
    print(f"Each further checkpoint costs {(overhead['ten'] - overhead['one']) / 9:.1f} s beyond its inference time.")


def benchmark_downloads(
    model_directory: Path, temp_directory: Path, limit: int, megabytes_per_second: float = 60
) -> None:
    delay = (model_directory / "model.safetensors").stat().st_size / 1e6 / megabytes_per_second
    directories = dict.fromkeys(("first", "second", "third"), model_directory)
    models, seconds = [f"--model=lab/{name}" for name in directories], {}
    for mode in ("before the run", "during the run"):
        with serve_model_hub(directories, temp_directory / mode / "hub", lambda _: time.sleep(delay)) as environment:
            seconds[mode] = time_command("download", *models, **environment) if mode == "before the run" else 0
            seconds[mode] += time_command(
                "run", *models, "--limit", limit, "--out", temp_directory / mode / "run", **environment
            )
        print(
            f"Downloading {mode}: {seconds[mode]:.1f} s in total; {read_time_breakdown(temp_directory / mode / 'run')}"
        )
    print(f"Downloading during the run is {seconds['before the run'] / seconds['during the run']:.2f}× as fast.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["checkpoints", "downloads"])
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub model whose weights are one safetensors file")
    parser.add_argument("--limit", type=int, default=20, help="pairs of `sample`, each of which gives ten prompts")
    options = parser.parse_args()
    model_directory = hub.fetch_files(options.model, False, hub.resolve_commit(options.model, None), weights=True)
    with tempfile.TemporaryDirectory() as temp_directory:
        {"checkpoints": benchmark_checkpoints, "downloads": benchmark_downloads}[options.measure](
            model_directory, Path(temp_directory), options.limit
        )


if __name__ == "__main__":
    main()

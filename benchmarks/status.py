"""Time the whole `metaphor status` command on a run directory with many invocations.

Each invocation runs one of seven models with one prompt, seed and sample size, on a fake engine. For speed, each writes
to an empty directory, and the logs are then combined.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.pipeline import FakeEngine
from metaphor.config.sweep import build_sweep
from metaphor.pipeline.runner import Runner
from metaphor.tasks.prompts.catalog import load_paper_prompts


def build_run_directory(run_directory: Path, invocation_count: int) -> None:
    os.environ["CO_API_KEY"] = "unused"  # An API model needs no files, and the fake engine sends no requests.
    for index in range(invocation_count):
        with tempfile.TemporaryDirectory() as invocation_directory:
            settings = {
                "models": f"cohere/m{index % 7}",
                "prompts": list(load_paper_prompts())[index % 5],
                "temperature": 1,
            }
            settings |= {"seeds": index % 3, "limit": 1 + index % 59, "out": invocation_directory}
            Runner(build_sweep(None, settings), open_engine=FakeEngine).run(with_report=False)
            for part in ("records", "generations"):
                shutil.copytree(Path(invocation_directory, part), run_directory / part, dirs_exist_ok=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--invocations", type=int, default=1000)
    parser.add_argument("--keep", type=Path, help="a directory in which to build the run, or that holds it already")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        if not (run_directory := options.keep or Path(temp_directory, "run")).exists():
            build_run_directory(run_directory, options.invocations)
        start_time = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "metaphor", "status", run_directory], check=True, stdout=subprocess.DEVNULL
        )
        print(f"metaphor status on {options.invocations:,} invocations: {time.perf_counter() - start_time:.2f} s")


if __name__ == "__main__":
    main()

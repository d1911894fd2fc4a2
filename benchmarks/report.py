"""Time the whole `metaphor report` command on synthetic predictions for the paper's pairs."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

from metaphor.config.paper import PAPER_MODELS
from metaphor.pipeline import commands
from metaphor.reporting.terminal import print_table
from metaphor.runs.paths import PREDICTIONS, REPORT
from metaphor.schema import ENTAILMENT, NOT_ENTAILMENT, UNPARSED
from metaphor.tasks.prompts.catalog import resolve_prompts


def replicate_datasets(instances: pl.DataFrame, copy_count: int) -> pl.DataFrame:
    """Repeat each dataset of `instances` under new names, for `copy_count` copies in total."""
    return pl.concat(
        [instances, *(instances.with_columns(pl.col("dataset") + f"-{index}") for index in range(1, copy_count))]
    )


def make_synthetic_predictions(instances: pl.DataFrame, model_count: int, seed_count: int) -> pl.DataFrame:
    names = [*PAPER_MODELS, *(f"model-{index}" for index in range(model_count))][:model_count]
    rows = pl.DataFrame({"model": names})
    for dimension in (
        pl.DataFrame({"prompt": list(resolve_prompts(None))}),
        pl.DataFrame({"seed": range(seed_count)}),
        instances,
    ):
        rows = rows.join(dimension, how="cross", maintain_order="left_right")
    rng = np.random.default_rng(0)
    probability = (0.3 * (rows["gold"] == ENTAILMENT).to_numpy() + 0.7 * rng.random(rows.height)).astype(float)
    label = pl.when(pl.col("p_entailment") > 0.5).then(pl.lit(ENTAILMENT)).otherwise(pl.lit(NOT_ENTAILMENT))
    is_unparsed = pl.Series(rng.random(rows.height) < 0.02)
    labeled = rows.with_columns(p_entailment=probability).with_columns(
        prediction=pl.when(is_unparsed).then(pl.lit(UNPARSED)).otherwise(label)
    )
    return labeled.with_columns(answer="prediction")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sizes",
        nargs="+",
        default=["1x1", "7x1", "7x10", "70x1", "1x1x10"],
        help="MODELSxSEEDS[xCOPIES of each dataset]",
    )
    parser.add_argument("--keep", type=Path, help="a directory in which to keep the reports")
    options = parser.parse_args()
    results = []
    with tempfile.TemporaryDirectory() as temp_directory:
        instances = commands.export_instances(["paper"], temp_directory)
        for size in options.sizes:
            run_directory = Path(options.keep or temp_directory, size)
            run_directory.mkdir(parents=True, exist_ok=True)
            model_count, seed_count, copy_count, *_ = map(int, f"{size}x1".split("x"))
            rows = make_synthetic_predictions(replicate_datasets(instances, copy_count), model_count, seed_count)
            rows.write_parquet(run_directory / PREDICTIONS)
            start_time = time.perf_counter()
            subprocess.run(
                [sys.executable, "-m", "metaphor", "report", run_directory], check=True, stdout=subprocess.DEVNULL
            )
            results.append(
                (size, rows.height, time.perf_counter() - start_time, (run_directory / REPORT).stat().st_size / 1e6)
            )
    print_table("metaphor report", pl.DataFrame(results, ["size", "rows", "seconds", "page MB"], orient="row"))


if __name__ == "__main__":
    main()

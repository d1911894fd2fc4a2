"""The requests that a benchmark runs, planned as in the product."""

import argparse
import random
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from metaphor.config.sweep import DEFAULT_MODEL, Sweep
from metaphor.data.card import find_cards
from metaphor.data.instances import load_dataset
from metaphor.engines.protocol import Request, fill_templates
from metaphor.execution.cluster import Cluster
from metaphor.execution.placement import Placement
from metaphor.models.definitions import LocalModel
from metaphor.models.hub import fetch_model_files
from metaphor.planning.planner import plan_sweep
from metaphor.runs.run_directory import RunDirectory
from metaphor.tasks.model_tasks import ModelTasks, group_all_tasks


@dataclass(frozen=True)
class Job:
    settings: dict[str, object]  # Sweep settings.
    peer: str = "harness"
    premise_sentence_count: int = 0  # If nonzero, each premise has this many sentences and a distinct first one.


JOBS = {
    "generated": Job({"datasets": "impli"}, "stock-vllm"),
    "likelihood": Job({"datasets": "impli", "scoring": "likelihood"}),
    "continuation": Job({"datasets": "fig-qa", "variants": "met", "prompts": "continuation"}),
    "cold": Job({"datasets": "sample", "limit": 10}),
    "explain": Job({"datasets": "impli", "variants": "met", "prompts": "explain"}, "stock-vllm"),
    "paper": Job({"datasets": "paper"}, "stock-vllm"),
    "unshared": Job({"datasets": "paper", "prompts": "qa-few", "limit": 300}, premise_sentence_count=1),
    "long": Job({"datasets": "paper", "prompts": "qa-few", "limit": 64}, premise_sentence_count=20),
    "paraphrases": Job({"datasets": "paper", "limit": 64}, premise_sentence_count=3),
}


@dataclass(frozen=True)
class Workload:
    sweep: Sweep
    requests: ModelTasks
    model: LocalModel
    table: pl.DataFrame  # The distinct requests in dataset order, as a peer gets them.
    placement: Placement

    @property
    def model_directory(self) -> Path:
        return fetch_model_files(self.model, weights=True)

    def build_engine_requests(self, rows: pl.DataFrame) -> list[Request]:
        return fill_templates(self.requests.build_request_templates(), rows["prompt", "text", "seed"].iter_rows())


def add_options(parser: argparse.ArgumentParser, job: str = "generated") -> None:
    parser.add_argument("--job", choices=JOBS, default=job)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dataset", help="overrides the job's dataset")
    parser.add_argument("--limit", type=int, help="pairs from each dataset, overriding the job's limit")
    parser.add_argument("--dtype", default="auto")


def make_workload(options: argparse.Namespace, temp_directory: Path) -> Workload:
    job, overrides = JOBS[options.job], {"datasets": options.dataset, "limit": options.limit}
    settings = job.settings | {key: value for key, value in overrides.items() if value}
    settings |= {"models": options.model, "dtype": options.dtype, "temperature": 0, "max_replicas": 1}
    if job.premise_sentence_count:
        settings["datasets"] = _write_unshared_pairs(settings["datasets"], job.premise_sentence_count, temp_directory)
    if options.job == "paraphrases":
        settings["paraphrases"] = {"name": "new", "model": options.model, "side": "premise", "temperature": 0}
    sweep, cluster = Sweep.model_validate(settings), Cluster([])
    requests = next(group_all_tasks(plan_sweep(sweep, "run", RunDirectory(str(temp_directory / "unused")), cluster)))
    rows = pl.concat(
        task.build_requests().with_columns(expected_tokens=task.estimate_output_tokens()) for task in requests.tasks
    )
    table, placement = rows.unique("request_id", maintain_order=True), Placement(cluster.node_groups[0], 1, 1)
    return Workload(sweep, requests, requests.model, table, placement)


def _write_unshared_pairs(dataset: str, sentence_count: int, temp_directory: Path) -> Path:
    """Write a copy of `dataset` in which each premise has `sentence_count` sentences and a distinct first one."""
    pairs = pl.concat(load_dataset(card, []).variants["met"] for card in find_cards([dataset]))
    pairs = pairs.unique("premise", keep="first", maintain_order=True).select("premise", "hypothesis", "gold")
    pool, rng = pairs["premise"].to_list(), random.Random(0)
    premises = [" ".join([first, *rng.choices(pool, k=sentence_count - 1)]) for first in pool]
    pairs.with_columns(premise=pl.Series(premises)).write_parquet(temp_directory / "unshared.parquet")
    return temp_directory / "unshared.parquet"

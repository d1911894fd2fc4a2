"""Find the requests that have no stored answer, run them on an executor, and store the responses."""

import json
import logging
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import polars as pl

from metaphor.config.sweep import Sweep
from metaphor.engines.api.usage_log import collect_billed_calls
from metaphor.engines.protocol import Outcome
from metaphor.engines.registry import EngineFactory
from metaphor.errors import UserError
from metaphor.execution import in_process
from metaphor.execution.cluster import Cluster
from metaphor.execution.deployment import Deployment, build_deployment
from metaphor.execution.executor import Executor, Job
from metaphor.execution.progress import Progress
from metaphor.execution.worker import TIMING_COLUMNS, WorkerSpec
from metaphor.runs.manifest import Manifest, TimeBreakdown, Usage, hash_model
from metaphor.runs.responses import ResponseStore
from metaphor.runtime.signals import defer_interrupts
from metaphor.tasks.labels import to_generations
from metaphor.tasks.model_tasks import ModelTasks

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PendingRequests:
    """One model's request counts, and the deployment that will run its pending requests."""

    tasks: ModelTasks
    total_count: int
    pending_count: int
    deployment: Deployment | None  # None if `pending_count` is 0.


def find_pending_requests(
    model_tasks: Iterable[ModelTasks], sweep: Sweep, responses: ResponseStore, cluster: Cluster
) -> list[PendingRequests]:
    """Find each model's requests with no stored answer. A request that several models share is assigned once."""
    answers = responses.load_responses().drop_nulls("answer")
    pending_by_model: list[PendingRequests] = []
    for tasks in model_tasks:
        model, requests = tasks.model, tasks.build_requests()
        completed = answers if model.is_local else answers.remove(pl.col("is_ambiguous"))
        assigned = (
            other.deployment.requests
            for other in pending_by_model
            if other.deployment and other.tasks.model.get_weights_identity() == model.get_weights_identity()
        )
        excluded_ids = pl.concat(rows.select("request_id") for rows in (completed, *assigned))
        pending = requests.join(excluded_ids, on="request_id", how="anti", maintain_order="left").drop("model")
        entry, deployment = sweep.get_entry(tasks.role, tasks.entry_name), None
        if pending.height:
            deployment = build_deployment(tasks.name, entry, model, tasks.build_request_templates(), pending, cluster)
        pending_by_model.append(PendingRequests(tasks, requests.height, pending.height, deployment))
    return pending_by_model


def build_job(deployment: Deployment, open_engine: EngineFactory) -> Job:
    batches = deployment.build_batches()
    spec = WorkerSpec(open_engine, deployment.model, deployment.prepare_settings(batches), deployment.templates)
    return Job(deployment.name, spec, deployment.placement, batches, deployment.plan_download())


def should_use_ray(deployments: Sequence[Deployment], sweep: Sweep, cluster: Cluster) -> bool:
    """Return whether `sweep`, a remote `cluster`, a GPU or vLLM requires Ray, whose startup is otherwise avoided."""
    ray_models = [deployment.name for deployment in deployments if deployment.is_ray_required()]
    if ray_models and sweep.executor == "local":
        raise UserError(
            f"{ray_models[0]} runs on a GPU or on vLLM, which requires Ray. Remove --executor local, or add "
            "--device cpu --engine transformers."
        )
    return bool(ray_models) or sweep.executor == "ray" or not cluster.is_local


def run_jobs(
    jobs: Sequence[Job], ray_cluster: Cluster | None, sweep: Sweep, responses: ResponseStore, usage: dict[str, Usage]
) -> None:
    """Run `jobs` on `ray_cluster`, or in process if it is None. Add each batch to `responses` and `usage`."""
    execute: Executor = in_process.execute_jobs
    with redirect_stdout(sys.stderr):  # Libraries print to stdout, which is reserved for results.
        start_time = time.monotonic()
        if ray_cluster:
            driver = ray_cluster.connect_driver()
            from metaphor.execution.ray_data import executor

            execute = partial(executor.execute_jobs, driver, on_cluster=not ray_cluster.is_local)
        ray_startup_seconds = {jobs[0].name: time.monotonic() - start_time}
        first_batch_times: dict[str, TimeBreakdown] = {}
        with (
            _track_api_usage(jobs, usage) as tracked_jobs,
            Progress() as progress,
            closing(execute(tracked_jobs, progress, sweep.wait_minutes)) as batches,
        ):
            for job, batch in batches:
                rows, is_stopped = pl.DataFrame(batch), pl.col("outcome") == Outcome.STOPPED.value
                if (processed := rows.remove(is_stopped)).height:
                    with defer_interrupts():
                        responses.add_responses(to_generations(processed))
                        seconds = progress.get_elapsed_seconds(job.name) + job.download.wait_seconds
                        seconds += ray_startup_seconds.get(job.name, 0)
                        timing = first_batch_times.setdefault(job.name, _compute_time_breakdown(job, rows, seconds))
                        usage[job.name] = _add_batch_usage(usage.get(job.name, Usage()), processed, timing, seconds)
                        if progress.record_batch(job.name, processed.height):
                            log.info("%s: %s", job.name, usage[job.name].time)
                if (errors := rows.filter(is_stopped)["error"]).len():
                    raise UserError(
                        f"{job.name}: {errors[0]} Completed responses are saved. Repeat the command to resume."
                    )


def warn_of_changed_servers(usage: Mapping[str, Usage], manifest: Manifest) -> None:
    """Warn of each server that reported several models, providers or fingerprints in `usage` and `manifest`."""
    for name, current in usage.items():
        history = (invocation.work[name] for invocation in manifest.invocations.values() if name in invocation.work)
        servers = dict.fromkeys(server for model_usage in (*history, current) for server in model_usage.served_by)
        if current.served_by and len(servers) > 1:
            log.warning(
                "%s: its server has changed or uses several providers, so its responses may come from different "
                "weights: %s. See `served_by` in run.json.",
                *(name, "; ".join(servers)),
            )


@contextmanager
def _track_api_usage(jobs: Sequence[Job], usage: dict[str, Usage]) -> Iterator[list[Job]]:
    """Give each API job a usage log, and add its billed calls to `usage` however the block ends."""
    with tempfile.TemporaryDirectory(prefix="metaphor-usage-") as directory:
        tracked_jobs = list(jobs)
        for index, job in enumerate(jobs):
            if not job.worker_spec.model.is_local:
                (path := Path(directory, str(index))).touch()
                settings = replace(job.worker_spec.settings, usage_log_path=path)
                tracked_jobs[index] = replace(job, worker_spec=replace(job.worker_spec, settings=settings))
        try:
            yield tracked_jobs
        finally:
            with defer_interrupts():
                for job in tracked_jobs:
                    if usage_log := job.worker_spec.settings.usage_log_path:
                        _add_billed_calls(job, usage_log, usage)


def _add_billed_calls(job: Job, usage_log: Path, usage: dict[str, Usage]) -> None:
    call_count, input_tokens, output_tokens = collect_billed_calls(usage_log)
    if not call_count and job.name not in usage:
        return
    previous = usage.get(job.name, Usage())
    total = usage[job.name] = previous.model_copy(
        update={
            "paid_calls": previous.paid_calls + call_count,
            "paid_input_tokens": previous.paid_input_tokens + input_tokens,
            "paid_output_tokens": previous.paid_output_tokens + output_tokens,
            "model_hash": hash_model(job.worker_spec.model),
        }
    )
    counts = (f"{count:,}" for count in (total.cached, total.answered + total.failed, total.paid_calls))
    log.info("%s: %s of %s responses came from the cache; paid calls: %s.", job.name, *counts)
    if dropped := total.dropped_parameters:
        applied = {name: value for name, value in total.applied_parameters[-1].items() if value is not None}
        log.warning(
            "%s: the server did not apply %s, for up to %s answers. Applied: %s.",
            *(job.name, ", ".join(dropped), f"{max(dropped.values()):,}", json.dumps(applied)),
        )
    if "logprobs" in dropped:
        log.warning(
            "%s: %s answers have no `score`, because the server's logprobs are missing, inconsistent or scaled by the "
            "temperature. Try temperature 0, and for a reasoning model `engine_options: {reasoning_effort: none}`.",
            *(job.name, f"{dropped['logprobs']:,}"),
        )


def _compute_time_breakdown(job: Job, responses: pl.DataFrame, seconds: float) -> TimeBreakdown:
    """Split the `seconds` until the first batch by phase. Time that the worker did not report counts as waiting."""
    phase_seconds = responses.select(TIMING_COLUMNS).row(0, named=True)
    phase_seconds["downloading"] += job.download.wait_seconds
    phase_seconds["waiting"] = max(0.0, seconds - sum(phase_seconds.values()))
    return TimeBreakdown(**{phase: round(value, 1) for phase, value in phase_seconds.items()})


def _add_batch_usage(usage: Usage, responses: pl.DataFrame, timing: TimeBreakdown, seconds: float) -> Usage:
    answering = max(0.0, seconds - timing.waiting - timing.downloading - timing.loading)
    answers = responses.drop_nulls("answer")
    parameter_sets, dropped = list(usage.applied_parameters), Counter(usage.dropped_parameters)
    for text, count in Counter(answers["applied_parameters"].drop_nulls()).items():
        if (parameters := json.loads(text)) not in parameter_sets:
            parameter_sets.append(parameters)
        dropped.update({name: count for name, value in parameters.items() if value is None})
    return usage.model_copy(
        update={
            "answered": usage.answered + answers.height,
            "failed": usage.failed + responses.height - answers.height,
            "prompt_tokens": usage.prompt_tokens + int(responses["prompt_tokens"].sum()),
            "seconds": round(seconds, 1),
            "time": timing.model_copy(update={"answering": round(answering, 1)}),
            "cached": usage.cached + int(responses["from_cache"].sum()),
            "served_by": dict(Counter(usage.served_by) + Counter(answers["served_by"].drop_nulls())),
            "applied_parameters": parameter_sets,
            "dropped_parameters": dict(dropped),
        }
    )

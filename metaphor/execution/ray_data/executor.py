"""The executor that runs models through Ray Data, concurrently if the cluster has the capacity."""

import itertools
import time
from collections.abc import Generator, Iterable, Iterator, Sequence

import polars as pl
import pyarrow as pa
from pydantic import SecretBytes
from ray import cloudpickle

from metaphor.engines.secrets import collect_worker_secrets
from metaphor.errors import Failure
from metaphor.execution.executor import Job
from metaphor.execution.progress import Progress
from metaphor.execution.ray_data.driver import Driver
from metaphor.execution.ray_data.messages import ActivityUpdate, BatchCompleted, StartStream, StopStream
from metaphor.models.definitions import LocalModel

_stream_ids = itertools.count()


class _RunningJob:
    def __init__(self, job: Job, driver: Driver) -> None:
        self.job, self.stream_id, self._driver = job, next(_stream_ids), driver
        self.pending_batches = {batch["request_id"][0]: batch for batch in job.batches}
        self.activity: str | None = None

    def start_stream(self, progress: Progress, next_model: LocalModel | None) -> None:
        job = self.job
        progress.start_job(job.name, job.placement, job.batches, lambda: self.activity)
        # The spec may contain an API key, and Ray logs an actor's arguments.
        pickled_spec = SecretBytes(cloudpickle.dumps(job.worker_spec))
        secrets = collect_worker_secrets()
        self._driver.send_message(
            StartStream(self.stream_id, pickled_spec, job.placement, secrets, len(job.batches), next_model)
        )
        for batch in job.batches:  # A batch is packed as one row of lists, so that Ray cannot split it.
            self._driver.send_message(batch.select(pl.col("request_id", "prompt", "text", "seed").implode()).to_arrow())

    def stop_stream(self, failure: Failure) -> Iterator[tuple[Job, pa.Table]]:
        """Stop the stream, and yield `failure` as the response to any pending batches."""
        self._driver.send_message(StopStream(self.stream_id, force=bool(self.pending_batches)))
        if self.pending_batches:
            self._driver.keep_logs = True
            yield self.job, self.job.fail_batches(list(self.pending_batches.values()), failure)


def execute_jobs(
    driver: Driver, jobs: Sequence[Job], progress: Progress, wait_minutes: float, *, on_cluster: bool
) -> Generator[tuple[Job, pa.Table]]:
    """Implement `Executor` on `driver`. If the generator is closed early, closing `driver` terminates the workers."""
    queued_jobs, running_jobs, last_progress_time = list(jobs), dict[int, _RunningJob](), time.monotonic()
    while queued_jobs or running_jobs:
        for job in list(queued_jobs):
            if _has_capacity(job, running_jobs.values()) and job.wait_for_download(0 if running_jobs else None):
                queued_jobs = [other for other in queued_jobs if other is not job]
                new_job = _RunningJob(job, driver)
                new_job.start_stream(progress, _find_next_model(job, queued_jobs) if on_cluster else None)
                running_jobs[new_job.stream_id], last_progress_time = new_job, time.monotonic()
        message = driver.receive_message(timeout_seconds=1)
        if message and (running_job := running_jobs.get(message.stream_id)):
            if isinstance(message, ActivityUpdate):
                running_job.activity = message.activity
            elif isinstance(message, BatchCompleted):
                running_job.pending_batches.pop(message.responses["request_id"][0].as_py(), None)
                yield running_job.job, message.responses
                last_progress_time = time.monotonic()
            else:
                yield from running_jobs.pop(message.stream_id).stop_stream(message.failure)
                last_progress_time = time.monotonic()
        # All jobs share one timeout, because a job may be waiting for the GPUs of one that is making progress.
        while running_jobs and time.monotonic() - last_progress_time > wait_minutes * 60:
            _, stalled_job = running_jobs.popitem()
            yield from stalled_job.stop_stream(stalled_job.job.make_timeout_failure(wait_minutes))


def _find_next_model(job: Job, queued_jobs: Iterable[Job]) -> LocalModel | None:
    """Return the model that will reuse the nodes of `job`, or None if its node group autoscales."""
    if not job.placement.capacity_fraction:
        return None
    node_group = job.placement.node_group
    models = (other.worker_spec.model for other in queued_jobs if other.placement.node_group == node_group)
    return next((model for model in models if model.is_local), None)


def _has_capacity(job: Job, running_jobs: Iterable[_RunningJob]) -> bool:
    node_group = job.placement.node_group
    placements = [job.placement, *(running_job.job.placement for running_job in running_jobs)]
    return sum(other.capacity_fraction for other in placements if other.node_group == node_group) <= 1 + 1e-9

"""The interface that both executors implement."""

import logging
import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Protocol

import polars as pl
import pyarrow as pa

from metaphor.errors import ErrorCode, Failure
from metaphor.execution.downloads import Download
from metaphor.execution.placement import Placement
from metaphor.execution.progress import Progress
from metaphor.execution.worker import WorkerSpec, build_failed_responses

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """One model's batches, with the specification and placement of its workers."""

    name: str
    worker_spec: WorkerSpec
    placement: Placement
    batches: list[pl.DataFrame]
    download: Download

    def wait_for_download(self, timeout_seconds: float | None = None) -> bool:
        """Wait up to `timeout_seconds` for the weights, and return whether the workers can start."""
        if timeout_seconds is None and not self.download.finished.is_set():
            log.info("%s: downloading its weights", self.name)
        start_time = time.monotonic()
        is_finished = self.download.finished.wait(timeout_seconds)
        self.download.wait_seconds += time.monotonic() - start_time
        return is_finished

    def fail_batches(self, batches: Sequence[pl.DataFrame], failure: Failure) -> pa.Table:
        """Log `failure`, and return a failed response for each request in `batches`."""
        log.error("%s: %s", self.name, failure.message)
        return build_failed_responses(pl.concat(batches)["request_id"].to_list(), failure)

    def make_timeout_failure(self, wait_minutes: float) -> Failure:
        return Failure(ErrorCode.TIMEOUT, f"timed out: no response within {wait_minutes=:g} ({self.placement})")


class Executor(Protocol):
    def __call__(self, jobs: Sequence[Job], progress: Progress, wait_minutes: float) -> Generator[tuple[Job, pa.Table]]:
        """Process every batch of every job.

        Args:
            jobs: The jobs, in the order in which they should start.
            progress: The display on which each job is registered when it starts.
            wait_minutes: The time without any response after which the running jobs fail.

        Yields:
            A job and one batch of its responses. Each request gets exactly one response, which may be a failure.
        """

"""Progress on stderr: a bar per model in a terminal, and log lines otherwise."""

import logging
import threading
import time
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass
from datetime import timedelta
from typing import Self

from rich import progress
from rich.console import Console

from metaphor.errors import sanitize_text

log = logging.getLogger(__name__)

_LOG_INTERVAL_SECONDS = 10
STATUS_INTERVAL_SECONDS = 60


@dataclass
class _JobProgress:
    total_requests: int
    total_batches: int
    get_activity: Callable[[], str]
    start_time: float
    completed_requests: int = 0
    completed_batches: int = 0
    # Rates are measured from the end of the first batch, which excludes the loading time.
    first_batch_time: float = 0.0
    first_batch_size: int = 0
    last_log_time: float = 0.0
    summary: str = ""

    def __str__(self) -> str:
        """Return the text beside the bar, which is the workers' activity until the first batch completes."""
        return sanitize_text(self.summary or self.get_activity())

    def format_summary(self, now: float) -> str:
        counts = f"{self.completed_requests:,}/{self.total_requests:,} requests"
        if self.completed_batches < 2:
            return counts
        elapsed_seconds = max(now - self.first_batch_time, 1e-6)
        # Batches have equal estimated durations. Requests do not, and some engines process the short ones first.
        is_complete = self.completed_requests >= self.total_requests
        pending_batches = 0 if is_complete else self.total_batches - self.completed_batches
        remaining_time = timedelta(seconds=round(elapsed_seconds / (self.completed_batches - 1) * pending_batches))
        rate = (self.completed_requests - self.first_batch_size) / elapsed_seconds
        return f"{counts}, {rate:,.1f}/s, {remaining_time} left"


class Progress:
    def __init__(self) -> None:
        console = Console(stderr=True)
        self._bars = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=None),
            progress.TextColumn("{task.fields[job]}", markup=False),
            console=console,
            refresh_per_second=2,
            redirect_stdout=False,
            disable=not console.is_interactive,
        )
        self._jobs: dict[str, _JobProgress] = {}
        self._bar_ids: dict[str, progress.TaskID] = {}
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        self._bars.start()
        threading.Thread(target=self._log_stalled_jobs, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._bars.stop()

    def start_job(
        self, name: str, placement: object, batches: Sequence[Sized], get_activity: Callable[[], str | None]
    ) -> None:
        """Register a job. `get_activity` describes what its workers are doing, or returns None before they start."""
        log.info("%s: starting %s", name, placement)
        total = sum(map(len, batches))
        job = self._jobs[name] = _JobProgress(
            total, len(batches), lambda: get_activity() or f"waiting for {placement} to start", time.monotonic()
        )
        self._bar_ids[name] = self._bars.add_task(sanitize_text(name).rpartition("/")[2], total=total, job=job)

    def record_batch(self, name: str, request_count: int) -> bool:
        """Count a completed batch, and return whether the job is complete."""
        job, now = self._jobs[name], time.monotonic()
        job.completed_requests += request_count
        job.completed_batches += 1
        if job.completed_batches == 1:
            job.first_batch_time, job.first_batch_size = now, request_count
        job.summary = job.format_summary(now)
        self._bars.update(self._bar_ids[name], completed=job.completed_requests)
        is_complete = job.completed_requests == job.total_requests
        if self._bars.disable and (now - job.last_log_time >= _LOG_INTERVAL_SECONDS or is_complete):
            job.last_log_time = now
            log.info("%s: %s", name, job.summary)
        return is_complete

    def get_elapsed_seconds(self, name: str) -> float:
        return time.monotonic() - self._jobs[name].start_time

    def _log_stalled_jobs(self) -> None:
        """Log the activity of each job that made no progress in the last interval, unless it has just started."""
        previous_counts: dict[str, int] = {}
        while not self._closed.wait(STATUS_INTERVAL_SECONDS):
            for name, job in list(self._jobs.items()):
                completed, total = job.completed_requests, job.total_requests
                is_new = self.get_elapsed_seconds(name) < STATUS_INTERVAL_SECONDS / 2
                if previous_counts.get(name, 0) == completed < total and not is_new:
                    log.info("%s: %s; %s of %s requests are done.", name, job.get_activity(), completed, total)
                previous_counts[name] = completed

"""The executor that runs one model at a time in this process, without Ray."""

import signal
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import pyarrow as pa

from metaphor.execution.attempts import AttemptTracker
from metaphor.execution.executor import Job
from metaphor.execution.progress import Progress
from metaphor.execution.worker import EngineCrashError, ModelLoadError, Worker
from metaphor.runtime.library_settings import clean_up_local_model

_MAX_TIMER_SECONDS = 1e8


class _TimeoutInterrupt(BaseException):
    """Not an `Exception`, so that an engine cannot catch it as its own failure."""


def execute_jobs(jobs: Sequence[Job], progress: Progress, wait_minutes: float) -> Generator[tuple[Job, pa.Table]]:
    for job in jobs:
        job.wait_for_download()
        with clean_up_local_model() if job.worker_spec.model.is_local else nullcontext():
            yield from _execute_job(job, progress, wait_minutes)


def _execute_job(job: Job, progress: Progress, wait_minutes: float) -> Iterator[tuple[Job, pa.Table]]:
    attempts, worker, batch_index = AttemptTracker({}), None, 0
    progress.start_job(job.name, job.placement, job.batches, attempts.get_activity)
    try:
        while batch_index < len(job.batches):
            try:
                with _enforce_timeout(wait_minutes * 60):
                    worker = worker or Worker(job.worker_spec, attempts, "local")
                    responses = worker.process_batch(job.batches[batch_index].to_arrow())
            except EngineCrashError:
                worker = None
            else:
                batch_index += 1
                yield job, responses
    except (ModelLoadError, _TimeoutInterrupt) as error:
        failure = error.failure if isinstance(error, ModelLoadError) else job.make_timeout_failure(wait_minutes)
        yield job, job.fail_batches(job.batches[batch_index:], failure)
    finally:
        if worker:
            worker.close()


@contextmanager
def _enforce_timeout(timeout_seconds: float) -> Iterator[None]:
    """Raise `_TimeoutInterrupt` in the block after `timeout_seconds`. Only the main thread can be interrupted."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def raise_timeout(*_: object) -> None:
        raise _TimeoutInterrupt

    previous_handler = signal.signal(signal.SIGALRM, raise_timeout)
    previous_timer = signal.setitimer(signal.ITIMER_REAL, min(timeout_seconds, _MAX_TIMER_SECONDS))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *previous_timer)
        signal.signal(signal.SIGALRM, previous_handler)

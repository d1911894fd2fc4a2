"""Attempt limits for loading a model and for processing each batch.

Ray Data retries indefinitely a task that kills its actor. Its own retry limit does not help, because a failed node
exhausts it before Ray detects the failure. The counts are therefore stored outside the worker, and outlive it.
"""

from collections.abc import Iterator, MutableMapping
from contextlib import AbstractContextManager, contextmanager

from metaphor.errors import UserError

_MAX_LOAD_ATTEMPTS = 2
_MAX_BATCH_ATTEMPTS = 3
_MAX_FAILED_BATCHES = 3
_EXIT_MESSAGE = "worker exited on all {} attempts; possibly out of memory"


class AttemptTracker:
    def __init__(self, state: MutableMapping[str, str]) -> None:
        """`state` is a dict for an in-process worker, and Ray's key-value store for actors."""
        self._state = state

    def track_load(self, worker_id: str) -> AbstractContextManager[None]:
        """Count a load attempt. Raise `UserError` if `worker_id` has none left."""
        return self._track_attempt(f"load/{worker_id}", _MAX_LOAD_ATTEMPTS, _EXIT_MESSAGE.format(_MAX_LOAD_ATTEMPTS))

    @contextmanager
    def track_batch(self, batch_id: str) -> Iterator[None]:
        """Count a batch attempt. Raise `UserError` if `batch_id` has none left, or too many batches have failed."""
        if sum(key.startswith("exhausted/batch/") for key in self._state) >= _MAX_FAILED_BATCHES:
            raise UserError(f"skipped: {_MAX_FAILED_BATCHES} batches of this model failed on every attempt")
        cause = self._state.get(f"cause/{batch_id}", _EXIT_MESSAGE.format(_MAX_BATCH_ATTEMPTS))
        with self._track_attempt(f"batch/{batch_id}", _MAX_BATCH_ATTEMPTS, cause):
            yield
        self._state.pop(f"prepared/{batch_id}", None)

    def claim_preparation(self, batch_id: str) -> bool:
        """Return True once per batch. A crash outside `track_batch` is not counted, so that work must not repeat."""
        if f"prepared/{batch_id}" in self._state:
            return False
        self._state[f"prepared/{batch_id}"] = ""
        return True

    def record_failure(self, batch_id: str, cause: str) -> None:
        """Store `cause`, which becomes the error of the batch's rows if its last attempt fails."""
        self._state[f"cause/{batch_id}"] = cause

    def get_activity(self) -> str | None:
        """Describe what the workers are doing, or return None if no attempt is in progress."""
        stages = {key.split("/")[1] for key in list(self._state) if key.startswith("attempts/")}
        if "batch" in stages:
            return "processing a batch"
        return "loading" if stages else None

    @contextmanager
    def _track_attempt(self, key: str, max_attempts: int, error_message: str) -> Iterator[None]:
        """Clear the count only on success, so that it persists after an exception or a process exit."""
        attempt_count = int(self._state.get(f"attempts/{key}", 0))
        if attempt_count >= max_attempts:
            self._state[f"exhausted/{key}"] = error_message
            raise UserError(error_message)
        self._state[f"attempts/{key}"] = str(attempt_count + 1)
        yield
        del self._state[f"attempts/{key}"]

"""Enforce a minimum interval between calls, across threads."""

import math
import threading
import time


class RateLimiter:
    def __init__(self, calls_per_minute: float | None) -> None:
        self.calls_per_minute = calls_per_minute or math.inf
        self.stop_reason: str | None = None
        self._stopped = threading.Event()
        self._lock = threading.Lock()
        self._last_call_time = self._resume_time = -math.inf

    def acquire_permit(self) -> bool:
        """Block until the next call is allowed. Return False if `stop_calls` has been called."""
        with self._lock:
            while (delay := self._get_next_call_time() - time.monotonic()) > 0:
                if self._stopped.wait(delay):
                    break
            self._last_call_time = time.monotonic()
        return not self._stopped.is_set()

    def sleep_unless_stopped(self, seconds: float) -> None:
        self._stopped.wait(seconds)

    def pause_calls(self, seconds: float) -> None:
        """Block `acquire_permit` in every thread for `seconds`."""
        self._resume_time = max(self._resume_time, time.monotonic() + seconds)

    def stop_calls(self, reason: str) -> None:
        """Deny all later permits. `stop_reason` keeps the first `reason`."""
        self.stop_reason = self.stop_reason or reason
        self._stopped.set()

    def _get_next_call_time(self) -> float:
        return max(self._last_call_time + 60 / self.calls_per_minute, self._resume_time)

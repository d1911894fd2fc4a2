"""Adapt the number of concurrent calls to a server's capacity."""

import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

# Each call holds a connection, and the default limit on macOS is 256 open files per process.
MAX_CONCURRENT_CALLS = 200
_INITIAL_LIMIT = 32
# A latency of this multiple of the minimum indicates that calls are queued at the server.
_QUEUEING_LATENCY_RATIO = 3
_MAX_RECOVERY_LATENCY_SECONDS = 30
_LATENCY_SMOOTHING = 0.05
_MIN_LIMIT_INCREMENT = 0.03
# A rejection that pauses all calls is expensive, so the limit does not increase for this multiple of the pause.
_COOLDOWN_FACTOR, _MAX_COOLDOWN_SECONDS = 20, 30


class ConcurrencyLimiter:
    """Double `limit` per round trip until latency rises or a call is rejected, and then increase it additively."""

    def __init__(self) -> None:
        self.limit: float = _INITIAL_LIMIT
        self._lock = threading.Lock()
        self._active_count = 0
        self._waiters: deque[threading.Event] = deque()
        self._latency, self._min_latency = 0.0, math.inf
        self._last_decrease_time = self._cooldown_end_time = -math.inf
        self._min_limit = 1.0

    @contextmanager
    def acquire_slot(self) -> Iterator[None]:
        """Block until fewer than `limit` calls are active. Admission is FIFO, so earlier batches complete first."""
        admitted = threading.Event()
        with self._lock:
            self._waiters.append(admitted)
            self._admit_waiters()
        admitted.wait()
        try:
            yield
        finally:
            with self._lock:
                self._active_count -= 1
                self._admit_waiters()

    def record_response(self, send_time: float) -> None:
        """Update the latency with a call sent at `send_time`, and increase `limit` if the server has capacity."""
        now = time.monotonic()
        with self._lock:
            self._latency += (now - send_time - self._latency) * (_LATENCY_SMOOTHING if self._latency else 1)
            self._min_latency = min(self._min_latency, self._latency)
            # Longer outputs also raise latency, so a decreased limit may recover while latency is far from the timeout.
            is_recovering = self.limit < _INITIAL_LIMIT and self._latency < _MAX_RECOVERY_LATENCY_SECONDS
            has_capacity = is_recovering or self._latency < _QUEUEING_LATENCY_RATIO * self._min_latency
            if has_capacity and self._waiters and now > self._cooldown_end_time:
                increment = 1 if self._last_decrease_time == -math.inf else max(_MIN_LIMIT_INCREMENT, 1 / self.limit)
                self.limit = min(MAX_CONCURRENT_CALLS, self.limit + increment)

    def record_overload(self, send_time: float, pause_seconds: float) -> None:
        """Decrease `limit` to the number of calls still in flight, but by at most half per round trip."""
        now = time.monotonic()
        with self._lock:
            if send_time > self._last_decrease_time:
                self._last_decrease_time, self._min_limit = now, max(1, self.limit / 2)
            self.limit = max(self._min_limit, min(self.limit, self._active_count) - 1)
            self._cooldown_end_time = now + min(_COOLDOWN_FACTOR * pause_seconds, _MAX_COOLDOWN_SECONDS)

    def _admit_waiters(self) -> None:
        while self._waiters and self._active_count + 1 <= self.limit:
            self._active_count += 1
            self._waiters.popleft().set()

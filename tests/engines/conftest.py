import math
import threading
from types import SimpleNamespace

import pytest

from metaphor.engines.api import engine, failures, rate_limiter
from tests.servers import FakeOpenAIServer, serve_http


@pytest.fixture
def endpoint(monkeypatch, tmp_path):
    """An OpenAI-compatible server on loopback, with an empty cache."""
    monkeypatch.setenv("METAPHOR_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(engine, "INITIAL_BACKOFF_SECONDS", 0.002)
    with serve_http(server := FakeOpenAIServer()) as base_url:
        server.url = f"{base_url}/v1"
        yield server


@pytest.fixture
def clock(monkeypatch):
    """A virtual clock that advances only when the rate limiter delays a permit. Per-thread backoff takes no time.

    A delay that would pass `max_time` blocks until the calls are stopped.
    """
    clock = SimpleNamespace(now=0.0, max_time=math.inf)

    class VirtualEvent(threading.Event):
        def wait(self, timeout):
            if clock.now + timeout > clock.max_time:
                assert super().wait(60), "the calls were not stopped"
            elif not self.is_set():
                clock.now += timeout
            return self.is_set()

    monkeypatch.setattr(failures, "time", SimpleNamespace(time=lambda: clock.now))
    monkeypatch.setattr(rate_limiter, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(rate_limiter, "threading", SimpleNamespace(Event=VirtualEvent, Lock=threading.Lock))
    monkeypatch.setattr(rate_limiter.RateLimiter, "sleep_unless_stopped", lambda *_: None)
    return clock

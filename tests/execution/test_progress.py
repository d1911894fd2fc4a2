import logging
from types import SimpleNamespace

from metaphor.execution import progress


def test_remaining_time_excludes_loading_and_is_estimated_from_batches(monkeypatch, caplog):
    clock = iter([0, 100, 115, 130, 145])
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    with caplog.at_level(logging.INFO, "metaphor"), progress.Progress() as display:
        display.start_job("m", "1 replica", [range(250)] * 4, lambda: None)
        for request_count in (400, 300, 200, 100):
            display.record_batch("m", request_count)
    assert caplog.messages == [
        "m: starting 1 replica",
        "m: 400/1,000 requests",
        "m: 700/1,000 requests, 20.0/s, 0:00:30 left",
        "m: 900/1,000 requests, 16.7/s, 0:00:15 left",
        "m: 1,000/1,000 requests, 13.3/s, 0:00:00 left",
    ]

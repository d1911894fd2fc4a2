"""Tests that both executors produce equal predictions, resume alike and tolerate the same faults."""

import logging
import resource
import signal
import threading
from types import SimpleNamespace

import polars as pl
import pytest
import ray

from metaphor.errors import UserError
from metaphor.execution import progress
from metaphor.execution.ray_data import executor as ray_executor
from metaphor.pipeline import commands
from metaphor.storage.store import Store
from tests.commands import wait_until
from tests.fakes import (
    FakeEngine,
    exit_process,
    fail_if_opened,
    make_batch_hook,
    make_fake_opener,
    make_real_opener,
    raise_cuda_error,
    run_sweep,
)
from tests.tiny_models import read_generations

# These tests start many actors, so their Ray variants are slow tests.
slow_on_ray = pytest.mark.parametrize("executor", ["local", pytest.param("ray", marks=pytest.mark.slow)], indirect=True)


@pytest.fixture
def sweep(executor, tiny_model_path, tmp_path):
    """A sweep of 600 requests in batches of 75. On Ray, the test must release every CPU."""
    model = {"model": tiny_model_path, "name": "m"}
    yield {"models": model, "dtype": "float32", "out": tmp_path / "run", "executor": executor}
    if executor == "ray":
        wait_until(lambda: ray.available_resources().get("CPU") == 2)


@pytest.fixture
def crash_worker(executor):
    """The most severe fault that a worker can have. An in-process worker cannot exit without ending the run."""
    return exit_process if executor == "ray" else raise_cuda_error


@slow_on_ray
def test_worker_crash_preserves_predictions_and_repeats_one_batch(sweep, crash_worker, tmp_path):
    sweep |= {"prompts": ["qa-zero", "nli-few"]}
    failed_count, predictions = run_sweep(make_real_opener(make_batch_hook(3, tmp_path, crash_worker)), **sweep)
    _, expected = run_sweep(make_real_opener(), **sweep | {"out": tmp_path / "expected", "executor": "local"})
    assert failed_count == 0
    assert predictions.equals(expected)
    assert read_generations(sweep["out"]).height == 240
    assert len((tmp_path / "batches").read_text()) == len(list((sweep["out"] / "generations").iterdir())) + 1


def test_broken_engine_is_replaced_without_failures(sweep, tmp_path):
    def open_fragile_engine(*_):
        is_broken = threading.Event()
        count_batch = make_batch_hook(3, tmp_path, is_broken.set)

        def raise_if_broken(requests):
            count_batch(requests)
            if is_broken.is_set():
                raise_cuda_error()

        return FakeEngine(raise_if_broken)

    failed_count, predictions = run_sweep(open_fragile_engine, **sweep)
    assert (failed_count, predictions["answer"].count()) == (0, 600)


@slow_on_ray
def test_failing_batch_is_isolated_and_resume_retries_only_it(sweep, crash_worker):
    def crash_on_one_batch(requests):
        if any("Premise: Traffic crawled" in request.text for request in requests):
            crash_worker()

    failed_count, predictions = run_sweep(make_fake_opener(crash_on_one_batch), **sweep)
    assert failed_count == predictions["error"].str.contains("worker exited on all 3 attempts|CUDA error").sum() == 75
    assert predictions.filter(pl.col("error").is_not_null())["correct"].count() == 0
    assert commands.get_status(str(sweep["out"])).rows() == [("m", 525, 75, 0)]
    failed_count, predictions = run_sweep(make_fake_opener(), **sweep)
    assert (failed_count, predictions["error"].count(), read_generations(sweep["out"]).height) == (0, 0, 675)
    assert run_sweep(fail_if_opened, **sweep)[1].equals(predictions)


@slow_on_ray
def test_remaining_batches_are_skipped_after_three_fail(sweep, crash_worker):
    failed_count, predictions = run_sweep(make_fake_opener(crash_worker), **sweep)
    assert failed_count == 600
    assert predictions["error"].str.starts_with("skipped: 3 batches").sum() == 600 - 3 * 75


@slow_on_ray
def test_failing_models_do_not_stop_other_models(sweep, executor, crash_worker, tiny_model_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_never_to_be_stored")

    def raise_with_secret(*_):
        print("worker: MemoryError: hf_never_to_be_stored", flush=True)
        raise OSError("refused hf_never_to_be_stored")

    def open_engine_by_max_tokens(model, _):
        openers = {1: raise_with_secret, 2: crash_worker, 3: lambda: FakeEngine(raise_with_secret), 4: FakeEngine}
        return openers[model.max_tokens]()

    models = [{"model": str(tiny_model_path), "name": f"m{count}", "max_tokens": count} for count in range(1, 5)]
    failed_count, predictions = run_sweep(open_engine_by_max_tokens, **sweep | {"models": models, "limit": 2})
    logged_error, crash_error = {
        "ray": (
            " (last error logged: MemoryError: [HF_TOKEN])",
            "worker exited on all 2 attempts; possibly out of memory",
        ),
        "local": ("", "RuntimeError: CUDA error"),
    }[executor]
    assert failed_count == 60
    errors = predictions.select("model", pl.col("error").str.replace(r" in /[^\s:]+", "")).unique()
    assert dict(errors.rows()) == {
        "m1": f"the model failed to load: OSError: refused [HF_TOKEN]{logged_error}",
        "m2": f"the model failed to load: {crash_error}",
        "m3": "OSError: refused [HF_TOKEN]",
        "m4": None,
    }
    # A model without responses can be redefined without --replace.
    overrides = {"models": models[:1], "limit": 2, "dtype": "bfloat16", "executor": "local"}
    assert run_sweep(make_fake_opener(), **sweep | overrides)[0] == 0


def test_hanging_model_logs_its_status_and_times_out(sweep, executor, tmp_path, monkeypatch, caplog):
    """The timeout expires when the status has been logged, however long that takes."""
    caplog.set_level(logging.INFO, "metaphor")
    monkeypatch.setattr(progress, "STATUS_INTERVAL_SECONDS", 0.1)
    timeout_seconds = 1000 * 60

    def is_status_logged():
        return "m: processing a batch; 75 of 600 requests are done." in caplog.messages

    def expire_timer_and_hang():
        wait_until(is_status_logged)
        remaining_seconds, _ = signal.getitimer(signal.ITIMER_REAL)
        assert remaining_seconds == pytest.approx(timeout_seconds, rel=0.01)
        signal.setitimer(signal.ITIMER_REAL, 0.001)
        threading.Event().wait()

    clock = SimpleNamespace(now=0)

    def read_fake_clock():
        if is_status_logged():
            clock.now += timeout_seconds + 1
        return clock.now

    monkeypatch.setattr(ray_executor, "time", SimpleNamespace(monotonic=read_fake_clock))
    hang = expire_timer_and_hang if executor == "local" else lambda: threading.Event().wait()
    opener = make_fake_opener(make_batch_hook(2, tmp_path, hang))
    failed_count, predictions = run_sweep(opener, **sweep, wait_minutes=1000)
    assert (failed_count, predictions["answer"].count()) == (525, 75)
    [error] = set(predictions["error"].drop_nulls())
    assert error.startswith("timed out: no response within wait_minutes=1000 (1 replica on")
    assert is_status_logged()


def test_failed_write_keeps_old_file_and_leaves_no_temporary_file(tmp_path):
    store = Store(str(tmp_path))
    store.write_bytes("file", b"old")
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 24, limits[1]))
    try:
        with pytest.raises(UserError, match=r"Cannot write .*/file"):
            store.write_bytes("file", bytes(1 << 25))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]

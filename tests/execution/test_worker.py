"""Tests of a pipelined worker, which tokenizes one batch while it runs another."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pyarrow as pa
import pytest

from metaphor.engines.protocol import GenerationRequest, ReplicaSettings
from metaphor.engines.registry import open_engine
from metaphor.execution.attempts import AttemptTracker
from metaphor.execution.worker import TIMING_COLUMNS, EngineCrashError, Worker, WorkerSpec
from tests.tiny_models import resolve_model


def make_batch(name):
    texts = [f"{name} {row} spells <|im_end|>" if row % 2 else f"{name} {row}" for row in range(6)]
    return pa.table({"request_id": texts, "prompt": ["p"] * 6, "text": texts, "seed": [0] * 6})


@pytest.fixture(scope="module")
def model(tiny_model_path):
    return resolve_model(tiny_model_path, engine="transformers", dtype="float32")


@pytest.fixture
def engine(model):
    return open_engine(model, ReplicaSettings(1000))


@pytest.fixture
def spec(model, engine):
    templates = {"p": GenerationRequest("Go on.", "", max_tokens=3)}
    return WorkerSpec(lambda *_: engine, model, ReplicaSettings(1000), templates)


@pytest.fixture
def attempt_state():
    return {}


@pytest.fixture
def worker(spec, attempt_state):
    return Worker(spec, AttemptTracker(attempt_state), "worker", is_pipelined=True)


def block_until_two_batches_are_tokenized(engine, generate_tokens):
    prepare_requests, prepared_batches = engine.prepare_requests, threading.Semaphore(0)

    def prepare_and_count(requests):
        run_model = prepare_requests(requests)
        prepared_batches.release()
        return run_model

    def wait_and_generate(requests):
        engine.backend.generate_tokens = generate_tokens
        assert all(prepared_batches.acquire(timeout=30) for _ in range(2))
        return generate_tokens(requests)

    engine.prepare_requests, engine.backend.generate_tokens = prepare_and_count, wait_and_generate


def test_pipelined_responses_equal_sequential_responses(worker, engine, attempt_state):
    expected = [worker.process_batch(make_batch(name))["answer"] for name in "ab"]
    block_until_two_batches_are_tokenized(engine, engine.backend.generate_tokens)
    with ThreadPoolExecutor(2) as pool:
        assert [table["answer"] for table in pool.map(worker.process_batch, map(make_batch, "ab"))] == expected
    assert not attempt_state


def test_crash_is_not_counted_against_waiting_batch(worker, engine, attempt_state):
    block_until_two_batches_are_tokenized(engine, lambda _: 1 / 0)
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(worker.process_batch, make_batch(name)) for name in "ab"]
    assert [type(future.exception()) for future in futures] == [EngineCrashError] * 2
    assert sum(key.startswith("attempts/") for key in attempt_state) == 1


def test_tokenizer_error_counts_as_attempt(worker, engine, attempt_state):
    engine.tokenizer.encode = lambda _: 1 / 0
    with pytest.raises(EngineCrashError):
        worker.process_batch(make_batch("a"))
    assert attempt_state["attempts/batch/a 0"] == "1"
    assert attempt_state["cause/a 0"] == "ZeroDivisionError: division by zero"


def test_responses_report_download_load_and_batch_seconds(spec, monkeypatch):
    clock = itertools.accumulate([0, 30, 5, 100, 2])
    monkeypatch.setattr("metaphor.execution.worker.time", SimpleNamespace(monotonic=clock.__next__))
    responses = Worker(spec, AttemptTracker({}), "worker").process_batch(make_batch("a"))
    assert responses.select(TIMING_COLUMNS).to_pylist()[0] == {"downloading": 30, "loading": 5, "answering": 2}

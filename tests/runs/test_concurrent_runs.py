"""Concurrent runs that write to one run directory."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest

from metaphor.config.sweep import build_sweep
from metaphor.errors import UserError
from metaphor.pipeline.runner import Runner
from metaphor.storage.store import Store
from tests.fakes import make_fake_opener

BARRIER_TIMEOUT_SECONDS = 60


def run_concurrently(out, sweep_settings):
    """Run each sweep once in its own thread, and return the futures. No inference starts until all have planned."""
    start_barrier, inference_barrier = (
        threading.Barrier(len(sweep_settings), timeout=BARRIER_TIMEOUT_SECONDS) for _ in range(2)
    )

    def run_one_sweep(settings):
        sweep = build_sweep(None, {"prompts": "cot", "variants": "met", "parser": "authors", "out": out} | settings)
        start_barrier.wait()
        return Runner(sweep, open_engine=make_fake_opener(lambda _: inference_barrier.wait())).run(with_report=False)

    with ThreadPoolExecutor(len(sweep_settings)) as pool:
        return [pool.submit(run_one_sweep, settings) for settings in sweep_settings]


def assert_concurrent_runs_are_complete(project, root_uri, round_count):
    project.rows = project.rows[:20]
    project.save_dataset()
    datasets = ["sample", "sample", project.path, project.path]
    sweep_settings = [
        {"models": f"cohere/{limit}", "limit": limit, "datasets": dataset} for limit, dataset in enumerate(datasets, 1)
    ]
    for round_index in range(round_count):
        out = f"{root_uri}/{round_index}"
        assert [future.result().failed_count for future in run_concurrently(out, sweep_settings)] == [0] * 4
        store = Store(out)
        predictions = store.read_table("predictions.parquet")
        answer_counts = dict(predictions.group_by("model").agg(pl.col("answer").count()).rows())
        assert (answer_counts, predictions.height) == ({f"cohere/{limit}": limit for limit in range(1, 5)}, 10)
        manifest = json.loads(store.read_bytes("run.json"))
        assert [len(manifest[key]) for key in ("models", "datasets", "invocations")] == [4, 2, 4]
        assert store.read_table("instances.parquet").height == 2 + 4


@pytest.mark.parametrize("round_count", [2, pytest.param(200, marks=pytest.mark.soak)])
def test_concurrent_runs_on_disk_preserve_all_results(project, tmp_path, round_count):
    assert_concurrent_runs_are_complete(project, tmp_path, round_count)


@pytest.mark.parametrize(
    "round_count", [pytest.param(2, marks=pytest.mark.slow), pytest.param(20, marks=pytest.mark.soak)]
)
def test_concurrent_runs_in_bucket_preserve_all_results(project, s3, round_count):
    assert_concurrent_runs_are_complete(project, f"s3://runs/concurrent-{round_count}", round_count)


def test_concurrent_redefinition_of_model_name_raises(tmp_path, monkeypatch):
    plan_barrier, build_plan = threading.Barrier(2, timeout=BARRIER_TIMEOUT_SECONDS), Runner._build_plan

    def build_plan_and_wait(*arguments):
        plan = build_plan(*arguments)
        plan_barrier.wait()
        return plan

    monkeypatch.setattr(Runner, "_build_plan", build_plan_and_wait)
    sweep_settings = [{"models": {"model": f"cohere/{name}", "name": "m"}, "limit": 2} for name in "ab"]
    [error] = filter(None, (future.exception() for future in run_concurrently(tmp_path, sweep_settings)))
    assert isinstance(error, UserError)
    assert 'has redefined the model name "m"' in str(error)


def test_directory_can_be_listed_during_concurrent_creation(tmp_path):
    store = Store(str(tmp_path))
    with ThreadPoolExecutor(1) as pool:
        for directory in map(str, range(500)):
            future = pool.submit(store.write_bytes, f"{directory}/file", b"")
            while not future.done():
                assert store.list_files(directory) in ([], [f"{directory}/file"])
            assert store.list_files(directory) == [f"{directory}/file"]

"""Tests of weight prefetching, and of the accounting of each model's time."""

import itertools
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from filelock import FileLock

from metaphor.execution import downloads, executor
from metaphor.execution.deployment import LocalDeployment
from metaphor.models import hub
from tests.cluster.ray_clusters import start_ray_head
from tests.commands import find_running_processes, run_cli, start_cli, wait_until
from tests.fakes import make_fake_opener, run_sweep
from tests.hub_server import serve_model_hub
from tests.servers import find_free_port

# The hub library reads its endpoint on import, so this needs a new process. The first model has two batches, and its
# second cannot complete until the hub has received a request for the second model's weights.
PREFETCH_SCRIPT = """
import sys
from pathlib import Path
from tests.commands import wait_until
from tests.fakes import make_batch_hook, make_fake_opener, run_sweep

directory, executor = Path(sys.argv[1]), sys.argv[2]
hook = make_batch_hook(2, directory, lambda: wait_until((directory / "requested-second").exists))
models = [{"model": "lab/first", "limit": 10}, {"model": "lab/second", "limit": 1}]
failed_count, predictions = run_sweep(make_fake_opener(hook), models=models, out=directory / "run", executor=executor)
print(failed_count, predictions["answer"].count(), (directory / "batches").read_text())
"""


def read_usage(run_directory):
    [invocation] = json.loads((run_directory / "run.json").read_text())["invocations"].values()
    return invocation["work"]


@pytest.mark.parametrize(
    "mode", ["local", pytest.param("ray", marks=pytest.mark.slow), pytest.param("cluster", marks=pytest.mark.slow)]
)
def test_second_model_is_downloaded_while_first_model_runs(mode, tiny_model_path, tmp_path):
    def record_request(name):
        (tmp_path / f"requested-{name}").touch()

    directories = {"first": tiny_model_path, "second": tiny_model_path}
    with ExitStack() as stack:
        environment = stack.enter_context(serve_model_hub(directories, tmp_path / "hub", record_request))
        if mode == "cluster":
            environment = stack.enter_context(start_ray_head(find_free_port(), "--num-cpus=2", **environment))
        command = [sys.executable, "-c", PREFETCH_SCRIPT, tmp_path, "ray" if mode == "ray" else "auto"]
        root = Path(__file__).parents[2]
        result = subprocess.run(command, cwd=root, env=os.environ | environment, capture_output=True, text=True)
    assert result.stdout == "0 110 ...\n", result.stderr
    usage = read_usage(tmp_path / "run")["lab/first"]
    assert sum(usage["time"].values()) == pytest.approx(usage["seconds"], abs=0.2)
    if mode != "local":
        assert usage["time"]["waiting"] > 0


def test_only_time_blocked_on_a_download_is_charged_to_the_model(tiny_model_path, tmp_path, monkeypatch, caplog):
    """The first download takes 1,000 seconds on a fake clock. The second runs in the background, and costs 100."""
    caplog.set_level("INFO", "metaphor")
    monkeypatch.setattr(downloads, "time", SimpleNamespace(monotonic=itertools.count(step=1000).__next__))
    monkeypatch.setattr(executor, "time", SimpleNamespace(monotonic=itertools.count(step=100).__next__))
    monkeypatch.setattr(
        LocalDeployment, "plan_download", lambda self: downloads.Download(self.model if self.name == "first" else None)
    )
    models = [
        {"model": tiny_model_path, "name": "first"},
        {"model": tiny_model_path, "name": "second", "max_tokens": 2},
    ]
    run_sweep(make_fake_opener(), models=models, limit=1, out=tmp_path, executor="local")
    usage = read_usage(tmp_path)
    assert [round(usage[name]["time"]["downloading"], -2) for name in ("first", "second")] == [1100, 100]
    assert sum(usage["first"]["time"].values()) == pytest.approx(usage["first"]["seconds"], abs=0.2)
    assert " s downloading, " in caplog.text


@pytest.mark.slow
def test_sigint_cancels_download_and_keeps_first_model_responses(tiny_model_path, tmp_path):
    run_directory, second_requested, released = tmp_path / "run", threading.Event(), threading.Event()
    arguments = ["run", "--model", "lab/first", "--model", "lab/second", "--prompt", "qa-zero", "--limit", 2]
    arguments += ["--out", run_directory]

    def block_second_download(name):
        if name == "second":
            second_requested.set()
            released.wait(120)

    directories = {"first": tiny_model_path, "second": tiny_model_path}
    with serve_model_hub(directories, tmp_path / "hub", block_second_download) as environment:
        process = start_cli(*arguments, **environment)
        wait_until(lambda: list(run_directory.glob("generations/*.parquet")) and second_requested.is_set())
        children = wait_until(psutil.Process(process.pid).children)
        [partial_path] = wait_until(lambda: list(tmp_path.glob("hub/hub/*second/blobs/*.incomplete")))
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        assert not find_running_processes(children)
        assert not partial_path.exists()
        released.set()
        resumed = run_cli(*arguments, **environment)
    assert resumed.returncode == 0, resumed.stderr
    assert "lab/first: starting" not in resumed.stderr


@pytest.mark.slow
def test_weights_larger_than_free_disk_space_are_rejected_before_download(tiny_model_path, tmp_path):
    requested_names, directories = [], {"first": tiny_model_path}
    with serve_model_hub(directories, tmp_path / "hub", requested_names.append, 10**16) as environment:
        result = run_cli("run", "--model", "lab/first", "--out", tmp_path / "run", **environment)
    assert (result.returncode, requested_names) == (2, [])
    assert "lab/first needs 10000000.0 GB for its weights" in result.stderr
    assert not (tmp_path / "run").exists()


def test_partial_file_is_deleted_only_if_unlocked_and_stale(tmp_path):
    """Where `flock` succeeds for every caller, another node's live download is unlocked but recently written."""
    cache_directory = tmp_path / "models--lab--first"
    (cache_directory / "blobs").mkdir(parents=True)
    for name, size in (("locked", 5), ("stale", 70), ("recent", 900)):
        (path := cache_directory / "blobs" / f"{name}.123.incomplete").write_bytes(bytes(size))
        if name != "recent":
            os.utime(path, (0, 0))
    with FileLock(tmp_path / ".locks" / cache_directory.name / "locked.lock"):
        assert hub._scan_partial_downloads(cache_directory) == 5
    assert sorted(path.name for path in cache_directory.glob("blobs/*")) == [
        "locked.123.incomplete",
        "recent.123.incomplete",
    ]


def test_cancelled_download_deletes_only_its_own_partial_file(tmp_path):
    (other_path := tmp_path / "weights.other.incomplete").touch()
    script = "file = open('weights.own.incomplete', 'wb'); print(flush=True); input()"
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, stdin=pipe, stdout=pipe) as process:
        process.stdout.readline()
        downloads._cancel_download(process)
    assert (process.returncode, list(tmp_path.iterdir())) == (-signal.SIGKILL, [other_path])

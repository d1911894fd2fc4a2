"""Tests that every shutdown is graceful, and that a run leaves the caller's process and the machine unchanged."""

import gc
import logging
import os
import signal
import socket
import stat
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl
import psutil
import pytest

from metaphor.errors import UserError
from metaphor.execution.cluster import Cluster
from metaphor.runtime.library_settings import KERNEL_CACHE_ENVIRONMENT, clean_up_local_model
from metaphor.runtime.signals import RESUME_HINT, defer_interrupts, handle_shutdown_signals
from tests.commands import find_running_processes, run_cli, start_cli, wait_until
from tests.fakes import make_batch_hook, make_fake_opener, make_real_opener, run_sweep

SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
# At this rate a batch is one call, and the second call is delayed by a minute.
API_RUN_ARGUMENTS = ["run", "--model", "cohere/command-a-03-2025", "--calls-per-minute", 1]


@pytest.fixture(autouse=True)
def default_handlers():
    """A shell can start the tests with some of the signals ignored."""
    previous_handlers = {number: signal.signal(number, signal.SIG_DFL) for number in SIGNALS}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    for number, handler in previous_handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def ray_directory(monkeypatch):
    with TemporaryDirectory(dir="/tmp") as directory:  # Ray's socket paths must be short.
        monkeypatch.setenv("RAY_TMPDIR", directory)
        yield Path(directory)


@pytest.fixture
def unresponsive_socket():
    """A bound socket, which refuses connections until the test calls `listen`, and never responds."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield bound_socket


@pytest.mark.parametrize("signal_number", SIGNALS)
@pytest.mark.parametrize("is_during_inference", [True, False])
def test_repeated_signals_do_not_prevent_writing_predictions(
    signal_number, is_during_inference, tiny_model_path, tmp_path, monkeypatch, caplog
):
    close_cluster = Cluster.close

    def signal_and_close(cluster):
        """The cluster is closed immediately before the predictions are written."""
        signal.raise_signal(signal_number)
        signal.raise_signal(signal.SIGINT)
        close_cluster(cluster)

    monkeypatch.setattr(Cluster, "close", signal_and_close)
    hook = make_batch_hook(2, tmp_path, lambda: signal.raise_signal(signal_number)) if is_during_inference else None
    sweep = {"models": [str(tiny_model_path)], "limit": 10, "out": tmp_path / "run", "executor": "local"}
    with pytest.raises(KeyboardInterrupt):
        run_sweep(make_fake_opener(hook), **sweep)
    predictions = pl.read_parquet(tmp_path / "run" / "predictions.parquet")
    assert (predictions.height, predictions["answer"].count()) == (100, 64 if is_during_inference else 100)
    assert caplog.messages.count(f"Stopped. {RESUME_HINT}") == 1
    assert list(map(signal.getsignal, SIGNALS)) == [signal.default_int_handler, signal.SIG_DFL, signal.SIG_DFL]


def test_suppressed_or_converted_interrupt_still_stops():
    steps = []
    with pytest.raises(KeyboardInterrupt), handle_shutdown_signals():
        with suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGTERM)
        with defer_interrupts():
            steps.append("saved")
        steps.append("continued")
    assert steps == ["saved"]
    with pytest.raises(KeyboardInterrupt), handle_shutdown_signals():
        try:
            signal.raise_signal(signal.SIGTERM)
        except KeyboardInterrupt as error:
            signal.raise_signal(signal.SIGINT)
            steps.append("cleaned up")
            raise ImportError from error
    assert steps == ["saved", "cleaned up"]


def test_caller_signal_handlers_are_preserved():
    received_signals = []
    signal.signal(signal.SIGTERM, lambda number, _: received_signals.append(number))
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with handle_shutdown_signals():
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGHUP)
    assert received_signals == [signal.SIGTERM]


def test_run_from_python_restores_process_settings(tiny_model_path, tmp_path, monkeypatch):
    import torch
    from transformers.utils import logging as transformers_logging

    variables = ["TRANSFORMERS_VERBOSITY", *KERNEL_CACHE_ENVIRONMENT]

    def read_settings():
        return {
            "transformers": (transformers_logging.is_progress_bar_enabled(), transformers_logging.get_verbosity()),
            "torch": (torch.get_num_threads(), torch.backends.cuda.cudnn_sdp_enabled()),
            "gc": (gc.get_threshold(), gc.get_freeze_count()),
            "signals": [signal.getsignal(number) for number in (*SIGNALS, signal.SIGALRM)],
            "environment": [os.environ.get(name) for name in variables],
        }

    for name in variables:
        monkeypatch.delenv(name, raising=False)
    transformers_logging.enable_progress_bar()
    torch.backends.cuda.enable_cudnn_sdp(True)
    expected, verbosities = read_settings(), []
    opener = make_real_opener(lambda _: verbosities.append(transformers_logging.get_verbosity()))
    run_sweep(opener, models=[str(tiny_model_path)], limit=1, out=tmp_path, executor="local")
    assert (read_settings(), verbosities) == (expected, [logging.ERROR])


def test_objects_frozen_by_caller_stay_frozen():
    gc.freeze()
    try:
        with clean_up_local_model():
            pass
        assert gc.get_freeze_count() > 0
    finally:
        gc.unfreeze()


def terminate_process_tree(process):
    """Do what Slurm does at the time limit, in the harder order: the run's own process is signaled last."""
    for member in [*process.children(recursive=True), process]:
        with suppress(psutil.NoSuchProcess):
            member.terminate()


def interrupt_repeatedly(process):
    def interrupt_if_running():
        if is_running := bool(find_running_processes([process])):
            os.killpg(process.pid, signal.SIGINT)
        return is_running

    wait_until(lambda: not interrupt_if_running(), timeout_seconds=45)


def find_children(process, name):
    with suppress(psutil.NoSuchProcess):
        return [child for child in process.children(recursive=True) if child.name() == name]


def kill_gcs(process):
    find_children(process, "gcs_server")[0].kill()


def kill_raylet(process):
    find_children(process, "raylet")[0].kill()


@pytest.mark.parametrize(
    ("executor", "phase", "stop_run", "exit_status"),
    [
        ("local", "inference", interrupt_repeatedly, 130),
        pytest.param("ray", "inference", terminate_process_tree, 130, marks=pytest.mark.slow),
        pytest.param("ray", "startup", psutil.Process.terminate, 130, marks=pytest.mark.slow),
        pytest.param("ray", "inference", kill_gcs, 2, marks=pytest.mark.slow),
        pytest.param("ray", "inference", kill_raylet, 2, marks=pytest.mark.slow),
    ],
)
def test_shutdown_writes_predictions_and_one_message(
    executor, phase, stop_run, exit_status, cohere, ray_directory, tmp_path
):
    run_directory = tmp_path / "run"
    cli = start_cli(*API_RUN_ARGUMENTS, "--out", run_directory, "--executor", executor)
    process = psutil.Process(cli.pid)
    try:
        if phase == "startup":
            wait_until(lambda: find_children(process, "gcs_server"))
        else:
            wait_until(lambda: list(run_directory.glob("generations/*")))
        children = set(process.children(recursive=True))
        # Python's resource tracker exits asynchronously, once its parent has exited.
        trackers = {child for child in process.children() if "resource_tracker" in " ".join(child.cmdline())}
        directory_modes = [stat.S_IMODE(path.stat().st_mode) for path in ray_directory.iterdir()]
        assert directory_modes == ([0o700] if executor == "ray" else [])
        stop_run(process)
        # The timeout is below the 60 seconds for which the rate limiter or Ray's core would block.
        _, stderr = cli.communicate(timeout=45)
    finally:
        cli.kill()
    assert (cli.returncode, find_running_processes(children - trackers)) == (exit_status, []), stderr
    wait_until(lambda: not find_running_processes(trackers))
    *progress_lines, last_line = stderr.splitlines()
    assert all(line.startswith("cohere/") for line in progress_lines), stderr
    assert RESUME_HINT in last_line
    response_count = pl.read_parquet(run_directory / "predictions.parquet")["answer"].count()
    assert response_count == (1 if phase == "inference" else 0)
    kept_directories = list(ray_directory.iterdir())
    assert len(kept_directories) == (1 if exit_status == 2 else 0)
    assert all(str(directory) in last_line for directory in kept_directories)


@pytest.mark.slow
def test_run_removes_ray_processes_and_keeps_caller_processes(cohere, ray_directory, tmp_path):
    """The script runs under a program named `uv`, which is how Ray detects `uv run`."""
    script = f"""
import subprocess, metaphor, psutil
from metaphor.execution.ray_data.driver import Driver

start_ray, caller_processes = Driver.start_ray, []
def start_ray_and_child(*arguments):
    start_ray(*arguments)
    caller_processes.append(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
Driver.start_ray = start_ray_and_child
predictions = metaphor.run(models="cohere/command-a-03-2025", limit=1, executor="ray", out={str(tmp_path / "run")!r})
child_names = [child.name() for child in psutil.Process().children(recursive=True)]
print(predictions["answer"].count(), child_names, caller_processes[0].poll())
"""
    (tmp_path / "uv").symlink_to("/bin/sh")
    (tmp_path / "run.py").write_text(script)
    (project := tmp_path / "project").mkdir()
    (project / "run").write_text(f"{sys.executable} {tmp_path}/run.py; exit $?")
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    result = subprocess.run(["uv", "run", "python"], cwd=project, env=environment, capture_output=True, text=True)
    assert result.stdout == "10 ['cat'] None\n", result.stderr
    assert not list(ray_directory.iterdir())


@pytest.mark.parametrize("scheme", ["ray", "http"])
def test_client_or_job_address_is_rejected_with_hint(scheme, unresponsive_socket, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", f"{scheme}://127.0.0.1:{unresponsive_socket.getsockname()[1]}")
    with pytest.raises(UserError, match=r"ray job submit`\. Unset RAY_ADDRESS"), Cluster() as cluster:
        cluster.connect_driver()


@pytest.mark.slow
@pytest.mark.parametrize("is_listening", [False, True])
def test_stale_ray_address_is_rejected(is_listening, unresponsive_socket, cohere, tmp_path):
    if is_listening:
        unresponsive_socket.listen()
    ray_address = f"127.0.0.1:{unresponsive_socket.getsockname()[1]}"
    environment = {"RAY_ADDRESS": ray_address, "RAY_AUTH_TOKEN": "0" * 32}
    # The timeout is below the minutes for which `ray.init` would retry.
    result = run_cli(*API_RUN_ARGUMENTS, "--out", tmp_path / "run", timeout_seconds=90, **environment)
    assert result.returncode == 2
    assert result.stderr.splitlines()[-1].startswith(
        f"Error: Cannot join the Ray cluster at RAY_ADDRESS={ray_address} ("
    )


@pytest.mark.slow
def test_run_needs_no_home_and_exits_without_warnings(tiny_model_path, ray_directory, tmp_path):
    (tmp_path / "file").touch()  # Even root cannot create a directory under a file.
    unset_variables = dict.fromkeys(["METAPHOR_CACHE", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "MPLCONFIGDIR", "HF_HOME"])
    arguments = ["run", "--model", tiny_model_path, "--limit", 2, "--out", tmp_path / "run", "--executor", "ray"]
    result = run_cli(*arguments, HOME=str(tmp_path / "file" / "home"), **unset_variables)
    assert result.returncode == 0, result.stderr
    assert all(line.startswith(str(tiny_model_path)) for line in result.stderr.splitlines()), result.stderr

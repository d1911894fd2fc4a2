"""Private Ray clusters on loopback."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from metaphor.execution.ray_data.embedded import build_private_environment, create_private_directory
from metaphor.execution.ray_data.reaper import kill_processes
from tests.commands import wait_until
from tests.servers import find_free_port


@contextmanager
def initialize_ray(environment, **options):
    """Call `ray.init` in this process, as a user may do before `metaphor.run`."""
    import ray

    # Ray caches the first token that it reads, and reads ENABLE_RAY_CLUSTER from the environment on import.
    token_loader = ray._raylet.AuthenticationTokenLoader.instance()
    token_loader.reset_cache()
    sigterm_handler, previous_children = (
        signal.getsignal(signal.SIGTERM),
        set(psutil.Process().children(recursive=True)),
    )
    with pytest.MonkeyPatch.context() as constant_patch:
        constant_patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
        with pytest.MonkeyPatch.context() as environment_patch:
            for name, value in environment.items():
                environment_patch.setenv(name, value)
            ray.init(log_to_driver=False, **options)
        ray_processes = set(psutil.Process().children(recursive=True)) - previous_children
        try:
            yield
        finally:
            ray.shutdown()
            kill_processes(ray_processes)
            token_loader.reset_cache()
            signal.signal(signal.SIGTERM, sigterm_handler)


@contextmanager
def start_ray_head(port, *options, **variables):
    """Start a head node with `ray start`, and yield the environment in which a process can join it."""
    dashboard_port = find_free_port()
    with create_private_directory() as ray_directory:
        bin_directory = Path(sys.executable).parent
        environment = os.environ | build_private_environment(ray_directory) | variables
        # By default Ray lowers its workers' priority, so that any concurrent test suite starves them.
        environment |= {"PATH": f"{bin_directory}:{os.environ['PATH']}", "RAY_worker_niceness": "0"}
        command = [bin_directory / "ray", "start", "--head", "--block", "--node-ip-address=127.0.0.1"]
        command += [f"--port={port}", f"--dashboard-port={dashboard_port}", "--object-store-memory=200000000"]
        log_path = Path(ray_directory, "start.log")
        with log_path.open("w") as log_file:
            head = psutil.Popen([*command, *options], env=environment, stdout=log_file, stderr=subprocess.STDOUT)
        try:
            wait_until(lambda: "Ray runtime started" in log_path.read_text() or head.poll() is not None)
            assert head.poll() is None, log_path.read_text()
            environment["RAY_ADDRESS"] = f"127.0.0.1:{port}"
            environment["RAY_API_SERVER_ADDRESS"] = f"http://127.0.0.1:{dashboard_port}"
            yield environment
        finally:
            kill_processes([head, *head.children(recursive=True)])

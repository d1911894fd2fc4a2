"""The client of the Ray driver, which runs in a child process.

Ray's core installs signal handlers, blocks for minutes when a server fails, and then terminates its process. The user's
process therefore stays outside Ray, and can always stop immediately and write its predictions.
"""

import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

from metaphor.errors import UserError, format_error, redact_secrets
from metaphor.execution.ray_data.embedded import build_private_environment, create_private_directory
from metaphor.execution.ray_data.reaper import reap_session_on_exit
from metaphor.runtime.library_settings import build_child_environment
from metaphor.runtime.signals import RESUME_HINT, defer_interrupts

_SHUTDOWN_TIMEOUT_SECONDS = 6
_MAX_ERROR_LENGTH = 300
# Under `uv run`, Ray would upload the project and have uv build another environment for the workers.
_DEFAULT_ENVIRONMENT = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}


class Driver(ExitStack):
    """Closing it terminates the driver, its workers, and any Ray instance that it started."""

    def __init__(self) -> None:
        super().__init__()
        self.node_resources: list[dict[str, float]] = []  # Of the nodes that were alive when the driver connected.
        self.keep_logs = False
        self._ray_directory: str | None = None
        self._client_socket, self._server_socket = socket.socketpair()
        self.enter_context(self._client_socket)
        self.enter_context(self._server_socket)
        self._connection = self.enter_context(Connection(os.dup(self._client_socket.fileno())))

    def start_ray(self, cpu_count: int, gpu_count: int) -> None:
        """Start an embedded Ray instance on this machine."""
        try:
            self._ray_directory = self.enter_context(create_private_directory(should_keep=lambda: self.keep_logs))
            self._spawn_server(build_private_environment(self._ray_directory), str(cpu_count), str(gpu_count))
        except OSError as error:
            raise UserError(
                f"Ray could not start ({format_error(error)}). Run the command again. If the error names a path, set "
                "RAY_TMPDIR to a short, writable one."
            ) from None

    def join_cluster(self) -> None:
        """Join the cluster at RAY_ADDRESS."""
        ray_address = os.environ.get("RAY_ADDRESS", "")
        message = f"Cannot join the Ray cluster at RAY_ADDRESS={redact_secrets(ray_address)}"
        hint = "Unset RAY_ADDRESS to run on this machine."
        if "://" in ray_address:
            raise UserError(
                f"{message}, because a run must start on a cluster node. Submit it with `ray job submit`. {hint}"
            )
        try:
            self._spawn_server({})
        except OSError as error:
            raise UserError(f"{message} ({redact_secrets(str(error))}). {hint}") from None

    def attach_to_initialized_ray(self) -> None:
        """Run the server in a thread, on the Ray instance that this process has joined, and leave Ray running."""
        from metaphor.execution.ray_data.server import Server

        thread = threading.Thread(target=Server(Connection(self._server_socket.detach())).serve_commands, daemon=True)
        thread.start()
        self.callback(thread.join, _SHUTDOWN_TIMEOUT_SECONDS)
        self.callback(self._close_connection)
        self.node_resources = self.receive_message(timeout_seconds=None)

    def send_message(self, message: object) -> None:
        with self._translate_connection_errors():
            self._connection.send(message)

    def receive_message(self, timeout_seconds: float | None) -> Any:
        """Return the server's next message, or None if none arrives within `timeout_seconds`."""
        with self._translate_connection_errors():
            message = self._connection.recv() if self._connection.poll(timeout_seconds) else None
            if isinstance(message, UserError):
                raise ConnectionError(message)
        return message

    def _spawn_server(self, environment: dict[str, str], *arguments: str) -> None:
        """Start the server and wait until it is ready. Raise `OSError` with the cause if it exits first."""
        output_file = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        with defer_interrupts():
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.server", str(self._server_socket.fileno()), *arguments],
                env=_DEFAULT_ENVIRONMENT | build_child_environment() | environment,
                stdin=subprocess.DEVNULL,
                stdout=output_file,
                stderr=output_file,
                pass_fds=[self._server_socket.fileno()],
                start_new_session=True,  # Ctrl-C does not reach the session, whose id identifies Ray's processes.
            )
            self._server_socket.close()
            self.callback(process.wait)
            self.enter_context(reap_session_on_exit(process.pid, self._ray_directory))
        try:
            handshake = self._connection.recv()
        except EOFError:
            output_file.seek(0)
            last_output_line = output_file.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise ConnectionError(last_output_line[:_MAX_ERROR_LENGTH] or "no response") from None
        if isinstance(handshake, UserError):
            raise ConnectionError(handshake)
        self.node_resources = handshake
        self.callback(self._stop_server, process)

    def _stop_server(self, process: subprocess.Popen[bytes]) -> None:
        self._close_connection()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_SHUTDOWN_TIMEOUT_SECONDS)

    def _close_connection(self) -> None:
        with suppress(OSError):  # The server has already exited.
            self._client_socket.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def _translate_connection_errors(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError) as error:
            self.keep_logs = True
            cause = "".join(f" ({argument})" for argument in error.args if isinstance(argument, UserError))
            log_hint = f" Ray's logs are in {self._ray_directory}." if self._ray_directory else ""
            raise UserError(f"Ray stopped unexpectedly{cause}. {RESUME_HINT}{log_hint}") from None

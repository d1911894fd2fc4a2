"""The Ray driver's side of the connection, which starts and stops streams on command and returns their responses."""

import logging
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

import psutil
import ray

from metaphor.errors import UserError, format_error
from metaphor.execution.ray_data import internals
from metaphor.execution.ray_data.messages import ActivityUpdate, BatchCompleted, StartStream, StopStream
from metaphor.execution.ray_data.stream import Stream, silence_ray_data

_PROBE_TIMEOUT_SECONDS = 8
_INIT_TIMEOUT_SECONDS = 300
_POLL_INTERVAL_SECONDS = 0.5


class Server:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._streams: dict[int, Stream] = {}
        # A separate thread sends, so that the server keeps reading while the client is blocked on a write.
        self._send_queue: SimpleQueue[Any] = SimpleQueue()
        self._closed_event = threading.Event()

    def serve_commands(self, *, stop_streams: bool = True) -> None:
        """Send each node's resources, then handle commands until the client disconnects."""
        sender_thread = threading.Thread(target=self._send_messages, daemon=True)
        sender_thread.start()
        threading.Thread(target=self._report_activity, daemon=True).start()
        with silence_ray_data():
            try:
                self._send_queue.put([node["Resources"] for node in ray.nodes() if node["Alive"]])
                while True:
                    self._handle_command(self._connection.recv())
            except Exception as error:  # Includes the disconnect, in which case the message is never read.
                self._send_queue.put(UserError(format_error(error)))
            self._closed_event.set()
            if stop_streams:
                for stream in self._streams.values():
                    stream.stop(force=True)
        self._send_queue.put(None)
        sender_thread.join(1)
        self._connection.close()

    def _handle_command(self, command: StartStream | StopStream) -> None:
        if isinstance(command, StartStream):
            batches = [self._connection.recv() for _ in range(command.batch_count)]
            self._streams[command.stream_id] = Stream(command, batches, self._send_queue)
        else:
            self._streams.pop(command.stream_id).stop(force=command.force)

    def _send_messages(self) -> None:
        with suppress(OSError):  # The client has disconnected.
            while (message := self._send_queue.get()) is not None:
                # A block that was lost with its node stays pending, and fails when its stream ends.
                with suppress(ray.exceptions.RayError):
                    if isinstance(message, tuple):
                        stream_id, block_ref = message
                        message = BatchCompleted(stream_id, ray.get(block_ref))
                    self._connection.send(message)

    def _report_activity(self) -> None:
        while not self._closed_event.wait(_POLL_INTERVAL_SECONDS):
            for stream_id, stream in list(self._streams.items()):
                with suppress(ray.exceptions.RayError):
                    self._send_queue.put(ActivityUpdate(stream_id, stream.tracker.attempts.get_activity()))


def _start_ray(cpu_count: int, gpu_count: int) -> None:
    _init_ray(
        address="local",
        num_cpus=cpu_count,
        num_gpus=gpu_count,
        include_dashboard=False,
        object_store_memory=min(2 << 30, psutil.virtual_memory().available // 8),
    )
    threading.Thread(target=_exit_on_server_failure, daemon=True).start()


def _exit_on_server_failure() -> None:
    """Ray's core would wait 60 seconds for a failed GCS or raylet to restart."""
    while internals.has_running_servers():
        time.sleep(_POLL_INTERVAL_SECONDS)
    os._exit(1)


def _join_cluster() -> None:
    signal.alarm(_PROBE_TIMEOUT_SECONDS)  # SIGALRM kills this process. `ray.init` retries a dead address for minutes.
    internals.probe_cluster()
    _init_ray(address="auto")


def _init_ray(**options: Any) -> None:
    signal.alarm(_INIT_TIMEOUT_SECONDS)
    ray.init(log_to_driver=False, logging_level=logging.ERROR, **options)
    signal.alarm(0)


def main(socket_fd: int, *resource_counts: int) -> None:
    """Start Ray with `resource_counts` (CPUs and GPUs), or without them join the cluster at RAY_ADDRESS, and serve."""
    os.set_inheritable(socket_fd, False)
    connection, is_embedded = Connection(socket_fd), bool(resource_counts)
    try:
        if is_embedded:
            _start_ray(*resource_counts)
        else:
            _join_cluster()
    except Exception as error:
        connection.send(UserError(format_error(error)))
        os._exit(1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Ray's handler would wait for servers that also got the signal.
    Server(connection).serve_commands(stop_streams=not is_embedded)
    if not is_embedded:
        ray.shutdown()
    os._exit(0)  # The client kills an embedded instance, which is faster than `ray.shutdown` and cannot hang.


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

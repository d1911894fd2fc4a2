"""Streaming of one model's batches through a Ray Data actor pool."""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from queue import SimpleQueue
from typing import Any

import pyarrow as pa
import ray
import ray.data

from metaphor.errors import ErrorCode, Failure, format_error, redact_secrets
from metaphor.execution.placement import DRIVER_NODE
from metaphor.execution.ray_data.actor import ActorTracker, WorkerActor, download_weights
from metaphor.execution.ray_data.internals import CancelableDataset
from metaphor.execution.ray_data.messages import StartStream, StreamEnded
from metaphor.execution.worker import ModelLoadError
from metaphor.runtime.library_settings import set_environment_defaults

_NODE_ID_LABEL = "ray.io/node-id"


class Stream:
    """A thread that queues `(stream_id, block_ref)` for each batch of responses, and then `StreamEnded`."""

    def __init__(self, command: StartStream, batches: list[pa.Table], output_queue: SimpleQueue[Any]) -> None:
        self.tracker = ActorTracker()
        self._command, self._output_queue = command, output_queue
        self._download_refs: dict[str, object] = {}
        self._dataset = CancelableDataset(_build_dataset(command, batches, self.tracker))
        self._thread = threading.Thread(target=self._queue_blocks, daemon=True)
        self._thread.start()

    def stop(self, *, force: bool) -> None:
        """Cancel the dataset and terminate its actors, which frees their GPUs."""
        while self._thread.is_alive():
            self._dataset.cancel()
            self._thread.join(0.2)
        self.tracker.shutdown(force=force)

    def _queue_blocks(self) -> None:
        failure = Failure(ErrorCode.WORKER_FAILED, "the responses were lost in a node failure")
        try:
            for block_ref in self._dataset.iter_blocks():
                self._output_queue.put((self._command.stream_id, block_ref))
                self._prefetch_next_model()
        except Exception as error:
            failure = _classify_error(error, self.tracker)
        self._output_queue.put(StreamEnded(self._command.stream_id, failure))

    def _prefetch_next_model(self) -> None:
        """Download the next model's weights on each active node, in a task that outlives this stream's actors."""
        if self._command.next_model and len(self._download_refs) < self._command.placement.replica_count:
            for node_id in self.tracker.get_node_ids() - self._download_refs.keys():
                task = ray.remote(num_cpus=0, max_retries=0, label_selector={_NODE_ID_LABEL: node_id})(download_weights)
                self._download_refs[node_id] = task.remote(self._command.next_model, self._command.secrets)


@contextmanager
def silence_ray_data() -> Iterator[None]:
    """Disable Ray Data's usage statistics and console log. Failures become rows, and its log files keep the details."""
    with set_environment_defaults({"RAY_DATA_USAGE_DISABLED": "1"}), ExitStack() as cleanup:
        for handler in logging.getLogger("ray.data").handlers:
            if handler.name == "console":
                cleanup.callback(handler.setLevel, handler.level)
                handler.setLevel(logging.CRITICAL)
        yield


def _build_dataset(command: StartStream, batches: list[pa.Table], tracker: ActorTracker) -> Any:
    placement = command.placement
    source = ray.data.from_blocks(batches)  # Unlike a read task, this needs no CPU, which the actors may hold.
    context = source.context
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    # `execute_jobs` enforces the timeout, because it knows when other models hold the GPUs.
    context.execution_no_progress_timeout_s = -1
    context.target_max_block_size = None
    # Each replica may fail to load once, because the previous model's workers may still occupy the GPU.
    context.max_consecutive_actor_init_deaths = placement.replica_count
    pool = ray.data.ActorPoolStrategy(
        min_size=1,
        initial_size=placement.replica_count,
        max_size=placement.replica_count,
        # The next batch is already queued on the actor, so that it never waits for the driver.
        max_tasks_in_flight_per_actor=2,
        # With a GPU, a second thread tokenizes that batch. On a CPU there is no idle core for it.
        max_concurrent_calls_per_actor=2 if placement.gpus_per_replica else 1,
        # Otherwise Ray loads and runs the model on different threads, and a second OpenMP pool slows a CPU by 20%.
        enable_true_multi_threading=True,
    )
    # Paid API responses are cached on the driver's node, which outlives the workers.
    driver_selector = {_NODE_ID_LABEL: ray.get_runtime_context().get_node_id()}
    return source.map_batches(
        WorkerActor,
        fn_constructor_args=[command.pickled_spec, command.secrets, tracker],
        compute=pool,
        batch_size=1,
        batch_format="pyarrow",
        num_cpus=placement.cpus_per_replica,
        num_gpus=placement.gpus_per_replica,
        accelerator_type=placement.node_group.accelerator_type,
        label_selector=driver_selector if placement.node_group == DRIVER_NODE else None,
    )


def _classify_error(error: Exception, tracker: ActorTracker) -> Failure:
    if cause := tracker.get_load_error():
        return ModelLoadError(cause).failure
    # The actor can fail before it records a cause, for example if its node lacks a package.
    if isinstance(error, ray.exceptions.RayActorError) and error.actor_init_failed:
        return ModelLoadError(redact_secrets(str(error).strip().splitlines()[-1])).failure
    return Failure(ErrorCode.WORKER_FAILED, format_error(error))

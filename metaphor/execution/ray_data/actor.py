"""The worker as a Ray Data actor."""

import gc
import os
import re
from collections.abc import Mapping
from contextlib import suppress

import pyarrow as pa
import ray
from pydantic import SecretBytes, SecretStr
from ray import cloudpickle

from metaphor.errors import UserError, redact_secrets
from metaphor.execution.attempts import AttemptTracker
from metaphor.execution.ray_data.embedded import restore_home
from metaphor.execution.ray_data.internals import SharedDict, get_log_directory, terminate_actor
from metaphor.execution.worker import EngineCrashError, ModelLoadError, Worker, WorkerSpec
from metaphor.models.definitions import LocalModel
from metaphor.models.hub import fetch_model_files
from metaphor.runtime.garbage_collection import GC_THRESHOLD
from metaphor.runtime.library_settings import WORKER_ENVIRONMENT

_SHUTDOWN_TIMEOUT_SECONDS = 5
_MAX_LOGGED_ERROR_LENGTH = 500


class ActorTracker:
    """A registry of a pool's actors. After a failure, Ray Data frees an actor's GPUs only once it is unreferenced."""

    def __init__(self) -> None:
        self._handles, self._node_ids, self._state = SharedDict(), SharedDict(), SharedDict()
        self.attempts = AttemptTracker(self._state)

    def register_actor(self) -> str:
        """Register the calling actor, and return its id."""
        context = ray.get_runtime_context()
        actor_id = str(context.get_actor_id())
        self._handles[actor_id] = cloudpickle.dumps(context.current_actor).hex()
        self._node_ids[actor_id] = context.get_node_id()
        return actor_id

    def record_load_error(self, cause: str) -> None:
        """Store the cause of the latest failed load, which Ray would only report inside a traceback's text."""
        self._state["load_error"] = cause

    def get_load_error(self) -> str:
        return self._state.get("load_error", "")

    def get_node_ids(self) -> set[str]:
        return set(self._node_ids.values())

    def shutdown(self, *, force: bool) -> None:
        """Terminate every actor. Unless `force` is set, each closes its engine first."""
        termination_refs = []
        for handle in self._handles.values():
            with suppress(ray.exceptions.RayError):  # The actor has already exited.
                actor = cloudpickle.loads(bytes.fromhex(handle))
                if force:
                    ray.kill(actor)
                else:
                    termination_refs.append(terminate_actor(actor))
        ray.wait(termination_refs, num_returns=len(termination_refs), timeout=_SHUTDOWN_TIMEOUT_SECONDS)
        for shared_dict in (self._handles, self._node_ids, self._state):
            shared_dict.clear()


class WorkerActor:
    _worker: Worker | None = None

    def __init__(self, pickled_spec: SecretBytes, secrets: Mapping[str, SecretStr], tracker: ActorTracker) -> None:
        _set_environment(secrets)
        gc.set_threshold(GC_THRESHOLD)  # The engine is about to import its libraries.
        spec: WorkerSpec = cloudpickle.loads(pickled_spec.get_secret_value())
        if spec.settings.force_cpu:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        for name, value in WORKER_ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        try:
            if has_gpu := bool(ray.get_gpu_ids()):
                _validate_gpus()
            self._worker = Worker(spec, tracker.attempts, tracker.register_actor(), is_pipelined=has_gpu)
        except ModelLoadError as error:
            tracker.record_load_error(cause := f"{error}{_format_logged_error()}")
            raise ModelLoadError(cause) from None
        tracker.record_load_error("")

    def __call__(self, packed_batch: pa.Table) -> pa.Table:
        """Process `packed_batch`, which is a single row with one list per column."""
        assert self._worker is not None
        batch = pa.table({name: packed_batch[name][0].values for name in packed_batch.column_names})
        try:
            return self._worker.process_batch(batch)
        except EngineCrashError:
            os._exit(1)  # A process cannot recover from a CUDA error. Ray restarts the actor and retries the batch.

    def __del__(self) -> None:
        if self._worker is not None:
            self._worker.close()


def download_weights(model: LocalModel, secrets: Mapping[str, SecretStr]) -> None:
    _set_environment(secrets)
    with suppress(UserError):  # The model's worker retries the download and reports the cause.
        fetch_model_files(model, weights=True)


def _set_environment(secrets: Mapping[str, SecretStr]) -> None:
    os.environ.update({name: secret.get_secret_value() for name, secret in secrets.items()})
    restore_home()


def _validate_gpus() -> None:
    """Only the node can check its own GPUs. With an old driver, Transformers would silently fall back to the CPU."""
    from metaphor.runtime.hardware import find_gpus

    try:
        find_gpus()
    except UserError as error:
        raise ModelLoadError(str(error)) from None


def _format_logged_error() -> str:
    """Quote the last error in this worker's log. vLLM only logs its causes, and an autoscaled node's logs are lost."""
    log_directory = get_log_directory()
    log_text = "".join(path.read_text(errors="replace") for path in log_directory.glob(f"worker-*-{os.getpid()}.*"))
    if not (errors := re.findall(r"\b\w+Error: .*", log_text)):
        return ""
    return f" (last error logged in {log_directory}: {redact_secrets(errors[-1])[:_MAX_LOGGED_ERROR_LENGTH]})"

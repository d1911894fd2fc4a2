"""The worker, which holds one replica of a model and processes batches with it under either executor."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import polars as pl
import pyarrow as pa

from metaphor.engines.protocol import PipelinedEngine, ReplicaSettings, Request, Response, fill_templates
from metaphor.engines.registry import EngineFactory
from metaphor.errors import ErrorCode, Failure, UserError, format_error
from metaphor.execution.attempts import AttemptTracker
from metaphor.models.definitions import Model
from metaphor.models.hub import fetch_model_files

_RESPONSE_SCHEMA: dict[str, Any] = {
    **dict.fromkeys(("outcome", "answer", "input", "error", "error_code", "served_by"), pl.String),
    **dict.fromkeys(("score_is_bound", "from_cache"), pl.Boolean),
    "logprobs": pl.List(pl.Float64),
    "prompt_tokens": pl.Int64,
    "applied_parameters": pl.String,
}
# The seconds that a row's worker spent on downloading, on loading, and on the row's batch.
TIMING_COLUMNS = ("downloading", "loading", "answering")


class ModelLoadError(Exception):
    """The engine could not be opened. The argument is the cause."""

    @property
    def failure(self) -> Failure:
        return Failure(ErrorCode.LOAD_FAILED, f"the model failed to load: {self}")


class EngineCrashError(Exception):
    """The engine raised an exception on a batch, and is closed. The executor retries with a new worker."""


@dataclass(frozen=True)
class WorkerSpec:
    """Everything that a worker needs, so that it never reads the run directory."""

    open_engine: EngineFactory
    model: Model
    settings: ReplicaSettings
    templates: Mapping[str, Request]


class Worker:
    def __init__(
        self, spec: WorkerSpec, attempts: AttemptTracker, worker_id: str, *, is_pipelined: bool = False
    ) -> None:
        """With `is_pipelined`, two threads may call the worker, which tokenizes one batch while it runs another."""
        self._templates = spec.templates
        self._attempts = attempts
        # The model always runs on the same thread, because libraries create a CUDA stream per thread.
        self._model_thread = ThreadPoolExecutor(1) if is_pipelined else None
        self._has_crashed = False
        try:
            with attempts.track_load(worker_id):
                download_start_time = time.monotonic()
                if spec.model.is_local:
                    fetch_model_files(spec.model, weights=True)
                load_start_time = time.monotonic()
                self._engine = spec.open_engine(spec.model, spec.settings)
        except Exception as error:
            raise ModelLoadError(format_error(error)) from None
        self._startup_seconds = load_start_time - download_start_time, time.monotonic() - load_start_time

    def process_batch(self, batch: pa.Table) -> pa.Table:
        """Return a response row for each row of `batch`, which has `request_id`, `prompt`, `text` and `seed`."""
        start_time, request_ids = time.monotonic(), batch["request_id"].to_pylist()
        batch_id = request_ids[0]
        rows = zip(*(batch[name].to_pylist() for name in ("prompt", "text", "seed")), strict=True)
        run_model = self._prepare_batch(batch_id, fill_templates(self._templates, rows))
        run_attempt = partial(self._run_attempt, batch_id, run_model)
        try:
            responses = self._model_thread.submit(run_attempt).result() if self._model_thread else run_attempt()
        except UserError as error:
            return build_failed_responses(request_ids, Failure(ErrorCode.WORKER_FAILED, str(error)))
        return _build_response_table(request_ids, responses, (*self._startup_seconds, time.monotonic() - start_time))

    def close(self) -> None:
        with suppress(Exception):  # A crashed engine may also fail to close.
            self._engine.close()

    def _prepare_batch(self, batch_id: str, requests: list[Request]) -> Callable[[], list[Response]]:
        """Tokenize ahead. If that raises or kills the process, it is repeated within a counted attempt."""
        if isinstance(self._engine, PipelinedEngine) and self._attempts.claim_preparation(batch_id):
            with suppress(Exception):
                return self._engine.prepare_requests(requests)
        return partial(self._engine.process_requests, requests)

    def _run_attempt(self, batch_id: str, run_model: Callable[[], list[Response]]) -> list[Response]:
        if self._has_crashed:  # Another batch caused the crash, so it is not counted against this one.
            raise EngineCrashError
        with self._attempts.track_batch(batch_id):
            try:
                return run_model()
            except Exception as error:
                self._has_crashed = True
                self._attempts.record_failure(batch_id, format_error(error))
                self.close()
                raise EngineCrashError from None


def build_failed_responses(request_ids: Sequence[str], failure: Failure) -> pa.Table:
    return _build_response_table(request_ids, [Response.from_failure(failure)] * len(request_ids), (0.0, 0.0, 0.0))


def _build_response_table(
    request_ids: Sequence[str], responses: Sequence[Response], timings: tuple[float, float, float]
) -> pa.Table:
    """Build the table with Polars, because PyArrow would first import pandas."""
    columns = (
        pl.Series(name, [getattr(response, name) for response in responses], dtype)
        for name, dtype in _RESPONSE_SCHEMA.items()
    )
    table = pl.DataFrame([pl.Series("request_id", request_ids, pl.String), *columns])
    return table.with_columns(**dict(zip(TIMING_COLUMNS, timings, strict=True))).to_arrow()

"""The base class of every API engine: the preflight call, rate and concurrency limits, retries and the cache."""

import json
import math
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path
from typing import Any, ClassVar

from pydantic import SecretStr

from metaphor.config.sweep import ModelEntry
from metaphor.engines.api.concurrency import MAX_CONCURRENT_CALLS, ConcurrencyLimiter
from metaphor.engines.api.failures import CallFailedError, RateLimitError
from metaphor.engines.api.rate_limiter import RateLimiter
from metaphor.engines.api.response_cache import Call, ResponseCache
from metaphor.engines.api.usage_log import record_billed_call
from metaphor.engines.protocol import GenerationRequest, Outcome, ReplicaSettings, Request, Response, ScoringRequest
from metaphor.errors import Failure, UserError, format_error
from metaphor.models.definitions import ApiModel

TIMEOUT_SECONDS = 120.0
INITIAL_BACKOFF_SECONDS = 1.0
_MAX_BACKOFF_SECONDS = 60
_MAX_WAIT_SECONDS = 600
_MAX_CONSECUTIVE_FAILURES = 20
_NO_LOGPROBS = "no_logprobs"
_MAX_PREFLIGHT_CALLS = 5


class ApiEngine(ABC):
    """A subclass builds and sends one call for its provider. It imports the provider's SDK only in `__init__`."""

    environment_variables: ClassVar[tuple[str, ...]] = ()  # These are forwarded to workers.
    default_paraphrase_max_tokens: ClassVar[int]
    default_calls_per_minute: ClassVar[float | None] = None
    max_attempts: ClassVar[int] = 3
    reports_model: ClassVar[bool] = True  # Responses have `served_by`, which a cached response must match.

    def __init__(self, model: ApiModel, settings: ReplicaSettings) -> None:
        self._model = model
        self._cache = self.open_response_cache(model, settings.cache_directory)
        self._cache.directory.mkdir(0o700, parents=True, exist_ok=True)
        self._limiter, self._concurrency = RateLimiter(settings.calls_per_minute), ConcurrencyLimiter()
        self._prefetch_requests = settings.prefetch_requests
        self._thread_pool: ThreadPool | None = None
        self._responses: dict[Request, Response | AsyncResult[Response]] = {}
        self._rate_limit_start_time: float | None = None
        self._consecutive_failure_count = 0
        self._usage_log_path = settings.usage_log_path
        # A cached response is used only if its `served_by` has also come from the server during this run.
        self._live_models: set[str | None] = set() if self.reports_model else {None}
        self._resolved_defects: set[str] = set()

    @staticmethod
    @abstractmethod
    def resolve_model_config(entry: ModelEntry) -> dict[str, Any]:
        """Return the provider-specific fields of the `ApiModel` for `entry`, or raise `UserError` if it is invalid."""

    @staticmethod
    @abstractmethod
    def get_key_variable(entry: ModelEntry) -> str | None:
        """Return the environment variable that holds the API key for `entry`, or None if no key is sent."""

    @staticmethod
    @abstractmethod
    def load_credentials(entry: ModelEntry) -> dict[str, SecretStr]:
        """Return the secrets for `entry` other than `environment_variables`. Raise `UserError` if its key is unset."""

    @staticmethod
    @abstractmethod
    def get_base_url(model: ApiModel) -> str:
        """Return the server URL of `model`, which is part of its cache key."""

    @staticmethod
    @abstractmethod
    def build_call(model: ApiModel, request: Any) -> Call:
        """Return the API arguments for `request`, before any adaptation to the server."""

    @abstractmethod
    def build_payload(self, call: Call) -> Call:
        """Return `call` without the parameters that the server has rejected. A failed call is resent on a change."""

    @abstractmethod
    def send_call(self, call: Call, payload: Call) -> Response:
        """Send one call, without retries.

        Args:
            call: The result of `build_call`.
            payload: The result of `build_payload` for `call`.

        Returns:
            The response to cache. It has an `error` if resending the call would give the same failure.

        Raises:
            CallFailedError: This call failed.
            UserError: Every later call would fail too.
        """

    @abstractmethod
    def inspect_response(self, call: Call, response: Response, *, is_preflight: bool) -> None:
        """Adapt later payloads to a live or cached `response`, or raise `UserError` if no later call can succeed."""

    @classmethod
    def open_response_cache(cls, model: ApiModel, cache_directory: Path) -> ResponseCache:
        return ResponseCache(cache_directory / model.engine, cls.get_base_url(model))

    def process_requests(self, requests: Sequence[Request]) -> list[Response]:
        """Also send `prefetch_requests` in the background, so that the server is not idle between batches."""
        unique_requests, self._prefetch_requests = dict.fromkeys([*requests, *self._prefetch_requests]), ()
        if self._thread_pool is None:
            for kind in (ScoringRequest, GenerationRequest):  # Few servers support scoring, so it is validated first.
                self._send_preflight_calls([request for request in unique_requests if isinstance(request, kind)])
            # Its threads are daemons, so Ctrl-C does not wait for a slow call.
            self._thread_pool = ThreadPool(MAX_CONCURRENT_CALLS)
        for request in unique_requests:
            if request not in self._responses:
                self._responses[request] = self._thread_pool.apply_async(self._process_request, [request])
        results = (self._responses[request] for request in requests)
        return [result if isinstance(result, Response) else result.get() for result in results]

    def close(self) -> None:
        self._limiter.stop_calls("the engine was closed.")
        if self._thread_pool:
            self._thread_pool.terminate()

    def _send_preflight_calls(self, requests: Sequence[Request]) -> None:
        """Send one call at a time until one is processed. It validates the settings, and identifies the model."""
        failure_count = 0
        for request in self._select_preflight_requests(requests) if self.reports_model else requests:
            response = self._responses[request] = self._process_request(request, is_preflight=True)
            if response.outcome == Outcome.FAILED and not response.from_cache:
                failure_count += 1
            if response.billed_tokens or self._limiter.stop_reason or failure_count > _MAX_PREFLIGHT_CALLS:
                return

    def _select_preflight_requests(self, requests: Sequence[Request]) -> Iterator[Request]:
        """Yield new `requests` first. A cached one would be billed again, and a failed one may have an invalid text."""

        def filter_requests(*, is_cached: bool, has_failed: bool | None = None) -> Iterator[Request]:
            for request in requests:
                call = self.build_call(self._model, request)
                is_match = bool(self._cache.find_responses(call)) == is_cached and request not in self._responses
                if is_match and has_failed in (None, self._cache.has_failed(call)):
                    yield request

        yield from islice(filter_requests(is_cached=False, has_failed=False), _MAX_PREFLIGHT_CALLS)
        yield from filter_requests(is_cached=True)
        yield from filter_requests(is_cached=False)

    def _process_request(self, request: Request, is_preflight: bool = False) -> Response:
        call = self.build_call(self._model, request)
        attempt_count = rate_limit_count = 0
        while not self._limiter.stop_reason:
            payload = self.build_payload(call)
            try:
                cached = None if is_preflight and self.reports_model else self._find_cached_response(call, payload)
                if response := cached or self._send_within_limits(call, payload, is_preflight=is_preflight):
                    self.inspect_response(call, response, is_preflight=is_preflight)
                    if response.outcome != Outcome.FAILED or self.build_payload(call) == payload:
                        return replace(response, input=request.to_plain_text())
            except UserError as error:
                self._limiter.stop_calls(str(error))
            except RateLimitError as failure:
                if failure.wait_seconds is None:
                    self._limiter.sleep_unless_stopped(
                        min(_MAX_BACKOFF_SECONDS, INITIAL_BACKOFF_SECONDS * 2 ** min(rate_limit_count, 16))
                    )
                rate_limit_count += 1
            except CallFailedError as failure:
                if self.build_payload(call) != payload:
                    continue
                if failure.is_retryable and (attempt_count := attempt_count + 1) < self.max_attempts:
                    self._limiter.sleep_unless_stopped(INITIAL_BACKOFF_SECONDS * 2 ** (attempt_count - 1))
                    continue
                self._count_failure(call, failure.cause)
                if not (is_preflight and failure.is_config_error):
                    return Response.from_failure(Failure(failure.code, failure.cause), input=request.to_plain_text())
                self._limiter.stop_calls(f"the preflight call failed: {failure.cause}.")
        return Response(Outcome.STOPPED, error=self._limiter.stop_reason)

    def _find_cached_response(self, call: Call, payload: Call) -> Response | None:
        for response in self._cache.find_responses(call, payload):
            if response.served_by in self._live_models and _get_defect(response) not in self._resolved_defects:
                return replace(response, from_cache=True)
        return None

    def _send_within_limits(self, call: Call, payload: Call, *, is_preflight: bool) -> Response | None:
        """Send `payload` when both limiters allow it, and update them. Return None if calls have been stopped."""
        live_model_count = len(self._live_models)
        with self._concurrency.acquire_slot():
            # Behind a load balancer, the model of a cached response may have responded while this call was queued.
            if len(self._live_models) > live_model_count and (cached := self._find_cached_response(call, payload)):
                return cached
            if not self._limiter.acquire_permit():
                return None
            send_time = time.monotonic()
            try:
                response = self.send_call(call, payload)
            except CallFailedError as failure:
                self._record_billing(failure.billed_tokens)
                pause_seconds = max(0, min(failure.wait_seconds or 0, _MAX_WAIT_SECONDS))
                self._limiter.pause_calls(pause_seconds)
                if isinstance(failure, RateLimitError):
                    self._handle_rate_limit(failure)
                if isinstance(failure, RateLimitError) or failure.is_overloaded:
                    self._concurrency.record_overload(send_time, pause_seconds)
                raise
            self._concurrency.record_response(send_time)
            self._record_billing(response.billed_tokens)
            self._live_models.add(response.served_by)
            # A server can be reconfigured under the same name and fingerprint, for example to disable thinking.
            previous = self._find_cached_response(call, payload) if is_preflight else None
            if (
                previous
                and (defect := _get_defect(previous))
                and _get_defect(response) in {None, _NO_LOGPROBS} - {defect}
            ):
                self._resolved_defects.add(defect)
            if is_preflight and response.logprobs:
                self._resolved_defects.add(_NO_LOGPROBS)
            self._rate_limit_start_time, self._consecutive_failure_count = None, 0
            self._cache_response(call, payload, response)
            return response

    def _record_billing(self, billed_tokens: tuple[int, int] | None) -> None:
        if billed_tokens and self._usage_log_path:
            try:
                record_billed_call(self._usage_log_path, *billed_tokens)
            except OSError as error:  # This also ends the calls of an actor whose driver has stopped the run.
                self._limiter.stop_calls(f"billed calls cannot be recorded ({format_error(error)}).")

    def _cache_response(self, call: Call, payload: Call, response: Response) -> None:
        try:
            self._cache.store_response(call, payload, replace(response, billed_tokens=None))
        except OSError as error:
            self._limiter.stop_calls(
                f"responses cannot be cached ({format_error(error)}). Free disk space, or set METAPHOR_CACHE."
            )

    def _handle_rate_limit(self, error: RateLimitError) -> None:
        """Pause all calls if lower concurrency cannot help, and stop them after `_MAX_WAIT_SECONDS` of rejections."""
        start_time = self._rate_limit_start_time = self._rate_limit_start_time or time.monotonic()
        elapsed_seconds = time.monotonic() - start_time
        if elapsed_seconds + (error.wait_seconds or 0) > _MAX_WAIT_SECONDS:
            self._limiter.stop_calls(f"rate limited for over {_MAX_WAIT_SECONDS // 60} minutes; {error.cause}.")
        if error.wait_seconds is None and (self._concurrency.limit < 2 or self._limiter.calls_per_minute < math.inf):
            self._limiter.pause_calls(min(_MAX_BACKOFF_SECONDS, max(INITIAL_BACKOFF_SECONDS, elapsed_seconds)))

    def _count_failure(self, call: Call, cause: str) -> None:
        """Stop calls after `_MAX_CONSECUTIVE_FAILURES`. A `call` that also failed in an earlier run does not count."""
        if not self._cache.has_failed(call):
            self._consecutive_failure_count += 1
        with suppress(OSError):  # Without the marker, the failure only counts again in the next run.
            self._cache.mark_failed(call)
        if self._consecutive_failure_count >= _MAX_CONSECUTIVE_FAILURES:
            self._limiter.stop_calls(f"{_MAX_CONSECUTIVE_FAILURES} consecutive calls failed; {cause}.")


def _get_defect(response: Response) -> str | None:
    if response.error_code:
        return response.error_code
    if not response.answer:
        return "no_text"
    return _NO_LOGPROBS if json.loads(response.applied_parameters or "{}").get("logprobs", True) is None else None


def read_api_key(variable: str, missing_message: str) -> str:
    """Return the value of the environment `variable`. If it is unset, raise `UserError` with `missing_message`."""
    # A name that is not uppercase may be a key that was entered instead of its variable, so it is not quoted.
    name = variable if variable.isupper() else "VARIABLE"
    if not (api_key := os.environ.get(variable, "").strip()):
        raise UserError(
            f"{missing_message}. Set {name}, or save it as ~/.config/metaphor/{name} (on the head node, for a Ray job)."
        )
    if not re.fullmatch("[!-~]+", api_key):
        raise UserError(f"{variable} contains whitespace or a non-ASCII character. Copy the API key again.")
    return api_key

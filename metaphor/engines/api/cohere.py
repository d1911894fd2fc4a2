"""The engine for Cohere's chat API. The SDK's retries are disabled, since they would bypass the rate limiter."""

import json
import os
import re
from dataclasses import replace
from typing import Any

from pydantic import SecretStr

from metaphor.config.sweep import ModelEntry
from metaphor.config.urls import redact_path
from metaphor.engines.api import engine
from metaphor.engines.api.completion import THINKING_ONLY_FAILURE, Completion, FinishReason
from metaphor.engines.api.engine import ApiEngine, read_api_key
from metaphor.engines.api.failures import CallFailedError, HttpError, classify_http_error, read_json_body
from metaphor.engines.api.redactor import Redactor
from metaphor.engines.api.response_cache import Call
from metaphor.engines.protocol import GenerationRequest, ReplicaSettings, Response
from metaphor.errors import ErrorCode, UserError, format_error, redact_secrets
from metaphor.models.definitions import ApiModel

_KEY_VARIABLE, _URL_VARIABLE = "CO_API_KEY", "CO_API_URL"
_DEFAULT_BASE_URL = "https://api.cohere.com"
_DISABLE_THINKING = {"thinking": {"type": "disabled"}}
_FINISH_REASONS = {
    "COMPLETE": FinishReason.STOP,
    "STOP_SEQUENCE": FinishReason.STOP,
    "MAX_TOKENS": FinishReason.LENGTH,
    "ERROR_TOXIC": FinishReason.CONTENT_FILTER,
    "TOOL_CALL": FinishReason.OTHER,
}


class CohereEngine(ApiEngine):
    environment_variables = (_KEY_VARIABLE, _URL_VARIABLE)
    default_paraphrase_max_tokens = 4000
    default_calls_per_minute = 500
    reports_model = False

    def __init__(self, model: ApiModel, settings: ReplicaSettings) -> None:
        import httpx
        from cohere import ClientV2

        super().__init__(model, settings)
        self._overrides: Call = {}
        self._redactor = Redactor(_read_base_url(), _read_cohere_key(), logger_name="httpx")
        self._http_client = httpx.Client(timeout=engine.TIMEOUT_SECONDS, event_hooks={"response": [_validate_response]})
        self._client = ClientV2(
            _read_cohere_key(),
            base_url=_read_base_url(),
            max_retries=0,
            timeout=engine.TIMEOUT_SECONDS,
            httpx_client=self._http_client,
        )

    @staticmethod
    def resolve_model_config(entry: ModelEntry) -> dict[str, Any]:
        if not re.fullmatch(r"[\w.:-]+", entry.model.partition("/")[2]):
            raise UserError(f'"{entry.model}" must include a model name, as in cohere/command-r-plus-08-2024.')
        is_default = _read_base_url().lower().removesuffix(":443") == _DEFAULT_BASE_URL
        return (
            {} if is_default else {"server": redact_path(redact_secrets(_read_base_url())), "corrections": ("server",)}
        )

    @staticmethod
    def get_key_variable(entry: ModelEntry) -> str:
        return _KEY_VARIABLE

    @staticmethod
    def load_credentials(entry: ModelEntry) -> dict[str, SecretStr]:
        _read_cohere_key()
        return {}

    @staticmethod
    def get_base_url(model: ApiModel) -> str:
        return _read_base_url()

    @staticmethod
    def build_call(model: ApiModel, request: GenerationRequest) -> Call:
        call = {
            "model": model.source.partition("/")[2],
            "messages": request.to_messages(),
            "temperature": request.temperature,
            "max_tokens": request.max_tokens,
            "p": 0.75,  # This is the API's default, which the paper used.
            "seed": request.compute_sampling_seed() % 2**31,
        }
        options = {"request_options": {"additional_body_parameters": model.engine_options}}
        return (
            call
            | (_DISABLE_THINKING if "reasoning" in model.source else {})
            | (options if model.engine_options else {})
        )

    def build_payload(self, call: Call) -> Call:
        return call | self._overrides

    def send_call(self, call: Call, payload: Call) -> Response:
        import httpx

        try:
            chat_response = self._client.chat(**payload)
        except HttpError as error:
            raise self._classify_error(error, payload) from None
        except httpx.HTTPError as error:
            is_connect_error = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            code = ErrorCode.TIMEOUT if isinstance(error, httpx.TimeoutException) else ErrorCode.API_ERROR
            cause = self._redactor.redact_text(f"Cohere did not respond ({format_error(error)})")
            raise CallFailedError(
                cause, code, is_retryable=is_connect_error, is_overloaded=True, is_config_error=is_connect_error
            ) from None
        completion = _parse_completion(chat_response)
        response = completion.to_response(retry_errors=False)
        # A model's name need not indicate that it thinks by default. The call is then resent with thinking disabled.
        thinks_by_default = completion.has_thinking and not self._has_thinking_option(payload)
        if thinks_by_default or (completion.finish_reason is FinishReason.LENGTH and not completion.text.strip()):
            failure = replace(THINKING_ONLY_FAILURE, message=f"{THINKING_ONLY_FAILURE.message}; raise max_tokens")
            return Response.from_failure(failure, billed_tokens=completion.billed_tokens)
        parameters = payload | {"seed": "per request"} | self._model.engine_options
        applied = {name: parameters[name] for name in ("temperature", "p", "seed", "thinking") if name in parameters}
        return replace(response, applied_parameters=json.dumps(applied))

    def inspect_response(self, call: Call, response: Response, *, is_preflight: bool) -> None:
        if response.error_code == ErrorCode.THINKING_ONLY and not self._has_thinking_option(call):
            self._overrides = _DISABLE_THINKING

    def close(self) -> None:
        super().close()
        self._http_client.close()

    def _has_thinking_option(self, payload: Call) -> bool:
        return "thinking" in payload or "thinking" in self._model.engine_options

    def _classify_error(self, error: HttpError, payload: Call) -> Exception:
        error = replace(error, message=self._redactor.redact_text(error.message))
        if limit_match := re.search(r"([1-9]\d*) API calls / minute", error.message):
            self._limiter.calls_per_minute = min(self._limiter.calls_per_minute, int(limit_match[1]))
        failure = classify_http_error(error, payload, f"Check {_KEY_VARIABLE}")
        if isinstance(failure, CallFailedError) and error.status == 400 and not error.get_text_error_code():
            failure.is_config_error = True  # Cohere's message need not name the invalid parameter.
        return failure


def _validate_response(response: Any) -> None:
    """Raise for an error before the SDK parses it, because the SDK expects one schema per status."""
    if not isinstance(read_json_body(response.status_code, response.read(), response.headers), dict):
        raise CallFailedError("the server's response is not JSON", ErrorCode.INVALID_RESPONSE, billed_tokens=(0, 0))


def _parse_completion(chat_response: Any) -> Completion:
    """Allow any field of `chat_response` to be missing, since the SDK does not validate it."""
    blocks = getattr(getattr(chat_response, "message", None), "content", None) or ()
    billed_units = getattr(getattr(chat_response, "usage", None), "billed_units", None)
    reason = getattr(chat_response, "finish_reason", None)
    return Completion(
        "".join(block.text or "" for block in blocks if getattr(block, "type", None) == "text"),
        _FINISH_REASONS.get(str(reason), FinishReason.ERROR),
        reason,
        (int(getattr(billed_units, "input_tokens", None) or 0), int(getattr(billed_units, "output_tokens", None) or 0)),
        has_thinking=any(getattr(block, "type", None) == "thinking" for block in blocks),
    )


def _read_cohere_key() -> str:
    return read_api_key(_KEY_VARIABLE, "Cohere needs an API key, from https://dashboard.cohere.com/api-keys")


def _read_base_url() -> str:
    return (os.environ.get(_URL_VARIABLE, "").strip() or _DEFAULT_BASE_URL).rstrip("/")

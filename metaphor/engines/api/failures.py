"""Parse a provider's error response, and decide what it means for the failed call and for later calls."""

import json
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

from metaphor.errors import ErrorCode, UserError

# Other keys, such as `input` and `flagged_input`, quote the request, whose words must not classify the error.
_REASON_KEYS = {"error", "errors", "message", "msg", "detail", "raw", "reasons", "param", "loc", "code", "type"}
_REASON_KEYS |= {"status_msg", "error_msg", "quotaId", "retryDelay"}
_STATUS_KEYS = {"code", "status", "status_code", "http_code"}
_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}

_CONTEXT_LENGTH = (
    r"(?i)context[ _](length|window|size|limit)|(?<!took )(?<!taking )too long|too many tokens|input token count"
    r"|(request|payload|entity) too large"
)
_OUTPUT_LIMIT = r"(?i)max[ _]tokens must be|maximum output"
_CONTENT_FILTER = (
    r"(?i)content[ _-]?(filter|polic|management|exists risk)|moderat|flagged|\bblocked\b|usage (polic|guideline)"
    r"|guardrail|\bsafety\b|unsafe|inappropriate|prohibited[ _]content|deny-?list|data_?inspection"
)
_INVALID_KEY = (
    r"(?i)(invalid|incorrect|wrong|missing|expired|no|bad)[ _](api[ _-]?(key|token)|credential)"
    r"|(key|token) (is |has )?(not valid|invalid|expired)|unauthori[sz]ed|not authenticated"
)
_NO_CREDIT = (
    r"(?i)insufficient[ _](quota|credit|balance|funds)|credit balance|out of credit|more credits|RequestsPerDay"
)
_LONG_TERM_LIMIT = r"(?i)billing|month|daily|per[ -]?day"
_SHORT_TERM_LIMIT = r"(?i)(per|/)[ _-]?(min|sec)|\b[RT]PM\b"
_RATE_LIMIT = r"(?i)rate[ _-]?limit|too many requests"
_INVALID_CONFIG = (
    r"(?i)\b(model|deployment|permission|access|region|country|parameter|argument)|unknown field|unsupported"
)
# An error that comes with status 200 and no code of its own gets the status of the first pattern that matches.
_STATUS_BY_REASON = {_INVALID_KEY: 401, "(?i)quota": 429, "(?i)overload|unavailable|time.?out|internal|server_err": 503}


@dataclass
class CallFailedError(Exception):
    """One call returned no usable response. It is resent only if `is_retryable`, because it may have been billed."""

    cause: str
    code: ErrorCode = ErrorCode.API_ERROR
    is_retryable: bool = False
    wait_seconds: float | None = None  # The delay that the server requested.
    is_overloaded: bool = False  # The server may have had too many concurrent calls.
    is_config_error: bool = False  # If this was the preflight call, every other call would fail too.
    billed_tokens: tuple[int, int] | None = None  # Input and output tokens, if the server processed the call.


class RateLimitError(CallFailedError):
    """The server rejected the call because of a rate limit."""


@dataclass
class HttpError(Exception):
    status: int
    message: str
    wait_seconds: float | None

    def __str__(self) -> str:
        return f"the server returned HTTP {self.status}: {self.message[:400].rstrip('.')}"

    def get_text_error_code(self) -> ErrorCode | None:
        """Return a code if the server rejected this request's text, and would accept another text."""
        if re.search(_OUTPUT_LIMIT, self.message):
            return None
        if self.status == 413 or re.search(_CONTEXT_LENGTH, self.message):
            return ErrorCode.CONTEXT_LENGTH
        return ErrorCode.CONTENT_FILTER if self.status == 451 or re.search(_CONTENT_FILTER, self.message) else None

    def find_parameters(self, names: Iterable[str]) -> set[str]:
        """Return the parameter names that the message mentions."""
        return {name for name in names if re.search(rf"\b{re.escape(name)}\b", self.message)}


def read_json_body(status: int, content: bytes, headers: Mapping[str, str]) -> Any:
    """Return a response's JSON, or None if it is not JSON. Raise `HttpError` for an error, even with status 200."""
    try:
        body = json.loads(content)
    except ValueError:
        body = None
    if status >= 300 or _has_embedded_error(body):
        raise parse_http_error(status, body or content.decode(errors="replace"), headers)
    return body


def _has_embedded_error(body: Any) -> bool:
    """Return whether the JSON of a response with status 200 reports an error instead of a completion."""
    if isinstance(body, list):
        return any(map(_has_embedded_error, body))
    if not isinstance(body, dict) or body.get("finish_reason"):
        return False
    if choices := body.get("choices"):
        return isinstance(choices, list) and any(isinstance(choice, dict) and choice.get("error") for choice in choices)
    return any(
        isinstance(value, str) and value and key in _REASON_KEYS - {"type"} for key, value in _iter_scalars(body)
    )


def parse_http_error(status: int, body: Any, headers: Mapping[str, str]) -> HttpError:
    """Collect the reason, status and retry delay of an error, at whatever depth a gateway has nested them."""
    leaves = list(_iter_scalars(body))
    reasons = dict.fromkeys(value for key, value in leaves if key in _REASON_KEYS and isinstance(value, str) and value)
    message = " ".join(("; ".join(reasons) or str(body)).split()).encode(errors="replace").decode()
    if status < 300:
        codes = (int(value) for key, value in leaves if key in _STATUS_KEYS and re.fullmatch(r"[45]\d\d", str(value)))
        inferred = (code for pattern, code in _STATUS_BY_REASON.items() if re.search(pattern, message))
        status = next(codes, None) or next(inferred, 400)
    delay = next((f"retry in {value}" for key, value in leaves if key == "retryDelay"), message)
    return HttpError(status, message, _parse_retry_delay(headers, delay))


def classify_http_error(error: HttpError, parameters: Iterable[str], key_advice: str) -> CallFailedError | UserError:
    """Return a `UserError` if every later call would fail too. `parameters` names those of the failed call."""
    status, message, wait_seconds = error.status, error.message, error.wait_seconds
    if status == 401 or (status < 500 and re.search(_INVALID_KEY, message)):
        return UserError(f"the API key is missing or invalid; {error}. {key_advice}.")
    # Gemini's per-minute limit mentions billing too, so a short-term limit or a retry delay takes precedence.
    is_temporary = wait_seconds is not None or re.search(_SHORT_TERM_LIMIT, message)
    is_long_term = status == 429 and not is_temporary and re.search(_LONG_TERM_LIMIT, message)
    if status == 402 or is_long_term or re.search(_NO_CREDIT, message):
        return UserError(f"the API quota is exhausted; {error}. Add credit, use another key, or wait for renewal.")
    if status == 429 or (status != 413 and re.search(_RATE_LIMIT, message)):
        return RateLimitError(str(error), wait_seconds=wait_seconds)
    if status in (404, 405) or 300 <= status < 400:
        return UserError(f"there is no such model or URL; {error}. Check --model, and that any --base-url has its /v1.")
    if code := error.get_text_error_code():
        return CallFailedError(str(error), code)
    if status in (408, 409) or status >= 500:
        code = ErrorCode.TIMEOUT if status in (408, 504) else ErrorCode.API_ERROR
        return CallFailedError(
            str(error), code, is_retryable=True, wait_seconds=wait_seconds, is_overloaded=status in (408, 503, 504, 529)
        )
    is_config_error = status == 422 or error.find_parameters(parameters) or re.search(_INVALID_CONFIG, message)
    return CallFailedError(str(error), is_config_error=bool(is_config_error))


def _iter_scalars(value: Any, key: str = "message") -> Iterator[tuple[str, Any]]:
    """Yield each scalar with its nearest key. A gateway quotes its provider's error as a JSON string."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, dict):
        for name, child in value.items():
            if name not in ("input", "body"):  # Pydantic quotes the request under these keys.
                yield from _iter_scalars(child, name)
    elif isinstance(value, list):
        for child in value:
            yield from _iter_scalars(child, key)
    else:
        yield key, value


def _parse_retry_delay(headers: Mapping[str, str], message: str) -> float | None:
    """Return seconds from `Retry-After`, which is a number or a date, or from words such as "retry in 1m2.5s"."""
    value = headers.get("retry-after", "")
    with suppress(ValueError):
        return float(value)
    with suppress(ValueError):
        return parsedate_to_datetime(value).timestamp() - time.time()
    part = r"(\d+(?:\.\d+)?) ?(ms|s|m|h)"
    if match := re.search(rf"(?:retry|try again) (?:in|after) ((?:{part})+)", message.lower().replace("millis", "ms")):
        return sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in re.findall(part, match[1]))
    return None

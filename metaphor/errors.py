"""Define user errors and error codes, and sanitize text before it is displayed or stored."""

import difflib
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum

_MAX_ERROR_LENGTH = 1000
_SECRET_NAME = re.compile(r"(TOKEN|KEY|SECRET|PASSWORD)$")
_URL_SECRETS = re.compile(r"(?<=://)[^/\s]+@|\?[\w.%-]+=[^\s'\"]+")
# Matches the API key formats of common providers, and a JSON Web Token.
_TOKEN = re.compile(
    r"(?<![\w-])(?:(?:sk-|xai-|nvapi-|(?:hf|gsk|ghp|github_pat)_)[\w-]{0,99}?[A-Za-z0-9]{20}[\w-]*|AIza[\w-]{35}"
    r"|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+)"
)
# Matches a credential inside a longer value: a header, a URL or serialized JSON.
_EMBEDDED_CREDENTIAL = re.compile(
    r"(?i)^(?:bearer \S+|basic [a-z\d+/]{8,}=+)$|://[^/\s]+@|[?&](?:key|token|sig|code)="
    r"|(?:authorization|api[_-]?key|(?:access|auth)[_-]?token|password|signature)"
    r"(?:=|[\"']? ?: ?[\"']?(?:bearer|basic) |[\"'] ?:|: ?\S+$)"
)
# Matches the C0 and C1 controls except tab and line feed, Unicode's line separators and bidirectional overrides, and
# lone surrogates, which can encode as raw control bytes.
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class ErrorCode(StrEnum):
    """The reason that a request has no usable response. The `error_code` column stores the values: never change one."""

    NOT_RUN = "not_run"
    CONTEXT_LENGTH = "context_length"
    LOST_TEXT = "lost_text"  # The tokenizer cannot encode most of a sentence.
    TOKENIZATION = "tokenization"  # A label word or control token cannot be encoded as the request requires.
    OVERFLOW = "overflow"  # The logits were NaN or infinite.
    LOAD_FAILED = "load_failed"
    WORKER_FAILED = "worker_failed"
    TIMEOUT = "timeout"
    CONTENT_FILTER = "content_filter"
    THINKING_ONLY = "thinking_only"
    INVALID_RESPONSE = "invalid_response"
    API_ERROR = "api_error"
    UNKNOWN = "unknown"  # The row comes from a file that has no `error_code`.


# A retry with the same settings fails again with these codes.
PERMANENT_ERROR_CODES = (ErrorCode.CONTEXT_LENGTH, ErrorCode.LOST_TEXT, ErrorCode.TOKENIZATION)


@dataclass(frozen=True, slots=True)
class Failure:
    code: ErrorCode
    message: str


class UserError(Exception):
    """An error that the user can fix. Its message names the cause and the fix, and is printed without a traceback."""

    def __str__(self) -> str:
        return sanitize_text(super().__str__())  # The interpreter prints this if a Python caller does not catch it.


class FileFormatError(UserError):
    """An error in a file's content. `locate_file_errors` prefixes the message with the file name and `row`."""

    def __init__(self, message: str, row: int | None = None) -> None:
        super().__init__(message)
        self.row = row


def format_closest_match(name: str, candidates: Iterable[str], min_similarity: float) -> str:
    """Return `Did you mean "X"? ` for the candidate closest to `name`, or "" if none reaches `min_similarity`."""
    matches = difflib.get_close_matches(name, list(candidates), n=1, cutoff=min_similarity)
    return f'Did you mean "{matches[0]}"? ' if matches else ""


def format_suggestion(name: str, candidates: Iterable[str]) -> str:
    """Return the closest match to `name`, if there is one, followed by all the `candidates`."""
    names = list(candidates)
    return f"{format_closest_match(name.lower(), names, 0.5)}Choose from: {', '.join(names)}."


def make_unknown_name_error(kind: str, name: str, candidates: Iterable[str]) -> UserError:
    return UserError(f'There is no {kind} "{name}". {format_suggestion(name, candidates)}')


def redact_secrets(text: str) -> str:
    """Remove environment secrets, API keys, and URL credentials and query strings from `text`."""
    return _URL_SECRETS.sub("", _redact_keys(text))


def _redact_keys(text: str) -> str:
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value.strip()) >= 8:
            text = text.replace(value.strip(), f"[{name}]")
    return _TOKEN.sub("[redacted]", text)


def contains_secret(text: str) -> bool:
    """Return whether `text` contains a secret from the environment, or a credential in a known format."""
    return _redact_keys(text) != text or bool(_EMBEDDED_CREDENTIAL.search(text))


def escape_control_characters(text: str) -> str:
    """Replace each character that a terminal would interpret with its Python escape, such as `\\x1b`."""
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def sanitize_text(text: str) -> str:
    """Return `text` as it may be displayed: without secrets, and with control characters escaped."""
    return escape_control_characters(redact_secrets(text))


def format_error(error: BaseException) -> str:
    """Format `error` as a single line without secrets."""
    text = " ".join(str(error).split())
    return redact_secrets(text if isinstance(error, UserError) else f"{type(error).__name__}: {text}")[
        :_MAX_ERROR_LENGTH
    ]


def decode_utf8(content: bytes) -> str:
    """Decode `content` as UTF-8, and convert its line endings to `\\n`."""
    # UTF-16 with no byte-order mark often decodes as UTF-8 without an error, with a NUL beside each letter.
    if content.count(b"\0", 0, 1000) > 2:
        raise FileFormatError(
            'it is not UTF-8 text: it has zero bytes, as UTF-16 does. Save it as UTF-8, or as "CSV UTF-8".'
        )
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = content.count(b"\n", 0, error.start) + 1
        raise FileFormatError(
            f'it is not UTF-8 text (see line {line_number}). Save it as UTF-8, or as "CSV UTF-8".'
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def locate_file_errors(name: str) -> Iterator[None]:
    """Re-raise a `FileFormatError` as a `UserError` that starts with the file's `name` and the row number."""
    try:
        yield
    except FileFormatError as error:
        row_suffix = f", row {error.row}" if error.row else ""
        raise UserError(f"{redact_secrets(name)}{row_suffix}: {error}") from None

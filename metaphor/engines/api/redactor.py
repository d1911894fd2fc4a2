"""Keep a server's key, and the credentials in its URL, out of error messages and the HTTP library's log."""

import logging
import re
from base64 import b64encode
from urllib.parse import parse_qsl, unquote, urlsplit

from metaphor.config.urls import get_path_secrets
from metaphor.errors import redact_secrets


class Redactor:
    def __init__(self, base_url: str, key: str, *, logger_name: str) -> None:
        parts = urlsplit(base_url)
        secrets = {
            key,
            encode_basic_credentials(base_url),
            parts.password or "",
            unquote(parts.password or parts.username or ""),
            *(pair.partition("=")[2] or pair for pair in parts.query.split("&")),
            *(value for _, value in parse_qsl(parts.query)),
            *get_path_secrets(base_url),
        } - {""}
        # A short secret is matched only as a whole word, or other words would be corrupted.
        patterns = (
            re.escape(secret) if len(secret) >= 8 else rf"(?<!\w){re.escape(secret)}(?!\w)" for secret in secrets
        )
        self._pattern = re.compile("|".join(sorted(patterns, key=len, reverse=True)) or "(?!)")
        logging.getLogger(logger_name).addFilter(_is_warning)

    def redact_text(self, text: str) -> str:
        return " ".join(redact_secrets(self._pattern.sub("[hidden]", text)).split())


def encode_basic_credentials(base_url: str) -> str:
    """Return the URL's user and password as HTTP Basic authentication sends them, or "" if it has neither."""
    parts = urlsplit(base_url)
    user, password = unquote(parts.username or ""), unquote(parts.password or "")
    return b64encode(f"{user}:{password}".encode()).decode() if user or password else ""


def _is_warning(record: logging.LogRecord) -> bool:
    """The HTTP library logs each call's whole URL at the levels below WARNING."""
    return record.levelno >= logging.WARNING

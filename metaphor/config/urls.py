"""Validate a server's base URL, and redact its credentials. No error message here quotes a URL."""

import hashlib
import os
import re
from functools import cache
from urllib.parse import parse_qsl, unquote, urlsplit

from metaphor.config.credentials import is_credential_name

_DEFAULT_PORTS = {"http": 80, "https": 443}
# A token can have any form, so a path segment is public only if it is a version or a word of common API routes.
# A change to this pattern changes request ids.
_PUBLIC_SEGMENT = re.compile(
    r"(?i)(?:v\d{1,2}(?:\.\d)?(?:(?:alpha|beta)\d?)?|beta|api|ai|openai|openapi|compat(?:ible|ibility)?"
    r"(?:-mode)?|inference|hf-inference|engines|models?|deployments|endpoints|serving-endpoints|projects|locations"
    r"|accounts|client|paas|studio|gateway|proxy|router|serve|chat|llm|vllm|sglang|ollama|litellm|llama\.cpp|cohere)?"
    r"|\[redacted-[0-9a-f]{8}\]"
)
_PATH = re.compile(r"(?s)((?:[^/]*//)?[^/?#]*)([^?#]*)(.*)")


def normalize_url(url: str) -> str:
    """Return `url` in canonical form, without user, password and query. The path may still contain a token."""
    parts = urlsplit(url)
    host = f"[{parts.hostname}]" if ":" in (parts.hostname or "") else parts.hostname
    port = "" if parts.port in (None, _DEFAULT_PORTS[parts.scheme]) else f":{parts.port}"
    return f"{parts.scheme}://{host}{port}{parts.path.rstrip('/')}"


def _split_path(url: str) -> tuple[str, list[tuple[str, bool]], str]:
    """Return the origin, each path segment with whether it may be a token, and the query and fragment."""
    origin, path, suffix = _PATH.findall(url)[0]
    segments = path.split("/")
    # Azure's route has the model's name after `deployments`.
    flagged_segments = [
        (segment, parent != "deployments" and not _PUBLIC_SEGMENT.fullmatch(segment))
        for parent, segment in zip(["", *segments], segments, strict=False)
    ]
    return origin, flagged_segments, suffix


@cache
def _hash_segment(segment: str, origin: str) -> str:
    """Use a slow, salted hash, because the segment may be a short password."""
    digest = hashlib.scrypt(segment.encode(), salt=origin.encode(), n=2**14, r=8, p=1, dklen=4)
    return f"[redacted-{digest.hex()}]"


def redact_path(url: str) -> str:
    """Replace each path segment that may be a token with its hash, so that different paths stay different."""
    origin, segments, suffix = _split_path(url)
    path = "/".join(_hash_segment(segment, origin) if is_secret else segment for segment, is_secret in segments)
    return f"{origin}{path}{suffix}"


def get_path_secrets(url: str) -> set[str]:
    """Return the path segments that `redact_path` replaces, both as typed and percent-decoded."""
    _, segments, _ = _split_path(url)
    return {form for segment, is_secret in segments if is_secret for form in (segment, unquote(segment))}


def redact_url(url: str) -> str:
    """Return the form of `url` that is safe to show and to record. It cannot be used to connect."""
    return redact_path(normalize_url(url))


def get_server_identity(url: str) -> str:
    """Append a hash of the query, which may select a deployment, to the redacted `url`. Credentials are excluded."""
    query = parse_qsl(urlsplit(url).query, keep_blank_values=True)
    # Azure Functions name their key `code`.
    parameters = sorted(
        (name, value) for name, value in query if not (is_credential_name(name) or name.lower() == "code")
    )
    if not parameters:
        return redact_url(url)
    return f"{redact_url(url)}#{hashlib.sha256(repr(parameters).encode()).hexdigest()[:8]}"


def is_openai_url(url: str) -> bool:
    parts = urlsplit(url)
    return parts.scheme == "https" and f".{parts.hostname}".endswith(".api.openai.com")


def validate_base_url(url: str) -> str:
    try:
        is_valid = re.fullmatch(r"https?://[^\s@]+", normalize_url(url)) and urlsplit(url).hostname
    except (KeyError, ValueError):
        is_valid = None
    if not is_valid or "#" in url:
        raise ValueError("it should be a URL such as http://localhost:8000/v1, with any password percent-encoded")
    if normalize_url(url).endswith("/completions"):
        raise ValueError("it should end before /chat/completions, as http://localhost:8000/v1 does")
    return url


def validate_env_var_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name) or (name not in os.environ and name in os.environ.values()):
        raise ValueError("it should be the name of an environment variable, such as LAB_KEY, and not the key itself")
    return name

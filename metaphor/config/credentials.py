"""Detect credentials in settings, by name and by value, so that they are rejected or redacted."""

import re
from collections.abc import Iterator
from typing import Any

from metaphor.errors import contains_secret

REDACTED = "[redacted]"

# These patterns match names in snake case, from a word boundary to the end: "design" and "author" match neither.
_QUALIFIER = (
    "api|access|secret|private|subscription|auth|authorization|bearer|session|security|refresh|id|client|app|user"
    "|account|license|master|admin|functions?|oauth|sas|hf|hub|huggingface|openai|anthropic|azure|aws|goog|gateway"
)
_CREDENTIAL_NAME = re.compile(
    rf"(?:x_)?(?:key|token|pass|sig)|(?:.*_)?(?:(?:{_QUALIFIER})_?(?:key|token)s?(?:_id)?|auth_?code"
    r"|(?:client)?secrets?|pass(?:word|wd|phrase|code)|pwd|cred(?:ential)?s?|auth(?:ori[sz]ation|entication)?"
    r"|signature|cookies?|bearer|jwt)"
)
# Any other `*_key` or `*_token` may be a credential too, unless it names a tokenizer's token or a lookup key.
_KEY_NAME = re.compile(r".*_(?:key|token)")
_PUBLIC_KEY_NAME = re.compile(
    r"(?:.*_)?(?:(?:[be]os|pad|unk|sep|cls|mask|eot|stop|start|end|special)_token|(?:cache|routing)_key)"
)
_OPAQUE_VALUE = re.compile(r"[\w.+/=:-]{8,}", re.ASCII)
# A header of any name can authenticate a request.
_HEADERS_NAME = re.compile(r"(?:(?:extra|default|additional|custom|http|request)_)?headers?")


def _convert_to_snake_case(name: str) -> str:
    return re.sub(r"[\W_]+|(?<=[a-z\d])(?=[A-Z])", "_", name).strip("_").lower()


def is_credential_name(name: str) -> bool:
    """Return whether `name` is that of a credential, such as `api-key`, `accessToken` or `X-Amz-Signature`."""
    return bool(_CREDENTIAL_NAME.fullmatch(_convert_to_snake_case(name)))


def _is_credential(name: str, value: Any) -> bool:
    if isinstance(value, bool) or not value:  # `token: true` tells Transformers to use the saved login.
        return False
    snake_name = _convert_to_snake_case(name)
    if is_credential_name(name) or _HEADERS_NAME.fullmatch(snake_name):
        return True
    if not isinstance(value, str):
        return False
    is_key = _KEY_NAME.fullmatch(snake_name) and not _PUBLIC_KEY_NAME.fullmatch(snake_name)
    return bool(is_key and _OPAQUE_VALUE.fullmatch(value)) or contains_secret(value)


def _find_credential_paths(name: str, value: Any) -> Iterator[list[str]]:
    if _is_credential(name, value):
        yield []
    elif isinstance(value, dict):
        for key, child in value.items():
            yield from ([key, *path] for path in _find_credential_paths(key, child))
    elif isinstance(value, list):
        for index, child in enumerate(value):
            yield from ([str(index), *path] for path in _find_credential_paths("", child))


def validate_options(options: dict[str, Any]) -> dict[str, Any]:
    """Reject options with a credential at any depth, because options are recorded and hashed into request ids."""
    for path in _find_credential_paths("", options):
        raise ValueError(
            f'"{".".join(path)}" is a credential or a header, and options are saved in the run directory. Remove it, '
            "and put the key in an environment variable: the one that `api_key_env` names for a server, CO_API_KEY "
            "for Cohere, or HF_TOKEN for the hub"
        )
    return options


def redact_options(value: Any, name: str = "") -> Any:
    """Return a copy of `value` with `REDACTED` in place of each credential."""
    if _is_credential(name, value):
        return REDACTED
    if isinstance(value, dict):
        return {key: redact_options(child, str(key)) for key, child in value.items()}
    return [redact_options(child) for child in value] if isinstance(value, list) else value


def remove_credentials(value: Any) -> Any:
    """Return a copy of `value` without its credentials, and without the mappings that contained nothing else."""
    if isinstance(value, list):
        return [remove_credentials(child) for child in value if not _is_credential("", child)]
    if not isinstance(value, dict):
        return value
    children = {key: remove_credentials(child) for key, child in value.items() if not _is_credential(key, child)}
    return {key: child for key, child in children.items() if child or not value[key]}

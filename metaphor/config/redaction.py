"""Redact recorded settings for display. Records from an earlier release can contain credentials."""

from typing import Any

from metaphor.config.credentials import redact_options
from metaphor.config.urls import redact_path


def redact_settings(value: Any, name: object = "") -> Any:
    """Return a copy of the JSON-like `value` with no credential in any server URL or option mapping."""
    if name in ("engine_options", "template_options"):
        return redact_options(value)
    if name in ("server", "base_url") and isinstance(value, str):
        return redact_path(value)
    if isinstance(value, dict):
        return {key: redact_settings(child, key) for key, child in value.items()}
    return [redact_settings(child) for child in value] if isinstance(value, list | tuple) else value

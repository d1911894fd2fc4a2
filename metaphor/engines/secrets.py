"""Load the credentials for workers. They are passed as actor arguments, because Ray logs `runtime_env`."""

import os
from collections.abc import Iterable
from contextlib import suppress

from pydantic import SecretStr

from metaphor.engines.registry import API_ENGINES
from metaphor.storage.cache import get_user_directory

_SECRET_VARIABLES = ["HF_TOKEN", *(name for engine in API_ENGINES.values() for name in engine.environment_variables)]


def load_secrets(names: Iterable[str] = _SECRET_VARIABLES) -> None:
    """Set each unset variable in `names` from `~/.config/metaphor/NAME`. A Ray job inherits none from its submitter."""
    for name in names:
        for directory in (get_user_directory("XDG_CONFIG_HOME", ".config"), get_user_directory("HOME", "") / ".config"):
            if not os.environ.get(name) and os.access(path := directory / "metaphor" / name, os.R_OK):
                os.environ[name] = path.read_text(encoding="utf-8-sig").strip()


def collect_worker_secrets() -> dict[str, SecretStr]:
    """Return the secrets that are set, keyed by environment variable."""
    from huggingface_hub import get_token

    values = {name: os.environ.get(name) for name in _SECRET_VARIABLES}
    with suppress(OSError):  # The home directory may be unreadable.
        values["HF_TOKEN"] = get_token()
    return {name: SecretStr(value) for name, value in values.items() if value}

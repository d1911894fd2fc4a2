"""Store each billed response as it arrives, so that later runs do not repeat the call."""

import hashlib
import json
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from metaphor.engines.protocol import Response

# A call is the arguments of one API request. Its payload is what is sent, after adapting the call to the server.
Call = dict[str, Any]

_LAYOUT_VERSION = 2


@dataclass(frozen=True)
class CacheEntry:
    payload_hash: str
    response: Response


_ENTRIES = TypeAdapter(list[CacheEntry], config=ConfigDict(ser_json_inf_nan="constants"))


class ResponseCache:
    """Each call has one file, with an entry for each payload that was sent and each model that responded."""

    def __init__(self, directory: Path, base_url: str) -> None:
        self.directory = directory
        self._base_url = base_url

    def find_responses(self, call: Call, payload: Call | None = None) -> list[Response]:
        """Return the call's responses, oldest first. With `payload`, return only the responses to that payload."""
        entries = self._read_entries(call)
        payload_hash = _hash_json(payload) if entries and payload else None
        return [entry.response for entry in entries if payload_hash in (None, entry.payload_hash)]

    def store_response(self, call: Call, payload: Call, response: Response) -> None:
        key = _hash_json(payload), response.served_by
        entries = [entry for entry in self._read_entries(call) if (entry.payload_hash, entry.response.served_by) != key]
        temporary_path = self.directory / f".{uuid.uuid4().hex}.tmp"
        temporary_path.write_bytes(_ENTRIES.dump_json([*entries, CacheEntry(key[0], response)], exclude_defaults=True))
        temporary_path.replace(self._get_path(call, "json"))

    def has_failed(self, call: Call) -> bool:
        return self._get_path(call, "failed").exists()

    def mark_failed(self, call: Call) -> None:
        self._get_path(call, "failed").touch()

    def _read_entries(self, call: Call) -> list[CacheEntry]:
        try:
            return _ENTRIES.validate_json(self._get_path(call, "json").read_bytes())
        except (FileNotFoundError, ValidationError):
            return []

    def _get_path(self, call: Call, extension: str) -> Path:
        return self.directory / f"{_hash_json([_LAYOUT_VERSION, self._base_url, call])}.{extension}"


def _hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()

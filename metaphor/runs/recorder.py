"""Record item invocation, so that a published result can be traced to its settings, packages and hardware."""

import os
import platform
import time
import uuid
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from typing import Any

import polars as pl
import psutil

from metaphor.config.sweep import Sweep
from metaphor.errors import redact_secrets
from metaphor.runs.manifest import Invocation, Usage
from metaphor.runs.plan import Plan
from metaphor.runs.run_directory import RunDirectory

_RECORDED_PACKAGES = (
    "cohere",
    "metaphor-eval",
    "openai",
    "peft",
    "polars",
    "pyarrow",
    "ray",
    "tokenizers",
    "torch",
    "transformers",
    "vllm",
)


class RunRecorder:
    def __init__(self, sweep: Sweep, run_directory: RunDirectory) -> None:
        self.usage: dict[str, Usage] = {}
        self.placements: dict[str, Any] = {}
        self.lost_text: list[pl.DataFrame] = []
        self.has_started = False  # Whether a record has been written.
        self._run_directory = run_directory
        self._invocation_id, self._start_time = uuid.uuid4().hex[:12], time.monotonic()
        self._invocation = _build_invocation(sweep)

    def record_start(self, plan: Plan) -> None:
        """Record the invocation's current state. The first call also records `plan`."""
        while self.lost_text:
            self._run_directory.responses.add_lost_text(self.lost_text.pop())
        is_first_call, self.has_started = not self.has_started, True
        self._write_record(plan if is_first_call else Plan(), None)

    def record_finish(self) -> None:
        self._write_record(Plan(), round(time.monotonic() - self._start_time, 1))

    def _write_record(self, plan: Plan, seconds: float | None) -> None:
        hardware = self._invocation.hardware | {"placement": self.placements}
        invocation = self._invocation.model_copy(update={"hardware": hardware, "work": self.usage, "seconds": seconds})
        manifest = plan.manifest.model_copy(update={"invocations": {self._invocation_id: invocation}})
        self._run_directory.add_record(replace(plan, manifest=manifest))


def _build_invocation(sweep: Sweep) -> Invocation:
    entries = {"models": tuple(sweep.get_model_entries()), "paraphrases": tuple(sweep.get_paraphrase_entries())}
    resolved_sweep = sweep.model_copy(update=entries | {"judge": sweep.get_judge_entry()})
    return Invocation(
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        settings=_redact_strings(resolved_sweep.model_dump(mode="json")),
        packages={"python": platform.python_version(), **_get_package_versions()},
        hardware={
            "driver": {
                "platform": platform.platform(),
                "cpus": os.cpu_count(),
                "memory_gb": round(psutil.virtual_memory().total / 1e9),
            },
        },
    )


@cache
def _get_package_versions() -> dict[str, str]:
    return {name: package.version for name in _RECORDED_PACKAGES for package in metadata.distributions(name=name)}


def _redact_strings(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redact_strings(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_redact_strings(item) for item in value]
    return redact_secrets(value) if isinstance(value, str) else value

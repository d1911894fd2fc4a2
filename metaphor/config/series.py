"""Expand a series entry, given as hub `revisions` or a glob of directories, into one entry per checkpoint."""

import glob
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from metaphor.config.validation import to_list

_STEP_PATTERN = re.compile(
    r"(?i)(?:(?:steps?|checkpoint|ckpt|iter)[-_=]?|^(?=\d+k?$))(\d+(?:_\d{3}\b)*)(k?)(?![a-z\d.])"
)


def expand_series(entries: object) -> list[Any]:
    """Replace each series among the unvalidated `entries` with the entries of its checkpoints."""
    return [checkpoint for entry in to_list(entries) for checkpoint in _expand_entry(entry)]


def _expand_entry(raw_entry: Any) -> list[Any]:
    entry = {"model": raw_entry} if isinstance(raw_entry, str | os.PathLike) else raw_entry
    if not isinstance(entry, dict) or not isinstance(entry.get("model"), str | os.PathLike):
        return [raw_entry]
    model, entry = os.fspath(entry["model"]), dict(entry)
    series = entry.get("name", model)
    if "revisions" in entry:
        if not (revisions := to_list(entry.pop("revisions") or ())) or "revision" in entry:
            raise ValueError("`revisions` should list branches, tags or commits, and excludes `revision`")
        checkpoints = [
            {"name": f"{series}@{revision}", "revision": revision, "step": _parse_step(revision)}
            for revision in map(str, revisions)
        ]
    elif directories := _glob_directories(model):
        parent = os.path.commonpath([directory.parent for directory in directories])
        checkpoints = [
            {
                "name": f"{series}@{directory.relative_to(parent)}" if "name" in entry else str(directory),
                "model": str(directory),
                "step": _read_step(directory),
            }
            for directory in directories
        ]
        checkpoints.sort(key=lambda checkpoint: (checkpoint["step"] is None, checkpoint["step"] or 0))
    else:
        return [raw_entry]
    return [{"series": series} | entry | checkpoint for checkpoint in checkpoints]


def _glob_directories(pattern: str) -> list[Path]:
    pattern = os.path.expanduser(pattern)  # noqa: PTH111
    if not glob.has_magic(pattern) or Path(pattern).is_dir():
        return []
    paths = map(Path, sorted(glob.glob(pattern)))  # noqa: PTH207
    # A running trainer may have created a directory and not yet written to it.
    return [path for path in paths if path.is_dir() and any(path.iterdir())]


def _read_step(checkpoint_directory: Path) -> int | None:
    with suppress(OSError, KeyError, TypeError, ValueError):
        return int(json.loads((checkpoint_directory / "trainer_state.json").read_bytes())["global_step"])
    return _parse_step(checkpoint_directory.name)


def _parse_step(name: str) -> int | None:
    """Parse the training step from a `name` such as `stage1-step1000-tokens5B`, `checkpoint-500` or `500`."""
    match = _STEP_PATTERN.search(name)
    return int(match[1]) * (1000 if match[2] else 1) if match else None

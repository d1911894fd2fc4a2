"""Protect derived tables that hold the last copy of a result, because a file in `generations/` is missing or damaged.

Each table of results lists its source files in its Parquet metadata. It is reproducible while all of them are intact.
"""

import io
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import polars as pl

from metaphor.runs import outputs
from metaphor.runs.migrations.outputs import count_unstored_answers
from metaphor.runs.run_directory import RunDirectory
from metaphor.storage import store
from metaphor.storage.store import format_names

log = logging.getLogger(__name__)

_SOURCES_KEY = "metaphor.generations"


@dataclass(frozen=True)
class _ResultTable:
    name: str
    content: bytes
    source_files: list[str] | None  # None if the table is unreadable, or if its writer listed no sources.


def build_source_metadata(run_directory: RunDirectory) -> dict[str, str]:
    """Return the Parquet metadata for a table that is derived from the current responses."""
    return {_SOURCES_KEY: json.dumps(run_directory.responses.get_intact_files())}


def describe_missing_responses(
    run_directory: RunDirectory, get_judge_requests: Callable[[], pl.DataFrame]
) -> str | None:
    """Describe the tables with results that `generations/` lacks, and the cause. Return None if there are none.

    `get_judge_requests` is passed to `count_unstored_answers`.
    """
    tables, intact_files = _read_tables_and_intact_files(run_directory)
    table_names, missing_files = [], set[str]()
    for table in tables:
        if table.source_files is None:
            responses = run_directory.responses.load_responses()
            is_last_copy = count_unstored_answers(table.content, responses, get_judge_requests) > 0
        else:
            missing_files.update(set(table.source_files) - intact_files)
            is_last_copy = not intact_files.issuperset(table.source_files)
        if is_last_copy:
            table_names.append(table.name)
    if not table_names:
        return None
    missing_files.update(set(run_directory.responses.refresh()) - intact_files)
    return (
        f"{run_directory.uri} has missing or damaged files ({format_names(missing_files) or 'in generations/'}), "
        f"so the last copy of their responses may be in {format_names(table_names)}."
    )


def back_up_results(run_directory: RunDirectory) -> None:
    """Copy to `backups/` each table of results that is not known to be reproducible. Call before replacing them."""
    tables, intact_files = _read_tables_and_intact_files(run_directory)
    contents = {
        table.name: table.content
        for table in tables
        if table.source_files is None or not intact_files.issuperset(table.source_files)
    }
    if names := run_directory.outputs.filter_owned(contents):
        backup_directory = f"backups/{store.get_timestamp()}"
        for name in sorted(names):
            run_directory.store.write_bytes(f"{backup_directory}/{name}", contents[name])
        log.warning("Saved the previous %s in %s/%s.", format_names(names), run_directory.uri, backup_directory)


def _read_tables_and_intact_files(run_directory: RunDirectory) -> tuple[list[_ResultTable], set[str]]:
    """List `generations/` last, so that it includes the sources of a table that a concurrent run has just written."""
    tables = list(_read_result_tables(run_directory))
    run_directory.responses.refresh()
    return tables, set(run_directory.responses.get_intact_files())


def _read_result_tables(run_directory: RunDirectory) -> Iterator[_ResultTable]:
    for name in run_directory.outputs.find_existing(outputs.RESULTS_PATTERN):
        if content := run_directory.store.read_optional(name):
            source_files = None
            with suppress(*store.READ_ERRORS, KeyError):
                source_files = json.loads(pl.read_parquet_metadata(io.BytesIO(content))[_SOURCES_KEY])
            yield _ResultTable(name, content, source_files)

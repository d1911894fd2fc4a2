"""Derive a run directory's views from its records and responses, and keep its report up to date.

After writing, a run checks for new records and writes again if there are any. Every run adds a record before it
derives, so the last of several concurrent writers has seen the results of all runs that have finished.
"""

import io
import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import polars as pl

from metaphor.analysis.surface import add_surface_features
from metaphor.config.redaction import redact_settings
from metaphor.errors import UserError
from metaphor.reporting.report_paths import build_report_pattern
from metaphor.runs import backups, outputs, paths
from metaphor.runs.plan import Plan
from metaphor.runs.run_directory import RunDirectory
from metaphor.schema import (
    AUDIT,
    BASE_INSTANCE,
    INSTANCES_FILE,
    MET,
    PAIR_COLUMNS,
    PREDICTIONS_FILE,
    REQUESTS,
    REWRITES,
    SURFACE_FEATURES,
)
from metaphor.storage import store
from metaphor.storage.store import READ_ERRORS, to_parquet
from metaphor.tasks.evaluate import build_evaluation_tasks
from metaphor.tasks.judge import build_audit_rows, build_judge_tasks
from metaphor.tasks.model_tasks import group_all_tasks
from metaphor.tasks.paraphrase import ParaphraseTask, add_paraphrases

if TYPE_CHECKING:
    from metaphor.analysis.selection import Selection
    from metaphor.reporting.writer import Report

log = logging.getLogger(__name__)

_VARIANTS_PATTERN = r"(paraphrases|rewrites)/.*"
_REPORT_PATTERN = r"report\.html|methods\.(txt|bib)|(tables|figures)/.*"
_INPUTS_KEY = "metaphor.inputs"  # The Parquet metadata key of the checksum of a table's inputs.


@dataclass(frozen=True)
class Views:
    """A snapshot of the report's input files, which a concurrent run cannot change."""

    predictions: bytes | None
    audit: bytes | None


def write_views(run_directory: RunDirectory) -> Views:
    """Write `run.json` and the Parquet tables, and delete those that the plan no longer produces."""
    run_directory.migrate()
    run_directory.refresh()
    while True:
        backups.back_up_results(run_directory)
        files = dict(_derive_files(run_directory))
        report_patterns = [] if paths.PREDICTIONS in files else [_REPORT_PATTERN]
        run_directory.outputs.replace_files(files, outputs.VIEWS_PATTERN, _VARIANTS_PATTERN, *report_patterns)
        if not run_directory.refresh():
            return Views(files.get(paths.PREDICTIONS), files.get(paths.AUDIT))


def read_views(run_directory: RunDirectory) -> Views:
    """Return the stored views. Derive them again if they are out of date or damaged."""
    stored = Views(run_directory.store.read_optional(paths.PREDICTIONS), run_directory.store.read_optional(paths.AUDIT))
    if not run_directory.is_run or (stored.predictions and not run_directory.responses.refresh()):
        return stored  # There are no inputs to derive them from.
    with suppress(*READ_ERRORS):
        stored_checksum = pl.read_parquet_metadata(io.BytesIO(stored.predictions or b"")).get(_INPUTS_KEY)
        has_audit = stored.audit is not None and bool(pl.read_parquet_schema(stored.audit))
        inputs_checksum = run_directory.compute_inputs_checksum(run_directory.responses.refresh())
        has_columns = set(PREDICTIONS_FILE) <= set(pl.read_parquet_schema(stored.predictions or b""))
        if stored_checksum == inputs_checksum and has_columns and has_audit == bool(run_directory.plan.manifest.audits):
            return stored
    validate_responses(run_directory)
    return write_views(run_directory)


def validate_output_paths(run_directory: RunDirectory, variants: Iterable[str] = ()) -> None:
    """Raise a `UserError` if a foreign file would collide with the views, the report or generated `variants`."""
    patterns = outputs.VIEWS_PATTERN, build_report_pattern(), *outputs.get_variant_patterns(variants)
    run_directory.outputs.validate_no_foreign_files(*patterns)


def validate_responses(run_directory: RunDirectory) -> None:
    """Raise a `UserError` if deriving the tables again would drop results whose responses are missing."""
    if problem := _describe_missing_responses(run_directory):
        raise UserError(
            f"{problem} The tables are unchanged. Restore the files, for example by completing an interrupted copy. "
            "Or repeat the `metaphor run` command, which saves these tables in backups/ and sends the requests again."
        )


def warn_of_missing_responses(run_directory: RunDirectory) -> None:
    if problem := _describe_missing_responses(run_directory):
        log.warning("%s Until the files are restored, their requests count as not run.", problem)


def write_report(
    run_directory: RunDirectory, views: Views, selection: Selection | None = None, out: RunDirectory | None = None
) -> Report | None:
    """Write the report of `views` to `out`, by default `run_directory`. Return None if there are no predictions."""
    while views.predictions:
        from metaphor.reporting import writer  # Matplotlib is slow to import.

        try:
            predictions = pl.scan_parquet(views.predictions)
            audit = pl.read_parquet(views.audit or to_parquet(AUDIT, []))
            predictions.collect_schema()
        except READ_ERRORS as error:
            raise UserError(f"Cannot read the Parquet files of {run_directory.uri} ({error}).") from error
        report = writer.write_report(run_directory, predictions, audit, selection, out or run_directory)
        if not run_directory.refresh():
            return report
        views = write_views(run_directory)
    return None


def delete_results(run_directory: RunDirectory) -> None:
    """Delete the derived results, so that none remain stale if the run that replaces them is killed."""
    run_directory.migrate()
    backups.back_up_results(run_directory)
    run_directory.outputs.replace_files({}, paths.PREDICTIONS, paths.AUDIT, _VARIANTS_PATTERN, _REPORT_PATTERN)


def _describe_missing_responses(run_directory: RunDirectory) -> str | None:
    return backups.describe_missing_responses(run_directory, partial(_build_judge_requests, run_directory))


def _build_judge_requests(run_directory: RunDirectory) -> pl.DataFrame:
    plan = add_paraphrases(run_directory.plan, run_directory.responses).plan
    schema = pl.Schema(dict.fromkeys((*PAIR_COLUMNS, "flag", "request_id"), pl.String))
    requests = (
        task.build_requests().with_columns(dataset=pl.lit(item.dataset), variant=pl.lit(item.variant), flag="prompt")
        for item in plan.manifest.audits
        for task in build_judge_tasks(plan, item)
    )
    return pl.concat(rows.select(schema.names()) for rows in (schema.to_frame(), *requests))


def _derive_files(run_directory: RunDirectory) -> Iterator[tuple[str, bytes]]:
    responses = run_directory.responses
    # A damaged file is not an input, so restoring it makes the tables out of date.
    inputs_checksum = run_directory.compute_inputs_checksum(responses.get_intact_files())
    metadata = {_INPUTS_KEY: inputs_checksum} | backups.build_source_metadata(run_directory)
    plan = add_paraphrases(run_directory.plan, responses).plan
    manifest = plan.manifest
    redacted_manifest = redact_settings(manifest.model_dump(mode="json"))
    yield paths.MANIFEST, json.dumps(redacted_manifest, indent=2, ensure_ascii=False).encode()
    instances = add_surface_features(plan.select_instances(manifest.iter_subsets())).select(INSTANCES_FILE.names())
    yield paths.INSTANCES, to_parquet(INSTANCES_FILE, [instances])
    for model_tasks in group_all_tasks(plan):
        requests = model_tasks.build_requests().select(REQUESTS.names())
        yield f"requests/{store.to_file_name(model_tasks.name)}.parquet", to_parquet(REQUESTS, [requests])
    for name in manifest.get_variant_kinds():
        tasks = (ParaphraseTask.from_work_item(plan, item) for item in manifest.paraphrasings if item.variant == name)
        rewrites = (task.build_results(responses).select(REWRITES.names()) for task in tasks)
        yield paths.get_rewrites_path(name), to_parquet(REWRITES, rewrites, metadata)
        paraphrases = plan.instances.filter(variant=name).select(BASE_INSTANCE.names())
        yield paths.get_paraphrases_path(name), to_parquet(BASE_INSTANCE, [paraphrases], metadata)
    if manifest.audits:
        audits = (build_audit_rows(plan, item, responses) for item in manifest.audits)
        yield paths.AUDIT, to_parquet(AUDIT, audits, metadata)
    if manifest.cells:
        slices, features = _pivot_slices(plan), instances.select(*PAIR_COLUMNS, *SURFACE_FEATURES)
        parts = (
            task.build_results(responses)
            .join(features, on=PAIR_COLUMNS, how="left", maintain_order="left")
            .join(slices, on=["dataset", "pair_id"], how="left", maintain_order="left")
            for name in manifest.models
            for task in build_evaluation_tasks(plan, name)
        )
        yield paths.PREDICTIONS, to_parquet(pl.Schema({**PREDICTIONS_FILE, **slices.schema}), parts, metadata)


def _pivot_slices(plan: Plan) -> pl.DataFrame:
    """Return one string column per slice. Multiple values of a pair are joined by commas."""
    rows = plan.instances.filter(variant=MET).select("dataset", "pair_id", "slices").explode("slices").unnest("slices")
    name = pl.col("slice")
    rows = rows.drop_nulls().with_columns(
        slice=pl.when(name.is_in(PREDICTIONS_FILE.names())).then(name + " (slice)").otherwise(name)
    )
    joined = rows.group_by("dataset", "pair_id", "slice").agg(pl.col("value").str.join(", "))
    return joined.pivot("slice", index=["dataset", "pair_id"], values="value", sort_columns=True)

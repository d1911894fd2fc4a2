"""Implement the commands that run no model, for both the CLI and the Python API."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

import polars as pl

from metaphor.analysis.selection import Selection
from metaphor.analysis.surface import add_surface_features
from metaphor.config.sweep import Sweep
from metaphor.data.card import find_cards
from metaphor.data.instances import load_dataset
from metaphor.engines.registry import get_api_provider
from metaphor.engines.secrets import load_secrets
from metaphor.errors import ErrorCode, UserError
from metaphor.execution.cluster import Cluster
from metaphor.models import hub
from metaphor.pipeline import views
from metaphor.planning.resolver import ModelResolver
from metaphor.reporting.report_paths import build_report_pattern
from metaphor.runs import paths
from metaphor.runs.run_directory import RunDirectory
from metaphor.schema import INSTANCES_FILE, LIT
from metaphor.storage import store
from metaphor.tasks.model_tasks import group_all_tasks
from metaphor.tasks.paraphrase import add_paraphrases

if TYPE_CHECKING:
    from metaphor.reporting.writer import Report

log = logging.getLogger(__name__)


def generate_report(
    uri: str,
    models: Sequence[str] = (),
    prompts: Sequence[str] = (),
    datasets: Sequence[str] = (),
    out: str | None = None,
) -> Report:
    """Write the report of the run at `uri` to `out`. By default, the report of a selection goes to `selection/`."""
    source, selection = RunDirectory(uri), Selection(models, prompts, datasets)
    has_selection = bool(selection.get_selected_names())
    target = RunDirectory(out or store.join_uri(uri, "selection")) if out or has_selection else source
    if target.uri == source.uri and not has_selection:
        target = source
    elif target.is_run or target.store.exists(paths.PREDICTIONS):
        raise UserError(f"{target.uri} contains a run, whose own report would be lost. Choose another --out.")
    target.outputs.validate_no_foreign_files(build_report_pattern())
    invocations = source.plan.manifest.invocations.values()
    latest = max(invocations, key=lambda invocation: (invocation.started, invocation.seconds is not None), default=None)
    if latest and latest.seconds is None:
        log.warning("The run started at %s is in progress or was killed, so this report is partial.", latest.started)
    if not (report := views.write_report(source, views.read_views(source), selection, target)):
        raise UserError(f"{source.uri} has no {paths.PREDICTIONS}. `metaphor run --out {source.uri}` writes it.")
    return report


def get_status(uri: str) -> pl.DataFrame:
    """Count each model's completed, failed and pending requests in the run at `uri`, which may be in progress."""
    run_directory = RunDirectory(uri)
    run_directory.validate_is_run()
    views.warn_of_missing_responses(run_directory)
    paraphrases = add_paraphrases(run_directory.plan, run_directory.responses)
    has_error, is_pending = pl.col("error").is_not_null(), pl.col("error_code").eq_missing(ErrorCode.NOT_RUN.value)
    counts = [
        run_directory.responses.join_responses(tasks.build_requests())
        .update(paraphrases.parse_errors, on="request_id")
        .select(
            pl.lit(tasks.name), done=(~has_error).sum(), failed=(has_error & ~is_pending).sum(), left=is_pending.sum()
        )
        .row(0)
        for tasks in group_all_tasks(paraphrases.plan)
    ]
    return pl.DataFrame(counts, ["model", "done", "failed", "left"], orient="row")


def export_instances(datasets: Sequence[str], out: str | None, *, balanced: bool = False) -> pl.DataFrame:
    """Return every variant of `datasets`, or their `balanced` subset. Write them to `out` unless it is None."""
    target = None if out is None else RunDirectory(out)
    if target and target.is_run:
        raise UserError(f"{target.uri} is a run directory, which has its own instances. Choose another --out.")
    load_secrets()
    cards, files = find_cards(datasets), {}
    if target:
        target.outputs.validate_no_foreign_files(paths.INSTANCES)
        target.outputs.validate_input_paths(file.path for card in cards for file in card.files)
    if balanced:
        from metaphor.pipeline.balancing import build_balanced_subset  # SciPy's solvers are slow to import.

        instances, files[paths.HUB_CARD] = build_balanced_subset(cards)
    else:
        instances = pl.concat(pairs for card in cards for pairs in load_dataset(card).variants.values())
        instances = add_surface_features(instances).select(INSTANCES_FILE.names())
    if target:
        files[paths.INSTANCES] = store.to_parquet(INSTANCES_FILE, [instances])
        target.outputs.replace_files(files, paths.HUB_CARD)
    return instances


def download_sweep(sweep: Sweep) -> None:
    """Cache the data and weights of `sweep`, at the revisions recorded in its run directory."""
    load_secrets()
    for card in find_cards(sweep.datasets):
        load_dataset(card, sweep.variants or [LIT])
        log.info("%s: ready", card.name)
    manifest = RunDirectory(sweep.out).plan.manifest
    recorded_models = dict(manifest.get_auxiliary_models()) | manifest.models
    resolver = ModelResolver(manifest, Cluster())
    for _, entry in sweep.get_entries_with_roles():
        if not get_api_provider(entry):
            checkpoint, base = resolver.resolve_checkpoints(entry, recorded_models.get(entry.name))
            path = hub.fetch_checkpoint_files(checkpoint, base, weights=True, trust_remote_code=entry.trust_remote_code)
            log.info("%s: ready %s", entry.name, f"with {base.source}" if base else f"in {path}")

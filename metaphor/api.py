"""The public Python functions. Each returns a Polars frame."""

import logging
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import polars as pl

from metaphor.config.sweep import DEFAULT_RUN_DIRECTORY, Command, build_audit_sweep, build_sweep
from metaphor.config.validation import to_list
from metaphor.errors import UserError, make_unknown_name_error
from metaphor.pipeline import commands, editing
from metaphor.pipeline.runner import Runner
from metaphor.runs import paths
from metaphor.runtime.logging import configure_logging
from metaphor.schema import PREDICTIONS_FILE, SAMPLE_DATASET
from metaphor.storage.store import Store

if TYPE_CHECKING:
    from metaphor.reporting.writer import Report

log = logging.getLogger(__name__)

PathOrUri = str | os.PathLike[str]
Names = str | Sequence[str]


def run(sweep: PathOrUri | None = None, *, replace: bool = False, **settings: Any) -> pl.DataFrame:
    """Evaluate models and write the report. Requests with a stored response are skipped.

    Args:
        sweep: The path of a sweep file.
        replace: Whether to drop the recorded results of a model, prompt or pair whose definition has changed.
        **settings: Sweep keys, such as `models`, `datasets`, `prompts` and `out`. They override the sweep file.

    Returns:
        All predictions in the run directory. A failed request raises nothing; its row has an `error`.

    Raises:
        UserError: If a setting or an input file is invalid, or conflicts with the run directory.
    """
    return load(_run_sweep("run", sweep, replace, settings))


def paraphrase(sweep: PathOrUri | None = None, *, replace: bool = False, **settings: Any) -> pl.DataFrame:
    """Generate the variants in the `paraphrases` setting, without evaluating any model.

    Args:
        sweep: The path of a sweep file.
        replace: Whether to drop the recorded results of a variant or pair whose definition has changed.
        **settings: Sweep keys, such as `paraphrases`, `datasets` and `out`. They override the sweep file.

    Returns:
        The pairs of all generated variants in the run directory.

    Raises:
        UserError: If a setting or an input file is invalid, or conflicts with the run directory.
    """
    store = Store(_run_sweep("paraphrase", sweep, replace, settings))
    return pl.concat(store.read_table(path) for path in store.list_files("paraphrases", ".parquet"))


def audit(sweep: PathOrUri | None = None, *, replace: bool = False, **settings: Any) -> pl.DataFrame:
    """Flag defective paraphrases with the model in the `judge` setting, without evaluating any model.

    Args:
        sweep: The path of a sweep file.
        replace: Whether to drop the recorded results of a judge or pair whose definition has changed.
        **settings: Sweep keys, such as `judge`, `datasets`, `variants` and `out`. They override the sweep file.

    Returns:
        The flags of each audited pair in the run directory.

    Raises:
        UserError: If a setting or an input file is invalid, or conflicts with the run directory.
    """
    return load(_run_sweep("audit", sweep, replace, settings), "audit")


def report(
    run: PathOrUri = DEFAULT_RUN_DIRECTORY,
    *,
    models: Names = (),
    prompts: Names = (),
    datasets: Names = (),
    out: PathOrUri | None = None,
) -> pl.DataFrame:
    """Analyze a run's predictions, and write its tables, figures and `report.html`.

    Args:
        run: The path or URI of the run directory.
        models: The models to include, in order. By default, all.
        prompts: The prompts to include. By default, all.
        datasets: The datasets to include. By default, all.
        out: The output directory. By default, `run`, or its subdirectory `selection` if any names are given.

    Returns:
        The `accuracy` table. Use `load` for the other tables.

    Raises:
        UserError: If `run` has no predictions, a name is unknown, or `out` contains another run.
    """
    with configure_logging():
        run_report = commands.generate_report(
            os.fspath(run), to_list(models), to_list(prompts), to_list(datasets), os.fspath(out) if out else None
        )
    run_report.raise_for_errors()
    return run_report.study.adjusted_accuracy


def merge(runs: PathOrUri | Sequence[PathOrUri], *more: PathOrUri, out: PathOrUri) -> pl.DataFrame:
    """Copy the results of several run directories into one, and write its report.

    Args:
        runs: The path or URI of each source run directory.
        *more: Additional source run directories.
        out: The destination run directory, new or existing.

    Returns:
        All predictions in `out`.

    Raises:
        UserError: If a source is not a run directory, or the runs define the same name differently.
    """
    with configure_logging():
        run_report = editing.merge_runs([os.fspath(uri) for uri in (*to_list(runs), *more)], os.fspath(out))
        return _load_predictions(out, run_report)


def drop(run: PathOrUri, *, models: Names = (), prompts: Names = (), datasets: Names = ()) -> pl.DataFrame:
    """Remove the results that match all the given filters from the tables. Their responses remain stored.

    Args:
        run: The path or URI of the run directory.
        models: The model names to match.
        prompts: The prompt names to match.
        datasets: The dataset names to match.

    Returns:
        The remaining predictions.

    Raises:
        UserError: If `run` is not a run directory, no filter is given, or no results match.
    """
    with configure_logging():
        run_report = editing.drop_results(os.fspath(run), to_list(models), to_list(prompts), to_list(datasets))
        return _load_predictions(run, run_report)


def rename(run: PathOrUri, old: str, new: str) -> pl.DataFrame:
    """Rename a model, prompt, dataset or generated variant.

    Args:
        run: The path or URI of the run directory.
        old: The current name.
        new: The new name.

    Returns:
        All predictions in the run directory.

    Raises:
        UserError: If `run` is not a run directory, `old` is unknown, or `new` is invalid or in use.
    """
    with configure_logging():
        return _load_predictions(run, editing.rename_definition(os.fspath(run), old, new))


def load(run: PathOrUri = DEFAULT_RUN_DIRECTORY, table: str = "predictions") -> pl.DataFrame:
    """Read a stored table without modifying the run directory.

    Args:
        run: The path or URI of the run directory.
        table: `predictions`, `instances`, `audit`, `paraphrases/NAME`, `rewrites/NAME`, or a report table such as
            `flips`.

    Returns:
        The table's rows.

    Raises:
        UserError: If `run` contains no results, or no table named `table`.
    """
    store = Store(os.fspath(run))
    files = [path for path in (paths.PREDICTIONS, paths.INSTANCES, paths.AUDIT) if store.exists(path)]
    for directory in ("tables", "paraphrases", "rewrites"):
        files += store.list_files(directory, ".parquet")
    table_paths = {path.removeprefix("tables/").removesuffix(".parquet"): path for path in files}
    if not table_paths:
        raise UserError(f"{store.uri} is not a run directory, or contains no results yet.")
    if table not in table_paths:
        raise make_unknown_name_error(f"table in {store.uri} named", table, table_paths)
    return store.read_table(table_paths[table])


def load_data(
    datasets: Names = SAMPLE_DATASET, *, balanced: bool = False, out: PathOrUri | None = None
) -> pl.DataFrame:
    """Read datasets without running a model, as `metaphor data` does.

    Args:
        datasets: Built-in names, collections, data files or dataset cards.
        balanced: Whether to keep only a subset of the `met` pairs in which overlap and length do not predict the label.
        out: A directory for `instances.parquet` and, if `balanced`, a Hugging Face dataset card. By default, nothing
            is written.

    Returns:
        One row per pair and variant, with the columns of `instances.parquet`.

    Raises:
        UserError: If a dataset is invalid or cannot be balanced, or `out` is a run directory or has conflicting files.
    """
    names = [os.fspath(name) for name in to_list(datasets)] or [SAMPLE_DATASET]
    with configure_logging():
        return commands.export_instances(names, os.fspath(out) if out else None, balanced=balanced)


def _run_sweep(command: Command, sweep_file: PathOrUri | None, replace: bool, settings: dict[str, Any]) -> str:
    """Run `command`, and return the URI of its run directory."""
    sweep = build_audit_sweep(sweep_file, settings) if command == "audit" else build_sweep(sweep_file, settings)
    with configure_logging():
        result = Runner(sweep, command, replace=replace).run()
        if result.failed_count:
            log.warning("%s requests failed. The other responses are saved.", f"{result.failed_count:,}")
    if result.report:
        result.report.raise_for_errors()
    return sweep.out


def _load_predictions(run: PathOrUri, run_report: Report | None) -> pl.DataFrame:
    if run_report is None:
        return PREDICTIONS_FILE.to_frame()
    run_report.raise_for_errors()
    return load(run)

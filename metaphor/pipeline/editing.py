"""Merge run directories, and drop or rename their results. No command here loads a model or deletes a response."""

from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING

from metaphor.config.sweep import ParaphraseEntry
from metaphor.config.validation import validate_settings
from metaphor.data.card import COLLECTIONS, get_built_in_card_paths
from metaphor.errors import UserError, make_unknown_name_error
from metaphor.pipeline import views
from metaphor.planning.merging import plan_merge
from metaphor.reporting import review_file
from metaphor.runs import outputs
from metaphor.runs.records import Change, Drop, Rename
from metaphor.runs.run_directory import RunDirectory
from metaphor.schema import AVERAGE, CLASSIFIER, POOLED
from metaphor.tasks.prompts.catalog import load_paper_prompts

if TYPE_CHECKING:
    from metaphor.reporting.writer import Report


def merge_runs(uris: Sequence[str], out: str) -> Report | None:
    """Copy the results of the run directories at `uris` into `out`. If they conflict, nothing is written."""
    target, sources = RunDirectory(out), [_open_run(uri) for uri in uris]
    variants = [name for source in sources for name in source.plan.manifest.get_variant_kinds()]
    views.validate_output_paths(target, variants)
    plans = plan_merge(target, sources)
    review_entries = review_file.merge_entries([target.store, *(source.store for source in sources)])
    for source in sources:
        views.warn_of_missing_responses(source)
    target.responses.copy_from(*(source.responses for source in sources))
    views.validate_responses(target)  # The copies may have restored the target's missing files.
    if review_entries.height:
        review_file.save_entries(target.store, review_entries)
    return _apply_changes(target, *plans)


def drop_results(uri: str, models: Sequence[str], prompts: Sequence[str], datasets: Sequence[str]) -> Report | None:
    """Remove from the views the results that match every non-empty filter: `models`, `prompts` and `datasets`."""
    if not (models or prompts or datasets):
        raise UserError("Specify what to drop with --model, --prompt or --dataset.")
    run_directory = _open_run(uri)
    recorded_names = _get_names_by_kind(run_directory)
    expanded_datasets = [
        member
        for name in datasets
        for member in COLLECTIONS.get(name, [name])
        if member in recorded_names["dataset"] or member == name
    ]
    for kind, names in {"model": models, "prompt": prompts, "dataset": expanded_datasets or datasets}.items():
        for name in set(names) - set(recorded_names[kind]):
            raise make_unknown_name_error(f"{kind} in {run_directory.uri} named", name, recorded_names[kind])
    change = Drop(models=tuple(models), prompts=tuple(prompts), datasets=tuple(expanded_datasets))
    if not any(map(change.is_match, run_directory.plan.manifest.get_work_items())):
        raise UserError(f"{run_directory.uri} has no results that match all of those options.")
    views.validate_responses(run_directory)
    return _apply_changes(run_directory, change)


def rename_definition(uri: str, old: str, new: str) -> Report | None:
    """Rename the model, prompt, dataset or generated variant `old` to `new`."""
    run_directory, new = _open_run(uri), new.strip()
    recorded_names = _get_names_by_kind(run_directory)
    kinds = [kind for kind, names in recorded_names.items() if old in names]
    if not kinds:
        description = f"model, prompt, dataset or generated variant in {run_directory.uri} named"
        raise make_unknown_name_error(description, old, chain(*recorded_names.values()))
    if len(kinds) > 1:
        raise UserError(f'Cannot rename "{old}": it is ambiguous, because it names both a {kinds[0]} and a {kinds[1]}.')
    _validate_new_name(run_directory, kinds[0], old, new)
    views.validate_responses(run_directory)
    return _apply_changes(run_directory, Rename(kind=kinds[0], old=old, new=new))


def _validate_new_name(run_directory: RunDirectory, kind: str, old: str, new: str) -> None:
    manifest = run_directory.plan.manifest
    all_variants = [item.variant for item in manifest.get_work_items()]
    used_names = all_variants if kind == "variant" else _get_names_by_kind(run_directory)[kind]
    reserved_names = {
        "prompt": [*load_paper_prompts(), CLASSIFIER],
        "dataset": [*get_built_in_card_paths(), *COLLECTIONS, POOLED, AVERAGE],
    }
    if not new or not new.isprintable():
        raise UserError("The new name must be one non-empty line of printable text.")
    if new in used_names or (kind == "variant" and new.casefold() in map(str.casefold, set(used_names) - {old})):
        raise UserError(f'{run_directory.uri} already has a {kind} named "{new}". Drop or rename that one first.')
    if (kind, old) == ("prompt", CLASSIFIER):
        raise UserError(f'The prompt name "{CLASSIFIER}" is reserved for classifiers and cannot be renamed.')
    if new in reserved_names.get(kind, ()) and manifest.renamed.get(kind, {}).get(new) != old:
        raise UserError(f'The name "{new}" is built in. Choose another.')
    if kind == "variant":
        validate_settings(ParaphraseEntry, {"name": new, "model": "any"})
        run_directory.outputs.validate_no_foreign_files(*outputs.get_variant_patterns([new]))


def _open_run(uri: str) -> RunDirectory:
    run_directory = RunDirectory(uri)
    run_directory.validate_is_run()
    return run_directory


def _get_names_by_kind(run_directory: RunDirectory) -> dict[str, list[str]]:
    manifest = run_directory.plan.manifest
    return {
        "model": [*manifest.models],
        "prompt": [*manifest.prompts],
        "dataset": [*manifest.datasets],
        "variant": [*manifest.get_variant_kinds()],
    }


def _apply_changes(run_directory: RunDirectory, *changes: Change) -> Report | None:
    views.validate_output_paths(run_directory)
    for change in changes:
        run_directory.add_record(change)
    return views.write_report(run_directory, views.write_views(run_directory))

"""Reject a plan that conflicts with the run directory's records."""

import logging
from collections.abc import Mapping
from dataclasses import replace

import polars as pl

from metaphor.errors import UserError
from metaphor.planning.edits import format_edits
from metaphor.runs.manifest import diff_definitions
from metaphor.runs.plan import Plan
from metaphor.runs.run_directory import RunDirectory
from metaphor.tasks.model_tasks import group_all_tasks
from metaphor.tasks.paraphrase import ParaphraseTask, add_paraphrases, find_inherited_paraphrasings

log = logging.getLogger(__name__)


def validate_no_edits(edits: Mapping[str, pl.DataFrame], run_directory: RunDirectory) -> None:
    """Reject `edits`, the evaluated pairs of each dataset that have since changed."""
    if details := "".join(f'\n  dataset "{name}":{format_edits(rows)}' for name, rows in edits.items() if rows.height):
        raise UserError(
            f"{run_directory.uri} contains results for pairs that have changed:{details}\n"
            "To accept the changes, add --replace: only these pairs are run again, and all other results stay. To "
            "keep both versions, use another --out."
        )


def validate_no_redefinitions(plan: Plan, run_directory: RunDirectory) -> None:
    """Reject a `plan` that redefines a name that has results."""
    changes = diff_definitions(run_directory.plan.manifest.get_definitions(), plan.manifest.get_definitions())
    details = "".join(
        f'\n  {kind} "{name}": {difference}'
        for (kind, name), difference in changes.items()
        if _has_results(run_directory, kind, name)
    )
    if details:
        raise UserError(
            f"{run_directory.uri} contains results under a name whose definition has changed:{details}\n"
            "Keep both with another --out, or with another name: in a sweep file, an entry such as "
            "`{model: MODEL, name: MY-NAME}` has results of its own. To drop the old results, add --replace."
        )


def validate_no_concurrent_redefinitions(plan: Plan, run_directory: RunDirectory) -> None:
    """Raise `UserError` if a concurrent run has redefined a name in `plan`."""
    changes = diff_definitions(plan.manifest.get_definitions(), run_directory.plan.manifest.get_definitions())
    for (kind, name), difference in changes.items():
        raise UserError(
            f'A concurrent run has redefined the {kind} name "{name}" ({difference}), and the tables show its '
            "definition. This run's responses are stored: run it again with another name to add them."
        )


def validate_paraphrases_complete(plan: Plan, run_directory: RunDirectory) -> None:
    """Reject a `plan` that evaluates or judges an incomplete generated variant without completing it."""
    for work_item in find_inherited_paraphrasings(plan, run_directory.plan):
        task = ParaphraseTask.from_work_item(plan, work_item)
        sentences, name = task.build_results(run_directory.responses), f"{work_item.variant} of {work_item.dataset}"
        errors = sentences["error"].drop_nulls()
        if pending_count := sentences["is_pending"].sum():
            raise UserError(
                f"The variant {name} has {pending_count:,} pending sentences. Run its `metaphor paraphrase` again."
            )
        if not task.build_pairs(sentences).height:
            cause = errors[0] if len(errors) else "none has a sentence to paraphrase"
            raise UserError(f"The variant {name} has no pairs: {cause}.")
        if len(errors):
            log.warning("%s: %s sentences have no paraphrase, so their pairs are excluded.", name, f"{len(errors):,}")


def _has_results(run_directory: RunDirectory, kind: str, name: str) -> bool:
    """Return whether any stored response depends on `name`. A model that failed to load has none."""
    if kind == "prompt":
        return True
    plan = add_paraphrases(run_directory.plan, run_directory.responses).plan
    dependent_items = (
        work_item for work_item in plan.manifest.get_work_items() if (kind, name) in work_item.get_dependencies()
    )
    dependent_tasks = group_all_tasks(replace(plan, manifest=plan.manifest.replace_work_items(dependent_items)))
    return any(
        run_directory.responses.join_responses(tasks.build_requests())["answer"].count() for tasks in dependent_tasks
    )

"""Group a plan's tasks by model, so that each model is loaded once per role."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import polars as pl

from metaphor.config.sweep import ModelRole
from metaphor.engines.protocol import Request
from metaphor.models.definitions import Model
from metaphor.runs.manifest import Audit, Paraphrasing
from metaphor.runs.plan import Plan
from metaphor.schema import REQUESTS
from metaphor.tasks.evaluate import build_evaluation_tasks
from metaphor.tasks.judge import build_judge_tasks
from metaphor.tasks.paraphrase import ParaphraseTask
from metaphor.tasks.task import Task


@dataclass(frozen=True)
class ModelTasks:
    """The tasks that run on one loaded model."""

    name: str  # The display name in progress output and `metaphor status`.
    role: ModelRole
    entry_name: str  # The name of the model's entry in the sweep.
    model: Model
    tasks: Sequence[Task]

    def build_request_templates(self) -> dict[str, Request]:
        return {task.prompt_name: task.build_request_template() for task in self.tasks}

    def build_requests(self) -> pl.DataFrame:
        """Return the distinct requests, sorted so that those with a shared prefix are adjacent."""
        columns = [pl.lit(self.name).alias(name) if name == "model" else name for name in REQUESTS]
        rows = pl.concat(
            task.build_requests().select(*columns, expected_tokens=task.estimate_output_tokens().cast(pl.Int32))
            for task in self.tasks
        )
        return rows.filter(pl.col("request_id").is_first_distinct()).sort("prompt", "text", "seed")


def group_paraphrase_tasks(plan: Plan) -> Iterator[ModelTasks]:
    """Yield the paraphrase tasks of `plan`. They run first, because the other tasks use their results."""
    for name, work_items in _group_by_model(plan.manifest.paraphrasings, "paraphrasing").items():
        tasks = [ParaphraseTask.from_work_item(plan, work_item) for work_item in work_items]
        yield ModelTasks(name, "paraphrasing", work_items[0].model_name, work_items[0].model, tasks)


def group_evaluation_tasks(plan: Plan) -> Iterator[ModelTasks]:
    """Yield the evaluation tasks of `plan`, followed by its judge tasks."""
    for name, model in plan.manifest.models.items():
        if evaluation_tasks := list(build_evaluation_tasks(plan, name)):
            yield ModelTasks(name, "evaluating", name, model, evaluation_tasks)
    for name, work_items in _group_by_model(plan.manifest.audits, "judging").items():
        tasks = [task for work_item in work_items for task in build_judge_tasks(plan, work_item)]
        yield ModelTasks(name, "judging", work_items[0].model_name, work_items[0].model, tasks)


def group_all_tasks(plan: Plan) -> Iterator[ModelTasks]:
    yield from group_paraphrase_tasks(plan)
    yield from group_evaluation_tasks(plan)


def _group_by_model[WorkItem: (Audit, Paraphrasing)](
    work_items: Sequence[WorkItem], role: ModelRole
) -> dict[str, list[WorkItem]]:
    """Group the `work_items` that have the same model and settings, keyed by the shortest unique display name."""
    groups: dict[str, list[WorkItem]] = {}
    for work_item in work_items:
        suffixes = ("", f" {work_item.variant}", f" {work_item.get_label()}")
        names = (f"{work_item.model_name} ({role}{suffix})" for suffix in suffixes)
        name = next(name for name in names if groups.get(name, [work_item])[0].model == work_item.model)
        groups.setdefault(name, []).append(work_item)
    return groups

"""Request an entailment label for each pair, and convert the responses to predictions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import polars as pl

from metaphor.engines.protocol import PAIR_SEPARATOR, Request, ScoringRequest
from metaphor.errors import UserError
from metaphor.models.definitions import COMPUTATION_CORRECTIONS, NO_GENERATION_SETTINGS, LocalModel, Prompt
from metaphor.runs.identity import compute_request_ids
from metaphor.runs.manifest import Cell
from metaphor.runs.plan import Plan
from metaphor.runs.responses import ResponseStore
from metaphor.schema import PREDICTIONS
from metaphor.tasks.labels import LabelTask

CLASSIFIER_PROMPT = Prompt(
    layout=f"{{premise}}{PAIR_SEPARATOR}{{hypothesis}}", entailment_word="entailment", other_word="other"
)


@dataclass(frozen=True)
class EvaluateTask(LabelTask):
    cells: Sequence[Cell]

    def build_inputs(self) -> pl.DataFrame:
        return self.plan.select_instances(self.cells)

    def build_results(self, responses: ResponseStore) -> pl.DataFrame:
        """Build the task's rows of `predictions.parquet` from `responses`."""
        rows = self.predict_labels(responses, self.model.parser)
        correct = pl.col("prediction") == pl.col("gold")
        return rows.with_columns(model=pl.lit(self.cells[0].model), correct=correct).select(PREDICTIONS.names())


@dataclass(frozen=True)
class ClassifyTask(EvaluateTask):
    """The evaluation of an NLI classifier, which scores its classes instead of generating text."""

    model: LocalModel

    def build_request_template(self) -> Request:
        entailment_class = find_entailment_class(self.model)
        other_classes = (name for name in self.model.config.classes if name != entailment_class)
        return ScoringRequest("", "", continuations=(entailment_class, *other_classes))

    def join_responses(self, responses: ResponseStore) -> pl.DataFrame:
        """Map each predicted class to the prompt's label words, so that `neutral` becomes `other, neutral`."""
        answers_by_class = {
            name: self.prompt.entailment_word if _is_entailment_class(name) else f"{self.prompt.other_word}, {name}"
            for name in self.model.config.classes
        }
        return super().join_responses(responses).with_columns(pl.col("answer").replace(answers_by_class))


@dataclass(frozen=True)
class ContinuationTask(EvaluateTask):
    """A score for each pair, without a label: the increase in the hypothesis's log probability given the premise.

    Each pair has two requests: the hypothesis after the premise and the connective, and after the connective alone.
    """

    def build_request_template(self) -> Request:
        return ScoringRequest("", "", raw=True)

    def estimate_output_tokens(self) -> pl.Expr:
        return pl.lit(0)

    def render_inputs(self) -> pl.DataFrame:
        unconditional_text = pl.concat_str(pl.lit(f"{self.prompt.connective}{PAIR_SEPARATOR} "), "hypothesis")
        rows = super().render_inputs()
        return pl.concat([rows, rows.with_columns(text=unconditional_text)])

    def compute_request_ids(self, texts: pl.Series) -> pl.Series:
        """Hash `texts` without the chat format and generation settings, which do not affect these requests."""
        corrections = tuple(name for name in self.model.corrections if name in COMPUTATION_CORRECTIONS)
        overrides = {"format": "raw", "template_options": {}, "corrections": corrections, "scoring": "likelihood"}
        model = self.model.model_copy(update=NO_GENERATION_SETTINGS | overrides)
        return compute_request_ids(model, self.prompt, 0, texts)

    def build_results(self, responses: ResponseStore) -> pl.DataFrame:
        rows = self.join_responses(responses)
        conditional, unconditional = rows.head(rows.height // 2), rows.tail(rows.height // 2)
        error = conditional["error"].fill_null(unconditional["error"])
        return conditional.with_columns(
            *(pl.lit(None, PREDICTIONS[name]).alias(name) for name in ("answer", "prediction", "correct")),
            model=pl.lit(self.cells[0].model),
            error=error,
            error_code=conditional["error_code"].fill_null(unconditional["error_code"]),
            score=pl.when(error.is_null()).then(conditional["score"] - unconditional["score"]),
        ).select(PREDICTIONS.names())


def build_evaluation_tasks(plan: Plan, model_name: str) -> Iterator[EvaluateTask]:
    """Yield a task for each prompt and seed with which `plan` evaluates `model_name`."""
    cell_groups: dict[tuple[str, int], list[Cell]] = {}
    for cell in plan.manifest.cells:
        if cell.model == model_name:
            cell_groups.setdefault((cell.prompt, cell.seed), []).append(cell)
    model = plan.manifest.models[model_name]
    label_task_class: type[EvaluateTask] = ClassifyTask if model.is_classifier else EvaluateTask
    for (prompt_name, seed), cells in cell_groups.items():
        prompt = plan.manifest.prompts[prompt_name]
        task_class = label_task_class if prompt.connective is None else ContinuationTask
        yield task_class(plan, model, prompt_name, prompt, seed, cells)


def find_entailment_class(model: LocalModel) -> str:
    """Return the name of the entailment class of `model`. Its index differs between classifiers."""
    if class_name := next(filter(_is_entailment_class, model.config.classes), None):
        return class_name
    raise UserError(
        f"{model.source} cannot be evaluated: none of its classes ({', '.join(model.config.classes)}) is named "
        '"entailment". Name them under id2label in its config.json.'
    )


def _is_entailment_class(name: str) -> bool:
    return name.lower() in ("entailment", "entailed", "entails")

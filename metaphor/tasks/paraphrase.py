"""Request a paraphrase of each sentence, and build a dataset variant from the responses."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Self

import polars as pl

from metaphor.config.sweep import ParaphraseKind, Side
from metaphor.runs.manifest import Paraphrasing
from metaphor.runs.plan import Plan, sort_instances
from metaphor.runs.responses import ResponseStore
from metaphor.schema import INSTANCES, REWRITES, SIDES
from metaphor.tasks.parsing.labels import strip_thinking
from metaphor.tasks.parsing.paraphrases import extract_paraphrase
from metaphor.tasks.task import Task

TRUNCATED_ERROR = "the response was truncated; increase max_tokens"


@dataclass(frozen=True)
class ParaphraseTask(Task):
    work_item: Paraphrasing

    @classmethod
    def from_work_item(cls, plan: Plan, work_item: Paraphrasing) -> Self:
        return cls(plan, work_item.model, work_item.get_label(), work_item.prompt, work_item.seed, work_item)

    def build_inputs(self) -> pl.DataFrame:
        """Return the distinct sentences to paraphrase."""
        pairs, kind = self.plan.select_originals(self.work_item), self.work_item.kind
        return pl.concat(
            pairs.filter(is_paraphrased(side, kind, self.work_item.side)).select(sentence=side) for side in SIDES
        ).unique(maintain_order=True)

    def estimate_output_tokens(self) -> pl.Expr:
        """Estimate a paraphrase's length from its sentence, unless the model generates reasoning first."""
        if self.model.thinks:
            return super().estimate_output_tokens()
        return (pl.col("sentence").str.len_bytes() // 4 + 8).clip(upper_bound=self.model.max_tokens)

    def build_results(self, responses: ResponseStore) -> pl.DataFrame:
        """Return each sentence with its `paraphrase` or `error`. `is_pending` marks requests not yet run."""
        rows = self.join_responses(responses)
        parser_inputs = rows.select(
            strip_thinking(pl.col("answer"), pl.col("in_thought")),
            "sentence",
            error=pl.coalesce("error", pl.when("cut_off").then(pl.lit(TRUNCATED_ERROR))),
        )
        parsed_rows = [
            (None, error) if error else extract_paraphrase(response, sentence, self.prompt.layout)
            for response, sentence, error in parser_inputs.iter_rows()
        ]
        paraphrases = pl.DataFrame(parsed_rows, {"paraphrase": pl.String, "error": pl.String}, orient="row")
        is_pending = pl.col("answer").is_null() & ~pl.col("reached_model").fill_null(False)
        rows = rows.with_columns(*paraphrases, dataset=pl.lit(self.work_item.dataset), reply="answer")
        return rows.select(*REWRITES, is_pending=is_pending)

    def build_pairs(self, sentences: pl.DataFrame) -> pl.DataFrame:
        """Build the variant from `sentences`, omitting pairs with no side to paraphrase or with a failed paraphrase."""
        masks = {side: is_paraphrased(side, self.work_item.kind, self.work_item.side) for side in SIDES}
        replacements = {
            side: pl.col(side).replace_strict(sentences["sentence"], sentences["paraphrase"], default=None)
            for side in SIDES
        }
        return (
            self.plan.select_originals(self.work_item)
            .filter(pl.any_horizontal(masks.values()))
            .with_columns(pl.when(masks[side]).then(replacements[side]).otherwise(side).alias(side) for side in SIDES)
            .with_columns(variant=pl.lit(self.work_item.variant))
            .drop_nulls(SIDES)
            .cast(INSTANCES)
        )


@dataclass(frozen=True)
class ParaphraseProgress:
    """The state of a plan's paraphrase requests."""

    plan: Plan  # Includes the pairs of its generated variants.
    pending_count: int  # Sentences run in sorted order, so a partial result is not a random sample.
    parse_errors: pl.DataFrame  # The `request_id` and `error` of each response that contains no paraphrase.


def find_inherited_paraphrasings(plan: Plan, recorded_plan: Plan) -> Iterator[Paraphrasing]:
    """Yield the variants of `recorded_plan` that `plan` uses but does not generate, each with its largest sample."""
    work_items = sorted(plan.manifest.get_work_items(), key=attrgetter("size"))
    largest_samples = {work_item.get_label(): work_item.sample for work_item in work_items}
    generated_labels = {work_item.get_label() for work_item in plan.manifest.paraphrasings}
    for work_item in recorded_plan.manifest.paraphrasings:
        if work_item.get_label() in largest_samples.keys() - generated_labels:
            yield work_item.model_copy(update={"sample": largest_samples[work_item.get_label()]})


def add_paraphrases(plan: Plan, responses: ResponseStore, inherited: Iterable[Paraphrasing] = ()) -> ParaphraseProgress:
    """Add to `plan` the pairs of the variants that it generates, and of the `inherited` variants."""
    instances, pending_count, failed_rewrites = plan.instances, 0, [REWRITES.to_frame()]
    for work_item in (*plan.manifest.paraphrasings, *inherited):
        task = ParaphraseTask.from_work_item(plan, work_item)
        sentences = task.build_results(responses)
        instances = sort_instances(pl.concat([instances, task.build_pairs(sentences)]))
        if work_item in plan.manifest.paraphrasings:
            pending_count += int(sentences["is_pending"].sum())
            failed_rewrites.append(sentences.drop("is_pending").drop_nulls(["reply", "error"]))
    parse_errors = pl.concat(failed_rewrites)["request_id", "error"].unique("request_id")
    return ParaphraseProgress(replace(plan, instances=instances), pending_count, parse_errors)


def is_paraphrased(side: str, kind: ParaphraseKind, default_side: Side | None) -> pl.Expr:
    """Return whether `side` is paraphrased, or null if both `metaphor_in` and `default_side` are null."""
    has_metaphor = pl.col("metaphor_in").fill_null(pl.lit(default_side, pl.String)).is_in([side, "both"])
    return (~has_metaphor if kind == "other-side" else has_metaphor).alias(side)


def select_paraphrased_sides(pairs: pl.DataFrame, kind: ParaphraseKind, default_side: Side | None) -> pl.DataFrame:
    return pairs.select(is_paraphrased(side, kind, default_side) for side in SIDES)

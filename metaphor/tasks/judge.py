"""Request a judgment of each paraphrased sentence, and convert the responses to audit flags.

The judge's input excludes the pair's other sentence and its label. Otherwise the audit would select the pairs that
models find easy.
"""

from dataclasses import dataclass

import polars as pl

from metaphor.data.overlap import compute_overlap
from metaphor.runs.manifest import Audit
from metaphor.runs.plan import Plan
from metaphor.runs.responses import ResponseStore
from metaphor.schema import AUDIT, ENTAILMENT, SIDES, UNPARSED
from metaphor.tasks.labels import LabelTask
from metaphor.tasks.paraphrase import is_paraphrased


@dataclass(frozen=True)
class JudgeTask(LabelTask):
    """The requests for one audit flag. `prompt_name` is the flag, and the prompt's `entailment_word` sets it."""

    work_item: Audit

    def build_inputs(self) -> pl.DataFrame:
        """Return a row for each sentence whose words differ from the original's."""
        pairs = _join_originals(self.plan, self.work_item)
        return pl.concat(
            pairs.filter(~_has_original_words(side)).select("pair_id", sentence=f"{side}_met", paraphrase=side)
            for side in SIDES
        )

    def build_results(self, responses: ResponseStore) -> pl.DataFrame:
        """Return each pair's flag, which is null if it depends on a missing or unparsed response."""
        prediction = pl.col("prediction")
        flag = pl.when(prediction != UNPARSED).then(prediction == ENTAILMENT).any(ignore_nulls=False)
        return self.predict_labels(responses, "default").group_by("pair_id").agg(flag.alias(self.prompt_name))


def build_judge_tasks(plan: Plan, work_item: Audit) -> list[JudgeTask]:
    return [
        JudgeTask(plan, work_item.model, flag_name, prompt, 0, work_item)
        for flag_name, prompt in work_item.prompts.items()
    ]


def build_audit_rows(plan: Plan, work_item: Audit, responses: ResponseStore) -> pl.DataFrame:
    """Build the `audit.parquet` rows of `work_item`. `passes` is null if it depends on a null flag."""
    pairs = _join_originals(plan, work_item)
    for task in build_judge_tasks(plan, work_item):
        pairs = pairs.join(task.build_results(responses), on="pair_id", how="left", maintain_order="left")
    kind = plan.manifest.get_variant_kinds().get(work_item.variant, "literal")
    default_side = next(
        (item.side for item in plan.manifest.paraphrasings if item.get_key() == work_item.get_key()), None
    )
    # A pair is `unchanged` if any side that should have been paraphrased has its original words.
    unchanged_sides = [
        is_paraphrased(side, kind, default_side).fill_null(False) & _has_original_words(side) for side in SIDES
    ]
    original_overlap = compute_overlap(pairs["premise_met"], pairs["hypothesis_met"])
    is_metaphorical = pl.col("still_metaphorical")
    has_expected_kind = is_metaphorical if kind == "keep-metaphor" else ~is_metaphorical
    return (
        pairs.with_columns(
            judge=pl.lit(work_item.model_name),
            overlap_decrease=compute_overlap(pairs["premise"], pairs["hypothesis"]) < original_overlap,
            unchanged=pl.all_horizontal(map(_has_original_words, SIDES)) | pl.any_horizontal(unchanged_sides),
        )
        .with_columns(passes=~pl.col("unchanged") & ~pl.col("label_shift") & has_expected_kind)
        .select(AUDIT.names())
    )


def _join_originals(plan: Plan, work_item: Audit) -> pl.DataFrame:
    originals = plan.select_originals(work_item).select("pair_id", pl.col(SIDES).name.suffix("_met"))
    return plan.select_instances([work_item]).join(originals, on="pair_id", maintain_order="left")


def _has_original_words(side: str) -> pl.Expr:
    original, paraphrase = (
        pl.col(name).str.to_lowercase().str.replace_all(r"\W+", "") for name in (f"{side}_met", side)
    )
    return original == paraphrase

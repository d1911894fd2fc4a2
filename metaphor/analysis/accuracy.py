"""Accuracy, its averages, and counts of failed and unparsed rows."""

import polars as pl

from metaphor.analysis.intervals import average_over_datasets, estimate_proportion
from metaphor.analysis.label_order import exclude_swapped_prompts
from metaphor.analysis.marks import IS_CONSTANT, MAX_UNPARSED_RATE, MERGED_MARKS
from metaphor.analysis.pairs import CELL, IS_ANSWERED, IS_PROBE, MET_AND_LIT, exclude_demo_dataset, exclude_probes
from metaphor.errors import PERMANENT_ERROR_CODES, ErrorCode
from metaphor.schema import ENTAILMENT, LIT, MET, NOT_ENTAILMENT, PAIR_COLUMNS, UNPARSED

# True for a cell whose prompt yields a score and no label, such as `continuation`.
IS_SCORE_ONLY = pl.col("accuracy").is_null() & (pl.col("n") > 0)


def compute_accuracy(pairs: pl.DataFrame) -> pl.DataFrame:
    """Compute each cell's `accuracy` and argmax accuracy (`likelier`).

    `n` counts the answered pairs and `errors` the excluded rows. `constant_label` is null unless the cell is a constant
    predictor's.
    """
    is_mostly_entailed = 2 * pl.sum("predicts_entailment") > (1 - pl.col("unk")).sum()
    label = pl.when(is_mostly_entailed).then(pl.lit(ENTAILMENT)).otherwise(pl.lit(NOT_ENTAILMENT))
    cells = pairs.group_by(CELL, maintain_order=True).agg(
        pl.first("marks"),
        likelier_marks=pl.first("score_marks"),
        constant_label=label,
        n=IS_ANSWERED.sum().cast(pl.Int64),
        unk_rate=pl.col("unk").mean(),
        errors=pl.col("errors").sum(),
        cut_off_rate=pl.col("cut_off").mean(),
        other_unk_rate=(pl.col("unk") - pl.col("cut_off")).mean(),
        lost_text_pairs=(pl.col("lost_text") > 0).sum().cast(pl.Int64),
    )
    unmarked = pairs.drop("marks")
    accuracy = estimate_proportion(unmarked, CELL, pl.col("correct"), "accuracy")
    argmax = estimate_proportion(unmarked, CELL, pl.col("likelier"), "likelier")
    for table in (accuracy, argmax.rename({"ci_low": "likelier_low", "ci_high": "likelier_high"})):
        cells = cells.join(table.drop("n"), on=CELL, how="left", maintain_order="left")
    return cells.select(
        *(*CELL, "n", "accuracy", "ci_low", "ci_high", "likelier", "likelier_low", "likelier_high"),
        *("unk_rate", "errors", "cut_off_rate", "other_unk_rate", "lost_text_pairs", "marks", "likelier_marks"),
        constant_label=pl.when(IS_CONSTANT).then("constant_label"),
    )


def add_pairwise_accuracy(accuracy: pl.DataFrame, pairwise: pl.DataFrame, sentences: pl.DataFrame) -> pl.DataFrame:
    """Add each cell's pairwise accuracy (`choice`) on its dataset's main side to `accuracy`."""
    main_side = pairwise.join(sentences.filter("main"), on=["dataset", "shared"], how="semi")
    columns = main_side.select(
        *CELL,
        shared=pl.when(pl.col("accuracy").is_not_null()).then("shared"),
        choice="accuracy",
        choice_low="ci_low",
        choice_high="ci_high",
        contrasts="n",
        choice_marks="marks",
    )
    return accuracy.join(columns, on=CELL, how="left", maintain_order="left").with_columns(
        pl.col("contrasts").fill_null(0), pl.col("choice_marks").fill_null(pl.col("likelier_marks"))
    )


def add_adjusted_accuracy(accuracy: pl.DataFrame, calibrated: pl.DataFrame, matched: pl.DataFrame) -> pl.DataFrame:
    """Add each cell's `calibrated` and `matched` accuracy to `accuracy`."""
    for table in (calibrated, matched):
        accuracy = accuracy.join(table, on=CELL, how="left", maintain_order="left")
    return accuracy.with_columns(calibrated_marks=pl.col("likelier_marks") + pl.col("calibrated_marks").fill_null(""))


def compute_average_accuracy(pairs: pl.DataFrame, accuracy: pl.DataFrame) -> pl.DataFrame:
    """Macro-average accuracy over datasets, for each variant and for `met` and `lit` combined."""
    rows = pairs.filter(pl.col("variant").is_in([MET, LIT]), pl.col("correct").is_not_null())
    rows = rows.filter(pl.col("variant").n_unique().over("model", "prompt", "dataset") == 2)
    combined = estimate_proportion(rows.with_columns(variant=pl.lit(MET_AND_LIT)), CELL, pl.col("correct"), "accuracy")
    cells = pl.concat([exclude_probes(accuracy).select(combined.columns), combined])
    return average_over_datasets(
        exclude_demo_dataset(cells.drop_nulls("accuracy")), ("model", "prompt", "variant"), "accuracy"
    )


def compute_prompt_spread(accuracy: pl.DataFrame) -> pl.DataFrame:
    """Find each model's worst and best prompt per dataset and variant. A constant predictor has a null `spread`."""
    score, prompt = pl.col("accuracy"), pl.col("prompt")
    return (
        exclude_swapped_prompts(exclude_probes(accuracy).drop_nulls("accuracy"))
        .group_by("model", "dataset", "variant", maintain_order=True)
        .agg(
            prompts=pl.len(),
            worst_prompt=prompt.get(score.arg_min()),
            worst=score.min(),
            best_prompt=prompt.get(score.arg_max()),
            best=score.max(),
            spread=pl.when(~IS_CONSTANT.all() | (pl.n_unique("constant_label") > 1)).then(score.max() - score.min()),
            marks=MERGED_MARKS,
        )
        .filter(pl.col("prompts") > 1)
    )


def summarize_unparsed_answers(predictions: pl.LazyFrame, accuracy: pl.DataFrame) -> pl.DataFrame:
    """List each model and prompt above `MAX_UNPARSED_RATE`, with its highest rate and most frequent examples."""
    max_rates = accuracy.group_by("model", "prompt", maintain_order=True).agg(pl.col("unk_rate").max())
    examples = (
        predictions.filter(pl.col("prediction") == UNPARSED, pl.col("error").is_null())
        .group_by("model", "prompt", "answer")
        .len()
        .group_by("model", "prompt")
        .agg(examples=pl.col("answer").sort_by("len", "answer", descending=[True, False]).drop_nulls().head(3))
    )
    high_rates = max_rates.filter(pl.col("unk_rate") > MAX_UNPARSED_RATE)
    return high_rates.join(examples.collect(), on=["model", "prompt"], maintain_order="left")


def count_errors(predictions: pl.LazyFrame) -> pl.DataFrame:
    """Count the rows of each model and error, most frequent first.

    `is_permanent` means that a retry would fail again, and `too_long` that the prompt exceeds the context length.
    """
    failed = predictions.filter(pl.col("error").is_not_null()).group_by("model", "error")
    code = pl.col("error_code")
    counts = failed.agg(
        rows=pl.len(),
        is_permanent=code.is_in([*map(str, PERMANENT_ERROR_CODES)]).all(),
        too_long=(code == ErrorCode.CONTEXT_LENGTH.value).all(),
    )
    return counts.sort("model", "rows", "error", descending=[False, True, False]).collect()


def count_lost_text_pairs(pairs: pl.DataFrame) -> pl.DataFrame:
    """Count the pairs with text that the tokenizer loses, and the unscored ones among them, per model and dataset."""
    lost = pl.col("lost")
    return (
        pairs.filter(~IS_PROBE | IS_PROBE.all().over("model", "dataset"))
        .group_by("model", *PAIR_COLUMNS, maintain_order=True)
        .agg(lost=pl.col("lost_text").max() > 0, unscored=~IS_ANSWERED.any())
        .group_by("model", "dataset", maintain_order=True)
        .agg(lost.sum(), pairs=pl.len(), unscored=(lost & pl.col("unscored")).sum())
        .filter(lost > 0)
    )

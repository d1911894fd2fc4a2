"""The registry of tables. An entry in `SECTIONS` is written in every format, and shown on the page."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import polars as pl

from metaphor.analysis import comparisons
from metaphor.analysis.accuracy import compute_prompt_spread
from metaphor.analysis.effects import BAND_WIDTH
from metaphor.analysis.pairs import CASE, CELL
from metaphor.analysis.published import compare_with_published
from metaphor.analysis.study import Study
from metaphor.reporting.columns import (
    P_VALUE_COLUMNS,
    Column,
    FormattedValue,
    Row,
    build_count_column,
    build_decimal_column,
    build_detectable_column,
    build_estimate_column,
    build_text_column,
    format_number,
    strip_marks,
)
from metaphor.reporting.narrative.caveats import list_caveats
from metaphor.reporting.review import Review
from metaphor.reporting.tables import paper_tables, rankings
from metaphor.reporting.tables.table import Table, build_table
from metaphor.reporting.word_diff import diff_words
from metaphor.schema import SIDES


@dataclass(frozen=True)
class TableSpec:
    """A table with fixed `columns`, and one row for each row of the frame that `compute_data` returns."""

    name: str  # The stem of its files in tables/.
    title: str
    caption: str
    compute_data: Callable[[Study, Review], pl.DataFrame]
    columns: Sequence[Column | str]  # A string is the name of a text column.
    footnotes: Sequence[str] = ()

    def build_table(self, study: Study, review: Review) -> Table:
        data = self.compute_data(study, review)
        return build_table(self.name, self.title, self.caption, data, self.columns, *self.footnotes)


@dataclass(frozen=True)
class DynamicTableSpec:
    """A table whose columns or caption depend on the study. `builder` takes `name`, and returns None to omit it."""

    name: str
    builder: Callable[[str, Study], Table | None]

    def build_table(self, study: Study, _review: Review) -> Table | None:
        return self.builder(self.name, study)


def _build_sentence_column(side: str, *, is_paraphrase: bool) -> Column:
    def format_sentence(row: Row) -> FormattedValue:
        original_runs, paraphrase_runs = diff_words(row[f"{side}_met"], row[side])
        runs = paraphrase_runs if is_paraphrase else original_runs
        return FormattedValue(" ".join(f"[{run}]" if index % 2 else run for index, run in enumerate(runs) if run))

    name, heading = (side, f"paraphrased {side}") if is_paraphrase else (f"{side}_met", side)
    return Column(name, heading, format_sentence, is_numeric=False, has_marks=False)


def _format_published_accuracy(row: Row) -> FormattedValue:
    return FormattedValue(format_number(row["published"], digits=2) + ("†" if row["doubtful"] else ""))


def _format_overlap_change(row: Row) -> FormattedValue:
    return FormattedValue(format_number(row["overlap"] - row["overlap_met"], scale=1, digits=2))


def _format_overlap_band(row: Row) -> FormattedValue:
    return FormattedValue(f"{row['band']:.1f} to {row['band'] + BAND_WIDTH:.1f}")


_PAIR_COUNT = strip_marks(build_count_column("n", "pairs"))
_CONTRAST_COUNT = strip_marks(build_count_column("contrasts"))
_CONTRAST_SAMPLE_SIZE = strip_marks(build_count_column("n", "contrasts"))
_ACCURACY = build_estimate_column("accuracy")
_PAIRWISE_ACCURACY = build_estimate_column("choice")
_LOG_ODDS = build_estimate_column("estimate", scale=1, digits=2)
_TEST_COLUMNS = (*P_VALUE_COLUMNS, build_detectable_column())
_DIFFERENCE_COLUMNS = (build_estimate_column("difference"), *_TEST_COLUMNS)
_FLIP_COLUMNS = (_PAIR_COUNT, build_count_column("lost"), build_count_column("gained"), *_DIFFERENCE_COLUMNS)
_COMPARISON_KEY = (*CELL, build_text_column("other", "minus"))
_AVERAGE_KEY = ("model", "prompt", "variant", "datasets")
_MDE_NOTE = "MDE is the minimum detectable effect at 80% power."
_COMPARISON_NOTE = f"Any after the first {comparisons.MAX_COMPARED} are compared only with the first. {_MDE_NOTE}"

SUMMARY_SECTION = "Summary"
SECTIONS: dict[str, list[TableSpec | DynamicTableSpec]] = {
    SUMMARY_SECTION: [
        DynamicTableSpec(
            "headlines",
            lambda name, study: rankings.build_headline_table(
                name, study.rankings, study.headlines, study.manifest.models
            ),
        )
    ],
    "Model ranking": [
        DynamicTableSpec("main", rankings.build_main_table),
        DynamicTableSpec("ranking", partial(rankings.build_ranking_table, index=0)),
        DynamicTableSpec("choice_ranking", partial(rankings.build_ranking_table, index=1)),
        DynamicTableSpec("leads", rankings.build_leads_table),
    ],
    "Accuracy": [
        DynamicTableSpec("table2", paper_tables.build_main_prompts_table),
        DynamicTableSpec("table10", paper_tables.build_all_prompts_table),
        DynamicTableSpec("table9", paper_tables.build_paraphrase_variants_table),
        TableSpec(
            "published",
            "Comparison with the published results",
            "Only for the paper's models, on whole datasets. Apart from any listed setting, the authors' code words "
            "the prompts slightly differently.",
            lambda study, _: compare_with_published(study.accuracy, study.manifest.models),
            [
                *CELL,
                build_estimate_column("accuracy", "ours"),
                Column("published", "published", _format_published_accuracy, has_marks=False),
                build_text_column("differs", "our settings that differ"),
            ],
            ["† This published value is impossible for that number of pairs."],
        ),
        TableSpec(
            "accuracy",
            "Accuracy, argmax accuracy and pairwise accuracy",
            "In percent. Accuracy scores the generated answer, and argmax accuracy the label with the higher "
            "probability. Pairwise accuracy is how often the entailed pair of a contrast scores higher. Calibrated "
            "accuracy thresholds the score so that the predicted rate of entailed equals the gold rate. Matched "
            "accuracy is balanced accuracy with overlap weights: overlap and length alone score about 50. An unparsed "
            "response names no label and counts as incorrect; a truncated one reached max_tokens first. Failed "
            "requests are excluded. Lost text is text that the model's tokenizer cannot encode.",
            lambda study, _: study.adjusted_accuracy,
            [
                *(*CELL, _PAIR_COUNT, _ACCURACY, build_estimate_column("likelier"), _PAIRWISE_ACCURACY),
                *(_CONTRAST_COUNT, "shared", build_estimate_column("calibrated"), build_estimate_column("matched")),
                strip_marks(build_decimal_column("cut_off_rate", "truncated")),
                strip_marks(build_decimal_column("other_unk_rate", "other unparsed")),
                strip_marks(build_count_column("errors")),
                strip_marks(build_count_column("lost_text_pairs", "pairs with lost text")),
            ],
        ),
        TableSpec(
            "choice",
            "Pairwise accuracy",
            "In percent. A contrast is an entailed and a non-entailed pair that share a sentence. Pairwise accuracy is "
            "how often the entailed pair scores higher: chance is 50, whatever the model's label bias. Both correct is "
            "how often both predictions are correct.",
            lambda study, _: study.pairwise_accuracy,
            [
                *(*CELL, "shared", _CONTRAST_SAMPLE_SIZE),
                build_estimate_column("accuracy", "pairwise accuracy"),
                build_decimal_column("both_right", "both correct"),
            ],
        ),
        TableSpec(
            "slices",
            "Accuracy by slice",
            "In percent. A pair can be in several slices. An average weights each language equally.",
            lambda study, _: study.slices,
            [*CELL, "slice", "value", _PAIR_COUNT, _ACCURACY, _PAIRWISE_ACCURACY, _CONTRAST_COUNT],
        ),
        TableSpec(
            "averages",
            "Macro averages",
            "In percent, with each dataset weighted equally.",
            lambda study, _: study.averages,
            [*_AVERAGE_KEY, _ACCURACY],
        ),
        TableSpec(
            "diagnostics",
            "Format, bias and discrimination",
            "In percent. Bias is the predicted minus the gold rate of entailed. Balanced accuracy weights the two "
            "labels equally. AUC ranks pairs by the first token's probabilities, whatever the model generated: 50 is "
            "chance, and a high AUC with low accuracy indicates a format problem or label bias. Precision, "
            "recall and F1 are for the entailed label.",
            lambda study, _: study.diagnostics,
            [
                *(*CELL, strip_marks(build_decimal_column("unk_rate", "unparsed")), build_decimal_column("bias")),
                *(build_decimal_column("precision"), build_decimal_column("recall"), build_decimal_column("f1", "F1")),
                *(build_estimate_column("balanced"), build_estimate_column("auc", "AUC"), "note"),
            ],
        ),
    ],
    "Experiments": [
        TableSpec(
            "masking",
            "Masking the metaphor",
            "In percent, on the pairs that have a mask. masked hides the metaphorical words, and the control as many "
            "other content words. Retained is the share of the score above chance that survives masking (for accuracy, "
            f"of balanced accuracy). It is n/a unless met is significantly above chance. {_MDE_NOTE}",
            lambda study, _: study.masking,
            [
                *(*CASE, "measure", strip_marks(build_count_column("n", "pairs or contrasts"))),
                *map(build_decimal_column, ("met", "masked", "control")),
                *(build_estimate_column("retained"), build_estimate_column("estimate", "masked minus control")),
                *_TEST_COLUMNS,
            ],
        ),
        TableSpec(
            "probes",
            "Probes",
            "In points. shared-words is the rate of entailed answers on echo minus decoy: it varies shared words, not "
            "Levenshtein overlap. length is accuracy on decoy minus met, and word-order on shuffled minus met. "
            f"hypothesis-only and premise-only are balanced accuracy minus 50. {_MDE_NOTE}",
            lambda study, _: study.probes,
            [*CASE, "probe", _PAIR_COUNT, build_estimate_column("estimate"), *_TEST_COLUMNS],
        ),
        TableSpec(
            "order",
            "Sensitivity to option order",
            "Changed is the percentage of pairs whose prediction differs under the swapped prompt. The difference is "
            f"its rate of entailed answers minus the original's, in points. {_MDE_NOTE}",
            lambda study, _: study.order_effects,
            [*CELL, _PAIR_COUNT, build_estimate_column("changed"), *_DIFFERENCE_COLUMNS],
        ),
    ],
    "Effect of paraphrasing": [
        TableSpec(
            "average_flips",
            "Average change from met",
            "Accuracy on the variant minus met, in points, averaged over datasets.",
            lambda study, _: comparisons.compute_average_flips(study.flips),
            [*_AVERAGE_KEY, build_estimate_column("difference")],
        ),
        TableSpec(
            "flips",
            "Pairs lost and gained (Table 5)",
            "Lost pairs are correct on met and incorrect on the variant; gained pairs are the reverse. The difference "
            f"is in points. Holm's correction covers each model's tests. {_MDE_NOTE}",
            lambda study, _: study.flips,
            [*CELL, *_FLIP_COLUMNS],
        ),
        TableSpec(
            "measure_flips",
            "Change from met, by measure",
            "The variant minus met, in points, on their common pairs or contrasts. Holm's correction covers each "
            f"model's tests of one measure. {_MDE_NOTE}",
            lambda study, _: study.measure_flips,
            [
                *CELL,
                "measure",
                "shared",
                strip_marks(build_count_column("n", "pairs or contrasts")),
                *_DIFFERENCE_COLUMNS,
            ],
        ),
        TableSpec(
            "lost_pairs",
            "Examples of lost pairs (Table 4)",
            "One for each model, dataset and variant. Changed words are in square brackets.",
            lambda study, _: study.lost_pairs,
            [
                *(*CELL, "gold"),
                *(_build_sentence_column(side, is_paraphrase=False) for side in SIDES),
                *(_build_sentence_column(side, is_paraphrase=True) for side in SIDES),
                Column("overlap", "overlap change", _format_overlap_change, has_marks=False),
                "marks",
            ],
        ),
        TableSpec(
            "controls",
            "Part of the gap explained by rewording",
            "In points, on the pairs common to met, the literal variant and the control. The gap is the variant minus "
            "met, rewording is the control minus met, and the residual is their difference. A control is valid only "
            f"if it changes overlap about as much as the variant does. {_MDE_NOTE}",
            lambda study, _: study.controls,
            [
                *(*CELL, "control", "kind", _PAIR_COUNT),
                *(build_estimate_column("gap"), build_estimate_column("rewording")),
                *(build_estimate_column("rest", "residual"), build_detectable_column(prefix="rest_")),
                strip_marks(build_decimal_column("overlap_change", "variant's overlap change", scale=1, digits=2)),
                strip_marks(build_decimal_column("control_overlap_change", "control's", scale=1, digits=2)),
            ],
        ),
    ],
    "Paraphrase quality": [
        TableSpec(
            "flags",
            "Paraphrase faults, from the audit",
            "In percent of the pairs for which the flag is known: an unchanged sentence is not sent to the judge. A "
            "pair passes if it was changed, keeps its meaning, and has lost its metaphor (or kept it, in a "
            "keep-metaphor control). The judge is a model, and can be wrong.",
            lambda study, _: study.flag_rates,
            [
                *("dataset", "variant", "judge", "flag", "source"),
                *(build_count_column("pairs"), build_count_column("n", "known"), build_estimate_column("rate")),
            ],
        ),
        TableSpec(
            "passing",
            "The gap on pairs that pass the audit",
            f"Accuracy on the variant minus met, in points. Which pairs pass is model-labelled. {_MDE_NOTE}",
            lambda study, _: study.passing_flips,
            [*CELL, build_text_column("pairs", "subset"), *_FLIP_COLUMNS],
        ),
        TableSpec(
            "review",
            "Paraphrase faults, from review.csv",
            "In percent of the reviewed pairs. Only the random sample estimates a rate for the dataset.",
            lambda _, review: review.rates,
            ["dataset", "variant", "pairs", "fault", build_count_column("n", "judged"), build_estimate_column("rate")],
        ),
        TableSpec(
            "agreement",
            "Agreement between the audit and review.csv",
            "In percent of the pairs that both judged. Kappa is 0 for chance agreement, and 1 for full agreement.",
            lambda _, review: review.agreement,
            [
                *("dataset", "variant", "fault", build_count_column("n", "judged")),
                build_decimal_column("person_rate", "yes in review.csv"),
                build_decimal_column("flagged_rate", "yes in the audit"),
                build_estimate_column("agreement"),
                build_decimal_column("kappa", scale=1, digits=2),
            ],
        ),
    ],
    "Surface features": [
        TableSpec(
            "gap",
            "The gap before and after adjusting for surface features",
            "Accuracy on lit minus met, in points: unadjusted, and controlling for overlap and length.",
            lambda study, _: study.gap,
            [*CASE, _PAIR_COUNT, build_estimate_column("before"), build_estimate_column("after"), "note"],
        ),
        TableSpec(
            "floors",
            "Baselines",
            "In percent. majority always predicts the more frequent label. The others are cross-validated logistic "
            "regressions: surface uses overlap and length, and hypothesis-words and premise-words use only the words "
            "of that sentence. They require both labels and 20 groups of pairs. Each sample has its own baselines.",
            lambda study, _: study.baselines,
            [
                *("dataset", "variant", build_text_column("floor", "baseline")),
                *(_PAIR_COUNT, _ACCURACY, _PAIRWISE_ACCURACY, _CONTRAST_COUNT),
            ],
        ),
        TableSpec(
            "heuristics",
            "Accuracy where surface features help and mislead",
            "In percent. The surface baseline is correct on aligned pairs, and incorrect on misleading pairs. A model "
            "that relies on overlap and length, or shares that baseline's label bias, scores lower on the second.",
            lambda study, _: study.heuristics,
            [*CELL, "subset", _PAIR_COUNT, _ACCURACY],
        ),
        TableSpec(
            "surface",
            "Distance and length (Table 3)",
            "Mean Levenshtein distance in characters from premise to hypothesis, and mean sentence length in words.",
            lambda study, _: study.surface,
            [
                *("dataset", "variant", _PAIR_COUNT),
                build_decimal_column("levenshtein", "distance", scale=1, digits=2),
                build_decimal_column("length", scale=1, digits=2),
            ],
        ),
        TableSpec(
            "effects",
            "Logistic regression of correctness",
            "In log odds. literal is every other effect of paraphrasing, including label shift; overlap is per 0.1, "
            "and length per doubling. overlap:gold is how much more overlap helps on entailed pairs. The dataset all "
            "pools the others, and is misleading where they disagree.",
            lambda study, _: study.effects,
            [*CASE, "term", _LOG_ODDS, *P_VALUE_COLUMNS, "note"],
        ),
        TableSpec(
            "leaning",
            "Overlap bias",
            "overlap:gold in log odds, controlling for the effects of paraphrasing and length on the predicted label. "
            "A positive value means that higher overlap is associated with predicting entailed.",
            lambda study, _: study.overlap_bias,
            [*CASE, _LOG_ODDS, *P_VALUE_COLUMNS, "note"],
        ),
        TableSpec(
            "bands",
            "Accuracy by overlap and gold label",
            "In percent, on met and lit together.",
            lambda study, _: study.bands,
            [*CASE, "gold", Column("band", "overlap", _format_overlap_band, has_marks=False), _PAIR_COUNT, _ACCURACY],
        ),
    ],
    "Prompts, seeds and models": [
        TableSpec(
            "spread",
            "Spread across prompts",
            "The lowest and highest accuracy among a model's prompts, in percent.",
            lambda study, _: compute_prompt_spread(study.accuracy),
            [
                *("model", "dataset", "variant", "worst_prompt", build_decimal_column("worst")),
                *("best_prompt", build_decimal_column("best"), build_decimal_column("spread")),
            ],
        ),
        TableSpec(
            "seeds",
            "Spread across seeds",
            "Accuracy in percent, on the pairs that every seed answered. Unstable pairs are correct with only some "
            "seeds. The last column is the number of lost plus gained pairs expected from sampling alone.",
            lambda study, _: study.seed_variation,
            [
                *(*CELL, strip_marks(build_count_column("seeds")), _PAIR_COUNT),
                *(build_decimal_column("lowest"), build_decimal_column("highest"), build_decimal_column("sd", "SD")),
                *(build_count_column("unstable"), build_count_column("flips", "flips between two seeds")),
            ],
        ),
        TableSpec(
            "prompts",
            "Prompt comparisons",
            "The prompt minus the other, in points, on the same pairs. Holm's correction covers each model. "
            + _COMPARISON_NOTE,
            lambda study, _: comparisons.compare_prompts(study.pairs),
            [*_COMPARISON_KEY, _PAIR_COUNT, *_DIFFERENCE_COLUMNS],
        ),
        TableSpec(
            "models",
            "Model comparisons",
            "The model minus the other, in points, on the same pairs. Holm's correction covers each pair of models. "
            + _COMPARISON_NOTE,
            lambda study, _: comparisons.compare_models(study.tested_pairs),
            [*_COMPARISON_KEY, _PAIR_COUNT, *_DIFFERENCE_COLUMNS],
        ),
        TableSpec(
            "model_choices",
            "Model comparisons, by pairwise accuracy",
            "The model minus the other, in points, on the same contrasts. Holm's correction covers each pair of "
            f"models. {_COMPARISON_NOTE}",
            lambda study, _: comparisons.compare_models_by_pairwise_accuracy(study.tested_pairs, study.sentences),
            [*_COMPARISON_KEY, _CONTRAST_SAMPLE_SIZE, *_DIFFERENCE_COLUMNS],
        ),
    ],
}
TABLE_NAMES = tuple(spec.name for specs in SECTIONS.values() for spec in specs)


def build_tables(study: Study, review: Review) -> dict[str, list[Table]]:
    """Build every registered table with its caveats, keyed by the title of its section."""
    caveats = list_caveats(study)
    ranked_datasets = [name for ranking in study.rankings for name in ranking.common.get_unique_values("dataset")]
    return {
        title: [
            table.with_caveats(caveats, ranked_datasets) for spec in specs if (table := spec.build_table(study, review))
        ]
        for title, specs in SECTIONS.items()
    }

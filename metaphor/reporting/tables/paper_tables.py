"""The layout of the paper's Tables 2, 9 and 10: a row per model, prompt and variant, and a column per dataset."""

import re

import polars as pl

from metaphor.analysis.accuracy import IS_SCORE_ONLY
from metaphor.analysis.label_order import exclude_swapped_prompts
from metaphor.analysis.marks import IS_USABLE, MERGED_MARKS
from metaphor.analysis.pairs import MET_AND_LIT, exclude_probes, sort_by_appearance
from metaphor.analysis.published import find_published_results
from metaphor.analysis.study import Study
from metaphor.config.paper import MAIN_PROMPTS
from metaphor.reporting.columns import FormattedValue, Row, format_interval, format_number
from metaphor.reporting.tables.table import Table
from metaphor.schema import AVERAGE, CLASSIFIER, LIT, MET, SAMPLE_DATASET

_ROW_KEY = ["model", "prompt", "variant"]
_COMPARISON_KEY = ("dataset", "variant")
_RESERVED_NAME_PATTERN = r"model|prompt|variant|measure|rank|other|datasets?|caveats|(.*_)?marks|.* \(dataset\)"
_CAPTION = (
    "Accuracy in percent, with 95% confidence intervals. Bold is the highest unmarked score for its dataset and "
    "variant, if it is over 50; it need not differ significantly from the next. The average is a macro average."
)
_PARTIAL_SAMPLE_FOOTNOTE = "n= This score uses fewer pairs than others, and is never bold."


def build_main_prompts_table(name: str, study: Study) -> Table:
    """Build Table 2. A run with none of `MAIN_PROMPTS` shows all of its prompts."""
    condition = pl.col("variant").is_in([MET, LIT, MET_AND_LIT])
    if study.accuracy["prompt"].is_in(MAIN_PROMPTS).any():
        condition &= pl.col("prompt").is_in([*MAIN_PROMPTS, CLASSIFIER])
    return _build_paper_table(name, "Main prompts (Table 2)", study, condition)


def build_all_prompts_table(name: str, study: Study) -> Table:
    return _build_paper_table(name, "All prompts (Table 10)", study, pl.col("variant").is_in([MET, LIT]))


def build_paraphrase_variants_table(name: str, study: Study) -> Table:
    condition = ~pl.col("variant").is_in([MET, MET_AND_LIT])
    return _build_paper_table(name, "Paraphrase variants (Table 9)", study, condition)


def build_dataset_schema(datasets: list[str]) -> pl.Schema:
    """Return a score column and a marks column for each of `datasets`. A reserved name gets a suffix."""
    names = [f"{name} (dataset)" if re.fullmatch(_RESERVED_NAME_PATTERN, name) else name for name in datasets]
    mark_columns = [*(f"{name}_marks" for name in names), "marks"]
    return pl.Schema(dict.fromkeys(names, pl.Float64) | dict.fromkeys(mark_columns, pl.String))


def _build_paper_table(name: str, title: str, study: Study, condition: pl.Expr) -> Table:
    scores, datasets = _select_scores(study, condition)
    rows, records = [], []
    footnotes = [_PARTIAL_SAMPLE_FOOTNOTE] if scores["is_partial"].any() else []
    if scores.height and (published := find_published_results(study.accuracy)):
        accuracies = {dataset: results.fine_tuned_accuracy for dataset, results in published.items()}
        texts = {dataset: format_number(accuracy, digits=2) for dataset, accuracy in accuracies.items()}
        for dataset, results in published.items():
            if results.fine_tuned_caveat:
                texts[dataset] += "†"
                footnotes.append(f"† {results.fine_tuned_caveat}")
        published_key = ("fine-tuned, earlier work", None, MET)
        rows.append([FormattedValue(text or "") for text in (*published_key, *map(texts.get, datasets))])
        records.append((*published_key, *map(accuracies.get, datasets), *[""] * (len(datasets) + 1)))
    for key, row_scores in sort_by_appearance(scores, ("model", "prompt")).group_by(_ROW_KEY, maintain_order=True):
        cells_by_dataset = {cell["dataset"]: cell for cell in row_scores.iter_rows(named=True)}
        cells = [cells_by_dataset.get(dataset, {}) for dataset in datasets]
        rows.append([*map(FormattedValue, key), *map(_format_score, cells)])
        marks = [cell.get("marks", "") for cell in cells]
        records.append((*key, *(cell.get("accuracy") for cell in cells), *marks, row_scores["row_marks"][0]))
    schema = pl.Schema({**dict.fromkeys(_ROW_KEY, pl.String()), **build_dataset_schema(datasets)})
    is_numeric = [False] * len(_ROW_KEY) + [True] * len(datasets)
    data = pl.DataFrame(records, schema, orient="row")
    return Table(name, title, _CAPTION, data, [*_ROW_KEY, *datasets], is_numeric, rows, footnotes, datasets)


def _select_scores(study: Study, condition: pl.Expr) -> tuple[pl.DataFrame, list[str]]:
    """Return the scores that match `condition`, with `is_partial`, `is_best` and `row_marks`, and their datasets."""
    scores = exclude_swapped_prompts(exclude_probes(study.accuracy)).filter(condition, ~IS_SCORE_ONLY)
    datasets = scores["dataset"].unique(maintain_order=True).to_list()
    # Only averages over all the datasets are shown, so that they are comparable between rows.
    averaged_datasets = sorted(set(datasets) - {SAMPLE_DATASET})
    if len(averaged_datasets) > 1:
        averages = exclude_swapped_prompts(study.averages).filter(condition, datasets=", ".join(averaged_datasets))
        scores = pl.concat([scores, averages.with_columns(dataset=pl.lit(AVERAGE))], how="diagonal")
        datasets.append(AVERAGE)
    # A score that is excluded from the findings does not set the reference sample size.
    max_pair_count = pl.coalesce(pl.col("n").filter(IS_USABLE).max(), pl.col("n").max())
    scores = scores.with_columns(is_partial=pl.col("n") < max_pair_count.over(_COMPARISON_KEY))
    eligible_score = pl.when(~pl.col("is_partial"), marks="").then("accuracy")
    is_best = (eligible_score == eligible_score.max()) & (eligible_score > 0.5) & (eligible_score.count() > 1)
    return scores.with_columns(is_best=is_best.over(_COMPARISON_KEY), row_marks=MERGED_MARKS.over(_ROW_KEY)), datasets


def _format_score(cell: Row) -> FormattedValue:
    if not cell:
        return FormattedValue("")
    detail = format_interval(cell["ci_low"], cell["ci_high"]) + (f" n={cell['n']}" if cell["is_partial"] else "")
    return FormattedValue(format_number(cell["accuracy"]), detail, bool(cell["is_best"])).with_marks(cell["marks"])

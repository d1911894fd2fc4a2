"""The tables that rank models on their common pairs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import polars as pl

from metaphor.analysis.ranking import Ranking
from metaphor.analysis.study import Study
from metaphor.models.definitions import Model
from metaphor.reporting.columns import (
    MEASURE_NAMES,
    P_VALUE_COLUMNS,
    Column,
    FormattedValue,
    Row,
    build_count_column,
    build_estimate_column,
    build_text_column,
    format_number,
    is_significant,
)
from metaphor.reporting.narrative.summary import describe_exclusions, describe_ranked_pairs, is_possibly_sampled
from metaphor.reporting.tables.paper_tables import build_dataset_schema
from metaphor.reporting.tables.table import Table, build_table
from metaphor.schema import AVERAGE

_RANK_COLUMN = build_count_column("rank")
_RANK_DEFINITION = (
    "Rank is one plus the number of unmarked models that are significantly better. Equal ranks do not imply equal "
    "scores."
)
_EFFECT_HEADINGS = {
    "above_floor": "above baseline",
    "format_cost": "format cost",
    "decoding_cost": "decoding cost",
    "shared_words": "shared words (experiment)",
    "overlap": "overlap (association)",
}


def build_headline_table(
    name: str, rankings: Sequence[Ranking], headlines: Sequence[pl.DataFrame], models: Mapping[str, Model]
) -> Table:
    """Build the table of the metrics behind the summary. An effect that is null for every model gets no column."""
    data = pl.concat(headlines, how="vertical_relaxed")
    if len(rankings) == 1:
        measure_columns, score_name = [], MEASURE_NAMES[rankings[0].measure]
    else:
        measure_columns, score_name = ["measure"], "score"
    headings = {effect: heading for effect, heading in _EFFECT_HEADINGS.items() if data[effect].count()}
    models_with_decoding_cost = data.filter(pl.col("decoding_cost") != 0)["model"]
    if models_with_decoding_cost.is_empty():
        headings.pop("decoding_cost", None)
    elif all(is_possibly_sampled(models.get(model)) for model in models_with_decoding_cost):
        headings["decoding_cost"] = "sampling cost"
    columns: list[Column | str] = [
        "model",
        *measure_columns,
        _RANK_COLUMN,
        build_estimate_column("accuracy", f"{score_name} (%)"),
        *(_build_effect_column(effect, heading) for effect, heading in headings.items()),
    ]
    caption = f"{_RANK_DEFINITION} The effects after the score are in points, and significant ones are in bold."
    has_upper_bound = (data["format_at_most"] & (data["format_cost"] > 0)).any()
    footnotes = ["≤ Only an upper bound on the format cost is known."] if has_upper_bound else []
    return _add_exclusions(build_table(name, "Headline metrics", caption, data, columns, *footnotes), rankings)


def build_ranking_table(name: str, study: Study, index: int) -> Table | None:
    """Build the table of `study.rankings[index]`, or return None if there is no such ranking."""
    if index >= len(study.rankings):
        return None
    ranking = study.rankings[index]
    measure_name = MEASURE_NAMES[ranking.measure]
    columns: list[Column | str] = ["model", _RANK_COLUMN, build_estimate_column("accuracy", measure_name)]
    caption = f"In percent. {_RANK_DEFINITION} {describe_ranked_pairs(ranking)}"
    return _add_exclusions(build_table(name, f"Ranking by {measure_name}", caption, ranking.table, columns), [ranking])


def build_leads_table(name: str, study: Study) -> Table:
    """Build a table with one row for each pair of ranked models, with the higher-scoring model first."""
    data = pl.concat(ranking.differences.with_columns(measure=pl.lit(ranking.measure)) for ranking in study.rankings)
    difference = pl.col("difference")
    is_leading = (difference > 0) | ((difference == 0) & (pl.col("model") < pl.col("other")))
    table = build_table(
        name,
        "Differences between ranked models",
        "The model's ranking score minus the other's, in points. Holm's correction covers all pairs of models, and a "
        "corrected p under 0.05 is significant.",
        data.filter(is_leading),
        [
            "model",
            build_text_column("other", "minus"),
            "measure",
            build_estimate_column("difference"),
            *P_VALUE_COLUMNS,
        ],
    )
    return _add_exclusions(table, study.rankings)


def build_main_table(name: str, study: Study) -> Table:
    """Build a table with a row per ranked model and for the best baseline, and a column per dataset and the average."""
    datasets = list(
        dict.fromkeys(dataset for ranking in study.rankings for dataset in ranking.common.get_unique_values("dataset"))
    )
    if len(datasets) != 1:
        datasets.append(AVERAGE)
    models = study.accuracy["model"].unique(maintain_order=True)
    score_column = build_estimate_column("accuracy")
    rows, records = [], []
    for ranking in study.rankings:
        measure_name = MEASURE_NAMES[ranking.measure]
        scores = pl.concat([ranking.by_dataset, ranking.table.with_columns(dataset=pl.lit(AVERAGE))], how="diagonal")
        cells_by_key = {(cell["model"], cell["dataset"]): cell for cell in scores.rows(named=True)}
        for model in models.filter(models.is_in(ranking.table["model"].implode())):
            average, cells = cells_by_key[model, AVERAGE], [cells_by_key.get((model, key), {}) for key in datasets]
            formatted = [score_column.format_cell(cell) if cell else FormattedValue("") for cell in cells]
            rows.append([*map(FormattedValue, (model, measure_name)), _RANK_COLUMN.format_cell(average), *formatted])
            values = [*(cell.get("accuracy") for cell in cells), *(cell.get("marks", "") for cell in cells)]
            records.append((model, ranking.measure, average["rank"], *values, average["marks"]))
        if baselines := dict(ranking.by_dataset["dataset", "floor"].rows()):
            baselines[AVERAGE] = sum(baselines.values()) / len(baselines)
            values = [baselines.get(dataset) for dataset in datasets]
            texts = ["" if value is None else format_number(value) for value in values]
            rows.append([*map(FormattedValue, ["(best baseline)", measure_name, "", *texts])])
            records.append(("(floor)", ranking.measure, None, *values, *[""] * (len(datasets) + 1)))
    key_schema = pl.Schema({"model": pl.String(), "measure": pl.String(), "rank": pl.Int64()})
    data = pl.DataFrame(records, pl.Schema({**key_schema, **build_dataset_schema(datasets)}), orient="row")
    caption = " ".join(
        ["In percent, with 95% confidence intervals.", _RANK_DEFINITION, *map(describe_ranked_pairs, study.rankings)]
    )
    is_numeric = [False, False, *[True] * (len(datasets) + 1)]
    table = Table(name, "Main results", caption, data, [*key_schema, *datasets], is_numeric, rows, datasets=datasets)
    return _add_exclusions(table, study.rankings)


def _add_exclusions(table: Table, rankings: Sequence[Ranking]) -> Table:
    """Attach each ranking's exclusions, as a caveat, to the rows of `table` with that ranking's measure."""
    masks = [(describe_exclusions(ranking), table.data["measure"] == ranking.measure) for ranking in rankings]
    return replace(table, caveats=[(text, mask) for text, mask in masks if text and mask.any()])


def _build_effect_column(effect: str, heading: str) -> Column:
    column = build_estimate_column(effect, heading)

    def format_effect(row: Row) -> FormattedValue:
        value = column.formatter(row)
        if effect == "format_cost" and row["format_at_most"] and row[effect] is not None:
            return FormattedValue(f"≤{value.text}" if row[effect] > 0 else value.text)
        return replace(value, is_bold=is_significant(row[f"{effect}_p_holm"]))

    return replace(column, formatter=format_effect)

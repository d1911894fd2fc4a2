"""Serializes a table for the page. Each row and column has a query that selects the predictions behind it."""

import re
from typing import Any

import polars as pl

from metaphor.analysis.baselines import SAMPLE_HASH
from metaphor.analysis.effects import OVERLAP_BAND
from metaphor.analysis.masking import SCORE_VARIANTS
from metaphor.analysis.pairs import CELL, MET_AND_LIT
from metaphor.analysis.probes import COMPARED_VARIANTS, SHARED_WORDS
from metaphor.analysis.study import Study
from metaphor.config.sweep import MASKED
from metaphor.reporting.columns import MEASURE_NAMES, FormattedValue, Row
from metaphor.reporting.csv_format import to_csv
from metaphor.reporting.tables.formats import build_latex_parts
from metaphor.reporting.tables.table import Table
from metaphor.schema import AVERAGE, CLASSIFIER, LIT, MET, PAIR_COLUMNS, POOLED

# The values of each URL parameter of the page.
Query = dict[str, list[str]]

# These columns count only some of their row's predictions, or those of other variants.
_COLUMN_QUERIES: dict[str, Query] = {
    "lost": {"outcome": ["lost"]},
    "gained": {"outcome": ["gained"]},
    "errors": {"outcome": ["failed"]},
    **{name: {"outcome": ["unk"]} for name in ("unk_rate", "cut_off_rate", "other_unk_rate")},
    "shared_words": {"variant": list(COMPARED_VARIANTS[SHARED_WORDS])},
}
# A CSV row ends at a newline that is not within quotes.
_CSV_ROW_PATTERN = re.compile(r'((?:"[^"]*"|[^"\n]++)*+)\n')
_MASKED_SUBSET = "that have a mask"
_REGRESSION_TABLES = ("gap", "effects", "leaning", "bands")
_RANKING_TABLES = ("headlines", "main", "ranking", "choice_ranking", "leads")
# Each sample of a dataset has its own baseline, and so its own heuristic subsets.
_SAMPLE_NUMBER = pl.col("sample").rank("dense").over("dataset", "variant")
_HEURISTIC_SUBSET = "{} in sample {}"


def list_subset_members(study: Study) -> pl.DataFrame:
    """List the pairs of each named `subset` that a row's query can select."""
    passing_pairs = study.audit.filter("passes")
    masked_pairs = study.instances.filter((pl.col("variant") == MASKED).any().over("dataset", "pair_id"))
    subsets = [
        (masked_pairs, pl.lit(_MASKED_SUBSET)),
        *((ranking.common.rows, pl.lit(_format_ranking_subset(ranking.measure))) for ranking in study.rankings),
        (study.sentences, pl.format("in a contrast with a shared {}", "shared")),
        (study.slice_members, pl.format("{}: {}", "slice", "value")),
        (study.instances, pl.format("overlap from {}, gold {}", OVERLAP_BAND, "gold")),
        (study.heuristic_members, pl.format(_HEURISTIC_SUBSET, "subset", _SAMPLE_NUMBER)),
        (passing_pairs, pl.lit("that pass")),
        (passing_pairs.filter(~pl.col("overlap_decrease")), pl.lit("that pass, overlap kept")),
    ]
    return pl.concat(
        rows.select(*PAIR_COLUMNS, subset=name).unique(maintain_order=True) for rows, name in subsets if rows.height
    )


class TablePacker:
    def __init__(self, study: Study) -> None:
        self._lit_substitutes = study.lit_substitutes
        self._models = set(study.accuracy["model"])
        self._datasets = dict.fromkeys(study.surface["dataset"])  # An ordered set.
        self._classifiers = set(study.accuracy.filter(prompt=CLASSIFIER)["model"])
        samples = study.pairs.group_by(CELL).agg(SAMPLE_HASH)
        samples = samples.join(study.heuristic_members, on=["dataset", "variant", "sample"], how="semi")
        self._sample_numbers = {row[:-1]: row[-1] for row in samples.select(*CELL, _SAMPLE_NUMBER).rows()}
        self._ranking_queries = {
            ranking.measure: {key: ranking.common.get_unique_values(key) for key in ("prompt", "dataset", "variant")}
            | {"pairs": [_format_ranking_subset(ranking.measure)]}
            for ranking in study.rankings
        }

    def pack_table(self, table: Table) -> dict[str, Any]:
        """Return `table` as JSON data. Each row includes its CSV and LaTeX lines, so the script does no escaping."""
        csv_header, *csv_lines = _CSV_ROW_PATTERN.findall(to_csv(table.to_frame()).decode())
        latex_header, latex_lines, latex_footer = build_latex_parts(table)
        queries = (self._build_row_query(table.name, row) for row in table.data.iter_rows(named=True))
        rows = [
            {"cells": [*map(_pack_cell, cells)], "query": query, "csv": csv_line, "latex": latex_line}
            for cells, query, csv_line, latex_line in zip(table.rows, queries, csv_lines, latex_lines, strict=True)
        ]
        column_queries = _build_column_queries(table)
        columns = [
            {"heading": heading, "is_numeric": is_numeric, "query": query}
            for heading, is_numeric, query in zip(table.headings, table.is_numeric, column_queries, strict=True)
        ]
        return {"columns": columns, "rows": rows, "csv": [[csv_header], []], "latex": [latex_header, latex_footer]}

    def _build_row_query(self, table_name: str, row: Row) -> Query:
        query = {key: [row[key]] for key in ("model", "prompt", "dataset", "variant") if row.get(key) is not None}
        if "other" in row:
            query["prompt" if table_name == "prompts" else "model"].append(row["other"])
        if "prompt" in query and not self._classifiers.isdisjoint(query["model"]):
            query["prompt"] = list(dict.fromkeys([*query["prompt"], CLASSIFIER]))
        if not self._models.issuperset(query.get("model", ())):  # The row is a baseline or a published result.
            del query["model"]
        if table_name in _RANKING_TABLES:
            return query | self._ranking_queries[row["measure"]]
        if "datasets" in row:
            query["dataset"] = row["datasets"].split(", ")
            if not all(name in self._datasets for name in query["dataset"]):  # A dataset's name contains a comma.
                query["dataset"] = [name for name in self._datasets if name in row["datasets"]]
        if row.get("dataset") == POOLED:
            del query["dataset"]
        if table_name in _REGRESSION_TABLES or row.get("variant") == MET_AND_LIT:
            query["variant"] = [MET, self._lit_substitutes.get(row.get("dataset", ""), LIT)]
        match table_name:
            case "probes":
                query["variant"] = list(COMPARED_VARIANTS[row["probe"]])
            case "masking":
                query |= {"variant": list(SCORE_VARIANTS.values()), "pairs": [_MASKED_SUBSET]}
            case "order":
                query["prompt"].append(f"{row['prompt']}-swapped")
            case "controls":
                query["variant"].append(row["control"])
            case "choice" | "measure_flips" if row["shared"]:
                query["pairs"] = [f"in a contrast with a shared {row['shared']}"]
            case "slices" if row["value"] != AVERAGE:
                query["pairs"] = [f"{row['slice']}: {row['value']}"]
            case "bands":
                query["pairs"] = [f"overlap from {row['band']}, gold {row['gold']}"]
            case "heuristics":
                sample_number = self._sample_numbers[tuple(row[key] for key in CELL)]
                query["pairs"] = [_HEURISTIC_SUBSET.format(row["subset"], sample_number)]
            case "passing":
                query["pairs"] = [f"that {row['pairs']}"]
        return query


def _build_column_queries(table: Table) -> list[Query]:
    if table.column_names:
        return [_COLUMN_QUERIES.get(name, {}) for name in table.column_names]
    key_column_count = len(table.headings) - len(table.datasets)
    return [
        *({} for _ in range(key_column_count)),
        *({} if dataset == AVERAGE else {"dataset": [dataset]} for dataset in table.datasets),
    ]


def _format_ranking_subset(measure: str) -> str:
    return f"ranked by {MEASURE_NAMES[measure]}"


def _pack_cell(value: FormattedValue) -> list[str | bool | float | None]:
    """Return the text, detail, boldness and numeric sort key of `value`."""
    number = re.match(r"[<≤]?(−?[\d,]*\d(\.\d+)?)", value.text)
    sort_key = float(number[1].replace(",", "").replace("−", "-")) if number else None
    return [value.text, value.detail, value.is_bold, sort_key]

"""Matches notes and caveats to the models, prompts and datasets of a table or figure."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl
import polars.selectors as cs

from metaphor.data.card import load_built_in_cards
from metaphor.schema import POOLED

_PROMPT_NOTES = {
    "cot": "cot is the paper's name for a longer instruction with examples. It is not a chain of thought.",
    "continuation": "continuation gives a score and no label. It also rewards repeated words.",
}


@dataclass(frozen=True)
class Caveat:
    """A warning about the results of `models` on `datasets`, in the named `tables`. An empty field matches all."""

    text: str
    models: Sequence[str] = ()
    datasets: Sequence[str] = ()
    tables: Sequence[str] = ()

    def match_rows(self, data: pl.DataFrame, default_datasets: Sequence[str] = ()) -> pl.Series:
        """Test each row of `data`. If it has no column of dataset names, every row covers all of `default_datasets`."""
        conditions = [pl.repeat(True, pl.len())]
        if self.models:
            columns = [name for name in ("model", "other") if name in data.columns]
            conditions.append(pl.any_horizontal(False, *(pl.col(name).is_in(self.models) for name in columns)))
        if self.datasets and "dataset" in data.columns:
            conditions.append(pl.col("dataset").is_in([*self.datasets, POOLED]))
        elif self.datasets and "datasets" in data.columns:
            conditions.append(
                pl.col("datasets").str.contains(f"(^|, )({'|'.join(map(pl.escape_regex, self.datasets))})(, |$)")
            )
        elif self.datasets:
            conditions.append(pl.lit(not set(self.datasets).isdisjoint(default_datasets)))
        return data.select(pl.all_horizontal(conditions).fill_null(False)).to_series()


def get_figure_notes(caveats: Sequence[Caveat], data: pl.DataFrame) -> list[str]:
    """Return the text of each caveat that matches a row of `data` and is not limited to certain tables."""
    return [caveat.text for caveat in caveats if not caveat.tables and caveat.match_rows(data).any()]


def get_name_notes(table: pl.DataFrame) -> list[str]:
    """Return a note for each prompt or dataset in `table` whose name could be misleading."""
    prompts = {name.removesuffix("-swapped") for name in _get_unique_values(table, cs.matches("^(.+_)?prompt$"))}
    datasets = {name for names in _get_unique_values(table, cs.matches("^datasets?$")) for name in names.split(", ")}
    cards = load_built_in_cards([*table.columns, *(sorted(datasets) if "accuracy" in table.columns else ())])
    notes = [note for prompt, note in _PROMPT_NOTES.items() if prompt in prompts]
    return notes + [card.label_caveat for card in cards if card.label_caveat]


def _get_unique_values(table: pl.DataFrame, columns: cs.Selector) -> set[str]:
    return {value for column in table.select(columns & cs.string()) for value in column.drop_nulls().unique()}

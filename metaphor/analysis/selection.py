"""Selection of the models, prompts and datasets that a report covers."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from metaphor.errors import UserError, make_unknown_name_error
from metaphor.schema import CLASSIFIER


@dataclass(frozen=True)
class Selection:
    """The names to keep, in display order. An empty field keeps all."""

    models: Sequence[str] = ()
    prompts: Sequence[str] = ()
    datasets: Sequence[str] = ()

    def get_selected_names(self) -> dict[str, list[str]]:
        names = {"model": self.models, "prompt": self.prompts, "dataset": self.datasets}
        return {column: list(dict.fromkeys(values)) for column, values in names.items() if values}

    def filter_predictions(self, predictions: pl.LazyFrame) -> pl.LazyFrame:
        """Keep and sort the selected rows. A classifier has no prompt, so `prompts` never excludes it.

        Raises:
            UserError: If a name is unknown, or has no predictions that match the other fields.
        """
        if not (selected_names := self.get_selected_names()):
            return predictions
        cases = predictions.select("model", "prompt", "dataset").unique(maintain_order=True).collect()
        indices = []
        for column in cases.columns:
            known_names = cases[column].unique(maintain_order=True).to_list()
            names = selected_names.get(column, known_names)
            if unknown_names := [name for name in names if name not in known_names]:
                raise make_unknown_name_error(f"{column} in this run named", unknown_names[0], known_names)
            names = list(dict.fromkeys([*names, CLASSIFIER])) if column == "prompt" else names
            indices.append(pl.col(column).replace_strict(names, range(len(names)), default=None))
        is_selected = pl.all_horizontal(index.is_not_null() for index in indices)
        selected_cases = cases.filter(is_selected)
        for column, names in selected_names.items():
            if missing_names := [name for name in names if name not in selected_cases[column]]:
                raise UserError(
                    f'The {column} "{missing_names[0]}" has no predictions within the rest of this selection.'
                )
        return predictions.filter(is_selected).sort(indices, maintain_order=True).collect().lazy()

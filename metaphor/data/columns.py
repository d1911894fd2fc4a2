"""Map a file's columns to roles such as premise, hypothesis and gold label."""

import re
from collections.abc import Collection, Mapping, Sequence

import polars as pl

from metaphor.data.card import ColumnRole, DataFile
from metaphor.data.io.sheets import Sheet
from metaphor.errors import FileFormatError, format_suggestion

_DEFAULT_NAMES: dict[ColumnRole, tuple[str, ...]] = {
    "premise": ("premise", "sentence1"),
    "hypothesis": ("hypothesis", "sentence2"),
    "gold": ("label", "gold_label", "gold"),
    "id": ("id", "pair_id"),
    "group": ("group", "group_id"),
    "metaphor_in": ("metaphor_in", "metaphor_side", "side"),
    "metaphor_words": ("metaphor_words", "metaphor_word"),
    "literal_premise": ("literal_premise", "premise_literal", "lit_premise", "premise_lit", "literal_sentence1"),
    "literal_hypothesis": (
        *("literal_hypothesis", "hypothesis_literal", "lit_hypothesis", "hypothesis_lit"),
        "literal_sentence2",
    ),
    "original_premise": ("original_premise",),
    "original_hypothesis": ("original_hypothesis",),
}


class ColumnFinder:
    """Find each role's column by its name in the card, or else by a default name, ignoring case and spacing."""

    def __init__(
        self,
        source: DataFile,
        roles: Collection[ColumnRole],
        required_roles: Collection[ColumnRole],
        extra_names: Mapping[ColumnRole, Sequence[str]] | None = None,
    ) -> None:
        default_names = {role: (*names, *(extra_names or {}).get(role, ())) for role, names in _DEFAULT_NAMES.items()}
        self._source = source
        self._required_roles = [role for role in roles if role in required_roles or source.columns.get(role)]
        card_names = [name for options in (source, *source.pairs) for name in options.columns.values()]
        reserved_names = {normalize_column_name(name) for name in (*card_names, *source.endings) if name}
        self._names_by_role = {
            role: [name for name in [source.columns[role]] if name]
            if role in source.columns
            else [name for name in default_names[role] if normalize_column_name(name) not in reserved_names]
            for role in roles
        }
        name_lists = (*self._names_by_role.values(), source.endings, source.join.on if source.join else ())
        self._expected_names = {normalize_column_name(name) for names in name_lists for name in names}
        self.used_indices: set[int] = set()
        self.headings: dict[str, str] = {}  # Matched role -> its heading in the file.

    def score_header(self, row: Sequence[str]) -> int:
        return len(self._expected_names.intersection(map(normalize_column_name, row)))

    def select_columns(self, sheet: Sheet) -> list[pl.Series]:
        """Return the matched columns, named by role. Raise if a required role is missing or any role is ambiguous."""
        indices_by_role = {role: _find_column_indices(sheet, names) for role, names in self._names_by_role.items()}
        if missing_roles := [role for role in self._required_roles if not indices_by_role[role]]:
            raise FileFormatError(self._format_missing_columns(sheet, missing_roles))
        columns = []
        for role, indices in indices_by_role.items():
            self.used_indices.update(indices)
            if any(not sheet.get_column(index).equals(sheet.get_column(indices[0])) for index in indices):
                candidates = " and ".join(f'"{sheet.header[index].strip()}"' for index in indices)
                raise FileFormatError(
                    f"the columns {candidates} could each be the {role}. Rename one, or choose with "
                    f"`columns: {{{role}: NAME}}` in a dataset card."
                )
            if indices:
                self.headings[role] = sheet.header[indices[0]]
                columns.append(sheet.get_column(indices[0]).alias(role))
        for ending_index, name in enumerate(self._source.endings):
            self.headings[f"ending {ending_index}"] = sheet.header[index := self.claim_column_index(sheet, name)]
            columns.append(sheet.get_column(index).alias(f"ending {ending_index}"))
        return columns

    def claim_column_index(self, sheet: Sheet, name: str) -> int:
        """Return the index of the column `name`, and add it to `used_indices`."""
        self.used_indices.add(index := get_column_index(sheet, name))
        return index

    def _format_missing_columns(self, sheet: Sheet, roles: Sequence[ColumnRole]) -> str:
        problems = "; ".join(f"no column {' or '.join(self._names_by_role[role]) or role}" for role in roles)
        return (
            f"the file has {problems}. Its columns are: {', '.join(_abbreviate_header(sheet))}. Rename them, or set "
            f"`columns: {{{', '.join(f'{role}: NAME' for role in roles)}}}` in a dataset card."
            + (" If each row has several hypotheses, list them in `endings:`." if "hypothesis" in roles else "")
            + ("" if sheet.cells.width else " If the file has no header row, name its columns with `header:`.")
        )


def get_column_index(sheet: Sheet, name: str) -> int:
    if not (indices := _find_column_indices(sheet, [name])):
        raise FileFormatError(f'the file has no column "{name}". {format_suggestion(name, _abbreviate_header(sheet))}')
    return indices[0]


def _find_column_indices(sheet: Sheet, names: Sequence[str]) -> list[int]:
    """Match `names` after normalization. If there is only one name, its exact matches take precedence."""
    if exact_indices := [index for index, heading in enumerate(sheet.header) if [heading] == names]:
        return exact_indices
    normalized_names = set(map(normalize_column_name, names))
    return [index for index, heading in enumerate(sheet.header) if normalize_column_name(heading) in normalized_names]


def normalize_column_name(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).casefold() or name


def _abbreviate_header(sheet: Sheet) -> list[str]:
    return [heading.strip()[:40] for heading in sheet.header if heading.strip()][:30]

"""Define and load dataset cards, which specify a dataset's files, read options and attribution."""

import posixpath
from collections.abc import Iterable
from contextlib import suppress
from copy import deepcopy
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import polars as pl
from pydantic import AfterValidator, BeforeValidator, Field, FiniteFloat, model_validator

from metaphor.config.paper import PAPER_DATASETS
from metaphor.config.ray_job import get_missing_path_hint
from metaphor.config.sweep import INTERVENTIONS
from metaphor.config.validation import (
    ONE_OR_MORE,
    FrozenSettings,
    Name,
    Text,
    make_choice_validator,
    parse_yaml,
    to_list,
    validate_settings,
)
from metaphor.data.io.download import fetch_file
from metaphor.data.io.file_types import get_file_name, infer_format, strip_compression_suffix
from metaphor.data.io.options import FormatOptions, TextList
from metaphor.data.io.shards import WILDCARD_PATTERN, list_shards
from metaphor.data.io.sheets import MAX_ROWS
from metaphor.errors import UserError, decode_utf8, locate_file_errors, make_unknown_name_error, redact_secrets
from metaphor.schema import MET, POOLED, is_instance_table
from metaphor.storage.store import READ_ERRORS

CARD_DIRECTORY = Path(__file__).parent / "cards"

# Each name expands to several built-in datasets.
COLLECTIONS = {
    "paper": PAPER_DATASETS,
    "suite": (
        *PAPER_DATASETS,
        *("munch", "miqa", "impli-idioms", "flute-idioms", "flute-similes", "figurative-nli-similes", "mabl"),
    ),
}

# The position of the word list in the carrier sentence of the probes `echo` and `decoy`.
WORDS_PLACEHOLDER = "{words}"

GoldLabel = Literal["entailment", "not_entailment"]
MetaphorSide = Literal["premise", "hypothesis", "both", "neither", "either"]
ColumnRole = Literal[
    "premise",
    "hypothesis",
    "gold",
    "id",
    "group",
    "metaphor_in",
    "metaphor_words",
    "literal_premise",
    "literal_hypothesis",
    "original_premise",
    "original_hypothesis",
]
_YAML_NULLS = ("null", "~", "")
ColumnName = Annotated[str | None, BeforeValidator(lambda name: None if name in _YAML_NULLS else name)]


def _to_name_map(value: Any) -> Any:
    """Convert a list of names, such as `[genre, source]`, to an identity mapping."""
    if isinstance(value, dict) or not all(isinstance(name, str) for name in to_list(value)):
        return value
    return {name: name for name in to_list(value) if name not in _YAML_NULLS}


def _ensure_words_placeholder(sentence: str) -> str:
    if sentence.count(WORDS_PLACEHOLDER) > 1 or "{" in sentence.replace(WORDS_PLACEHOLDER, ""):
        raise ValueError(f"write {WORDS_PLACEHOLDER} once, at the position of the word list, and no other placeholder")
    return sentence if WORDS_PLACEHOLDER in sentence else f"{sentence} {WORDS_PLACEHOLDER}."


NameMap = Annotated[dict[Name, Name], BeforeValidator(_to_name_map)]


class SliceSpec(FrozenSettings):
    """The source of a slice's values: one column, several flag columns, or a constant."""

    column: Name | None = None
    flags: NameMap = {}  # Column -> the slice value of the rows where it is 1.
    value: Name | None = None
    bands: Annotated[tuple[FiniteFloat, ...], ONE_OR_MORE] = ()  # Bin edges for a numeric column.
    separator: Text | None = None  # Splits a cell into several values.
    values: NameMap = {}  # Cell -> slice value. If set, other cells are ignored.

    @model_validator(mode="before")
    @classmethod
    def _from_column(cls, value: Any) -> Any:
        return {"column": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _validate_options(self) -> Self:
        if sum(map(bool, (self.column, self.flags, self.value))) != 1:
            raise ValueError("set exactly one of `column`, `flags` and `value`")
        if (self.bands or self.separator or self.values) and not self.column:
            raise ValueError("`bands`, `separator` and `values` need a `column`")
        if self.bands and (self.separator or self.values):
            raise ValueError("`bands` cannot be used with `separator` or `values`")
        if list(self.bands) != sorted(set(self.bands)):
            raise ValueError("list the edges of the `bands` in ascending order")
        return self


class PairOptions(FrozenSettings):
    """Options for building a pair from a row."""

    columns: dict[Annotated[ColumnRole, make_choice_validator(ColumnRole)], ColumnName] = {}  # Role -> heading.
    gold: Annotated[GoldLabel, make_choice_validator(GoldLabel)] | None = None  # The label of every row.
    metaphor_in: Annotated[MetaphorSide, make_choice_validator(MetaphorSide)] = "either"
    slices: Annotated[dict[Name, SliceSpec], BeforeValidator(_to_name_map)] | None = None  # None: infer the slices.


class JoinedFile(FormatOptions):
    """A second file, whose columns are added to the rows that have the same key."""

    path: Name
    sha256: Name | None = None
    on: Annotated[NameMap, Field(min_length=1)]  # Key column -> its name in the second file.


class ReadOptions(PairOptions, FormatOptions):
    """Options for reading a file. At the top level of a card, they apply to all of its files."""

    endings: TextList = ()  # Hypothesis columns. The label identifies the entailed one.
    pairs: Annotated[tuple[PairOptions, ...], ONE_OR_MORE] = ()  # Each row yields one pair per entry.
    join: JoinedFile | None = None
    keep: dict[Text, TextList] = {}  # A row is kept only if each of these columns has one of the listed values.
    drop: dict[Text, TextList] = {}
    strip: TextList = ()  # Markup to remove from the sentences.
    metaphor_markup: tuple[Name, Name] | None = None  # The text before and after each metaphorical span.
    substitution: bool = False  # True if the other sentence of a pair was made by replacing the metaphorical words.
    language: Name | None = None
    echo: Annotated[Name, AfterValidator(_ensure_words_placeholder)] | None = None


class DataFile(ReadOptions):
    path: Name
    sha256: Name | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    def expand_pair_options(self) -> list[DataFile]:
        """Return these options merged with each entry of `pairs`, or unchanged if there are no entries."""
        options = (_merge_options(_dump_options(self), _dump_options(pair)) for pair in self.pairs)
        return list(map(DataFile.model_validate, options)) or [self]


class Shard(DataFile):
    """One of the files that a directory or a glob expands to."""


class PublishedResults(FrozenSettings):
    """The values that the paper reports for a dataset."""

    pairs: int
    missing_pairs: dict[str, int] = {}  # The number of pairs that each variant lacks.
    fine_tuned_accuracy: float  # From earlier work, on `met`.
    fine_tuned_caveat: str | None = None


class Card(ReadOptions):
    name: Name
    credit: str | None = None
    licence: str | None = None
    url: str | None = None
    # The report reads these two from built-in cards only, since a run directory stores no cards.
    label_caveat: str | None = None  # How the labels differ from entailment. Rankings prefer datasets without one.
    published: PublishedResults | None = None
    distinct: bool = False  # Deduplicate by premise, hypothesis and label.
    files: Annotated[tuple[DataFile, ...], ONE_OR_MORE, Field(min_length=1)]
    labels: dict[Text, Annotated[GoldLabel, make_choice_validator(GoldLabel)]] = {}
    variants: dict[Name, DataFile] = {}


def find_cards(names: Iterable[str]) -> list[Card]:
    """Resolve dataset names to cards.

    Args:
        names: Built-in names, collections, card files, data files, directories or globs.

    Returns:
        The distinct cards. A collection or an `instances.parquet` can yield several.

    Raises:
        UserError: A name is unknown, a card is invalid, or two different cards have the same name.
    """
    entries: dict[str, tuple[str, Card]] = {}
    for name in chain.from_iterable(COLLECTIONS.get(entry, [entry]) for entry in names):
        for card in _resolve_name(name):
            first_name, first_card = entries.setdefault(card.name, (name, card))
            if first_card != card:
                message = f'Two datasets are named "{card.name}": {first_name} and {name}. Rename one, or use a card.'
                raise UserError(redact_secrets(message))
    return [card for _, card in entries.values()]


@cache
def get_built_in_card_paths() -> dict[str, str]:
    """Return the path of each built-in card, by dataset name."""
    return {path.stem: str(path) for path in sorted(CARD_DIRECTORY.glob("*.yaml"))}


def load_built_in_cards(names: Iterable[str]) -> list[Card]:
    """Load the card of each distinct built-in dataset in `names`, and skip the other names."""
    return [_load_built_in_card(name) for name in dict.fromkeys(names) if name in get_built_in_card_paths()]


@cache
def _load_built_in_card(name: str) -> Card:
    return _read_card(get_built_in_card_paths()[name], name)


def _resolve_name(name: str) -> list[Card]:
    if name in get_built_in_card_paths():
        return [_load_built_in_card(name)]
    file_name = get_file_name(name)
    stem, suffix = posixpath.splitext(file_name)
    if not suffix and "/" not in name and not Path(name).is_dir() and not WILDCARD_PATTERN.search(name):
        error = make_unknown_name_error("dataset", name, [*COLLECTIONS, *get_built_in_card_paths()])
        raise UserError(f"{error} Or pass a data file or a dataset card.{get_missing_path_hint(name)}")
    if suffix.lower() not in (".yaml", ".yml"):
        return _make_default_cards(name)
    card = _read_card(name, file_name if _is_reserved(stem) else stem)
    if _is_reserved(card.name):
        raise UserError(f'{redact_secrets(name)}: the name "{card.name}" is built in. Choose another.')
    return [card]


def _is_reserved(name: str) -> bool:
    """Test whether `name` is built in, so that a user's flute.csv is not mistaken for the published dataset."""
    return name.lower() in (*get_built_in_card_paths(), *COLLECTIONS, POOLED)


def _make_default_cards(name: str) -> list[Card]:
    """Return the card of a data file, directory or glob, or one for each dataset in an `instances.parquet`."""
    path = _resolve_path(name)
    files = _expand_shards(validate_settings(DataFile, {"path": path}, name))
    if len(files) == 1 and (datasets := _list_stored_datasets(files[0].path)):
        return [
            Card(
                name=f"{dataset}.parquet" if _is_reserved(dataset) else dataset,
                files=(DataFile(path=files[0].path, keep={"dataset": (dataset,)}),),
            )
            for dataset in datasets
        ]
    if isinstance(files[0], Shard):
        stem = _derive_shard_set_name(path)
        unreserved_name = f"{stem}.shards"
    else:
        unreserved_name = get_file_name(name)
        stem = posixpath.splitext(strip_compression_suffix(unreserved_name))[0]
    return [validate_settings(Card, {"name": unreserved_name if _is_reserved(stem) else stem, "files": files}, name)]


def _derive_shard_set_name(uri: str) -> str:
    """Return the last name before any wildcard: `test` for `data/test-*.csv`, and `data` for `data/*.csv`."""
    path = uri.partition("?")[0] if "://" in uri else posixpath.normpath(uri)
    if "://" in uri or not Path(path).is_dir():
        path = WILDCARD_PATTERN.split(path)[0]
    return get_file_name(path.rstrip("/-_. ")) or "shards"


def _list_stored_datasets(path: str) -> list[str]:
    """Return the dataset names in an `instances.parquet`, or an empty list for any other file."""
    if infer_format(get_file_name(path)) != "parquet":
        return []
    with locate_file_errors(path), suppress(*READ_ERRORS):  # The reader reports a damaged file.
        table = pl.scan_parquet(fetch_file(path))
        if is_instance_table(table.collect_schema().names()):
            names = table.head(MAX_ROWS).select(
                pl.col("dataset").cast(pl.String).fill_null("").unique(maintain_order=True)
            )
            datasets = names.collect().to_series().to_list()
            return datasets if all(name.strip() for name in datasets) else []
    return []


def _expand_shards(source: DataFile) -> tuple[DataFile, ...]:
    with locate_file_errors(source.path):
        # A checksum describes a single file.
        paths = None if source.sha256 else list_shards(source.path, source.format)
    return (source,) if paths is None else tuple(Shard(**_dump_options(source) | {"path": path}) for path in paths)


def _read_card(uri: str, default_name: str) -> Card:
    with locate_file_errors(uri):
        values = parse_yaml(decode_utf8(fetch_file(uri)), uri, scalars_as_strings=True)
    card = validate_settings(Card, {"name": default_name} | values, uri)
    _validate_variants(card, redact_secrets(uri))
    card_defaults = {key: value for key, value in _dump_options(card).items() if key in ReadOptions.model_fields}

    def apply_defaults(source: DataFile, defaults: dict[str, Any]) -> DataFile:
        options = _merge_options(defaults, _dump_options(source))
        for file in filter(None, (options, options.get("join"))):
            file["path"] = _resolve_path(file["path"], posixpath.dirname(uri))
        if options.get("pairs") and options.get("endings"):
            raise UserError(f"{redact_secrets(uri)}: a file can have `pairs` or `endings`, but not both.")
        return DataFile.model_validate(options)

    files = tuple(file for source in card.files for file in _expand_shards(apply_defaults(source, card_defaults)))
    variants = {name: apply_defaults(source, {}) for name, source in card.variants.items()}
    return card.model_copy(update={"files": files, "variants": variants})


def _validate_variants(card: Card, uri: str) -> None:
    file_only_keys = {"pairs", "endings", "join", "slices", "language", "echo", "metaphor_in", "substitution"}
    for name, source in card.variants.items():
        if name == MET:
            raise UserError(f'{uri}: the name "{MET}" is reserved for the pairs in `files`. Rename the variant.')
        if name.lower() in (*INTERVENTIONS, "probes"):
            raise UserError(f'{uri}: the name "{name}" is reserved for the probes. Rename the variant.')
        if invalid_keys := source.model_fields_set & file_only_keys:
            raise UserError(f"{uri}: `{min(invalid_keys)}` applies to `files`. Remove it from the variant {name}.")


def _dump_options(options: FrozenSettings) -> dict[str, Any]:
    return options.model_dump(exclude_unset=True)


def _merge_options(defaults: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Apply `overrides` to `defaults`. `columns` and `slices` are merged, and other keys are replaced."""
    merged_keys = [key for key in ("columns", "slices") if defaults.get(key) and key in overrides]
    return deepcopy(defaults | overrides | {key: defaults[key] | overrides[key] for key in merged_keys})


def _resolve_path(path: str, base: str = "") -> str:
    if "://" in path:
        return path
    if "://" in base and not path.startswith(("/", "~")):
        scheme, _, directory = base.partition("://")
        return f"{scheme}://{posixpath.normpath(posixpath.join(directory, path))}" + ("/" if path.endswith("/") else "")
    return str((Path(base).expanduser() / Path(path).expanduser()).absolute())

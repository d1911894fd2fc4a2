"""Load a dataset's instances. An instance is one pair in one variant, such as its literal paraphrase."""

import hashlib
import logging
from collections.abc import Collection
from dataclasses import dataclass, field

import polars as pl

from metaphor.config.sweep import INTERVENTIONS, MASKS, PROBES
from metaphor.data.card import CARD_DIRECTORY, Card, DataFile, JoinedFile, Shard
from metaphor.data.duplicates import count_duplicates
from metaphor.data.ids import assign_ids, merge_equivalent_groups
from metaphor.data.instance_tables import split_variants
from metaphor.data.io.cells import is_blank
from metaphor.data.io.download import fetch_file
from metaphor.data.io.file_types import get_file_name
from metaphor.data.io.sheets import ROW_NUMBER, NoRowsError
from metaphor.data.joins import read_joined_sheet
from metaphor.data.labels import log_merged_labels
from metaphor.data.masks import build_masks
from metaphor.data.metaphor_words import MARKED_PREFIX
from metaphor.data.normalization import compute_sentence_keys, normalize_sentence
from metaphor.data.pair_readers import read_pairs, read_paraphrases
from metaphor.data.probes import build_probes
from metaphor.data.sampling import add_sample_order
from metaphor.data.slices import collect_slices, concat_files
from metaphor.errors import locate_file_errors, redact_secrets
from metaphor.runs.manifest import VariantMetadata
from metaphor.schema import INSTANCES, LIT, MET, SIDES

log = logging.getLogger(__name__)


@dataclass
class Dataset:
    """The loaded pairs of a dataset, with one table per variant."""

    name: str
    variants: dict[str, pl.DataFrame] = field(default_factory=dict)  # The loaded variants. Always includes `met`.
    available_variants: list[str] = field(default_factory=list)  # All variants that can be loaded.
    file_hashes: dict[str, dict[str, str]] = field(default_factory=dict)  # Variant -> file label -> SHA-256.
    has_source_ids: bool = False  # True if every pair id is a unique id from the files.
    # `content_sha256` covers each `pair_id`'s group before normalization, so that it depends only on the exact text.
    exact_groups: pl.DataFrame | None = None

    def describe_variant(self, variant: str) -> VariantMetadata:
        pairs = self.variants[variant]
        if self.exact_groups is not None:
            pairs = pairs.update(self.exact_groups, on="pair_id")
        return VariantMetadata(
            pairs=pairs.height,
            content_sha256=compute_content_hash(pairs.select("pair_id", "group_id", *SIDES, "gold")),
            files=self.file_hashes.get(variant, self.file_hashes[MET]),
        )

    def read_file(self, variant: str, source: DataFile | JoinedFile) -> bytes:
        content = fetch_file(source.path, source.sha256)
        self.file_hashes.setdefault(variant, {})[format_file_label(source.path)] = hashlib.sha256(content).hexdigest()
        return content


def format_file_label(path: str) -> str:
    """Return the name under which a run directory records a data file."""
    return redact_secrets(path).removeprefix(f"{CARD_DIRECTORY}/")


def compute_content_hash(table: pl.DataFrame) -> str:
    """Return the SHA-256 of the cells of `table`. Run directories record it, so its definition must not change."""
    content = pl.concat_str(pl.all(), separator="\x1f").str.join("\x1e").cast(pl.Binary)
    return hashlib.sha256(table.select(content).item()).hexdigest()


class DatasetLoader:
    """Load a card's original pairs (`met`) eagerly, so that the caller can use them to select other variants."""

    def __init__(self, card: Card) -> None:
        self._card = card
        dataset = self.dataset = Dataset(card.name)
        rows, self._stored_variants = _read_files(card, dataset)
        self._rows = rows
        dataset.has_source_ids = "id" in rows and rows["id"].equals(rows["pair_id"])
        sentence_keys = compute_sentence_keys(rows)
        group_ids = merge_equivalent_groups(rows, sentence_keys)
        dataset.exact_groups = rows.filter(group_ids != rows["group_id"]).select("pair_id", "group_id")
        met = dataset.variants[MET] = _build_original_pairs(rows.with_columns(group_ids), sentence_keys, card)
        log_merged_labels(met, card.name)
        literal_names = [LIT] if any(f"literal_{side}" in rows for side in SIDES) else []
        stored_names = [name for name in self._stored_variants if name not in MASKS]
        self._variant_names = list(dict.fromkeys([*literal_names, *stored_names, *card.variants]))
        dataset.available_variants = [MET, *self._variant_names, *INTERVENTIONS]
        if (counts := count_duplicates(met, sentence_keys)).duplicate_count or counts.contradictory_count:
            log.warning("%s: %s", card.name, counts.format_summary())

    def load_variants(self, requested: Collection[str] | None) -> Dataset:
        """Load the `requested` variants that exist. None selects all but the probes."""
        for name in self._variant_names:
            if requested is None or name in requested:
                self._add_paraphrases(name)
        if probe_names := [name for name in PROBES if name in (requested or ())]:
            carriers = pl.Series([source.echo for source in self._card.files], dtype=pl.String)
            met = self.dataset.variants[MET]
            self.dataset.variants |= build_probes(met, probe_names, carriers.gather(self._rows["file"]))
        if not set(MASKS).isdisjoint(requested or ()):
            self.dataset.variants |= self._load_masks()
        return self.dataset

    def _load_masks(self) -> dict[str, pl.DataFrame]:
        """Build both masked variants. An `instances.parquet` has no annotations, so its stored masks are used."""
        met = self.dataset.variants[MET]
        if self._stored_variants.keys() >= set(MASKS):
            variants = {name: _apply_variant(met, self._stored_variants[name]) for name in MASKS}
            return {name: pairs.with_columns(variant=pl.lit(name))[met.columns] for name, pairs in variants.items()}
        annotations = list(self._rows.select(pl.col(f"^(metaphor_words|{MARKED_PREFIX}(premise|hypothesis))$")))
        if (flags := pl.Series("substitution", [source.substitution for source in self._card.files])).any():
            annotations.append(flags.gather(self._rows["file"]))
        return build_masks(met, pl.DataFrame(annotations))

    def _add_paraphrases(self, name: str) -> None:
        met = self.dataset.variants[MET]
        if source := self._card.variants.get(name):
            with locate_file_errors(source.path):
                paraphrases = read_paraphrases(self.dataset.read_file(name, source), source, self._card)
            pairs = _match_paraphrases(met, paraphrases)
        elif name in self._stored_variants:
            pairs = _apply_variant(met, self._stored_variants[name])
        else:
            pairs = _build_literal_variant(met, self._rows)
        if missing_count := met.height - pairs.height:
            log.warning(
                "%s: %d of %d pairs have no usable paraphrase in %s, and are excluded from that variant.",
                *(self._card.name, missing_count, met.height, name),
            )
        if changed_count := pairs.join(met, on=["pair_id", "gold"], how="anti").height:
            log.info("%s: %s changes the label of %s pairs.", self._card.name, name, f"{changed_count:,}")
            log_merged_labels(pairs, f"{self._card.name}, {name}")
        if pairs.height:
            self.dataset.variants[name] = pairs.with_columns(variant=pl.lit(name)).select(INSTANCES.names())


def load_dataset(card: Card, requested: Collection[str] | None = None) -> Dataset:
    """Load a dataset.

    Args:
        card: The dataset's card.
        requested: The variants to load. None selects all but the probes.

    Returns:
        The original pairs (`met`), and each requested variant that exists.

    Raises:
        UserError: A file cannot be fetched, or is invalid.
    """
    return DatasetLoader(card).load_variants(requested)


def _read_files(card: Card, dataset: Dataset) -> tuple[pl.DataFrame, dict[str, pl.DataFrame]]:
    """Return the original pairs, and the rows of each other variant that is stored beside them."""
    frames = []
    if shard_names := [get_file_name(source.path) for source in card.files if isinstance(source, Shard)]:
        listing = ", ".join(shard_names[:10]) + (", ..." if len(shard_names) > 10 else "")
        log.info("%s: reading shard_count=%d: %s", card.name, len(shard_names), listing)
    for file_index, source in enumerate(card.files):
        joined_sheet = None
        if source.join:
            with locate_file_errors(source.join.path):
                joined_sheet = read_joined_sheet(dataset.read_file(MET, source.join), source.join)
        with locate_file_errors(source.path):
            try:
                rows = read_pairs(dataset.read_file(MET, source), source, card.labels, joined_sheet)
                frames.append(rows.with_columns(file=file_index))
            except NoRowsError as error:
                if not isinstance(source, Shard) or (not frames and source is card.files[-1]):
                    raise
                log.warning("%s is skipped: %s", format_file_label(source.path), error)
    rows, variant_rows = split_variants(concat_files(frames))
    rows = collect_slices(rows, card)
    rows = assign_ids(_deduplicate_pairs(rows, card.name) if card.distinct else rows, card.name)
    return rows, {
        name: frame.join(rows["file", "id", "pair_id"], on=["file", "id"]) for name, frame in variant_rows.items()
    }


def _deduplicate_pairs(rows: pl.DataFrame, dataset_name: str) -> pl.DataFrame:
    """Keep the first row of each premise, hypothesis and label, with the union of its duplicates' slices."""
    slices = pl.col("slices").explode().drop_nulls().unique(maintain_order=True)
    distinct = rows.group_by(*SIDES, "gold", maintain_order=True).agg(pl.exclude("slices").first(), slices)
    if distinct.height < rows.height:
        log.info(
            "%s: the card keeps the %s distinct pairs of %s.", dataset_name, f"{distinct.height:,}", f"{rows.height:,}"
        )
    return distinct


def _build_original_pairs(rows: pl.DataFrame, sentence_keys: pl.DataFrame, card: Card) -> pl.DataFrame:
    return (
        add_sample_order(rows, sentence_keys)
        .with_columns(
            dataset=pl.lit(card.name),
            variant=pl.lit(MET),
            metaphor_in=_infer_metaphor_side(rows),
        )
        .select(INSTANCES.names())
        .cast(INSTANCES)
    )


def _infer_metaphor_side(rows: pl.DataFrame) -> pl.Expr:
    """Use `metaphor_in` from the row or its card, or else infer it from the sides that have a paraphrase."""
    premise_differs, hypothesis_differs = (
        normalize_sentence(_get_literal_column(rows, side)) != normalize_sentence(pl.col(side))
        if f"literal_{side}" in rows
        else pl.lit(False)
        for side in SIDES
    )
    conditions = {
        "both": premise_differs & hypothesis_differs,
        "premise": premise_differs,
        "hypothesis": hypothesis_differs,
    }
    inferred_side = pl.coalesce(pl.when(condition).then(pl.lit(side)) for side, condition in conditions.items())
    return pl.coalesce("metaphor_in", inferred_side) if "metaphor_in" in rows else inferred_side


def _get_literal_column(rows: pl.DataFrame, side: str) -> pl.Expr:
    column = pl.col(f"literal_{side}")
    return pl.when(~is_blank(column)).then(column) if f"literal_{side}" in rows else pl.lit(None, pl.String)


def _build_literal_variant(met: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
    """Build the `lit` variant. An empty cell keeps the original, and a pair whose metaphor remains is excluded."""
    literal_columns = rows.with_columns(_get_literal_column(rows, side).alias(f"new_{side}") for side in SIDES).select(
        "^new_.*$"
    )
    has_literal = {side: pl.col(f"new_{side}").is_not_null() for side in SIDES}
    is_metaphor_removed = (
        has_literal[side] | ~pl.col("metaphor_in").is_in([side, "both"]).fill_null(False) for side in SIDES
    )
    return (
        met.hstack(literal_columns)
        .filter(pl.any_horizontal(has_literal.values()), *is_metaphor_removed)
        .with_columns(pl.coalesce(f"new_{side}", side).alias(side) for side in SIDES)
    )


def _match_paraphrases(met: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
    """Match paraphrases to pairs by original text. The nth occurrence of a pair takes the nth paraphrase.

    Exact matches come first. The remaining pairs and rows are then matched by their comparison keys.
    """
    original_columns = {side: f"original_{side}" if f"original_{side}" in rows else side for side in SIDES}
    pairs, paraphrases, matches = met.select("pair_id", *SIDES), rows.select(ROW_NUMBER, **original_columns), []
    occurrence = pl.int_range(pl.len()).over(SIDES).alias("occurrence")
    for key in (pl.col(SIDES), normalize_sentence(pl.col(SIDES))):
        left, right = (table.with_columns(key).with_columns(occurrence) for table in (pairs, paraphrases))
        matches.append(match := left.join(right, on=[*SIDES, "occurrence"]).select("pair_id", ROW_NUMBER))
        pairs = pairs.join(match, on="pair_id", how="anti", maintain_order="left")
        paraphrases = paraphrases.join(match, on=ROW_NUMBER, how="anti", maintain_order="left")
    return _apply_variant(met, rows.join(pl.concat(matches), on=ROW_NUMBER))


def _apply_variant(met: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
    """Replace each pair's sentences and labels with those of the row that has its `pair_id`, and drop other pairs."""
    columns = [name for name in (*SIDES, "gold", "source_label") if name in rows]
    pairs = met.drop(columns).join(rows.select("pair_id", *columns), on="pair_id", maintain_order="left")
    return pairs.filter(~pl.any_horizontal(is_blank(pl.col(SIDES))))

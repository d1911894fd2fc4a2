"""Match a dataset's current pairs to the recorded ones, and detect edits."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import polars as pl
from rapidfuzz import process
from rapidfuzz.distance import Indel

from metaphor.schema import MET, SIDES

REMOVED = "was removed"
_CONTENT_COLUMNS = (*SIDES, "gold")
# Without ids, a current pair is an edit of a recorded pair if their normalized Indel similarity is at least this.
_MIN_SIMILARITY = 0.8
_MAX_COMPARISONS = 50_000_000
_MAX_LISTED_EDITS = 10
_CARRIER_PREFIX_LENGTH = 5  # This many characters after a premise identify its decoy's carrier sentence.
_NORMALIZED_CONTENT = pl.concat_str(_CONTENT_COLUMNS).str.to_lowercase().str.replace_all(r"\W", "")


@dataclass(frozen=True)
class Reconciliation:
    variants: dict[str, pl.DataFrame]  # The current pairs. Recorded pairs keep their keys and rank first.
    removals: pl.DataFrame  # The recorded instances that no longer exist, with a null `gold`.
    edits: pl.DataFrame  # The `variant`, `pair_id`, `premise` and `change` of each instance that differs.


def reconcile_instances(
    variants: dict[str, pl.DataFrame],
    recorded: pl.DataFrame,
    compared_variants: Collection[str],
    *,
    is_unchanged: bool,
    has_source_ids: bool,
    compare_metaphor_side: bool,
    previous_keys: pl.Series | None = None,
) -> Reconciliation:
    """Compare the current `variants` with the `recorded` instances.

    Args:
        variants: The current rows of each variant.
        recorded: The dataset's recorded instances.
        compared_variants: The variants that were reloaded, and so can have edits.
        is_unchanged: Whether the content hash of `met` is the recorded one.
        has_source_ids: Whether `pair_id` comes from the file, and so is stable across edits.
        compare_metaphor_side: Whether a changed `metaphor_in` is an edit.
        previous_keys: The keys of all pairs in the previous file. None of those pairs is an edit of another.

    Returns:
        The variants with recorded keys, the removals and the edits.
    """
    old = recorded.filter(variant=MET)
    variants = assign_recorded_keys(
        variants, old, match_ids=is_unchanged or has_source_ids, fuzzy=not is_unchanged, previous_keys=previous_keys
    )
    variants = _restore_recorded_decoys(variants, recorded)
    current = pl.concat(variants.values()).select(
        "variant", "pair_key", pl.col("pair_id", "metaphor_in", *_CONTENT_COLUMNS).name.suffix("_current")
    )
    rows = recorded.filter(pl.col("variant").is_in(list(compared_variants))).join(
        current, on=["variant", "pair_key"], how="left"
    )
    is_removed = pl.col("gold_current").is_null()
    # A migrated run may have placeholder text for `met`, so that text is compared only if its file changed.
    is_compared = dict.fromkeys(_CONTENT_COLUMNS, (pl.col("variant") != MET) | (not is_unchanged))
    is_compared["metaphor_in"] = pl.lit(compare_metaphor_side)
    changes = (
        pl.when(should_compare, pl.col(name).ne_missing(pl.col(f"{name}_current"))).then(pl.lit(f"has a new {name}"))
        for name, should_compare in is_compared.items()
    )
    edits = rows.sort(pl.col("variant") != MET, "sample_rank").select(
        *("variant", "pair_key", "premise"),
        pair_id=pl.coalesce("pair_id_current", "pair_id"),
        change=pl.coalesce(pl.when(is_removed).then(pl.lit(REMOVED)), *changes),
    )
    removals = rows.filter(is_removed).select(recorded.columns).with_columns(gold=pl.lit(None, pl.String))
    return Reconciliation(variants, removals, edits.drop_nulls("change"))


def format_edits(edits: pl.DataFrame) -> str:
    """Return an indented line for each of the first `_MAX_LISTED_EDITS` edited pairs."""
    edits = edits.unique("pair_key", keep="first", maintain_order=True)
    lines = []
    for edit in edits.head(_MAX_LISTED_EDITS).iter_rows(named=True):
        location = edit["pair_id"] if edit["variant"] == MET else f"{edit['pair_id']} in {edit['variant']}"
        lines.append(f"pair {location} {edit['change']} (its premise was {edit['premise'][:60]!r})")
    if edits.height > _MAX_LISTED_EDITS:
        lines.append(f"and {edits.height - _MAX_LISTED_EDITS:,} more")
    return "".join(f"\n    {line}" for line in lines)


def assign_recorded_keys(
    variants: dict[str, pl.DataFrame],
    old: pl.DataFrame,
    *,
    match_ids: bool,
    fuzzy: bool,
    previous_keys: pl.Series | None = None,
) -> dict[str, pl.DataFrame]:
    """Give each pair that matches one in `old` its recorded key and rank. Rank the other pairs after them."""
    if not old.height:
        return variants
    matches = _match_pairs(old, variants[MET], match_ids=match_ids, fuzzy=fuzzy, previous_keys=previous_keys)
    pairs = variants[MET].select("pair_key", "sample_rank").join(matches, on="pair_key", how="left")
    pairs = pairs.select(
        "pair_key",
        key=pl.coalesce("old_key", "pair_key"),
        is_new=pl.col("old_key").is_null(),
        rank=pl.coalesce("old_rank", pl.col("sample_rank") + old["sample_rank"].max()),
    )
    # A new pair can have the text, and so the key, that an edited pair once had.
    has_collision = pl.col("is_new") & (pl.col("key").is_in(old["pair_key"].implode()) | pl.col("key").is_duplicated())
    while pairs.select(has_collision.any()).item():
        pairs = pairs.with_columns(
            key=pl.when(has_collision).then(pl.col("key") + pl.col("rank").cast(pl.UInt64)).otherwise("key")
        )
    return {
        name: rows.join(pairs, on="pair_key", maintain_order="left")
        .with_columns(pair_key="key", sample_rank="rank")
        .select(rows.columns)
        for name, rows in variants.items()
    }


def _match_pairs(
    old: pl.DataFrame, new: pl.DataFrame, *, match_ids: bool, fuzzy: bool, previous_keys: pl.Series | None
) -> pl.DataFrame:
    """Return the `old_key` and `old_rank` of each matched `pair_key`. The strictest criteria are applied first."""
    old = old.select("pair_id", *_CONTENT_COLUMNS, old_key="pair_key", old_rank="sample_rank")
    new, match_tables = new.select("pair_id", *_CONTENT_COLUMNS, "pair_key"), []

    def accept_matches(matches: pl.DataFrame) -> None:
        nonlocal old, new
        match_tables.append(matches.select("pair_key", "old_key", "old_rank"))
        old, new = old.join(matches, on="old_key", how="anti"), new.join(matches, on="pair_key", how="anti")

    def match_exactly(*columns: str) -> None:
        occurrence = pl.int_range(pl.len()).over(columns).alias("occurrence")
        accept_matches(old.with_columns(occurrence).join(new.with_columns(occurrence), on=[*columns, "occurrence"]))

    match_exactly("pair_id", *_CONTENT_COLUMNS)
    if fuzzy:
        match_exactly(*_CONTENT_COLUMNS)
        new = new if previous_keys is None else new.remove(pl.col("pair_key").is_in(previous_keys.implode()))
    if match_ids:
        match_exactly("pair_id")
    if fuzzy:
        match_exactly(*SIDES)
    if fuzzy and not match_ids:
        # Too many candidates means that a whole column was edited. Blocking keys then reduce the comparisons.
        for blocking_key in (_NORMALIZED_CONTENT, *(pl.struct(side, "gold") for side in SIDES), pl.col("pair_id")):
            if old.height * new.height > _MAX_COMPARISONS:
                accept_matches(_match_similar_by_key(blocking_key, old, new))
        if 0 < old.height * new.height <= _MAX_COMPARISONS:
            accept_matches(_match_most_similar(old, new))
    return pl.concat(match_tables)


def _join_sides(pairs: pl.DataFrame, suffix: str = "") -> list[str]:
    return pairs.select(pl.concat_str((name + suffix for name in SIDES), separator="\n")).to_series().to_list()


def _match_similar_by_key(blocking_key: pl.Expr, old: pl.DataFrame, new: pl.DataFrame) -> pl.DataFrame:
    old, new = (
        pairs.with_columns(blocking_key=blocking_key).unique("blocking_key", keep="none") for pairs in (old, new)
    )
    candidates = old.join(new, on="blocking_key")
    scores = process.cpdist(
        _join_sides(candidates), _join_sides(candidates, "_right"), scorer=Indel.normalized_similarity
    )
    return candidates.filter(scores >= _MIN_SIMILARITY)


def _match_most_similar(old: pl.DataFrame, new: pl.DataFrame) -> pl.DataFrame:
    """Match each `old` pair to the most similar `new` pair with its label, unless that has a better match."""
    scores = process.cdist(
        _join_sides(old), _join_sides(new), scorer=Indel.normalized_similarity, score_cutoff=_MIN_SIMILARITY
    )
    scores *= np.equal.outer((old["gold"] == old["gold"][0]).to_numpy(), (new["gold"] == old["gold"][0]).to_numpy())
    best_matches = old.with_columns(new["pair_key"].gather(np.argmax(scores, axis=1)), score=np.max(scores, axis=1))
    return best_matches.filter(pl.col("score") > 0).sort("score", descending=True).unique("pair_key", keep="first")


def _restore_recorded_decoys(variants: dict[str, pl.DataFrame], recorded: pl.DataFrame) -> dict[str, pl.DataFrame]:
    """Restore the decoy words of unedited pairs. They come from other rows, whose edits could change them."""
    if "decoy" not in variants:
        return variants
    unedited = variants[MET].join(recorded.filter(variant=MET), on=["pair_key", *SIDES], how="semi")
    recorded_decoys = recorded.filter(variant="decoy").select("pair_key", recorded_premise="premise")
    prefix_lengths = unedited.select(
        "pair_key", prefix_length=pl.col("premise").str.len_chars() + _CARRIER_PREFIX_LENGTH
    )
    recorded_decoys = recorded_decoys.join(prefix_lengths, on="pair_key")
    # The words are redrawn if the card's carrier sentence has changed.
    prefix_length = pl.col("prefix_length")
    has_same_carrier = pl.col("recorded_premise").str.head(prefix_length) == pl.col("premise").str.head(prefix_length)
    decoys = variants["decoy"].join(recorded_decoys, on="pair_key", how="left", maintain_order="left")
    decoys = decoys.with_columns(premise=pl.when(has_same_carrier).then("recorded_premise").otherwise("premise"))
    return variants | {"decoy": decoys.drop("recorded_premise", "prefix_length")}

"""Parse the values that datasets use for gold labels and for `metaphor_in`."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import polars as pl

from metaphor.config.validation import normalize_label
from metaphor.data.io.sheets import ROW_NUMBER
from metaphor.data.normalization import normalize_sentence
from metaphor.errors import FileFormatError
from metaphor.schema import ENTAILMENT, NOT_ENTAILMENT

log = logging.getLogger(__name__)

_ENTAILMENT_WORDS = ("entailment", "entailed", "entails", "entail", "entailing")
_CONTRADICTION_WORDS = ("contradiction", "contradicted", "contradicts", "contradict", "contradictory")
_GOLD_BY_LABEL = {
    **dict.fromkeys((*_ENTAILMENT_WORDS, "e", "yes", "y", "true", "t"), ENTAILMENT),
    **dict.fromkeys((*_CONTRADICTION_WORDS, "neutral", "other", "n", "c", "ne", "no", "false", "f"), NOT_ENTAILMENT),
    **{prefix + word: NOT_ENTAILMENT for prefix in ("not", "non", "no", "doesnot") for word in _ENTAILMENT_WORDS},
}
_SIDE_BY_LABEL: dict[str, str | None] = {
    **dict.fromkeys(("premise", "sentence1", "p"), "premise"),
    **dict.fromkeys(("hypothesis", "sentence2", "h"), "hypothesis"),
    **dict.fromkeys(("neither", "none"), "neither"),
    **dict.fromkeys(("", "either")),
    "both": "both",
}
_NUMBER_PATTERN = re.compile(r"[-+]?\d+([.,]\d+)?")


def read_labels(rows: pl.DataFrame, card_labels: Mapping[str, str], class_names: Sequence[str] = ()) -> pl.DataFrame:
    """Return `gold` and `source_label`. `class_names` are the file's names for the labels 0, 1, ..."""
    gold_by_label = _GOLD_BY_LABEL | {normalize_label(label): gold for label, gold in card_labels.items()}
    # A numeric class name is uninformative, and a number in the card always refers to the stored value.
    names = {str(index): name for index, name in enumerate(class_names) if not _NUMBER_PATTERN.fullmatch(name.strip())}
    for class_id, name in names.items():
        if (gold := gold_by_label.get(normalize_label(name))) and gold_by_label.setdefault(class_id, gold) != gold:
            raise FileFormatError(
                f'the file names its label {class_id} "{name[:60]}", but the card maps {class_id} to '
                f"{gold_by_label[class_id]}. Remove the numbers from the card's `labels:` to use the file's names."
            )
    if names:
        gold_by_label.pop("-1", None)
    if unknown_label := _find_unknown_label(rows, "gold", gold_by_label):
        row_number, label = unknown_label
        raise FileFormatError(_format_unknown_label(label.strip(), names), row_number)
    source_labels = {label: names.get(normalize_label(label), label).strip() for label in rows["gold"].unique()}
    return rows.select(_map_labels(rows["gold"], gold_by_label), source_label=pl.col("gold").replace(source_labels))


def log_merged_labels(pairs: pl.DataFrame, name: str) -> None:
    """Log each gold label that several distinct source labels map to, with the pair count of each."""
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    spellings: dict[str, str] = {}
    labels = pairs.select("gold", "source_label").drop_nulls()
    for gold, label, count in labels.group_by(pl.all(), maintain_order=True).len().iter_rows():
        counts[gold][spellings.setdefault(normalize_label(label), label)] += count
    for gold, label_counts in counts.items():
        if len(label_counts) > 1:
            listing = ", ".join(f"{label[:40]} ({count:,})" for label, count in label_counts.most_common(20))
            log.info("%s: the labels %s are merged into %s. `source_label` keeps the originals.", name, listing, gold)


def _format_unknown_label(label: str, class_names: Mapping[str, str]) -> str:
    if not label:
        return "the label is empty. Fill it in, or remove the row."
    key = normalize_label(label)
    if class_names and key == "-1":
        return (
            "the label is -1, which Hugging Face datasets use for a pair with no gold label, as in a hidden test set. "
            "Use a labeled split, such as validation, or exclude these rows with `drop:` in a dataset card."
        )
    if _NUMBER_PATTERN.fullmatch(label) and key not in class_names:
        if class_names:
            return f"the label {label} is not one of the file's classes: {', '.join(class_names.values())[:300]}."
        return (
            f"the label {label} is a number, and datasets number their classes differently. Check this dataset's "
            "documentation. Then use label names, or map each number under `labels:` in a dataset card."
        )
    return (
        f'the label "{class_names.get(key, label)[:60]}" is not known. Write entailment or not_entailment; or, in a '
        "dataset card, map it under `labels:` or exclude its rows with `drop:`."
    )


def read_metaphor_sides(rows: pl.DataFrame, class_names: Sequence[str] = ()) -> pl.Series:
    names = {str(index): name for index, name in enumerate(class_names)}
    rows = rows.with_columns(pl.col("metaphor_in").replace(names))
    if unknown_label := _find_unknown_label(rows, "metaphor_in", _SIDE_BY_LABEL):
        row_number, label = unknown_label
        raise FileFormatError(
            f'metaphor_in="{label[:60]}" is invalid. Write premise, hypothesis, both or neither; or ignore the column '
            "with `columns: {metaphor_in: null}` in a dataset card.",
            row_number,
        )
    return _map_labels(rows["metaphor_in"], _SIDE_BY_LABEL)


def read_ending_indices(rows: pl.DataFrame, headings: Sequence[str], class_names: Sequence[str] = ()) -> pl.Series:
    """Return the index of each row's entailed ending, as text. `headings` are the names of the endings' columns.

    All labels of a file have one form: an index, a column's name or final letter, or the ending's text.
    """
    indices = [str(index) for index in range(len(headings))]
    by_index = dict(zip(indices, indices, strict=True))
    by_name = {normalize_label(heading): index for heading, index in zip(headings, indices, strict=True)}
    if class_names and all(normalize_label(name) in by_name for name in class_names):
        by_index = {str(class_id): by_name[normalize_label(name)] for class_id, name in enumerate(class_names)}
    # A final digit is not accepted, because Fig-QA's label 1 means `ending2`.
    if len({name[:-1] for name in by_name}) == 1:
        by_name |= {name[-1]: index for name, index in by_name.items() if name[-1:].isalpha()}
    candidates = [_map_labels(rows["gold"], mapping) for mapping in (by_index, by_name)]
    complete_candidates = [candidate for candidate in candidates if not candidate.has_nulls()]
    if len(complete_candidates) == 2 and not candidates[0].equals(candidates[1]):
        raise FileFormatError(
            "the labels could be indices from 0, or the names of the endings' columns. Rename the columns."
        )
    if complete_candidates:
        return complete_candidates[0]
    label_key = normalize_sentence(pl.col("gold"))
    by_text = (
        pl.when(normalize_sentence(pl.col(f"ending {index}")) == label_key).then(pl.lit(index)) for index in indices
    )
    candidates.append(rows.select(gold=pl.coalesce(by_text)).to_series())
    best_candidate = min(candidates, key=pl.Series.null_count)
    if best_candidate.has_nulls():
        row_number, label = rows.filter(best_candidate.is_null()).select(ROW_NUMBER, "gold").row(0)
        hint = " A hidden test set has -1 for every label: use a labeled split." if label.strip() == "-1" else ""
        raise FileFormatError(
            f'the label "{label[:60]}" should be the entailed ending\'s index, from 0 to {indices[-1]}, or the name of '
            f"its column ({', '.join(headings)[:300]}), in the same form in every row.{hint}",
            row_number,
        )
    return best_candidate


def _find_unknown_label(rows: pl.DataFrame, column: str, mapping: Mapping[str, str | None]) -> tuple[int, str] | None:
    """Return the row number and value of the first label in `column` that is not in `mapping`."""
    labels = rows.filter(pl.col(column).is_first_distinct()).select(ROW_NUMBER, column).iter_rows()
    return next(((row_number, label) for row_number, label in labels if normalize_label(label) not in mapping), None)


def _map_labels(labels: pl.Series, mapping: Mapping[str, str | None]) -> pl.Series:
    replacements = {label: mapping.get(normalize_label(label)) for label in labels.unique()}
    return labels.replace_strict(replacements, return_dtype=pl.String)

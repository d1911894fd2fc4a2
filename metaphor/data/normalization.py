"""Define when two sentences or slice values are equal, and what a word is. Models always get the original text."""

import polars as pl

from metaphor.schema import SIDES, UNSPACED_SCRIPTS

# A word is a whitespace-delimited token, as in the paper's Table 3. In a script without spaces, it is one character
# together with the adjacent punctuation.
WORD_PATTERN = rf"[^\s\w]*[{UNSPACED_SCRIPTS}][^\s\w]*|[^\s{UNSPACED_SCRIPTS}]+"

_INVISIBLE_PATTERN = r"[\p{Default_Ignorable_Code_Point}\p{Cc}--\s]+"
_ASCII_PUNCTUATION = dict.fromkeys("‘’‚‛ʼ´`", "'") | dict.fromkeys("“”„‟«»", '"') | dict.fromkeys("‐‑‒–—―−", "-")
# A space is insignificant next to punctuation or to a character of a script without spaces.
_BOUNDARY_PATTERN = rf"[\p{{P}}{UNSPACED_SCRIPTS}]"


def normalize_sentence(text: pl.Expr) -> pl.Expr:
    """Return the comparison key of each sentence.

    The key ignores extra whitespace, invisible characters, the Unicode normal form, and the style of quotes and dashes.
    """
    collapsed = _collapse_whitespace(_normalize_characters(text))
    return collapsed.str.replace_all(rf" ({_BOUNDARY_PATTERN}) ?|({_BOUNDARY_PATTERN}) ", "${1}${2}")


def compute_sentence_keys(pairs: pl.DataFrame) -> pl.DataFrame:
    """Return the comparison keys of `premise` and `hypothesis`, under those names."""
    return pairs.select(normalize_sentence(pl.col(SIDES)))


def normalize_slice_value(value: pl.Expr) -> pl.Expr:
    """Return the comparison key of each slice value, which also ignores case and the `.0` of an integer."""
    # Converting to upper case first folds the case of letters such as ß.
    key = normalize_sentence(value).str.to_uppercase().str.to_lowercase()
    return key.str.replace(r"^(-?\d+)\.0+$", "${1}")


def canonicalize_slice_value(value: pl.Expr, *partition_by: str) -> pl.Expr:
    """Replace each slice value with the most frequent spelling of its key. The first spelling wins a tie.

    `partition_by` names the columns within which spellings are compared, such as the dataset and the slice.
    """
    spelling = _collapse_whitespace(value.str.replace_all(r"[\u{ad}\u{200b}\u{200e}\u{200f}\u{2060}\u{feff}]", ""))
    spelling = spelling.str.normalize("NFC")
    most_frequent = spelling.unique(maintain_order=True).get(spelling.unique_counts().arg_max())
    return most_frequent.over(*partition_by, normalize_slice_value(value).alias("slice value key"))


def canonicalize_slices(slices: pl.Series) -> pl.Series:
    """Apply `canonicalize_slice_value` to one dataset's `slices` column, and drop each pair's repeated entries."""
    rows = slices.to_frame("entry").with_row_index()
    entries = rows.filter(pl.col("entry").list.len() > 0).explode("entry").unnest("entry")
    if entries.is_empty():
        return slices
    # Only the distinct spellings are normalized, unless two of them share a key.
    spellings = entries.select("slice", "value").unique()
    if spellings["value"].equals(spellings.select(canonicalize_slice_value(pl.col("value"), "slice")).to_series()):
        return slices
    entries = entries.with_columns(canonicalize_slice_value(pl.col("value"), "slice")).unique(maintain_order=True)
    lists = entries.group_by("index").agg(entry=pl.struct("slice", "value"))
    return rows.update(lists, on="index")["entry"].alias(slices.name)


def count_words(text: pl.Expr) -> pl.Expr:
    """Count the words of each sentence."""
    return text.str.count_matches(WORD_PATTERN)


def extract_words(text: pl.Expr) -> pl.Expr:
    """List the words of each sentence for comparison: in lower case, without leading or trailing punctuation."""
    words = _normalize_characters(text).str.to_lowercase().str.extract_all(WORD_PATTERN)
    return words.list.eval(pl.element().str.replace_all(r"^\W+|\W+$", "")).list.filter(pl.element() != "")


def _normalize_characters(text: pl.Expr) -> pl.Expr:
    return text.str.replace_all(_INVISIBLE_PATTERN, "").str.replace_many(_ASCII_PUNCTUATION).str.normalize("NFKC")


def _collapse_whitespace(text: pl.Expr) -> pl.Expr:
    return text.str.replace_all(r"\s{2,}|[\s--[ ]]", " ").str.strip_chars()

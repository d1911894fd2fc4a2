"""Detect missing values in cells: blanks, spreadsheet errors, and placeholders such as `-` or `n/a`."""

from typing import Literal

import polars as pl

CellKind = Literal["sentence", "key", "paraphrase"]  # A key is an id or a group.

# Replaces a list or an object, which is an error only in a column that is used.
NON_TEXT_MARKER = "\0not text"

# Matches localized errors such as #REF!, #¿NOMBRE? or #N/A, but not hashtags such as #MeToo or #1.
SPREADSHEET_ERROR_PATTERN = (
    r"^(?:#[¡¿]?[^\W\da-z][^\Wa-z]*(?:[ ./][^\Wa-z]+)?[!?]|#[^\W\d]/[^\W\d]|#{3,}|(?:Err|Fehler):\d{3}"
    r"|#(?:NV|YOK|HIÁNYZIK|NEDOSTUPNÝ|NENÍ_K_DISPOZICI|GETTING_DATA|REF|NAME|VALUE|DIV/0|(?i:n/?a)))$"
)

_PUNCTUATION_PATTERN = r"[\p{Pd}−ー?？¿_…]+|\.{2,}"
_MISSING_PATTERN = r"[\p{P}\p{Sm}\s]+|\\n|n[/.]? ?a|n/d|k\. ?a|nan|null|nil|none|missing|empty|blank|tb[acd]|to ?do"
_NO_PARAPHRASE_PATTERN = r"0|x+|same|idem|ditto|unchanged|no change|not applicable"
_PLACEHOLDER_PATTERNS: dict[CellKind, str] = {
    "sentence": _PUNCTUATION_PATTERN,
    "key": rf"{_PUNCTUATION_PATTERN}|[(\[<]?(?:{_MISSING_PATTERN})\.?[)\]>]?",
    "paraphrase": rf"{_PUNCTUATION_PATTERN}|[(\[<]?(?:{_MISSING_PATTERN}|{_NO_PARAPHRASE_PATTERN})\.?[)\]>]?",
}


def is_blank(text: pl.Expr) -> pl.Expr:
    return text.str.contains(r"^[\s\p{Default_Ignorable_Code_Point}]*$").fill_null(True)


def is_spreadsheet_error(text: pl.Expr) -> pl.Expr:
    return _strip_whitespace(text).str.contains(SPREADSHEET_ERROR_PATTERN)


def is_placeholder(text: pl.Expr, kind: CellKind) -> pl.Expr:
    """Test whether `text` denotes a missing value. Words such as `NA` match unless `kind` is "sentence"."""
    return _strip_whitespace(text).str.contains(f"(?i)^(?:{_PLACEHOLDER_PATTERNS[kind]})$")


def _strip_whitespace(text: pl.Expr) -> pl.Expr:
    return text.str.strip_chars().str.strip_chars("\u200b\ufeff")

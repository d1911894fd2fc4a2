"""Detect an example in the prompt's layout inside a response, and whether it is new or restates the input pair."""

import re

import polars as pl

from metaphor.models.definitions import PLACEHOLDER, Prompt
from metaphor.tasks.parsing.mentions import build_label_pattern, normalize_word

_SPLIT_MARKER = "\x1e"
# Base models also generate examples with these prefixes, regardless of the prompt's layout.
_COMMON_PREFIXES = r"(?:premise|question|q|example|input)(?: ?\d+)?:"
# A chat model introduces a restated pair. A base model generates a new example without an introduction.
_INTRODUCTION = (
    r"^ *$|:\W*$|^\s*[#*]|\b(?:let['’]s|let us|let me|we need|to determine|to decide|sure|okay|analy[sz]e)\b"
)


def split_at_example(responses: pl.DataFrame, prompt: Prompt) -> pl.DataFrame:
    """Add the two segments of the normalized `text` column that can contain the answer to `prompt`.

    `before` is the text up to the first example. `after` is the text from there to the next complete example, without
    the pair itself. It is null unless the first example appears to restate the input pair. A response that restates
    the pair to verify its first answer is not split.
    """
    start_pattern, example_pattern = _build_layout_patterns(prompt)
    before, remainder = pl.col("before"), pl.col("remainder")
    parts = pl.col("text").str.replace(start_pattern, f"{_SPLIT_MARKER}$0").str.splitn(_SPLIT_MARKER, 2)
    is_introduced = before.str.contains(_INTRODUCTION) & ~before.str.contains(r"\bexamples\b|\banother\b")
    # A response that begins with whitespace continues the prompt, as a base model's does.
    is_reasoning = ~remainder.str.contains(rf"^\W*{example_pattern}") & ~before.str.contains(r"^\s")
    is_revision = is_reasoning & before.str.contains(r"\b(?:wait|let me|let['’]s (?:re|check|verify|analy))")
    after = remainder.str.replace(rf"^\W*{example_pattern}", "").str.replace(rf"\n{example_pattern}(?s:.*)", "\n")
    return (
        responses.with_columns(parts.struct.rename_fields(["before", "remainder"]).struct.unnest())
        .with_columns(after=pl.when(is_introduced | is_reasoning).then(after))
        .with_columns(before=pl.when(remainder.is_null() | is_revision).then("text").otherwise(before + "\n"))
    )


def _build_layout_patterns(prompt: Prompt) -> tuple[str, str]:
    """Return a pattern for the start of an example, and one for a complete example up to its label."""
    literals = [normalize_word(part) for part in re.split(PLACEHOLDER, prompt.layout)[::2]]
    patterns = [r"\s*".join(map(pl.escape_regex, literal.split())) for literal in literals]
    if len(literals) < 2 or not any(literals):
        return rf"(?m)^ *{_COMMON_PREFIXES}", r"[^\s\S]"
    example_pattern = r"[^\n]+?\s*".join(patterns)
    if re.search(r"\w", literals[0]):
        # The layout starts with a literal prefix, such as "Premise:".
        return rf"(?m)(?:^|[.!?。] ) *(?:{patterns[0]}|{_COMMON_PREFIXES})", example_pattern
    # Reasoning uses arrows too, so "A -> B:" starts an example only if a label or the end of the line follows.
    return (
        rf"(?m)^ *(?:{example_pattern}[^\w\n]*(?:{build_label_pattern(prompt)}[^\w\n]*)?$|{_COMMON_PREFIXES})",
        example_pattern,
    )

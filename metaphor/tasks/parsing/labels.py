"""Parse a label from each stored response."""

import unicodedata

import polars as pl

from metaphor.config.sweep import Parser
from metaphor.models import thinking
from metaphor.models.definitions import Prompt
from metaphor.schema import ENTAILMENT, NOT_ENTAILMENT, UNPARSED
from metaphor.tasks.parsing.examples import split_at_example
from metaphor.tasks.parsing.mentions import build_label_pattern, mark_labels, normalize_text
from metaphor.tasks.parsing.rules import select_label
from metaphor.tasks.parsing.secondary_answers import classify_labels, select_primary_labels, select_secondary_labels


def strip_thinking(answer: pl.Expr, in_thought: pl.Expr) -> pl.Expr:
    """Remove the thinking blocks from `answer`. A block between two texts is replaced with a form feed."""
    is_unclosed = in_thought & ~answer.str.contains(thinking.CLOSING_TAG)
    visible_text = (
        answer.str.replace_all(thinking.BLOCK, "\f")
        .str.replace(f"(?s)^.*{thinking.CLOSING_TAG}", "\f")  # This block was opened in the prompt.
        .str.replace_all(r"^\s*\f\s*|\f$", "")
    )
    return pl.when(is_unclosed).then(pl.lit("")).otherwise(visible_text)


def parse_labels(responses: pl.DataFrame, prompt: Prompt, parser: Parser) -> pl.Series:
    """Return `entailment`, `not_entailment` or `unk` for each row of `responses`.

    `responses` has the columns `answer`, `in_thought` and `cut_off`. `in_thought` is true if the chat template opened
    a thinking block. `cut_off` is true if the response was truncated, and null if that is unknown.
    """
    texts = responses.select(
        text=strip_thinking(pl.col("answer").cast(pl.String), pl.col("in_thought")),
        cut_off=pl.col("cut_off").cast(pl.Boolean),
    )
    if parser == "default":
        parsed = _apply_default_parser(texts, prompt)
    else:
        parsed = texts.select(_apply_authors_parser(pl.col("text"), prompt))
    label = pl.first().replace_strict({True: ENTAILMENT, False: NOT_ENTAILMENT}, default=UNPARSED)
    return parsed.select(prediction=label).to_series()


def _apply_authors_parser(text: pl.Expr, prompt: Prompt) -> pl.Expr:
    """Use the first whitespace-delimited token that is a label word after stripping periods and commas."""
    entailment_word, other_word = (
        unicodedata.normalize("NFC", word.lower()) for word in (prompt.entailment_word, prompt.other_word)
    )
    tokens = text.str.to_lowercase().str.normalize("NFC").str.extract_all(r"\S+")
    words = tokens.list.eval(pl.element().str.strip_chars(".,"))
    return words.list.filter(pl.element().is_in([entailment_word, other_word])).list.first() == entailment_word


def _apply_default_parser(responses: pl.DataFrame, prompt: Prompt) -> pl.DataFrame:
    """Parse the text before the first example in the prompt's layout, or else the text after a restated pair."""
    parts = split_at_example(responses.with_columns(normalize_text(pl.col("text"))), prompt)
    before, after = (_parse_segment(parts.select("cut_off", text=part), prompt) for part in ("before", "after"))
    return before.fill_null(after).to_frame()


def _parse_segment(responses: pl.DataFrame, prompt: Prompt) -> pl.Series:
    """Return true for entailment, false for the other label, and null if `text` contains no answer."""
    text, is_truncated = pl.col("text"), pl.col("cut_off")
    candidates = responses.filter(text.str.contains(build_label_pattern(prompt))).unique()
    if candidates.is_empty():  # Compiling the patterns takes longer than matching them.
        return pl.repeat(None, responses.height, dtype=pl.Boolean, eager=True)
    marked = candidates.with_columns(marked=mark_labels(text, is_truncated, prompt))
    marked = marked.with_columns(marked=classify_labels(pl.col("marked")))
    marked_by_priority = pl.concat(
        marked.with_columns(marked=select_labels(pl.col("marked")))
        for select_labels in (select_primary_labels, select_secondary_labels)
    )
    labeled = marked_by_priority.with_columns(label=select_label(pl.col("marked"), is_truncated)).drop_nulls("label")
    labeled = labeled.unique(responses.columns, keep="first")
    return responses.join(labeled, on=responses.columns, how="left", nulls_equal=True, maintain_order="left")["label"]

"""Render sentences in a prompt's layout."""

import re

import polars as pl

from metaphor.models.definitions import PLACEHOLDER, Template


def render_layout(prompt: Template) -> pl.Expr:
    """Render each row's user turn in the layout of `prompt`. Braces inside a sentence are not substituted."""
    parts = re.split(PLACEHOLDER, prompt.layout)
    return pl.concat_str(pl.col(part) if index % 2 else pl.lit(part) for index, part in enumerate(parts))


def get_placeholders(prompt: Template) -> list[str]:
    """Return the column names that the layout of `prompt` references."""
    return list(dict.fromkeys(re.findall(PLACEHOLDER, prompt.layout)))

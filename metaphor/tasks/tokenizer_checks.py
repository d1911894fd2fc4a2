"""Check that a local model's tokenizer can encode the label words and the input text."""

import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING

import polars as pl

from metaphor.errors import UserError
from metaphor.models.hub import load_model_tokenizer
from metaphor.schema import LOST_TEXT
from metaphor.tasks.labels import LabelTask
from metaphor.tasks.model_tasks import ModelTasks
from metaphor.tasks.prompts.catalog import load_built_in_prompts
from metaphor.tasks.prompts.rendering import get_placeholders

if TYPE_CHECKING:
    from metaphor.models.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_MAX_LISTED_CHARACTERS = 8


def validate_label_words(model_tasks: ModelTasks) -> None:
    """Raise `UserError` if the model cannot generate a label word of a user-defined prompt in `model_tasks`."""
    model = model_tasks.model
    if not model.is_local or model.config.is_classifier:
        return
    for task in model_tasks.tasks:
        if not isinstance(task, LabelTask) or task.prompt in load_built_in_prompts().values() or task.prompt.connective:
            continue
        max_tokens = task.prompt.get_max_tokens(model)
        for word in (task.prompt.entailment_word, task.prompt.other_word):
            description = f'"{word}", a label word of the prompt {task.prompt_name}'
            if (token_count := load_model_tokenizer(model).get_min_token_count(word)) is None:
                raise UserError(
                    f"{model_tasks.name} cannot generate {description}: its tokenizer cannot encode one of the "
                    "characters. Choose another word."
                )
            if token_count > max_tokens and not model.uses_likelihood:
                raise UserError(
                    f"{model_tasks.name} needs {token_count} tokens to generate {description}, but "
                    f"max_tokens={max_tokens}. Increase --max-tokens, or choose a shorter word."
                )


def find_lost_text(model_tasks: ModelTasks) -> pl.DataFrame:
    """Return the `LOST_TEXT` rows for the sentences and prompts of `model_tasks`, and log a warning if needed."""
    model = model_tasks.model
    if not model.is_local:
        return LOST_TEXT.to_frame()
    tokenizer = load_model_tokenizer(model)
    texts = pl.Series("text", [task.prompt.get_fixed_text() for task in model_tasks.tasks])
    for task in model_tasks.tasks:
        texts = pl.concat([texts, *task.build_inputs().select(get_placeholders(task.prompt))]).unique()
    normalized_texts = texts.str.normalize("NFC")
    if not (characters := _find_unknown_characters(normalized_texts, tokenizer)):
        return LOST_TEXT.to_frame()
    rows = texts.filter(normalized_texts.str.contains_any(characters)).to_frame()
    log.warning(
        "%s has no token for %s, so it cannot fully encode %s of its %s sentences and prompts.",
        model_tasks.name,
        _format_characters(characters),
        f"{rows.height:,}",
        f"{len(texts):,}",
    )
    fractions = [
        fraction
        for chunk in rows.iter_slices()
        for fraction in tokenizer.compute_lost_fractions(chunk["text"].to_list())
    ]
    rows = rows.with_columns(revision=pl.lit(model.revision), lost_text=pl.Series(fractions, dtype=pl.Float64))
    return rows.select(LOST_TEXT.names()).filter(pl.col("lost_text") > 0)


def _find_unknown_characters(texts: Iterable[str], tokenizer: Tokenizer) -> list[str]:
    """Return the characters in `texts` that have no token, letters first. This avoids tokenizing every text."""
    # Each character is doubled, because WordPiece can have a token for it at the start of a word but not inside one.
    characters = (char for char in set("".join(texts)) if not char.isspace() and tokenizer.is_lossy(char * 2))
    return sorted(characters, key=lambda char: (not char.isalpha(), char))


def _format_characters(characters: list[str]) -> str:
    text = " ".join(
        char if char.isprintable() else f"U+{ord(char):04X}" for char in characters[:_MAX_LISTED_CHARACTERS]
    )
    return f"{text} and others" if len(characters) > _MAX_LISTED_CHARACTERS else text

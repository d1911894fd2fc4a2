"""Inspect a local model's config and tokenizer to determine its prompt format, and reject an unusable model."""

import re
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from metaphor.config.sweep import ModelEntry
from metaphor.errors import UserError, format_closest_match, format_error
from metaphor.models import thinking
from metaphor.models.config import summarize_config
from metaphor.models.definitions import ModelInput
from metaphor.models.tokenizer import Tokenizer

# These are parameters of `apply_chat_template`, so they never reach the template.
_RESERVED_OPTIONS = {"messages", "add_generation_prompt", "tokenize", "return_dict", "chat_template"}


def inspect_model(
    entry: ModelEntry, model_directory: Path, options: dict[str, Any], *, with_instruction: bool
) -> dict[str, Any]:
    """Return the `LocalModel` fields that the files determine. `options` include the default template options."""
    probe_input = ModelInput("An instruction." if with_instruction else "", "Say yes or no.")
    try:
        config = summarize_config(model_directory, entry.trust_remote_code)
        requested_format = "raw" if config.is_classifier else entry.format
        tokenizer = Tokenizer(
            model_directory, None if requested_format == "auto" else requested_format, options, entry.trust_remote_code
        )
        if requested_format == "chat" and not tokenizer.has_chat_template:
            raise UserError("it has no chat template. Set `format: raw` for it")
        for name in entry.template_options:
            _validate_template_option(name, options, tokenizer, probe_input)
        [tokenized] = tokenizer.encode([probe_input])
        if probe_input.text not in tokenized.text:
            raise UserError("its chat template omits a message whose content is a string. Set `format: raw` for it")
        # If the tokenizer files are missing, Transformers silently builds an empty tokenizer.
        if "yes" not in tokenizer.decode(tokenized.token_ids):
            raise UserError("its tokenizer cannot encode a simple prompt. Check that its tokenizer files exist")
    except Exception as error:  # Transformers raises many exception types for an unreadable model.
        if "trust_remote_code" in str(error) and not entry.trust_remote_code:
            raise UserError(
                f"{entry.model} runs custom code. If you trust it, set `trust_remote_code: true` in its entry."
            ) from error
        raise UserError(f"{entry.model} cannot be evaluated: {format_error(error).rstrip('.')}.") from error
    has_thinking_option = any(value is True and re.search("think|reason", name) for name, value in options.items())
    return {
        "config": config,
        "format": tokenizer.format,
        "template_options": options if tokenizer.format == "chat" else {},
        "thinks": has_thinking_option or bool(re.search(thinking.TRAILING_OPENING_TAG, tokenized.text)),
        "corrections": tokenizer.corrections,
    }


def _validate_template_option(
    name: str, options: dict[str, Any], tokenizer: Tokenizer, probe_input: ModelInput
) -> None:
    """Reject the option `name` if it has no effect, because a template ignores unknown options silently."""
    if isinstance(value := options[name], str) and value.lower() in ("true", "false", "yes", "no", "on", "off"):
        raise UserError(f'the option "{name}" is the string "{value}". Write true or false, with no quotes')
    if name in _RESERVED_OPTIONS or not _is_effective_option(name, options, tokenizer, probe_input):
        identifiers = tokenizer.get_template_identifiers() - _RESERVED_OPTIONS if tokenizer.format == "chat" else set()
        reason = "Its chat template ignores it in this task's prompts. " if name in identifiers else ""
        suggestion = format_closest_match(name, identifiers - {name}, 0.65)
        raise UserError(f'the option "{name}" changes no prompt. {reason}{suggestion}See `template_options`')


def _is_effective_option(name: str, options: dict[str, Any], tokenizer: Tokenizer, probe_input: ModelInput) -> bool:
    """Return whether omitting the option `name`, or changing its value, changes the rendered `probe_input`."""
    other_options = {key: value for key, value in options.items() if key != name}
    other_value = not options[name] if isinstance(options[name], bool) else "1 Jan 2001"
    prompt = tokenizer.render_prompts([probe_input])
    try:
        alternatives = (other_options, other_options | {name: other_value})
        return any(tokenizer.render_prompts([probe_input], alternative) != prompt for alternative in alternatives)
    except (TemplateError, TypeError):  # A template that rejects `other_value` has read the option.
        return True

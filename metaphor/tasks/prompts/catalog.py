"""Load the built-in prompts, and load and validate user-defined prompts."""

import re
from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path

import polars as pl

from metaphor.config.sweep import ConnectiveEntry, ParaphraseKind, PromptEntry, get_prompt_tag
from metaphor.config.validation import normalize_label, parse_yaml, read_text, read_yaml, validate_settings
from metaphor.engines.protocol import PAIR_SEPARATOR
from metaphor.errors import FileFormatError, UserError, format_suggestion, locate_file_errors, make_unknown_name_error
from metaphor.models.definitions import Prompt, Template
from metaphor.schema import CLASSIFIER, ENTAILMENT, NOT_ENTAILMENT, SIDES
from metaphor.tasks.parsing.labels import parse_labels
from metaphor.tasks.prompts.rendering import render_layout

_TEMPLATE_DIRECTORY = Path(__file__).parent
_SWAPPED = "swapped"


@cache
def _load_prompt_file(file_name: str) -> dict[str, Prompt]:
    return {name: Prompt.model_validate(prompt) for name, prompt in read_yaml(_TEMPLATE_DIRECTORY / file_name).items()}


def load_paper_prompts() -> dict[str, Prompt]:
    """Return the five prompts in the paper's Table 7, keyed by name."""
    return _load_prompt_file("table7.yaml")


def load_built_in_prompts() -> dict[str, Prompt]:
    """Return every prompt that `--prompt` accepts by name."""
    continuation = {"continuation": _build_connective_prompt("That is to say,")}
    return load_paper_prompts() | _load_prompt_file("swapped.yaml") | _load_prompt_file("explain.yaml") | continuation


def load_judge_prompts() -> dict[str, Prompt]:
    """Return the judge's prompts, keyed by the audit flag that each sets."""
    return _load_prompt_file("judging.yaml")


def resolve_prompts(choices: Sequence[str | PromptEntry | ConnectiveEntry] | None) -> dict[str, Prompt]:
    """Resolve `choices` to prompts keyed by name. The default is the paper's five prompts."""
    prompts: dict[str, Prompt] = {}
    # `swapped` includes the paper's prompts, which are its baseline.
    groups = (
        [*load_paper_prompts(), *_load_prompt_file("swapped.yaml")] if choice == _SWAPPED else [choice]
        for choice in choices or load_paper_prompts()
    )
    for name, prompt in (_resolve_prompt(choice) for group in groups for choice in group):
        if prompts.setdefault(name, prompt) != prompt:
            raise UserError(f'Two different prompts are named "{name}". Give each its own `name:`.')
    return prompts


def load_paraphrase_prompt(kind: ParaphraseKind, template_path: str | None) -> Template:
    """Load a single-turn paraphrase prompt from `template_path`, or else the built-in one for `kind`."""
    layout = (
        read_text(Path(template_path)).strip()
        if template_path
        else read_yaml(_TEMPLATE_DIRECTORY / "paraphrasing.yaml")[kind]
    )
    with locate_file_errors(template_path or kind):
        _validate_placeholders(layout, ["sentence"], "the prompt")
    return Template(layout=layout)


def _resolve_prompt(choice: str | PromptEntry | ConnectiveEntry) -> tuple[str, Prompt]:
    built_in_prompts = load_built_in_prompts()
    if not isinstance(choice, str):
        entry, source = choice, f'prompt "{choice.name}"'
    elif choice in built_in_prompts:
        return choice, built_in_prompts[choice]
    elif (path := Path(choice)).suffix or "/" in choice:
        content = {"name": path.stem} | parse_yaml(read_text(path), choice, scalars_as_strings=True)
        if get_prompt_tag(content) == "[connective]":
            entry, source = validate_settings(ConnectiveEntry, content, path), choice
        else:
            entry, source = validate_settings(PromptEntry, content, path), choice
    else:
        raise UserError(
            f"{make_unknown_name_error('prompt', choice, [*built_in_prompts, _SWAPPED])} Or give a prompt file."
        )
    with locate_file_errors(source):
        # The other built-in names are not reserved, because existing user prompts may have them.
        if entry.name in (*load_paper_prompts(), CLASSIFIER):
            raise FileFormatError(f'the name "{entry.name}" is built in. Give it another `name:`.')
        if isinstance(entry, PromptEntry):
            return entry.name, _build_prompt(entry)
        return entry.name, _build_connective_prompt(entry.connective.strip())


def _build_connective_prompt(connective: str) -> Prompt:
    if match := re.search(r"\{\w+\}", connective):
        raise FileFormatError(f"the connective contains {match[0]}. Give only the words between the two sentences.")
    if not connective:
        raise FileFormatError('the connective is empty. Give words such as "That is to say,".')
    layout = f"{{premise}} {connective}{PAIR_SEPARATOR} {{hypothesis}}"
    return Prompt(layout=layout, entailment_word="", other_word="", connective=connective)


def _build_prompt(entry: PromptEntry) -> Prompt:
    """Validate `entry`, and append each of its examples to the instruction, rendered with its label word."""
    label_words = {ENTAILMENT: entry.entailment_word.strip(), NOT_ENTAILMENT: entry.other_word.strip()}
    prompt = Prompt(
        instruction=entry.instruction,
        layout=entry.layout.rstrip("\n"),
        entailment_word=label_words[ENTAILMENT],
        other_word=label_words[NOT_ENTAILMENT],
        max_tokens=entry.max_tokens,
    )
    _validate_placeholders(prompt.layout, SIDES, "the layout")
    if match := re.search(r"\{(premise|hypothesis)\}", entry.instruction):
        raise FileFormatError(f"the instruction contains the placeholder {match[0]}. Move it to the layout.")
    responses = pl.DataFrame({"answer": list(label_words.values()), "in_thought": False, "cut_off": False})
    if not all(label_words.values()) or parse_labels(responses, prompt, "default").to_list() != list(label_words):
        raise FileFormatError(
            f'"{prompt.entailment_word}" and "{prompt.other_word}" are not distinguishable in a response. Choose two '
            "different label words, each beginning and ending with a letter or a digit."
        )
    words_by_label = {normalize_label(name): word for label, word in label_words.items() for name in (label, word)}
    lines = [entry.instruction]
    for example_number, example in enumerate(entry.examples, start=1):
        if (word := words_by_label.get(normalize_label(example.label))) is None:
            suggestion = format_suggestion(example.label, dict.fromkeys([*label_words, *label_words.values()]))
            raise FileFormatError(f'example {example_number} has the label "{example.label}". {suggestion}')
        example_text = pl.DataFrame([example.model_dump()]).select(render_layout(prompt)).item()
        lines.append(f"{example_text.rstrip(' ')} {word}")
    prompt_text = "\n".join([*lines, re.sub(r"\{\w+\}", "", prompt.layout)]).casefold()
    for word in label_words.values():
        if word.casefold() not in prompt_text:
            raise FileFormatError(f'the prompt does not contain the label word "{word}". Add it to the instruction.')
    return prompt.model_copy(update={"instruction": "\n".join(lines)})


def _validate_placeholders(layout: str, names: Collection[str], description: str) -> None:
    expected = [f"{{{name}}}" for name in names]
    for placeholder in re.findall(r"\{+\s*\w+\s*\}+", layout):
        if placeholder not in expected:
            raise FileFormatError(
                f"{description} has the unknown placeholder {placeholder}. {format_suggestion(placeholder, expected)}"
            )
    for placeholder in expected:
        if placeholder not in layout:
            raise FileFormatError(f"{description} is missing the placeholder {placeholder}. Add it.")

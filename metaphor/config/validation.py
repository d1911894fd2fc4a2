"""Read and validate YAML settings, with error messages that name the setting and the fix."""

import math
import os
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NoReturn, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, ValidationError, model_validator
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML, events
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from metaphor.config.ray_job import get_missing_path_hint
from metaphor.errors import UserError, decode_utf8, format_suggestion, locate_file_errors, redact_secrets

MAX_YAML_DEPTH = 50
MAX_ALIAS_CHARACTERS = 1_000_000
_SENSITIVE_SETTINGS = {"base_url", "api_key_env", "engine_options", "template_options"}

# A match ends at the start of a key or indentation that has a no-break space where YAML requires U+0020.
_NO_BREAK_SPACE = re.compile(
    r"(?m)(?:^(?: *- )* *|[{,] *)(?=[\w-]+(?::[\xa0\u202f]|[\xa0\u202f]:\s))|^ *(?=-?[\xa0\u202f])"
)


class FrozenSettings(BaseModel):
    """Immutable settings that reject an unknown key and suggest the closest known one."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, value: Any) -> Any:
        for key in value if isinstance(value, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f'there is no setting "{key}". {format_suggestion(str(key), cls.model_fields)}')
        return value


def to_list(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _reject_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _convert_number_to_text(value: object) -> object:
    """Convert a number or Boolean to a string, because YAML parses a label such as `1` or `true` as one."""
    return str(value) if isinstance(value, int | float) else value


def _convert_path_to_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def make_choice_validator(choices: object) -> BeforeValidator:
    names = [name for choice in get_args(choices) for name in get_args(choice) or [choice]]

    def validate_choice(value: object) -> object:
        if value not in names:
            raise ValueError(f'"{value}" is not known. {format_suggestion(str(value), names)}')
        return value

    return BeforeValidator(validate_choice)


ONE_OR_MORE = BeforeValidator(to_list)
REJECT_BOOLEAN = BeforeValidator(_reject_boolean)

Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1), BeforeValidator(_convert_path_to_text)]
Names = Annotated[tuple[Name, ...], ONE_OR_MORE, Field(min_length=1)]
Text = Annotated[str, BeforeValidator(_convert_number_to_text)]
Count = Annotated[int, Field(ge=1, lt=2**31), REJECT_BOOLEAN]
PositiveNumber = Annotated[float, Field(gt=0, allow_inf_nan=False), REJECT_BOOLEAN]


def read_text(path: Path) -> str:
    try:
        with locate_file_errors(str(path)):
            return decode_utf8(path.expanduser().read_bytes())
    except OSError as error:
        hint = get_missing_path_hint(path) if isinstance(error, FileNotFoundError) else ""
        raise UserError(f"Cannot read {path}: {error.strerror}.{hint}") from None


def read_yaml(path: Path) -> dict[str, Any]:
    return parse_yaml(read_text(path), str(path))


class _StringConstructor(SafeConstructor):
    """Constructs every YAML scalar as its source text."""

    yaml_constructors = SafeConstructor.yaml_constructors | {
        f"tag:yaml.org,2002:{kind}": SafeConstructor.construct_scalar
        for kind in ("null", "bool", "int", "float", "timestamp", "value", "merge")
    }


def parse_yaml(text: str, name: str, *, scalars_as_strings: bool = False) -> dict[str, Any]:
    """Parse a YAML 1.2 mapping, so `no` is a string. With `scalars_as_strings`, so are `007` and `true`."""
    yaml = YAML(typ="safe", pure=True)
    if scalars_as_strings:
        yaml.Constructor = _StringConstructor
    try:
        _validate_yaml_structure(text, redact_secrets(name))
        content = yaml.load(text)
    except (YAMLError, KeyError, TypeError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        # The message for a duplicate key quotes both of its values, and either may be a credential.
        problem = re.sub(r'(?s)(duplicate key ".*?") with value .*', r"\1", str(getattr(error, "problem", error)))
        hint = "Indent with spaces, and put text that begins with { or contains a colon in quotes."
        raise UserError(redact_secrets(f"{name}{line}: this is not valid YAML: {problem}. {hint}")) from None
    if not isinstance(content, dict):
        raise UserError(f'{redact_secrets(name)} should contain settings, one "key: value" to a line.')
    return content


def _validate_yaml_structure(text: str, name: str) -> None:
    """Reject misplaced no-break spaces, deep nesting and large alias expansions before constructing any value."""

    def raise_error(position: int, problem: str) -> NoReturn:
        line = text.count("\n", 0, position) + 1
        raise UserError(f"{name}, line {line}: {problem}.") from None

    no_break_message = (
        "it has a no-break space, which YAML does not count as a space. Type an ordinary space in its place"
    )
    no_break_offsets = {match.end() for match in _NO_BREAK_SPACE.finditer(text)}
    anchors: dict[str, tuple[float, int]] = {}  # Each anchor's expanded size and depth.
    parents: list[tuple[str, float, int]] = []  # Each open collection's anchor, start and depth.
    expanded_size, position = 0.0, 0
    try:
        for event in YAML(typ="safe", pure=True).parse(text):
            start, position, depth = event.start_mark.index, event.end_mark.index, 0
            if isinstance(event, events.ScalarEvent):
                if start in no_break_offsets and not event.style:
                    raise_error(start, no_break_message)
                anchors[event.anchor] = (position - start, 0)
            elif isinstance(event, events.AliasEvent):
                size, depth = anchors.get(event.anchor, (0, 0))
                if (expanded_size := expanded_size + size) > MAX_ALIAS_CHARACTERS:
                    raise_error(
                        start, f"its aliases expand to over {MAX_ALIAS_CHARACTERS:,} characters. Use fewer aliases"
                    )
            elif isinstance(event, events.CollectionStartEvent):
                parents.append((event.anchor, start + expanded_size, 1))
                anchors[event.anchor] = (math.inf, 0)  # An alias inside its own anchor expands infinitely.
            elif isinstance(event, events.CollectionEndEvent):
                anchor, start_offset, depth = parents.pop()
                anchors[anchor] = (position + expanded_size - start_offset, depth)
            if len(parents) + depth > MAX_YAML_DEPTH:
                raise_error(start, f"it is nested more than {MAX_YAML_DEPTH} levels deep, which is the limit")
            if parents:
                parents[-1] = (*parents[-1][:2], max(parents[-1][2], depth + 1))
    except MarkedYAMLError as error:
        if offsets := [offset for offset in no_break_offsets if position <= offset <= error.problem_mark.index]:
            raise_error(min(offsets), no_break_message)
        raise


def validate_settings[Settings: FrozenSettings](
    settings_class: type[Settings], values: Mapping[str, Any], source: object = None
) -> Settings:
    """Build `settings_class` from `values`, or raise a `UserError` that names `source` and the invalid setting."""
    try:
        return settings_class.model_validate(values)
    except ValidationError as error:
        message = _format_validation_error(error.errors()[0])
        raise UserError(redact_secrets(f"{source}: {message}" if source else message)) from None


def _format_validation_error(error: ErrorDetails) -> str:
    parts = (part for part in error["loc"] if not str(part).startswith("["))
    location = ", ".join(f"entry {part + 1}" if isinstance(part, int) else part for part in parts)
    if error["type"] == "value_error":
        message = error["msg"].removeprefix("Value error, ").rstrip(".")
    elif error["type"] == "missing":
        message = "this setting is required"
    elif error["type"] == "too_short":
        message = "the list is empty"
    else:
        # A collection can contain any setting, so it may contain a credential too.
        is_sensitive = _SENSITIVE_SETTINGS.intersection(error["loc"]) or isinstance(error["input"], dict | list)
        actual = f"a value of type {type(error['input']).__name__}" if is_sensitive else f"{error['input']!r:.200}"
        message = f"{error['msg'].replace('Input', 'it')}, not {actual}"
    return f"{location}: {message}." if location else f"{message}."


def normalize_label(word: str) -> str:
    """Normalize `word` for comparison: ignore case, whitespace, hyphens and a final period, and map 1.0 to 1."""
    word = re.sub(r"(?<=\d)\.0+$|(?<=\w)\.$", "", unicodedata.normalize("NFKC", word).strip().casefold())
    return re.sub(r"[\s_\u200b\ufeff]+|(?<=\w)[-‐‑–](?=\w)", "", word)

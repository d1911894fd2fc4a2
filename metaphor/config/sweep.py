"""The `Sweep` settings, which the command line, a sweep file and the Python functions all build."""

import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    JsonValue,
    PlainSerializer,
    Tag,
    field_validator,
    model_validator,
)

from metaphor.config.credentials import validate_options
from metaphor.config.paper import PAPER_MODELS, PAPER_TEMPERATURE
from metaphor.config.series import expand_series
from metaphor.config.urls import redact_url, validate_base_url, validate_env_var_name
from metaphor.config.validation import (
    ONE_OR_MORE,
    REJECT_BOOLEAN,
    Count,
    FrozenSettings,
    Name,
    Names,
    PositiveNumber,
    Text,
    make_choice_validator,
    read_yaml,
    to_list,
    validate_settings,
)
from metaphor.errors import UserError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_RUN_DIRECTORY = "outputs/default"
_SERVER_FLAGS = ("base_url", "api_key_env")
# These variants are derived from `met` by rule, to test what a prediction depends on.
PROBES = ("echo", "decoy", "shuffled", "hypothesis-only", "premise-only")
MASKED, MASKED_CONTROL = MASKS = ("masked", "masked-control")
INTERVENTIONS = (*PROBES, *MASKS)
BUILT_IN_VARIANTS = ("met", "lit", "lit-mistral", "probes", *INTERVENTIONS)

# `run` executes every stage of a sweep. Each other command executes one stage.
Command = Literal["run", "paraphrase", "audit"]
ModelRole = Literal["evaluating", "paraphrasing", "judging"]
ExecutorName = Literal["auto", "local", "ray"]
Device = Literal["auto", "cpu"]
Scoring = Literal["generate", "likelihood"]
Dtype = Literal["float32", "bfloat16", "float16"]
Format = Literal["chat", "raw"]
Parser = Literal["default", "authors"]
ParaphraseKind = Literal["literal", "keep-metaphor", "other-side"]
Side = Literal["premise", "hypothesis", "both"]
Auto = Literal["auto"]

Seed = Annotated[int, Field(ge=0, lt=2**63), REJECT_BOOLEAN]
# A URL may contain an API key, which must not reach the recorded settings.
BaseUrl = Annotated[Name, AfterValidator(validate_base_url), PlainSerializer(redact_url, when_used="json")]
Options = Annotated[dict[str, JsonValue], AfterValidator(validate_options)]


class ResourceOptions(FrozenSettings):
    """Execution settings. At the top level of a sweep, they also apply to its paraphrasers and its judge."""

    limit: Count | None = None
    engine: Name = "auto"
    dtype: Annotated[Dtype | Auto, make_choice_validator(Dtype | Auto)] = "auto"
    tensor_parallel: Count | None = None
    requests_per_replica: Count = 50_000
    max_replicas: Count = 8
    calls_per_minute: PositiveNumber | None = None


class ModelOptions(ResourceOptions):
    """Settings of a model entry. At the top level of a sweep, they are defaults for every evaluated model."""

    format: Annotated[Format | Auto, make_choice_validator(Format | Auto)] = "auto"
    parser: Annotated[Parser, make_choice_validator(Parser)] = "default"
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False), REJECT_BOOLEAN] | None = None
    max_tokens: Count | None = None
    scoring: Annotated[Scoring, make_choice_validator(Scoring)] = "generate"
    base_url: BaseUrl | None = Field(None, repr=False)
    api_key_env: Annotated[Name, AfterValidator(validate_env_var_name)] | None = None

    @model_validator(mode="after")
    def _validate_temperature(self) -> Self:
        # vLLM would silently clamp a lower temperature to 0.01.
        if 0 < (self.temperature or 0) < 0.01:
            raise ValueError("temperature should be 0 (greedy), or 0.01 or more")
        return self


class _Entry(ModelOptions):
    model: Name
    name: Name
    revision: Name | None = None
    template_options: Options = {}
    engine_options: Options = {}
    trust_remote_code: bool = False
    base_model: Name | None = None  # Overrides the base model in an adapter's config.


class ModelEntry(_Entry):
    series: Name | None = None  # The report plots a series against `step`, or else against parameter count.
    step: Seed | None = None

    @model_validator(mode="before")
    @classmethod
    def _set_default_name(cls, value: Any) -> Any:
        entry = {"model": value} if isinstance(value, str | os.PathLike) else value
        return (
            {"name": _normalize_model_name(entry["model"]), **entry}
            if isinstance(entry, dict) and "model" in entry
            else entry
        )

    def validate_engine_options(self, reserved_options: set[str]) -> None:
        """Reject `engine_options` in `reserved_options`, which would override the entry's settings."""
        for name in sorted(reserved_options & self.engine_options.keys()):
            raise UserError(f'{self.name}: "{name}" cannot be set under `engine_options`. The entry sets it.')

    def adopt_recorded_name(self, recorded_names: Collection[str]) -> Self:
        """Return the entry renamed to the recorded name of its model directory, unless `name` is explicit."""
        if self.name in recorded_names or self.name != _normalize_model_name(self.model):
            return self
        aliases = [name for name in recorded_names if is_same_model_name(name, self.model)]
        name = self.model if self.model in aliases else next(iter(aliases), self.name)
        return self.model_copy(update={"name": name})


def is_same_model_name(first: str, second: str) -> bool:
    """Return whether `first` and `second` are equal, or are paths to the same directory."""
    return first == second or (_resolve_model_directory(first) or first) == _resolve_model_directory(second)


def _resolve_model_directory(name: Any) -> str | None:
    """Return the absolute directory that `name` refers to, if any. A name in `PAPER_MODELS` is never a path."""
    if not isinstance(name, str | os.PathLike) or str(name).lower() in PAPER_MODELS:
        return None
    with suppress(OSError, RuntimeError):  # Raised for an overlong name, and for an unknown `~user`.
        if (path := Path(name).expanduser()).is_dir():
            return str(path.resolve())
    return None


def _normalize_model_name(model: Any) -> Any:
    """Normalize `model` if it is a directory, so that `ma/` and `./ma` are both named `ma`."""
    return (
        normalized
        if _resolve_model_directory(model) and is_same_model_name(normalized := os.path.normpath(model), model)
        else model
    )


class ParaphraseEntry(_Entry):
    """A variant to generate. `name` is the variant's name."""

    kind: Annotated[ParaphraseKind, make_choice_validator(ParaphraseKind)] = "literal"
    prompt: Name | None = None
    # The side that contains the metaphor, for a dataset that does not specify it.
    side: Annotated[Side, make_choice_validator(Side)] | None = None
    datasets: Names | None = None  # A subset of the sweep's datasets.
    seed: Seed = 0

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: str) -> str:
        if name.lower() in BUILT_IN_VARIANTS:
            raise ValueError(f'"{name}" is the name of a built-in variant. Choose another')
        if not re.fullmatch(r"\w[\w.-]{0,59}", name):
            raise ValueError(f'"{name}" becomes the name of a file. Use up to 60 letters, digits, dots and hyphens')
        return name

    def to_model_entry(self) -> ModelEntry:
        return ModelEntry.model_validate(self.model_dump(include=set(ModelEntry.model_fields) - {"name"}))


class Example(FrozenSettings):
    premise: Text
    hypothesis: Text
    label: Text


class PromptEntry(FrozenSettings):
    name: Name
    instruction: Name
    examples: Annotated[tuple[Example, ...], ONE_OR_MORE] = ()
    layout: str = "{premise} -> {hypothesis}:"
    entailment_word: Text
    other_word: Text
    max_tokens: Count | None = None


class ConnectiveEntry(FrozenSettings):
    """A prompt like `continuation`, with a custom `connective` between the premise and the hypothesis."""

    name: Name
    connective: Name


def get_prompt_tag(value: Any) -> str:
    if isinstance(value, ConnectiveEntry) or (isinstance(value, dict) and "connective" in value):
        return "[connective]"
    return "[entry]" if isinstance(value, dict | PromptEntry) else "[name]"


# A built-in name, a file path, or an inline definition.
PromptChoice = Annotated[
    Annotated[Name, Tag("[name]")]
    | Annotated[PromptEntry, Tag("[entry]")]
    | Annotated[ConnectiveEntry, Tag("[connective]")],
    Discriminator(get_prompt_tag),
]


class GpuType(FrozenSettings):
    """A type of GPU node that the autoscaler can start."""

    accelerator_type: Name
    memory_gb: PositiveNumber
    per_node: Count = 1


class Sweep(ModelOptions):
    """The grid of models × prompts × datasets × variants × seeds to run. `None` selects the default."""

    models: Annotated[tuple[ModelEntry, ...], BeforeValidator(expand_series), Field(min_length=1)] = (
        ModelEntry(model=DEFAULT_MODEL, name=DEFAULT_MODEL),
    )
    datasets: Names = ("sample",)
    prompts: Annotated[tuple[PromptChoice, ...], ONE_OR_MORE, Field(min_length=1)] | None = None
    variants: Names | None = None
    seeds: Annotated[tuple[Seed, ...], ONE_OR_MORE, Field(min_length=1)] = (0,)
    paraphrases: Annotated[tuple[ParaphraseEntry, ...], ONE_OR_MORE] = ()
    judge: ModelEntry | None = None
    out: Name = DEFAULT_RUN_DIRECTORY
    gpus: Annotated[tuple[GpuType, ...], ONE_OR_MORE] = ()
    wait_minutes: PositiveNumber = 45
    executor: Annotated[ExecutorName, make_choice_validator(ExecutorName)] = "auto"
    device: Annotated[Device, make_choice_validator(Device)] = "auto"

    @field_validator("variants")
    @classmethod
    def _expand_probes(cls, names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        """Expand `probes` to the five probes, and either mask to both. Each includes `met`, for comparison."""
        expansions = {"probes": ("met", *PROBES)} | dict.fromkeys(MASKS, ("met", *MASKS))
        groups = (expansions.get(name, (name,)) for name in names or ())
        return names and tuple(dict.fromkeys(name for group in groups for name in group))

    def adopt_recorded_names(self, recorded_names: Collection[str]) -> Self:
        """Return the sweep with each model directory under its name in `recorded_names`, if it has one."""
        return self.model_copy(
            update={"models": tuple(entry.adopt_recorded_name(recorded_names) for entry in self.models)}
        )

    def get_model_entries(self) -> list[ModelEntry]:
        """Return the distinct model entries, with the sweep's options as their defaults."""
        entries_by_name: dict[str, ModelEntry] = {}
        for model in self.models:
            defaults, overrides = self._dump_options(ModelOptions), model.model_dump(exclude_unset=True)
            if self.base_url and overrides.get("base_url", self.base_url) != self.base_url:
                del defaults["api_key_env"]  # The sweep's key must only be sent to the sweep's server.
            entry = ModelEntry.model_validate(defaults | overrides)
            if entry.temperature is None and len(set(self.seeds)) > 1:  # Seeds have no effect on greedy decoding.
                entry = entry.model_copy(update={"temperature": PAPER_TEMPERATURE})
            first = entries_by_name.setdefault(entry.name, entry)
            has_same_settings = first == entry.model_copy(update={"model": first.model})
            if not (has_same_settings and is_same_model_name(first.model, entry.model)):
                raise UserError(f'Two different models are named "{entry.name}". Give each a distinct "name:".')
        return list(entries_by_name.values())

    def get_paraphrase_entries(self) -> list[ParaphraseEntry]:
        defaults = self._dump_options(ResourceOptions) | {"temperature": PAPER_TEMPERATURE}
        return [ParaphraseEntry(**defaults | entry.model_dump(exclude_unset=True)) for entry in self.paraphrases]

    def get_judge_entry(self) -> ModelEntry | None:
        """Return the judge's entry, whose `temperature` defaults to 0."""
        defaults = self._dump_options(ResourceOptions) | {"temperature": 0}
        return ModelEntry(**defaults | self.judge.model_dump(exclude_unset=True)) if self.judge else None

    def get_entries_with_roles(self) -> list[tuple[ModelRole, ModelEntry]]:
        entries_by_role: dict[ModelRole, list[ModelEntry]] = {
            "evaluating": self.get_model_entries(),
            "paraphrasing": [entry.to_model_entry() for entry in self.get_paraphrase_entries()],
            "judging": [judge] if (judge := self.get_judge_entry()) else [],
        }
        return [(role, entry) for role, entries in entries_by_role.items() for entry in entries]

    def get_entry(self, role: ModelRole, name: str) -> ModelEntry:
        """Return the entry with `role` and `name`.

        A rate limit belongs to the API key, so `calls_per_minute` is the minimum over all entries of that model.
        """
        entries = self.get_entries_with_roles()
        entry = next(entry for entry_role, entry in entries if (entry_role, entry.name) == (role, name))
        rate_limits = (other.calls_per_minute for _, other in entries if other.model == entry.model)
        return entry.model_copy(update={"calls_per_minute": min(filter(None, rate_limits), default=None)})

    def _dump_options(self, options_class: type[FrozenSettings]) -> dict[str, Any]:
        return self.model_dump(include=set(options_class.model_fields))


def build_sweep(path: str | os.PathLike[str] | None, flags: Mapping[str, Any]) -> Sweep:
    """Build a sweep from a file and flags.

    Args:
        path: The sweep file, or None to start from the defaults.
        flags: Settings that override the file, including its model entries. A value of None is ignored.

    Returns:
        The validated sweep.

    Raises:
        UserError: A setting is invalid, or the flags would send one server's API key to another.
    """
    sweep = validate_settings(Sweep, read_yaml(Path(path)), path) if path else Sweep()
    overrides = {key: value for key, value in flags.items() if value is not None}
    model_entries = [entry.model_dump(exclude_unset=True, exclude=set(overrides)) for entry in sweep.models]
    models_by_name: dict[str, list[Any]] = {}
    for entry in model_entries:
        models_by_name.setdefault(entry.get("series") or entry["name"], []).append(entry)
    models_by_name |= {entry["name"]: [entry] for entry in model_entries}
    prompts_by_name = {entry.name: [entry] for entry in sweep.prompts or () if not isinstance(entry, str)}
    settings = sweep.model_dump(exclude_unset=True) | {"models": model_entries} | overrides
    resource_keys = overrides.keys() & ResourceOptions.model_fields.keys()
    if sweep.paraphrases and "paraphrases" not in overrides:
        settings["paraphrases"] = [
            entry.model_dump(exclude_unset=True, exclude=resource_keys) for entry in sweep.paraphrases
        ]
    if sweep.judge and "judge" not in overrides:
        settings["judge"] = sweep.judge.model_dump(exclude_unset=True, exclude=resource_keys)
    for key, entries in (("models", models_by_name), ("prompts", prompts_by_name)):
        if key in overrides:  # A flag can select an entry or a series of the file by name.
            settings[key] = [entry for name in to_list(overrides[key]) for entry in _select_entries(name, entries)]
    return _validate_key_routing(sweep, validate_settings(Sweep, settings), overrides)


def _validate_key_routing(file_sweep: Sweep, sweep: Sweep, flags: Mapping[str, Any]) -> Sweep:
    """Return `sweep`, unless `flags` send an API key to a server that `file_sweep` does not send it to."""
    if not any(map(flags.get, _SERVER_FLAGS)):
        return sweep
    file_servers = _group_servers_by_key(file_sweep)
    for variable, servers in _group_servers_by_key(sweep).items():
        if variable == flags.get("api_key_env"):
            if len(servers) > 1:
                raise UserError(f"--api-key-env would send one key to {len(servers)} servers. Set it in their entries.")
        elif new_servers := servers - file_servers.get(variable, servers):
            raise UserError(
                f"The sweep file names {variable} as the key of {min(file_servers[variable])}, so it is not sent to "
                f"{min(new_servers)}. Give that server's key with --api-key-env, or change the file."
            )
    return sweep


def _group_servers_by_key(sweep: Sweep) -> dict[str, set[str]]:
    servers: dict[str, set[str]] = {}
    for options in (sweep, *(entry for _, entry in sweep.get_entries_with_roles())):
        if options.api_key_env and options.base_url:
            servers.setdefault(options.api_key_env, set()).add(redact_url(options.base_url))
    return servers


def _select_entries(name: Any, entries_by_name: Mapping[str, list[Any]]) -> list[Any]:
    if not isinstance(name, str):
        return [name]
    return entries_by_name.get(name) or entries_by_name.get(_normalize_model_name(name), [name])


def build_audit_sweep(path: str | os.PathLike[str] | None, flags: Mapping[str, Any]) -> Sweep:
    """Build the sweep of `metaphor audit`, whose `base_url` and `api_key_env` flags apply to the judge."""
    sweep = build_sweep(path, {key: value for key, value in flags.items() if key not in _SERVER_FLAGS})
    if not sweep.judge:
        return sweep
    overrides = {key: flags[key] for key in _SERVER_FLAGS if flags.get(key) is not None}
    judge = validate_settings(ModelEntry, sweep.judge.model_dump(exclude_unset=True) | overrides)
    return _validate_key_routing(sweep, sweep.model_copy(update={"judge": judge}), overrides)


def build_paraphrase_sweep(path: str | os.PathLike[str] | None, flags: Mapping[str, Any]) -> Sweep:
    """Build the sweep of `metaphor paraphrase`. The `name` flag selects the file's entries, or else creates one."""
    entry_keys = ParaphraseEntry.model_fields.keys() - ResourceOptions.model_fields.keys() - {"datasets"}
    sweep = build_sweep(path, {key: value for key, value in flags.items() if key not in entry_keys})
    overrides = {key: value for key, value in flags.items() if key in entry_keys and value is not None}
    entries = [
        entry.model_dump(exclude_unset=True)
        for entry in sweep.paraphrases
        if overrides.get("name", entry.name) == entry.name
    ]
    if not entries and not {"model", "name"} <= overrides.keys():
        raise UserError("Give --model and --name, or a sweep file with `paraphrases:`.")
    paraphrases = tuple(validate_settings(ParaphraseEntry, entry | overrides) for entry in entries or [{}])
    return _validate_key_routing(sweep, sweep.model_copy(update={"paraphrases": paraphrases}), overrides)

"""The schema of `run.json`: a run directory's definitions, work items and invocations."""

import hashlib
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Self

from pydantic import Field, JsonValue

from metaphor.config.redaction import redact_settings
from metaphor.config.sweep import ParaphraseKind, Side
from metaphor.errors import UserError
from metaphor.models.definitions import NO_GENERATION_SETTINGS, Model, Prompt, RecordedModel, Template
from metaphor.schema import MET

FORMAT_VERSION = 4
RECOVERY_HINT = (
    "Restore it from a copy. Alternatively, move generations/ to a new directory and repeat the commands with that "
    "--out: the stored responses are reused."
)

# A correction also changes these keys of a model's definition.
_CORRECTED_KEYS = {"chat-template": ("format", "template_options"), "server": ("server",)}

# A kind and a name, such as ("model", "llama-3-8b").
DefinitionKey = tuple[str, str]


class VariantMetadata(RecordedModel):
    """The size and checksums of a complete dataset variant, independent of sampling."""

    pairs: int
    content_sha256: str
    files: dict[str, str]  # The SHA-256 of each source file, by path.
    keys: str | None = None  # For `met`, the id in `Plan.samples` of the keys of all pairs, sampled or not.


class DatasetSubset(RecordedModel):
    """A sample of one dataset variant. Each subclass is a kind of work item."""

    dataset: str
    variant: str
    sample: str = ""  # A key of `Plan.samples`.
    size: int = Field(validation_alias="sample_rank", serialization_alias="sample_rank")

    def get_key(self) -> tuple[object, ...]:
        return self.dataset, self.variant

    def get_label(self) -> str:
        return f"{self.dataset}:{self.variant}"

    def get_dependencies(self) -> set[DefinitionKey]:
        """Return the definitions whose modification invalidates this work item."""
        return {("paraphrase", self.get_label())}


class Cell(DatasetSubset):
    """A work item that evaluates one model with one prompt and seed."""

    model: str
    prompt: str
    seed: int

    def get_key(self) -> tuple[object, ...]:
        return self.model, self.prompt, self.dataset, self.variant, self.seed

    def get_dependencies(self) -> set[DefinitionKey]:
        return super().get_dependencies() | {("model", self.model), ("prompt", self.prompt)}


class Paraphrasing(DatasetSubset):
    """A work item that generates a variant."""

    kind: ParaphraseKind
    model_name: str
    model: Model
    prompt: Template
    seed: int
    side: Side | None  # The sentence that contains the metaphor, if the data does not specify it.

    def get_identity(self) -> dict[str, Any]:
        return self.model.get_identity() | {"prompt": self.prompt.layout, "seed": self.seed, "side": self.side}

    def get_dependencies(self) -> set[DefinitionKey]:
        return super().get_dependencies() | {("paraphraser", self.variant)}

    def get_paraphraser_identity(self) -> dict[str, Any]:
        """Return the settings that must be equal for all datasets with this variant name."""
        return {"kind": self.kind} | self.model.get_weights_identity()


class Audit(DatasetSubset):
    """A work item that judges a variant's paraphrases, with one prompt per flag."""

    model_name: str
    model: Model
    prompts: dict[str, Prompt]

    def get_identity(self) -> dict[str, Any]:
        return self.model.get_identity() | {flag: prompt.model_dump() for flag, prompt in self.prompts.items()}

    def get_dependencies(self) -> set[DefinitionKey]:
        return super().get_dependencies() | {("judge", self.get_label())}


class TimeBreakdown(RecordedModel):
    """One model's elapsed seconds by phase. A download that overlaps another model's inference counts as 0."""

    waiting: float  # The startup of Ray, a node and the worker process.
    downloading: float
    loading: float
    answering: float

    def __str__(self) -> str:
        return ", ".join(f"{seconds:,.0f} s {phase}" for phase, seconds in self)


class Usage(RecordedModel):
    """One model's request, token and time totals in one invocation."""

    answered: int = 0
    failed: int = 0
    prompt_tokens: int = 0
    seconds: float = 0
    time: TimeBreakdown | None = None
    # These count every call that an API processed, whether or not its response was usable or stored.
    paid_calls: int = 0
    paid_input_tokens: int = 0
    paid_output_tokens: int = 0
    cached: int = 0  # The number of responses that came from the cache.
    served_by: dict[str, int] = {}  # The number of answers from each model, provider and fingerprint.
    # Each distinct set of sampling parameters. A parameter that the server rejected or ignores is None.
    applied_parameters: list[dict[str, JsonValue]] = []
    dropped_parameters: dict[str, int] = {}  # The number of answers for which each parameter is None.
    model_hash: str | None = None  # Unlike the model's name, this follows a rename and not a replacement.


def hash_model(model: Model) -> str:
    return hashlib.sha256(json.dumps(model.get_identity(), sort_keys=True).encode()).hexdigest()[:16]


class Invocation(RecordedModel):
    started: str
    seconds: float | None = None  # None if the invocation is running or was killed.
    settings: dict[str, JsonValue]
    packages: dict[str, str]
    hardware: dict[str, JsonValue]
    work: dict[str, Usage] = {}


class Manifest(RecordedModel):
    format_version: int = FORMAT_VERSION
    models: dict[str, Model] = {}
    prompts: dict[str, Prompt] = {}
    datasets: dict[str, dict[str, VariantMetadata]] = {}
    invocations: dict[str, Invocation] = {}
    cells: tuple[Cell, ...] = ()
    paraphrasings: tuple[Paraphrasing, ...] = Field((), validation_alias="rewritings", serialization_alias="rewritings")
    audits: tuple[Audit, ...] = ()
    renamed: dict[str, dict[str, str]] = {}  # Maps kind, then previous name, to the current name.

    def get_work_items(self) -> tuple[DatasetSubset, ...]:
        return *self.cells, *self.paraphrasings, *self.audits

    def replace_work_items(self, work_items: Iterable[DatasetSubset]) -> Self:
        """Return a copy that has exactly `work_items`."""
        types, items = {"cells": Cell, "paraphrasings": Paraphrasing, "audits": Audit}, list(work_items)
        fields = {name: tuple(item for item in items if isinstance(item, type_)) for name, type_ in types.items()}
        return self.model_copy(update=fields)

    def iter_subsets(self) -> Iterator[DatasetSubset]:
        """Yield each work item, and the `met` subset that each paraphrasing or audit reads."""
        yield from self.get_work_items()
        yield from (item.model_copy(update={"variant": MET}) for item in (*self.paraphrasings, *self.audits))

    def get_auxiliary_models(self) -> list[tuple[str, Model]]:
        """Return the name and definition of each paraphraser and judge."""
        work_items: list[Paraphrasing | Audit] = [*self.paraphrasings, *self.audits]
        return [(item.model_name, item.model) for item in work_items]

    def get_variant_kinds(self) -> dict[str, ParaphraseKind]:
        """Return the kind of each generated variant. Any other variant is literal."""
        return {item.variant: item.kind for item in self.paraphrasings}

    def get_definitions(self) -> dict[DefinitionKey, dict[str, Any]]:
        """Return the settings behind each name. Datasets are excluded, because they are compared pair by pair."""
        return (
            {("model", name): model.get_identity() for name, model in self.models.items()}
            | {("prompt", name): prompt.model_dump() for name, prompt in self.prompts.items()}
            | {("paraphraser", item.variant): item.get_paraphraser_identity() for item in self.paraphrasings}
            | {("paraphrase", item.get_label()): item.get_identity() for item in self.paraphrasings}
            | {("judge", item.get_label()): item.get_identity() for item in self.audits}
        )


def validate_format_version(version: int, uri: str) -> None:
    if version > FORMAT_VERSION:
        raise UserError(
            f"{uri} has format version {version}, but this release supports at most {FORMAT_VERSION}. Upgrade metaphor."
        )


def find_invalidated_definitions(
    changed_keys: Collection[DefinitionKey], work_items: Iterable[DatasetSubset]
) -> set[DefinitionKey]:
    """Return `changed_keys`, plus the key of each paraphrasing in `work_items` that depends on one of them."""
    dependents = (item for item in work_items if not item.get_dependencies().isdisjoint(changed_keys))
    return {*changed_keys, *(("paraphrase", item.get_label()) for item in dependents if isinstance(item, Paraphrasing))}


def diff_definitions(
    old: Mapping[DefinitionKey, dict[str, Any]], new: Mapping[DefinitionKey, dict[str, Any]]
) -> dict[DefinitionKey, str]:
    """Return a description of each definition that is in both `old` and `new` and differs."""
    diffs = {key: _format_diff(old[key], definition) for key, definition in new.items() if key in old}
    return {key: diff for key, diff in diffs.items() if diff}


def _format_diff(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    keys = [key for key in {**old, **new} if old.get(key) != new.get(key)]
    if added_corrections := set(new.get("corrections", ())) - set(old.get("corrections", ())):
        corrected_keys = {"corrections", *(key for name in added_corrections for key in _CORRECTED_KEYS.get(name, ()))}
        keys = [key for key in keys if key not in corrected_keys]  # A correction does not redefine the model.
    if "scoring" in keys:  # Likelihood scoring implies the generation settings, so they are not listed.
        old, new = ({"scoring": "generate", **definition} for definition in (old, new))
        keys = [key for key in keys if key not in NO_GENERATION_SETTINGS]
    old, new = redact_settings(dict(old)), redact_settings(dict(new))  # A record can contain a credential.
    return "; ".join(f"{key} was {old.get(key)!r}, and is now {new.get(key)!r}" for key in keys)

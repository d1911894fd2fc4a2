"""Resolve each `ModelEntry` to a revision, engine and dtype once, so that a resumed run needs no network."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from metaphor.config.paper import PAPER_TEMPERATURE
from metaphor.config.sweep import ModelEntry, ModelRole, is_same_model_name
from metaphor.engines.registry import API_ENGINES, LOCAL_ENGINES, get_api_provider
from metaphor.errors import UserError
from metaphor.execution.cluster import Cluster
from metaphor.models import hub
from metaphor.models.adapters import is_adapter, read_base_model
from metaphor.models.definitions import (
    COMPUTATION_CORRECTIONS,
    CORRECTIONS,
    DEFAULT_LABEL_MAX_TOKENS,
    NO_GENERATION_SETTINGS,
    ApiModel,
    Checkpoint,
    LocalModel,
    Model,
    ModelConfig,
)
from metaphor.runs.manifest import Audit, Manifest, Paraphrasing
from metaphor.runs.migrations.models import restore_recorded_identity
from metaphor.tasks.evaluate import find_entailment_class

log = logging.getLogger(__name__)

# A template that inserts the current date would change the prompt daily. `date_string` is Llama-3.1's default.
_DEFAULT_TEMPLATE_OPTIONS = {"date_string": "26 Jul 2024", "enable_thinking": False}
_CLASSIFIER_SETTINGS = {"engine": "classifier", "format": "raw", "template_options": {}, **NO_GENERATION_SETTINGS}
_RESERVED_ENGINE_OPTIONS = {"model", "revision", "dtype", "torch_dtype", "tensor_parallel_size", "trust_remote_code"}
_PARAPHRASE_MAX_TOKENS, _THINKING_MAX_TOKENS = 100, 2048


class ModelResolver:
    """Resolves entries to models. A setting that an entry omits defaults to its recorded value in `manifest`."""

    def __init__(self, manifest: Manifest, cluster: Cluster, manifest_with_dropped: Manifest | None = None) -> None:
        self._manifest = manifest
        self._manifest_with_dropped = manifest_with_dropped or manifest
        self._cluster = cluster
        self._known_models = [*manifest.models.values(), *(model for _, model in manifest.get_auxiliary_models())]

    def resolve_evaluated_model(self, entry: ModelEntry) -> Model:
        return self._resolve_model(entry, "evaluating", self._manifest.models.get(entry.name))

    def resolve_auxiliary_model(
        self, entry: ModelEntry, role: ModelRole, recorded_items: Sequence[Paraphrasing | Audit]
    ) -> Model:
        """Resolve a paraphraser or a judge. The last of `recorded_items` with its name supplies recorded settings."""
        matches = (item.model for item in reversed(recorded_items) if is_same_model_name(item.model_name, entry.name))
        recorded = next(matches, None)
        if role == "paraphrasing" and entry.scoring == "likelihood":
            raise UserError(f"{entry.name} must generate its paraphrases. Remove `scoring: likelihood` from it.")
        model = self._resolve_model(entry, role, recorded)
        if model.is_classifier:
            raise UserError(f"{entry.name} is a classifier. Paraphrasing and judging need a generative model.")
        return model

    def resolve_checkpoints(self, entry: ModelEntry, recorded: Model | None) -> tuple[Checkpoint, Checkpoint | None]:
        """Return the checkpoint of `entry`, and that of its base model if it is an adapter."""
        recorded = recorded if recorded and recorded.is_local else None
        checkpoint = self._resolve_checkpoint(entry, entry.model, entry.revision, recorded)
        if recorded and recorded.revision == checkpoint.revision and not (recorded.base or entry.base_model):
            return checkpoint, None  # The record suffices, so a finished run needs no model files.
        base_may_differ = checkpoint.is_folder or entry.base_model or (recorded and recorded.asked_base)
        if recorded and recorded.revision == checkpoint.revision and recorded.base and not base_may_differ:
            return checkpoint, self._resolve_checkpoint(
                entry, recorded.base.source, recorded.base.asked_revision, recorded.base
            )
        directory = hub.fetch_files(checkpoint.source, checkpoint.is_folder, checkpoint.revision, weights=False)
        if not is_adapter(directory):
            if entry.base_model:
                raise UserError(f"{entry.name} is not an adapter. Remove `base_model:`.")
            return checkpoint, None
        name, revision = read_base_model(entry.name, directory)
        if entry.base_model:
            name, revision = entry.base_model, None
        elif checkpoint.is_folder and hub.has_weights(directory):
            return checkpoint, checkpoint
        try:
            if not name:
                raise UserError("Its config names none.")
            base = self._resolve_checkpoint(entry, name, revision, recorded.base if recorded else None)
            if is_adapter(hub.fetch_files(base.source, base.is_folder, base.revision, weights=False)):
                raise UserError(f"{name} is an adapter too.")
        except UserError as error:
            raise UserError(
                f"{entry.name} is an adapter, and needs its base model. {error} See `base_model:`."
            ) from None
        return checkpoint, base

    def _resolve_checkpoint(
        self, entry: ModelEntry, name: str, requested_revision: str | None, recorded: Checkpoint | LocalModel | None
    ) -> Checkpoint:
        """Resolve `name` to a commit or fingerprint. Entries with equal sources and revisions get the same commit."""
        source, is_directory = hub.resolve_source(name)
        if is_directory:
            if requested_revision and name == entry.model:
                raise UserError(f"{entry.name} is a directory, which has no revisions. Remove `revision:`.")
            revision = hub.compute_fingerprint(source, entry.trust_remote_code)
        elif recorded and recorded.source == source and requested_revision in (None, recorded.asked_revision):
            revision = recorded.revision
        else:
            known_commit = self._find_known_commit(source, requested_revision)
            revision = known_commit or hub.resolve_commit(source, requested_revision)
        return Checkpoint(source=source, is_folder=is_directory, revision=revision, asked_revision=requested_revision)

    def _find_known_commit(self, source: str, requested_revision: str | None) -> str | None:
        for model in self._known_models:
            for checkpoint in (model, model.base) if model.is_local else ():
                if checkpoint and (checkpoint.source, checkpoint.asked_revision) == (source, requested_revision):
                    return checkpoint.revision
        return None

    def _resolve_model(self, entry: ModelEntry, role: ModelRole, recorded: Model | None) -> Model:
        model: Model
        if provider := get_api_provider(entry):
            model = _resolve_api_model(entry, role, provider)
        else:
            model = self._resolve_local_model(entry, role, recorded if recorded and recorded.is_local else None)
        if recorded and recorded.get_weights_identity() == model.get_weights_identity():
            if entry.temperature is None and recorded.temperature == PAPER_TEMPERATURE and not model.uses_likelihood:
                raise UserError(  # A conflict check would not cover a renamed model or --replace.
                    f"{entry.name} has results at temperature={PAPER_TEMPERATURE}, and the default is 0. To resume, "
                    f"set --temperature {PAPER_TEMPERATURE}. To run it greedily, set --temperature 0 with another "
                    "name, another --out, or --replace."
                )
            for correction in model.corrections:
                if correction in recorded.unchecked_corrections:
                    log.warning("%s is run again, because %s.", entry.name, CORRECTIONS[correction])
        self._known_models.append(model)
        model = restore_recorded_identity(entry.name, model, self._manifest_with_dropped)
        return model.model_copy(update={"series": entry.series, "step": entry.step})

    def _resolve_local_model(self, entry: ModelEntry, role: ModelRole, recorded: LocalModel | None) -> LocalModel:
        if entry.engine in API_ENGINES:
            raise UserError(f"{entry.name} is not served by {entry.engine}. Give --base-url, or a name as cohere/NAME.")
        checkpoint, base = self.resolve_checkpoints(entry, recorded)
        fields = {
            **dict(checkpoint),
            "base": base,
            "asked_base": entry.base_model,
            **_get_inspected_fields(entry, role, checkpoint, base, recorded),
        }
        if recorded and recorded.config.is_classifier == fields["config"].is_classifier:
            fields["dtype"] = recorded.dtype
            if not _get_unsupported_reason(recorded.engine, fields["config"], base):
                fields["engine"] = recorded.engine
        fields |= {key: value for key in ("engine", "dtype") if (value := getattr(entry, key)) != "auto"}
        if "engine" not in fields:
            supports_vllm = self._cluster.supports_vllm and not _get_unsupported_reason("vllm", fields["config"], base)
            fields["engine"] = "vllm" if supports_vllm else "transformers"
        if "dtype" not in fields:
            fields["dtype"] = self._cluster.preferred_dtype
        fields["corrections"] = (
            *(name for name in fields["corrections"] if name not in COMPUTATION_CORRECTIONS),
            *LOCAL_ENGINES[fields["engine"]].get_corrections(fields["config"], fields["dtype"]),
        )
        return _build_local_model(entry, role, fields)


def _get_unsupported_reason(engine: str, config: ModelConfig, base: Checkpoint | None) -> str | None:
    return LOCAL_ENGINES[engine].get_unsupported_model_reason(config, is_adapter=base is not None)


def _get_inspected_fields(
    entry: ModelEntry, role: ModelRole, checkpoint: Checkpoint, base: Checkpoint | None, recorded: LocalModel | None
) -> dict[str, Any]:
    """Return the fields that the model's files determine. Read the files only if `recorded` does not apply."""
    options = _DEFAULT_TEMPLATE_OPTIONS | entry.template_options

    def inspect_files(entry: ModelEntry) -> dict[str, Any]:
        directory = hub.fetch_checkpoint_files(
            checkpoint, base, weights=False, trust_remote_code=entry.trust_remote_code
        )
        from metaphor.models.inspection import inspect_model  # Transformers is slow to import.

        inspected_fields = inspect_model(entry, directory, options, with_instruction=role != "paraphrasing")
        if inspected_fields["config"].quantisation:
            inspected_fields["config"] = inspected_fields["config"].model_copy(
                update={"weight_bytes": hub.get_weight_size(base or checkpoint)}
            )
        return inspected_fields

    if not recorded or (recorded.revision, recorded.base) != (checkpoint.revision, base):
        return inspect_files(entry)
    if entry.format not in ("auto", recorded.format) or entry.trust_remote_code != recorded.trust_remote_code:
        return inspect_files(entry)
    if recorded.template_options != (options if recorded.format == "chat" else entry.template_options):
        return inspect_files(entry)
    recorded_fields = {
        key: getattr(recorded, key) for key in ("config", "format", "template_options", "thinks", "corrections")
    }
    if recorded.has_unchecked_prompts:  # The record stays unchecked if the model's files are unavailable.
        with suppress(hub.HubError):
            inspected_fields = inspect_files(entry)
            if inspected_fields["format"] != recorded.format and "chat-template" not in inspected_fields["corrections"]:
                inspected_fields = inspect_files(entry.model_copy(update={"format": recorded.format}))
            return inspected_fields | {"thinks": recorded.thinks}
    elif recorded.unchecked_corrections:
        with suppress(hub.HubError):
            return recorded_fields | {"config": inspect_files(entry)["config"]}
    return recorded_fields | {"unchecked_corrections": recorded.unchecked_corrections}


def _build_local_model(entry: ModelEntry, role: ModelRole, fields: dict[str, Any]) -> LocalModel:
    """Build the model from `fields` and the generation settings of `entry`, and validate the combination."""
    entry.validate_engine_options(_RESERVED_ENGINE_OPTIONS)
    context_length = fields["config"].context_length
    default_max_tokens = _PARAPHRASE_MAX_TOKENS if role == "paraphrasing" else DEFAULT_LABEL_MAX_TOKENS
    model = LocalModel(
        **fields,
        trust_remote_code=entry.trust_remote_code,
        engine_options=entry.engine_options,
        temperature=entry.temperature or 0.0,
        max_tokens=entry.max_tokens
        or (min(_THINKING_MAX_TOKENS, context_length // 2) if fields["thinks"] else default_max_tokens),
        parser=entry.parser,
    )
    if model.is_classifier:  # The sweep's generation settings apply only to its other models.
        if not model.has_unchecked_prompts:  # Such a record may lack the class names.
            find_entailment_class(model)
        return model.model_copy(update=_CLASSIFIER_SETTINGS)
    if model.engine == "classifier":
        raise UserError(f"{entry.name} generates text, and is not a classifier. Choose another engine.")
    if reason := _get_unsupported_reason(model.engine, model.config, model.base):
        raise UserError(f"{entry.name} cannot be loaded: {reason}. Choose --engine transformers.")
    if model.dtype == "float16" and model.config.model_type.startswith("gemma3"):
        raise UserError(f"{entry.name} overflows in float16 and generates no text. Use bfloat16 or float32.")
    if entry.scoring == "likelihood":
        return model.model_copy(update={"scoring": entry.scoring, **NO_GENERATION_SETTINGS})
    if model.max_tokens >= context_length:
        raise UserError(f"{entry.name}: max_tokens={model.max_tokens} must be below context_length={context_length}.")
    return model


def _resolve_api_model(entry: ModelEntry, role: ModelRole, provider: str) -> ApiModel:
    """Build an API model. The sweep's `engine` and `dtype` apply only to its local models."""
    engine = API_ENGINES[provider]
    fields = engine.resolve_model_config(entry)
    if entry.revision or entry.template_options:
        raise UserError(
            f"{entry.name} has no `revision` or `template_options`. A dated name fixes its version, and "
            "`engine_options` go to its server."
        )
    # An API bills generated tokens, so a lower limit would save nothing and would truncate long paraphrases.
    default_max_tokens = engine.default_paraphrase_max_tokens if role == "paraphrasing" else DEFAULT_LABEL_MAX_TOKENS
    model = ApiModel(
        **fields,
        source=entry.model,
        engine=provider,
        engine_options=entry.engine_options,
        temperature=entry.temperature or 0.0,
        max_tokens=entry.max_tokens or (_THINKING_MAX_TOKENS if fields.get("thinks") else default_max_tokens),
        parser=entry.parser,
    )
    if entry.scoring != "likelihood":
        return model
    if not model.can_score:
        raise UserError(
            f"{entry.name} cannot be scored by likelihood, because its API does not return prompt log probabilities. "
            "Use --scoring generate for it."
        )
    return model.model_copy(update={"scoring": entry.scoring, **NO_GENERATION_SETTINGS})

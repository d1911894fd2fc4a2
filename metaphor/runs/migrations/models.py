"""Convert the model definitions of formats 1 to 3, and preserve the request ids that they imply."""

from typing import Any

from metaphor.config.credentials import remove_credentials
from metaphor.config.urls import redact_path
from metaphor.models.definitions import Model
from metaphor.runs.manifest import Manifest

_FORMAT_3_CORRECTIONS = ("end-token", "chat-template", "server")
_FORMAT_4_CORRECTIONS = ("float32-logits", "longrope")
_SANITIZERS = {"server": redact_path, "engine_options": remove_credentials, "template_options": remove_credentials}


def upgrade_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Return the JSON `manifest` of any format with each model converted by `upgrade_model`."""
    models = {name: upgrade_model(model) for name, model in manifest.get("models", {}).items()}
    upgraded: dict[str, Any] = {"models": models}
    for key in ("rewritings", "audits"):
        upgraded[key] = [item | {"model": upgrade_model(item["model"])} for item in manifest.get(key, ())]
    return manifest | upgraded


def upgrade_model(model: dict[str, Any]) -> dict[str, Any]:
    """Return the JSON `model` with `unchecked_corrections` set to the corrections that its format predates."""
    upgraded, unchecked = dict(model), list(model.get("unchecked_corrections", ()))
    if model.get("corrections") is None:
        upgraded["corrections"] = ()
        unchecked += _FORMAT_3_CORRECTIONS
    if (config := model.get("shape")) and config.get("has_text_config") is None:
        upgraded["shape"] = config | {"has_text_config": False}
        unchecked += _FORMAT_4_CORRECTIONS
    return upgraded | {"unchecked_corrections": unchecked}


def restore_recorded_identity(name: str, model: Model, manifest: Manifest) -> Model:
    """Return `model` with the URL path and options of a model in `manifest` that differs only by their redaction.

    Formats 1 to 3 hashed credentials into request ids. A recorded model called `name` takes precedence.
    """
    recorded_models = [*manifest.models.items(), *manifest.get_auxiliary_models()]
    for _, recorded in sorted(recorded_models, key=lambda item: item[0] != name):
        fields: dict[str, Any] = {key: value for key in _SANITIZERS if (value := getattr(recorded, key, None))}
        sanitized = recorded.model_copy(update={key: _SANITIZERS[key](value) for key, value in fields.items()})
        if sanitized.get_identity() == model.get_identity():
            return model.model_copy(update=fields)
    return model

"""Apply recorded renames, so that a command from before a rename resumes if its definitions are unchanged."""

import logging
from collections.abc import Collection, Mapping, Sequence

from metaphor.config.sweep import ModelEntry, Sweep
from metaphor.models.definitions import Model, Prompt
from metaphor.planning.resolver import ModelResolver
from metaphor.runs.manifest import Manifest

log = logging.getLogger(__name__)


class RenameResolver:
    def __init__(self, manifest: Manifest) -> None:
        self.applied_renames: dict[str, str] = {}  # Maps a model entry's name to its recorded name.
        self._manifest = manifest

    def resolve_prompts(self, prompts: Mapping[str, Prompt]) -> dict[str, Prompt]:
        recorded, resolved = self._manifest.prompts, {}
        for name, prompt in prompts.items():
            new_name = self._find_new_name("prompt", name, recorded, prompts)
            resolved[new_name if new_name and recorded[new_name] == prompt else name] = prompt
        return resolved

    def resolve_models(self, entries: Sequence[ModelEntry], resolver: ModelResolver) -> dict[str, Model]:
        """Resolve `entries` to models, keyed by the names that their results will have."""
        recorded, resolved = self._manifest.models, {}
        for entry in entries:
            if new_name := self._find_new_name("model", entry.name, recorded, [other.name for other in entries]):
                model = resolver.resolve_evaluated_model(entry.model_copy(update={"name": new_name}))
                if (model.get_identity(), model.parser) == (
                    recorded[new_name].get_identity(),
                    recorded[new_name].parser,
                ):
                    log.info("%s is named %s in this run directory.", entry.name, new_name)
                    resolved[new_name], self.applied_renames[entry.name] = model, new_name
                    continue
            resolved[entry.name] = resolver.resolve_evaluated_model(entry)
        return resolved

    def _find_new_name(self, kind: str, name: str, recorded: Collection[str], requested: Collection[str]) -> str | None:
        new_name = self._manifest.renamed.get(kind, {}).get(name)
        return new_name if name not in recorded and new_name in recorded and new_name not in requested else None


def rename_model_entries(sweep: Sweep, new_names: Mapping[str, str]) -> Sweep:
    """Return `sweep` with its model entries renamed according to `new_names`."""
    entries = (entry.model_copy(update={"name": new_names.get(entry.name, entry.name)}) for entry in sweep.models)
    return sweep.model_copy(update={"models": tuple(entries)})

"""Read a PEFT adapter's config, and combine its files with those of its base model."""

import json
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from metaphor.errors import UserError

ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_VOCABULARY_PATTERNS = ("tokenizer.json", "vocab.*", "*.model")
_TOKENIZER_PATTERNS = ("*token*.json", "merges.txt", "chat_template.*", *_VOCABULARY_PATTERNS)


def is_adapter(directory: Path) -> bool:
    return (directory / ADAPTER_CONFIG_FILE).is_file()


def read_base_model(name: str, directory: Path) -> tuple[str | None, str | None]:
    """Return the base model and revision of the adapter in `directory`. Reject one that cannot be merged."""
    try:
        config = json.loads((directory / ADAPTER_CONFIG_FILE).read_bytes())
        peft_type = config["peft_type"]
    except (KeyError, TypeError, ValueError):
        raise UserError(f"{name} contains a PEFT adapter whose {ADAPTER_CONFIG_FILE} is invalid.") from None
    if config.get("num_virtual_tokens") or config.get("alora_invocation_tokens") or peft_type == "ADAPTION_PROMPT":
        raise UserError(
            f"{name} is a {peft_type} adapter that acts on the prompt. Only one that changes weights can be run."
        )
    if (task_type := config.get("task_type")) not in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"):
        raise UserError(
            f"{name} is an adapter for {task_type}. Merge it with `merge_and_unload()`, and save the result."
        )
    return config.get("base_model_name_or_path"), config.get("revision")


def build_adapted_directory(adapter_directory: Path, base_directory: Path) -> Path:
    """Return a directory of symlinks to the base model's files, with the adapter's tokenizer if it has one.

    The adapter's weights are excluded, so that no library applies them implicitly.
    """
    files = {path.name: path for path in base_directory.iterdir() if not path.name.startswith("adapter_")}
    patterns = ("generation_config.json", *_TOKENIZER_PATTERNS)
    adapter_files = {path.name: path for pattern in patterns for path in adapter_directory.glob(pattern)}
    if any(path.match(pattern) for path in adapter_files.values() for pattern in _VOCABULARY_PATTERNS):
        files = {name: path for name, path in files.items() if not any(map(path.match, _TOKENIZER_PATTERNS))}
    return Path(_create_symlink_directory(tuple(sorted((files | adapter_files).items()))).name)


@cache  # The cached reference also keeps the directory until the process exits.
def _create_symlink_directory(files: tuple[tuple[str, Path], ...]) -> TemporaryDirectory[str]:
    directory = TemporaryDirectory(prefix="metaphor-adapted-")
    for name, path in files:
        Path(directory.name, name).symlink_to(path)
    return directory

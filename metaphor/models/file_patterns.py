"""Glob patterns that select a model directory's files, other than its weights."""

import fnmatch
import hashlib
from pathlib import Path

# Repositories also contain trainer state and duplicate weight formats, which must not be downloaded or hashed.
METADATA_PATTERNS = [
    "*config.json",
    "*token*.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "chat_template.*",
    "*.index.json",
]
CODE_PATTERNS = ["*.py", "*.tiktoken"]


def find_matching_files(directory: Path, patterns: list[str]) -> list[Path]:
    return sorted(
        path for path in directory.iterdir() if any(fnmatch.fnmatch(path.name, pattern) for pattern in patterns)
    )


def compute_metadata_hash(model_directory: Path) -> str:
    """Hash the config, tokenizer and code files in `model_directory`."""
    paths = find_matching_files(model_directory, METADATA_PATTERNS + CODE_PATTERNS)
    paths += sorted(model_directory.glob("additional_chat_templates/*"))
    return hashlib.sha256(
        b"".join(path.name.encode() + path.read_bytes() for path in paths if path.is_file())
    ).hexdigest()

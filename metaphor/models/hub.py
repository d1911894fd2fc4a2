"""Locate and fetch a model's files, given a name in `PAPER_MODELS`, a Hugging Face hub id or a directory."""

import fnmatch
import glob
import hashlib
import json
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from metaphor.config.paper import PAPER_MODELS
from metaphor.config.ray_job import get_missing_path_hint
from metaphor.errors import UserError, format_closest_match, format_error, format_suggestion
from metaphor.models.adapters import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHT_FILES, build_adapted_directory, is_adapter
from metaphor.models.definitions import Checkpoint, LocalModel
from metaphor.models.file_patterns import CODE_PATTERNS, METADATA_PATTERNS, find_matching_files
from metaphor.storage.cache import get_cache_directory

if TYPE_CHECKING:
    from metaphor.models.tokenizer import Tokenizer

_WEIGHT_FORMATS = {"model.safetensors": "model*.safetensors", "pytorch_model.bin": "pytorch_model*.bin"}
_MIN_FREE_BYTES = 10**9  # A download leaves this much disk space, because a run directory may share the disk.
_STALE_DOWNLOAD_SECONDS = 1800  # A partial file that was not written to for this long has no live download.


class HubError(UserError):
    """A model's files are neither available from the hub nor in the cache."""


def resolve_source(name: str) -> tuple[str, bool]:
    """Return the hub id or absolute directory that `name` refers to, and whether it is a directory."""
    if name.lower() in PAPER_MODELS:
        return PAPER_MODELS[name.lower()], False
    if name.startswith(("http://", "https://")):  # The URL is not quoted, because it may contain a key.
        raise UserError("A model name cannot be a URL. Give a hub id, or a name with --base-url for its server.")
    path = Path(name).expanduser()
    if path.is_dir():
        _validate_model_directory(name, path)
        return str(path.resolve()), True
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UserError(f"There is no model directory {name}.{get_missing_path_hint(name)}")
    if "/" not in name:
        raise UserError(
            f'There is no model "{name}". {format_suggestion(name, PAPER_MODELS)} Or give a hub id (OWNER/NAME) or a '
            f"directory.{get_missing_path_hint(name)}"
        )
    return name, False


def resolve_commit(repository: str, revision: str | None) -> str:
    """Return the commit of the branch or tag `revision`. Offline, return its cached commit."""
    from huggingface_hub import is_offline_mode, resolve_revision

    with _translate_hub_errors(repository):
        return resolve_revision(repository, revision=revision, local_files_only=is_offline_mode()).resolved


def fetch_model_files(model: LocalModel, *, weights: bool) -> Path:
    return fetch_checkpoint_files(model, model.base, weights=weights, trust_remote_code=model.trust_remote_code)


def fetch_checkpoint_files(
    checkpoint: Checkpoint | LocalModel, base: Checkpoint | None, *, weights: bool, trust_remote_code: bool
) -> Path:
    """Return a directory that Transformers can load. For an adapter, it contains the weights of `base`."""
    directories = [
        fetch_files(part.source, part.is_folder, part.revision, weights=weights, trust_remote_code=trust_remote_code)
        for part in (checkpoint, base)
        if part
    ]
    return build_adapted_directory(*directories) if base else directories[0]


def load_model_tokenizer(model: LocalModel) -> "Tokenizer":
    """Load the tokenizer of `model`, without its weights. The last one is cached, because several checks use it."""
    return _load_tokenizer(model.model_dump_json())


@lru_cache(maxsize=1)
def _load_tokenizer(model_json: str) -> "Tokenizer":
    from metaphor.models.tokenizer import Tokenizer  # Transformers is slow to import.

    model = LocalModel.model_validate_json(model_json)
    directory = fetch_model_files(model, weights=False)
    return Tokenizer(directory, model.format, model.template_options, model.trust_remote_code)


def fetch_files(
    source: str, is_directory: bool, revision: str, *, weights: bool, trust_remote_code: bool = False
) -> Path:
    """Return a directory with the config and tokenizer, and with `weights` the weights. Cached files are reused."""
    if is_directory:
        return Path(source)
    directory = _download_snapshot(source, revision, _get_metadata_patterns(trust_remote_code))
    _validate_model_directory(source, directory)
    if weights and (missing_sizes := _find_missing_weights(source, revision, directory)):
        _validate_disk_space(source, directory.parents[1], sum(missing_sizes.values()))
        _download_snapshot(source, revision, list(map(glob.escape, missing_sizes)), show_progress=True)
    return directory


def get_download_size(model: LocalModel) -> int:
    """Return the bytes of weights missing from this machine's cache. Raise `HubError` if they are unavailable."""
    size = 0
    for checkpoint in (model, model.base):
        if checkpoint and not checkpoint.is_folder:
            directory = fetch_files(checkpoint.source, False, checkpoint.revision, weights=False)
            size += sum(_find_missing_weights(checkpoint.source, checkpoint.revision, directory).values())
    return size


def compute_fingerprint(source: str, trust_remote_code: bool = False) -> str:
    """Hash the config, tokenizer and weights in the directory `source`, and with `trust_remote_code` its code."""
    directory = Path(source)
    adapter_paths = find_matching_files(directory, list(ADAPTER_WEIGHT_FILES))
    if is_adapter(directory) and not adapter_paths:
        raise UserError(f"{directory} contains a PEFT adapter without its weights ({ADAPTER_WEIGHT_FILES[0]}).")
    if not (adapter_paths or has_weights(directory)):
        raise UserError(
            f"{directory} has no weights (model.safetensors or pytorch_model.bin), or lacks some of its shards."
            + get_missing_path_hint(directory)
        )
    paths = find_matching_files(directory, _get_metadata_patterns(trust_remote_code))
    for default_pattern, patterns in zip(_WEIGHT_FORMATS.values(), _get_weight_patterns(directory), strict=True):
        paths += find_matching_files(directory, [default_pattern, *patterns])
    listing = "".join(f"{_compute_checksum(path)} {path.name}\n" for path in paths + adapter_paths)
    return hashlib.sha256(listing.encode()).hexdigest()


def has_weights(directory: Path) -> bool:
    """Return whether `directory` contains every weight file of a model. Adapter weights do not count."""
    return bool(_select_weight_files(_list_local_sizes(directory), _get_weight_patterns(directory)))


def get_weight_size(checkpoint: Checkpoint) -> int:
    """Return the bytes of the weight files of `checkpoint`, without downloading them."""
    directory = fetch_files(checkpoint.source, checkpoint.is_folder, checkpoint.revision, weights=False)
    if has_weights(directory):
        sizes = _list_local_sizes(directory)
    else:
        sizes = _list_hub_sizes(checkpoint.source, checkpoint.revision)
    return sum(_select_weight_files(sizes, _get_weight_patterns(directory)).values())


def _get_metadata_patterns(trust_remote_code: bool) -> list[str]:
    return METADATA_PATTERNS + CODE_PATTERNS if trust_remote_code else METADATA_PATTERNS


def _find_missing_weights(repository: str, commit: str, directory: Path) -> dict[str, int]:
    """Return the size of each weight file missing from `directory`. A complete snapshot needs no network."""
    formats = [[name] for name in ADAPTER_WEIGHT_FILES] if is_adapter(directory) else _get_weight_patterns(directory)
    if _select_weight_files(local_sizes := _list_local_sizes(directory), formats):
        return {}
    if not (required_sizes := _select_weight_files(_list_hub_sizes(repository, commit), formats)):
        raise UserError(f"{repository} has no weights (model.safetensors or pytorch_model.bin), or lacks some shards.")
    return {name: size for name, size in required_sizes.items() if name not in local_sizes}


def _scan_partial_downloads(repository_cache: Path) -> int:
    """Return the bytes that live downloads have written to `repository_cache`, and delete abandoned partial files.

    The hub library never resumes a partial file. It holds a lock while it writes one, but on Lustre, GPFS and some NFS
    mounts `flock` succeeds for every caller, so a file must also be stale to be deleted.
    """
    from filelock import FileLock, Timeout

    lock_directory = repository_cache.parent / ".locks" / repository_cache.name
    downloaded_bytes = 0
    for path in repository_cache.glob("blobs/*.incomplete"):
        with suppress(OSError):  # The download may have just completed.
            try:
                with FileLock(lock_directory / f"{path.name.partition('.')[0]}.lock", timeout=0):
                    if time.time() - path.stat().st_mtime > _STALE_DOWNLOAD_SECONDS:
                        path.unlink()
            except Timeout:
                downloaded_bytes += path.stat().st_size
    return downloaded_bytes


def _validate_disk_space(repository: str, repository_cache: Path, download_bytes: int) -> None:
    download_bytes -= _scan_partial_downloads(repository_cache)
    if download_bytes + _MIN_FREE_BYTES > (free_bytes := shutil.disk_usage(repository_cache).free):
        raise UserError(
            f"{repository} needs {download_bytes / 1e9:.1f} GB for its weights, and {_MIN_FREE_BYTES / 1e9:g} GB must "
            f"stay free, but the disk of {repository_cache.parent} has {free_bytes / 1e9:.1f} GB. Free disk space, or "
            "set HF_HOME to a larger disk."
        )


def _select_weight_files(sizes: Mapping[str, int], formats: list[list[str]]) -> dict[str, int]:
    """Return the files and sizes of the first of `formats` whose patterns all match a file in `sizes`."""
    for patterns in formats:
        if all(matches := [fnmatch.filter(sizes, pattern) for pattern in patterns]):
            return {name: sizes[name] for names in matches for name in names}
    return {}


def _list_local_sizes(directory: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in directory.iterdir() if path.is_file()}


def _list_hub_sizes(repository: str, commit: str) -> dict[str, int]:
    from huggingface_hub import list_repo_tree

    with _translate_hub_errors(repository):
        return {entry.path: getattr(entry, "size", 0) for entry in list_repo_tree(repository, revision=commit)}


def _get_weight_patterns(directory: Path) -> list[list[str]]:
    """Return the file patterns of each weight format, in order of preference. An index file lists its shards."""
    formats = []
    for name, default_pattern in _WEIGHT_FORMATS.items():
        if (index_path := directory / f"{name}.index.json").is_file() and not (directory / name).is_file():
            try:
                shards = set(json.loads(index_path.read_bytes())["weight_map"].values())
                formats.append(sorted(map(glob.escape, shards)))
            except (KeyError, TypeError, ValueError):
                raise UserError(f"{index_path} is invalid: it should list the shards under weight_map.") from None
        else:
            formats.append([default_pattern])
    return formats


def _validate_model_directory(name: str, directory: Path) -> None:
    if is_adapter(directory):
        return
    if find_matching_files(directory, ["adapter_model*"]):
        raise UserError(f"{name} contains a PEFT adapter without its {ADAPTER_CONFIG_FILE}.")
    if not (directory / "config.json").is_file():
        raise UserError(f"{name} has no config.json, so it is not a model that Transformers can load.")


def _download_snapshot(repository: str, commit: str, patterns: list[str], *, show_progress: bool = False) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    with _translate_hub_errors(repository), nullcontext() if show_progress else disable_progress_bars():
        return Path(snapshot_download(repository, revision=commit, allow_patterns=patterns, ignore_patterns=["*/*"]))


def _compute_checksum(path: Path) -> str:
    """Return the SHA-256 of `path`. Weights take minutes to hash, so it is cached until the file changes."""
    stat = path.stat()
    cache_key = f"{path} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    cache_path = get_cache_directory() / "checksums" / hashlib.sha256(cache_key.encode()).hexdigest()
    with suppress(OSError):
        if len(cached_checksum := cache_path.read_text()) == 64:
            return cached_checksum
    with path.open("rb") as file:
        checksum = hashlib.file_digest(file, "sha256").hexdigest()
    with suppress(OSError):  # With a read-only cache, the next run hashes the file again.
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        cache_path.write_text(checksum)
    return checksum


@contextmanager
def _translate_hub_errors(repository: str) -> Iterator[None]:
    from httpx2 import TransportError
    from huggingface_hub import errors

    login_hint = "run `hf auth login`, or set HF_TOKEN"
    try:
        yield
    except errors.GatedRepoError:
        raise HubError(
            f"{repository} is gated. Request access at https://huggingface.co/{repository}, then {login_hint}."
        ) from None
    except errors.RevisionNotFoundError:
        raise HubError(f"{repository} has no such revision. Check `revision:` in the sweep.") from None
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else 404
        if status not in (401, 403, 404):
            raise HubError(f"The hub failed to serve {repository} ({format_error(error)}). Try again.") from None
        known_ids = PAPER_MODELS.values()
        suggestion = "" if repository in known_ids else format_closest_match(repository, known_ids, 0.8)
        raise HubError(
            f"There is no directory {repository}, and the hub has no such model or denies access to it. {suggestion}"
            f"If it is private or gated, request access at https://huggingface.co/{repository}, then {login_hint}."
            + get_missing_path_hint(repository)
        ) from None
    except (
        errors.RevisionResolutionError,
        errors.LocalEntryNotFoundError,
        errors.OfflineModeIsEnabled,
        TransportError,
    ):
        raise HubError(
            f"{repository} is not in the cache, or only in part, and the hub is unreachable. Check its name and the "
            f"connection; for a machine with no network, first run: metaphor download --model {repository}"
        ) from None
    except OSError as error:
        raise HubError(f"Could not download {repository} ({format_error(error)}). Run the command again.") from None

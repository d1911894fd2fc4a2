"""How a model's pending requests will run. Local models and APIs differ only in their `Deployment` subclass."""

import logging
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata

import polars as pl

from metaphor.config.sweep import ModelEntry
from metaphor.engines.api.openai_responses import build_echo_texts
from metaphor.engines.local.prefix_tree import count_tree_nodes
from metaphor.engines.protocol import GenerationRequest, ReplicaSettings, Request, ScoringRequest, fill_templates
from metaphor.engines.registry import API_ENGINES, LOCAL_ENGINES
from metaphor.engines.secrets import load_secrets
from metaphor.errors import UserError
from metaphor.execution.batching import BYTES_PER_TOKEN, batch_by_calls, batch_by_tokens, should_compile
from metaphor.execution.cluster import Cluster
from metaphor.execution.downloads import Download
from metaphor.execution.placement import ApiPlacement, Placement, compute_placement
from metaphor.models.definitions import ApiModel, LocalModel, Model
from metaphor.models.hub import fetch_model_files, get_download_size, load_model_tokenizer
from metaphor.storage.cache import get_cache_directory, is_writable

log = logging.getLogger(__name__)

_MAX_COUNTED_REQUESTS = 50_000
_SAMPLE_SLICE_COUNT = 50
_API_SAMPLE_SIZE = 20_000  # The standard error of the number of uncached calls is at most 0.4% of the requests.


@dataclass(frozen=True)
class Deployment(ABC):
    name: str
    model: Model
    templates: Mapping[str, Request]  # A request without text, by prompt name.
    requests: pl.DataFrame
    placement: Placement
    cluster: Cluster

    @abstractmethod
    def prepare_settings(self, batches: Sequence[pl.DataFrame]) -> ReplicaSettings:
        """Return the engine's settings. Raise `UserError`, before any node starts, if the model cannot run."""

    @abstractmethod
    def build_batches(self) -> list[pl.DataFrame]: ...

    @abstractmethod
    def count_tokens(self) -> tuple[int, int]:
        """Return the number of prompt tokens before and after the engine's prefix sharing."""

    def plan_download(self) -> Download:
        """Return the download that must finish on this machine before the model starts."""
        return Download()

    def is_ray_required(self) -> bool:
        return False

    def _build_requests(self, rows: pl.DataFrame) -> list[Request]:
        return fill_templates(self.templates, rows["prompt", "text", "seed"].iter_rows())


@dataclass(frozen=True)
class LocalDeployment(Deployment):
    model: LocalModel

    def prepare_settings(self, batches: Sequence[pl.DataFrame]) -> ReplicaSettings:
        spec = LOCAL_ENGINES[self.model.engine]
        if self.cluster.is_local and not spec.is_installed:
            package = spec.optional_package
            raise UserError(
                f"{self.name} requires {package}, which is not installed. Run `make install-{package}` and use "
                f".venv-{package}/bin/metaphor, or choose --engine transformers."
            )
        if reason := self.cluster.get_unsupported_reason(self.model.engine, self.placement.node_group):
            raise UserError(
                f"{self.name} cannot run on {spec.display_name}, because {reason}. Choose --engine transformers."
            )
        fetch_model_files(self.model, weights=False)
        max_text_bytes = self.requests.select(pl.col("text").str.len_bytes().max()).item()
        return ReplicaSettings(
            max_text_bytes + max(map(_compute_max_template_tokens, self.templates.values())),
            self.placement.tensor_parallel,
            self.placement.cpus_per_replica,
            should_compile=should_compile(batches, self.model, self.placement),
            force_cpu=self.cluster.force_cpu,
        )

    def plan_download(self) -> Download:
        return Download(self.model if self.cluster.is_local and get_download_size(self.model) else None)

    def build_batches(self) -> list[pl.DataFrame]:
        has_native_bfloat16 = self.cluster.preferred_dtype == "bfloat16"
        return batch_by_tokens(self.requests, self.model, self.templates, self.placement, has_native_bfloat16)

    def count_tokens(self) -> tuple[int, int]:
        slices, request_count = [self.requests], self.requests.height
        if request_count > _MAX_COUNTED_REQUESTS:
            log.info("%s: tokens are estimated from %s of its requests.", self.name, f"{_MAX_COUNTED_REQUESTS:,}")
            # The sample consists of contiguous slices, because adjacent requests share prefixes.
            offsets = (request_count * index // _SAMPLE_SLICE_COUNT for index in range(_SAMPLE_SLICE_COUNT))
            slices = [self.requests.slice(offset, _MAX_COUNTED_REQUESTS // _SAMPLE_SLICE_COUNT) for offset in offsets]
        token_count = node_count = 0
        for rows in slices:
            sequences = self._tokenize_requests(self._build_requests(rows))
            token_count += sum(map(len, sequences))
            node_count += count_tree_nodes(sequences)
        scale = max(1.0, request_count / _MAX_COUNTED_REQUESTS)
        computed_count = node_count if LOCAL_ENGINES[self.model.engine].shares_prefixes(self.model) else token_count
        return round(token_count * scale), round(computed_count * scale)

    def is_ray_required(self) -> bool:
        return bool(self.placement.gpus_per_replica) or LOCAL_ENGINES[self.model.engine].needs_ray

    def _tokenize_requests(self, requests: list[Request]) -> list[list[int]]:
        """Return the token ids of each prompt, followed by those of its longest scored continuation."""
        from metaphor.engines.local.engine import encode_scoring_requests  # Transformers is slow to import.

        tokenizer = load_model_tokenizer(self.model)
        scoring_requests: list[ScoringRequest] = []
        other_requests: list[Request] = []
        for request in requests:
            if isinstance(request, ScoringRequest) and not self.model.config.is_classifier:
                scoring_requests.append(request)
            else:
                other_requests.append(request)
        sequences = [prompt.token_ids for prompt in tokenizer.encode(other_requests)] if other_requests else []
        for prompt in encode_scoring_requests(tokenizer, scoring_requests):
            sequences.append([*prompt.token_ids, *max(prompt.get_sequences(), key=len, default=())])
        return sequences


def _validate_quantization_packages(name: str, model: LocalModel) -> None:
    required = LOCAL_ENGINES[model.engine].quantization_packages.get(model.config.quantisation or "", ())
    if missing := [package for package in required if not any(metadata.distributions(name=package))]:
        raise UserError(
            f"{name} is quantized with {model.config.quantisation}, which the {model.engine} engine cannot load "
            f"without {' and '.join(missing)}. Run: {sys.executable} -m pip install {' '.join(missing)}"
        )


def _compute_max_template_tokens(template: Request) -> int:
    """Return an upper bound on the tokens that `template` adds to a text. A token spans at least one byte."""
    if isinstance(template, GenerationRequest):
        output_tokens = template.max_tokens
    else:
        output_tokens = max((len(f" {text}{text.upper()}".encode()) for text in template.continuations), default=0)
    return len(template.instruction.encode()) + output_tokens


@dataclass(frozen=True)
class ApiDeployment(Deployment):
    model: ApiModel
    placement: ApiPlacement
    entry: ModelEntry

    def prepare_settings(self, batches: Sequence[pl.DataFrame]) -> ReplicaSettings:
        engine = API_ENGINES[self.model.engine]
        load_secrets(filter(None, [engine.get_key_variable(self.entry)]))
        credentials = engine.load_credentials(self.entry)
        if not is_writable(cache_directory := get_cache_directory() / self.model.engine):
            raise UserError(
                f"Cannot cache paid responses in {cache_directory}. Set METAPHOR_CACHE to a writable directory."
            )
        return ReplicaSettings(
            calls_per_minute=self.placement.calls_per_minute,
            credentials=credentials,
            prefetch_requests=self._build_requests(self.requests),
        )

    def build_batches(self) -> list[pl.DataFrame]:
        return batch_by_calls(self.requests, self.placement.calls_per_minute)

    def count_tokens(self) -> tuple[int, int]:
        """Estimate the tokens of the uncached calls from their bytes, because the API's tokenizer is unavailable."""
        engine = API_ENGINES[self.model.engine]
        cache = engine.open_response_cache(self.model, get_cache_directory())
        sample = self.requests
        if sample.height > _MAX_COUNTED_REQUESTS:
            log.info("%s: calls and tokens are estimated from %s of its requests.", self.name, f"{_API_SAMPLE_SIZE:,}")
            sample = sample.sample(_API_SAMPLE_SIZE, seed=0)
        call_count = input_bytes = output_tokens = 0
        for request, expected_tokens in zip(self._build_requests(sample), sample["expected_tokens"], strict=True):
            if not cache.find_responses(engine.build_call(self.model, request)):
                call_count += 1
                input_bytes += _count_input_bytes(request)
                if isinstance(request, GenerationRequest):
                    output_tokens += expected_tokens
        scale = self.requests.height / sample.height
        input_tokens = round(scale * input_bytes) // BYTES_PER_TOKEN
        counts = (f"{count:,}" for count in (round(scale * call_count), input_tokens, round(scale * output_tokens)))
        log.info("%s: %s calls to pay for, with about %s input and %s output tokens.", self.name, *counts)
        return input_tokens, input_tokens


def _count_input_bytes(request: Request) -> int:
    """A scoring request sends its text once alone, and once with each spelling of each continuation."""
    texts = [request.to_plain_text()]
    if isinstance(request, ScoringRequest):
        texts, _ = build_echo_texts(request.to_plain_text(), request.continuations, request.as_words)
    return sum(len(text.encode()) for text in texts)


def build_deployment(
    name: str,
    entry: ModelEntry,
    model: Model,
    templates: Mapping[str, Request],
    requests: pl.DataFrame,
    cluster: Cluster,
) -> Deployment:
    if not model.is_local:
        calls_per_minute = entry.calls_per_minute or API_ENGINES[model.engine].default_calls_per_minute
        api_placement = ApiPlacement(calls_per_minute=calls_per_minute)
        return ApiDeployment(name, model, templates, requests, api_placement, cluster, entry)
    if cluster.is_local:
        _validate_quantization_packages(name, model)
    placement = compute_placement(entry, model, requests.height, cluster.node_groups)
    return LocalDeployment(name, model, templates, requests, placement, cluster)

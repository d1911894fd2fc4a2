"""The request, response and settings types of the engine interface."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any, Protocol, Self, runtime_checkable

from pydantic import SecretStr

from metaphor.errors import ErrorCode, Failure
from metaphor.models.definitions import ModelInput
from metaphor.storage.cache import get_cache_directory

# Separates a classifier's two sentences, or a context and its continuation, in a request's `text`.
PAIR_SEPARATOR = "\n\x1f\n"


@dataclass(frozen=True, slots=True)
class GenerationRequest(ModelInput):
    """A request to generate text, and to return the first-token log probability of each of `first_words`."""

    seed: int = 0
    max_tokens: int = 1
    temperature: float = 0.0
    first_words: tuple[str, ...] = ()

    def compute_sampling_seed(self) -> int:
        """Hash `seed` with the prompt. With `seed` alone, all requests would be sampled with the same noise."""
        content = f"{self.seed}\0{self.instruction}\0{self.text}".encode()
        return int.from_bytes(hashlib.blake2b(content, digest_size=7).digest())


@dataclass(frozen=True, slots=True)
class ScoringRequest(ModelInput):
    """A request for the log probability of each of `continuations`, which for a classifier are class names.

    With `as_words`, the continuations are mutually exclusive labels. Each probability is summed over the label's
    spellings, with and without a leading space. If one label is a prefix of another, it excludes the longer one's mass.
    """

    seed: int = 0
    continuations: tuple[str, ...] = ()
    as_words: bool = False
    raw: bool = False  # Skip the chat template, regardless of the model's format.


Request = GenerationRequest | ScoringRequest


def fill_templates(templates: Mapping[str, Request], rows: Iterable[tuple[str, str, int]]) -> list[Request]:
    """Build a request for each (prompt name, text, seed) in `rows`, from that prompt's entry in `templates`."""
    return [_fill_template(templates[prompt], text, seed) for prompt, text, seed in rows]


def _fill_template(template: Request, text: str, seed: int) -> Request:
    if isinstance(template, ScoringRequest) and not template.continuations:  # `text` includes the continuation.
        text, _, continuation = text.rpartition(PAIR_SEPARATOR)
        return replace(template, text=text, seed=seed, continuations=(continuation,))
    return replace(template, text=text, seed=seed)


class Outcome(StrEnum):
    FINISHED = "finished"
    TRUNCATED = "cut off"  # Generation reached `max_tokens`.
    FAILED = "failed"  # The next run retries this request.
    STOPPED = "stopped"  # No request can succeed until the user acts, such as by renewing an API key.


@dataclass(frozen=True, slots=True)
class Response:
    outcome: Outcome
    answer: str | None = None  # The generated text, or the most probable continuation.
    logprobs: tuple[float, ...] | None = None  # One for each of the request's `first_words` or `continuations`.
    input: str | None = None  # The prompt after the chat template.
    prompt_tokens: int | None = None
    error: str | None = None
    served_by: str | None = None  # The model, provider and fingerprint that the server reported.
    # The input and output tokens of a billed call. None for a cached response.
    billed_tokens: tuple[int, int] | None = field(default=None, compare=False)
    error_code: ErrorCode | None = None
    score_is_bound: bool = False  # The lower of `logprobs` is an upper bound, because the server did not list it.
    from_cache: bool = field(default=False, compare=False)
    # A JSON object of the sampling parameters of an API call. One that the server rejected or ignores is null.
    applied_parameters: str | None = None

    @classmethod
    def from_failure(cls, failure: Failure, **fields: Any) -> Self:
        return cls(Outcome.FAILED, error=failure.message, error_code=failure.code, **fields)


@dataclass(frozen=True)
class ReplicaSettings:
    """The resources and the workload of one replica of a model."""

    max_request_length: int = 0  # The maximum of prompt bytes plus output tokens over all requests.
    tensor_parallel: int = 1
    cpu_count: int = 0
    should_compile: bool = True  # The workload is large enough to amortize compilation.
    force_cpu: bool = False
    calls_per_minute: float | None = None
    credentials: Mapping[str, SecretStr] = field(default_factory=dict)
    prefetch_requests: Sequence[Request] = ()  # Requests of later batches, which the engine may send early.
    cache_directory: Path = field(default_factory=get_cache_directory)  # The driver's, for billed responses.
    usage_log_path: Path | None = None  # An API engine appends each billed call to this file.


class Engine(Protocol):
    def process_requests(self, requests: Sequence[Any]) -> list[Response]:
        """Run one batch.

        Args:
            requests: Requests of the types that the engine supports.

        Returns:
            One response per request, in order. A failed request has an `error`, and does not affect the others.
        """

    def close(self) -> None:
        """Release the model, and terminate any process that the engine started."""


@runtime_checkable
class PipelinedEngine(Protocol):
    """An engine that can tokenize one batch while another thread runs the model on the previous batch."""

    def prepare_requests(self, requests: Sequence[Any]) -> Callable[[], list[Response]]:
        """Run the part of `process_requests` that needs no weights.

        Args:
            requests: As for `Engine.process_requests`.

        Returns:
            A function that runs the model and returns the responses.
        """

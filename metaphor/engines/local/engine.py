"""The engine for a local language model: one tokenizer, combined with any `Backend`."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import chain, groupby, islice
from pathlib import Path

import numpy as np

from metaphor.engines.local.backend import OVERFLOW_FAILURE, Backend, Completion, TokenRequest
from metaphor.engines.local.scoring import compute_exclusive_logprobs
from metaphor.engines.protocol import GenerationRequest, Outcome, ReplicaSettings, Request, Response, ScoringRequest
from metaphor.errors import ErrorCode, Failure
from metaphor.models.config import read_eos_token_ids
from metaphor.models.definitions import LocalModel, ModelInput
from metaphor.models.hub import fetch_model_files
from metaphor.models.spelling import remove_shared_items
from metaphor.models.tokenizer import TokenIds, TokenizedRequest, TokenizedScoringRequest, Tokenizer

# The arguments are the model directory, the stop token ids and the context length.
BackendLoader = Callable[[Path, set[int], int], Backend]


class LocalEngine:
    def __init__(self, model: LocalModel, settings: ReplicaSettings, load_backend: BackendLoader) -> None:
        model_directory = fetch_model_files(model, weights=True)
        self.tokenizer = Tokenizer(model_directory, model.format, model.template_options, model.trust_remote_code)
        self._stop_token_ids = read_eos_token_ids(model_directory, model.trust_remote_code)
        if self.tokenizer.eos_token_id is not None:
            self._stop_token_ids |= {self.tokenizer.eos_token_id}
        # A token spans at least one byte, so byte counts bound every request's length without tokenizing it.
        template_bytes = len(self.tokenizer.encode([ModelInput(".", ".")])[0].text.encode())
        self._context_length = min(model.config.context_length, settings.max_request_length + template_bytes + 64)
        self.backend = load_backend(model_directory, self._stop_token_ids, self._context_length)
        self._get_first_token_ids = cache(self._find_first_token_ids)
        self._tokenizer_lock = threading.Lock()

    def process_requests(self, requests: Sequence[Request]) -> list[Response]:
        return self.prepare_requests(requests)()

    def prepare_requests(self, requests: Sequence[Request]) -> Callable[[], list[Response]]:
        generation_requests = [request for request in requests if isinstance(request, GenerationRequest)]
        scoring_requests = [request for request in requests if isinstance(request, ScoringRequest)]
        with self._tokenizer_lock:  # A tokenizer stores some per-call options as mutable state.
            run_generation = self._prepare_generation(generation_requests)
            run_scoring = self._prepare_scoring(scoring_requests)

        def run_batch() -> list[Response]:
            generated, scored = run_generation(), run_scoring()
            return [next(generated if isinstance(request, GenerationRequest) else scored) for request in requests]

        return run_batch

    def close(self) -> None:
        self.backend.close()

    def _prepare_scoring(self, requests: Sequence[ScoringRequest]) -> Callable[[], Iterator[Response]]:
        prompts = encode_scoring_requests(self.tokenizer, requests)
        failures = [prompt.error or self._get_scoring_length_failure(prompt) for prompt in prompts]
        valid_prompts = [prompt for prompt, failure in zip(prompts, failures, strict=True) if not failure]

        def run_scoring() -> Iterator[Response]:
            scores = iter(self.backend.score_continuations(valid_prompts) if valid_prompts else ())
            for request, prompt, failure in zip(requests, prompts, failures, strict=True):
                if failure:
                    yield _build_failed_response(prompt, failure)
                else:
                    yield _build_scoring_response(request, prompt, next(scores))

        return run_scoring

    def _get_scoring_length_failure(self, prompt: TokenizedScoringRequest) -> Failure | None:
        lengths = len(prompt.token_ids), max(map(len, prompt.get_sequences()))
        if (length := max(lengths) if self.tokenizer.has_encoder else sum(lengths)) > self._context_length:
            message = f"scored_tokens={length} exceeds context_length={self._context_length}"
            return Failure(ErrorCode.CONTEXT_LENGTH, message)
        return None

    def _prepare_generation(self, requests: Sequence[GenerationRequest]) -> Callable[[], Iterator[Response]]:
        rows = [
            (request, prompt, self._get_generation_length_failure(request, prompt) or prompt.error)
            for request, prompt in zip(requests, self.tokenizer.encode(requests) if requests else [], strict=True)
        ]
        token_requests = [
            self._build_token_request(request, prompt) for request, prompt, failure in rows if not failure
        ]

        def run_generation() -> Iterator[Response]:
            completions = iter(self.backend.generate_tokens(token_requests) if token_requests else ())
            for request, prompt, failure in rows:
                if failure:
                    yield _build_failed_response(prompt, failure)
                else:
                    yield self._build_generation_response(request, prompt, next(completions))

        return run_generation

    def _get_generation_length_failure(self, request: GenerationRequest, prompt: TokenizedRequest) -> Failure | None:
        if len(prompt.token_ids) + request.max_tokens > self._context_length:
            lengths = f"prompt_tokens={len(prompt.token_ids)} plus max_tokens={request.max_tokens}"
            return Failure(ErrorCode.CONTEXT_LENGTH, f"{lengths} exceeds context_length={self._context_length}")
        return None

    def _build_token_request(self, request: GenerationRequest, prompt: TokenizedRequest) -> TokenRequest:
        logprob_token_ids = tuple(chain.from_iterable(self._get_first_token_ids(request.first_words)))
        seed = request.compute_sampling_seed()
        return TokenRequest(prompt.token_ids, seed, logprob_token_ids, request.max_tokens, request.temperature)

    def _build_generation_response(
        self, request: GenerationRequest, prompt: TokenizedRequest, completion: Completion
    ) -> Response:
        if completion.has_overflow:
            return _build_failed_response(prompt, OVERFLOW_FAILURE)
        token_logprobs = iter(completion.logprobs)
        word_logprobs = tuple(
            float(np.logaddexp.reduce(list(islice(token_logprobs, len(token_ids)))))
            for token_ids in self._get_first_token_ids(request.first_words)
        )
        return Response(
            Outcome.FINISHED if completion.token_ids[-1] in self._stop_token_ids else Outcome.TRUNCATED,
            answer=self.tokenizer.decode(
                [token_id for token_id in completion.token_ids if token_id not in self._stop_token_ids]
            ),
            logprobs=word_logprobs or None,
            input=prompt.text,
            prompt_tokens=len(prompt.token_ids),
        )

    def _find_first_token_ids(self, words: tuple[str, ...]) -> list[list[int]]:
        """Return the first tokens that are unique to each of `words`, or [] if some word has none."""
        groups = remove_shared_items([self.tokenizer.get_first_token_ids(word) for word in words])
        return [sorted(token_ids) for token_ids in groups] if all(groups) else []


def encode_scoring_requests(tokenizer: Tokenizer, requests: Sequence[ScoringRequest]) -> list[TokenizedScoringRequest]:
    prompts: list[TokenizedScoringRequest] = []
    for raw, group in groupby(requests, key=lambda request: request.raw):
        batch = list(group)
        prompts += (
            tokenizer.encode_continuations(prompt, request.continuations, as_words=request.as_words)
            for request, prompt in zip(batch, tokenizer.encode(batch, raw=raw), strict=True)
        )
    return prompts


def _build_scoring_response(
    request: ScoringRequest, prompt: TokenizedScoringRequest, scores: dict[TokenIds, float]
) -> Response:
    groups = [[sequence for sequence in group if sequence in scores] for group in prompt.continuations]
    if not all(math.isfinite(scores[sequence]) for group in groups for sequence in group):
        return _build_failed_response(prompt, OVERFLOW_FAILURE)
    if request.as_words:
        logprobs = compute_exclusive_logprobs(groups, scores)
    else:
        logprobs = [scores[sequence] for [sequence] in groups]
    answer = request.continuations[logprobs.index(max(logprobs))]
    return Response(Outcome.FINISHED, answer, tuple(logprobs), prompt.text, len(prompt.token_ids))


def _build_failed_response(prompt: TokenizedRequest, failure: Failure) -> Response:
    return Response.from_failure(failure, input=prompt.text, prompt_tokens=len(prompt.token_ids))

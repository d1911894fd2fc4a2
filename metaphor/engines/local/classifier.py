"""The engine for a sequence classifier, whose input is a sentence pair with no prompt."""

import math
from collections.abc import Sequence

import torch

from metaphor.engines.local.backend import OVERFLOW_FAILURE
from metaphor.engines.local.transformers.generate_backend import batch_equal_lengths
from metaphor.engines.local.transformers.model_loader import load_model
from metaphor.engines.protocol import PAIR_SEPARATOR, Outcome, ReplicaSettings, Response, ScoringRequest
from metaphor.errors import ErrorCode, Failure
from metaphor.models.definitions import LocalModel
from metaphor.models.hub import fetch_model_files
from metaphor.models.tokenizer import load_hf_tokenizer


class ClassifierEngine:
    """Score the class names in a request's `continuations`. The answer is the most probable of all classes."""

    def __init__(self, model: LocalModel, settings: ReplicaSettings) -> None:
        model_directory = fetch_model_files(model, weights=True)
        self._tokenizer = load_hf_tokenizer(model_directory, model.trust_remote_code)
        self._model = load_model(model_directory, model, settings)
        self._class_names = model.config.classes
        self._context_length = min(model.config.context_length, self._tokenizer.model_max_length)
        if self._model.config.pad_token_id is None:
            self._model.config.pad_token_id = -1  # A decoder requires one for a batch, even with no padding.

    @torch.inference_mode()
    def process_requests(self, requests: Sequence[ScoringRequest]) -> list[Response]:
        encodings = [self._encode_pair(request.text) for request in requests]
        responses: dict[int, Response] = {}
        for rows in batch_equal_lengths([encoding["input_ids"] for encoding in encodings]):
            if (length := len(encodings[rows[0]]["input_ids"])) > self._context_length:
                message = f"prompt_tokens={length} exceeds context_length={self._context_length}"
                failure = Failure(ErrorCode.CONTEXT_LENGTH, message)
                responses |= dict.fromkeys(rows, Response.from_failure(failure, prompt_tokens=length))
                continue
            device = self._model.device
            batch = {name: torch.tensor([encodings[row][name] for row in rows], device=device) for name in encodings[0]}
            batch_logprobs = self._model(**batch).logits.cpu().double().log_softmax(-1).tolist()
            for row, logprobs in zip(rows, batch_logprobs, strict=True):
                responses[row] = self._build_response(requests[row], encodings[row]["input_ids"], logprobs)
        return [responses[row] for row in range(len(requests))]

    def close(self) -> None:
        del self._model

    def _encode_pair(self, text: str) -> dict[str, list[int]]:
        premise, _, hypothesis = text.partition(PAIR_SEPARATOR)
        # Outside a list, an empty hypothesis would be treated as absent and lose its separator tokens.
        encoding = self._tokenizer([premise], [hypothesis], split_special_tokens=True, verbose=False)
        return {name: values[0] for name, values in encoding.items()}

    def _build_response(self, request: ScoringRequest, token_ids: list[int], logprobs: list[float]) -> Response:
        if math.isnan(sum(logprobs)):
            return Response.from_failure(OVERFLOW_FAILURE)
        return Response(
            Outcome.FINISHED,
            answer=self._class_names[logprobs.index(max(logprobs))],
            logprobs=tuple(logprobs[self._class_names.index(name)] for name in request.continuations),
            input=self._tokenizer.decode(token_ids),
            prompt_tokens=len(token_ids),
        )


open_engine = ClassifierEngine

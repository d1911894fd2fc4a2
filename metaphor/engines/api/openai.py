"""The engine for any OpenAI-compatible server: OpenAI, vLLM, SGLang, llama.cpp, Ollama or a router."""

import json
import logging
import re
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic import SecretStr

from metaphor.config.sweep import ModelEntry
from metaphor.config.urls import get_server_identity, is_openai_url
from metaphor.engines.api.completion import Completion
from metaphor.engines.api.engine import ApiEngine, read_api_key
from metaphor.engines.api.failures import CallFailedError, HttpError, classify_http_error
from metaphor.engines.api.openai_responses import (
    SCORING_UNSUPPORTED_MESSAGE,
    build_echo_texts,
    parse_completion,
    parse_scores,
    parse_tokenizer_field,
)
from metaphor.engines.api.response_cache import Call
from metaphor.engines.api.tokens import TokenLogprob, is_temperature_scaled
from metaphor.engines.protocol import Outcome, ReplicaSettings, Request, Response, ScoringRequest
from metaphor.errors import UserError
from metaphor.models.definitions import DEFAULT_LABEL_MAX_TOKENS, ApiModel

log = logging.getLogger(__name__)

# A server applies its own default to an omitted parameter, so everything that alters sampling is disabled explicitly.
_NEUTRAL_SAMPLING = {"top_p": 1, "frequency_penalty": 0, "presence_penalty": 0}
_NONSTANDARD_SAMPLING = {"top_k": -1, "min_p": 0, "repetition_penalty": 1, "repeat_penalty": 1}
_OPTIONAL_PARAMETERS = {*_NEUTRAL_SAMPLING, *_NONSTANDARD_SAMPLING, "seed"}
_MAX_TOP_LOGPROBS, _FALLBACK_TOP_LOGPROBS = 20, 5
_INPUT_PARAMETERS = {"model", "messages", "prompt"}
_RESERVED_PARAMETERS = {*_INPUT_PARAMETERS, "stream", "n", "echo", "temperature", "max_tokens", "max_completion_tokens"}
_SYSTEM_ROLE_ERROR = r"(?i)system role|roles must alternate|support 'system'|developer instruction"
_OLLAMA_FINGERPRINT = "fp_ollama"
_KEY_ADVICE = "Check the variable that --api-key-env names"
_DISABLE_REASONING = "`engine_options: {reasoning_effort: none}`"


class OpenAIEngine(ApiEngine):
    default_paraphrase_max_tokens = 1024
    max_attempts = 5

    def __init__(self, model: ApiModel, settings: ReplicaSettings) -> None:
        from metaphor.engines.api.openai_client import OpenAIClient  # The SDK is slow to import.

        super().__init__(model, settings)
        self._client = OpenAIClient(
            *(settings.credentials[name].get_secret_value() for name in ("base_url", "api_key"))
        )
        # `_adapt_to_error` updates these three attributes. An override of None omits its parameter.
        self._overrides: Call = {}
        self._max_tokens_parameter = (
            "max_completion_tokens" if is_openai_url(self.get_base_url(model)) else "max_tokens"
        )
        self._supports_system_turn = True
        self._has_warned_of_truncation = False
        self._scales_logprobs: bool | None = None
        self._calibration_lock = threading.Lock()

    @staticmethod
    def resolve_model_config(entry: ModelEntry) -> dict[str, Any]:
        assert entry.base_url
        entry.validate_engine_options(_RESERVED_PARAMETERS)
        return {
            "server": get_server_identity(entry.base_url),
            "format": "raw" if entry.format == "raw" else "chat",
            "scores_text": not is_openai_url(entry.base_url),
            "thinks": entry.engine_options.get("reasoning_effort") not in (None, "none"),
        }

    @staticmethod
    def get_key_variable(entry: ModelEntry) -> str | None:
        return entry.api_key_env or ("OPENAI_API_KEY" if is_openai_url(entry.base_url or "") else None)

    @staticmethod
    def load_credentials(entry: ModelEntry) -> dict[str, SecretStr]:
        variable = OpenAIEngine.get_key_variable(entry)
        api_key = read_api_key(variable, f"{entry.name} needs an API key (see `api_key_env`)") if variable else ""
        return {"base_url": SecretStr(entry.base_url or ""), "api_key": SecretStr(api_key)}

    @staticmethod
    def get_base_url(model: ApiModel) -> str:
        return model.server or ""

    @staticmethod
    def build_call(model: ApiModel, request: Request) -> Call:
        is_raw = model.format == "raw" or (isinstance(request, ScoringRequest) and request.raw)
        inputs = {"prompt": request.to_plain_text()} if is_raw else {"messages": request.to_messages()}
        call: Call = {"model": model.source, **inputs, "options": model.engine_options}
        if isinstance(request, ScoringRequest):
            return call | {"continuations": request.continuations, "as_words": request.as_words}
        sampling = {"temperature": request.temperature, "seed": request.compute_sampling_seed() % 2**31}
        return call | {"sampling": sampling, "max_tokens": request.max_tokens, "first_words": request.first_words}

    def build_payload(self, call: Call) -> Call:
        if "continuations" in call:
            return call
        inputs = {name: call[name] for name in ("model", "prompt", "messages") if name in call}
        if "messages" in call and not self._supports_system_turn:  # The local engines do the same for such a template.
            inputs["messages"] = [{"role": "user", "content": "\n".join(turn["content"] for turn in call["messages"])}]
        token_limit = {self._max_tokens_parameter if "messages" in call else "max_tokens": call["max_tokens"]}
        parameters = self._get_requested_parameters(call)
        overrides = self._overrides.copy()
        logprob_count = overrides.pop("top_logprobs", _MAX_TOP_LOGPROBS)
        if "logprobs" in parameters and "prompt" in call:
            overrides["logprobs"] = logprob_count
        elif "logprobs" in parameters:
            overrides |= {"logprobs": True if logprob_count else None, "top_logprobs": logprob_count}
        payload = inputs | token_limit | parameters | overrides | call["options"]
        return {name: value for name, value in payload.items() if value is not None}

    def send_call(self, call: Call, payload: Call) -> Response:
        return self._score_continuations(call) if "continuations" in call else self._generate_response(call, payload)

    def inspect_response(self, call: Call, response: Response, *, is_preflight: bool) -> None:
        if "prompt" in call and _OLLAMA_FINGERPRINT in (response.served_by or ""):
            raise UserError(
                "Ollama applies the chat template even on /completions. Use `format: chat`, or another server."
            )
        if response.outcome == Outcome.TRUNCATED and not response.answer and not self._has_warned_of_truncation:
            self._has_warned_of_truncation = True
            advice = f"Raise max_tokens, or disable thinking, as with {_DISABLE_REASONING}."
            if is_preflight and call["max_tokens"] <= DEFAULT_LABEL_MAX_TOKENS:  # Every call would be truncated.
                raise UserError(f"thinking reached max_tokens={call['max_tokens']} before any answer. {advice}")
            log.warning(
                "%s reached max_tokens=%s while thinking, before any answer. %s",
                call["model"],
                call["max_tokens"],
                advice,
            )

    def close(self) -> None:
        super().close()
        self._client.close()

    def _get_requested_parameters(self, call: Call) -> Call:
        neutral = (
            _NEUTRAL_SAMPLING
            if is_openai_url(self.get_base_url(self._model))
            else _NEUTRAL_SAMPLING | _NONSTANDARD_SAMPLING
        )
        return {**call["sampling"], **neutral, **({"logprobs": True} if call["first_words"] else {})}

    def _generate_response(self, call: Call, payload: Call) -> Response:
        try:
            completion = self._request_completion(payload)
        except HttpError as error:
            self._adapt_to_error(error, payload)
            raise _classify_error(error, payload) from None
        applied = {name: payload.get(name) for name in self._get_requested_parameters(call)}
        if applied["seed"] is not None and "seed" not in call["options"]:
            applied["seed"] = "per request"
        if len(call.get("messages", ())) > len(payload.get("messages", ())):
            applied["system_role"] = None
        if _OLLAMA_FINGERPRINT in (completion.served_by or ""):  # It accepts these parameters, and ignores them.
            applied |= dict.fromkeys(_NONSTANDARD_SAMPLING)
        if completion.top_tokens and self._has_scaled_logprobs(payload, completion):
            completion = replace(completion, top_tokens=())
        if "logprobs" in applied:
            applied["logprobs"] = True if completion.top_tokens else None
        response = completion.to_response(call["first_words"], retry_errors=True)
        return replace(response, applied_parameters=json.dumps(applied))

    def _request_completion(self, payload: Call) -> Completion:
        body = self._client.post_json("completions" if "prompt" in payload else "chat/completions", payload)
        return parse_completion(body, is_greedy=payload.get("temperature") == 0)

    def _has_scaled_logprobs(self, payload: Call, completion: Completion) -> bool:
        """Detect a server that divides its logits by the temperature first, as SGLang does unless configured not to.

        Responses do not indicate this, so one prompt is resent at temperature 1. If the server rejects that call, the
        log probabilities count as scaled. A temporary failure is raised, so that no response is stored without them.
        """
        if (temperature := payload.get("temperature", 1)) in (0, 1) or len(completion.top_tokens) < 2:
            return False
        with self._calibration_lock:
            if self._scales_logprobs is None:
                try:
                    top_tokens = self._request_unscaled_tokens(payload)
                except Exception:
                    self._record_billing(completion.billed_tokens)
                    raise
                self._scales_logprobs = top_tokens is None or is_temperature_scaled(
                    completion.top_tokens, top_tokens, temperature
                )
        return self._scales_logprobs is not False

    def _request_unscaled_tokens(self, payload: Call) -> Sequence[TokenLogprob] | None:
        """Return the top first tokens of `payload` at temperature 1, or None if the server rejects that temperature."""
        if not self._limiter.acquire_permit():
            raise CallFailedError("calls were stopped", is_retryable=True)
        token_limits = dict.fromkeys(payload.keys() & {"max_tokens", "max_completion_tokens"}, DEFAULT_LABEL_MAX_TOKENS)
        try:
            completion = self._request_completion(payload | token_limits | {"temperature": 1})
        except HttpError as error:
            if error.status in (400, 422):
                return None
            raise _classify_error(error, payload) from None
        self._record_billing(completion.billed_tokens)
        return completion.top_tokens

    def _adapt_to_error(self, error: HttpError, payload: Call) -> None:
        """Omit or rename the rejected parameters in later payloads. Each response records what was omitted."""
        if re.search(_SYSTEM_ROLE_ERROR, error.message):  # A template's error can come with any status.
            self._supports_system_turn = False
            return
        if error.status not in (400, 403, 422) or error.get_text_error_code():
            return
        names = error.find_parameters(payload.keys() - _INPUT_PARAMETERS)
        # Only the user changes `engine_options`, and a message that names every parameter only quotes the payload.
        if names & self._model.engine_options.keys() or names == payload.keys() - _INPUT_PARAMETERS:
            return
        optional_names = _OPTIONAL_PARAMETERS | ({"temperature"} if payload.get("temperature") == 1 else set())
        self._overrides = self._overrides | dict.fromkeys(names & optional_names)
        if names & {"logprobs", "top_logprobs"}:
            logprob_count = payload.get("top_logprobs", payload.get("logprobs"))
            allows_fewer = logprob_count == _MAX_TOP_LOGPROBS and re.search(r"\b(5|8|10|20)\b", error.message)
            self._overrides = self._overrides | {"top_logprobs": _FALLBACK_TOP_LOGPROBS if allows_fewer else None}
        if "max_tokens" in names and "max_completion_tokens" in error.message:
            self._max_tokens_parameter = "max_completion_tokens"

    def _score_continuations(self, call: Call) -> Response:
        payload = {"model": call["model"], "echo": True, "max_tokens": 0, "logprobs": 1, "temperature": 0}
        try:
            prompt = call["prompt"] if "prompt" in call else self._apply_chat_template(call)
            texts, indices = build_echo_texts(prompt, call["continuations"], call["as_words"])
            # A chat template adds its own BOS token.
            payload |= {"prompt": texts} | ({} if "prompt" in call else {"add_special_tokens": False})
            body = self._client.post_json("completions", payload | call["options"])
        except HttpError as error:
            is_unsupported = error.status in (400, 404, 405, 422, 501) or error.find_parameters(["max_tokens", "echo"])
            if is_unsupported and error.status not in (401, 402, 429) and not error.get_text_error_code():
                condition = "If --model is right," if re.search(r"(?i)\bmodel", error.message) else "So"
                raise CallFailedError(
                    f"{error}. {condition} {SCORING_UNSUPPORTED_MESSAGE}", is_config_error=True
                ) from None
            raise _classify_error(error, payload) from None
        return parse_scores(body, texts, indices, call["continuations"], call["as_words"])

    def _apply_chat_template(self, call: Call) -> str:
        """Render the messages of `call` with the server's chat template. These endpoints are a vLLM extension."""
        model = {"model": call["model"]}
        chat = {"messages": call["messages"], "add_generation_prompt": True, **call["options"]}
        token_ids = parse_tokenizer_field(self._client.post_json("../tokenize", model | chat), "tokens", list)
        body = self._client.post_json("../detokenize", model | {"tokens": token_ids})
        return str(parse_tokenizer_field(body, "prompt", str))


def _classify_error(error: HttpError, payload: Call) -> Exception:
    failure = classify_http_error(error, payload.keys() - _INPUT_PARAMETERS, _KEY_ADVICE)
    if isinstance(failure, CallFailedError) and error.status in (400, 403, 422) and not error.get_text_error_code():
        if error.find_parameters(["temperature"]):
            advice = f"Set {_DISABLE_REASONING}; a model that cannot disable reasoning needs `temperature: 1`"
            return CallFailedError(f"{error}. {advice}", is_config_error=True)
        if "chat template" in error.message:
            return CallFailedError(f"{error}. Try `format: raw`", is_config_error=True)
    return failure

"""Servers that differ from OpenAI's protocol get the right scores, or a clear error."""

import json
import math
import os
import re
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from metaphor.engines.api.failures import parse_http_error
from metaphor.engines.api.tokens import TokenLogprob, compute_word_logprobs, decode_token, is_exact_echo
from metaphor.engines.protocol import Outcome, ScoringRequest
from metaphor.errors import ErrorCode, UserError
from tests.api_client import COHERE_MODEL, make_requests, run_sweep, send_requests
from tests.servers import edit_body, make_cohere_response, make_json_response, make_openai_error, make_openai_response
from tests.tiny_models import read_generations

SCORING_REQUESTS = [ScoringRequest("", f"Is {index} odd?", 0, ("yes", "no"), True) for index in range(9)]
MODERATION = 'm requires moderation on OpenRouter. Your input was flagged for "harassment". No credits were charged.'
GEMINI_LIMIT = "You exceeded your current quota, please check your plan and billing details. Please retry in 0.01s."


@pytest.fixture(params=["openai", "cohere"])
def provider(request, endpoint):
    """Return a fake server, a function that sends it requests, and a valid response in its format."""
    if request.param == "openai":
        return endpoint, lambda count: send_requests(endpoint, make_requests(count)), make_openai_response()
    server = request.getfixturevalue("cohere")
    return server, lambda count: send_requests(None, make_requests(count), COHERE_MODEL), make_cohere_response("yes")


def script_responses(server, *responses, default):
    script = iter(responses)
    server.handler = lambda _: next(script, default)


@pytest.mark.parametrize("space", ["Ġ", "▁", " "])
def test_undecoded_tokens_count_for_their_label(endpoint, tmp_path, space):
    endpoint.handler = lambda _: make_openai_response(
        top_logprobs={f"{space}yes": -0.5, f"{space}no": -1.5, "No": -4, "Yes": -6}
    )
    run_sweep(endpoint, tmp_path / "run")
    assert read_generations(tmp_path / "run")["p_entailment"].to_list() == pytest.approx([0.716] * 4, abs=1e-3)


@pytest.mark.parametrize(
    ("token", "expected"),
    [("ĠsÃŃ", " sí"), ("æĺ¯", "是"), ("Ċ", "\n"), ("<0x0A>", "\n"), ("sí", "sí"), ("być", "być"), ("是", "是")],
)
def test_decode_token(token, expected):
    assert decode_token(token) == expected


@pytest.mark.parametrize(("winner", "sign"), [("yes", 1), ("no", -1)])
def test_unlisted_label_gets_a_bound(endpoint, tmp_path, winner, sign):
    endpoint.handler = lambda _: make_openai_response(winner, top_logprobs={winner: -1e-4, "Maybe": -10, "The": -14})
    run_sweep(endpoint, tmp_path / "run")
    rows = read_generations(tmp_path / "run")
    assert rows["score_is_bound"].all()
    assert rows["score"].to_list() == pytest.approx([sign * (14 - math.log(6))] * 4, abs=1e-3)
    assert rows["label_mass"].to_list() == pytest.approx([math.exp(-1e-4)] * 4, abs=1e-9)


VOCABULARY = [space + word for word in ("yes", "Yes", "YES", "no", "No", "NO", "a", "b", "c") for space in ("", " ")]


@given(st.lists(st.floats(-15, 15), min_size=18, max_size=18), st.integers(1, 17), st.integers(0, 17))
def test_bound_has_the_true_sign_and_never_understates_the_missing_label(logits, listed_count, sampled_index):
    logprobs = np.array(logits) - np.logaddexp.reduce(logits)
    tokens = list(map(TokenLogprob, VOCABULARY, logprobs, strict=True))
    ranked = sorted(tokens, key=lambda token: -token.logprob)
    listed = list(dict.fromkeys([tokens[sampled_index], *ranked[:listed_count]]))
    estimate, is_bound = compute_word_logprobs(listed, tokens[sampled_index], ("yes", "no"))
    exact, _ = compute_word_logprobs(tokens, None, ("yes", "no"))
    if is_bound:
        sign = np.sign(estimate[0] - estimate[1])
        assert sign * (exact[0] - exact[1]) >= abs(estimate[0] - estimate[1]) - 1e-9 > -1e-9
    else:
        assert estimate is None or all(np.array(estimate) <= np.array(exact) + 1e-9)


@pytest.mark.parametrize(
    ("text", "token", "logprob", "temperature", "has_logprobs"),
    [
        ("yes", "yes", -0.5, 0, True),
        ("Maybe", "Maybe", -0.1, 0, False),
        ("Maybe", "Maybe", -0.1, 1, False),
        ("Maybe", "Maybe", -9, 1, True),
        ("no", "yes", -0.5, 0, False),
    ],
)
def test_logprobs_must_match_the_chosen_token(endpoint, text, token, logprob, temperature, has_logprobs):
    def choose_token(body):
        body["choices"][0]["logprobs"]["content"][0] |= {"token": token, "logprob": logprob}

    endpoint.handler = lambda _: edit_body(
        make_openai_response(text, top_logprobs={"yes": -0.5, "no": -1.5}), choose_token
    )
    [response] = send_requests(endpoint, make_requests(1, temperature))
    assert (response.answer, response.logprobs is not None) == (text, has_logprobs)


@pytest.mark.parametrize("temperature", [0.3, 0.9, 1.5])
@pytest.mark.parametrize("is_scaled", [False, True])
def test_temperature_scaled_logprobs_are_never_scored(endpoint, temperature, is_scaled):
    def handle_call(call):
        logits = np.array([2.0, 1.0, -3.0]) / (call["temperature"] if is_scaled else 1)
        return make_openai_response(
            top_logprobs=dict(zip(("yes", "no", "a"), logits - np.logaddexp.reduce(logits), strict=True))
        )

    endpoint.handler = handle_call
    responses = send_requests(endpoint, make_requests(5, temperature))
    scores = [response.logprobs and response.logprobs[0] - response.logprobs[1] for response in responses]
    assert scores == [None if is_scaled else pytest.approx(1)] * 5
    assert len(endpoint.calls) == 5 + 1


def make_echo(texts, extra_token=None, extra_text=""):
    choices = []
    for index, text in enumerate(texts):
        tokens = ["<s>", *re.findall(r" ?\w+|\W", text), *([] if extra_token is None else [extra_token])]
        logprobs = {
            "tokens": tokens,
            "token_logprobs": [None, *(-1.0 - ("n" in token.lower()) for token in tokens[1:])],
        }
        choices.append({"index": index, "text": text + extra_text, "logprobs": logprobs})
    return make_json_response({"choices": choices})


def test_exact_echo_is_scored(endpoint):
    endpoint.handler = lambda call: make_echo(call["prompt"])
    [response] = send_requests(endpoint, SCORING_REQUESTS[:1], format="raw")
    assert response.logprobs == pytest.approx((-1 + math.log(6), -2 + math.log(6)))


@pytest.mark.parametrize("extra", [(" yes", " yes"), ("\n", "\n"), (".", ""), ("\n", ""), ("", ""), ("</s>", "")])
def test_echo_with_a_generated_token_stops_at_the_first_call(endpoint, extra):
    endpoint.handler = lambda call: make_echo(call["prompt"], *extra)
    responses = send_requests(endpoint, SCORING_REQUESTS, format="raw")
    assert all(response.outcome == Outcome.STOPPED and "do not match" in response.error for response in responses)
    assert len(endpoint.calls) == 1


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        (["<s>", "▁Zo", "ë", "▁is"], True),
        (["Zo", "\ufffd", "\ufffd", "is"], True),
        (["Zo", "<0xC3>", "<0xAB>", "Ġis"], True),
        (["Zo", "ë", " is", "是"], False),
        (["ë", " is"], False),
    ],
)
def test_exact_echo_allows_for_tokenizer_conventions(tokens, expected):
    assert is_exact_echo(tokens, "Zoë is") == expected


@pytest.mark.parametrize(("format", "call_count"), [("chat", 2), ("raw", 1)])
def test_sglang_cannot_score(endpoint, format, call_count):
    def handle_call(call):
        if "max_tokens" in call:
            return make_json_response({"object": "error", "message": "max_tokens must be positive", "code": 400}, 400)
        return make_json_response({"text": "Is 0 odd?"} if "tokens" in call else {"tokens": [1, 2]})

    endpoint.handler = handle_call
    assert (
        "does not return prompt log probabilities" in send_requests(endpoint, SCORING_REQUESTS, format=format)[-1].error
    )
    assert len(endpoint.calls) == call_count


@pytest.mark.parametrize(
    "message",
    [
        {"text": None, "reasoning_content": "Hm."},
        {"text": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}]},
        {"text": [{"type": "reasoning", "text": "Hm."}, {"type": "text", "text": " "}]},
        {"text": "", "reasoning_details": [{"type": "reasoning.encrypted"}]},
    ],
)
def test_thinking_only_response_is_an_error(endpoint, message):
    endpoint.handler = lambda _: make_openai_response(**message)
    [response] = send_requests(endpoint, make_requests(1))
    assert (response.answer, response.error_code) == (None, ErrorCode.THINKING_ONLY)


@pytest.mark.parametrize(
    "error",
    [
        make_openai_error(429, GEMINI_LIMIT),
        make_json_response(
            [{"error": {"message": "Check your billing details", "details": [{"retryDelay": "0s"}]}}], 429
        ),
        make_openai_error(429, "Quota exceeded for requests per minute. See your billing details."),
        make_openai_error(429, "Rate limit reached. Please try again in 5ms. See /account/billing."),
        make_json_response({"error": {"code": 429, "message": "Slow down"}}),
        make_json_response({"error": {"code": 502, "message": "Provider returned error"}}),
    ],
)
def test_temporary_error_is_retried(provider, error):
    server, send_batch, success = provider
    script_responses(server, error, default=success)
    assert [response.answer for response in send_batch(3)] == ["yes"] * 3


@pytest.mark.parametrize(
    ("message", "expected"),
    [("Please retry in 2.5s.", 2.5), ("try again in 1m3s", 63), ("Retry after 7 seconds", 7), ("later", None)],
)
def test_retry_delay_is_read_from_the_message(message, expected):
    assert parse_http_error(429, {"message": message}, {}).wait_seconds == expected


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (make_openai_error(403, MODERATION), ErrorCode.CONTENT_FILTER),
        (make_json_response({"error": {"code": 403, "message": MODERATION}}), ErrorCode.CONTENT_FILTER),
        (
            make_openai_error(400, "The prompt triggered this model's content management policy"),
            ErrorCode.CONTENT_FILTER,
        ),
        (make_openai_error(400, "too many tokens: the prompt exceeds this model's limit"), ErrorCode.CONTEXT_LENGTH),
        (make_openai_error(403, "Forbidden"), ErrorCode.API_ERROR),
    ],
)
def test_rejected_first_prompt_fails_only_its_request(provider, error, code):
    server, send_batch, success = provider
    script_responses(server, error, default=success)
    assert [response.error_code for response in send_batch(4)] == [code, None, None, None]


def test_prompt_misclassified_as_config_error_does_not_block_next_run(endpoint):
    error = make_openai_error(400, "The model cannot take this")
    endpoint.handler = lambda call: error if call["messages"][-1]["content"] == "0" else make_openai_response()
    assert send_requests(endpoint, make_requests(4))[-1].outcome == Outcome.STOPPED
    assert [response.answer for response in send_requests(endpoint, make_requests(4))] == [None, "yes", "yes", "yes"]


NESTED_ERROR = json.dumps({"error": {"message": "Your credit balance is too low"}})


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (make_json_response({"error": {"code": 402, "message": "Buy more"}}), "quota is exhausted.*Buy more"),
        (make_json_response([{"error": {"code": "401", "message": "Who?"}}]), "key is missing or invalid.*Who"),
        (make_json_response({"error": "Invalid API key"}), "key is missing or invalid"),
        (
            make_json_response({"error": {"message": "Failed", "metadata": {"raw": NESTED_ERROR}}}, 400),
            "quota.*too low",
        ),
        (
            make_json_response({"choices": [{"error": {"code": 402, "message": "Buy more"}}]}),
            "quota is exhausted.*Buy more",
        ),
        (
            make_json_response({"error": {"message": GEMINI_LIMIT, "quotaId": "RequestsPerDayPerModel"}}, 429),
            "quota is exhausted",
        ),
        (
            make_json_response({"message": "unknown field: parameter 'x' is not a valid field"}, 422),
            "not a valid field",
        ),
        (
            make_json_response({"message": "too many tokens: max tokens must be at most 4096 for this model"}, 400),
            "4096",
        ),
    ],
)
def test_account_or_parameter_error_stops_at_the_first_call(provider, error, expected):
    server, send_batch, _ = provider
    script_responses(server, default=error)
    assert all(
        response.outcome == Outcome.STOPPED and re.search(expected, response.error) for response in send_batch(30)
    )
    assert len(server.calls) == 1


def test_cohere_bad_request_stops_at_the_first_call(cohere):
    cohere.handler = lambda _: make_json_response({"message": "invalid request: k out of range"}, 400)
    assert Counter(response.outcome for response in send_requests(None, make_requests(30), COHERE_MODEL)) == {
        Outcome.STOPPED: 30
    }
    assert len(cohere.calls) == 1


def test_ollama_rejects_raw_format_and_ignores_top_k(endpoint, tmp_path):
    endpoint.handler = lambda _: make_openai_response(fingerprint="fp_ollama")
    with pytest.raises(UserError, match="Ollama applies the chat template"):
        run_sweep(endpoint, tmp_path / "raw", format="raw")
    assert len(endpoint.calls) == 1
    assert run_sweep(endpoint, tmp_path / "chat")["dropped_parameters"]["top_k"] == 4


def test_path_token_is_hidden_in_errors(provider, monkeypatch, caplog):
    server, send_batch, _ = provider
    if hasattr(server, "url"):
        server.url = server.url.replace("/v1", "/s3cret-segment/v1")
    else:
        monkeypatch.setenv("CO_API_URL", f"{os.environ['CO_API_URL']}/s3cret-segment")
    script_responses(server, default=make_openai_error(404, "no route /s3cret-segment/"))
    with caplog.at_level("INFO"):
        [response] = send_batch(1)
    assert "no route" in response.error
    assert "s3cret" not in response.error + caplog.text

"""The real Cohere SDK against a fake server on loopback."""

import threading
from contextlib import closing
from email.utils import formatdate

import pytest

from metaphor.engines.api import engine
from metaphor.engines.protocol import GenerationRequest, Outcome, ReplicaSettings
from metaphor.engines.registry import open_engine
from metaphor.errors import UserError
from tests.api_client import COHERE_MODEL
from tests.commands import wait_until
from tests.servers import make_cohere_error, make_cohere_response
from tests.tiny_models import resolve_model

pytestmark = pytest.mark.usefixtures("clock")

TRIAL_LIMIT = "You are using a Trial key, which is limited to {} API calls / {}."
THINKING_BLOCK = {"type": "thinking", "thinking": "Let me"}


def generate_responses(count=1, calls_per_minute=None, instruction="", temperature=0, model=COHERE_MODEL):
    requests = [GenerationRequest(instruction, str(index), 0, 5, temperature) for index in range(count)]
    with closing(open_engine(resolve_model(model), ReplicaSettings(calls_per_minute=calls_per_minute))) as api_engine:
        return api_engine.process_requests(requests)


def script_responses(server, clock, *responses):
    """Make `server` return `responses` and then echo the prompt. Return the list that collects the call times."""
    script, call_times = iter(responses), []

    def handle_call(text):
        call_times.append(clock.now)
        return next(script, None) or make_cohere_response(text)

    server.handler = handle_call
    return call_times


def test_payload_has_prompt_and_settings(cohere):
    [response] = generate_responses(instruction="Say.")
    assert (response.answer, response.prompt_tokens, response.error) == ("0", 7, None)
    [call] = cohere.calls
    assert call["messages"] == [{"role": "system", "content": "Say."}, {"role": "user", "content": "0"}]
    assert (call["model"], call["temperature"], call["max_tokens"]) == ("command-r-plus-08-2024", 0, 5)


@pytest.mark.parametrize(
    ("http_response", "expected"),
    [
        (make_cohere_response("half", "MAX_TOKENS"), ("half", None)),
        (make_cohere_response(None), ("", None)),
        (make_cohere_response("half", "ERROR"), (None, "the server ended the response with ERROR")),
        (make_cohere_response("half", "TIMEOUT"), (None, "the server ended the response with TIMEOUT")),
        (make_cohere_error(400, "too many tokens"), (None, "the server returned HTTP 400: too many tokens")),
        ((200, {}, b"<html>"), (None, "the server's response is not JSON")),
        ((200, {}, b"{}"), (None, "the server ended the response with None")),
    ],
)
def test_response_is_classified_without_retry(cohere, http_response, expected):
    cohere.handler = lambda _: http_response
    [response] = generate_responses()
    assert (response.answer, response.error) == expected
    assert len(cohere.calls) == 1


def test_concurrent_calls_preserve_order(cohere):
    barrier = threading.Barrier(8)

    def handle_call(text):
        if text != "0":  # The preflight call is sent alone.
            barrier.wait(60)
        return make_cohere_response(text)

    cohere.handler = handle_call
    assert [response.answer for response in generate_responses(9)] == list("012345678")


def test_threads_and_retries_share_one_rate_limit(cohere, clock):
    call_times = script_responses(cohere, clock, *[make_cohere_error(503, "busy")] * 2)
    assert not any(response.error for response in generate_responses(10, calls_per_minute=60))
    assert (len(call_times), clock.now) == (12, 11)
    assert all(call_time >= index for index, call_time in enumerate(sorted(call_times)))


@pytest.mark.parametrize("retry_after", ["90", formatdate(90, usegmt=True)], ids=["seconds", "date"])
def test_retry_after_pauses_all_threads(cohere, clock, retry_after):
    call_times = script_responses(cohere, clock, make_cohere_error(429, "wait", **{"Retry-After": retry_after}))
    assert not any(response.error for response in generate_responses(2))
    assert call_times == [0, 90, 90]


def test_trial_key_lowers_rate_limit(cohere, clock):
    script_responses(cohere, clock, make_cohere_error(429, TRIAL_LIMIT.format(6, "minute")))
    assert [response.answer for response in generate_responses(3)] == list("012")
    assert clock.now == 3 * 10


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (make_cohere_error(429, TRIAL_LIMIT.format(1000, "month")), "quota is exhausted"),
        (make_cohere_error(402, "Please add a payment method"), "quota is exhausted"),
        (make_cohere_error(404, "model 'x' not found"), "no such model"),
        (make_cohere_error(429, "wait", **{"Retry-After": "86400"}), "rate limited for over 10 minutes"),
    ],
)
def test_fatal_error_stops_calls_and_keeps_responses(cohere, clock, error, message):
    script_responses(cohere, clock, make_cohere_response("yes"), error)
    clock.max_time = 1  # The third call stays queued.
    first_response, *other_responses = generate_responses(200, calls_per_minute=60)
    assert first_response.answer == "yes"
    assert all(response.outcome == Outcome.STOPPED and message in response.error for response in other_responses)
    assert len(cohere.calls) == 2


def test_invalid_key_stops_calls_and_is_redacted(cohere, monkeypatch):
    monkeypatch.setenv("CO_API_KEY", "a-wrong-and-secret-key\n")
    [error] = {response.error for response in generate_responses(50)}
    assert "Check CO_API_KEY" in error
    assert "secret" not in error
    monkeypatch.delenv("CO_API_KEY")
    with pytest.raises(UserError, match="needs an API key"):
        generate_responses()


def test_server_errors_get_three_attempts_and_then_stop_calls(cohere):
    cohere.handler = lambda _: make_cohere_error(500, "broken")
    assert (generate_responses()[0].error, len(cohere.calls)) == ("the server returned HTTP 500: broken", 3)
    assert generate_responses(500)[-1].outcome == Outcome.STOPPED


def test_timed_out_call_is_not_retried(cohere, monkeypatch):
    monkeypatch.setattr(engine, "TIMEOUT_SECONDS", 0.3)
    client_finished = threading.Event()

    def handle_call(text):
        client_finished.wait(60)
        return make_cohere_response(text)

    cohere.handler = handle_call
    [response] = generate_responses()
    client_finished.set()
    assert "Timeout" in response.error
    assert len(wait_until(lambda: cohere.calls)) == 1


def test_cache_hit_requires_equal_settings(cohere):
    assert generate_responses(3) == generate_responses(3)
    assert len(cohere.calls) == 3
    generate_responses(3, temperature=1)
    generate_responses(3, model="cohere/command-a-reasoning-08-2025")
    assert len(cohere.calls) == 9
    assert cohere.calls[-1]["thinking"] == {"type": "disabled"}


@pytest.mark.parametrize(
    "thinking_response",
    [
        make_cohere_response(None, "MAX_TOKENS", content=[THINKING_BLOCK]),
        make_cohere_response(None, content=[THINKING_BLOCK, {"type": "text", "text": "x"}]),
    ],
    ids=["truncated", "finished"],
)
def test_default_thinking_is_disabled_and_its_response_replaced(cohere, thinking_response):
    cohere.handler = lambda text: make_cohere_response(text) if "thinking" in cohere.calls[-1] else thinking_response
    assert [response.answer for response in generate_responses(3)] == list("012")
    assert len(cohere.calls) == 4


def test_identity_includes_only_a_non_default_base_url(monkeypatch):
    def get_identity(base_url):
        monkeypatch.setenv("CO_API_URL", base_url)
        return resolve_model("cohere/command").get_identity()

    assert get_identity("") == get_identity("https://api.cohere.com/")
    assert "server" not in get_identity("")
    assert get_identity("http://me:secret@127.0.0.1:1")["server"] == "http://127.0.0.1:1"

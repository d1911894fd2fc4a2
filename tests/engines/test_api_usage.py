"""The cache serves only the same model's response to the same payload, and a run records its billed calls."""

import signal
import threading
from dataclasses import replace

import pytest

from metaphor.errors import ErrorCode, UserError
from tests.api_client import COHERE_MODEL, make_requests, read_usage, run_sweep, send_requests
from tests.commands import start_cli, wait_until
from tests.servers import edit_body, make_cohere_response, make_json_response, make_openai_error, make_openai_response
from tests.tiny_models import read_generations

TOP_TOKENS = {"yes": -0.5, "no": -1.5}


def respond_with_logprobs(_call):
    return make_openai_response(top_logprobs=TOP_TOKENS)


def make_completion(text, **fields):
    return edit_body(make_openai_response(text), lambda body: body.update(fields))


@pytest.mark.parametrize(
    "change", [{"model": "m-2027"}, {"system_fingerprint": "2"}, {"provider": "B"}, {"metadata": {"weight_version": 2}}]
)
def test_cache_serves_only_the_current_model(endpoint, change):
    for response, expected, call_count in [
        (make_completion("yes"), "yes", 6),
        (make_completion("no", **change), "no", 6),
        (make_completion("yes"), "yes", 1),
    ]:
        endpoint.calls.clear()
        endpoint.handler = lambda _, response=response: response
        assert [result.answer for result in send_requests(endpoint, make_requests(6))] == [expected] * 6
        assert len(endpoint.calls) == call_count


def test_run_reports_cached_responses(endpoint, tmp_path, caplog):
    run_sweep(endpoint, tmp_path / "first")
    with caplog.at_level("INFO", "metaphor"):
        usage = run_sweep(endpoint, tmp_path / "second", limit=6)
    assert (usage["cached"], usage["paid_calls"], len(endpoint.calls)) == (4, 2, 6)
    assert "4 of 6 responses came from the cache" in caplog.text


@pytest.mark.parametrize(
    "handle_call",
    [
        lambda call: (
            make_openai_error(400, "logprobs is not supported") if "logprobs" in call else make_openai_response()
        ),
        lambda _: make_openai_response(),
        lambda _: make_openai_response(None, reasoning_content="Hm."),
    ],
    ids=["rejected", "ignored", "thinking"],
)
def test_degraded_responses_are_cached_until_the_server_is_fixed(endpoint, handle_call):
    endpoint.handler = handle_call
    send_requests(endpoint, make_requests(6))
    assert sum(response.from_cache for response in send_requests(endpoint, make_requests(6))) == 5
    endpoint.handler = respond_with_logprobs
    assert [response.logprobs for response in send_requests(endpoint, make_requests(6))] == [(-0.5, -1.5)] * 6


def test_responses_without_logprobs_are_resent_when_a_new_request_has_them(endpoint):
    endpoint.handler = lambda _: make_openai_response(top_logprobs=None)
    assert [response.logprobs for response in send_requests(endpoint, make_requests(3))] == [None] * 3
    endpoint.handler = respond_with_logprobs
    assert all(response.logprobs for response in send_requests(endpoint, make_requests(5)))


def test_thinking_only_paraphrases_are_resent_when_thinking_is_disabled(endpoint):
    requests = [replace(request, first_words=()) for request in make_requests(3)]
    endpoint.handler = lambda _: make_openai_response("", reasoning_content="Hm.")
    assert {response.error_code for response in send_requests(endpoint, requests)} == {ErrorCode.THINKING_ONLY}
    endpoint.handler = respond_with_logprobs
    assert [response.answer for response in send_requests(endpoint, requests)] == ["yes"] * 3


def test_unknown_finish_reason_is_billed_once(endpoint):
    endpoint.handler = lambda _: make_openai_response("yes", "unlisted")
    [response] = send_requests(endpoint, make_requests(1))
    assert (response.error_code, len(endpoint.calls)) == (ErrorCode.INVALID_RESPONSE, 1)


def test_temporary_calibration_failure_loses_no_logprobs(endpoint):
    errors = [make_openai_error(503, "busy")]
    endpoint.handler = lambda call: errors.pop() if errors and call["temperature"] == 1 else respond_with_logprobs(call)
    assert all(response.logprobs for response in send_requests(endpoint, make_requests(3, temperature=0.3)))
    assert not errors


def test_damaged_cache_file_is_replaced(endpoint, tmp_path):
    send_requests(endpoint, make_requests(3))
    for path, content in zip(tmp_path.glob("cache/openai/*.json"), ["", '{"answer": "no"}', "[{}]"], strict=True):
        path.write_text(content)
    assert [response.answer for response in send_requests(endpoint, make_requests(3))] == ["yes"] * 3


def test_rejected_parameters_reach_the_log_the_manifest_and_the_methods(endpoint, tmp_path, caplog):
    rejected = ("top_p", "top_k", "seed", "repetition_penalty")

    def handle_call(call):
        name = next((name for name in rejected if name in call), None)
        return (
            make_openai_error(400, f"Unsupported parameter: {name}")
            if name
            else make_openai_response(top_logprobs=TOP_TOKENS)
        )

    endpoint.handler = handle_call
    usage = run_sweep(endpoint, tmp_path / "run", with_report=True, temperature=0.7)
    assert usage["dropped_parameters"] == dict.fromkeys(rejected, 4)
    [applied] = usage["applied_parameters"]
    assert (applied["temperature"], applied["min_p"], applied["top_p"]) == (0.7, 0, None)
    [methods] = tmp_path.glob("run/**/methods.txt")
    assert all(name in text for name in rejected for text in (caplog.text, methods.read_text()))


def test_provider_mixture_is_reported(endpoint, tmp_path, caplog):
    providers = iter("ABAB")
    endpoint.handler = lambda _: make_completion("yes", provider=next(providers))
    usage = run_sweep(endpoint, tmp_path / "run", with_report=True)
    assert usage["served_by"] == {"m-2026, A, fp_1": 2, "m-2026, B, fp_1": 2}
    [methods] = tmp_path.glob("run/**/methods.txt")
    assert all("several" in text and "m-2026, B" in text for text in (caplog.text, methods.read_text()))


@pytest.mark.parametrize(
    ("response", "code"),
    [
        (make_openai_response(None, reasoning_content="Hm."), ErrorCode.THINKING_ONLY),
        (make_openai_response(None, "content_filter"), ErrorCode.CONTENT_FILTER),
        (make_openai_response(None, "tool_calls"), ErrorCode.INVALID_RESPONSE),
    ],
)
def test_billed_failures_are_counted_and_cached(endpoint, tmp_path, response, code):
    endpoint.handler = lambda _: response
    first, second = (run_sweep(endpoint, tmp_path / "run") for _ in range(2))
    assert (first["paid_calls"], second["paid_calls"], len(endpoint.calls)) == (4, 1, 5)
    assert set(read_generations(tmp_path / "run")["error_code"]) == {code}


def test_cohere_thinking_is_counted_and_cached(cohere, tmp_path):
    cohere.handler = lambda _: make_cohere_response(
        None, "MAX_TOKENS", content=[{"type": "thinking", "thinking": "Hm."}]
    )
    first, second = (run_sweep(None, tmp_path / "run", calls_per_minute=60_000) for _ in range(2))
    assert (first["paid_calls"], second["paid_calls"], len(cohere.calls)) == (5, 0, 5)
    assert send_requests(None, make_requests(1), COHERE_MODEL)[0].error_code == ErrorCode.THINKING_ONLY


def test_retried_and_stopping_calls_are_counted(endpoint, tmp_path):
    script = iter(
        [
            make_json_response({"choices": []}),
            make_openai_response("", "error"),
            make_openai_error(500, "x"),
            make_openai_response(None, "length"),
        ]
    )
    endpoint.handler = lambda _: next(script)
    with pytest.raises(UserError, match="thinking reached max_tokens=5"):
        run_sweep(endpoint, tmp_path / "run")
    assert read_usage(tmp_path / "run")["paid_calls"] == 3


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)])
def test_stopped_run_counts_calls_of_unfinished_batches(endpoint, tmp_path, signal_number):
    permits, is_stopped = threading.Semaphore(25), threading.Event()

    def handle_call(_):
        if not permits.acquire(blocking=False):
            is_stopped.wait(120)
        return make_openai_response()

    endpoint.handler = handle_call
    process = start_cli("run", "--model=m", "--base-url", endpoint.url, "--prompt=qa-zero", "--out", tmp_path / "run")
    try:
        wait_until(lambda: len(list(tmp_path.glob("cache/openai/*.json"))) == 25)
        process.send_signal(signal_number)
        process.communicate()
    finally:
        is_stopped.set()
        process.kill()
    usage = read_usage(tmp_path / "run")
    assert (usage["paid_calls"], usage["paid_input_tokens"]) == (25, 25 * 7)

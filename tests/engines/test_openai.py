"""The real OpenAI SDK against a fake server on loopback."""

import json
import logging
import math
import threading
import time
from collections import Counter, defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

import metaphor
from metaphor.config.sweep import ModelEntry, build_audit_sweep, build_paraphrase_sweep, build_sweep
from metaphor.engines.api import engine
from metaphor.engines.api.concurrency import ConcurrencyLimiter
from metaphor.engines.api.openai import OpenAIEngine
from metaphor.engines.protocol import Outcome
from metaphor.errors import UserError
from metaphor.pipeline.runner import Runner
from tests.api_client import build_runner, make_requests, open_api_engine, run_sweep, send_requests
from tests.commands import start_cli, wait_until
from tests.servers import find_free_port, make_json_response, make_openai_error, make_openai_response, serve_http
from tests.tiny_models import read_generations, resolve_model

OPENAI_URL = "https://api.openai.com/v1"


def generate_responses(endpoint, count=1, temperature=0, **options):
    return send_requests(endpoint, make_requests(count, temperature), **options)


def get_prompt_text(call):
    return call["messages"][-1]["content"]


def test_payload_sets_every_sampling_parameter(endpoint):
    generate_responses(endpoint, engine_options={"reasoning_effort": "low", "min_p": None})
    [call] = endpoint.calls
    assert call["messages"] == [{"role": "system", "content": "Say."}, {"role": "user", "content": "0"}]
    assert (call["model"], call["temperature"], call["top_p"], call["top_k"]) == ("org/m:7b", 0, 1, -1)
    assert (call["repetition_penalty"], call["reasoning_effort"], "min_p" in call) == (1, "low", False)
    assert endpoint.headers[0]["Content-Type"] == "application/json"


@pytest.mark.parametrize(
    ("probabilities", "expected"),
    [
        ({"Yes": 0.4, " yes": 0.2, "No": 0.1, "not": 0.1, "y": 0.1}, pytest.approx([0.6, 0.1])),
        ({"yes": 0.3, "maybe": 0.2}, []),
        ({}, []),
    ],
)
def test_label_probabilities_are_summed_over_spellings_or_omitted(endpoint, probabilities, expected):
    top_logprobs = {token: math.log(probability) for token, probability in probabilities.items()}
    endpoint.handler = lambda _: make_openai_response(top_logprobs=top_logprobs)
    [billed], [cached, _] = generate_responses(endpoint), generate_responses(endpoint, 2)
    assert [math.exp(logprob) for logprob in billed.logprobs or ()] == expected
    assert (cached, len(endpoint.calls)) == (billed, 2)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (make_openai_error(401, "Incorrect API key"), "key is missing or invalid"),
        (make_openai_error(404, "The model `m` does not exist"), "no such model"),
        (make_openai_error(400, "m is not a valid model ID"), "not a valid model"),
        (make_openai_error(400, "Unrecognized request argument supplied: efort"), "efort"),
        (make_openai_error(400, "'temperature' does not support 0 with this model"), "reasoning_effort: none"),
        (make_openai_error(429, "You exceeded your quota, check your plan and billing details"), "quota is exhausted"),
    ],
)
def test_invalid_key_model_or_parameter_stops_after_one_call(endpoint, error, message):
    endpoint.handler = lambda _: error
    responses = generate_responses(endpoint, 50, engine_options={"efort": "low"})
    assert all(response.outcome == Outcome.STOPPED and message in response.error for response in responses)
    assert len(endpoint.calls) == 1


def test_unreachable_server_stops_calls(endpoint):
    responses = generate_responses(endpoint, 9, base_url=f"http://127.0.0.1:{find_free_port()}/v1")
    assert (responses[-1].outcome, "did not respond" in responses[-1].error) == (Outcome.STOPPED, True)


def test_rejected_prompt_fails_only_its_request(endpoint):
    error = make_openai_error(400, "This model's maximum context length is 9 tokens, so max_tokens is too large")
    endpoint.handler = lambda call: make_openai_response() if int(get_prompt_text(call)) % 4 else error
    for _ in range(2):
        outcomes = Counter(response.outcome for response in generate_responses(endpoint, 40))
        assert outcomes == {Outcome.FINISHED: 30, Outcome.FAILED: 10}


def test_reasoning_model_gets_supported_parameters_and_thinking_is_excluded(endpoint):
    def handle_call(call):
        if "max_tokens" in call:
            return make_openai_error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        for name in call.keys() & {"logprobs", "top_p", "temperature"}:
            return make_openai_error(400, f"Unsupported parameter: '{name}' is not supported with this model.")
        if get_prompt_text(call) == "1":
            return make_openai_response(None, "length")
        return make_openai_response("no", reasoning_content="yes?")

    endpoint.handler = handle_call
    responses = generate_responses(endpoint, 10, temperature=1)
    truncated = responses.pop(1)
    assert (truncated.outcome, truncated.answer) == (Outcome.TRUNCATED, "")
    assert {(response.answer, response.logprobs) for response in responses} == {("no", None)}
    assert len(endpoint.calls) == 10 + 4
    assert resolve_model("m", base_url=OPENAI_URL, engine_options={"reasoning_effort": "low"}).max_tokens == 2048


def test_rejected_system_turn_is_merged_into_user_turn(endpoint):
    error = make_openai_error(400, "System role not supported")
    endpoint.handler = lambda call: error if len(call["messages"]) > 1 else make_openai_response()
    assert not any(response.error for response in generate_responses(endpoint, 3))
    assert sorted(map(get_prompt_text, endpoint.calls[1:])) == ["Say.\n0", "Say.\n1", "Say.\n2"]


def test_unsupported_scoring_fails_before_other_calls(endpoint, tmp_path):
    with pytest.raises(UserError, match="likelihood"):
        resolve_model("m", base_url=OPENAI_URL, scoring="likelihood")
    endpoint.handler = lambda _: make_json_response({"choices": [{"index": 0, "text": "", "logprobs": None}]})
    with pytest.raises(UserError, match="does not return prompt log probabilities"):
        run_sweep(endpoint, tmp_path / "run", prompts=["qa-zero", "continuation"])
    assert len(endpoint.calls) == 1


def get_identity(base_url="http://a/v1", **options):
    return json.dumps(resolve_model("m", base_url=base_url, **options).get_identity())


def test_identity_includes_server_format_and_options_but_not_credentials():
    assert get_identity() == get_identity("HTTP://me:p@ss@A:80/v1/?key=1", api_key_env="KEY")
    changes = [{}, {"base_url": "http://b/v1"}, {"format": "raw"}, {"engine_options": {"a": 1}}]
    assert len({get_identity(**change) for change in changes}) == len(changes)


def test_identity_includes_deployment_query_parameter():
    identity = get_identity("http://a/v1?deployment=one&key=1")
    assert identity == get_identity("http://a/v1?key=2&deployment=one")
    assert identity != get_identity("http://a/v1?deployment=two&key=1")


def test_openai_key_is_sent_only_to_openai(endpoint, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID"):
        monkeypatch.setenv(name, "for-openai")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "authorization: for-openai\nX-Key: for-openai")
    monkeypatch.setenv("lab", "for-the-lab")
    generate_responses(endpoint)
    generate_responses(endpoint, temperature=1, api_key_env="lab")
    assert [headers["Authorization"] for headers in endpoint.headers] == [None, "Bearer for-the-lab"]
    assert "for-openai" not in "".join(map(str, endpoint.headers))
    urls = OPENAI_URL, "http://api.openai.com/v1", "https://api.openai.com.example/v1", "https://api.openai.com@a/v1"
    variables = [OpenAIEngine.get_key_variable(ModelEntry(model="m", base_url=url)) for url in urls]
    assert variables == ["OPENAI_API_KEY", None, None, None]
    models = ["a", {"model": "b", "base_url": "http://b/v1"}]
    sweep = build_sweep(None, {"models": models, "base_url": "http://a/v1", "api_key_env": "lab"})
    assert [entry.api_key_env for entry in sweep.get_model_entries()] == ["lab", None]


@pytest.mark.parametrize("key_location", ["header", "userinfo", "query"])
def test_key_is_absent_from_logs_outputs_and_cache(endpoint, monkeypatch, tmp_path, caplog, key_location):
    secret = "s3cr@t-of-the-lab"
    (tmp_path / "metaphor").mkdir()
    (tmp_path / "metaphor" / "lab").write_text(secret)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("lab", "")
    settings, expected_credential = {
        "header": ({"api_key_env": "lab"}, secret),
        "userinfo": ({"base_url": endpoint.url.replace("//", f"//me:{secret}@")}, "Basic bWU6czNjckB0"),
        "query": ({"base_url": f"{endpoint.url}?code={secret}"}, "?code=s3cr"),
    }[key_location]
    credentials = []

    def handle_call(_):
        credentials.append(f"{endpoint.headers[-1]['Authorization']} {endpoint.paths[-1]}")
        if len(credentials) == 1:
            return make_openai_error(400, f"No: {secret} {credentials[0]}")
        return make_openai_response()

    endpoint.handler = handle_call
    with caplog.at_level(logging.INFO):
        run_sweep(endpoint, tmp_path / "run", **settings)
    assert expected_credential in credentials[0]
    [error] = read_generations(tmp_path / "run")["error"].drop_nulls()
    contents = [path.read_text() for name in ("run", "cache") for path in (tmp_path / name).rglob("*.json")]
    assert not any(fragment in text for text in [*contents, error, caplog.text] for fragment in ("s3cr", "bWU6"))


@pytest.mark.parametrize("settings", [{"base_url": "me:s3cret@host"}, {"api_key_env": "sk-s3cret"}])
def test_validation_error_does_not_quote_a_possible_key(settings):
    with pytest.raises(UserError, match=next(iter(settings)).replace("_", ".")) as error:
        build_sweep(None, settings)
    assert "s3cret" not in str(error.value)


def test_run_records_usage_and_warns_of_changed_server(endpoint, tmp_path, caplog):
    usage = run_sweep(endpoint, tmp_path / "a")
    assert (usage["paid_calls"], usage["paid_input_tokens"], usage["paid_output_tokens"]) == (4, 28, 8)
    assert "fp_1" not in caplog.text
    usage = run_sweep(endpoint, tmp_path / "b")
    assert (usage["paid_calls"], usage["served_by"]) == (1, {"m-2026, fp_1": 4})
    endpoint.handler = lambda _: make_openai_response(fingerprint="fp_2")
    with caplog.at_level(logging.INFO, "metaphor"):
        build_runner(endpoint, tmp_path / "c", limit=6).dry_run()
    assert "2 calls to pay for" in caplog.text
    run_sweep(endpoint, tmp_path / "a", limit=6)
    assert "m-2026, fp_1; m-2026, fp_2" in caplog.text


def test_endpoint_can_paraphrase_and_judge(endpoint, tmp_path):
    endpoint.handler = lambda call: make_openai_response("no" if "logprobs" in call else "Plain words say it.")
    settings = {"out": tmp_path / "run", "limit": 2}
    paraphrases = metaphor.paraphrase(paraphrases={"name": "x", "model": "m", "base_url": endpoint.url}, **settings)
    assert paraphrases.height == 2
    audit_sweep = build_audit_sweep(None, {"judge": "j", "base_url": endpoint.url, "variants": "x"} | settings)
    assert Runner(audit_sweep, "audit").run(with_report=False).failed_count == 0
    assert {call["model"] for call in endpoint.calls} == {"m", "j"}


def test_later_batches_are_prefetched_while_a_call_is_pending(endpoint):
    last_call_received = threading.Event()

    def handle_call(call):
        if get_prompt_text(call) == "9":
            last_call_received.set()
        return make_openai_response(str(get_prompt_text(call) != "1" or last_call_received.wait(60)))

    endpoint.handler, requests = handle_call, make_requests(10)
    with open_api_engine(endpoint, prefetch_requests=requests) as api_engine:
        responses = api_engine.process_requests(requests[:2]) + api_engine.process_requests(requests[2:])
    assert ({response.answer for response in responses}, len(endpoint.calls)) == ({"True"}, 10)


@given(st.integers(1, 32))
def test_concurrency_limit_decreases_to_server_capacity_by_at_most_half(capacity):
    limiter = ConcurrencyLimiter()
    slots, send_time = [limiter.acquire_slot() for _ in range(32)], time.monotonic()
    for slot in slots:
        slot.__enter__()
    for slot in slots[capacity:]:
        limiter.record_overload(send_time, 0)
        slot.__exit__(None, None, None)
    assert limiter.limit == max(16, capacity)


def test_sustained_rate_limiting_pauses_all_threads(endpoint, clock, monkeypatch):
    monkeypatch.setattr(engine, "INITIAL_BACKOFF_SECONDS", 1)

    def handle_call(_):
        # Only a shared pause advances the clock. Without one, the outage ends after 400 calls.
        is_outage = 1 < len(endpoint.calls) < 400 and clock.now < 7
        return make_openai_error(429, "wait") if is_outage else make_openai_response()

    endpoint.handler = handle_call
    assert not any(response.error for response in generate_responses(endpoint, 200))
    assert len(endpoint.calls) < 200 + 100


def test_concurrency_limit_increases_while_latency_is_constant(endpoint, monkeypatch):
    record_response = ConcurrencyLimiter.record_response
    monkeypatch.setattr(
        ConcurrencyLimiter, "record_response", lambda limiter, _: record_response(limiter, time.monotonic() - 10)
    )
    # The limit increases only while calls are queued, so the first round is released once all other calls are queued.
    first_round = threading.Barrier(32, lambda: wait_until(lambda: len(api_engine._concurrency._waiters) == 48))
    barriers = iter([threading.Barrier(1), *[first_round] * 32, *[threading.Barrier(48)] * 48])

    def handle_call(_):
        next(barriers).wait(60)
        return make_openai_response()

    endpoint.handler = handle_call
    with open_api_engine(endpoint) as api_engine:
        assert not any(response.error for response in api_engine.process_requests(make_requests(1 + 32 + 48)))


@pytest.mark.slow
def test_after_failures_and_sigkill_only_in_flight_calls_are_billed_twice(endpoint, tmp_path, monkeypatch):
    failures = [
        make_openai_error(429, "wait"),
        make_openai_error(500, "broken"),
        (200, {}, b'{"choi'),
        make_json_response({"choices": []}),
    ]
    indices, billed_counts, in_flight_indices = {}, Counter(), set()
    lock, killed, retried = threading.Lock(), threading.Event(), defaultdict(threading.Event)

    def handle_call(_, headers, call):
        with lock:
            is_first_attempt = get_prompt_text(call) not in indices
            index = indices.setdefault(get_prompt_text(call), len(indices))
            retry_received = retried[index]
        if is_first_attempt and index % 10 in range(1, 5):
            return failures[index % 10 - 1]
        if is_first_attempt and index == 55:  # This call times out.
            retry_received.wait(60)
            return make_openai_error(500, "too late")
        retry_received.set()
        with lock:
            # Only the first run sends a key, which identifies its calls even if they arrive after it was killed.
            is_in_flight = "Authorization" in headers and billed_counts.total() >= 20
            billed_counts[index] += 1
            if is_in_flight:
                in_flight_indices.add(index)
        if is_in_flight:
            killed.wait(120)
        return make_openai_response()

    run_directory = tmp_path / "run"
    with serve_http(handle_call) as base_url:
        flags = ["--model=m", "--base-url", base_url, "--api-key-env=LAB_KEY", "--prompt=qa-zero", "--limit=20"]
        process = start_cli("run", *flags, "--out", run_directory, LAB_KEY="first-run")
        wait_until(lambda: len(list(tmp_path.glob("cache/openai/*.json"))) == 20 and in_flight_indices)
        process.kill()
        process.communicate()
        killed.set()
        monkeypatch.setattr(engine, "TIMEOUT_SECONDS", 2)
        run_sweep(endpoint, run_directory, base_url=base_url, limit=30, variants=["met", "lit"])
    rows = read_generations(run_directory)
    assert rows["answer"].count() == rows["request_id"].n_unique() == rows.height == len(indices) > 55
    assert {index for index, count in billed_counts.items() if count > 1} == in_flight_indices


SERVER_A, SERVER_B = ({"base_url": f"http://{name}/v1", "api_key_env": f"{name}_KEY"} for name in "AB")
URL_B_FLAG = {"base_url": SERVER_B["base_url"]}


@pytest.mark.parametrize(
    ("build_function", "file_settings", "flags"),
    [
        (build_sweep, {"models": [{"model": "m", **SERVER_A}]}, URL_B_FLAG),
        (build_sweep, {"models": "m", **SERVER_A}, URL_B_FLAG),
        (build_sweep, {"models": [{"model": "m", **SERVER_A}, {"model": "n", **SERVER_B}]}, {"api_key_env": "A_KEY"}),
        (build_audit_sweep, {"judge": {"model": "j", **SERVER_A}}, URL_B_FLAG),
        (build_paraphrase_sweep, {"paraphrases": [{"model": "m", "name": "v", **SERVER_A}]}, URL_B_FLAG),
    ],
)
def test_flags_cannot_send_a_key_to_another_server(tmp_path, build_function, file_settings, flags):
    (path := tmp_path / "sweep.yaml").write_text(json.dumps(file_settings))
    with pytest.raises(UserError, match="--api-key-env"):
        build_function(path, flags)
    entries = [entry for _, entry in build_function(path, SERVER_B).get_entries_with_roles()]
    assert ("http://B/v1", "B_KEY") in [(entry.base_url, entry.api_key_env) for entry in entries]


def test_truncated_thinking_in_preflight_stops_calls(endpoint):
    endpoint.handler = lambda _: make_openai_response(None, "length")
    assert {response.outcome for response in generate_responses(endpoint, 9)} == {Outcome.STOPPED}
    assert len(endpoint.calls) == 1

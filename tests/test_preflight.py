"""Test the preflight request and the sampled dry-run estimate of a large API sweep."""

import json
import logging
import re

import pytest

import metaphor
from metaphor.config.sweep import build_sweep
from metaphor.engines.api.openai import OpenAIEngine
from metaphor.errors import UserError
from metaphor.execution import deployment
from metaphor.pipeline import preflight
from metaphor.pipeline.runner import Runner
from tests.servers import FakeOpenAIServer, make_openai_error, make_openai_response, serve_http


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.setenv("METAPHOR_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(preflight, "MIN_REQUEST_COUNT", 1)
    with serve_http(endpoint := FakeOpenAIServer()) as origin:
        defaults = {"models": "m", "base_url": f"{origin}/v1", "prompts": "qa-zero", "variants": "met", "limit": 6}
        defaults["out"] = tmp_path / "run"
        endpoint.url = defaults["base_url"]
        endpoint.make_runner = lambda **overrides: Runner(build_sweep(None, defaults | overrides))
        yield endpoint


def count_paid_calls(run_directory):
    invocations = json.loads((run_directory / "run.json").read_text())["invocations"].values()
    return sum(usage["paid_calls"] for invocation in invocations for usage in invocation["work"].values())


def test_invalid_key_costs_one_call_and_writes_nothing(server, tmp_path):
    server.handler = lambda _: make_openai_error(401, "invalid key")
    with pytest.raises(UserError, match="invalid key"):
        server.make_runner(variants="probes").run()
    assert len(server.calls) == 1
    assert not (tmp_path / "run").exists()


def test_preflight_response_is_stored_and_counted_once(server, tmp_path):
    for _ in range(2):
        assert server.make_runner().run(with_report=False).failed_count == 0
        assert len(server.calls) == count_paid_calls(tmp_path / "run") == 6


def test_failed_preflight_request_is_retried(server, tmp_path):
    server.handler = lambda _: make_openai_error(400, "too long") if len(server.calls) == 1 else make_openai_response()
    assert server.make_runner().run(with_report=False).failed_count == 0
    assert metaphor.load(tmp_path / "run")["answer"].count() == 6


def test_invalid_key_of_last_model_is_detected_before_inference(server, tmp_path):
    server.handler = lambda call: (
        make_openai_error(401, "invalid key") if call["model"] == "last" else make_openai_response()
    )
    paraphrases = {"name": "plain", "model": "writer", "base_url": server.url}
    overrides = {"models": ["m", "last"], "paraphrases": paraphrases, "variants": ["met", "plain"]}
    with pytest.raises(UserError, match=r"last: .*invalid key"):
        server.make_runner(**overrides).run()
    assert [call["model"] for call in server.calls] == ["writer", "m", "last"]
    assert count_paid_calls(tmp_path / "run") == 2
    server.handler = lambda _: make_openai_response()
    assert server.make_runner(**overrides).run(with_report=False).failed_count == 0
    assert count_paid_calls(tmp_path / "run") == len(server.calls) - 1


def test_dry_run_estimates_from_a_sample(server, monkeypatch, caplog):
    exact = server.make_runner(limit=60, variants="probes").dry_run().row(0, named=True)
    monkeypatch.setattr(deployment, "_MAX_COUNTED_REQUESTS", 100)
    monkeypatch.setattr(deployment, "_API_SAMPLE_SIZE", 100)
    requests, build_call = [], OpenAIEngine.build_call
    monkeypatch.setattr(
        OpenAIEngine, "build_call", lambda *arguments: requests.append(arguments) or build_call(*arguments)
    )
    with caplog.at_level(logging.INFO, "metaphor"):
        estimate = server.make_runner(limit=60, variants="probes").dry_run().row(0, named=True)
    assert len(requests) == 100 < estimate["left"] == exact["left"]
    assert estimate["tokens"] == pytest.approx(exact["tokens"], rel=0.1)
    assert re.search(rf"\b{exact['left']} calls to pay for", caplog.text)
    assert server.calls == []


def test_sweep_that_reads_only_ungenerated_paraphrases_completes(server):
    server.handler = lambda call: make_openai_response("Plain words." if call["model"] == "writer" else "no")
    paraphrases = {"name": "plain", "model": "writer", "base_url": server.url}
    runner = server.make_runner(paraphrases=paraphrases, variants="plain", judge={"model": "j", "base_url": server.url})
    assert runner.run(with_report=False).failed_count == 0
    assert {call["model"] for call in server.calls} == {"writer", "m", "j"}

"""SmolLM2 on real llama.cpp and vLLM servers, against the local engine."""

import os
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from metaphor.engines.protocol import Outcome, ScoringRequest
from tests.api_client import send_requests
from tests.servers import run_model_server
from tests.tiny_models import SMOLLM_MODEL_ID, build_sample_requests, open_test_engine

API_KEY = "the-servers-key"


@pytest.fixture(scope="module")
def llama_url(tmp_path_factory):
    if not (directory := os.environ.get("METAPHOR_LLAMA_RIG")):
        pytest.skip("METAPHOR_LLAMA_RIG does not name a directory with llama/bin/llama-server and 135M.gguf")
    command = [Path(directory, "llama/bin/llama-server"), "-m", Path(directory, "135M.gguf"), "-np", 4, "-t", 1]
    with run_model_server([*command, "--api-key", API_KEY], tmp_path_factory.mktemp("llama") / "log") as base_url:
        yield base_url


@pytest.fixture(scope="module")
def vllm_url(smollm_path, tmp_path_factory):
    command = [Path(sys.executable).with_name("vllm"), "serve", smollm_path, "--served-model-name", SMOLLM_MODEL_ID]
    command += ["--api-key", API_KEY, "--dtype=float32", "--max-model-len=1024", "--enforce-eager", "--block-size=32"]
    command += [f"--kv-cache-memory-bytes={1 << 30}", "--gpu-memory-utilization=0.1"]
    with run_model_server(command, tmp_path_factory.mktemp("vllm") / "log") as base_url:
        yield base_url


@pytest.fixture(scope="module")
def get_local_engine(smollm_path):
    return cache(lambda format: open_test_engine(smollm_path, format=format))


@pytest.fixture(autouse=True)
def server_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("SERVER_KEY", API_KEY)
    monkeypatch.setenv("METAPHOR_CACHE", str(tmp_path))


def query_server(base_url, requests, model=SMOLLM_MODEL_ID, **options):
    return send_requests(None, requests, model, base_url=base_url, api_key_env="SERVER_KEY", **options)


def build_scoring_requests():
    label_requests = [
        ScoringRequest(request.instruction, request.text, 0, request.first_words, as_words=True)
        for request in build_sample_requests(1)[::2]
    ]
    return [*label_requests, ScoringRequest("", "Zoë is a rock. That is to say,", 0, (" Zoë is steady.",), raw=True)]


@pytest.mark.parametrize("format", ["chat", "raw"])
@pytest.mark.parametrize(
    ("server", "max_mismatches"),
    [
        pytest.param("llama", 2, marks=pytest.mark.slow),  # Its weights are in bfloat16.
        pytest.param("vllm", 0, marks=pytest.mark.vllm),
    ],
)
def test_served_generation_matches_local_engine(server, max_mismatches, format, get_local_engine, request):
    requests = build_sample_requests(4)
    responses = query_server(request.getfixturevalue(f"{server}_url"), requests, format=format)
    pairs = list(zip(responses, get_local_engine(format).process_requests(requests), strict=True))
    assert all(served.prompt_tokens == local.prompt_tokens and served.served_by for served, local in pairs)
    assert sum(served.answer.strip() != local.answer.strip() for served, local in pairs) <= max_mismatches
    errors = [np.abs(np.exp(served.logprobs) - np.exp(local.logprobs)) for served, local in pairs if served.logprobs]
    assert np.max(errors) < 0.05
    # Validation must not discard the log probabilities of a response whose label is among the top tokens.
    assert all(served.logprobs for served, local in pairs if np.exp(local.logprobs).max() > 0.1)


@pytest.mark.vllm
@pytest.mark.parametrize("format", ["chat", "raw"])
def test_vllm_scores_match_local_engine(vllm_url, format, get_local_engine):
    requests = build_scoring_requests()
    expected_responses = get_local_engine(format).process_requests(requests)
    for response, expected in zip(query_server(vllm_url, requests, format=format), expected_responses, strict=True):
        assert response.logprobs == pytest.approx(expected.logprobs, abs=0.01), response.error


@pytest.mark.vllm
def test_vllm_rejects_unknown_model(vllm_url):
    assert "no such model" in query_server(vllm_url, build_sample_requests(1), model="absent")[-1].error


@pytest.mark.slow
@pytest.mark.parametrize("format", ["chat", "raw"])
def test_llama_cpp_cannot_score_and_rejects_invalid_key(llama_url, format, monkeypatch):
    response = query_server(llama_url, build_scoring_requests(), format=format)[-1]
    assert response.outcome == Outcome.STOPPED
    assert "does not return prompt log probabilities" in response.error
    monkeypatch.setenv("SERVER_KEY", "a-wrong-key")
    assert "key is missing or invalid" in query_server(llama_url, build_sample_requests(1), format=format)[-1].error

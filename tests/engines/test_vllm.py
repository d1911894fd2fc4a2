"""The vLLM engine against the Transformers engine. All tests share one in-process vLLM engine."""

import json
import math
import os
from contextlib import closing, contextmanager
from dataclasses import replace
from unittest.mock import patch

import pytest
from transformers import AutoTokenizer

from metaphor.engines.protocol import GenerationRequest, Outcome, ScoringRequest
from metaphor.errors import ErrorCode
from tests.tiny_models import build_sample_requests, open_test_engine, save_adapter, save_tiny_model

pytestmark = pytest.mark.vllm

CONTEXT_LENGTH = 100


@pytest.fixture(scope="module")
def adapter_directory(smollm_path, tmp_path_factory):
    """A LoRA adapter on a Qwen2 with a short context, an EOS token that it generates, and a penalty to ignore."""
    directory = tmp_path_factory.mktemp("qwen2")
    base_directory = save_tiny_model("qwen2", directory / "base", smollm_path, max_position_embeddings=CONTEXT_LENGTH)
    inputs = AutoTokenizer.from_pretrained(base_directory).apply_chat_template(
        build_sample_requests(1)[0].to_messages(), add_generation_prompt=True, return_tensors="pt"
    )
    [output_ids] = save_adapter(base_directory, directory / "lora").eval().generate(**inputs, max_new_tokens=3)
    generation_config = {"eos_token_id": [2, output_ids[-1].item()], "repetition_penalty": 9.0}
    (base_directory / "generation_config.json").write_text(json.dumps(generation_config))
    return directory / "lora"


@pytest.fixture(scope="module")
def engine(adapter_directory):
    options = {"engine": "vllm", "engine_options": {"max_num_seqs": 4}}
    with patch.dict(os.environ), closing(open_test_engine(adapter_directory, **options)) as engine:
        yield engine


@pytest.fixture(scope="module")
def reference_engine(adapter_directory):
    return open_test_engine(adapter_directory)


@contextmanager
def scale_logits(engine, factor):
    """Multiply the weight of the final norm by `factor`. The KV cache does not depend on it."""
    [weight] = engine.backend._llm.apply_model(lambda model: model.model.norm.weight.data)
    original_weight = weight.clone()
    weight.mul_(factor)
    try:
        yield
    finally:
        weight.copy_(original_weight)


def assert_same_responses(responses, expected_responses):
    for response, expected in zip(responses, expected_responses, strict=True):
        assert replace(response, logprobs=None) == replace(expected, logprobs=None)
        assert response.logprobs == pytest.approx(expected.logprobs, abs=1e-3)


def get_answers(engine, requests):
    return [response.answer for response in engine.process_requests(requests)]


def test_generation_matches_transformers(engine, reference_engine):
    responses = engine.process_requests(requests := build_sample_requests(30))
    assert_same_responses(responses, reference_engine.process_requests(requests))
    assert {response.outcome for response in responses} == {Outcome.FINISHED, Outcome.TRUNCATED, Outcome.FAILED}
    for response in responses:
        assert (response.error_code == ErrorCode.CONTEXT_LENGTH) == (response.prompt_tokens + 5 > CONTEXT_LENGTH)


def test_scores_match_transformers(engine, reference_engine):
    requests = [
        ScoringRequest("Say.", "A -> B:", continuations=("entailment", "no"), as_words=True),
        ScoringRequest("Say.", "It", continuations=("is", "is not"), as_words=True),
        ScoringRequest("", "He is a rock. That is to say,", continuations=(" He can be relied on.",), raw=True),
    ]
    responses = engine.process_requests(requests)
    assert all(response.logprobs for response in responses)
    assert_same_responses(responses, reference_engine.process_requests(requests))


def test_adapter_and_engine_options_are_applied(engine, adapter_directory):
    requests = build_sample_requests(2)
    assert get_answers(engine, requests) != get_answers(open_test_engine(adapter_directory.parent / "base"), requests)
    assert engine.backend._llm.llm_engine.vllm_config.scheduler_config.max_num_seqs == 4


def test_sampling_noise_depends_on_seed_and_prompt_but_not_batch(engine):
    requests = [GenerationRequest("", str(index), seed, 5, 1.0) for index in range(30) for seed in (0, 1)]
    with scale_logits(engine, 1e-4):  # With nearly uniform logits, equal noise would give equal answers.
        answers = get_answers(engine, requests)
        assert get_answers(engine, requests[7::7]) == answers[7::7]
    nonempty_answers = list(filter(None, answers))
    assert len(set(nonempty_answers)) == len(nonempty_answers) > 50


@pytest.mark.parametrize("first_words", [(), ("yes", "no")])
def test_nan_logits_give_overflow_error(engine, first_words):
    with scale_logits(engine, math.nan):
        [response] = engine.process_requests([GenerationRequest("", "Rewrite this.", 0, 5, 0, first_words)])
    assert (response.answer, response.error_code) == (None, ErrorCode.OVERFLOW)

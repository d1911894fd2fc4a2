import json
import math
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from metaphor.engines.local.backend import TokenRequest
from metaphor.engines.local.transformers.generate_backend import GenerateBackend
from metaphor.engines.local.transformers.sampling import Sampler
from metaphor.engines.local.transformers.tree_backend import TreeBackend
from metaphor.engines.protocol import GenerationRequest, ScoringRequest
from metaphor.errors import UserError
from metaphor.runtime import hardware
from tests.tiny_models import LONGROPE_CONFIG, build_sample_requests, open_test_engine, save_tiny_model


def generate_reference(model_directory, requests):
    """Yield the answer and first-token probabilities of each request, from unbatched `generate`."""
    is_seq2seq = AutoConfig.from_pretrained(model_directory).is_encoder_decoder
    model = (AutoModelForSeq2SeqLM if is_seq2seq else AutoModelForCausalLM).from_pretrained(
        model_directory, dtype=torch.float32
    )
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    for request in requests:
        messages = [{"role": "system", "content": request.instruction}, {"role": "user", "content": request.text}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(
            **inputs, max_new_tokens=5, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        output_ids = output.sequences[0, 1 if is_seq2seq else inputs["input_ids"].shape[1] :]
        yield tokenizer.decode(output_ids, skip_special_tokens=True), output.logits[0][0].softmax(-1)


def assert_matches_generate(engine, model_directory, requests):
    responses = engine.process_requests(requests)
    for request, response, (answer, probabilities) in zip(
        requests, responses, generate_reference(model_directory, requests), strict=True
    ):
        yes_probability, no_probability = (
            probabilities[list(engine.tokenizer.get_first_token_ids(word))].sum().item() for word in request.first_words
        )
        assert response.answer == answer
        assert response.logprobs == pytest.approx([math.log(yes_probability), math.log(no_probability)], abs=1e-3)


def test_tree_backend_matches_generate_on_smollm2(smollm_path):
    assert_matches_generate(open_test_engine(smollm_path), smollm_path, build_sample_requests(2))


@pytest.mark.parametrize("model_type", ["gemma3", "llama"])
def test_split_trees_match_generate(model_type, smollm_path, tmp_path):
    engine = open_test_engine(save_tiny_model(model_type, tmp_path, smollm_path))
    assert isinstance(engine.backend, TreeBackend)
    # These limits force several trees, and steps that reach no leaf.
    engine.backend.max_step_nodes, engine.backend.max_tree_nodes = 40, 300
    requests = build_sample_requests(3)
    assert_matches_generate(engine, tmp_path, requests + requests[:1])


@pytest.mark.parametrize("model_type", ["bart", "t5"])
def test_encoder_decoders_match_generate(model_type, smollm_path, tmp_path):
    engine = open_test_engine(save_tiny_model(model_type, tmp_path, smollm_path))
    assert isinstance(engine.backend, GenerateBackend)
    assert_matches_generate(engine, tmp_path, build_sample_requests(4)[:8] * 2)


def test_longrope_response_does_not_depend_on_longer_prompts_in_batch(smollm_path, tmp_path):
    engine = open_test_engine(save_tiny_model("phi3", tmp_path, smollm_path, **LONGROPE_CONFIG))
    requests = [GenerationRequest("Say.", "a " * count, 0, 5, 0.0, ("yes", "no")) for count in (3, 20, 27, 29, 60, 90)]
    lengths = [len(prompt.token_ids) for prompt in engine.tokenizer.encode(requests)]
    assert any(44 < length <= 48 for length in lengths)  # This sequence crosses the threshold while decoding.
    assert_matches_generate(engine, tmp_path, requests)
    scoring_requests = [ScoringRequest("", request.text, continuations=("b c",), raw=True) for request in requests]
    expected = [engine.process_requests([request])[0].logprobs[0] for request in scoring_requests]
    assert [response.logprobs[0] for response in engine.process_requests(scoring_requests)] == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "t5"])
def test_bfloat16_is_close_to_float32(model_type, smollm_path, tmp_path):
    save_tiny_model(model_type, tmp_path, smollm_path)
    engines = (open_test_engine(tmp_path, dtype=dtype) for dtype in ("float32", "bfloat16"))
    float32_probabilities, bfloat16_probabilities = (
        [
            1 / (1 + math.exp(response.logprobs[1] - response.logprobs[0]))
            for response in engine.process_requests(build_sample_requests(3))
        ]
        for engine in engines
    )
    assert bfloat16_probabilities == pytest.approx(float32_probabilities, abs=0.04)


@pytest.mark.parametrize("model_type", ["llama", "bloom"])
def test_sampling_depends_on_seed_and_prompt_but_not_batch(model_type, smollm_path, tmp_path):
    engine = open_test_engine(save_tiny_model(model_type, tmp_path, smollm_path, initializer_range=1.0))
    requests = build_sample_requests(2, temperature=1.0)
    batched_answers = [response.answer for response in engine.process_requests(requests)]
    assert [engine.process_requests([request])[0].answer for request in requests] == batched_answers
    assert [
        response.answer for response in engine.process_requests(build_sample_requests(2, 1, 1.0))
    ] != batched_answers


def test_responses_are_bitwise_independent_of_previous_batches(tiny_model_path):
    engine, requests = open_test_engine(tiny_model_path, dtype="bfloat16"), build_sample_requests(6)
    expected = engine.process_requests(requests[-3:])
    for previous_batch in (requests[-6:-3], requests[:3]):
        engine.process_requests(previous_batch)
        assert engine.process_requests(requests[-3:]) == expected


def test_sampling_follows_temperature_scaled_distribution():
    sampler = Sampler([TokenRequest([1], seed, (0,), 1, 0.5) for seed in range(4000)], ())
    sampler.append_tokens(range(4000), torch.tensor([0.6, 0.0, 0.3, 0.1]).log().expand(4000, 4))
    counts = Counter(completion.token_ids[0] for completion in sampler.completions)
    assert [counts[token] / 4000 for token in range(4)] == pytest.approx([36 / 46, 0, 9 / 46, 1 / 46], abs=0.02)
    assert counts[1] == 0
    assert sampler.completions[0].logprobs == pytest.approx([math.log(0.6)])


@pytest.mark.parametrize("model_type", ["llama", "bloom"])
def test_generation_config_supplies_only_eos_tokens(model_type, smollm_path, tmp_path):
    engine = open_test_engine(save_tiny_model(model_type, tmp_path, smollm_path))
    request = build_sample_requests(1)[0]
    [completion] = engine.backend.generate_tokens(
        [TokenRequest(engine.tokenizer.encode([request])[0].token_ids, max_tokens=5)]
    )
    config_path = tmp_path / "generation_config.json"
    config_path.write_text(
        json.dumps({"eos_token_id": 2, "repetition_penalty": 9.0, "suppress_tokens": completion.token_ids})
    )
    assert open_test_engine(tmp_path).process_requests([request])[0].answer == engine.tokenizer.decode(
        completion.token_ids
    )
    config_path.write_text(json.dumps({"eos_token_id": [2, completion.token_ids[2]]}))
    truncated_ids = completion.token_ids[: completion.token_ids.index(completion.token_ids[2])]
    assert open_test_engine(tmp_path).process_requests([request])[0].answer == engine.tokenizer.decode(truncated_ids)


def test_prompt_over_context_length_fails_only_its_request(tiny_model_path):
    engine, request = open_test_engine(tiny_model_path), build_sample_requests(1)[0]
    overhead = engine.process_requests([replace(request, text="a")])[0].prompt_tokens
    at_limit, over_limit = (replace(request, text="a" + " a" * (length - overhead)) for length in (507, 508))
    at_limit_response, over_limit_response, short_response = engine.process_requests([at_limit, over_limit, request])
    assert over_limit_response.error == "prompt_tokens=508 plus max_tokens=5 exceeds context_length=512"
    assert over_limit_response.error_code == "context_length"
    assert (at_limit_response.error, over_limit_response.answer, short_response.answer) == (
        None,
        None,
        engine.process_requests([request])[0].answer,
    )


def test_nan_or_missing_weights_give_errors(smollm_path, tmp_path):
    path = save_tiny_model("llama", tmp_path, smollm_path) / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(weights | {"model.norm.weight": torch.full((64,), torch.nan)}, path)
    request_without_labels = GenerationRequest("", "Rewrite this.")
    for temperature in (0, 0.3):
        for response in open_test_engine(tmp_path).process_requests(
            [*build_sample_requests(1, 0, temperature), request_without_labels]
        ):
            assert (response.answer, "overflowed" in response.error) == (None, True)
    del weights["model.norm.weight"]
    save_file(weights, path)
    with pytest.raises(UserError, match="is missing 1 of its tensors"):
        open_test_engine(tmp_path)


@pytest.mark.parametrize(
    ("capabilities", "dtype"),
    [({"avx2": True}, "float32"), ({"avx512_bf16": True}, "bfloat16"), ({"amx_bf16": True}, "bfloat16")],
)
def test_bfloat16_is_preferred_only_with_cpu_support(monkeypatch, capabilities, dtype):
    monkeypatch.setattr(hardware, "get_device", lambda *_: torch.device("cpu"))
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert hardware.get_preferred_dtype() == dtype


@pytest.mark.parametrize("model_type", ["llama", "t5", "bloom"])
def test_bfloat16_logits_do_not_tie(model_type, smollm_path, tmp_path):
    engine = open_test_engine(save_tiny_model(model_type, tmp_path, smollm_path), dtype="bfloat16")
    requests = [TokenRequest([5, 6, token], 0, (10, 11)) for token in range(100, 400)]
    ratios = [
        completion.logprobs[0] - completion.logprobs[1] for completion in engine.backend.generate_tokens(requests)
    ]
    assert len({round(ratio, 6) for ratio in ratios}) >= 298


@pytest.mark.slow
def test_gpu_benchmark_runs_on_cpu_without_ray_or_polars():
    script = "import sys; sys.modules.update(ray=None, polars=None); from benchmarks.gpu import main; main()"
    arguments = ["--shape", "tiny", "--requests", "200", "--check", "gpt2", "t5"]
    result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "gpt2: 0 of 20 answers differ" in result.stdout
    assert "× plain generate" in result.stdout

"""The configuration that vLLM resolves from our arguments, and models that each need a separate engine."""

import json
import os
import shutil
import sysconfig
from contextlib import closing
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from metaphor.config.paper import PAPER_MODELS
from metaphor.engines.local.backend import TokenRequest
from metaphor.engines.local.vllm import (
    VllmBackend,
    _set_environment,
    build_engine_args,
    has_quantized_head,
    round_context_length,
)
from metaphor.engines.protocol import ReplicaSettings
from metaphor.engines.specs import VLLM_QUANTIZATION_METHODS
from metaphor.errors import UserError
from tests.paper_models import save_paper_model
from tests.tiny_models import LONGROPE_CONFIG, resolve_model, save_tiny_model

LOGPROB_TOKEN_IDS = tuple(range(100, 120))


@pytest.fixture(autouse=True)
def isolated_environment():
    with patch.dict(os.environ):
        yield


def get_engine_args(directory, context_length=200, **options):
    model = resolve_model(directory, engine="vllm", dtype="bfloat16", **options)
    return build_engine_args(model, ReplicaSettings(), directory, context_length)


def resolve_vllm_config(directory, **options):
    engine_args = get_engine_args(directory, **options)
    from vllm import EngineArgs

    return EngineArgs(**engine_args).create_engine_config()


def get_head_dtype(vllm_config):
    """Return the dtype that the language model reads, which a multimodal model builds from its text config."""
    return vllm_config.with_hf_config(vllm_config.model_config.hf_text_config).model_config.head_dtype


def open_backend(directory, dtype, context_length):
    model = resolve_model(directory, engine="vllm", dtype=dtype)
    return closing(VllmBackend(model, ReplicaSettings(), directory, {2}, context_length))


def copy_model(source, directory, **config_changes):
    config_path = shutil.copytree(source, directory) / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | config_changes))
    return directory


@pytest.mark.vllm
@pytest.mark.parametrize("name", PAPER_MODELS)
def test_paper_model_has_float32_head(name, smollm_path, tmp_path):
    vllm_config = resolve_vllm_config(save_paper_model(name, tmp_path / name, smollm_path))
    assert (vllm_config.model_config.dtype, get_head_dtype(vllm_config)) == (torch.bfloat16, torch.float32)
    assert vllm_config.cache_config.block_size <= 32


@pytest.mark.vllm
def test_user_overrides_are_merged_with_head_dtype(smollm_path, tmp_path):
    directory = save_paper_model("gemma-3-4b", tmp_path / "model", smollm_path)
    overrides = {"text_config": {"sliding_window": 512}}
    vllm_config = resolve_vllm_config(directory, engine_options={"hf_overrides": overrides})
    assert (vllm_config.model_config.hf_text_config.sliding_window, get_head_dtype(vllm_config)) == (512, torch.float32)
    vllm_config = resolve_vllm_config(directory, engine_options={"hf_overrides": {"head_dtype": "model"}})
    assert get_head_dtype(vllm_config) == torch.bfloat16


@pytest.mark.vllm
@pytest.mark.parametrize(("save_model", "name"), [(save_paper_model, "gemma-3-4b"), (save_tiny_model, "llama")])
def test_bfloat16_logits_do_not_tie(save_model, name, smollm_path, tmp_path):
    token_ids = tuple(range(100, 200))
    with open_backend(save_model(name, tmp_path / "model", smollm_path), "bfloat16", 100) as backend:
        [completion] = backend.generate_tokens([TokenRequest(list(range(300, 330)), logprob_token_ids=token_ids)])
    # Two bfloat16 logits differ by a multiple of a small power of two, and two float32 logits do not.
    scaled_differences = (torch.tensor(completion.logprobs) - completion.logprobs[0]) * 2**10
    assert ((scaled_differences - scaled_differences.round()).abs() < 0.01).sum() < 20
    assert len(set(completion.logprobs)) == len(token_ids)


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("model_type", "config", "context_length", "prompt_lengths"),
    [
        ("phi3", LONGROPE_CONFIG, 48, [10, 40]),
        ("phi3", LONGROPE_CONFIG, 200, [10, 44, 46, 48, 49, 100]),
        ("mistral", LONGROPE_CONFIG, 200, [10, 40, 49, 100]),  # vLLM has its own class for Mistral, and none for Phi-3.
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}, 512, [10, 507]),
        ("gemma3_text", {}, 200, [10, 40, 100]),
    ],
    ids=["longrope-short", "longrope-mixed", "longrope-native", "dynamic", "gemma3"],
)
def test_architectures_and_rope_types_match_generate(
    model_type, config, context_length, prompt_lengths, smollm_path, tmp_path
):
    directory = save_tiny_model(model_type, tmp_path / "model", smollm_path, **config)
    # The prompts share a prefix, so keys that were cached with the other factors would show.
    requests = [TokenRequest(list(range(300, 300 + length)), 0, LOGPROB_TOKEN_IDS, 5) for length in prompt_lengths]
    with open_backend(directory, "float32", context_length) as backend:
        completions = backend.generate_tokens(requests) + backend.generate_tokens(requests)
    reference_model = AutoModelForCausalLM.from_pretrained(directory)
    for request, completion in zip(requests * 2, completions, strict=True):
        expected = reference_model.generate(
            torch.tensor([request.token_ids]), max_new_tokens=5, output_logits=True, return_dict_in_generate=True
        )
        assert completion.token_ids == expected.sequences[0, len(request.token_ids) :].tolist()
        expected_logprobs = expected.logits[0][0].log_softmax(-1)[list(LOGPROB_TOKEN_IDS)].tolist()
        assert completion.logprobs == pytest.approx(expected_logprobs, abs=1e-3)


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("config", "is_forced"),
    [
        ({}, True),
        ({"kv_lora_rank": None}, True),
        ({"kv_lora_rank": 512}, False),
        ({"index_topk": 2048}, False),
        ({"index_topk_blocks": 16}, False),
        ({"sparse_attention_config": {"block_size": 128}}, False),
        ({"attention_config": {"index_topk_blocks": 16}}, False),
    ],
)
def test_block_size_is_left_to_vllm_for_latent_and_sparse_attention(tiny_model_path, tmp_path, config, is_forced):
    assert ("block_size" in get_engine_args(copy_model(tiny_model_path, tmp_path / "model", **config))) == is_forced


@pytest.mark.vllm
@pytest.mark.parametrize(("target", "expected_dtype"), [("lm_head", "model"), ("o_proj", "float32")])
def test_head_dtype_is_float32_unless_head_is_quantized(tiny_model_path, tmp_path, target, expected_dtype):
    directory = copy_model(
        tiny_model_path, tmp_path / "model", quantization_config={"quant_method": "compressed-tensors"}
    )
    weights = load_file(tiny_model_path / "model.safetensors")
    save_file(weights | {f"{target}.weight_scale": torch.ones(1)}, directory / "model.safetensors")
    assert get_engine_args(directory)["hf_overrides"] == {"head_dtype": expected_dtype}


@pytest.mark.vllm
def test_quantization_methods_match_vllm():
    _set_environment()
    from vllm.config.quantization import _ONLINE_SHORTHANDS
    from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS

    aliases, online_methods = {"auto-round", "compressed_tensors"}, {"online", *_ONLINE_SHORTHANDS}
    assert VLLM_QUANTIZATION_METHODS - aliases <= set(QUANTIZATION_METHODS)
    assert set(QUANTIZATION_METHODS) - online_methods <= VLLM_QUANTIZATION_METHODS


@pytest.mark.parametrize(
    ("tensors", "expected"),
    [
        ({"lm_head.weight": torch.bfloat16, "lm_head.bias": torch.float32, "mlp.qweight": torch.int32}, False),
        ({"model.embed_tokens.weight": torch.float16}, False),
        ({"lm_head.qweight": torch.int32}, True),
        ({"embed_out.weight_packed": torch.int32}, True),
        ({"language_model.lm_head.weight": torch.float8_e4m3fn}, True),
    ],
)
def test_quantized_head_is_detected_from_tensors(tmp_path, tensors, expected):
    save_file({name: torch.zeros(2, dtype=dtype) for name, dtype in tensors.items()}, tmp_path / "model.safetensors")
    assert has_quantized_head(tmp_path) == expected


def test_environment_scripts_are_on_path_without_activation():
    os.environ["PATH"] = "/usr/bin"
    _set_environment()
    _set_environment()
    assert os.get_exec_path() == ["/usr/bin", sysconfig.get_path("scripts")]


@pytest.mark.parametrize(("path_length", "expected"), [(70, None), (71, "/tmp")])
def test_sockets_move_to_tmp_if_temporary_directory_path_is_too_long(monkeypatch, path_length, expected):
    os.environ.pop("VLLM_RPC_BASE_PATH", None)
    monkeypatch.setattr("tempfile.gettempdir", lambda: "/" * path_length)
    _set_environment()
    assert os.environ.get("VLLM_RPC_BASE_PATH") == expected


def test_context_length_is_rounded_up_to_few_values():
    assert {round_context_length(length, 3000) for length in range(1, 3001)} == {1024, 2048, 3000}
    assert all(round_context_length(length, 3000) >= length for length in range(1, 3001))


@pytest.mark.vllm
def test_unsupported_architecture_is_rejected_in_planning(smollm_path, tmp_path):
    assert resolve_model(save_tiny_model("bloom", tmp_path / "bloom", smollm_path), engine="vllm").engine == "vllm"
    with pytest.raises(UserError, match="does not run a MambaForCausalLM"):
        resolve_model(save_tiny_model("mamba", tmp_path / "mamba", smollm_path), engine="vllm")

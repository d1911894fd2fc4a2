"""Compare every backend that `select_backend` can choose with plain `generate`, on Transformers' own model classes."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from metaphor.engines.local.backend import TokenRequest
from metaphor.engines.local.transformers.backend_selection import select_backend
from metaphor.engines.local.transformers.forking_backend import ForkingBackend
from metaphor.engines.local.transformers.fused_layers import fuse_layers, pack_linear_layers
from metaphor.engines.local.transformers.generate_backend import GenerateBackend
from metaphor.engines.local.transformers.logits import Float32Logits
from metaphor.engines.local.transformers.tree_backend import TreeBackend
from tests.architectures import make_tiny_config

EXPECTED_BACKENDS = {
    TreeBackend: "deepseek_v3 gemma2 gemma3_text gemma4 gpt2 gpt_neox gpt_oss granite llama4_text mistral mixtral "
    "olmo3 phi3 qwen2 qwen3 qwen3_moe smollm3 stablelm",
    ForkingBackend: "bloom lfm2 mamba mamba2 qwen3_5",
    GenerateBackend: "openai-gpt rwkv",
}
BACKEND_CASES = [(model_type, backend) for backend, names in EXPECTED_BACKENDS.items() for model_type in names.split()]
LOGPROB_TOKEN_IDS = (10, 11, 12)


def make_requests():
    """The prompts share prefixes of several lengths, and include a duplicate and a prefix of another prompt."""
    generator = random.Random(0)
    prompts = [generator.choices(range(3, 100), k=30)]
    for shared_length, suffix_length in [(20, 6), (20, 13), (24, 3), (18, 0), (30, 0), (17, 9)]:
        prompts.append(prompts[0][:shared_length] + generator.choices(range(3, 100), k=suffix_length))
    return [TokenRequest(prompt, 0, LOGPROB_TOKEN_IDS, 2 + index % 3) for index, prompt in enumerate(prompts)]


def build_model(model_type, dtype=torch.float32):
    config = make_tiny_config(model_type)
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(config).num_parameters() > 30e6:
            raise ValueError("the config has sizes that make_tiny_config does not know")
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def generate_reference(model, request):
    tokens = torch.tensor([request.token_ids])
    output = model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        max_new_tokens=request.max_tokens,
        do_sample=False,
        eos_token_id=None,
        forced_eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    logprobs = output.logits[0][0].log_softmax(-1)[list(LOGPROB_TOKEN_IDS)].tolist()
    return output.sequences[0, len(request.token_ids) :].tolist(), logprobs


def open_backend(model):
    model.float32_logits = Float32Logits(model.get_output_embeddings(), copy_weights=True)
    fuse_layers(model)
    pack_linear_layers(model)
    backend = select_backend(model, set(), allow_tree=True, is_eager=False, longrope_threshold=None)
    return getattr(backend, "short_backend", backend)


def assert_equals_reference(backend, references):
    for completion, (tokens, logprobs) in zip(backend.generate_tokens(make_requests()), references, strict=True):
        assert completion.logprobs == pytest.approx(logprobs, abs=1e-3)
        assert completion.token_ids == tokens


@pytest.mark.parametrize(("model_type", "expected_backend"), BACKEND_CASES)
def test_selected_backend_equals_plain_generate(model_type, expected_backend):
    model = build_model(model_type)
    references = [generate_reference(model, request) for request in make_requests()]
    backend = open_backend(model)
    assert type(backend) is expected_backend
    assert_equals_reference(backend, references)


@pytest.mark.parametrize(("model_type", "expected_backend"), [("phi3", TreeBackend), ("lfm2", ForkingBackend)])
def test_half_precision_selects_same_backend(model_type, expected_backend):
    assert type(open_backend(build_model(model_type, torch.bfloat16))) is expected_backend


def test_token_mixing_below_rounding_error_is_detected():
    model = build_model("llama", torch.bfloat16)
    model.model.layers[1].mlp.register_forward_hook(lambda _module, _inputs, output: output + 1e-6 * output.cumsum(1))
    assert not isinstance(open_backend(model), TreeBackend)


@pytest.mark.soak
@pytest.mark.parametrize("model_type", sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
def test_every_causal_model_equals_plain_generate(model_type, record_property):
    try:
        model = build_model(model_type)
        references = [generate_reference(model, request) for request in make_requests()]
    except Exception as error:
        if model_type in dict(BACKEND_CASES):
            raise
        pytest.skip(f"Transformers cannot run the tiny config: {type(error).__name__}")
    backend = open_backend(model)
    record_property("backend", type(backend).__name__)
    assert_equals_reference(backend, references)

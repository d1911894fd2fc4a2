"""Adapters, and checkpoints that are quantized, multimodal, sharded or have remote code."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig

from metaphor.config.sweep import GpuType, ModelEntry, build_sweep
from metaphor.engines.protocol import ScoringRequest
from metaphor.errors import UserError
from metaphor.execution.cluster import Cluster
from metaphor.execution.placement import compute_placement, estimate_weights_gb
from metaphor.pipeline.runner import Runner
from tests.tiny_models import (
    SMOLLM_MODEL_ID,
    build_sample_requests,
    copy_tokenizer,
    make_local_model,
    open_test_engine,
    resolve_model,
    save_adapter,
    save_tiny_model,
)

REQUESTS = build_sample_requests(1)


def get_answers(source, **options):
    return [response.answer for response in open_test_engine(source, **options).process_requests(REQUESTS)]


def get_identity(source, recorded=None, **options):
    return resolve_model(source, recorded, **options).get_identity()


def assert_matches_generate(reference_model, source):
    """Compare the engine for `source` with `reference_model.generate`."""
    engine = open_test_engine(source)
    for prompt, response in zip(engine.tokenizer.encode(REQUESTS), engine.process_requests(REQUESTS), strict=True):
        input_ids = torch.tensor([prompt.token_ids])
        [output_ids] = reference_model.eval().generate(input_ids=input_ids, max_new_tokens=5, do_sample=False)
        assert response.answer == engine.tokenizer.decode(output_ids[len(prompt.token_ids) :].tolist())


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def adapter_path(tiny_model_path, tmp_path_factory):
    directory = tmp_path_factory.mktemp("adapter")
    save_adapter(tiny_model_path, directory / "lora").merge_and_unload().save_pretrained(directory / "merged")
    copy_tokenizer(tiny_model_path, directory / "merged")
    return directory / "lora"


def test_adapter_matches_merged_model_and_differs_from_base(adapter_path, tiny_model_path, tmp_path):
    merged_responses = open_test_engine(adapter_path.parent / "merged").process_requests(REQUESTS)
    assert open_test_engine(adapter_path).process_requests(REQUESTS) == merged_responses
    assert [response.answer for response in merged_responses] != get_answers(tiny_model_path)
    combined_path = shutil.copytree(
        adapter_path, shutil.copytree(tiny_model_path, tmp_path / "both"), dirs_exist_ok=True
    )
    edit_json(combined_path / "adapter_config.json", base_model_name_or_path="/missing")
    assert open_test_engine(combined_path).process_requests(REQUESTS) == merged_responses


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_adapter_on_tied_output_layer_preserves_input_embeddings(smollm_path, tmp_path):
    base = save_tiny_model("llama", tmp_path / "base", smollm_path, tie_word_embeddings=True)
    assert_matches_generate(
        save_adapter(base, tmp_path / "lora", target_modules=["lm_head", "v_proj"]), tmp_path / "lora"
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("vocabulary_size", "options"),
    [
        (49216, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (49216, {"target_modules": ["embed_tokens", "lm_head"]}),
        (49160, {}),  # This is smaller than the base model's padded embeddings.
    ],
)
def test_adapter_vocabulary_size_comes_from_saved_weights(smollm_path, tmp_path, vocabulary_size, options):
    import peft

    model = AutoModelForCausalLM.from_pretrained(
        save_tiny_model("llama", tmp_path / "base", smollm_path, vocab_size=49200)
    )
    model.resize_token_embeddings(vocabulary_size, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options))
    model.save_pretrained(tmp_path / "lora", save_embedding_layers=True)
    copy_tokenizer(smollm_path, tmp_path / "lora")
    assert_matches_generate(model, tmp_path / "lora")


def test_adapter_identity_depends_on_weights_and_base_but_not_paths(
    adapter_path, tiny_model_path, smollm_path, tmp_path
):
    copy_path, identity = shutil.copytree(adapter_path, tmp_path / "copy"), get_identity(adapter_path)
    assert get_identity(copy_path, base_model=shutil.copytree(tiny_model_path, tmp_path / "base")) == identity
    assert get_identity(copy_path, base_model=save_tiny_model("llama", tmp_path / "base", smollm_path, 1)) != identity
    assert get_identity(copy_path, base_model=SMOLLM_MODEL_ID)["base"] == f"{SMOLLM_MODEL_ID}@{smollm_path.name}"
    weights = load_file(copy_path / "adapter_model.safetensors")
    save_file(
        {f"other.{name}": tensor.clone() for name, tensor in weights.items()}, copy_path / "adapter_model.safetensors"
    )
    assert get_identity(copy_path) != identity
    with pytest.raises(UserError, match="missing weights for some of its target layers"):
        open_test_engine(copy_path)
    edit_json(copy_path / "adapter_config.json", base_model_name_or_path="/missing")
    with pytest.raises(UserError, match=r"no model directory /missing.*base_model"):
        resolve_model(copy_path)


def test_hub_adapter_uses_its_chat_template(adapter_path, tiny_model_path, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--lab--lora", "a" * 40
    snapshot = shutil.copytree(adapter_path, repository / "snapshots" / commit)
    (snapshot / "chat_template.jinja").write_text("Custom: {{ messages[-1].content }}")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert open_test_engine("lab/lora").process_requests(REQUESTS)[0].input.startswith("Custom: ")
    for recorded in (resolve_model("lab/lora"), resolve_model("lab/lora", base_model=adapter_path.parent / "merged")):
        assert resolve_model("lab/lora", recorded).base.source == str(tiny_model_path)


def test_adapter_with_more_layers_than_base_is_rejected(adapter_path, tiny_model_path, tmp_path):
    edit_json(shutil.copytree(tiny_model_path, tmp_path / "base") / "config.json", num_hidden_layers=1)
    with pytest.raises(UserError, match="layers that are not in its base model"):
        open_test_engine(adapter_path, base_model=tmp_path / "base")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_four_bit_checkpoint_and_adapter_match_generate(tiny_model_path, tmp_path):
    pytest.importorskip("bitsandbytes")
    nf4, directory = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"), tmp_path / "nf4"
    AutoModelForCausalLM.from_pretrained(tiny_model_path, quantization_config=nf4, device_map="cpu").save_pretrained(
        directory
    )
    copy_tokenizer(tiny_model_path, directory)
    assert estimate_weights_gb(resolve_model(directory)) == (directory / "model.safetensors").stat().st_size / 1e9
    assert_matches_generate(AutoModelForCausalLM.from_pretrained(directory, device_map="cpu"), directory)
    assert_matches_generate(save_adapter(directory, tmp_path / "lora"), tmp_path / "lora")
    assert not any(
        response.error for response in open_test_engine(directory, dtype="bfloat16").process_requests(REQUESTS)
    )


def test_planning_names_missing_quantization_package(tiny_model_path, tmp_path):
    edit_json(
        shutil.copytree(tiny_model_path, tmp_path / "hqq") / "config.json", quantization_config={"quant_method": "hqq"}
    )
    with pytest.raises(UserError, match="pip install hqq"):
        Runner(build_sweep(None, {"models": tmp_path / "hqq", "out": tmp_path / "run", "device": "cpu"})).dry_run()


def test_placement_uses_checkpoint_size_and_gpu_count_that_divides_mlp():
    def get_gpu_count(model, memory_gb, **changes):
        model = model.model_copy(update={"config": model.config.model_copy(update=changes)})
        cluster = Cluster([GpuType(accelerator_type="G", memory_gb=memory_gb, per_node=8)], planning_only=True)
        return compute_placement(ModelEntry(model="a/b"), model, 1, cluster.node_groups).gpus_per_replica

    assert get_gpu_count(make_local_model(70e9, 64, 8), 80, quantisation="awq", weight_bytes=40 * 10**9) == 1
    assert [get_gpu_count(make_local_model(40e9, 40, 40), 24, intermediate_size=size) for size in (None, 13824)] == [
        5,
        8,
    ]


def test_shards_are_located_by_index_file(tiny_model_path, tmp_path):
    directory = shutil.copytree(tiny_model_path, tmp_path / "model")
    shard = (directory / "model.safetensors").rename(directory / "part[1].safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(load_file(shard), shard.name)}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))
    assert get_answers(directory) == get_answers(tiny_model_path)
    shard.unlink()
    with pytest.raises(UserError, match="lacks some of its shards"):
        resolve_model(directory)


_TEXT_CONFIG = {"vocab_size": 49152, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
_TEXT_CONFIG |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2}
_TEXT_CONFIG |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
_MROPE_CONFIG = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
_VISION_CONFIG = {"hidden_size": 16, "intermediate_size": 16}
_QWEN_VISION_CONFIG = _VISION_CONFIG | {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
_MULTIMODAL_CONFIGS = {
    "mistral3": ({"model_type": "mistral"}, _VISION_CONFIG | {"num_hidden_layers": 1, "num_attention_heads": 2}),
    "qwen2_5_vl": (_MROPE_CONFIG, _QWEN_VISION_CONFIG),
    "qwen3_vl": (_MROPE_CONFIG, _QWEN_VISION_CONFIG | {"deepstack_visual_indexes": [0]}),
}


@pytest.mark.parametrize("model_type", _MULTIMODAL_CONFIGS)
def test_multimodal_text_model_matches_generate(model_type, smollm_path, tmp_path):
    text, vision = _MULTIMODAL_CONFIGS[model_type]
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, text_config=_TEXT_CONFIG | text, vision_config=vision)
    (reference_model := AutoModelForImageTextToText.from_config(config)).save_pretrained(tmp_path)
    copy_tokenizer(smollm_path, tmp_path)
    assert_matches_generate(reference_model, tmp_path)
    scoring_requests = [ScoringRequest("Say.", text, 0, ("yes", "no"), True) for text in ("A", "A longer one")]
    assert all(response.logprobs for response in open_test_engine(tmp_path).process_requests(scoring_requests))


def test_gemma_3n_loads_without_vision_or_audio_packages(smollm_path, tmp_path):
    size_options = {"vocab_size_per_layer_input": 49152, "hidden_size_per_layer_input": 8, "laurel_rank": 4}
    text = _TEXT_CONFIG | size_options | {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.0]}
    config = AutoConfig.for_model("gemma3n", text_config=text, architectures=["Gemma3nForConditionalGeneration"])
    reference_model = AutoModelForCausalLM.from_config(config.text_config)
    weights = {
        name.replace("model.", "model.language_model.", 1): tensor
        for name, tensor in reference_model.state_dict().items()
    }
    del weights["lm_head.weight"]
    save_file(weights | {"model.vision_tower.weight": torch.zeros(1)}, tmp_path / "model.safetensors")
    config.save_pretrained(tmp_path)
    copy_tokenizer(smollm_path, tmp_path)
    assert_matches_generate(reference_model, tmp_path)


_REMOTE_CODE = """
import transformers

class CustomConfig(transformers.LlamaConfig):
    model_type = "custom"

class CustomModel(transformers.LlamaForCausalLM):
    config_class = CustomConfig
"""


def test_remote_code_requires_entry_opt_in_and_affects_identity(tiny_model_path, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    directory, marker_path = shutil.copytree(tiny_model_path, tmp_path / "model"), tmp_path / "ran"
    (directory / "custom.py").write_text(f"{_REMOTE_CODE}\nopen({str(marker_path)!r}, 'w').close()\n")
    classes = {"AutoConfig": "custom.CustomConfig", "AutoModelForCausalLM": "custom.CustomModel"}
    edit_json(directory / "config.json", model_type="custom", auto_map=classes)
    with pytest.raises(UserError, match="trust_remote_code: true"):
        resolve_model(directory)
    with pytest.raises(UserError, match='no setting "trust_remote_code"'):
        build_sweep(None, {"trust_remote_code": True})
    assert not marker_path.exists()
    assert get_answers(directory, trust_remote_code=True) == get_answers(tiny_model_path)
    recorded = resolve_model(directory, trust_remote_code=True)
    (directory / "custom.py").write_text(_REMOTE_CODE)
    assert get_identity(directory, recorded, trust_remote_code=True) != recorded.get_identity()


def test_engine_options_affect_engine_and_identity(tiny_model_path):
    options = {"engine_options": {"rms_norm_eps": 1.0}}
    assert get_answers(tiny_model_path, **options) != get_answers(tiny_model_path)
    assert get_identity(tiny_model_path, **options) == get_identity(tiny_model_path) | options
    with pytest.raises(UserError, match="cannot be set under"):
        resolve_model(tiny_model_path, engine_options={"trust_remote_code": True})

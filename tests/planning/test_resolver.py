import json
import shutil

import pytest

from metaphor.config.sweep import GpuType, ModelEntry
from metaphor.errors import UserError
from metaphor.execution.cluster import Cluster
from metaphor.models.config import summarize_config
from metaphor.models.definitions import LocalModel
from metaphor.planning.resolver import ModelResolver
from metaphor.runs.manifest import Manifest
from metaphor.runs.migrations.models import upgrade_model
from tests.tiny_models import make_local_model, resolve_model, save_tiny_model

H100 = GpuType(accelerator_type="H100", memory_gb=80)


def to_format_2(model):
    return LocalModel.model_validate(upgrade_model(model.model_dump(exclude={"corrections"})))


def test_model_size_is_read_from_config(smollm_path):
    config = resolve_model(smollm_path).config
    assert (config.parameters, config.attention_heads, config.key_value_heads) == (134_515_008, 9, 3)


def test_recorded_settings_are_reused_offline():
    recorded = make_local_model(dtype="float16", format="raw")
    assert resolve_model("owner/model", recorded, temperature=0.3) == recorded
    assert resolve_model("owner/model", recorded, temperature=0).temperature == 0
    assert resolve_model("owner/model", recorded, temperature=0.3, dtype="float32").dtype == "float32"


def test_default_temperature_never_overrides_recorded_paper_temperature():
    with pytest.raises(UserError, match=r"To resume, set --temperature 0\.3"):
        resolve_model("owner/model", make_local_model(temperature=0.3, format="raw"))


@pytest.mark.parametrize(
    ("is_installed", "gpus", "engine"),
    [(True, [H100], "vllm"), (False, [H100], "transformers"), (True, [], "transformers")],
)
def test_auto_engine_selects_vllm_if_installed_with_gpus(tiny_model_path, monkeypatch, is_installed, gpus, engine):
    monkeypatch.setattr("metaphor.engines.specs.find_spec", lambda _: is_installed)
    monkeypatch.setattr("metaphor.runtime.hardware.find_gpus", list)
    assert resolve_model(tiny_model_path, gpus=gpus).engine == engine


def test_encoder_decoder_never_uses_vllm(smollm_path, tmp_path, monkeypatch):
    monkeypatch.setattr("metaphor.engines.specs.find_spec", lambda _: True)
    model = resolve_model(save_tiny_model("t5", tmp_path, smollm_path), gpus=[H100])
    assert model.engine == "transformers"
    assert resolve_model(tmp_path, model.model_copy(update={"engine": "vllm"}), gpus=[H100]).engine == "transformers"
    with pytest.raises(UserError, match="does not run encoder-decoder models"):
        resolve_model(tmp_path, engine="vllm")


def test_auto_dtype_is_float32_without_bfloat16_support(tiny_model_path):
    assert resolve_model(tiny_model_path, gpus=[H100]).dtype == "bfloat16"
    assert resolve_model(tiny_model_path, gpus=[GpuType(accelerator_type="T4", memory_gb=16)]).dtype == "float32"


def test_unknown_short_name_suggests_closest_match():
    with pytest.raises(UserError, match='Did you mean "llama-3-8b"'):
        resolve_model("llama3-8b")


def update_json(path, **updates):
    path.write_text(json.dumps(json.loads(path.read_text()) | updates))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda directory: (directory / "config.json").unlink(), "has no config.json"),
        (lambda directory: (directory / "model.safetensors").unlink(), "has no weights"),
        (lambda directory: [path.unlink() for path in directory.glob("tokenizer*")], "cannot be evaluated"),
        (lambda directory: update_json(directory / "config.json", model_type="novel"), "cannot be evaluated.*novel"),
        (
            lambda directory: update_json(directory / "config.json", architectures=["LlamaForTokenClassification"]),
            "not generate",
        ),
        (
            lambda directory: update_json(directory / "tokenizer_config.json", chat_template=None),
            "no chat template.*format: raw",
        ),
    ],
)
def test_invalid_model_directory_error_names_cause(tiny_model_path, tmp_path, corrupt, message):
    corrupt(shutil.copytree(tiny_model_path, tmp_path / "model"))
    with pytest.raises(UserError, match=message):
        resolve_model(tmp_path / "model", format="chat")


def test_gemma_3_is_rejected_in_float16(smollm_path, tmp_path):
    with pytest.raises(UserError, match="overflows in float16"):
        resolve_model(save_tiny_model("gemma3_text", tmp_path, smollm_path), dtype="float16")


def test_thinking_option_reaches_template_and_raises_max_tokens(tiny_model_path, tmp_path):
    directory = shutil.copytree(tiny_model_path, tmp_path / "model")
    template = "{% for m in messages %}{{ m.content }}\n{% endfor %}{% if enable_thinking %}<think>{% endif %}"
    update_json(directory / "tokenizer_config.json", chat_template=template)
    default_model = resolve_model(directory)
    thinking_model = resolve_model(directory, default_model, template_options={"enable_thinking": True})
    assert (default_model.max_tokens, default_model.template_options["enable_thinking"]) == (5, False)
    assert (thinking_model.max_tokens > 100, thinking_model.template_options["enable_thinking"]) == (True, True)
    with pytest.raises(UserError, match='Did you mean "enable_thinking"'):
        resolve_model(directory, template_options={"enable_thinkng": True})


def copy_with_template(tiny_model_path, directory, template):
    update_json(shutil.copytree(tiny_model_path, directory) / "tokenizer_config.json", chat_template=template)
    return directory


CHAT_TEMPLATE = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
GRANITE_TEMPLATE = "{% if messages[0].role != 'system' and thinking %}Think first.{% endif %}" + CHAT_TEMPLATE


@pytest.mark.parametrize(
    ("template", "options", "message"),
    [
        (
            CHAT_TEMPLATE + "{% if enable_thinking %}{% set thinking = 1 %}<think>{% endif %}",
            {"thinking": True},
            "no prompt",
        ),
        (GRANITE_TEMPLATE, {"thinking": True}, "ignores it in this task's prompts"),
        (CHAT_TEMPLATE + "{% if effort == 'high' %}Think.{% endif %}", {"effort": "hihg"}, "changes no prompt"),
        (
            CHAT_TEMPLATE + "{% if enable_thinking %}<think>{% endif %}",
            {"enable_thinking": "no"},
            "Write true or false",
        ),
    ],
)
def test_ineffective_template_option_is_rejected(tiny_model_path, tmp_path, template, options, message):
    with pytest.raises(UserError, match=message):
        resolve_model(copy_with_template(tiny_model_path, tmp_path / "model", template), template_options=options)


def test_template_option_is_validated_for_model_role(tiny_model_path, tmp_path):
    entry = ModelEntry(
        model=str(copy_with_template(tiny_model_path, tmp_path / "a", GRANITE_TEMPLATE)),
        template_options={"thinking": True},
    )
    assert ModelResolver(Manifest(), Cluster()).resolve_auxiliary_model(entry, "paraphrasing", []).thinks
    directory = copy_with_template(tiny_model_path, tmp_path / "b", CHAT_TEMPLATE + "{{ effort or 'low' }}")
    assert resolve_model(directory, template_options={"effort": "low"}).template_options["effort"] == "low"


@pytest.mark.parametrize("file_name", ["adapter_config.json", "adapter_model.safetensors"])
def test_incomplete_adapter_is_rejected(tiny_model_path, tmp_path, file_name):
    (shutil.copytree(tiny_model_path, tmp_path / "model") / file_name).write_text("{}")
    with pytest.raises(UserError, match="contains a PEFT adapter"):
        resolve_model(tmp_path / "model")


def test_template_that_omits_string_content_is_rejected(tiny_model_path, tmp_path):
    template = "{% for m in messages %}{{ m.content | selectattr('type', 'equalto', 'text') | join }}{% endfor %}A:"
    with pytest.raises(UserError, match="omits a message"):
        resolve_model(copy_with_template(tiny_model_path, tmp_path / "model", template))


def test_negative_context_length_uses_default(tmp_path):
    from transformers import XLNetConfig

    sizes = {"d_model": 8, "n_head": 1, "n_layer": 1, "d_inner": 8}
    XLNetConfig(architectures=["XLNetForSequenceClassification"], **sizes).save_pretrained(tmp_path)
    assert summarize_config(tmp_path).context_length == 4096


@pytest.mark.parametrize("file_name", ["chat_template.json", "processor_config.json"])
def test_processor_template_corrects_format_2_record(tiny_model_path, tmp_path, caplog, file_name):
    directory = copy_with_template(tiny_model_path, tmp_path / "model", None)
    (directory / file_name).write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    assert resolve_model(directory).format == "chat"
    recorded = to_format_2(resolve_model(directory, format="raw"))
    assert resolve_model(directory, recorded, format="raw").get_identity() == recorded.get_identity()
    assert resolve_model(directory, recorded).format == "chat"
    assert "run again, because its chat template" in caplog.text


def test_unaffected_format_2_record_keeps_identity(tiny_model_path):
    recorded = to_format_2(resolve_model(tiny_model_path, format="raw", temperature=0.3))
    assert resolve_model(tiny_model_path, recorded, temperature=0.3).get_identity() == recorded.get_identity()

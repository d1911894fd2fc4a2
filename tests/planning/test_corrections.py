"""A fix that changes what a model computes changes its request ids, and no other model's."""

import json
import logging
import shutil

import polars as pl
import pytest

from metaphor.config.sweep import GpuType
from metaphor.errors import UserError
from metaphor.execution.cluster import Cluster
from metaphor.models.definitions import LocalModel, Prompt
from metaphor.runs.manifest import Manifest, diff_definitions
from metaphor.runs.migrations.models import upgrade_model
from metaphor.tasks.evaluate import ContinuationTask, EvaluateTask
from tests.tiny_models import LONGROPE_CONFIG, resolve_model, save_tiny_model

VLLM_OPTIONS = {"engine": "vllm", "dtype": "bfloat16"}


@pytest.fixture(scope="module")
def directories(smollm_path, tiny_model_path, tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    dynamic_rope = {"rope_type": "dynamic", "factor": 4.0}
    return {
        "llama": tiny_model_path,
        "gemma3": save_tiny_model("gemma3", root / "gemma3", smollm_path),
        "longrope": save_tiny_model("phi3", root / "longrope", smollm_path, **LONGROPE_CONFIG),
        "dynamic": save_tiny_model("llama", root / "dynamic", smollm_path, rope_parameters=dynamic_rope),
    }


def to_format_3(model, corrections=()):
    """Return the model as release 0.5.0 recorded it."""
    record = model.model_dump(exclude={"config": {"has_text_config", "longrope_threshold"}})
    return LocalModel.model_validate(upgrade_model(record | {"corrections": corrections}))


def get_request_ids(model):
    prompt = Prompt(layout="{premise}", entailment_word="yes", other_word="no")
    tasks = (task_class(None, model, "name", prompt, 0, ()) for task_class in (EvaluateTask, ContinuationTask))
    return {task.compute_request_ids(pl.Series(["text"])).item() for task in tasks}


@pytest.mark.parametrize(
    ("name", "options", "correction", "reason"),
    [
        ("gemma3", VLLM_OPTIONS, "float32-logits", "vLLM rounded its logits"),
        ("longrope", VLLM_OPTIONS, "longrope", "its LongRoPE factors"),
        ("longrope", {"engine": "transformers"}, "longrope", "its LongRoPE factors"),
    ],
)
@pytest.mark.parametrize("recorded_corrections", [None, ()], ids=["format-2", "format-3"])
def test_affected_record_is_corrected_once(
    directories, caplog, name, options, correction, reason, recorded_corrections
):
    current = resolve_model(directories[name], **options)
    recorded = to_format_3(current, recorded_corrections)
    assert resolve_model(directories[name], recorded) == current
    assert current.corrections == (correction,)
    assert get_request_ids(current).isdisjoint(get_request_ids(recorded))
    assert f"is run again, because {reason}" in caplog.text
    caplog.clear()
    assert resolve_model(directories[name], current) == current
    assert "run again" not in caplog.text


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", VLLM_OPTIONS),
        ("dynamic", VLLM_OPTIONS),
        ("gemma3", VLLM_OPTIONS | {"dtype": "float32"}),
        ("gemma3", VLLM_OPTIONS | {"engine": "transformers"}),
    ],
)
def test_unaffected_record_keeps_request_ids(directories, caplog, name, options):
    recorded = to_format_3(resolve_model(directories[name], **options))
    assert get_request_ids(resolve_model(directories[name], recorded)) == get_request_ids(recorded)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_correction_follows_engine_change(directories):
    vllm_model = resolve_model(directories["gemma3"], **VLLM_OPTIONS)
    assert resolve_model(directories["gemma3"], vllm_model, engine="transformers").corrections == ()


@pytest.mark.parametrize("earlier_corrections", [(), ("end-token",)])
def test_added_correction_is_no_conflict_and_hides_none(directories, earlier_corrections):
    recorded = to_format_3(resolve_model(directories["gemma3"], **VLLM_OPTIONS), earlier_corrections)
    corrected = resolve_model(directories["gemma3"], recorded)
    assert corrected.corrections == (*earlier_corrections, "float32-logits")

    def get_differences(model):
        return diff_definitions(
            *(Manifest(models={"name": version}).get_definitions() for version in (recorded, model))
        )

    assert not get_differences(corrected)
    assert "format was 'chat'" in get_differences(corrected.model_copy(update={"format": "raw"}))["model", "name"]


@pytest.mark.parametrize(
    ("quantization_config", "expected_engine"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "transformers"),
        ({"load_in_8bit": True}, "transformers"),
        ({"quant_method": "hqq"}, "transformers"),
        ({"quant_method": "aqlm"}, "transformers"),
        ({"quant_method": "AWQ"}, "vllm"),
        ({"quant_method": "auto-round"}, "vllm"),
        ({"producer": {"name": "modelopt"}}, "vllm"),
    ],
)
def test_auto_engine_can_load_quantization_method(
    tiny_model_path, tmp_path, monkeypatch, quantization_config, expected_engine
):
    monkeypatch.setattr(Cluster, "supports_vllm", True)
    config_path = shutil.copytree(tiny_model_path, tmp_path / "model") / "config.json"
    config_path.write_text(
        json.dumps(json.loads(config_path.read_text()) | {"quantization_config": quantization_config})
    )
    gpus = [GpuType(accelerator_type="H100", memory_gb=80, per_node=1)]
    assert resolve_model(config_path.parent, gpus=gpus).engine == expected_engine
    if expected_engine != "vllm":
        with pytest.raises(UserError, match=r"does not load checkpoints with quant_method.*--engine transformers"):
            resolve_model(config_path.parent, engine="vllm")

import pytest

from metaphor.config.sweep import build_sweep
from metaphor.errors import UserError
from metaphor.execution.cluster import Cluster
from metaphor.planning.planner import plan_sweep
from metaphor.runs.run_directory import RunDirectory
from tests.fakes import dry_run_sweep
from tests.tiny_models import save_tiny_model

MODEL = "cohere/command-r-plus-08-2024"


@pytest.fixture
def plan_manifest(tmp_path):
    def build_manifest(**settings):
        sweep = build_sweep(None, {"models": MODEL, "prompts": "cot"} | settings)
        return plan_sweep(sweep, "run", RunDirectory(str(tmp_path)), Cluster()).manifest

    return build_manifest


@pytest.mark.parametrize(
    ("settings", "temperature", "expects_warning"),
    [
        ({}, 0, False),
        ({"seeds": 3}, 0, True),
        ({"seeds": [0, 1]}, 0.3, False),
        ({"seeds": [0, 1], "temperature": 0}, 0, True),
    ],
)
def test_default_is_greedy_and_ineffective_seed_warns(plan_manifest, settings, temperature, expects_warning, caplog):
    assert plan_manifest(**settings).models[MODEL].temperature == temperature
    assert ("a seed changes none of its responses" in caplog.text) == expects_warning


def test_unknown_engine_is_rejected_before_loading_data(plan_manifest):
    with pytest.raises(UserError, match='Did you mean "vllm"'):
        plan_manifest(datasets="missing.csv", judge={"model": "a/b", "engine": "vlm"})


def test_role_samples_are_limited_to_paraphrased_pairs(plan_manifest):
    manifest = plan_manifest(
        limit=30, paraphrases={"name": "mine", "model": MODEL, "limit": 20}, judge={"model": MODEL, "limit": 25}
    )
    assert [work_item.size for work_item in manifest.paraphrasings] == [20]
    assert {cell.variant: cell.size for cell in manifest.cells} == {"met": 30, "lit": 30, "mine": 20}
    assert {audit.variant: audit.size for audit in manifest.audits} == {"lit": 25, "mine": 20}


def test_dry_run_counts_shared_prefixes_per_engine(tiny_model_path, smollm_path, tmp_path):
    models = [tiny_model_path, save_tiny_model("t5", tmp_path / "t5", smollm_path)]
    estimates = dry_run_sweep(models=models, limit=5, out=tmp_path / "run")
    tree_ratio, plain_ratio = estimates["after sharing"] / estimates["tokens"]
    assert (tree_ratio < 0.5, plain_ratio) == (True, 1)

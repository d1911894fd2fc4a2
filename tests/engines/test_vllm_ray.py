"""vLLM through the command line and Ray. Each run takes tens of seconds to start, so other tests run in-process."""

import json

import polars as pl
import psutil
import pytest

from tests.commands import run_cli, start_cli, wait_until
from tests.tiny_models import read_generations, save_tiny_model

pytestmark = pytest.mark.vllm


def write_sweep(directory, model, engines, model_options=None, **settings):
    models = [{"model": str(model), "name": engine, "engine": engine, **(model_options or {})} for engine in engines]
    path = directory / "sweep.yaml"
    path.write_text(json.dumps({"models": models, "dtype": "float32", "out": str(directory / "run"), **settings}))
    return path


def assert_engines_agree(run_directory, row_count):
    predictions = pl.read_parquet(run_directory / "predictions.parquet")
    actual, expected = (predictions.filter(model=engine) for engine in ("vllm", "transformers"))
    assert (actual["score"].count(), actual["error"].count()) == (row_count, 0)
    assert actual["answer"].to_list() == expected["answer"].to_list()
    assert actual["score"].to_list() == pytest.approx(expected["score"].to_list(), abs=1e-3)
    for column in ("p_entailment", "label_mass"):
        assert list(actual[column].drop_nulls()) == pytest.approx(list(expected[column].drop_nulls()), rel=5e-3)


def test_generation_and_scoring_match_transformers(smollm_path, tmp_path):
    prompts = ["nli-zero", "nli-few", "qa-zero", "qa-few", "cot", "continuation"]
    sweep_path = write_sweep(tmp_path, smollm_path, ["vllm", "transformers"], prompts=prompts, limit=6, temperature=0)
    result = run_cli("run", sweep_path)
    assert result.returncode == 0, result.stderr
    assert_engines_agree(tmp_path / "run", 72)
    assert (read_generations(tmp_path / "run")["input"].value_counts()["count"] % 2 == 0).all()


def test_tensor_parallelism_matches_transformers_after_worker_failure(smollm_path, tmp_path):
    model = save_tiny_model("llama", tmp_path / "model", smollm_path, num_key_value_heads=2)
    process = start_cli("run", write_sweep(tmp_path, model, ["vllm"], {"tensor_parallel": 2}))
    wait_until(lambda: list(tmp_path.glob("run/generations/*.parquet")))
    children = psutil.Process(process.pid).children(recursive=True)
    [actor] = [child for child in children if "MapWorker" in "".join(child.cmdline())]
    max(actor.children(), key=lambda worker: worker.memory_info().rss).kill()
    _, stderr = process.communicate()
    assert process.returncode == 0, stderr
    assert read_generations(tmp_path / "run")["answer"].count() == 600
    result = run_cli("run", write_sweep(tmp_path, model, ["transformers"]))
    assert result.returncode == 0, result.stderr
    assert_engines_agree(tmp_path / "run", 600)

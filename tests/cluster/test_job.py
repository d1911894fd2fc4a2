"""Tests of `ray job submit` on one shared cluster."""

import json
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

from tests.cluster.ray_clusters import start_ray_head
from tests.commands import run_cli
from tests.servers import FakeOpenAIServer, find_free_port, serve_http
from tests.tiny_models import SMOLLM_MODEL_ID, save_adapter

pytestmark = pytest.mark.slow

REPOSITORY_ROOT = Path(__file__).parents[2]
SECRET = f"hf_{secrets.token_hex()}"  # Not a literal, because Ray uploads this file.


@pytest.fixture(scope="module")
def cluster_environment(s3):
    with start_ray_head(find_free_port(), "--num-cpus=2") as environment:
        secrets_directory = Path(environment["HOME"], ".config", "metaphor")
        secrets_directory.mkdir(parents=True)
        (secrets_directory / "HF_TOKEN").write_text(SECRET + "\n")
        (secrets_directory / "lab_access").write_text(f"{SECRET}-lab")
        yield environment


def submit_job(environment, *arguments, working_directory=REPOSITORY_ROOT):
    command = [Path(sys.executable).parent / "ray", "job", "submit", "--working-dir", working_directory]
    command += ["--", "python", "-m", "ray_jobs.evaluate", *arguments]
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def read_objects(s3, prefix):
    keys = sorted(item["Key"] for item in s3.list_objects_v2(Bucket="runs", Prefix=prefix)["Contents"])
    return {key: s3.get_object(Bucket="runs", Key=key)["Body"].read() for key in keys}


def assert_secret_is_absent(environment, outputs):
    """Check `outputs` and all of Ray's logs."""
    logs = [path.read_bytes() for path in Path(environment["RAY_TMPDIR"], "ray").rglob("*") if path.is_file()]
    assert len(logs) > 20
    assert not any(SECRET.encode() in content for content in [*logs, *outputs])


def test_job_writes_two_models_to_bucket_and_resumes(cluster_environment, s3, smollm_path, tiny_model_path, tmp_path):
    sweep_path = tmp_path / "sweep.yaml"
    models = [SMOLLM_MODEL_ID, {"model": str(tiny_model_path), "name": "tiny"}]
    sweep_path.write_text(json.dumps({"models": models, "limit": 3}))
    first_job = submit_job(cluster_environment, sweep_path, "--out", "s3://runs/two")
    assert first_job.returncode == 0, first_job.stdout
    assert "tiny: 30/30 requests" in first_job.stdout
    assert "accuracy (%)" in first_job.stdout.lower()
    predictions = pl.read_parquet(read_objects(s3, "two/")["two/predictions.parquet"])
    assert predictions["answer"].count() == 60

    s3.delete_object(Bucket="runs", Key=max(read_objects(s3, "two/generations")))
    status_cells = run_cli("status", "s3://runs/two").stdout.split()
    assert status_cells[-8:] == [SMOLLM_MODEL_ID, "30", "0", "0", "tiny", "0", "0", "30"]

    second_job = submit_job(cluster_environment, sweep_path, "--out", "s3://runs/two")
    assert second_job.returncode == 0, second_job.stdout
    assert f"{SMOLLM_MODEL_ID}: starting" not in second_job.stdout
    objects = read_objects(s3, "two/")
    assert pl.read_parquet(objects["two/predictions.parquet"]).equals(predictions)
    assert "tiny, cot: accuracy" in run_cli("report", "s3://runs/two").stdout
    assert_secret_is_absent(cluster_environment, [*objects.values(), first_job.stdout.encode()])


def test_job_runs_probes_with_adapter_scoring_and_api_model(cluster_environment, s3, tiny_model_path, tmp_path):
    save_adapter(tiny_model_path, tmp_path / "lora")
    with serve_http(api_server := FakeOpenAIServer()) as base_url:
        adapter = {"model": str(tmp_path / "lora"), "name": "adapter", "scoring": "likelihood"}
        api_model = {"model": "served", "base_url": f"{base_url}/v1?code={SECRET}-query", "api_key_env": "lab_access"}
        sweep = {"models": [adapter, api_model], "variants": "probes", "prompts": "qa-zero", "limit": 4}
        (tmp_path / "sweep.yaml").write_text(json.dumps(sweep))
        result = submit_job(cluster_environment, tmp_path / "sweep.yaml", "--out", "s3://runs/any")
    assert result.returncode == 0, result.stdout
    assert {headers["Authorization"] for headers in api_server.headers} == {f"Bearer {SECRET}-lab"}
    objects = read_objects(s3, "any/")
    adapter_rows, api_rows = pl.read_parquet(objects["any/predictions.parquet"]).partition_by("model")
    assert adapter_rows["score"].count() == api_rows["answer"].count() == adapter_rows.height
    assert adapter_rows["variant"].n_unique() == 6
    assert_secret_is_absent(cluster_environment, [*objects.values(), result.stdout.encode()])


def test_job_rejects_output_in_temporary_working_directory(cluster_environment):
    result = submit_job(cluster_environment, "--out", "outputs/lost")
    assert result.returncode == 1
    assert "temporary directory that Ray deletes. Set --out s3://" in result.stdout


def test_job_runs_from_user_project_and_names_gitignore(cluster_environment, tiny_model_path, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    (project / ".gitignore").write_text("private.*\n")
    for name in ("pairs.csv", "private.csv"):
        shutil.copy(REPOSITORY_ROOT / "datasets/example/tutorial.csv", project / name)
    (project / "private.yaml").write_text("limit: 2\n")
    arguments = ["--model", tiny_model_path, "--prompt", "qa-zero", "--limit", "2", "--out", tmp_path / "run"]
    for ignored_input in (["--dataset", "private.csv"], ["private.yaml"]):
        result = submit_job(cluster_environment, *ignored_input, *arguments, working_directory=project)
        assert result.returncode == 1
        assert "Ray leaves out whatever .gitignore" in result.stdout
    result = submit_job(cluster_environment, "--dataset", "pairs.csv", *arguments, working_directory=project)
    assert result.returncode == 0, result.stdout
    assert pl.read_parquet(tmp_path / "run/predictions.parquet")["answer"].count() == 4  # Two pairs, in met and lit.


def test_missing_bucket_is_reported_before_any_model_starts(s3, tiny_model_path):
    result = run_cli("run", "--model", tiny_model_path, "--out", "s3://absent/run")
    assert result.returncode == 2
    assert "s3://absent/run" in result.stderr
    assert "starting" not in result.stderr

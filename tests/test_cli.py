import ipaddress
import json
import os
import shutil
import signal

import duckdb
import pandas as pd
import polars as pl
import psutil
import pytest
from transformers import AutoTokenizer
from typer.testing import CliRunner

from metaphor.cli import app
from metaphor.schema import PREDICTIONS_FILE
from tests.commands import find_running_processes, run_cli, start_cli, wait_until
from tests.servers import serve_http
from tests.tiny_models import SMOLLM_MODEL_ID, read_generations

HEAVY_MODULES = {"torch", "ray", "transformers", "vllm"}


def invoke_cli(*arguments):
    """Run a command in this process, to avoid the import time, and return its stdout."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def parse_imported_modules(stderr):
    return {line.rpartition("|")[2].strip() for line in stderr.splitlines() if line.startswith("import time:")}


@pytest.fixture(scope="module")
def first_run(smollm_path, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("run")
    arguments = ["run", "--model", SMOLLM_MODEL_ID, "--limit", 4, "--out", run_directory]
    temp_directory = tmp_path_factory.mktemp("as-long-as-the-scratch-directory-of-a-slurm-job")
    return arguments, run_directory, run_cli(*arguments, TMPDIR=str(temp_directory))


def test_run_prints_progress_accuracy_and_output_path(first_run):
    _, run_directory, result = first_run
    assert result.returncode == 0, result.stderr
    assert "transformers engine" in result.stderr
    assert "40/40 requests" in result.stderr
    # The number of periodic status lines depends on the elapsed time.
    assert sum("requests are done" not in line for line in result.stderr.splitlines()) == 4, result.stderr
    for expected in ("accuracy (%)", "nli-zero", "model-labelled", str(run_directory)):
        assert expected in result.stdout
    [invocation] = json.loads((run_directory / "run.json").read_text())["invocations"].values()
    assert (
        invocation["work"][SMOLLM_MODEL_ID]["prompt_tokens"] == read_generations(run_directory)["prompt_tokens"].sum()
    )
    assert {"ray", "torch", "transformers"} <= invocation["packages"].keys()


def test_predictions_load_in_pandas_and_duckdb_and_match_accuracy(first_run):
    _, run_directory, _ = first_run
    assert pd.read_parquet(run_directory / "predictions.parquet").shape == (40, len(PREDICTIONS_FILE))
    query = f"select prompt, variant, avg(correct::int) from '{run_directory}/predictions.parquet' group by all"
    table = pl.read_parquet(run_directory / "tables" / "accuracy.parquet")
    assert set(duckdb.sql(query).fetchall()) == set(table["prompt", "variant", "accuracy"].rows())


def test_completed_run_resumes_offline_without_heavy_imports(first_run, tmp_path):
    arguments, _, first_result = first_run
    result = run_cli(*arguments, PYTHONPROFILEIMPORTTIME="1", HF_HOME=str(tmp_path), HF_HUB_OFFLINE="1")
    assert (result.returncode, result.stdout) == (0, first_result.stdout)
    assert "polars" in parse_imported_modules(result.stderr)
    assert not HEAVY_MODULES & parse_imported_modules(result.stderr)


def test_status_and_report_match_run(first_run, tmp_path):
    _, run_directory, first_result = first_run
    assert invoke_cli("status", run_directory).split()[-4:] == [SMOLLM_MODEL_ID, "40", "0", "0"]
    shutil.copy(run_directory / "predictions.parquet", tmp_path)
    assert invoke_cli("report", tmp_path).splitlines()[:6] == first_result.stdout.splitlines()[:6]


def test_dry_run_counts_tokens_and_writes_nothing(first_run, smollm_path, tmp_path):
    arguments, run_directory, _ = first_run
    prompts = AutoTokenizer.from_pretrained(smollm_path)(read_generations(run_directory)["input"].to_list())[
        "input_ids"
    ]
    prefixes = {tuple(tokens[: end + 1]) for tokens in prompts for end in range(len(tokens))}
    row = invoke_cli(*arguments[:-1], tmp_path / "new", "--dry-run").splitlines()[-1].split()
    assert row[3:7] == ["40", "40", f"{sum(map(len, prompts)):,}", f"{len(prefixes):,}"]
    assert not (tmp_path / "new").exists()


def test_help_imports_no_heavy_modules():
    result = run_cli("run", "--help", PYTHONPROFILEIMPORTTIME="1")
    assert "--dry-run" in result.stdout
    assert not (HEAVY_MODULES | {"polars"}) & parse_imported_modules(result.stderr)


def test_data_command_writes_and_credits_paper_datasets(paper_datasets, tmp_path):
    stdout = invoke_cli("data", "--dataset", "paper", "--out", tmp_path)
    assert "101.44" in stdout
    assert "Stowe et al. (2022)" in stdout
    counts = pl.read_parquet(tmp_path / "instances.parquet")["variant"].value_counts()
    assert dict(counts.rows()) == {"met": 4315, "lit": 4315, "lit-mistral": 4310}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--dataset", "flutes"], 'Did you mean "flute"'),
        (["run", "--engine", "transformer"], 'Did you mean "transformers"'),
        (["run", "absent.yaml"], "Cannot read absent.yaml"),
        (["run", "--model", "./absent"], "no model directory"),
        (["status", "absent"], "not a run directory"),
        (["report", "absent"], "has no predictions.parquet"),
    ],
)
def test_user_error_exits_2_without_traceback_or_files(arguments, message, tmp_path):
    result = run_cli(*arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("code", "message"), [("GatedRepo", "is gated"), ("RepoNotFound", "no such model")])
def test_inaccessible_model_fails_before_ray_with_access_hint(code, message, tmp_path):
    with serve_http(lambda _: (401, {"X-Error-Code": code}, b"{}")) as hub_url:
        environment = {"HF_ENDPOINT": hub_url, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": None, "HF_TOKEN": None}
        result = run_cli("run", "--model", "llama-3-8b", cwd=tmp_path, PYTHONPROFILEIMPORTTIME="1", **environment)
    assert result.returncode == 2
    for expected in (message, "https://huggingface.co/meta-llama/Meta-Llama-3-8B-Instruct", "HF_TOKEN"):
        assert expected in result.stderr
    assert "ray" not in parse_imported_modules(result.stderr)


def iter_socket_addresses(processes):
    for process in processes:
        for connection in process.net_connections():
            for endpoint in filter(None, (connection.laddr, connection.raddr)):
                address = ipaddress.ip_address(endpoint.ip)
                yield getattr(address, "ipv4_mapped", None) or address


@pytest.mark.parametrize("executor", ["local", pytest.param("ray", marks=pytest.mark.slow)])
def test_interrupted_and_killed_run_resumes_without_loss_duplicates_or_orphans(executor, tiny_model_path, tmp_path):
    run_directory, home = tmp_path / "run", tmp_path / "home"
    home.mkdir()
    arguments = ["run", "--model", tiny_model_path, "--out", run_directory, "--executor", executor]
    arguments += [f"--seed={seed}" for seed in range(4)]
    environment = {"HOME": str(home), "METAPHOR_CACHE": str(tmp_path / "cache")}

    def list_generation_files():
        return set(run_directory.glob("generations/*.parquet"))

    for stop_method in ("Ctrl-C", "kill"):
        previous_files = list_generation_files()
        process = start_cli(*arguments, **environment)
        wait_until(lambda previous_files=previous_files: list_generation_files() - previous_files)
        children = psutil.Process(process.pid).children(recursive=True)
        if stop_method == "Ctrl-C":
            assert {address.is_loopback for address in iter_socket_addresses(children)} == (
                {True} if executor == "ray" else set()
            )
            os.killpg(process.pid, signal.SIGINT)
            _, stderr = process.communicate()
            assert (process.returncode, find_running_processes(children)) == (130, [])
            assert "Traceback" not in stderr
            assert "not run yet" in pl.read_parquet(run_directory / "predictions.parquet")["error"]
        else:
            process.kill()
            process.communicate()
            wait_until(lambda children=children: not find_running_processes(children), timeout_seconds=20)
    saved_generations = read_generations(run_directory)
    assert saved_generations.height < 2400
    if executor == "ray":
        assert run_cli(*arguments, **environment).returncode == 0
    else:
        invoke_cli(*arguments)
    predictions = pl.read_parquet(run_directory / "predictions.parquet")
    assert (
        predictions["request_id"].n_unique()
        == predictions["answer"].count()
        == read_generations(run_directory).height
        == 2400
    )
    assert saved_generations.join(predictions, on=["request_id", "answer"]).height == saved_generations.height
    assert not [path for path in home.iterdir() if "ray" in path.name]

"""Tests of cluster.yaml, the Slurm script and the paper's sweep files."""

import json
import os
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from moto import mock_aws
from ray._private.utils import check_version_info, compute_version_info
from ray.autoscaler._private.aws import config as aws
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider
from ray.autoscaler._private.util import prepare_config, validate_config

from metaphor.config.paper import PAPER_MODELS
from metaphor.config.sweep import build_sweep, read_yaml
from tests.tiny_models import SMOLLM_MODEL_ID

ROOT = Path(__file__).parents[2]
SWEEP_PATHS = [ROOT / "ray_jobs" / name for name in ("paper.yaml", "paper-chat.yaml")]


@pytest.fixture
def config(monkeypatch):
    monkeypatch.chdir(ROOT)
    return prepare_config(json.loads(json.dumps(read_yaml(ROOT / "cluster.yaml"))))


def test_cluster_config_is_valid_and_secure(config):
    validate_config(config)
    commands = " ".join(config["head_setup_commands"] + config["worker_setup_commands"])
    assert "--constraint constraints.txt" in commands
    assert "ray-wheels" not in commands
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    assert config["auth_mode"] == "token"
    assert {node_type["min_workers"] for node_type in config["available_node_types"].values()} == {0}
    assert all(Path(path).exists() for path in config["file_mounts"].values())


def test_worker_joins_head_with_another_python_patch_release(config, monkeypatch, tmp_path):
    head_metadata = {"ray_version": compute_version_info()[0], "python_version": "{}.{}.999".format(*sys.version_info)}
    with pytest.raises(RuntimeError, match="Version mismatch"):
        check_version_info(head_metadata, "worker")
    commands = [command for command in config["worker_setup_commands"] if ".bashrc" in command]
    script = "\n".join(["touch ~/.bashrc", *commands, ". ~/.bashrc", "env"])
    output = subprocess.check_output(["bash", "-c", script], env={"HOME": tmp_path, "PATH": os.defpath}, text=True)
    for line in output.splitlines():
        if line.startswith("RAY_"):
            monkeypatch.setenv(*line.split("=", 1))
    check_version_info(head_metadata, "worker")


@pytest.mark.slow
def test_aws_bootstrap_opens_only_ssh_and_instance_types_match_sweeps(config, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("AWS_ENDPOINT_URL", raising=False)
    monkeypatch.setattr(aws.time, "sleep", lambda _: None)
    with mock_aws(config={"iam": {"load_aws_managed_policies": True}}):
        config = AWSNodeProvider.bootstrap_config(AWSNodeProvider.fillout_available_node_types_resources(config))
        policy = (ROOT / "ray_jobs" / "image-policy.json").read_text()
        aws._client("iam", config).put_role_policy(
            RoleName="ray-autoscaler-v1", PolicyName="images", PolicyDocument=policy
        )
        ec2 = aws._client("ec2", config)
        node_types = config["available_node_types"]
        group_ids = node_types.pop("head")["node_config"]["SecurityGroupIds"]
        [group] = ec2.describe_security_groups(GroupIds=group_ids)["SecurityGroups"]
        assert [rule["FromPort"] for rule in group["IpPermissions"] if rule["IpRanges"]] == [22]
        instance_gpus = []
        for node_type in node_types.values():
            resources, instance_type = node_type["resources"], node_type["node_config"]["InstanceType"]
            [instance] = ec2.describe_instance_types(InstanceTypes=[instance_type])["InstanceTypes"]
            [gpu] = instance["GpuInfo"]["Gpus"]
            assert (resources["GPU"], resources[f"accelerator_type:{gpu['Name']}"]) == (gpu["Count"], 1)
            instance_gpus.append((gpu["Name"], round(gpu["MemoryInfo"]["SizeInMiB"] * 2**20 / 1e9), gpu["Count"]))
    for path in SWEEP_PATHS:
        assert [
            (gpu.accelerator_type, gpu.memory_gb, gpu.per_node) for gpu in build_sweep(path, {}).gpus
        ] == instance_gpus


def test_paper_sweeps_differ_only_in_format_and_parser():
    paper_sweep, chat_sweep = (build_sweep(path, {}) for path in SWEEP_PATHS)
    assert {entry.name for entry in paper_sweep.get_model_entries()} == set(PAPER_MODELS)
    assert {entry.name for entry in paper_sweep.get_model_entries() if entry.format == "raw"} == {
        "llama-3-8b",
        "mistral-7b",
    }
    assert {(entry.engine, entry.dtype, entry.parser) for entry in paper_sweep.get_model_entries()} == {
        ("vllm", "bfloat16", "authors")
    }
    assert [
        entry.model_copy(update={"format": "chat", "parser": "default"}) for entry in paper_sweep.get_model_entries()
    ] == chat_sweep.get_model_entries()
    assert {entry.temperature for entry in chat_sweep.get_model_entries()} == {0.3}
    assert paper_sweep.variants == chat_sweep.variants == ("met", "lit", "lit-mistral")


@pytest.mark.slow
def test_slurm_script_runs_offline_on_local_node(smollm_path, tmp_path):
    command = ["bash", "ray_jobs/slurm.sbatch", "ray_jobs/paper-chat.yaml", "--model", SMOLLM_MODEL_ID]
    command += ["--dataset", "sample", "--variant", "met", "--limit", "1", "--engine", "transformers"]
    environment = os.environ | {"METAPHOR_PYTHON": sys.executable}
    subprocess.run([*command, "--out", tmp_path], cwd=ROOT, env=environment, check=True)
    assert pl.read_parquet(tmp_path / "predictions.parquet")["answer"].count() == 5

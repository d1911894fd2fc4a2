"""Tests that a machine's limitations are detected before any model starts. Only the GPU is fake."""

import os
import shutil
import sysconfig
import warnings
from types import SimpleNamespace

import pytest
import torch

from metaphor.config.sweep import GpuType
from metaphor.engines import specs
from metaphor.engines.secrets import load_secrets
from metaphor.errors import UserError
from metaphor.execution.cluster import Cluster
from metaphor.execution.ray_data.embedded import build_private_environment, restore_home
from metaphor.runtime import hardware
from metaphor.storage.cache import get_cache_directory
from tests.fakes import FakeEngine, fail_if_opened, make_fake_opener, run_sweep

CUDA_13_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CUDA_12_ARCHITECTURES = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90a"]


@pytest.fixture
def install_fake_gpu(monkeypatch, tmp_path):
    """A function that adds one GPU to this machine. vLLM, a C compiler and Python.h appear to be installed."""

    def install_gpu(capability, architectures=CUDA_13_ARCHITECTURES, has_old_driver=False):
        def is_available():
            if has_old_driver:
                warnings.warn("The NVIDIA driver on your system is too old (found version 12040). Please", stacklevel=1)
            return not has_old_driver

        properties = SimpleNamespace(name="FakeGPU", major=capability[0], minor=capability[1], total_memory=16e9)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)

    (tmp_path / "Python.h").touch()
    monkeypatch.setenv("CC", shutil.which("true"))
    monkeypatch.setattr(specs, "sysconfig", SimpleNamespace(**vars(sysconfig) | {"get_path": lambda *_: tmp_path}))
    monkeypatch.setattr(specs, "find_spec", lambda _: True)
    return install_gpu


@pytest.mark.parametrize(
    ("gpu_options", "cause"),
    [
        ({"capability": (9, 0), "has_old_driver": True}, r"too old \(found version 12040\)\. Install .* CUDA 13\.0"),
        ({"capability": (7, 0)}, r"no kernels for the FakeGPU \(compute capability 7\.0\)"),
        ({"capability": (12, 0), "architectures": CUDA_12_ARCHITECTURES}, r"no kernels .* capability 12\.0"),
    ],
)
def test_unusable_gpu_is_rejected_and_device_cpu_runs(gpu_options, cause, install_fake_gpu, tiny_model_path, tmp_path):
    install_fake_gpu(**gpu_options)
    sweep = {"models": [str(tiny_model_path)], "limit": 1, "out": tmp_path / "run", "executor": "local"}
    with pytest.raises(UserError, match=f"^Torch cannot use this machine's GPU: .*{cause}.* Add --device cpu"):
        run_sweep(fail_if_opened, **sweep)
    assert not sweep["out"].exists()
    force_cpu_values = []

    def open_recording_engine(_, settings):
        force_cpu_values.append(settings.force_cpu)
        return FakeEngine()

    gpus = [{"accelerator_type": "H100", "memory_gb": 80}]
    failed_count, _ = run_sweep(open_recording_engine, **sweep, device="cpu", gpus=gpus)
    assert (failed_count, force_cpu_values) == (0, [True])


@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (9, 0), (10, 3), (13, 0)])
def test_usable_gpu_supports_vllm_unless_cpu_is_forced(capability, install_fake_gpu):
    install_fake_gpu(capability)
    assert Cluster(executor="local").supports_vllm
    assert not Cluster(executor="local", force_cpu=True).supports_vllm


@pytest.mark.parametrize("reason", ["7.5", "C compiler", "Python.h"])
def test_missing_vllm_requirement_is_logged_once(reason, install_fake_gpu, monkeypatch, tmp_path, caplog):
    install_fake_gpu((7, 0) if reason == "7.5" else (8, 0), CUDA_12_ARCHITECTURES)
    if reason == "C compiler":
        monkeypatch.setenv("CC", str(tmp_path / "absent"))
    if reason == "Python.h":
        (tmp_path / "Python.h").unlink()
    cluster = Cluster(executor="local")
    assert (cluster.has_gpus, cluster.supports_vllm, cluster.supports_vllm) == (True, False, False)
    [message] = caplog.messages
    assert reason in message


@pytest.mark.parametrize(("gpu_type", "expected"), [("V100", False), ("T4", True)])
def test_cluster_vllm_support_depends_on_gpu_type_not_head_node(gpu_type, expected, install_fake_gpu):
    install_fake_gpu((9, 0), has_old_driver=True)
    assert Cluster([GpuType(accelerator_type=gpu_type, memory_gb=16)], planning_only=True).supports_vllm == expected


def test_force_cpu_overrides_mps(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert [hardware.get_device(force_cpu).type for force_cpu in (False, True)] == ["mps", "cpu"]


@pytest.mark.parametrize("is_writable", [True, False])
def test_workers_cache_kernels_in_user_home_if_writable(is_writable, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    home_directory = tmp_path if is_writable else tmp_path / "file" / "home"
    monkeypatch.setattr(os, "environ", {"HOME": str(home_directory)})
    os.environ.update(build_private_environment("/private"))
    assert os.environ["HOME"] == "/private"
    restore_home()
    expected = (str(home_directory), None) if is_writable else ("/private", "/private/vllm")
    assert (os.environ["HOME"], os.environ.get("VLLM_CACHE_ROOT")) == expected


def test_unwritable_cache_blocks_only_api_models(cohere, tiny_model_path, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("METAPHOR_CACHE", str(tmp_path / "file" / "cache"))
    sweep = {"limit": 1, "out": tmp_path / "run", "executor": "local"}
    assert run_sweep(make_fake_opener(), models=[str(tiny_model_path)], **sweep)[0] == 0
    with pytest.raises(UserError, match="Set METAPHOR_CACHE to a writable directory"):
        run_sweep(fail_if_opened, models=["cohere/command-a-03-2025"], **sweep)


def test_missing_home_uses_temporary_cache_and_xdg_secrets(monkeypatch, tmp_path):
    (tmp_path / "metaphor").mkdir()
    (tmp_path / "metaphor" / "CO_API_KEY").write_text("key\n")
    monkeypatch.setattr(os, "environ", {"HOME": os.devnull, "XDG_CONFIG_HOME": str(tmp_path)})
    load_secrets()
    assert os.environ["CO_API_KEY"] == "key"
    assert get_cache_directory().stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(("force_cpu", "warning_count"), [(False, 1), (True, 0)])
def test_cpu_only_torch_warns_on_gpu_machine(force_cpu, warning_count, monkeypatch, tmp_path, caplog):
    (tmp_path / "nvidia-smi").touch(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert not Cluster(executor="local", force_cpu=force_cpu).has_gpus
    assert caplog.text.count("CPU-only build") == warning_count

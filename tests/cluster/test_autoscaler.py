"""Tests of Ray's real autoscaler, on simulated nodes that advertise GPUs. The models run on the CPU."""

import json
import os
from collections import defaultdict

import psutil
import pytest
import ray
from ray.data._internal.cluster_autoscaler.rate_based_cluster_autoscaler import RateBasedClusterAutoscaler

from metaphor.engines.registry import open_engine
from tests.cluster.ray_clusters import initialize_ray, start_ray_head
from tests.commands import wait_until
from tests.fakes import FakeEngine, make_batch_hook, make_fake_opener, make_real_opener, run_sweep
from tests.servers import find_free_port
from tests.tiny_models import save_tiny_model

pytestmark = pytest.mark.slow

HEAD_NODE_ID = "f" * 51 + "00000"
# Memory is scaled to the tiny models: the narrow model's 25 MB of weights fit one GPU, and the wide model needs four.
GPU_TYPES = [
    {"accelerator_type": "A10G", "memory_gb": 0.04, "per_node": 1},
    {"accelerator_type": "L40S", "memory_gb": 0.045, "per_node": 4},
]


def build_cluster_config(port):
    node_types = {"ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0}}
    for gpu in GPU_TYPES:
        name = gpu["accelerator_type"]
        resources = {"CPU": 1, "GPU": gpu["per_node"], f"accelerator_type:{name}": 1, "object_store_memory": 10**8}
        node_types[name] = {"resources": resources, "node_config": {}, "max_workers": 2}
    list_keys = "cluster_synced_files rsync_exclude rsync_filter initialization_commands setup_commands"
    list_keys += " head_setup_commands worker_setup_commands head_start_ray_commands worker_start_ray_commands"
    return {key: [] for key in list_keys.split()} | {
        "cluster_name": "simulated",
        "max_workers": 4,
        "idle_timeout_minutes": 0.1,
        "provider": {
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "head_node_id": HEAD_NODE_ID,
            "gcs_address": f"127.0.0.1:{port}",
            **dict.fromkeys(["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"], True),
            "launch_multiple": True,
        },
        "head_node_type": "ray.head.default",
        "available_node_types": node_types,
        "auth": {},
        "file_mounts": {},
    }


@pytest.fixture(scope="module", autouse=True)
def cluster(tmp_path_factory):
    config_path = tmp_path_factory.mktemp("cluster") / "cluster.yaml"
    port = find_free_port()
    config_path.write_text(json.dumps(build_cluster_config(port)))
    variables = {
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "RAY_CLOUD_INSTANCE_ID": HEAD_NODE_ID,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_NODE_ID,
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
    }
    options = ["--num-cpus=0", "--include-dashboard=false", f"--autoscaling-config={config_path}"]
    with start_ray_head(port, *options, **variables) as environment:
        client_environment = {name: environment[name] for name in ("RAY_AUTH_TOKEN", "RAY_TMPDIR")}
        with initialize_ray(client_environment, address=environment["RAY_ADDRESS"]):
            yield


@pytest.fixture
def scaling_requests(monkeypatch, tmp_path):
    """The resource bundles that each dataset requests from the autoscaler, at each of Ray Data's scaling decisions.

    Ray Data decides every 10 seconds. Here it also decides once after a dataset's `busy-GPUS` file appears, and then
    creates `decided-GPUS`, so a worker can stay busy until the decision without sleeping.
    """
    requests_by_dataset = defaultdict(list)
    try_trigger_scaling = RateBasedClusterAutoscaler.try_trigger_scaling

    def record_decision(autoscaler):
        active_bundles = [bundle for operator in autoscaler._ops for bundle in operator.get_resource_requests()]
        gpu_count = int(max((bundle.get("GPU", 0) for bundle in active_bundles), default=0))
        decided_path = tmp_path / f"decided-{gpu_count}"
        is_forced = (tmp_path / f"busy-{gpu_count}").exists() and not decided_path.exists()
        if is_forced:
            autoscaler._last_request_time = float("-inf")
        if (bundles := try_trigger_scaling(autoscaler)) is not None:
            requests_by_dataset[autoscaler].append(bundles)
        if is_forced:
            decided_path.touch()

    monkeypatch.setattr(RateBasedClusterAutoscaler, "try_trigger_scaling", record_decision)
    return requests_by_dataset


def find_gpu_nodes():
    return {
        node["NodeID"]: node["Resources"]["GPU"] for node in ray.nodes() if node["Alive"] and "GPU" in node["Resources"]
    }


def test_cluster_scales_from_zero_to_one_node_per_model_and_back(
    smollm_path, tiny_model_path, scaling_requests, tmp_path, monkeypatch
):
    wide_model_path = save_tiny_model("llama", tmp_path / "wide", smollm_path, hidden_size=256, num_attention_heads=4)
    monkeypatch.setenv("CO_API_KEY", "only-the-driver-has-this")

    def open_recording_engine(model, settings):
        gpu_count = len(ray.get_gpu_ids())
        node_gpu_count = find_gpu_nodes()[ray.get_runtime_context().get_node_id()]
        observed = [node_gpu_count, gpu_count, settings.tensor_parallel, os.environ["CO_API_KEY"]]
        (tmp_path / f"{model.config.attention_heads}-heads").write_text(json.dumps(observed))

        def wait_for_both_decisions(_):
            """Each model waits for the other's decision too, so the test passes only if they run concurrently."""
            (tmp_path / f"busy-{gpu_count}").touch()
            wait_until(lambda: len(list(tmp_path.glob("decided-*"))) == 2)

        engine = open_engine(model.model_copy(update={"engine": "transformers"}), settings)
        return FakeEngine(wait_for_both_decisions, engine)

    wait_until(lambda: not find_gpu_nodes())
    models = [str(wide_model_path), str(tiny_model_path)]
    sweep = {"models": models, "engine": "vllm", "dtype": "float32", "gpus": GPU_TYPES, "limit": 10}
    failed_count, predictions = run_sweep(open_recording_engine, out=tmp_path / "run", **sweep)
    assert (failed_count, predictions["answer"].count()) == (0, 200)
    assert json.loads((tmp_path / "4-heads").read_text()) == [4, 4, 4, "only-the-driver-has-this"]
    assert json.loads((tmp_path / "2-heads").read_text()) == [1, 1, 1, "only-the-driver-has-this"]
    # A spare node would start only if it is requested for long enough, so the requests are checked.
    max_requested_gpus = [
        max(sum(bundle.get("GPU", 0) for bundle in bundles) for bundles in requests)
        for requests in scaling_requests.values()
    ]
    assert sorted(max_requested_gpus) == [1, 4]
    wait_until(lambda: not find_gpu_nodes())


def test_node_failure_preserves_predictions(tiny_model_path, tmp_path):
    def kill_node():
        (tmp_path / "killed-node").write_text(ray.get_runtime_context().get_node_id())
        next(parent for parent in psutil.Process().parents() if parent.name() == "raylet").kill()
        os._exit(1)

    sweep = {"models": [str(tiny_model_path)], "dtype": "float32", "gpus": GPU_TYPES, "limit": 20}
    _, expected = run_sweep(make_real_opener(), out=tmp_path / "expected", **sweep)
    opener = make_real_opener(make_batch_hook(3, tmp_path, kill_node))
    failed_count, predictions = run_sweep(opener, out=tmp_path / "run", **sweep)
    assert failed_count == 0
    assert predictions.equals(expected)
    killed_node_id = (tmp_path / "killed-node").read_text()
    wait_until(lambda: killed_node_id not in find_gpu_nodes())


def test_unavailable_node_type_times_out_and_is_named(tiny_model_path, tmp_path):
    sweep = {"models": [str(tiny_model_path)], "gpus": [{"accelerator_type": "H100", "memory_gb": 80}], "limit": 1}
    _, predictions = run_sweep(make_fake_opener(), wait_minutes=0.05, out=tmp_path, **sweep)
    assert set(predictions["error"]) == {"timed out: no response within wait_minutes=0.05 (1 replica on 1 × H100)"}
    assert ray.is_initialized()

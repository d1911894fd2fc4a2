import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from metaphor.config.sweep import GpuType, ModelEntry, Sweep
from metaphor.errors import UserError
from metaphor.execution.batching import batch_by_tokens
from metaphor.execution.cluster import Cluster
from metaphor.execution.deployment import build_deployment
from metaphor.execution.nodes import NodeGroup
from metaphor.execution.placement import Placement, compute_placement
from metaphor.pipeline.inference import should_use_ray
from tests.tiny_models import make_local_model

A10G = NodeGroup(None, 24, gpu_count=1, accelerator_type="A10G")
L40S = NodeGroup(None, 48, gpu_count=4, accelerator_type="L40S")
H100 = NodeGroup(None, 80, gpu_count=8, accelerator_type="H100")
A100 = NodeGroup(2, 40, gpu_count=8, accelerator_type="A100")
LAPTOP = NodeGroup(1, 16, cpu_count=2)

# Parameter count, attention heads and key-value heads.
MODEL_SHAPES = {
    "llama-3-8b": (8.03e9, 32, 8),
    "llama-3.3-70b": (70.6e9, 64, 8),
    "mistral-7b": (7.24e9, 32, 8),
    "qwen2.5-7b": (7.62e9, 28, 4),
    "qwen2.5-72b": (72.7e9, 64, 8),
    "gemma-3-4b": (4.3e9, 8, 4),
    "gemma-3-27b": (27.4e9, 32, 16),
}


def compute_model_placement(name, node_groups, request_count=1, engine="vllm", **options):
    model = make_local_model(*MODEL_SHAPES[name], engine=engine)
    return compute_placement(ModelEntry(model=name, **options), model, request_count, node_groups)


@pytest.mark.parametrize(
    ("name", "default_cluster_gpus", "h100_count", "a100_count"),
    [
        ("llama-3-8b", (1, "A10G"), 1, 1),
        ("llama-3.3-70b", (4, "L40S"), 4, 8),
        ("mistral-7b", (1, "A10G"), 1, 1),
        ("qwen2.5-7b", (1, "A10G"), 1, 1),
        ("qwen2.5-72b", (4, "L40S"), 4, 8),
        ("gemma-3-4b", (1, "A10G"), 1, 1),
        ("gemma-3-27b", (2, "L40S"), 1, 2),
    ],
)
def test_paper_models_get_fewest_gpus_that_fit(name, default_cluster_gpus, h100_count, a100_count):
    placement = compute_model_placement(name, [L40S, A10G])  # The node types of cluster.yaml.
    assert (placement.gpus_per_replica, placement.node_group.accelerator_type) == default_cluster_gpus
    assert compute_model_placement(name, [H100]).gpus_per_replica == h100_count
    assert compute_model_placement(name, [A100]).gpus_per_replica == a100_count


def test_replica_count_grows_with_requests_up_to_limit_and_capacity():
    replica_counts = [
        compute_model_placement("mistral-7b", [A10G], count).replica_count for count in (1, 50_000, 50_001, 10**7)
    ]
    assert replica_counts == [1, 1, 2, 8]
    assert compute_model_placement("qwen2.5-72b", [A100], 10**7).replica_count == 2
    assert (
        compute_model_placement("mistral-7b", [A10G], 100, requests_per_replica=10, max_replicas=3).replica_count == 3
    )


def test_explicit_tensor_parallel_skips_memory_check():
    assert compute_model_placement("mistral-7b", [A10G, L40S], tensor_parallel=2) == Placement(L40S, 2, 1)
    assert compute_model_placement("qwen2.5-72b", [H100], tensor_parallel=2).gpus_per_replica == 2


@pytest.mark.parametrize(
    ("name", "node_group", "options", "message"),
    [
        ("qwen2.5-72b", A10G, {}, "145 GB of weights in bfloat16, and nodes have 1 × A10G of 24 GB"),
        ("qwen2.5-72b", LAPTOP, {}, "16 GB of memory and no GPU"),
        ("qwen2.5-72b", H100, {"engine": "transformers"}, "only vLLM shards"),
        ("qwen2.5-7b", H100, {"tensor_parallel": 8}, "does not divide its 28 attention heads"),
        ("mistral-7b", L40S, {"tensor_parallel": 8}, "tensor_parallel=8 exceeds the GPUs of one node"),
        ("mistral-7b", L40S, {"tensor_parallel": 2, "engine": "transformers"}, "requires `engine: vllm`"),
    ],
)
def test_impossible_placement_is_rejected(name, node_group, options, message):
    with pytest.raises(UserError, match=message):
        compute_model_placement(name, [node_group], **options)


def test_declared_gpus_without_cluster_allow_only_dry_run(monkeypatch):
    monkeypatch.setattr("metaphor.runtime.hardware.find_gpus", list)
    declared_gpus = [GpuType(accelerator_type="L40S", memory_gb=48, per_node=4)]
    assert Cluster(declared_gpus, planning_only=True).node_groups == [L40S]
    with pytest.raises(UserError, match="no cluster is connected"):
        assert Cluster(declared_gpus).node_groups


@given(st.lists(st.integers(1, 5000), min_size=1, max_size=300), st.sampled_from([1e8, 2e9, 7e10]))
def test_batches_keep_every_request_in_order(lengths, parameter_count):
    requests = pl.DataFrame({"text": ["a" * length for length in lengths], "expected_tokens": 5}).with_row_index()
    batches = batch_by_tokens(requests, make_local_model(parameter_count), {}, Placement(LAPTOP, 1, 1), True)
    assert all(batch.height for batch in batches)
    assert pl.concat(batches).equals(requests)


def test_slower_requests_get_smaller_batches():
    def compute_size(parameter_count=4e8, text_length=100, output_tokens=5, **options):
        texts = [str(index).ljust(text_length, "a") for index in range(20_000)]
        requests = pl.DataFrame({"text": texts, "expected_tokens": output_tokens})
        model = make_local_model(parameter_count, **options)
        return batch_by_tokens(requests, model, {}, Placement(LAPTOP, 1, 1), True)[0].height

    default_size = compute_size()
    for options in ({"parameter_count": 7e9}, {"text_length": 1000}, {"dtype": "float32"}):
        assert compute_size(**options) < default_size / 3
    assert compute_size(output_tokens=32) < default_size
    assert compute_size(output_tokens=2000) < compute_size(output_tokens=200) / 3


@pytest.mark.parametrize(
    ("executor", "ray_address", "node_group", "engine", "expected"),
    [
        ("auto", "", LAPTOP, "transformers", False),
        ("auto", "", LAPTOP, "vllm", True),
        ("auto", "", A100, "transformers", True),
        ("auto", "never-contacted", LAPTOP, "transformers", True),
        ("ray", "", LAPTOP, "transformers", True),
        ("local", "never-contacted", LAPTOP, "transformers", False),
    ],
)
def test_ray_is_used_for_clusters_gpus_and_vllm(executor, ray_address, node_group, engine, expected, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", ray_address)
    cluster = Cluster(executor=executor)
    cluster.node_groups = [node_group]
    model = make_local_model(engine=engine)
    deployment = build_deployment("m", ModelEntry(model="m"), model, {}, pl.DataFrame({"a": 1}), cluster)
    assert should_use_ray([deployment], Sweep(executor=executor), cluster) == expected

"""Selection of a model's node group, tensor-parallel size and replica count."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from metaphor.config.sweep import ModelEntry
from metaphor.engines.registry import LOCAL_ENGINES
from metaphor.errors import UserError
from metaphor.execution.nodes import NodeGroup
from metaphor.models.definitions import LocalModel

# The remaining GPU memory holds activations and the KV cache.
_MAX_WEIGHTS_FRACTION = 0.8

DRIVER_NODE = NodeGroup(count=1, memory_gb=0)


@dataclass(frozen=True)
class Placement:
    node_group: NodeGroup
    tensor_parallel: int
    replica_count: int

    @property
    def gpus_per_replica(self) -> int:
        return self.tensor_parallel if self.node_group.gpu_count else 0

    @property
    def cpus_per_replica(self) -> int:
        return 0 if self.node_group.gpu_count else self.node_group.cpu_count

    @property
    def capacity_fraction(self) -> float:
        """The fraction of the node group that the replicas occupy, or 0 if the group autoscales."""
        if self.node_group.count is None:
            return 0.0
        nodes_per_replica = self.gpus_per_replica / self.node_group.gpu_count if self.gpus_per_replica else 1
        return self.replica_count * nodes_per_replica / self.node_group.count

    def __str__(self) -> str:
        if self.gpus_per_replica:
            resources = f"{self.gpus_per_replica} × {self.node_group.accelerator_type or 'GPU'}"
        else:
            resources = f"{self.cpus_per_replica} CPU cores"
        if self.replica_count == 1:
            return f"1 replica on {resources}"
        return f"{self.replica_count} replicas, each on {resources}"


@dataclass(frozen=True)
class ApiPlacement(Placement):
    """One replica on the driver's node. API models run one at a time, so that one rate limit covers all calls."""

    node_group: NodeGroup = DRIVER_NODE
    tensor_parallel: int = 1
    replica_count: int = 1
    calls_per_minute: float | None = None

    def __str__(self) -> str:
        if self.calls_per_minute is None:
            return "API calls with no rate limit"
        return f"up to {self.calls_per_minute:g} API calls a minute"


def estimate_weights_gb(model: LocalModel) -> float:
    return (model.config.weight_bytes or model.config.parameters * (4 if model.dtype == "float32" else 2)) / 1e9


def compute_placement(
    entry: ModelEntry, model: LocalModel, request_count: int, node_groups: Sequence[NodeGroup]
) -> Placement:
    """Select the fewest GPUs that fit `model`, on the smallest node that has them."""
    _validate_tensor_parallel(entry, model)
    candidates = [
        (tensor_parallel, group)
        for group in node_groups
        for tensor_parallel in _find_tensor_parallel_sizes(entry, model, group)
    ]
    if not candidates:
        raise _make_capacity_error(entry, model, node_groups)
    tensor_parallel, group = min(candidates, key=lambda pair: (pair[0], pair[1].gpu_count, pair[1].memory_gb))
    replica_count = min(math.ceil(request_count / entry.requests_per_replica), entry.max_replicas)
    if group.count is not None:
        replicas_per_node = group.gpu_count // tensor_parallel if group.gpu_count else 1
        replica_count = min(replica_count, group.count * replicas_per_node)
    return Placement(group, tensor_parallel, max(1, replica_count))


def _find_tensor_parallel_sizes(entry: ModelEntry, model: LocalModel, group: NodeGroup) -> list[int]:
    if not group.gpu_count:
        return [entry.tensor_parallel or 1] if estimate_weights_gb(model) <= group.memory_gb else []
    if entry.tensor_parallel:
        return [entry.tensor_parallel] if entry.tensor_parallel <= group.gpu_count else []
    return [
        size
        for size in range(1, group.gpu_count + 1)
        if LOCAL_ENGINES[model.engine].can_shard(model.config, size)
        and estimate_weights_gb(model) <= _MAX_WEIGHTS_FRACTION * size * group.memory_gb
    ]


def _validate_tensor_parallel(entry: ModelEntry, model: LocalModel) -> None:
    spec, size = LOCAL_ENGINES[model.engine], entry.tensor_parallel or 1
    if size > 1 and not spec.supports_tensor_parallel:
        raise UserError(f"{entry.name}: tensor_parallel={size} requires `engine: vllm`.")
    if not spec.can_shard(model.config, size):
        raise UserError(
            f"{entry.name}: tensor_parallel={size} does not divide its {model.config.attention_heads} attention heads "
            f"and {model.config.key_value_heads} key-value heads, or its MLP. Omit it to select a size automatically."
        )


def _make_capacity_error(entry: ModelEntry, model: LocalModel, node_groups: Sequence[NodeGroup]) -> UserError:
    available = "; ".join(
        f"{group.gpu_count} × {group.accelerator_type or 'GPU'} of {group.memory_gb:.0f} GB"
        if group.gpu_count
        else f"{group.memory_gb:.0f} GB of memory and no GPU"
        for group in node_groups
    )
    if not node_groups[0].gpu_count:
        hint = "Use a smaller model or a larger machine."
    elif entry.tensor_parallel:
        return UserError(
            f"{entry.name}: tensor_parallel={entry.tensor_parallel} exceeds the GPUs of one node. "
            f"Nodes have {available}."
        )
    else:
        hint = (
            f"Weights may fill {_MAX_WEIGHTS_FRACTION:.0%} of one node's GPU memory, and only vLLM shards them. "
            "Declare larger nodes under `gpus:`, or set `tensor_parallel:` to skip this check."
        )
    return UserError(
        f"{entry.name} has {estimate_weights_gb(model):.0f} GB of weights in "
        f"{model.config.quantisation or model.dtype}, and nodes have {available}. {hint}"
    )

"""The machines available to a sweep: a Ray cluster or the local machine. Ray is started or joined lazily."""

import logging
import os
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Self

import joblib
import psutil

from metaphor.config.ray_job import is_in_ray_job
from metaphor.config.sweep import Dtype, ExecutorName, GpuType, Sweep
from metaphor.engines.registry import LOCAL_ENGINES
from metaphor.errors import UserError
from metaphor.execution.nodes import NodeGroup
from metaphor.execution.ray_data.driver import Driver

log = logging.getLogger(__name__)

# Ray reports a GPU's type but not its memory. A type with several memory sizes is listed with the smallest.
_GPU_MEMORY_GB = {"P100": 16, "V100": 16, "T4": 16, "A10": 24, "A10G": 24, "A30": 24, "A40": 48, "L4": 24, "L40": 48}
_GPU_MEMORY_GB |= {"L40S": 48, "RTX-A6000": 48, "A100": 40, "A100-40G": 40, "A100-80G": 80, "H100": 80, "H20": 96}
_GPU_MEMORY_GB |= {"H200": 141, "GH200": 96, "RTX-PRO-6000": 96, "B200": 180, "GB200": 186}
_GPUS_WITHOUT_BFLOAT16 = {"P100", "V100", "T4"}


class Cluster(ExitStack):
    def __init__(
        self,
        declared_gpus: Sequence[GpuType] = (),
        executor: ExecutorName = "auto",
        *,
        force_cpu: bool = False,
        planning_only: bool = False,
    ) -> None:
        super().__init__()
        self.force_cpu = force_cpu
        self._declared_gpus = () if force_cpu else declared_gpus
        self._planning_only = planning_only
        self._driver: Driver | None = None
        has_ray = os.environ.get("RAY_ADDRESS", "") not in ("", "local") or is_in_ray_job() or _is_ray_initialized()
        self.is_local = executor == "local" or not has_ray

    @classmethod
    def from_sweep(cls, sweep: Sweep, *, planning_only: bool = False) -> Self:
        return cls(sweep.gpus, sweep.executor, force_cpu=sweep.device == "cpu", planning_only=planning_only)

    @cached_property
    def node_groups(self) -> list[NodeGroup]:
        """The node groups that run models. CPU-only nodes are excluded if any node has a GPU."""
        if self._declared_gpus and (self._planning_only or not self.is_local):
            return [
                NodeGroup(None, gpu.memory_gb, gpu_count=gpu.per_node, accelerator_type=gpu.accelerator_type)
                for gpu in self._declared_gpus
            ]
        return [self._detect_local_node()] if self.is_local else self._group_live_nodes()

    @property
    def has_gpus(self) -> bool:
        return any(group.gpu_count for group in self.node_groups)

    @cached_property
    def supports_vllm(self) -> bool:
        """Whether `engine: auto` may select vLLM, which must be installed and support every GPU type."""
        if not (self.has_gpus and LOCAL_ENGINES["vllm"].is_installed):
            return False
        for group in self.node_groups:
            if reason := self.get_unsupported_reason("vllm", group):
                log.warning("vLLM is not used, because %s.", reason)
                return False
        return True

    def get_unsupported_reason(self, engine: str, group: NodeGroup) -> str | None:
        """Return why `engine` cannot run on `group`, or None. Of a remote node, only the accelerator type is known."""
        spec = LOCAL_ENGINES[engine]
        if group.accelerator_type:
            return spec.get_unsupported_accelerator_reason(group.accelerator_type)
        return spec.get_unsupported_host_reason(uses_gpu=bool(group.gpu_count)) if self.is_local else None

    @property
    def preferred_dtype(self) -> Dtype:
        if accelerator_types := {group.accelerator_type for group in self.node_groups} - {None}:
            return "float32" if accelerator_types & _GPUS_WITHOUT_BFLOAT16 else "bfloat16"
        from metaphor.runtime.hardware import get_preferred_dtype

        return get_preferred_dtype(self.force_cpu or not self.is_local)

    def connect_driver(self) -> Driver:
        """Start or join Ray. A Ray instance that the caller initialized is reused and left running."""
        if self._driver is None:
            driver = self.enter_context(Driver())
            if _is_ray_initialized():
                driver.attach_to_initialized_ray()
            elif self.is_local:
                gpu_count = 0
                with suppress(UserError):  # An API worker needs no GPU, and a local model has already raised this.
                    gpu_count = self.node_groups[0].gpu_count
                driver.start_ray(count_usable_cores(), gpu_count)
            else:
                driver.join_cluster()
            self._driver = driver
            self.callback(setattr, self, "_driver", None)
        return self._driver

    def _detect_local_node(self) -> NodeGroup:
        from metaphor.runtime.hardware import find_gpus, has_gpu_without_torch_support

        if not self.force_cpu and (gpus := find_gpus()):
            names, memory_sizes_gb = zip(*gpus, strict=True)
            return NodeGroup(1, min(memory_sizes_gb), count_usable_cores(), len(gpus), gpu_name=names[0])
        if self._declared_gpus:
            raise UserError(
                "The sweep declares `gpus:`, but this machine has none and no cluster is connected. Submit it with "
                "`ray job submit`, or add --fixed-cluster to run on this machine."
            )
        if not self.force_cpu and has_gpu_without_torch_support():
            log.warning("Torch is a CPU-only build, so no GPU is used. Install a CUDA build of Torch.")
        return NodeGroup(1, psutil.virtual_memory().total / 1e9, count_usable_cores())

    def _group_live_nodes(self) -> list[NodeGroup]:
        nodes = self.connect_driver().node_resources
        if not self.force_cpu and (node_counts := Counter(_parse_gpus(node) for node in nodes if node.get("GPU"))):
            return [
                NodeGroup(node_count, _GPU_MEMORY_GB[gpu_type], gpu_count=gpu_count, accelerator_type=gpu_type)
                for (gpu_type, gpu_count), node_count in sorted(node_counts.items())
            ]
        if cpu_nodes := [node for node in nodes if node.get("CPU", 0) >= 1]:
            memory_bytes = min(node["memory"] + node.get("object_store_memory", 0) for node in cpu_nodes)
            return [NodeGroup(len(cpu_nodes), memory_bytes / 1e9, int(min(node["CPU"] for node in cpu_nodes)))]
        if self.force_cpu:
            raise UserError("--device cpu uses only running nodes, and none has a CPU resource. Start a CPU node.")
        raise UserError(
            "No running node has a CPU or GPU resource. Declare the autoscaler's node types in the sweep file: "
            "`gpus: [{accelerator_type: H100, memory_gb: 80, per_node: 8}]`."
        )


def _parse_gpus(resources: Mapping[str, float]) -> tuple[str, int]:
    """Return the accelerator type and the GPU count in a node's Ray `resources`."""
    gpu_type = next((key.partition(":")[2] for key in resources if key.startswith("accelerator_type:")), None)
    gpu_count = int(resources["GPU"])
    if gpu_type is None:
        raise UserError(
            """A GPU node has no accelerator type. Start it with --resources='{"accelerator_type:NAME": 1}'."""
        )
    if gpu_type not in _GPU_MEMORY_GB:
        raise UserError(
            f"The memory size of the cluster's {gpu_type} GPUs is unknown. Declare it in the sweep file: "
            f"`gpus: [{{accelerator_type: {gpu_type}, memory_gb: ..., per_node: {gpu_count}}}]`."
        )
    return gpu_type, gpu_count


def _is_ray_initialized() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def count_usable_cores() -> int:
    """Return the number of physical cores, capped by any container or scheduler limit."""
    return int(min(joblib.cpu_count(), psutil.cpu_count(logical=False) or sys.maxsize))

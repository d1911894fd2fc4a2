"""The description of a cluster's hardware that placement reads."""

from dataclasses import dataclass


@dataclass(frozen=True)
class NodeGroup:
    """A group of nodes with identical resources."""

    count: int | None  # None if an autoscaler adds nodes on demand.
    memory_gb: float  # Per GPU, or per node if the nodes have no GPU.
    cpu_count: int = 0
    gpu_count: int = 0
    accelerator_type: str | None = None  # The Ray resource name that selects these nodes.
    gpu_name: str | None = None  # The CUDA device name, which is known only for the local machine.

"""Every use of Ray's private APIs. They can change in any release, so Ray is pinned to one minor version."""

import socket
import uuid
from collections.abc import Iterator, MutableMapping
from pathlib import Path
from typing import Any

import ray
from ray.experimental import internal_kv


class SharedDict(MutableMapping[str, str]):
    """A dict in Ray's key-value store, which the driver and its actors share and which outlives any actor."""

    def __init__(self) -> None:
        self._prefix = f"metaphor/{uuid.uuid4().hex}/"

    def __getitem__(self, key: str) -> str:
        if (value := internal_kv._internal_kv_get(self._prefix + key)) is None:
            raise KeyError(key)
        return str(value.decode())

    def __setitem__(self, key: str, value: str) -> None:
        internal_kv._internal_kv_put(self._prefix + key, value)

    def __delitem__(self, key: str) -> None:
        internal_kv._internal_kv_del(self._prefix + key)

    def __iter__(self) -> Iterator[str]:
        return (key.decode().removeprefix(self._prefix) for key in internal_kv._internal_kv_list(self._prefix))

    def __len__(self) -> int:
        return sum(1 for _ in self)


class CancelableDataset:
    """A dataset execution that another thread can cancel, which Ray Data's public iterators do not allow."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._executor = dataset._create_executor()

    def iter_blocks(self) -> Iterator[Any]:
        """Yield an object reference for each output block."""
        from ray.data._internal.cluster_autoscaler.resource_utilization_gauge import ClusterUtil

        bundles = self._dataset._build_bundle_iterator(self._executor)
        # When a pool is busy, Ray Data requests twice its nodes from the autoscaler, although the pool cannot grow.
        unreachable_threshold = ClusterUtil(cpu=1e9, gpu=1e9, memory=1e9, object_store_memory=1e9)
        autoscaler = self._executor._cluster_autoscaler
        autoscaler._cluster_scaling_up_util_threshold = unreachable_threshold
        # It also requests a spare node while only nodes of other types are up, whatever the threshold. With no node
        # list it skips that check, and with no delay it drops a spare that its first decision may have requested.
        autoscaler._get_node_resources = dict
        autoscaler._scale_up_keep_alive.release_delay_s = 0
        for bundle in bundles:
            yield from bundle.block_refs

    def cancel(self) -> None:
        self._executor.shutdown(force=True)


def terminate_actor(actor: Any) -> Any:
    """Request a graceful exit, and return an object reference that is ready once `actor` has exited."""
    return actor.__ray_terminate__.remote()


def get_log_directory() -> Path:
    node: Any = ray._private.worker.global_worker.node
    return Path(node.get_logs_dir_path())


def has_running_servers() -> bool:
    """Return whether the GCS and the raylet that this process started are both running."""
    node: Any = ray._private.worker.global_worker.node
    return all(node.all_processes[name][0].process.poll() is None for name in ("gcs_server", "raylet"))


def probe_cluster() -> None:
    """Block until the head node at RAY_ADDRESS responds. Raise immediately if the connection is refused."""
    from ray._private.services import canonicalize_bootstrap_address

    gcs_address = str(canonicalize_bootstrap_address("auto"))
    host, _, port = gcs_address.rpartition(":")
    socket.create_connection((host.strip("[]"), int(port))).close()
    ray._raylet.GcsClient(address=gcs_address)  # type: ignore[attr-defined]

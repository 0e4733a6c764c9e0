"""Preparation of a worker on a node that shares no disk with the driver."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from threadpoolctl import threadpool_limits

from raysfda.data.cache import release_entries_on_exit
from raysfda.data.store import create_store_atomically, get_store_path, has_store
from raysfda.errors import InputError
from raysfda.execution.ray.capacity import get_node_id, list_live_nodes
from raysfda.execution.ray.resources import ResourceRequest
from raysfda.storage import StoragePath, get_cache_directory, probe_shared_directory
from raysfda.training.device import disable_malloc_trim, reserve_device

CHUNK_BYTES = 32 << 20
_PREFETCHED_CHUNK_COUNT = 2


def get_affinity_options(node_id: str) -> dict[str, Any]:
    """Return the options that run a task or an actor on one node, with no reservation."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


def get_access_remedy(directory: StoragePath) -> str:
    if directory.is_local:
        return "Give --out an s3:// or gs:// URI, or a directory that every node mounts at the same path."
    return "Give every node credentials that can read and write there."


def _make_access_error(directory: StoragePath) -> InputError:
    return InputError(f"Not every node of the cluster can read and write {directory}. {get_access_remedy(directory)}")


@dataclass(frozen=True)
class DriverNode:
    """The node from which workers fetch image stores."""

    node_id: str
    cache_directory: str
    marker_path: StoragePath  # A file that the driver wrote in the run directory.

    @classmethod
    def get_current(cls, marker_path: StoragePath) -> "DriverNode":
        return cls(get_node_id(), str(get_cache_directory()), marker_path)

    @contextmanager
    def prepare_worker(self, store_keys: Sequence[str], request: ResourceRequest) -> Iterator[None]:
        """Limit this process to the threads and the device of `request`, and fetch the stores that it lacks."""
        disable_malloc_trim()
        if torch.get_num_threads() != request.thread_count:
            torch.set_num_threads(request.thread_count)
            threadpool_limits(request.thread_count)
        self.marker_path.enable_retries()
        try:
            self.marker_path.read()  # This node may have joined after `check_output_access`.
        except OSError as error:
            raise _make_access_error(self.marker_path.parent) from error
        with reserve_device(request.gpus), release_entries_on_exit():
            for key in store_keys:
                if not has_store(key):
                    self._fetch_store(key)
            yield

    def _fetch_store(self, key: str) -> None:
        """Copy a store through Ray's object store, so that images are never written to shared storage."""

        # Nested functions are pickled by value, so the process that runs them does not import torch.
        def get_file_size(path: str) -> int:
            return os.path.getsize(path)

        def read_chunk(path: str, offset: int) -> bytes:
            with open(path, "rb") as file:
                file.seek(offset)
                return file.read(CHUNK_BYTES)

        options = get_affinity_options(self.node_id)
        driver_path = os.path.join(self.cache_directory, get_store_path(key).name)
        size = ray.get(ray.remote(get_file_size).options(**options).remote(driver_path))
        read_task = ray.remote(read_chunk).options(**options)
        with create_store_atomically(key, size) as path:
            if path is None:
                return
            with path.open("wb") as file:
                pending_chunks: deque[ray.ObjectRef] = deque()
                for offset in range(0, size, CHUNK_BYTES):
                    pending_chunks.append(read_task.remote(driver_path, offset))
                    if len(pending_chunks) > _PREFETCHED_CHUNK_COUNT:
                        file.write(ray.get(pending_chunks.popleft()))
                file.writelines(ray.get(list(pending_chunks)))

    def check_output_access(self) -> None:
        """Raise InputError unless every live node with CPUs can read and write the run directory."""
        marker_path = self.marker_path
        content = marker_path.read()
        task = ray.remote(probe_shared_directory)
        results = [
            task.options(**get_affinity_options(node["NodeID"])).remote(marker_path, content)
            for node in list_live_nodes()
            if node["NodeID"] != self.node_id and node["Resources"].get("CPU")
        ]
        if any(ray.get(results)):
            raise _make_access_error(marker_path.parent)

"""The process group of one job's Ray Train workers.

Ray's default backend starts an unauthenticated store on every interface. This one listens on
loopback if the workers share a node, and otherwise on the Ray address of the first worker.
"""

import os
import socket
import sys
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import ray
import torch.distributed as dist
from ray.train.backend import Backend
from ray.train.torch import TorchConfig

from raysfda.execution.ray.capacity import get_node_id

_LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
_server_stores: list[dist.Store] = []  # Keeps the first worker's store alive.


@dataclass(frozen=True)
class _ProcessGroup:
    backend: str
    store_address: tuple[str, int]
    world_size: int
    is_single_node: bool
    timeout_seconds: int


def get_collective_environment(is_single_node: bool) -> dict[str, str]:
    """NCCL and Gloo use the loopback interface only if these variables select it."""
    return dict.fromkeys(("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"), _LOOPBACK_INTERFACE) if is_single_node else {}


def _start_store(is_single_node: bool) -> tuple[str, int]:
    host = "127.0.0.1" if is_single_node else ray.util.get_node_ip_address()
    server = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = server.getsockname()[1]
    _server_stores.append(
        dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=server.detach())
    )
    return host, port


def _join_group(group: _ProcessGroup, rank: int) -> None:
    os.environ.update(get_collective_environment(group.is_single_node))
    store = dist.TCPStore(*group.store_address)
    timeout = timedelta(seconds=group.timeout_seconds)
    dist.init_process_group(group.backend, store=store, rank=rank, world_size=group.world_size, timeout=timeout)


class _Backend(Backend):
    share_cuda_visible_devices = True  # NCCL's peer-to-peer transport needs the other workers' GPUs.

    def on_start(self, worker_group: Any, backend_config: TorchConfig) -> None:
        if len(worker_group) == 1:
            return
        is_single_node = len(set(worker_group.execute(get_node_id))) == 1
        address = worker_group.execute_single(0, _start_store, is_single_node)
        backend = "nccl" if worker_group.get_resources_per_worker().get("GPU") else "gloo"
        group = _ProcessGroup(backend, address, len(worker_group), is_single_node, backend_config.timeout_s)
        ray.get([worker_group.execute_single_async(rank, _join_group, group, rank) for rank in range(group.world_size)])


class RendezvousConfig(TorchConfig):
    @property
    def backend_cls(self) -> type:
        return _Backend

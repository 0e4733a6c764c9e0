"""Planning against a cluster that changes size.

Ray does not publish an autoscaler's limits. A driver knows only the live nodes, the stated
`resources` keys, and that pending placement groups make an autoscaler add nodes.
"""

import logging
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import ray

from raysfda.config.schema import Resources
from raysfda.errors import InputError, RunError
from raysfda.execution.ray import compat
from raysfda.execution.ray.resources import NodeResources, ResourceRequest, plan_request

POLL_INTERVAL_SECONDS = 1.0
_LOG_INTERVAL_SECONDS = 60
_DEMAND_PAUSE_SECONDS = 5
_MAX_DEMANDED_SLOTS = 64

logger = logging.getLogger(__name__)


def list_live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def get_node_id() -> str:
    return ray.get_runtime_context().get_node_id()


def list_compute_nodes() -> list[NodeResources]:
    """Return the resources of the live nodes that have CPUs."""
    # Ray counts Apple Silicon as one GPU. Training needs CUDA, so such a node is scheduled by its CPUs.
    apple_node_id = get_node_id() if sys.platform == "darwin" else None
    return [
        NodeResources(cpus, 0 if node["NodeID"] == apple_node_id else node["Resources"].get("GPU", 0))
        for node in list_live_nodes()
        if (cpus := node["Resources"].get("CPU"))
    ]


class ResourceDemand:
    """Placement groups that ask the autoscaler for nodes, and are released as soon as one is scheduled.

    Pending trials would do the same, but would be sampled before earlier trials have reported.
    `request_resources` is shared by all jobs, and outlives a killed driver.
    """

    def __init__(self) -> None:
        self._placement_groups: list[Any] = []
        self._request: ResourceRequest | None = None
        self._paused_until = 0.0

    def update(self, request: ResourceRequest, slot_count: int) -> None:
        """Keep `slot_count` copies of `request` pending."""
        if any(ray.util.placement_group_table(group)["state"] == "CREATED" for group in self._placement_groups):
            self.close()
            self._paused_until = time.monotonic() + _DEMAND_PAUSE_SECONDS  # Trials claim the new node first.
        if request != self._request:
            self.close()
            self._request = request
        self._truncate_groups(slot_count)
        while len(self._placement_groups) < slot_count and time.monotonic() > self._paused_until:
            self._placement_groups.append(ray.util.placement_group([request.bundle] * request.workers))

    def close(self) -> None:
        self._truncate_groups(0)

    def _truncate_groups(self, group_count: int) -> None:
        while len(self._placement_groups) > group_count:
            ray.util.remove_placement_group(self._placement_groups.pop())


class CapacityPlanner:
    """Plans requests from the nodes that were live at the last `refresh_nodes`."""

    def __init__(self, resources: Resources) -> None:
        self.resources = resources
        self.nodes: Sequence[NodeResources] = ()
        self._has_had_no_nodes = False
        self._wait_start_time: float | None = None
        self._next_log_time = 0.0

    def refresh_nodes(self) -> None:
        self.nodes = list_compute_nodes()
        self._has_had_no_nodes |= not self.nodes
        if self.resources.gpus is None and any(node.gpus for node in self.nodes):
            # If the GPU nodes are lost, wait for new ones instead of moving to CPUs.
            self.resources = self.resources.model_copy(update={"gpus": 1.0})

    def can_grow(self) -> bool:
        if self.resources.max_nodes:
            return len(self.nodes) < self.resources.max_nodes
        return self._has_had_no_nodes or compat.has_autoscaler()

    def estimate_max_slots(self, request: ResourceRequest) -> int:
        """Return how many copies of `request` to plan for, assuming that new nodes equal the largest live one."""
        if not self.can_grow():
            return request.count_slots(self.nodes)
        if not (self.resources.max_nodes and self.nodes):
            return request.count_slots(self.nodes) + _MAX_DEMANDED_SLOTS
        largest_node = max(self.nodes, key=lambda node: (node.gpus, node.cpus))
        return request.count_slots([*self.nodes, *[largest_node] * (self.resources.max_nodes - len(self.nodes))])

    def plan_request(self, job_count: int = 1, worker_count: int | None = None) -> ResourceRequest:
        resources = self.resources.model_copy(update={"workers": worker_count or self.resources.workers})
        return plan_request(resources, self.nodes, job_count)

    def check_feasible(self, request: ResourceRequest) -> None:
        if not request.count_slots(self.nodes) and not self.can_grow():
            raise InputError(
                f"{request} can never fit: {self._describe_nodes()}. Lower --workers, resources.cpus or "
                "resources.gpus. If more nodes can join, set resources.max_nodes."
            )

    def check_timeout(self, request: ResourceRequest) -> None:
        """While `request` fits no live nodes, log that periodically, and raise RunError after the timeout."""
        if request.count_slots(self.nodes):
            self._wait_start_time = None
            self._next_log_time = 0.0
            return
        now = time.monotonic()
        self._wait_start_time = self._wait_start_time or now
        timeout = self.resources.timeout
        if now - self._wait_start_time > timeout:
            raise RunError(
                f"No nodes for {request} joined within resources.timeout={timeout:g} s: {self._describe_nodes()}. "
                "`ray status` shows the autoscaler's failures. The same command resumes the run."
            )
        if now >= self._next_log_time:
            self._next_log_time = now + _LOG_INTERVAL_SECONDS
            logger.warning(f"Waiting up to {timeout:g} s for nodes that fit {request}: {self._describe_nodes()}.")

    def wait_for_request(self, job_count: int = 1, worker_count: int | None = None) -> ResourceRequest:
        """Return a request that fits the live nodes, asking for more nodes until one does."""
        with closing(ResourceDemand()) as demand:
            while True:
                self.refresh_nodes()
                request = self.plan_request(job_count, worker_count)
                self.check_feasible(request)
                self.check_timeout(request)
                if request.count_slots(self.nodes):
                    return request
                demand.update(request, 1)
                time.sleep(POLL_INTERVAL_SECONDS)

    def _describe_nodes(self) -> str:
        cpus = sum(node.cpus for node in self.nodes)
        gpus = sum(node.gpus for node in self.nodes)
        return f"the cluster has {cpus:g} CPU(s) and {gpus:g} GPU(s) on {len(self.nodes)} node(s)"

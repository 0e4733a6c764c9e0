"""Running a probe on every node of the cluster."""

from collections.abc import Callable
from dataclasses import dataclass

import ray

from raysfda.config.schema import Resources
from raysfda.execution.ray.capacity import CapacityPlanner, list_live_nodes
from raysfda.execution.ray.nodes import get_affinity_options

PROBE_TIMEOUT_SECONDS = 300


@dataclass(frozen=True)
class NodeReport[T]:
    node_name: str
    result: T | Exception


def wait_for_compute_node(resources: Resources) -> str:
    """Start a node if the cluster has none for `resources`, and describe the request of a job."""
    return str(CapacityPlanner(resources).wait_for_request())


def probe_nodes[T](probe: Callable[[int], T]) -> list[NodeReport[T]]:
    """Call `probe(number of GPUs that Ray schedules there)` in a new process on each live node."""
    # Without a GPU reservation, a task sees all the GPUs of its node and never waits for a running trial.
    task = ray.remote(max_calls=1, max_retries=0)(lambda gpu_count: probe(gpu_count))
    nodes = list_live_nodes()
    futures = [
        task.options(**get_affinity_options(node["NodeID"])).remote(int(node["Resources"].get("GPU", 0)))
        for node in nodes
    ]
    reports: list[NodeReport[T]] = []
    for node, future in zip(nodes, futures, strict=True):
        node_name = f"{node['NodeManagerHostname']}/{node['NodeID'][-6:]}"
        try:
            reports.append(NodeReport(node_name, ray.get(future, timeout=PROBE_TIMEOUT_SECONDS)))
        except ray.exceptions.RayError as error:
            reports.append(NodeReport(node_name, error))
    return reports

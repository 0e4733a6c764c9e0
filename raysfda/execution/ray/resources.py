"""The resources that each worker requests, as a pure function of the settings and the live nodes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from raysfda.config.schema import Resources
from raysfda.errors import InputError

MAX_CPUS_PER_GPU_WORKER = 4  # Augmentation runs on the GPU, so further CPUs would be idle.
_EPSILON = 1e-9


@dataclass(frozen=True)
class NodeResources:
    cpus: float
    gpus: float


@dataclass(frozen=True)
class ResourceRequest:
    """The reservation of one stage or trial. `cpus` and `gpus` are per worker."""

    workers: int
    cpus: float
    gpus: float

    def __str__(self) -> str:
        return f"{self.workers} worker(s) with {self.cpus:g} CPU(s) and {self.gpus:g} GPU(s) each"

    @property
    def bundle(self) -> dict[str, float]:
        return {"CPU": self.cpus, "GPU": self.gpus} if self.gpus else {"CPU": self.cpus}

    @property
    def thread_count(self) -> int:
        return max(1, int(self.cpus))

    def count_slots(self, nodes: Sequence[NodeResources]) -> int:
        """Return how many such requests fit on `nodes` concurrently."""
        return sum(map(self._count_workers, nodes)) // self.workers

    def _count_workers(self, node: NodeResources) -> int:
        worker_count = math.floor(node.cpus / self.cpus + _EPSILON)
        if not self.gpus:
            return worker_count
        return min(worker_count, int(node.gpus) * math.floor(1 / self.gpus + _EPSILON))


def plan_request(resources: Resources, nodes: Sequence[NodeResources], job_count: int) -> ResourceRequest:
    """Size the request of each job. It may not fit `nodes`, in which case it is the demand for further nodes.

    Args:
        resources: The stated values, which take precedence.
        nodes: The live nodes that have CPUs.
        job_count: The number of jobs that could run concurrently.
    """
    gpus = float(any(node.gpus for node in nodes)) if resources.gpus is None else resources.gpus
    if resources.workers > 1 and 0 < gpus < 1:
        raise InputError("The workers of one job cannot share a GPU. Use --workers 1, or resources.gpus=1.")
    if resources.cpus:
        return ResourceRequest(resources.workers, resources.cpus, gpus)
    if gpus:
        cpu_quota = min((node.cpus / node.gpus * gpus for node in nodes if node.gpus), default=1)
        cpus = min(MAX_CPUS_PER_GPU_WORKER, math.floor(cpu_quota) or math.floor(cpu_quota * 100) / 100)
        return ResourceRequest(resources.workers, cpus, gpus)
    concurrency = min(job_count, resources.max_concurrent or job_count)
    for cpus in range(int(max((node.cpus for node in nodes), default=1)), 1, -1):
        request = ResourceRequest(resources.workers, cpus, 0)
        if request.count_slots(nodes) >= concurrency:
            return request
    return ResourceRequest(resources.workers, 1, 0)

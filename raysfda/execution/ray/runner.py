"""The runner that uses Ray. Import it only after `connect_to_ray` has set Ray's environment."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray

from raysfda.config.schema import Resources
from raysfda.execution.ray.capacity import POLL_INTERVAL_SECONDS, CapacityPlanner, get_node_id, list_live_nodes
from raysfda.execution.ray.nodes import DriverNode
from raysfda.execution.ray.resources import ResourceRequest
from raysfda.execution.ray.train import MAX_FAILURES, train_on_ray
from raysfda.execution.ray.tune import search_on_ray
from raysfda.search.study import Study
from raysfda.storage import StoragePath
from raysfda.training.checkpoints import EpochResult
from raysfda.training.job import Job


def _call_on_worker[T](
    driver_node: DriverNode, store_keys: Sequence[str], request: ResourceRequest, function: Callable[[], T]
) -> T:
    with driver_node.prepare_worker(store_keys, request):
        return function()


@dataclass(frozen=True)
class RayRunner:
    planner: CapacityPlanner
    driver_node: DriverNode

    def call_function[T](self, function: Callable[..., T], store_keys: Sequence[str], *args: Any) -> T:
        request = self.planner.wait_for_request(worker_count=1)
        arguments = (self.driver_node, store_keys, request, partial(function, *args))
        if not request.gpus and [node["NodeID"] for node in list_live_nodes()] == [get_node_id()]:
            return _call_on_worker(*arguments)  # The driver has the same CPUs, and has already imported torch.
        # Only a process that exits frees its CUDA context, and `max_calls` cannot be set in `options`.
        task = ray.remote(max_calls=1 if request.gpus else 0)(_call_on_worker)
        future = task.options(num_cpus=request.cpus, num_gpus=request.gpus, max_retries=MAX_FAILURES).remote(*arguments)
        while not ray.wait([future], timeout=POLL_INTERVAL_SECONDS)[0]:
            self._check_capacity(request)
        try:
            return ray.get(future)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error

    def run_job(self, job: Job) -> Iterator[EpochResult]:
        request = self.planner.wait_for_request()
        return train_on_ray(job, request, self.driver_node, partial(self._check_capacity, request))

    def run_studies(self, studies: Sequence[Study]) -> None:
        if trial_count := sum(study.pending_trial_count for study in studies):
            self.planner.wait_for_request(trial_count)
            search_on_ray(studies, self.planner, self.driver_node)

    def _check_capacity(self, request: ResourceRequest) -> None:
        self.planner.refresh_nodes()
        self.planner.check_timeout(request)


def create_ray_runner(resources: Resources, marker_path: StoragePath) -> RayRunner:
    """Raise InputError if `resources` can never fit, or a node cannot write beside `marker_path`."""
    planner = CapacityPlanner(resources)
    planner.refresh_nodes()
    planner.check_feasible(planner.plan_request())
    driver_node = DriverNode.get_current(marker_path)
    driver_node.check_output_access()
    return RayRunner(planner, driver_node)

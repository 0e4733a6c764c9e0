"""The interface through which the pipeline executes work."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from raysfda.config.schema import Resources
from raysfda.errors import InputError
from raysfda.execution.local import LocalRunner
from raysfda.execution.ray.connection import connect_to_ray
from raysfda.search.study import Study
from raysfda.storage import StoragePath
from raysfda.training.checkpoints import EpochResult
from raysfda.training.device import reserve_device
from raysfda.training.job import Job


class Runner(Protocol):
    def call_function[T](self, function: Callable[..., T], store_keys: Sequence[str], *args: Any) -> T:
        """Call `function(*args)` in a process that has a reserved device and the stores `store_keys`."""

    def run_job(self, job: Job) -> Iterator[EpochResult]: ...

    def run_studies(self, studies: Sequence[Study]) -> None:
        """Run every pending trial, taking the studies in round-robin order."""


@contextmanager
def open_runner(resources: Resources, marker_path: StoragePath) -> Iterator[Runner]:
    """Yield the runner that `resources` selects, after checking that it can run.

    Args:
        resources: The `resources` keys.
        marker_path: A file in the run directory. Every node must be able to read it and write beside it.
    """
    if not resources.ray:
        if resources.workers > 1:
            raise InputError("Several workers need Ray. Remove resources.ray=false or --workers.")
        with reserve_device(resources.gpus):
            yield LocalRunner()
        return
    with connect_to_ray():
        from raysfda.execution.ray.runner import create_ray_runner  # Ray reads its environment on import.

        yield create_ray_runner(resources, marker_path)

"""The Tune actor that runs trials, one epoch in each step."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from ray import tune

from raysfda.execution.failures import TrialFailure, classify_failure, is_fatal_to_run
from raysfda.execution.ray.nodes import DriverNode
from raysfda.execution.ray.resources import ResourceRequest
from raysfda.execution.ray.train import is_worker_loss, train_on_ray
from raysfda.search.trial import FailureKind
from raysfda.training.checkpoints import EpochResult
from raysfda.training.job import Job, run_job

SPEC_KEY = "spec"
RESULT_KEY = "step_result"


@dataclass(frozen=True, repr=False)
class TrialSpec:
    job: Job
    request: ResourceRequest
    driver_node: DriverNode
    uses_ray_train: bool

    def iterate_epochs(self) -> Generator[EpochResult, None, None]:
        if self.uses_ray_train:
            yield from train_on_ray(self.job, self.request, self.driver_node)
        else:
            with self.driver_node.prepare_worker(self.job.required_stores, self.request):
                yield from run_job(self.job)


@dataclass(frozen=True)
class StepResult:
    """A wrapper, so that Tune neither flattens the value nor keeps statistics on it."""

    value: EpochResult | TrialFailure | Exception  # An exception is fatal to the run.
    requires_new_actor: bool = False


class TrialActor(tune.Trainable):
    """A restarted actor resumes from the job's checkpoints."""

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory | None:
        if SPEC_KEY not in config:  # Tune also calls this with the empty search space.
            return None
        spec: TrialSpec = config[SPEC_KEY]
        # Under Train the actor only forwards results, and a CPU for it could starve its own workers.
        return tune.PlacementGroupFactory([{"memory": 2**20} if spec.uses_ray_train else spec.request.bundle])

    def setup(self, config: dict[str, Any]) -> None:
        self._spec: TrialSpec = config[SPEC_KEY]
        self._epochs = self._spec.iterate_epochs()
        self._is_cuda_unusable = False

    def step(self) -> dict[str, StepResult]:
        if self._is_cuda_unusable:
            raise RuntimeError("The CUDA context is unusable.")  # Tune discards an actor that raises.
        try:
            return {RESULT_KEY: StepResult(next(self._epochs))}
        except Exception as error:
            if is_worker_loss(error):
                raise
            if is_fatal_to_run(error):
                return {RESULT_KEY: StepResult(error)}
            failure = classify_failure(error)
            self._is_cuda_unusable = failure.kind is FailureKind.CUDA_ERROR and not self._spec.uses_ray_train
            return {RESULT_KEY: StepResult(failure, self._is_cuda_unusable)}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        self.setup(new_config)
        return True

    def cleanup(self) -> None:
        self._epochs.close()

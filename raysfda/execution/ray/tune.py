"""Running studies on Ray Tune. Tune schedules, reuses and restarts actors; the studies decide what they run."""

import itertools
import logging
import os
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from raysfda.errors import InputError, RunError
from raysfda.execution.failures import TrialFailure
from raysfda.execution.ray import compat
from raysfda.execution.ray.capacity import POLL_INTERVAL_SECONDS, CapacityPlanner, ResourceDemand
from raysfda.execution.ray.connection import set_environment
from raysfda.execution.ray.nodes import DriverNode
from raysfda.execution.ray.train import MAX_FAILURES
from raysfda.execution.ray.trial_actor import RESULT_KEY, SPEC_KEY, StepResult, TrialActor, TrialSpec
from raysfda.search.study import Study
from raysfda.search.trial import FailureKind, Trial

_TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",  # Tune's snapshots are never read, and grow with the trial count.
    "TUNE_MAX_PENDING_TRIALS_PG": "10000",  # The dispatcher sets the limit.
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1000000000",
    "RAY_AIR_NEW_OUTPUT": "0",  # The new output prints banners even with verbose=0.
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


class TrialDispatcher:
    """Starts as many trials as the live nodes fit, and keeps demand pending for the rest."""

    def __init__(self, studies: Sequence[Study], planner: CapacityPlanner, driver_node: DriverNode) -> None:
        self.active_trials: dict[str, tuple[Study, Trial]] = {}  # By Tune's trial id.
        self.fatal_error: Exception | None = None
        self._studies = studies
        self._planner = planner
        self._driver_node = driver_node
        self._total_trial_count = self.pending_trial_count
        self._max_concurrent = planner.resources.max_concurrent or self._total_trial_count
        self._uses_ray_train = planner.resources.workers > 1 or planner.resources.train_trials
        self._request = planner.plan_request(self._total_trial_count)
        self._demand = ResourceDemand()
        self._study_indices = itertools.count()
        self._next_poll_time = 0.0

    @property
    def pending_trial_count(self) -> int:
        return sum(study.pending_trial_count for study in self._studies)

    def poll_cluster(self) -> None:
        """Plan again from the live nodes, update the demand, and record a timeout as `fatal_error`."""
        if time.monotonic() < self._next_poll_time:
            return
        self._next_poll_time = time.monotonic() + POLL_INTERVAL_SECONDS
        self._planner.refresh_nodes()
        self._request = self._planner.plan_request(self._total_trial_count)
        runnable_count = min(self._max_concurrent, len(self.active_trials) + self.pending_trial_count)
        slot_count = min(runnable_count, self._planner.estimate_max_slots(self._request))
        self._demand.update(self._request, max(0, slot_count - self._get_active_limit()))
        try:
            self._planner.check_timeout(self._request)
        except RunError as error:
            self.fatal_error = error

    def _get_active_limit(self) -> int:
        # With one trial queued, Tune reuses an actor instead of stopping it. Trials under Train do not queue in Tune.
        queued_count = 0 if self._uses_ray_train else 1
        return min(self._max_concurrent, max(1, self._request.count_slots(self._planner.nodes) + queued_count))

    def start_trial(self, tune_trial_id: str) -> TrialSpec | None:
        studies = [study for study in self._studies if study.pending_trial_count]
        if not studies or len(self.active_trials) >= self._get_active_limit():
            return None
        study = studies[next(self._study_indices) % len(studies)]
        if not (trial := study.ask()):
            return None
        self.active_trials[tune_trial_id] = study, trial
        return TrialSpec(study.make_job(trial), self._request, self._driver_node, self._uses_ray_train)

    def close(self) -> None:
        self._demand.close()


class StudySearcher(Searcher):
    def __init__(self, dispatcher: TrialDispatcher) -> None:
        super().__init__()
        self._dispatcher = dispatcher

    def suggest(self, trial_id: str) -> dict[str, TrialSpec] | str | None:
        if not self._dispatcher.pending_trial_count:
            return Searcher.FINISHED
        spec = self._dispatcher.start_trial(trial_id)
        return {SPEC_KEY: spec} if spec else None

    def on_trial_complete(self, trial_id: str, result: dict | None = None, error: bool = False) -> None:
        study, trial = self._dispatcher.active_trials.pop(trial_id)
        if error:
            message = (
                f"The worker of trial {trial.number} exited {MAX_FAILURES + 1} times (max_failures={MAX_FAILURES}). "
                "If it ran out of memory, lower adapt.batch_size."
            )
            TrialFailure(FailureKind.WORKER_EXIT, message).report_to(study, trial)

    def save(self, checkpoint_path: str) -> None:
        raise NotImplementedError  # Tells Tune that there is no state to save.

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its arguments for `Tuner.restore`, which is never used.


class StudyScheduler(FIFOScheduler):
    def __init__(self, dispatcher: TrialDispatcher) -> None:
        super().__init__()
        self._dispatcher = dispatcher

    def on_trial_result(self, tune_controller: Any, tune_trial: Any, result: dict[str, Any]) -> str:
        study, trial = self._dispatcher.active_trials[tune_trial.trial_id]
        step_result: StepResult = result[RESULT_KEY]
        try:
            if isinstance(step_result.value, Exception):
                self._dispatcher.fatal_error = step_result.value
            elif isinstance(step_result.value, TrialFailure):
                step_result.value.report_to(study, trial)
            elif study.report_epoch(trial, step_result.value):
                return self.CONTINUE
        except (OSError, InputError) as error:
            self._dispatcher.fatal_error = error
        if step_result.requires_new_actor:
            compat.disable_restarts(tune_trial)
            return self.CONTINUE  # The next step raises. A stopped actor would be reused.
        return self.STOP

    def __getstate__(self) -> dict[str, Any]:
        return {}


class ClusterMonitor(tune.Stopper):
    """Tune calls `stop_all` in each iteration of its event loop, even while no trial runs."""

    def __init__(self, dispatcher: TrialDispatcher) -> None:
        self._dispatcher = dispatcher

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        self._dispatcher.poll_cluster()
        return self._dispatcher.fatal_error is not None

    def __getstate__(self) -> dict[str, Any]:
        return {}


def search_on_ray(studies: Sequence[Study], planner: CapacityPlanner, driver_node: DriverNode) -> None:
    logging.getLogger("ray.tune").setLevel(logging.DEBUG if os.environ.get("RAYSFDA_DEBUG") else logging.CRITICAL)
    with (
        closing(TrialDispatcher(studies, planner, driver_node)) as dispatcher,
        tempfile.TemporaryDirectory(prefix="raysfda-", ignore_cleanup_errors=True) as storage_path,
        set_environment(_TUNE_ENVIRONMENT),
    ):
        tune.Tuner(
            TrialActor,
            tune_config=tune.TuneConfig(
                search_alg=StudySearcher(dispatcher),
                scheduler=StudyScheduler(dispatcher),
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                storage_path=storage_path,
                verbose=0,
                stop=ClusterMonitor(dispatcher),
                failure_config=tune.FailureConfig(max_failures=MAX_FAILURES),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()
    if dispatcher.fatal_error:
        raise dispatcher.fatal_error

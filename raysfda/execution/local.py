"""The runner that uses the calling process."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from raysfda.errors import RunError
from raysfda.execution.failures import classify_failure, is_fatal_to_run
from raysfda.search.study import Study
from raysfda.search.trial import FailureKind, Trial
from raysfda.training.checkpoints import EpochResult
from raysfda.training.device import disable_malloc_trim
from raysfda.training.job import Job, run_job


class LocalRunner:
    def call_function[T](self, function: Callable[..., T], store_keys: Sequence[str], *args: Any) -> T:
        return function(*args)

    def run_job(self, job: Job) -> Iterator[EpochResult]:
        disable_malloc_trim()
        return run_job(job)

    def run_studies(self, studies: Sequence[Study]) -> None:
        while any(study.pending_trial_count for study in studies):
            for study in studies:
                if trial := study.ask():
                    self._run_trial(study, trial)

    def _run_trial(self, study: Study, trial: Trial) -> None:
        try:
            for result in self.run_job(study.make_job(trial)):
                if not study.report_epoch(trial, result):
                    break
        except Exception as error:
            if is_fatal_to_run(error):
                raise
            failure = classify_failure(error)
            failure.report_to(study, trial)
            if failure.kind is FailureKind.CUDA_ERROR:
                raise RunError(
                    f"Trial {trial.number} failed, and this process cannot use CUDA again: {failure.message}\n"
                    "Run the same command to resume. With resources.ray=true, only the worker is replaced."
                ) from error

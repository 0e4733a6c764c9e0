"""Classification of the exceptions that a trial raises."""

import errno
import logging
from dataclasses import dataclass

import torch

from raysfda.errors import InputError, RunError
from raysfda.search.study import Study
from raysfda.search.trial import FailureKind, Trial, TrialState
from raysfda.training.device import probe_gpu
from raysfda.training.loop import DivergenceError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrialFailure:
    kind: FailureKind
    message: str

    def report_to(self, study: Study, trial: Trial) -> None:
        study.finish_trial(trial, TrialState.FAILED, self.message, self.kind)


class WorkerExitError(RunError):
    """The workers of a job exited more often than the restart limit allows."""


def is_fatal_to_run(error: Exception) -> bool:
    """Return whether `error` comes from the storage or the setup, and would therefore fail every trial."""
    return isinstance(error, InputError) or (isinstance(error, OSError) and error.errno != errno.ENOMEM)


def classify_failure(error: Exception) -> TrialFailure:
    """Describe an error that is not fatal to the run. Call this in the process that raised it."""
    logger.debug("A trial failed", exc_info=error)
    if isinstance(error, DivergenceError):
        return TrialFailure(FailureKind.DIVERGENCE, str(error))
    if isinstance(error, WorkerExitError):
        return TrialFailure(FailureKind.WORKER_EXIT, str(error))
    message = f"{type(error).__name__}: {error}".strip()[:1000]
    if isinstance(error, torch.OutOfMemoryError | MemoryError | OSError):
        return TrialFailure(FailureKind.OUT_OF_MEMORY, message)
    # After a sticky CUDA error, cuDNN and cuBLAS raise plain RuntimeErrors, so the context is probed too.
    if isinstance(error, torch.AcceleratorError) or (torch.cuda.is_initialized() and probe_gpu()):
        return TrialFailure(FailureKind.CUDA_ERROR, message)
    return TrialFailure(FailureKind.EXCEPTION, message)

"""Trials, their candidates, and the schema of trial.json."""

from enum import StrEnum
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, InstanceOf

from raysfda.selection.rejection import RejectionReason
from raysfda.storage import StoragePath
from raysfda.training.checkpoints import CheckpointManager

TRIAL_FILE = "trial.json"
TRIAL_PREFIX = "trial-"
BASELINE_PREFIX = "unadapted-"
_FORMAT_1_REJECTIONS = {
    "": None,
    "collapsed onto too few classes": RejectionReason.COLLAPSE,
    "were not clearly better on this target, whose classes look skewed": RejectionReason.CLASS_IMBALANCE,
    "agreed less with the guide's labels than the source model does": RejectionReason.GUIDE_DISAGREEMENT,
}


class TrialState(StrEnum):
    RUNNING = "running"
    FINISHED = "finished"
    PRUNED = "pruned"
    FAILED = "failed"


class FailureKind(StrEnum):
    DIVERGENCE = "divergence"
    OUT_OF_MEMORY = "out_of_memory"
    CUDA_ERROR = "cuda_error"
    WORKER_EXIT = "worker_exit"
    EXCEPTION = "exception"


class Candidate(BaseModel):
    """The model after one epoch. Selection reads only `score` and `rejection`."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)

    epoch: int
    score: float
    rejection: RejectionReason | None
    metrics: dict[str, float]
    timestamp: float = Field(alias="time")

    @property
    def sort_key(self) -> tuple[bool, float]:
        return self.rejection is None, self.score


class Trial(BaseModel):
    """A sampled trial, or a baseline: an unadapted source model, whose only candidate is epoch 0."""

    directory: InstanceOf[StoragePath] = Field(exclude=True)
    number: int  # Baselines count down from -1, which is the default source model.
    params: dict[str, Any] = Field(default_factory=dict)
    status: TrialState = TrialState.RUNNING
    reason: str = ""
    failure: FailureKind | None = None
    device: str = ""
    candidates: list[Candidate] = Field(default_factory=list)

    @property
    def checkpoints(self) -> CheckpointManager:
        return CheckpointManager(self.directory)

    @property
    def is_baseline(self) -> bool:
        return self.directory.name.startswith(BASELINE_PREFIX)

    @property
    def is_selectable(self) -> bool:
        """A running trial is not, because it may still fail."""
        return self.status in (TrialState.FINISHED, TrialState.PRUNED) and bool(self.candidates)

    @property
    def is_retryable(self) -> bool:
        """Divergence is a result of the parameters, and would repeat."""
        return self.status is TrialState.FAILED and self.failure is not FailureKind.DIVERGENCE

    @property
    def best_candidate(self) -> Candidate:
        """Ties go to the latest epoch."""
        return max(reversed(self.candidates), key=lambda candidate: candidate.sort_key)

    @property
    def sort_key(self) -> tuple[bool, float, int]:
        """Ties go to the lowest number, and so to a baseline."""
        return *self.best_candidate.sort_key, -self.number

    def read_best_predictions(self) -> dict[str, Any]:
        return self.checkpoints.read_predictions(self.best_candidate.epoch)

    def save(self) -> None:
        (self.directory / TRIAL_FILE).write_json(self.model_dump(mode="json"))


def _migrate_trial_file(content: dict[str, Any]) -> dict[str, Any]:
    """The first release stored rejections and failures as sentences."""
    for candidate in content["candidates"]:
        if "doubt" in candidate:
            candidate["rejection"] = _FORMAT_1_REJECTIONS[candidate.pop("doubt")]
    if content["status"] == TrialState.FAILED and "failure" not in content:
        has_diverged = content["reason"].startswith("training diverged")
        content["failure"] = FailureKind.DIVERGENCE if has_diverged else FailureKind.EXCEPTION
    return content


def load_trials(study_directory: StoragePath) -> list[Trial]:
    """Return the baselines and trials of a study, by number."""
    trials = []
    for name in study_directory.list_names():
        path = study_directory / name / TRIAL_FILE
        if name.startswith((TRIAL_PREFIX, BASELINE_PREFIX)) and path.is_file():
            trials.append(Trial(directory=path.parent, **_migrate_trial_file(path.read_json())))
    return sorted(trials, key=lambda trial: trial.number)

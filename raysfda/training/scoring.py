"""Label-free scoring of a job's predictions against the stored reference of its target."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch

from raysfda.guide.graph import Guide
from raysfda.models.predictions import Predictions, read_arrays, write_arrays
from raysfda.selection.guard import compute_guard_metrics
from raysfda.selection.scores import Reference, compute_scores
from raysfda.storage import StoragePath
from raysfda.training.checkpoints import CheckpointManager
from raysfda.training.loop import DivergenceError

_SOURCE_PREDICTIONS_FILE = "first-pass.npz"


@dataclass(frozen=True)
class Scoring:
    """A baseline directory holds one source model's predictions on the target."""

    score_name: str
    baseline_directory: StoragePath  # Of the job's own source model.
    reference_directory: StoragePath  # Of the default source model, so that all variants share one scale.
    guide_path: StoragePath | None

    def read_reference(self, device: torch.device) -> Reference:
        return _read_reference(self.reference_directory, self.guide_path, device)

    def load_reference(self, device: torch.device) -> Reference:
        """Like `read_reference`, but cached for the later trials of a reused worker."""
        timestamp = CheckpointManager(self.reference_directory).read_epoch_results()[0].timestamp
        return _load_reference(self.reference_directory, self.guide_path, device, timestamp)

    def load_source_predictions(self, device: torch.device) -> Predictions:
        if self.baseline_directory == self.reference_directory:
            return self.load_reference(device).source
        return _read_source_predictions(self.baseline_directory, device)

    def compute_metrics(self, predictions: Predictions, reference: Reference) -> dict[str, float]:
        metrics = compute_scores(predictions, reference, self.score_name)
        metrics |= compute_guard_metrics(predictions, reference)
        if not np.isfinite(list(metrics.values())).all():
            raise DivergenceError("training diverged: a score is not finite")
        return metrics


def write_source_predictions(directory: StoragePath, predictions: Predictions) -> None:
    write_arrays(directory / _SOURCE_PREDICTIONS_FILE, predictions.to_arrays())


def _read_source_predictions(directory: StoragePath, device: torch.device) -> Predictions:
    return Predictions.from_arrays(read_arrays(directory / _SOURCE_PREDICTIONS_FILE), device)


def _read_reference(directory: StoragePath, guide_path: StoragePath | None, device: torch.device) -> Reference:
    guide = Guide.from_arrays(read_arrays(guide_path), device) if guide_path else None
    return Reference(_read_source_predictions(directory, device), guide)


@lru_cache(maxsize=2)
def _load_reference(
    directory: StoragePath, guide_path: StoragePath | None, device: torch.device, timestamp: float
) -> Reference:
    """`timestamp` invalidates the cache when a run directory is deleted and created again."""
    return _read_reference(directory, guide_path, device)

"""Supervised training of a source model."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from raysfda.methods.base import Batch, Context, Losses, Method, Objective, SourceSettings
from raysfda.models.classifier import Classifier
from raysfda.models.predictions import Predictions


def split_stratified(labels: Tensor, holdout_fraction: float, seed: int) -> tuple[Tensor, Tensor]:
    """Return training indices and held-out indices. Each class keeps at least one training image.

    Args:
        labels: (N,) class indices. Images with a negative label are excluded from both splits.
        holdout_fraction: The fraction of each class to hold out.
        seed: The seed of the permutation.
    """
    indices = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    indices = indices[labels[indices] >= 0]
    sorted_labels, order = labels[indices].sort(stable=True)
    _, class_sizes = sorted_labels.unique_consecutive(return_counts=True)
    train_indices = []
    holdout_indices = []
    for class_indices in indices[order].split(class_sizes.tolist()):
        holdout_count = min(round(holdout_fraction * len(class_indices)), len(class_indices) - 1)
        train_indices.append(class_indices[holdout_count:])
        holdout_indices.append(class_indices[:holdout_count])
    return torch.cat(train_indices), torch.cat(holdout_indices)


class Supervised(Method):
    Config = SourceSettings
    replayable = True
    needs_predictions = False
    labels: Tensor

    def __init__(self, model: Classifier, config: SourceSettings, context: Context) -> None:
        super().__init__(model, config, context)
        assert context.labels is not None
        self.register_buffer("labels", context.labels, persistent=False)

    @cached_property
    def _split_indices(self) -> tuple[Tensor, Tensor]:
        return split_stratified(self.labels.cpu(), self.config.holdout, self.context.seed)

    def split(self) -> tuple[Tensor, Tensor]:
        return self._split_indices

    def objectives(self) -> list[Objective]:
        return [Objective(self.compute_losses, self.network)]

    def augment_batch(self, batch: Batch) -> Tensor:
        return self.weak(batch)

    def compute_losses(self, batch: Batch) -> Losses:
        logits = self.model(self.augment_batch(batch))
        labels = self.labels[batch.rows]
        loss = F.cross_entropy(logits, labels, label_smoothing=self.config.label_smoothing)
        return {"cross_entropy": loss}

    def measure(self, predictions: Predictions) -> dict[str, float]:
        _, holdout_indices = self.split()
        if not len(holdout_indices):
            return {}
        return {"fit": (predictions.labels == self.labels[holdout_indices]).float().mean().item()}

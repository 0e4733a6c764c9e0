"""SHOT (Liang, Hu and Feng, ICML 2020)."""

import torch.nn.functional as F
from pydantic import NonNegativeFloat

from raysfda.methods.base import Batch, Losses, Method, Objective, TrainSettings
from raysfda.methods.losses import compute_entropy, diversity
from raysfda.methods.pseudo_labels import assign_centroid_labels
from raysfda.models.predictions import Predictions


class ShotSettings(TrainSettings):
    pseudo_label_weight: NonNegativeFloat = 0.3
    """Weight of the cross-entropy on centroid labels."""


class Shot(Method):
    Config = ShotSettings
    replayable = True

    def objectives(self) -> list[Objective]:
        return [Objective(self.compute_losses, self.encoder)]

    def start_epoch(self, predictions: Predictions) -> None:
        self.pseudo_labels = assign_centroid_labels(predictions)

    def compute_losses(self, batch: Batch) -> Losses:
        assert self.pseudo_labels is not None
        logits = self.model(self.weak(batch))
        probs = logits.softmax(1)
        labels = self.pseudo_labels[batch.rows]
        return {
            "entropy": compute_entropy(probs).mean(),
            "diversity": diversity(probs),
            "cross_entropy": self.config.pseudo_label_weight * F.cross_entropy(logits, labels),
        }

"""CoNMix's adaptation (Kumar, Lal, Patil and Chakraborty, WACV 2023)."""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from raysfda.data.augment import apply_rand_augment
from raysfda.methods.base import Batch, Context, Losses, Method, Objective, TrainSettings
from raysfda.methods.losses import compute_consistency_loss, compute_nuclear_norm_loss
from raysfda.methods.pseudo_labels import assign_centroid_labels, refine_pseudo_labels
from raysfda.models.classifier import Classifier
from raysfda.models.predictions import Predictions
from raysfda.settings import UnitInterval


class ConmixSettings(TrainSettings):
    lr: PositiveFloat = 3e-3
    """Initial learning rate."""
    lambda1: NonNegativeFloat = 4.0
    """Weight of the nuclear-norm loss."""
    lambda2: NonNegativeFloat = 0.2
    """Weight of the cross-entropy on pseudo labels."""
    lambda3: NonNegativeFloat = 0.2
    """Weight of the consistency loss."""
    alpha: UnitInterval = 0.9
    """Weight of the current epoch's labels in pseudo-label refinement. 1 disables refinement."""
    exact_nuclear_norm: bool = False
    """Use singular values instead of column norms."""


class Conmix(Method):
    Config = ConmixSettings
    replayable = True
    clusters: Tensor  # (N,) centroid labels of the current epoch.
    target_mean: Tensor  # (K,) mean probabilities of the target.

    def __init__(self, model: Classifier, config: ConmixSettings, context: Context) -> None:
        super().__init__(model, config, context)
        self.register_buffer("clusters", None)
        self.register_buffer("target_mean", None)

    def objectives(self) -> list[Objective]:
        return [Objective(self.compute_losses, self.network)]

    def start_epoch(self, predictions: Predictions) -> None:
        clusters = assign_centroid_labels(predictions)
        if self.pseudo_labels is None:
            self.pseudo_labels = torch.zeros_like(predictions.probs).scatter_(1, clusters[:, None], 1.0)
        else:
            self.pseudo_labels = refine_pseudo_labels(clusters, self.clusters, self.pseudo_labels, self.config.alpha)
        self.clusters = clusters
        self.target_mean = predictions.probs.mean(0)

    def compute_losses(self, batch: Batch) -> Losses:
        assert self.pseudo_labels is not None
        weak_view = self.weak(batch)
        strong_view = apply_rand_augment(self.weak(batch), batch.rng)
        logits = self.model(torch.cat([weak_view, strong_view]))
        probs = logits.softmax(1)
        weak_logits, strong_logits = logits.chunk(2)
        weak_probs = probs[: len(weak_view)]
        nuclear_norm_loss = compute_nuclear_norm_loss(probs, self.config.exact_nuclear_norm)
        cross_entropy = F.cross_entropy(weak_logits, self.pseudo_labels[batch.rows])
        consistency_loss = compute_consistency_loss(strong_logits, weak_probs, self.target_mean)
        return {
            "nuclear_norm": self.config.lambda1 * nuclear_norm_loss,
            "cross_entropy": self.config.lambda2 * cross_entropy,
            "consistency": self.config.lambda3 * consistency_loss,
        }

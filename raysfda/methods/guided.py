"""Guided adaptation: self-training on pseudo labels that a frozen guide refines."""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from raysfda.data.augment import apply_rand_augment
from raysfda.guide.graph import compute_prior_weight
from raysfda.methods.base import Batch, BatchSize, Context, Losses, Method, Objective, TrainSettings
from raysfda.methods.losses import compute_mixup_loss, compute_nuclear_norm_loss
from raysfda.methods.mixup import apply_mixup
from raysfda.models.classifier import Classifier
from raysfda.models.predictions import Predictions

# On an imbalanced target, repeated refinement moves images from present classes to absent ones.
RENEWAL_PRIOR_WEIGHT_LIMIT = 0.5


class GuidedSettings(TrainSettings):
    batch_size: BatchSize = 32
    """Maximum number of images in a step, over all workers."""
    backbone_lr_ratio: PositiveFloat = 0.5
    """Learning rate of the backbone, as a multiple of `lr`."""
    prior_weight: NonNegativeFloat | None = None
    """Weight of the estimated class prior in the pseudo labels. By default it increases with the
    estimated class imbalance."""
    renew: bool = True
    """Recompute the pseudo labels from the model's predictions in each epoch, unless the prior
    weight is 0.5 or more."""
    nuclear_weight: NonNegativeFloat = 0.0
    """Weight of the nuclear-norm loss, which assumes balanced classes."""
    mixup_alpha: NonNegativeFloat = 0.0
    """α of the MixUp weights λ ~ Beta(α, α). 0 disables MixUp."""
    strong: bool = False
    """Train on the strong (RandAugment) view instead of the weak view."""


class Guided(Method):
    Config = GuidedSettings
    replayable = True
    needs_guide = True
    prior_weight: Tensor

    def __init__(self, model: Classifier, config: GuidedSettings, context: Context) -> None:
        super().__init__(model, config, context)
        self.register_buffer("prior_weight", torch.tensor(config.prior_weight or 0.0))

    def objectives(self) -> list[Objective]:
        return [Objective(self.compute_losses, self.network)]

    def start_epoch(self, predictions: Predictions) -> None:
        guide = self.context.guide
        assert guide is not None
        is_first_epoch = self.pseudo_labels is None
        if is_first_epoch and self.config.prior_weight is None:
            self.prior_weight.fill_(compute_prior_weight(guide.estimate_class_fraction(predictions.probs)))
        if is_first_epoch or (self.config.renew and self.prior_weight < RENEWAL_PRIOR_WEIGHT_LIMIT):
            soft_labels = guide.refine_labels(predictions.probs, self.prior_weight.item())
            # Squaring sharpens confident labels and leaves ambiguous ones soft.
            self.pseudo_labels = F.normalize(soft_labels.square_(), p=1, dim=1)

    def compute_losses(self, batch: Batch) -> Losses:
        assert self.pseudo_labels is not None
        view = self.weak(batch)
        if self.config.strong:
            view = apply_rand_augment(view, batch.rng)
        images, weights = apply_mixup(view, self.config.mixup_alpha, batch.rng)
        logits = self.model(images)
        losses = {"cross_entropy": compute_mixup_loss(logits, self.pseudo_labels[batch.rows], weights)}
        if self.config.nuclear_weight:
            nuclear_norm_loss = compute_nuclear_norm_loss(logits.softmax(1))
            losses["nuclear_norm"] = self.config.nuclear_weight * nuclear_norm_loss
        return losses

"""CoNMix's third stage: train one student on the labels of all teachers, with MixUp."""

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from raysfda.methods.base import Batch, Context, Losses, Method, Objective, TrainSettings
from raysfda.methods.losses import compute_mixup_loss
from raysfda.methods.mixup import apply_mixup
from raysfda.models.classifier import Classifier
from raysfda.models.predictions import Predictions


class DistillSettings(TrainSettings):
    min_steps: NonNegativeInt = 0
    """Minimum number of steps of the student, as for `adapt.min_steps`."""
    backbone_lr_ratio: PositiveFloat = 0.3
    """Learning rate of the backbone, as a multiple of `lr`."""
    mixup_alpha: NonNegativeFloat = 1.0
    """α of the MixUp weights λ ~ Beta(α, α). 0 disables MixUp, which gives hard distillation."""
    backbone: str | None = None
    """The student's timm backbone. Defaults to the teachers' backbone; the student of an imported model then
    starts as a copy of it."""
    trials: PositiveInt = 4
    """Number of trials in the student's study, capped by `--trials`."""


class Distill(Method):
    Config = DistillSettings
    replayable = True
    needs_predictions = False
    pseudo_labels: Tensor

    def __init__(self, model: Classifier, config: DistillSettings, context: Context) -> None:
        super().__init__(model, config, context)
        assert context.labels is not None
        self.pseudo_labels = context.labels

    def objectives(self) -> list[Objective]:
        return [Objective(self.compute_losses, self.network)]

    def compute_losses(self, batch: Batch) -> Losses:
        images, weights = apply_mixup(self.weak(batch), self.config.mixup_alpha, batch.rng)
        labels = self.pseudo_labels[batch.rows]
        return {"distillation": compute_mixup_loss(self.model(images), labels, weights)}

    def measure(self, predictions: Predictions) -> dict[str, float]:
        return {"fit": (predictions.labels == self.pseudo_labels).float().mean().item()}

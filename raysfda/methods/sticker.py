"""Sticker's adaptation (Kundu, Bhambri, Kulkarni, Sarkar, Jampani and Babu, ECCV 2022)."""

import math
from functools import partial
from typing import Annotated, Literal, get_args

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from raysfda.data.stickers import Intervention, Placement
from raysfda.errors import InputError
from raysfda.methods.bank_method import BankMethod
from raysfda.methods.base import Batch, Losses, LrSchedule, Objective, TrainSettings
from raysfda.methods.losses import compute_neighborhood_entropy, compute_subsidiary_loss, diversity
from raysfda.methods.sticker_source import (
    Scale,
    ScaleRange,
    StickerGoal,
    StickerHead,
    StickerSourceSettings,
    get_subsidiary_head,
)
from raysfda.models.classifier import Classifier
from raysfda.settings import Settings, UnitInterval

SCALE_HALF_WIDTH = 0.15  # The half-width of the paper's ranges, such as [0.1, 0.4].

LossName = Literal["self_training", "diversity", "subsidiary"]


class TargetInterventionSettings(Settings):
    scale: Scale | ScaleRange = 0.25
    """The sticker's side, as a fraction of the image's side: a range, or the midpoint of a range
    with a half-width of up to 0.15."""
    mixup_ratio: UnitInterval = 0.4
    """The image's weight in sticker pixels."""
    fraction: UnitInterval = 0.5
    """Fraction of each batch that gets a sticker. The subsidiary loss raises it to two images."""
    keep_clean: bool = False
    """Append the stickered images to the batch instead of replacing their originals."""
    location: Placement | None = None
    """Sticker location: anywhere, centre or off_centre. Defaults to the source model's value."""

    @property
    def scale_range(self) -> tuple[float, float]:
        if isinstance(self.scale, tuple):
            return self.scale
        half_width = min(SCALE_HALF_WIDTH, 0.6 * self.scale, 1 - self.scale)
        return self.scale - half_width, self.scale + half_width


class StickerSettings(TrainSettings):
    lr: PositiveFloat = 3e-3
    """Initial learning rate."""
    lr_schedule: LrSchedule = "constant"
    """Learning-rate schedule: inverse, cosine or constant."""
    last_stage_lr_ratio: PositiveFloat | None = 1.0
    """Learning rate of the last backbone stage, as a multiple of `lr`. null uses `backbone_lr_ratio`."""
    sticker: TargetInterventionSettings = TargetInterventionSettings()
    losses: Annotated[tuple[LossName, ...], Field(min_length=1)] = get_args(LossName)
    """Enabled losses: any of self_training, diversity and subsidiary (Table 4 of the supplement)."""
    subsidiary_weight: PositiveFloat = 0.1
    """Weight of the subsidiary loss."""
    train_classifier: bool = True
    """Train the goal classifier with the self-training and diversity losses."""
    goal_loss: Literal["entropy", "nrc"] = "nrc"
    """The self-training loss: `nrc` for NRC's attraction, or `entropy` for the supplement's
    neighborhood entropy."""
    optimiser: Literal["round_robin", "sgd"] = "sgd"
    """`sgd`: one SGD optimizer on the sum of the losses. `round_robin`: one Adam optimizer for each
    loss, on alternating batches."""
    temperature: PositiveFloat = 0.05
    """Temperature of the neighborhood entropy."""
    neighbours: PositiveInt = 3
    """K and M, the neighbor counts of the `nrc` goal loss."""


class Sticker(BankMethod):
    Config = StickerSettings
    SourceConfig = StickerSourceSettings
    source_phases = (StickerGoal, StickerHead)
    replayable = True

    @classmethod
    def check(cls, model: Classifier, config: StickerSettings) -> None:
        if model.spec.subsidiary is None:
            raise InputError(
                "Sticker requires a source model with a subsidiary head, and this model has none. "
                "Train one with `raysfda train-source sticker`, or use another recipe: "
                "guided, conmix, shot, nrc or aad."
            )

    def objectives(self) -> list[Objective]:
        if self.config.optimiser == "sgd":
            return [self._create_objective(self.config.losses, "sgd")]
        return [self._create_objective((name,), "adam") for name in self.config.losses]

    def compute_losses(self, batch: Batch, loss_names: tuple[LossName, ...]) -> Losses:
        settings = self.config.sticker
        images = self.weak(batch)
        stickered_count = math.ceil(settings.fraction * len(images))
        if "subsidiary" in loss_names:
            stickered_count = max(2, stickered_count)  # The head has batch normalization.
        indices = batch.rows
        losses = {}
        if stickered_count:
            stickered_images, labels = self._create_intervention()(images[:stickered_count], batch.rng)
            if "subsidiary" in loss_names:
                task_logits = get_subsidiary_head(self.model)(self.model, stickered_images)
                losses["subsidiary"] = self.config.subsidiary_weight * compute_subsidiary_loss(task_logits, labels)
            if settings.keep_clean:
                images = torch.cat([images, stickered_images])
                indices = torch.cat([indices, indices[:stickered_count]])
            else:
                images = torch.cat([stickered_images, images[stickered_count:]])
        if loss_names == ("subsidiary",):
            return losses
        features, probs = self.predict_and_update_bank(images, batch.rows)
        if "self_training" in loss_names:
            losses["self_training"] = self._compute_goal_loss(features, probs, indices)
        if "diversity" in loss_names:
            losses["diversity"] = diversity(probs)
        return losses

    def _create_objective(self, loss_names: tuple[LossName, ...], optimizer_name: Literal["sgd", "adam"]) -> Objective:
        if loss_names == ("subsidiary",):
            modules = [self.model.backbone]
        else:
            modules = self.network if self.config.train_classifier else self.encoder
        if "subsidiary" in loss_names:
            modules.append(get_subsidiary_head(self.model))
        return Objective(partial(self.compute_losses, loss_names=loss_names), modules, optimizer_name)

    def _compute_goal_loss(self, features: Tensor, probs: Tensor, indices: Tensor) -> Tensor:
        config = self.config
        if config.goal_loss == "nrc":
            return self.bank.compute_nrc_loss(probs, indices, config.neighbours, config.neighbours)
        return compute_neighborhood_entropy(features, self.bank.features, indices, config.temperature)

    def _create_intervention(self) -> Intervention:
        source_settings = self.model.spec.subsidiary
        assert source_settings is not None
        settings = self.config.sticker
        head = get_subsidiary_head(self.model)
        return Intervention(
            source_settings["tasks"],
            head.glyphs,
            head.textures,
            settings.scale_range,
            (settings.mixup_ratio, settings.mixup_ratio),
            settings.location or source_settings["location"],
        )

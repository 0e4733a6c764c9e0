"""Sticker's two source phases: the goal task, then the subsidiary head."""

from typing import Annotated, cast

import torch
from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt
from torch import Tensor

from raysfda.data.augment import shuffle_patches
from raysfda.data.stickers import LETTERS, Intervention, Placement, Task, draw_glyphs, make_textures
from raysfda.methods.base import Batch, Context, Losses, Method, Objective, SourceSettings
from raysfda.methods.losses import compute_subsidiary_loss
from raysfda.methods.supervised import Supervised
from raysfda.models.backbones import split_stages
from raysfda.models.classifier import Classifier
from raysfda.models.subsidiary import SubsidiaryHead, add_subsidiary
from raysfda.settings import Settings, UnitInterval

# In a batch of only patch-shuffled images, batch normalization removes the statistics that
# identify them, and the head learns to predict the out-of-source class for every input.
OUT_OF_SOURCE_FRACTION = 1 / 8


def _validate_bounds(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("the lower bound must not exceed the upper bound")
    return bounds


def _remove_duplicates(tasks: tuple[Task, ...]) -> tuple[Task, ...]:
    return tuple(dict.fromkeys(tasks))


Scale = Annotated[float, Field(gt=0, le=1)]
ScaleRange = Annotated[tuple[Scale, Scale], AfterValidator(_validate_bounds)]
RatioRange = Annotated[tuple[UnitInterval, UnitInterval], AfterValidator(_validate_bounds)]
Tasks = Annotated[tuple[Task, ...], Field(min_length=1), AfterValidator(_remove_duplicates)]


class SourceInterventionSettings(Settings):
    tasks: Tasks = ("sticker",)
    """Subsidiary tasks: any of sticker, sticker_rotation, sticker_location, image_rotation,
    patch_location and jigsaw."""
    classes: Annotated[int, Field(ge=2, le=len(LETTERS))] = 10
    """Number of sticker classes (letters)."""
    scale: ScaleRange = (0.1, 0.7)
    """Range of the sticker's side, as a fraction of the image's side. It should contain the ranges
    of all trials."""
    mixup_ratio: RatioRange = (0.2, 0.6)
    """Range of the image's weight in sticker pixels. It should contain the values of all trials."""
    location: Placement = "anywhere"
    """Sticker location: anywhere, centre or off_centre."""
    textures: str | None = None
    """A directory of texture images. By default, textures are generated."""


class StickerSourceSettings(SourceSettings):
    sticker: SourceInterventionSettings = SourceInterventionSettings()
    head_epochs: PositiveInt | None = None
    """Number of epochs for the subsidiary head. Defaults to `epochs`."""
    head_lr: PositiveFloat = 1e-3
    """Initial learning rate of Adam for the subsidiary head."""
    out_of_source: bool = True
    """Train the out-of-source class on patch-shuffled images."""


def get_subsidiary_head(model: Classifier) -> SubsidiaryHead:
    return cast(SubsidiaryHead, model.get_submodule("subsidiary"))


def _create_intervention(settings: SourceInterventionSettings, glyphs: Tensor, textures: Tensor) -> Intervention:
    return Intervention(settings.tasks, glyphs, textures, settings.scale, settings.mixup_ratio, settings.location)


class StickerGoal(Supervised):
    """Trains the goal task on batches in which half of the images have a sticker."""

    Config = StickerSourceSettings
    replayable = True
    glyphs: Tensor
    textures: Tensor

    def __init__(self, model: Classifier, config: StickerSourceSettings, context: Context) -> None:
        super().__init__(model, config, context)
        assets = context.assets or self.load_assets(config, context.seed)
        self.register_buffer("glyphs", assets["glyphs"], persistent=False)
        self.register_buffer("textures", assets["textures"], persistent=False)

    @classmethod
    def load_assets(cls, config: StickerSourceSettings, seed: int) -> dict[str, Tensor]:
        return {
            "glyphs": draw_glyphs(config.sticker.classes),
            "textures": make_textures(config.sticker.textures, seed),
        }

    def augment_batch(self, batch: Batch) -> Tensor:
        first_half, second_half = self.weak(batch).tensor_split(2)
        intervention = _create_intervention(self.config.sticker, self.glyphs, self.textures)
        stickered_images, _ = intervention(second_half, batch.rng)
        return torch.cat([first_half, stickered_images])


class StickerHead(Method):
    """Adds a subsidiary head to the model, and trains only that head."""

    Config = StickerSourceSettings
    replayable = True
    needs_predictions = False
    load_assets = StickerGoal.load_assets

    def __init__(self, model: Classifier, config: StickerSourceSettings, context: Context) -> None:
        schedule = {"epochs": config.head_epochs or config.epochs, "lr": config.head_lr}
        super().__init__(model, config.model_copy(update=schedule), context)
        assets = context.assets or self.load_assets(config, context.seed)
        intervention = _create_intervention(config.sticker, assets["glyphs"], assets["textures"])
        head_settings = config.sticker.model_dump(mode="json", exclude={"textures"})
        head = add_subsidiary(model, head_settings | {"class_counts": intervention.class_counts})
        head.glyphs = assets["glyphs"]
        head.textures = assets["textures"]

    @classmethod
    def check(cls, model: Classifier, config: StickerSourceSettings) -> None:
        split_stages(model)

    def split(self) -> tuple[Tensor, Tensor]:
        return torch.arange(self.context.size), torch.arange(0)

    def objectives(self) -> list[Objective]:
        modules = [get_subsidiary_head(self.model)]
        objectives = [Objective(self.compute_in_source_losses, modules, "adam")]
        if self.config.out_of_source:
            objectives.append(Objective(self.compute_out_of_source_losses, modules, "adam"))
        return objectives

    def compute_in_source_losses(self, batch: Batch) -> Losses:
        task_logits, labels = self._predict_subsidiary_tasks(self.weak(batch), batch)
        return {"subsidiary": compute_subsidiary_loss(task_logits, labels)}

    def compute_out_of_source_losses(self, batch: Batch) -> Losses:
        images = self.weak(batch)
        shuffled_count = max(1, int(OUT_OF_SOURCE_FRACTION * len(images)))
        images[:shuffled_count] = shuffle_patches(images[:shuffled_count], batch.rng)
        task_logits, labels = self._predict_subsidiary_tasks(images, batch)
        for task_index, logits in enumerate(task_logits):
            labels[:shuffled_count, task_index] = logits.shape[1] - 1
        return {"out_of_source": compute_subsidiary_loss(task_logits, labels)}

    def _predict_subsidiary_tasks(self, images: Tensor, batch: Batch) -> tuple[tuple[Tensor, ...], Tensor]:
        """Apply the intervention to `images`. Return each task's logits and the (B, T) labels."""
        head = get_subsidiary_head(self.model)
        intervention = _create_intervention(self.config.sticker, head.glyphs, head.textures)
        stickered_images, labels = intervention(images, batch.rng)
        return head(self.model, stickered_images), labels

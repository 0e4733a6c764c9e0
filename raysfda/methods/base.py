"""The interface between a method and the training loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Generator, Tensor, nn

from raysfda.data.augment import apply_weak_augmentation
from raysfda.guide.graph import Guide
from raysfda.models.backbones import split_stages
from raysfda.models.classifier import Classifier
from raysfda.models.predictions import Predictions
from raysfda.settings import Settings, UnitInterval

Losses = dict[str, Tensor]
BatchSize = Annotated[int, Field(ge=2)]
LrSchedule = Literal["inverse", "cosine", "constant"]


class TrainSettings(Settings):
    epochs: PositiveInt = 15
    """Number of epochs."""
    min_steps: NonNegativeInt = 400
    """Minimum number of steps in all epochs together. If one pass over the images in each epoch
    gives fewer, each epoch repeats images."""
    lr: PositiveFloat = 1e-2
    """Initial learning rate."""
    lr_schedule: LrSchedule = "inverse"
    """Multiplier of all learning rates at progress t: `inverse` is (1 + 10t)^-0.75, `cosine` is
    (1 + cos πt)/2, and `constant` is 1."""
    batch_size: BatchSize = 64
    """Maximum number of images in a step, over all workers. All batches have the same size."""
    backbone_lr_ratio: PositiveFloat = 0.1
    """Learning rate of the backbone, as a multiple of `lr`."""
    last_stage_lr_ratio: PositiveFloat | None = None
    """Learning rate of the last of the backbone's four stages, as a multiple of `lr`. Defaults to
    `backbone_lr_ratio`."""
    weight_decay: NonNegativeFloat = 1e-3
    """Weight decay of SGD."""


class SourceSettings(TrainSettings):
    epochs: PositiveInt = 20
    """Number of epochs."""
    min_steps: NonNegativeInt = 0
    """Minimum number of steps in each source phase, as for `adapt.min_steps`."""
    label_smoothing: UnitInterval = 0.1
    """Label smoothing of the cross-entropy."""
    holdout: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """Fraction of each class that is held out to select the epoch. 0 selects the last epoch."""


@dataclass(frozen=True)
class Context:
    """The inputs of a method other than its images. It never holds a target's true labels.

    Attributes:
        size: N, the number of images.
        seed: The seed of the run.
        flip: Whether the weak view includes a random horizontal flip.
        labels: (N,) class indices: a source's labels, or the teachers' labels for a student.
        guide: The guide, if the method sets `needs_guide`.
        assets: The result of `Method.load_assets`.
    """

    size: int
    seed: int
    flip: bool = True
    labels: Tensor | None = None
    guide: Guide | None = None
    assets: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Batch:
    """The inputs of one step.

    Attributes:
        images: (B, side, side, 3) uint8 images, before cropping.
        rows: (B,) row index of each image in predictions and memory banks.
        rng: A CPU generator seeded by the step index, so that a resumed run is reproducible.
        progress: t, the completed fraction of training.
    """

    images: Tensor
    rows: Tensor
    rng: Generator
    progress: float


@dataclass(frozen=True)
class Objective:
    """A sum of loss terms, and the modules that one optimizer updates to minimize it.

    Attributes:
        losses: Computes the weighted terms of a batch, by name.
        trains: The modules to update.
        optimiser: The optimizer type.
    """

    losses: Callable[[Batch], Losses]
    trains: Sequence[nn.Module]
    optimiser: Literal["sgd", "adam"] = "sgd"


class Method(nn.Module):
    """The base class of methods. The loop calls `objectives` once, and then in each epoch:

    1. calls `start_epoch` with the latest predictions;
    2. assigns batches to the objectives in round-robin order. Modules that the active objective
       does not train are frozen and in eval mode;
    3. runs a prediction pass and calls `measure`.

    Keep state in buffers, so that checkpoints include it. Buffer shapes may change.

    Attributes:
        Config: The schema of the recipe's `adapt` keys.
        SourceConfig: The schema of the recipe's `source` keys.
        source_phases: The methods that train the source model, in order. By default, `Supervised`.
        needs_guide: Whether `context.guide` is required.
        needs_predictions: False skips `start_epoch` and the prediction pass before the first epoch.
        replayable: Whether the first backbone pass of each objective has the same shape and mode
            in every step, so that it can be a CUDA graph. Subclasses do not inherit it.
        pseudo_labels: Optional (N,) or (N, K) labels, which are stored to report their accuracy.
    """

    Config: ClassVar[type[TrainSettings]] = TrainSettings
    SourceConfig: ClassVar[type[SourceSettings]] = SourceSettings
    source_phases: ClassVar[tuple[type["Method"], ...]] = ()
    needs_guide: ClassVar[bool] = False
    needs_predictions: ClassVar[bool] = True
    replayable: ClassVar[bool] = False
    pseudo_labels: Tensor | None

    def __init__(self, model: Classifier, config: Any, context: Context) -> None:
        super().__init__()
        self.model = model
        self.config = config
        self.context = context
        self.register_buffer("pseudo_labels", None)

    @classmethod
    def check(cls, model: Classifier, config: Any) -> None:
        """Raise InputError if the method cannot start from `model`. Runs before any training."""
        if config.last_stage_lr_ratio is not None:
            split_stages(model)

    @classmethod
    def load_assets(cls, config: Any, seed: int) -> dict[str, Tensor]:
        """Read the files that `config` names, on the driver. Workers receive `Context.assets`."""
        return {}

    def objectives(self) -> list[Objective]:
        """Return the objectives, each of which gets its own optimizer."""
        raise NotImplementedError

    def start_epoch(self, predictions: Predictions) -> None:
        """Update per-epoch state, such as pseudo labels, from the current model's `predictions`."""

    def split(self) -> tuple[Tensor, Tensor]:
        """Return the row indices to train on and the row indices to predict."""
        indices = torch.arange(self.context.size)
        return indices, indices

    def measure(self, predictions: Predictions) -> dict[str, float]:
        """Return epoch metrics. Source phases and students select the epoch with the highest `fit`."""
        return {}

    def weak(self, batch: Batch) -> Tensor:
        """Return the weak view of `batch`: a random crop and an optional flip of each image."""
        image_size = self.model.spec.image_size
        return apply_weak_augmentation(batch.images, image_size, batch.rng, self.context.flip)

    @property
    def encoder(self) -> list[nn.Module]:
        """The backbone and the bottleneck."""
        return [self.model.backbone, self.model.bottleneck]

    @property
    def network(self) -> list[nn.Module]:
        """The backbone, the bottleneck and the classifier."""
        return [*self.encoder, self.model.classifier]

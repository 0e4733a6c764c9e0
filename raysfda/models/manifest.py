"""The schema of a model directory's manifest.json. Field names and their order are the format."""

from dataclasses import asdict
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

from raysfda.models.classifier import ModelSpec

FORMAT_VERSION = 1


def _omit_if_unused(default: Any) -> Any:
    """Return a field that is written only by the models that use it, so that earlier releases read the others."""
    return Field(default, exclude_if=lambda value: value == default)


class ManifestHeader(BaseModel):
    """The field that every format version has."""

    format: int


class StoredPreprocessing(BaseModel):
    model_config = ConfigDict(extra="forbid")

    image_size: int
    resize: int
    resize_mode: str = "squash"
    interpolation: str = "bilinear"
    reduced_jpeg: bool = True
    floor_crop: bool = _omit_if_unused(False)
    input_size: tuple[int, int] | None = _omit_if_unused(None)
    scale_size: tuple[int, int] | None = _omit_if_unused(None)


class HeadLayer(BaseModel):
    name: str  # In the Sequential. An empty name means that this layer is the whole head.
    type: str  # A key of `classifier.HEAD_LAYERS`.
    args: dict[str, Any]


class Structure(BaseModel):
    """How an imported network differs from its architecture, and where its backbone ends."""

    model_config = ConfigDict(extra="forbid")

    output_layers: list[str]  # The final linear layers. The logits of several are averaged.
    output_count: int  # 1 for a sigmoid logit, otherwise the number of classes.
    has_bias: bool
    is_bgr: bool = False
    grayscale_layer: str | None = None  # A first convolution that was changed to one input channel.
    head_module: str | None = None  # The module that `head_layers` replace.
    head_layers: list[HeadLayer] = []


class Manifest(ManifestHeader):
    """The SHA-256 of the weights file, followed by the fields of `ModelSpec`."""

    model_config = ConfigDict(extra="forbid")

    sha256: str
    backbone: str
    classes: list[str]
    mean: list[float | int]  # Some timm configs have integers, which must not become floats.
    std: list[float | int]
    preprocessing: StoredPreprocessing
    width: int
    bottleneck: int = 256
    backbone_args: dict[str, Any] = {}
    subsidiary: dict[str, Any] | None = None
    structure: Structure | None = _omit_if_unused(None)
    template_size: int = _omit_if_unused(0)

    @classmethod
    def from_spec(cls, spec: ModelSpec, sha256: str) -> Self:
        return cls(format=FORMAT_VERSION, sha256=sha256, **asdict(spec))

    def to_spec(self) -> ModelSpec:
        return ModelSpec(**self.model_dump(exclude={"format", "sha256"}))

"""The options of `raysfda import-model`, and their combination with what a model's own files state."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, field_validator
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers import to_2tuple

from raysfda.data.classes import check_classes
from raysfda.data.pixels import Preprocessing, get_default_preprocessing
from raysfda.errors import InputError
from raysfda.models.backbones import ImageSize
from raysfda.settings import Settings, UnitInterval

_FALLBACKS = {
    "image_size": 224,
    "interpolation": "bilinear",
    "mean": IMAGENET_DEFAULT_MEAN,
    "std": IMAGENET_DEFAULT_STD,
}

log = logging.getLogger(__name__)


class ImageSettings(Settings):
    """The model's original preprocessing. Unset fields take the values in its files, or the format's defaults."""

    image_size: ImageSize | tuple[ImageSize, ImageSize] | None = None
    resize: Annotated[int, Field(le=4096)] | None = None
    resize_mode: Literal["shorter", "squash"] | None = None
    interpolation: Literal["bilinear", "bicubic", "nearest", "lanczos"] | None = None
    mean: tuple[UnitInterval, UnitInterval, UnitInterval] | None = None
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None

    @field_validator("image_size", mode="before")
    @classmethod
    def _parse_height_and_width(cls, value: Any) -> Any:
        return value.split("x") if isinstance(value, str) and "x" in value else value

    @field_validator("mean", "std", mode="before")
    @classmethod
    def _repeat_single_channel(cls, value: Any) -> Any:
        return list(value) * 3 if isinstance(value, list | tuple) and len(value) == 1 else value


class ImportSettings(ImageSettings):
    """See `api.import_model`."""

    classes: list[str] | None = None
    backbone: str | None = None
    backbone_args: dict[str, Any] = Field(default_factory=dict)
    head: str | None = None
    weights_key: str | None = None
    ignore_keys: list[str] = Field(default_factory=list)
    trust_code: bool = False


def resolve_classes(settings: ImportSettings, stored_classes: Sequence[str] | None, output_count: int) -> list[str]:
    """Return `settings.classes`, or else the `stored_classes` of the model's files."""
    classes = stored_classes if settings.classes is None else settings.classes
    class_count = max(output_count, 2)
    if classes is None:
        raise InputError(
            f"The model does not name its {class_count} classes. Pass them to `raysfda import-model` with --classes."
        )
    origin = "The model's file" if settings.classes is None else "--classes"
    if len(classes) != class_count:
        remedy = "one class for each output" if output_count > 1 else "the negative class, then the positive one"
        raise InputError(
            f"The model has {output_count} outputs. {origin} names {len(classes)} classes. List {remedy} in --classes."
        )
    check_classes(classes, origin)
    if output_count == 1:
        log.info(f"The model has one logit. Its sigmoid is taken as the probability of {classes[1]!r}.")
    return list(classes)


def resolve_image_fields(settings: ImportSettings, defaults: dict[str, Any], channel_count: int) -> dict[str, Any]:
    """Return the `mean`, `std` and `preprocessing` of a `ModelSpec`.

    Args:
        settings: The user's values, which take precedence.
        defaults: Values for the fields of `ImageSettings`, and optionally `crop_fraction` and `floor_crop`.
        channel_count: The network's number of input channels, 1 or 3.
    """
    values = _FALLBACKS | defaults | settings.model_dump(include=set(ImageSettings.model_fields), exclude_none=True)
    height, width = to_2tuple(values["image_size"])
    values.setdefault("resize_mode", "shorter" if height == width or settings.resize else "squash")
    fields: dict[str, Any] = {name: list(values[name]) for name in ("mean", "std")}
    for name, channel_values in fields.items():
        if channel_count == 1 and len(set(getattr(settings, name) or ())) > 1:
            raise InputError(f"The model takes one input channel, so --{name} takes one value.")
        if len(channel_values) != channel_count:
            fields[name] = [round(fmean(channel_values), 6)] * channel_count
    if values["resize_mode"] not in ("shorter", "squash"):
        raise InputError(f"The model's crop mode {values['resize_mode']!r} is not supported. Pass --resize-mode.")
    return fields | {"preprocessing": _make_preprocessing(values)}


def _make_preprocessing(values: dict[str, Any]) -> dict[str, Any]:
    input_size = to_2tuple(values["image_size"])
    side = max(input_size)
    is_square = min(input_size) == side
    if values.get("resize"):
        scale_size = to_2tuple(values["resize"])
    elif "crop_fraction" in values:
        scale_size = tuple(int(length / values["crop_fraction"] + 1e-9) for length in input_size)
    else:
        scale_size = to_2tuple(get_default_preprocessing(side).resize) if is_square else input_size
    if scale_size[0] < input_size[0] or scale_size[1] < input_size[1]:
        raise InputError(f"--resize must be at least the image size {side}, got {values['resize']}.")
    resize = scale_size[0] if is_square else side
    preprocessing = asdict(Preprocessing(side, resize, values["resize_mode"], values["interpolation"], False))
    if values.get("floor_crop"):
        preprocessing["floor_crop"] = True
    return preprocessing if is_square else preprocessing | {"input_size": input_size, "scale_size": scale_size}

"""The resizing rules that only imported models have: non-square inputs, and transformers' crop offsets.

Logged models include a copy of this file, so it imports nothing from raysfda.
"""

from typing import Any

import numpy as np
from PIL import Image

EXTENDED_FIELDS = frozenset({"floor_crop", "input_size", "scale_size"})
_MAX_ASPECT_RATIO = 16


def resize_to_square(image: Image.Image, settings: dict[str, Any]) -> np.ndarray:
    """Return a (resize, resize, 3) square that contains exactly the pixels of the original loader.

    With `input_size`, the crop's rows or columns are repeated to fill the square, and the model drops them again.
    Otherwise the crop is at the center.

    Args:
        image: An RGB image.
        settings: A model's `spec.preprocessing`.
    """
    side = settings["resize"]
    input_size = settings.get("input_size")
    crop_size = input_size or (settings["image_size"],) * 2
    size = settings.get("scale_size") or (side, side)
    if settings["resize_mode"] == "shorter":
        image = _limit_aspect_ratio(image)
        size = _get_covering_size((image.height, image.width), size)
    pixels = np.asarray(image.resize((size[1], size[0]), Image.Resampling[settings["interpolation"].upper()]))
    for axis, (length, crop_length) in enumerate(zip(size, crop_size, strict=True)):
        offset = (length - crop_length) // 2 if settings.get("floor_crop") else round((length - crop_length) / 2)
        if input_size:
            indices = np.arange(side) * crop_length // side
        else:
            indices = np.arange(side) - round((side - crop_length) / 2)
        pixels = pixels.take(offset + indices, axis=axis, mode="clip")
    return pixels


def _get_covering_size(size: tuple[int, int], minimum: tuple[int, int]) -> list[int]:
    """Scale `size` to cover `minimum`, rounding as torchvision does for a square and as timm does otherwise."""
    if minimum[0] == minimum[1]:
        return [int(minimum[0] * length / min(size)) for length in size]
    ratio = min(size[0] / minimum[0], size[1] / minimum[1])
    return [round(length / ratio) for length in size]


def _limit_aspect_ratio(image: Image.Image) -> Image.Image:
    """Crop the ends of a very long image, since resizing all of it could allocate gigabytes."""
    left, top = (max(0, length - _MAX_ASPECT_RATIO * min(image.size)) // 2 for length in image.size)
    return image.crop((left, top, image.width - left, image.height - top))

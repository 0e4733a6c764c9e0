"""Conversion of a model's stored preprocessing settings to a decoder."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from raysfda.data.pixels import Preprocessing, decode_image
from raysfda.models.resizing import EXTENDED_FIELDS, resize_to_square


@dataclass(frozen=True)
class ExtendedPreprocessing(Preprocessing):
    """Reproduces the loaders of imported models that `Preprocessing` cannot.

    Args:
        floor_crop: Whether the crop's offsets are rounded down, as in transformers.
        input_size: The height and width of a non-square input.
        scale_size: The height and width that such an input is cropped from.
    """

    floor_crop: bool = False
    input_size: tuple[int, int] | None = None
    scale_size: tuple[int, int] | None = None

    def decode(self, data: bytes) -> np.ndarray:
        return resize_to_square(decode_image(data).image, asdict(self))


def make_preprocessing(settings: dict[str, Any]) -> Preprocessing:
    return ExtendedPreprocessing(**settings) if EXTENDED_FIELDS & settings.keys() else Preprocessing(**settings)

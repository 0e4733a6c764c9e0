"""Translation of a transformers image processor to raysfda's preprocessing.

Each processor class interprets its settings differently, so this measures its output on probe images.
"""

import io
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
from PIL import Image

from raysfda.models.preprocessing import make_preprocessing

_PROBE_SIZES = ((301, 203), (190, 263), (215, 200), (200, 217))  # Their crop offsets cover each case of rounding.
_MAX_MEAN_ERROR = 0.5  # In 8-bit levels. Pillow and torchvision round differently when they resize.
_INTERPOLATIONS = ("bilinear", "bicubic", "nearest", "lanczos")


def _run_processor(processor: Any, image: Image.Image, channel_count: int) -> np.ndarray:
    """Return the (H, W, C) input that the network receives."""
    image = image.convert("L") if channel_count == 1 else image
    return processor(images=image, return_tensors="pt")["pixel_values"][0].permute(1, 2, 0).double().numpy()


def measure_normalization(processor: Any, channel_count: int) -> dict[str, Any]:
    """Return the processor's `image_size`, `mean`, `std` and `is_bgr`."""
    black, white, red = (
        _run_processor(processor, Image.new("RGB", _PROBE_SIZES[0], color), channel_count)
        for color in ("black", "white", "red")
    )
    center = (black.shape[0] // 2, black.shape[1] // 2)
    std = 1 / (white - black)[center]
    return {
        "image_size": black.shape[:2],
        "mean": [float(f"{value:.6g}") + 0.0 for value in -black[center] * std],
        "std": [float(f"{value:.6g}") for value in std],
        "is_bgr": bool(((red - black)[center] * std).argmax() == 2),
    }


def match_resizing(processor: Any, normalization: dict[str, Any]) -> dict[str, Any] | None:
    """Return the resizing that reproduces `processor`, as defaults for `resolve_image_fields`, or None."""
    channel_count = len(normalization["mean"])
    rng = np.random.default_rng(0)
    probes = []
    for size in _PROBE_SIZES:
        noise = Image.fromarray(rng.integers(48, 208, (size[1] // 3, size[0] // 3), dtype=np.uint8))
        image = noise.resize(size, Image.Resampling.NEAREST).convert("RGB")
        file = io.BytesIO()
        image.save(file, "BMP")
        output = _run_processor(processor, image, channel_count)
        probes.append((file.getvalue(), 255 * (output * normalization["std"] + normalization["mean"])))
    if any(expected.shape[:2] != normalization["image_size"] for _, expected in probes):
        return None
    best = min(
        _iterate_candidates(processor, normalization["image_size"]), key=lambda item: _compute_error(item, probes)
    )
    if _compute_error(best, probes) > _MAX_MEAN_ERROR:
        return None
    defaults = {name: best[name] for name in ("resize_mode", "interpolation")}
    return defaults | {"crop_fraction": best["image_size"] / best["resize"], "floor_crop": "floor_crop" in best}


def _iterate_candidates(processor: Any, input_size: tuple[int, int]) -> Iterator[dict[str, Any]]:
    """Yield values of `spec.preprocessing`."""
    side = max(input_size)
    base = {"image_size": side, "reduced_jpeg": False}
    if input_size[0] != input_size[1]:
        for name in _INTERPOLATIONS:
            sizes = {"resize": side, "input_size": input_size, "scale_size": input_size}
            yield base | sizes | {"resize_mode": "squash", "interpolation": name}
        return
    config = processor.to_dict()
    crop_fraction = config.get("data_config", config).get("crop_pct") or 224 / 256
    lengths = {side, *filter(None, dict(config.get("size") or {}).values())}
    lengths |= {int(length / crop_fraction) for length in lengths}
    roundings: list[dict[str, bool]] = [{"floor_crop": True}, {}]
    for resize, mode, name, rounding in product(sorted(lengths), ("squash", "shorter"), _INTERPOLATIONS, roundings):
        if resize >= side:
            yield base | {"resize": resize, "resize_mode": mode, "interpolation": name} | rounding


def _compute_error(candidate: dict[str, Any], probes: list[tuple[bytes, np.ndarray]]) -> float:
    """Return the largest mean difference on a probe. It stops at the first that exceeds the limit."""
    preprocessing = make_preprocessing(candidate)
    error = 0.0
    for data, expected in probes:
        actual = preprocessing.crop_center(preprocessing.decode(data))[..., 0]
        rows, columns = (np.arange(len(actual)) * length // len(actual) for length in expected.shape[:2])
        error = max(error, float(np.abs(actual - expected[rows][:, columns, 0]).mean()))
        if error > _MAX_MEAN_ERROR:
            break
    return error

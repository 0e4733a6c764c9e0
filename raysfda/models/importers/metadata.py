"""The settings that training scripts store in a checkpoint next to the weights."""

import argparse
import logging
from typing import Any

from torch import nn

from raysfda.errors import InputError
from raysfda.models.checkpoints import Checkpoint
from raysfda.models.importers.settings import ImageSettings
from raysfda.settings import validate_settings

_SECTIONS = ("args", "hyper_parameters", "config")
_SIZE_NAMES = ("input_size", "img_size", "image_size")
_CLASS_NAMES = ("class_to_idx", "class_names", "classes")

log = logging.getLogger(__name__)


def read_metadata(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the entries of the checkpoint's top level and of its sections of settings, merged."""
    metadata = dict(checkpoint.content)
    for name in _SECTIONS:
        section = checkpoint.content.get(name)
        section = vars(section) if isinstance(section, argparse.Namespace) else section
        if isinstance(section, dict):
            metadata = section | metadata
    if checkpoint.input_shape:
        metadata["input_size"] = checkpoint.input_shape
    if isinstance(checkpoint.network, nn.Module) and hasattr(checkpoint.network, "pretrained_cfg"):
        metadata["arch"] = dict(checkpoint.network.pretrained_cfg).get("architecture")  # type: ignore[arg-type]
    return metadata


def is_from_timm_script(metadata: dict[str, Any]) -> bool:
    return {"arch", "crop_pct", "gp"} <= metadata.keys()


def get_stored_backbone(metadata: dict[str, Any]) -> str | None:
    """Return the architecture's name. A file must not be able to name a function to call."""
    name = metadata["model"] if is_from_timm_script(metadata) and "model" in metadata else metadata.get("arch")
    return name if isinstance(name, str) and ":" not in name else None


def get_stored_backbone_args(metadata: dict[str, Any]) -> dict[str, Any]:
    if not is_from_timm_script(metadata):
        return {}
    return (metadata.get("model_kwargs") or {}) | ({"global_pool": metadata["gp"]} if metadata["gp"] else {})


def get_stored_classes(metadata: dict[str, Any]) -> list[str] | None:
    for value in map(metadata.get, _CLASS_NAMES):
        if isinstance(value, dict) and set(map(str, value.values())) == set(map(str, range(len(value)))):
            return [str(name) for name in sorted(value, key=lambda name: int(value[name]))]
        if isinstance(value, list | tuple) and value and all(isinstance(name, str) for name in value):
            return list(value)
    return None


def get_stored_image_settings(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return the valid preprocessing values, in the form of `resolve_image_fields`' defaults."""
    values = {name: metadata.get(name) for name in ("mean", "std", "interpolation")}
    size = next((metadata[name] for name in _SIZE_NAMES if isinstance(metadata.get(name), int | list | tuple)), None)
    if isinstance(size, list | tuple):  # (H, W), (C, H, W) or (H, W, C).
        size = [length for length in size if isinstance(length, int) and length > 4][-2:]
    values["image_size"] = size
    settings = {}
    for name, value in values.items():
        if isinstance(value, int | str | list | tuple) and value:
            try:
                settings[name] = getattr(validate_settings(ImageSettings, {name: value}), name)
            except InputError:
                log.warning(f"The checkpoint's {name} {value!r} is not a valid setting, and is ignored.")
    if isinstance(metadata.get("crop_pct"), float):
        settings["crop_fraction"] = min(1, metadata["crop_pct"])
    if settings:
        log.info(f"The checkpoint states {settings}. Options override these values.")
    return settings

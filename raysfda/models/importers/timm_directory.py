"""The importer of a directory that timm's `save_for_hf` wrote."""

import logging
from pathlib import Path
from typing import Any

import timm
from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_data_config

from raysfda.errors import InputError
from raysfda.models.backbones import LOCAL_PREFIX, get_image_size_args, resolve_architecture
from raysfda.models.classifier import Classifier
from raysfda.models.importers.directories import read_side_files
from raysfda.models.importers.network import LoadedNetwork, convert_network
from raysfda.models.importers.settings import ImportSettings
from raysfda.models.template import Template, WeightsFormat

_FORMATS = {".safetensors": WeightsFormat.SAFETENSORS, ".bin": WeightsFormat.TORCH, ".pth": WeightsFormat.TORCH}

log = logging.getLogger(__name__)


def get_timm_image_defaults(network: Any) -> dict[str, Any]:
    """Return the preprocessing of timm's evaluation transform, in the form of `resolve_image_fields`' defaults."""
    config = resolve_data_config(model=network)
    return {
        "image_size": tuple(config["input_size"][1:]),
        "resize_mode": "shorter" if config["crop_mode"] == "center" else config["crop_mode"],
        "interpolation": config["interpolation"],
        "crop_fraction": min(1, config["crop_pct"]),
        "mean": config["mean"],
        "std": config["std"],
    }


def import_timm_directory(directory: Path, settings: ImportSettings) -> tuple[Classifier, Template]:
    name = f"{LOCAL_PREFIX}{directory}"
    try:
        architecture, args = resolve_architecture(name)
        size_args = get_image_size_args(name, settings.image_size) if settings.image_size else {}
        network = timm.create_model(name, pretrained=True, **size_args)
    except Exception as error:  # timm raises many exception types on malformed files.
        raise InputError(f"Cannot load the timm model in {directory}: {error}") from error
    if not network.num_classes:
        raise InputError(f"The timm model in {directory} is a feature extractor: it has no classifier.")
    image_defaults = get_timm_image_defaults(network)
    args |= get_image_size_args(name, settings.image_size or image_defaults["image_size"])
    loaded = LoadedNetwork(
        network=network,
        name=architecture,
        args=args | {"num_classes": network.num_classes},
        image_defaults=image_defaults,
        classes=None if settings.classes else _get_class_names(network),
    )
    files = [file for file in sorted(directory.iterdir()) if file.suffix in _FORMATS]
    weights_files = [file for file in files if file.stem in ("model", "pytorch_model")] or files
    formats = {file.name: _FORMATS[file.suffix] for file in weights_files}
    return convert_network(loaded, settings), Template(True, formats, read_side_files(directory))


def _get_class_names(network: Any) -> list[str] | None:
    names = network.pretrained_cfg.get("label_names")
    if isinstance(names, dict):
        return [str(names[index]) for index in sorted(names, key=int)]
    if names:
        return list(map(str, names))
    if subset := infer_imagenet_subset(network):
        log.info(f"The model names no classes. As in timm, its {network.num_classes} outputs are taken as {subset}.")
        return list(map(ImageNetInfo(subset).index_to_description, range(network.num_classes)))
    return None

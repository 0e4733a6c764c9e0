"""`raysfda import-model`: selects the importer of an external classifier."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from raysfda.errors import InputError
from raysfda.models.classifier import Classifier, ModelSpec
from raysfda.models.importers.checkpoint_file import import_checkpoint_file
from raysfda.models.importers.directories import (
    CONFIG_FILE,
    MLMODEL_FILE,
    is_external_directory,
    open_local_directory,
    parse_model_path,
)
from raysfda.models.importers.mlflow_directory import import_mlflow_directory
from raysfda.models.importers.settings import ImportSettings
from raysfda.models.importers.shot_files import import_shot_files
from raysfda.models.importers.timm_directory import import_timm_directory
from raysfda.models.importers.transformers_directory import import_transformers_directory
from raysfda.models.template import Template, attach_template

log = logging.getLogger(__name__)


def import_model(sources: Sequence[str], settings: ImportSettings) -> Classifier:
    """Convert an external classifier to a `Classifier` in eval mode, without changing the RNG state.

    Args:
        sources: One weights file, directory or Hub name, or the three files source_F, source_B and source_C.
        settings: What the files do not state, or what overrides them.
    """
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model, template = _run_importer(sources, settings)
    attach_template(model, template)
    log.info(
        f"Imported {model.spec.backbone} with {len(model.spec.classes)} classes. {_describe_input(model.spec)} "
        "If the model was trained with other preprocessing, see `raysfda import-model --help`."
    )
    return model


def _run_importer(sources: Sequence[str], settings: ImportSettings) -> tuple[Classifier, Template]:
    if len(sources) == 3:
        return import_shot_files(list(map(parse_model_path, sources)), settings)
    if len(sources) != 1:
        raise InputError(
            "Expected one weights file, directory or Hub name, or the three files source_F, source_B and "
            f"source_C, got {len(sources)} files."
        )
    (source,) = sources
    if is_external_directory(source):
        with open_local_directory(source) as directory:
            if (directory / MLMODEL_FILE).is_file():
                return import_mlflow_directory(directory, settings)
            config_keys = _read_config_keys(directory / CONFIG_FILE)
            if "model_type" in config_keys:
                return import_transformers_directory(directory, settings)
            if "architecture" in config_keys:
                return import_timm_directory(directory, settings)
    elif not parse_model_path(source).is_directory():
        return import_checkpoint_file(parse_model_path(source), settings)
    raise InputError(
        f"{source} is not a model directory: it has no {MLMODEL_FILE}, and no {CONFIG_FILE} of transformers or timm."
    )


def _read_config_keys(file: Path) -> set[str]:
    try:
        return set(json.loads(file.read_bytes())) if file.is_file() else set()
    except (ValueError, TypeError) as error:
        raise InputError(f"{file} is corrupt: {error}") from error


def _describe_input(spec: ModelSpec) -> str:
    settings = spec.preprocessing
    scale_size = settings.get("scale_size") or (settings["resize"],)
    crop_size = settings.get("input_size") or (settings["image_size"],)
    geometry = (
        f"resized to {'x'.join(map(str, scale_size))} ({settings['resize_mode']}, {settings['interpolation']}), "
        f"cropped to {'x'.join(map(str, crop_size))}"
    )
    color = ", converted to grayscale" if len(spec.mean) == 1 else ""
    return f"Images will be {geometry}{color}, and normalized with mean {spec.mean} and std {spec.std}."

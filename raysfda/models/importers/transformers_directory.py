"""The importer of a directory that a transformers image classifier's `save_pretrained` wrote."""

import json
import logging
from pathlib import Path
from typing import Any

import torch

from raysfda.errors import InputError, format_names
from raysfda.models.classifier import TRANSFORMERS_PREFIX, Classifier
from raysfda.models.importers.directories import CONFIG_FILE, read_side_files
from raysfda.models.importers.image_processor import match_resizing, measure_normalization
from raysfda.models.importers.network import LoadedNetwork, convert_network, find_first_convolution
from raysfda.models.importers.settings import ImportSettings
from raysfda.models.template import Template, WeightsFormat

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_IMAGE_OPTIONS = "--image-size, --resize, --resize-mode, --mean and --std"

log = logging.getLogger(__name__)


def import_transformers_directory(
    directory: Path, settings: ImportSettings, processor_directory: Path | None = None
) -> tuple[Classifier, Template]:
    """Import the model in `directory`. `processor_directory` has its image processor, if that is stored apart."""
    network = _load_network(directory)
    config = network.config
    is_binary = config.num_labels == 1 and config.problem_type != "regression"
    if config.problem_type not in (None, "single_label_classification") and not is_binary:
        raise InputError(f"{directory} has problem_type {config.problem_type!r}. raysfda needs one class per image.")
    classes = [str(config.id2label[index]) for index in sorted(config.id2label)]
    if not settings.classes and classes == [f"LABEL_{index}" for index in range(max(2, len(classes)))]:
        log.warning("The model's classes are LABEL_0, LABEL_1, ... To name them, use `import-model --classes`.")
    channel_count = 1 if find_first_convolution(network)[1] == 1 else 3
    image_defaults = _read_image_defaults(processor_directory or directory, settings, channel_count)
    if isinstance(getattr(config, "image_size", None), int):
        image_defaults.setdefault("image_size", config.image_size)
    args = json.loads(config.to_json_string(use_diff=False))
    loaded = LoadedNetwork(
        network=network,
        name=TRANSFORMERS_PREFIX + config.model_type,
        args={key: value for key, value in args.items() if key not in ("model_type", "_name_or_path")},
        structure={"is_bgr": image_defaults.pop("is_bgr", False)},
        image_defaults=image_defaults,
        classes=classes,
    )
    template = Template(True, {".": WeightsFormat.TRANSFORMERS}, read_side_files(directory))
    return convert_network(loaded, settings), template


def _load_network(directory: Path) -> Any:
    import transformers

    transformers.utils.logging.disable_progress_bar()
    stored_config = json.loads((directory / CONFIG_FILE).read_bytes())
    if "AutoModelForImageClassification" in stored_config.get("auto_map", {}):
        raise InputError(
            f"{directory} defines its architecture in code of its own (auto_map), which raysfda does not run. "
            "Import its weights file with a function that builds it, as in --backbone package.module:function."
        )
    if "quantization_config" in stored_config:
        raise InputError(f"{directory} is quantized, so it cannot be trained. Use the unquantized model.")
    try:
        network, loading_info = transformers.AutoModelForImageClassification.from_pretrained(
            directory, dtype=torch.float32, trust_remote_code=False, use_kernels=False, output_loading_info=True
        )
    except Exception as error:  # transformers raises many exception types on malformed files.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"Cannot load {directory} as a transformers image classifier: {reason}") from error
    if missing_keys := sorted(loading_info["missing_keys"]):
        raise InputError(
            f"{directory} is not a trained image classifier: it has no weights for {format_names(missing_keys, 3)}, "
            "which transformers would initialize at random."
        )
    return network


def _read_image_defaults(directory: Path, settings: ImportSettings, channel_count: int) -> dict[str, Any]:
    from transformers import AutoImageProcessor

    if not any((directory / name).is_file() for name in _PROCESSOR_FILES):
        if settings.mean and settings.std:
            return {}
        raise InputError(
            f"{directory} has no {_PROCESSOR_FILES[0]}. Save the image processor there with save_pretrained, or "
            f"state the preprocessing to `raysfda import-model` with {_IMAGE_OPTIONS}."
        )
    try:
        processor = AutoImageProcessor.from_pretrained(directory, trust_remote_code=False)
        normalization = measure_normalization(processor, channel_count)
        resizing = match_resizing(processor, normalization)
    except Exception as error:  # transformers raises many exception types on malformed settings.
        raise InputError(f"Cannot use the image processor in {directory}: {error}") from error
    if resizing is None and not (settings.image_size and settings.resize_mode):
        raise InputError(
            f"The {type(processor).__name__} in {directory} does not resize and center-crop to a fixed size, so "
            f"raysfda cannot reproduce it. State the nearest preprocessing to `raysfda import-model` with "
            f"{_IMAGE_OPTIONS}."
        )
    return normalization | (resizing or {})

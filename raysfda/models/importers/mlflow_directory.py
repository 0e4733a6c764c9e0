"""The importer of an MLflow model of the transformers or pytorch flavor. It reads the files without MLflow."""

from pathlib import Path

import yaml

from raysfda.errors import InputError, format_names
from raysfda.models.classifier import Classifier
from raysfda.models.importers.checkpoint_file import import_checkpoint_file
from raysfda.models.importers.directories import MLMODEL_FILE
from raysfda.models.importers.settings import ImportSettings
from raysfda.models.importers.transformers_directory import import_transformers_directory
from raysfda.models.template import Template
from raysfda.storage import StoragePath

# These identify the logged model, and the export is another one.
_IDENTITY_FIELDS = ("run_id", "model_id", "model_uuid", "artifact_path", "utc_time_created", "model_size_bytes")


def import_mlflow_directory(directory: Path, settings: ImportSettings) -> tuple[Classifier, Template]:
    try:
        description = yaml.safe_load((directory / MLMODEL_FILE).read_bytes())
        flavors = dict(description["flavors"])
    except (yaml.YAMLError, KeyError, TypeError) as error:
        raise InputError(f"{directory / MLMODEL_FILE} is corrupt: {error}") from error
    if "transformers" in flavors:
        weights_path = directory / "model"
        if not weights_path.is_dir():
            hub_name = flavors["transformers"].get("source_model_name")
            raise InputError(f"This MLflow model has no weights. It refers to {hub_name}, so pass that name instead.")
        processor_directories = [directory / "components" / name for name in ("image_processor", "feature_extractor")]
        processor_directory = next((path for path in processor_directories if path.is_dir()), directory / "processor")
        model, template = import_transformers_directory(weights_path, settings, processor_directory)
        subdirectory = "model"
    elif "pytorch" in flavors:
        subdirectory = "data"
        weights_path = directory / subdirectory / "model.pt2"
        if not weights_path.is_file():
            weights_path = weights_path.with_suffix(".pth")
        model, template = import_checkpoint_file(StoragePath.parse(weights_path), settings)
    else:
        raise InputError(
            f"This MLflow model has the flavors {format_names(flavors)}. raysfda imports 'transformers', 'pytorch' "
            "and its own models. Pass the weights file among its artifacts to `raysfda import-model` instead."
        )
    outer_files = {
        file.relative_to(directory).as_posix(): file.read_bytes()
        for file in directory.rglob("*")
        if file.is_file() and not file.is_relative_to(weights_path)
    }
    retained_fields = {name: value for name, value in description.items() if name not in _IDENTITY_FIELDS}
    outer_files[MLMODEL_FILE] = yaml.safe_dump(retained_fields).encode()
    return model, template.nest(subdirectory, outer_files)

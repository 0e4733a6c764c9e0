"""`raysfda import-model`."""

from collections.abc import Sequence
from contextlib import ExitStack

from raysfda.config.options import PathLike
from raysfda.errors import InputError
from raysfda.models import importing
from raysfda.models.directory import check_directory_empty, has_model, load_model, save_model
from raysfda.models.importers.settings import ImportSettings
from raysfda.pipeline.model_source import fetch_model
from raysfda.storage import StoragePath


def import_model(
    files: Sequence[PathLike], settings: ImportSettings, output_directory: StoragePath, tracking_uri: str | None
) -> None:
    """Write a model directory. A model that already is one, such as a registered teacher, is copied."""
    check_directory_empty(output_directory)
    with ExitStack() as stack:
        sources = [stack.enter_context(fetch_model(file, tracking_uri)).source for file in files]
        if len(sources) != 1 or not has_model(StoragePath.parse(sources[0])):
            model = importing.import_model(sources, settings)
        elif names := list(settings.model_dump(exclude_defaults=True, exclude={"trust_code"})):
            raise InputError(f"{files[0]} is already a raysfda model, so its {', '.join(names)} cannot be set.")
        else:
            model = load_model(StoragePath.parse(sources[0]))
    save_model(model, output_directory)

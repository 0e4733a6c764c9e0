"""Resolution of a MODEL argument: a path, a storage URI, a Hub name or an MLflow `models:/` URI."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from raysfda.config.options import PathLike
from raysfda.storage import StoragePath, resolve_output_path

DEFAULT_RUNS_DIRECTORY = "runs"


class FetchedModel(NamedTuple):
    source: str  # A path, a storage URI or a Hub name.
    uri: str  # Names the model permanently: an absolute path, or a version instead of an alias.


@contextmanager
def fetch_model(model: PathLike, tracking_uri: str | None = None) -> Iterator[FetchedModel]:
    """Download `model` if it is in the registry. Of a model that raysfda logged, yield the model directory."""
    from raysfda.models.directory import has_model
    from raysfda.models.importers.directories import MLMODEL_FILE, get_hub_name, parse_model_path

    def unwrap(directory: StoragePath) -> str:
        inner_directory = directory / "artifacts" / "model"
        return str(
            inner_directory if (directory / MLMODEL_FILE).is_file() and has_model(inner_directory) else directory
        )

    source = os.fspath(model)
    if get_hub_name(source):
        yield FetchedModel(source, source)
    elif not source.startswith("models:/"):
        yield FetchedModel(unwrap(parse_model_path(source)), str(parse_model_path(source)))
    else:
        from raysfda.tracking.artifacts import download_model
        from raysfda.tracking.uri import TrackingUri

        default_run_directory = resolve_output_path(DEFAULT_RUNS_DIRECTORY) / "run"
        with download_model(source, TrackingUri.resolve(tracking_uri, default_run_directory)) as (directory, uri):
            yield FetchedModel(unwrap(directory), uri)


@contextmanager
def convert_to_model_directory(source: str) -> Iterator[StoragePath]:
    """Yield `source`, or a temporary import of it if it is a transformers, timm or MLflow model."""
    from raysfda.models.directory import has_model, save_model
    from raysfda.models.importers.directories import is_external_directory

    if has_model(StoragePath.parse(source)) or not is_external_directory(source):
        yield StoragePath.parse(source)
        return
    from raysfda.models.importers.settings import ImportSettings
    from raysfda.models.importing import import_model

    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = StoragePath.parse(temporary_directory)
        save_model(import_model([source], ImportSettings()), directory)
        yield directory


@contextmanager
def open_model_directory(model: PathLike, tracking_uri: str | None = None) -> Iterator[StoragePath]:
    with fetch_model(model, tracking_uri) as fetched, convert_to_model_directory(fetched.source) as directory:
        yield directory

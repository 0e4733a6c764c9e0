"""Downloading registered models, and attaching files to a run."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import mlflow
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.artifact.utils.models import get_model_name_and_version

from raysfda.errors import InputError
from raysfda.storage import StoragePath
from raysfda.tracking.client import open_client
from raysfda.tracking.tracker import Tracker
from raysfda.tracking.uri import TRACKING_URI_VARIABLE, TrackingUri


@contextmanager
def _use_global_tracking_uri(uri: str) -> Iterator[None]:
    """`set_tracking_uri` changes both a global and the environment. Restore each as it was."""
    environment_uri = os.environ.pop(TRACKING_URI_VARIABLE, None)
    global_uri = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None
    mlflow.set_tracking_uri(uri)
    try:
        yield
    finally:
        mlflow.set_tracking_uri(global_uri)
        os.environ.pop(TRACKING_URI_VARIABLE, None)
        if environment_uri is not None:
            os.environ[TRACKING_URI_VARIABLE] = environment_uri


@contextmanager
def download_model(model_uri: str, tracking_uri: TrackingUri) -> Iterator[tuple[StoragePath, str]]:
    """Yield a temporary copy of a logged model, and its URI with a version in place of any alias.

    None of its code is run.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        try:
            identifiers = get_model_name_and_version(open_client(tracking_uri), model_uri)
            version_uri = "/".join(["models:", *map(str, identifiers)])
            with _use_global_tracking_uri(tracking_uri.uri):  # MLflow resolves a version's source only through it.
                path = mlflow.artifacts.download_artifacts(version_uri, dst_path=temporary_directory)
        except (MlflowException, InputError) as error:
            message = f"Cannot fetch {model_uri} from {tracking_uri.redacted}: {error}"
            raise InputError(tracking_uri.redact_credentials(message)) from None
        yield StoragePath.parse(path), version_uri


def attach_file(tracking_uri: TrackingUri, run_id: str, path: StoragePath) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        local_path = Path(temporary_directory, path.name)
        local_path.write_bytes(path.read())
        open_client(tracking_uri).log_artifact(run_id, str(local_path))


def detach_file(tracker: Tracker, file_name: str) -> None:
    """Delete an artifact of the parent run, if it exists."""
    run_id = tracker.ensure_run()
    if any(artifact.path == file_name for artifact in tracker.client.list_artifacts(run_id)):
        artifact_uri = tracker.client.get_run(run_id).info.artifact_uri
        get_artifact_repository(artifact_uri, tracking_uri=tracker.tracking_uri.uri).delete_artifacts(file_name)

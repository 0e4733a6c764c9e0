"""Opening an MLflow client and an experiment, and classifying their errors."""

from contextlib import nullcontext
from http import HTTPStatus

import requests
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from raysfda.errors import InputError
from raysfda.storage import is_in_ray_working_directory
from raysfda.tracking.database import relocate_artifacts
from raysfda.tracking.uri import TrackingUri

_CLIENT_CLOSED_REQUEST = 499
_TRANSIENT_CLIENT_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS, _CLIENT_CLOSED_REQUEST)
# Without this tag, the UI opens the experiment on its pages for LLM traces.
_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}


def is_transient_error(error: Exception) -> bool:
    """Return whether the same request can succeed later. MLflow reports a connection error as status 500."""
    if isinstance(error, MlflowException):
        status = error.get_http_status_code()
    elif isinstance(error, requests.HTTPError) and error.response is not None:  # From an artifact upload.
        status = error.response.status_code
    else:
        return isinstance(error, OSError) and not isinstance(error, PermissionError)
    is_server_error = status >= HTTPStatus.INTERNAL_SERVER_ERROR and status != HTTPStatus.NOT_IMPLEMENTED
    return is_server_error or status in _TRANSIENT_CLIENT_STATUSES


def _lock_database(tracking_uri: TrackingUri) -> FileLock | nullcontext[None]:
    """Two processes that create one SQLite database concurrently both crash."""
    if not tracking_uri.sqlite_path:
        return nullcontext()
    tracking_uri.sqlite_path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(f"{tracking_uri.sqlite_path}.lock")


def open_client(tracking_uri: TrackingUri) -> MlflowClient:
    """Return a client of an existing database or of a server."""
    if tracking_uri.sqlite_path:
        if not tracking_uri.sqlite_path.exists():
            raise InputError(f"{tracking_uri.sqlite_path} does not exist. Set --tracking-uri.")
        relocate_artifacts(tracking_uri.sqlite_path)
    return MlflowClient(tracking_uri.uri, tracking_uri.uri)


def open_experiment(tracking_uri: TrackingUri, name: str, artifact_location: str | None) -> tuple[MlflowClient, str]:
    """Return a client and the id of the experiment `name`, creating the database and the experiment if necessary."""
    with _lock_database(tracking_uri):
        client = MlflowClient(tracking_uri.uri, tracking_uri.uri)
        if tracking_uri.sqlite_path:
            relocate_artifacts(tracking_uri.sqlite_path)
        experiment = client.get_experiment_by_name(name)
        if experiment is None:
            if artifact_location:
                get_artifact_repository(artifact_location).list_artifacts()  # Fails if its SDK is not installed.
            return client, client.create_experiment(name, artifact_location, _EXPERIMENT_TAGS)
    if experiment.lifecycle_stage != "active":
        raise InputError(f"its experiment {name!r} was deleted. Restore it, or set --experiment.")
    if is_in_ray_working_directory(experiment.artifact_location):
        raise InputError(f"its experiment {name!r} stores models in Ray's temporary directory. Set --experiment.")
    return client, experiment.experiment_id

"""Logging and registering the models of a run."""

import tempfile
import warnings
from pathlib import Path

import mlflow
from mlflow.entities import LoggedModel, LoggedModelOutput, LoggedModelStatus
from mlflow.entities.model_registry import ModelVersion, RegisteredModel
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

from raysfda.data import pixels
from raysfda.models import classifier, resizing
from raysfda.models.directory import MANIFEST_FILE, WEIGHTS_FILE, read_manifest
from raysfda.storage import StoragePath
from raysfda.tracking.dependencies import find_dependencies
from raysfda.tracking.tracker import OWNER_TAG, Tracker

BEST_ALIAS = "best"
_SHA256_TAG = "weights_sha256"
_SIGNATURE = ModelSignature(
    Schema([ColSpec("binary")]),
    Schema([ColSpec("string", "label"), ColSpec("double", "confidence")]),
    ParamSchema([ParamSpec("range", "string", ""), ParamSpec("alpha", "string", "composite")]),
)


def save_pyfunc(model_directory: StoragePath, temporary_directory: Path) -> Path:
    """Write `model_directory` as an MLflow model that does not need raysfda, and return its path."""
    local_copy = StoragePath.parse(temporary_directory / "model")
    for name in (WEIGHTS_FILE, MANIFEST_FILE):
        (local_copy / name).write((model_directory / name).read())
    output_directory = temporary_directory / "logged"
    requirements, code_paths = find_dependencies(read_manifest(local_copy)[0].backbone)
    with warnings.catch_warnings(action="ignore"):
        mlflow.pyfunc.save_model(
            str(output_directory),
            python_model=str(Path(__file__).with_name("served_model.py")),
            artifacts={
                "model": local_copy.path,
                "classifier": classifier.__file__,
                "pixels": pixels.__file__,
                "resizing": resizing.__file__,
            },
            signature=_SIGNATURE,
            pip_requirements=requirements,
            code_paths=code_paths or None,
        )
    return output_directory


def register_model(
    tracker: Tracker, preferred_name: str, model_directory: StoragePath, tags: dict[str, str], is_best: bool
) -> str:
    """Register a model, and return the URI of its version. Repeating this, even after a failure, adds nothing.

    Args:
        tracker: The run that owns the model.
        preferred_name: The registered name. It gets a suffix if another run owns it.
        model_directory: The model.
        tags: Tags for the logged model and the version.
        is_best: Whether the version gets BEST_ALIAS.
    """
    client = tracker.client
    registered_model = _claim_name(tracker, preferred_name)
    name = registered_model.name
    version = _ensure_version(tracker, name, model_directory, tags)
    if is_best:
        client.set_registered_model_alias(name, BEST_ALIAS, version.version)
    elif str(registered_model.aliases.get(BEST_ALIAS)) == str(version.version):
        client.delete_registered_model_alias(name, BEST_ALIAS)
    return f"models:/{name}/{version.version}"


def add_version(tracker: Tracker, name: str, model_directory: StoragePath, tags: dict[str, str]) -> str:
    """Add a version to the user's registered model `name`, and return its URI. No alias changes.

    Repeating this for the same run and weights adds nothing. The other arguments are those of `register_model`.
    """
    if not _find_registered_model(tracker, name):
        _create_registered_model(tracker, name, {})
    return f"models:/{name}/{_ensure_version(tracker, name, model_directory, tags).version}"


def _ensure_version(tracker: Tracker, name: str, model_directory: StoragePath, tags: dict[str, str]) -> ModelVersion:
    client = tracker.client
    run_id = tracker.ensure_run()
    tags = tags | {_SHA256_TAG: read_manifest(model_directory)[1], OWNER_TAG: tracker.owner_id}
    for version in client.search_model_versions(f"name = '{name}' and run_id = '{run_id}'"):
        if version.tags.get(_SHA256_TAG) == tags[_SHA256_TAG]:
            return version
    model = _log_model(tracker, name, model_directory, tags)
    return client.create_model_version(name, model.artifact_location, run_id, tags, model_id=model.model_id)


def _create_registered_model(tracker: Tracker, name: str, tags: dict[str, str]) -> RegisteredModel | None:
    """Return None if a concurrent run created it first."""
    try:
        return tracker.client.create_registered_model(name, tags)
    except MlflowException as error:
        if error.error_code == "RESOURCE_ALREADY_EXISTS":
            return None
        raise


def _find_registered_model(tracker: Tracker, name: str) -> RegisteredModel | None:
    try:
        return tracker.client.get_registered_model(name)
    except MlflowException as error:
        if error.error_code == "RESOURCE_DOES_NOT_EXIST":
            return None
        raise


def _claim_name(tracker: Tracker, preferred_name: str) -> RegisteredModel:
    """Return a registered model whose alias this run may move, creating it if necessary."""
    unique_name = f"{preferred_name}-{tracker.owner_id[:8]}"
    if model := _find_registered_model(tracker, unique_name):
        return model
    if not (model := _find_registered_model(tracker, preferred_name)):
        if model := _create_registered_model(tracker, preferred_name, {OWNER_TAG: tracker.owner_id}):
            return model
    elif _get_owner_id(tracker, model) == tracker.owner_id:
        return model
    return tracker.client.create_registered_model(unique_name, {OWNER_TAG: tracker.owner_id})


def _get_owner_id(tracker: Tracker, model: RegisteredModel) -> str | None:
    if OWNER_TAG in model.tags or BEST_ALIAS not in model.aliases:
        return model.tags.get(OWNER_TAG)
    # The first release did not tag registered models. Such a name belongs to the run that has its alias.
    version: ModelVersion = tracker.client.get_model_version_by_alias(model.name, BEST_ALIAS)
    return tracker.owner_id if version.run_id == tracker.ensure_run() else None


def _log_model(tracker: Tracker, name: str, model_directory: StoragePath, tags: dict[str, str]) -> LoggedModel:
    """Continue with the run's logged model of these weights, if an earlier attempt or registration made one."""
    client = tracker.client
    run_id = tracker.ensure_run()
    query = f"source_run_id = '{run_id}' AND tags.{_SHA256_TAG} = '{tags[_SHA256_TAG]}'"
    matches = client.search_logged_models([tracker.experiment_id], query)
    model = (
        matches[0]
        if matches
        else client.create_logged_model(tracker.experiment_id, name.replace(".", "-"), run_id, tags)
    )
    if model.status != LoggedModelStatus.READY:
        with tempfile.TemporaryDirectory() as temporary_directory:
            client.log_model_artifacts(model.model_id, str(save_pyfunc(model_directory, Path(temporary_directory))))
        client.finalize_logged_model(model.model_id, "READY")
    run = client.get_run(run_id)
    output_ids = [output.model_id for output in run.outputs.model_outputs]
    if run.info.lifecycle_stage == "active" and model.model_id not in output_ids:
        client.log_outputs(run_id, [LoggedModelOutput(model.model_id, 0)])
    return model

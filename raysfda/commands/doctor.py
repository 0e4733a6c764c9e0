"""`raysfda doctor`: checks of the cluster, the storage, MLflow and the weights' download."""

import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
import timm

from raysfda.commands.node_checks import (
    Check,
    check_cache_space,
    check_gpus,
    check_output_access,
    check_versions,
    get_versions,
)
from raysfda.config.options import PathLike
from raysfda.config.recipe_files import RESOURCES_VARIABLE, read_cluster_resources
from raysfda.errors import InputError, RunError
from raysfda.execution.ray.connection import connect_to_ray
from raysfda.guide.graph import GuideSettings
from raysfda.models.backbones import ModelSettings
from raysfda.pipeline.model_source import DEFAULT_RUNS_DIRECTORY
from raysfda.storage import StoragePath, resolve_output_path
from raysfda.tracking.client import open_client
from raysfda.tracking.uri import TrackingUri

_HUB_WEIGHTS_FILE = "model.safetensors"


def diagnose_cluster(out: PathLike | None, tracking_uri: str | None) -> dict[str, Any]:
    output_directory = resolve_output_path(out or f"{DEFAULT_RUNS_DIRECTORY}/doctor")
    checks = [
        *_check_nodes(output_directory),
        *_check_mlflow(tracking_uri, output_directory),
        _check_download("model.backbone", ModelSettings().backbone, "local-dir:DIRECTORY"),
        _check_download("guide.model", GuideSettings().model, "DIRECTORY"),
    ]
    return {
        "ok": all(check.ok for check in checks),
        "checks": [asdict(replace(check, remedy="") if check.ok else check) for check in checks],
    }


@contextmanager
def _write_marker(directory: StoragePath, content: bytes) -> Iterator[StoragePath]:
    """Yield a temporary file in `directory`. Local directories that it needs are removed again."""
    marker_path = directory / f".doctor-{uuid.uuid4().hex}"
    parents = Path(marker_path.path).parents if directory.is_local else []
    created_directories = [path for path in parents if not path.exists()]
    marker_path.write(content)
    try:
        yield marker_path
    finally:
        marker_path.delete()
        with suppress(OSError):
            for path in created_directories:
                path.rmdir()


def _check_node(
    driver_versions: dict[str, str], marker: tuple[StoragePath, bytes, str] | None, gpu_count: int
) -> list[Check]:
    checks = [check_versions(driver_versions), *check_gpus(gpu_count), check_cache_space()]
    return [*checks, check_output_access(*marker)] if marker else checks


def _check_nodes(output_directory: StoragePath) -> list[Check]:
    resources = read_cluster_resources()
    checks = []
    with connect_to_ray(), ExitStack() as stack:
        from raysfda.execution.ray.diagnostics import probe_nodes, wait_for_compute_node
        from raysfda.execution.ray.nodes import get_access_remedy

        remedy = f"Add a worker node, or correct {RESOURCES_VARIABLE}. `ray status` shows the autoscaler's failures."
        try:
            checks.append(Check("capacity", True, f"fits {wait_for_compute_node(resources)}", remedy))
        except (InputError, RunError) as error:
            checks.append(Check("capacity", False, str(error), remedy))

        content = uuid.uuid4().bytes
        marker = None
        try:
            marker_path = stack.enter_context(_write_marker(output_directory, content))
            marker = (marker_path, content, get_access_remedy(output_directory))
        except (OSError, InputError) as error:
            remedy = "Choose an existing bucket or a writable directory, and give the head credentials for it."
            checks.append(Check("OUT", False, str(error), remedy))

        for report in probe_nodes(partial(_check_node, get_versions(), marker)):
            if isinstance(report.result, Exception):
                detail = str(report.result).strip().splitlines()[-1]
                remedy = "Install raysfda and its requirements on this node, or run the same image on every node."
                checks.append(Check("versions", False, detail, remedy, report.node_name))
            else:
                checks += [replace(check, node=report.node_name) for check in report.result]
    return checks


def _check_mlflow(uri: str | None, output_directory: StoragePath) -> list[Check]:
    """Only read, so that the check leaves no record."""
    remedy = (
        "Correct --tracking-uri or MLFLOW_TRACKING_URI. A server may need MLFLOW_TRACKING_TOKEN, or "
        "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD."
    )
    try:
        tracking_uri = TrackingUri.resolve(uri, output_directory)
    except InputError as error:
        return [Check("MLflow tracking", False, str(error), remedy)]
    if (database_path := tracking_uri.sqlite_path) and not database_path.exists():
        parent = next(path for path in database_path.parents if path.exists())
        is_writable = parent.is_dir() and os.access(parent, os.W_OK)
        detail = f"{database_path} {'will' if is_writable else 'cannot'} be created"
        return [Check("MLflow tracking", is_writable, detail, remedy)]

    checks = []
    for name, method_name in (
        ("MLflow tracking", "search_experiments"),
        ("MLflow registry", "search_registered_models"),
    ):
        try:
            getattr(open_client(tracking_uri), method_name)(max_results=1)
            checks.append(Check(name, True, tracking_uri.redacted, remedy))
        except Exception as error:  # Database drivers raise their own errors.
            checks.append(Check(name, False, tracking_uri.redact_credentials(str(error))[:300], remedy))
    return checks


def _check_download(key: str, model_name: str, local_form: str) -> Check:
    """Check that the default weights of `key` are cached or can be downloaded. Only the driver downloads."""
    name = f"weights of {key}"
    remedy = f"Give the head access to huggingface.co, or copy the model to it and --set {key}={local_form}."
    repository = timm.get_pretrained_cfg(model_name).hf_hub_id
    if isinstance(huggingface_hub.try_to_load_from_cache(repository, _HUB_WEIGHTS_FILE), str):
        return Check(name, True, f"{repository} is cached", remedy)
    try:
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(repository, _HUB_WEIGHTS_FILE), timeout=30)
    except Exception as error:  # The Hub's client raises the errors of its HTTP library.
        return Check(name, False, f"{repository}: {str(error).strip().splitlines()[0]}", remedy)
    return Check(name, True, f"{repository} can be downloaded", remedy)

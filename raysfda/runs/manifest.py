"""The schema of run.json."""

from typing import Any

from pydantic import BaseModel, Field, ValidationError

from raysfda.errors import InputError
from raysfda.storage import StoragePath

FORMAT_VERSION = 1


class RunManifest(BaseModel):
    format: int = FORMAT_VERSION
    id: str
    identity: dict[str, Any]  # The fingerprint that a rerun must match.
    # The values of each method that the recipe searches over. `identity` has only one value for a shared key.
    method_settings: dict[str, dict[str, Any]] = Field(default_factory=dict)
    presets: list[str] | None = None  # The first release did not store them.
    domains: dict[str, list[str]] = Field(default_factory=dict)  # By role, for the report.
    data_root: str | None = None
    pool: str | None = None  # If set, the target domains form one target with this name.


def read_run_manifest(path: StoragePath) -> RunManifest:
    try:
        manifest = RunManifest.model_validate_json(path.read())
    except ValidationError:
        raise InputError(
            f"{path} is damaged or was not written by raysfda, so {path.parent} is not a run directory. "
            "Choose another directory."
        ) from None
    if manifest.format != FORMAT_VERSION:
        raise InputError(f"{path.parent} has format {manifest.format}, and this raysfda reads {FORMAT_VERSION}.")
    return manifest

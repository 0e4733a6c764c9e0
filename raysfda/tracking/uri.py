"""The MLflow tracking URI of a run, and the location of its artifacts."""

import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from raysfda.errors import InputError
from raysfda.storage import StoragePath, get_fallback_output_directory, resolve_output_path
from raysfda.tracking.database import ARTIFACT_DIRECTORY, has_run

TRACKING_URI_VARIABLE = "MLFLOW_TRACKING_URI"
_SQLITE_PREFIX = "sqlite:///"
_DATABASE_FILE = "mlflow.db"


@dataclass(frozen=True, repr=False)
class TrackingUri:
    uri: str  # May hold a password. Display `redacted` instead.

    @classmethod
    def resolve(cls, uri: str | None, run_directory: StoragePath) -> "TrackingUri":
        """Validate `uri`, else MLFLOW_TRACKING_URI, else the default database beside `run_directory`."""
        uri = uri or os.environ.get(TRACKING_URI_VARIABLE) or f"{_SQLITE_PREFIX}{_get_default_database(run_directory)}"
        if uri.startswith(_SQLITE_PREFIX):
            return cls(f"{_SQLITE_PREFIX}{resolve_output_path(uri.removeprefix(_SQLITE_PREFIX))}")
        if uri.startswith(("databricks", "uc:")):
            raise InputError(
                f"The tracking URI {cls(uri).redacted!r} is not supported: Databricks' workspace registry has no "
                "aliases, and Unity Catalog needs three-part model names. Set --tracking-uri to an MLflow server or "
                "to sqlite:///FILE."
            )
        if not re.match(r"(https?|postgresql|mysql|mssql)(\+\w+)?://", uri):
            raise InputError(
                f"The tracking URI must be sqlite:///FILE, a database URI or a server's http(s):// address, "
                f"got {cls(uri).redacted!r}."
            )
        return cls(uri)

    @classmethod
    def locate_run(cls, stored_uri: str, run_id: str | None, run_directory: StoragePath) -> "TrackingUri":
        """Return `stored_uri`, unless its database was moved or copied together with `run_directory`."""
        database_path = _get_default_database(run_directory)
        if stored_uri.startswith(_SQLITE_PREFIX) and has_run(database_path, run_id):
            return cls(f"{_SQLITE_PREFIX}{database_path}")
        return cls(stored_uri)

    @property
    def sqlite_path(self) -> Path | None:
        return Path(self.uri.removeprefix(_SQLITE_PREFIX)) if self.uri.startswith(_SQLITE_PREFIX) else None

    @property
    def is_server(self) -> bool:
        return self.uri.startswith("http")

    @property
    def redacted(self) -> str:
        return self.uri if self.sqlite_path else re.sub(r"(?<=://).*@|\?.*", "", self.uri)

    @property
    def ui_instruction(self) -> str:
        """The address of the MLflow UI, or the command that starts it."""
        if self.is_server:
            return self.redacted
        return f"MLFLOW_DISABLE_TELEMETRY=true mlflow ui --backend-store-uri {shlex.quote(self.redacted)}"

    def get_artifact_location(self, run_directory: StoragePath) -> str | None:
        """Return the artifact location of a new experiment, or None if a server chooses it.

        With a database URI, MLflow's default is ./mlruns, which a Ray job's working directory would lose.
        """
        if self.is_server:
            return None
        if self.sqlite_path:
            return (self.sqlite_path.parent / ARTIFACT_DIRECTORY).as_uri()
        if run_directory.is_local or run_directory.query:  # MLflow cannot parse Arrow's URI options.
            return (_get_default_database(run_directory).parent / ARTIFACT_DIRECTORY).as_uri()
        return str(run_directory.parent / ARTIFACT_DIRECTORY)

    def redact_credentials(self, text: str) -> str:
        """Remove credentials from an error message that quotes the URI."""
        return re.sub(r"(?<=://)[^/\s]*@", "", text.replace(self.uri, self.redacted))


def _get_default_database(run_directory: StoragePath) -> Path:
    directory = Path(run_directory.parent.path) if run_directory.is_local else get_fallback_output_directory()
    return directory / _DATABASE_FILE

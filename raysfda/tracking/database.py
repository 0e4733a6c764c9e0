"""Direct access to MLflow's SQLite database, for what its client cannot do."""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from urllib.request import url2pathname

ARTIFACT_DIRECTORY = "mlartifacts"
_ARTIFACT_URI_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def _connect(database_path: Path) -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(f"{database_path.as_uri()}?mode=rw", uri=True, timeout=30))


def has_run(database_path: Path, run_id: str | None) -> bool:
    with suppress(sqlite3.Error), _connect(database_path) as connection:
        return bool(connection.execute("SELECT 1 FROM runs WHERE run_uuid = ?", [run_id]).fetchone())
    return False


def relocate_artifacts(database_path: Path) -> None:
    """Update the absolute artifact URIs of a database that was moved or copied with its artifact directory."""
    new_root = database_path.parent / ARTIFACT_DIRECTORY
    with _connect(database_path) as connection, connection:
        query = "SELECT DISTINCT artifact_location FROM experiments WHERE artifact_location LIKE ?"
        for (old_uri,) in connection.execute(query, [f"file://%/{ARTIFACT_DIRECTORY}"]).fetchall():
            if old_uri == new_root.as_uri() or not _is_relocated(old_uri, new_root):
                continue
            for table, column in _ARTIFACT_URI_COLUMNS:
                connection.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                    {"old": old_uri, "new": new_root.as_uri()},
                )


def _is_relocated(old_uri: str, new_root: Path) -> bool:
    """A database that was moved without its artifacts must keep referring to them."""
    old_root = Path(url2pathname(old_uri.removeprefix("file://")))
    model_directories = list(old_root.glob("models/*"))
    return not model_directories or any((new_root / "models" / path.name).exists() for path in model_directories)

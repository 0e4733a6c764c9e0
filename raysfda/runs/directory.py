"""The layout of a run directory (OUT), and the check that a rerun continues the same run."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from raysfda.errors import InputError, format_names
from raysfda.naming import slugify
from raysfda.runs.fingerprint import describe_changes
from raysfda.runs.lock import lock_run_directory
from raysfda.runs.manifest import RunManifest, read_run_manifest
from raysfda.storage import StoragePath

SOURCE_MODEL = "source"
STUDENT_MODEL = "student"
_OUTPUT_NAMES = ("models", "studies", "work", "domains", "result.json", "report.html")


@dataclass(frozen=True)
class RunDirectory:
    root: StoragePath

    @property
    def manifest_path(self) -> StoragePath:
        return self.root / "run.json"

    @property
    def result_path(self) -> StoragePath:
        return self.root / "result.json"

    @property
    def report_path(self) -> StoragePath:
        return self.root / "report.html"

    @property
    def work_directory(self) -> StoragePath:
        return self.root / "work"

    @property
    def studies_directory(self) -> StoragePath:
        return self.root / "studies"

    def get_model_directory(self, model_name: str) -> StoragePath:
        return self.root / "models" / model_name

    def get_teacher_directory(self, target_name: str) -> StoragePath:
        return self.get_model_directory(f"teacher-{slugify(target_name)}")

    def get_study_directory(self, target_name: str) -> StoragePath:
        return self.studies_directory / f"target-{slugify(target_name)}"

    def get_image_table_path(self, domain_name: str) -> StoragePath:
        return self.root / "domains" / f"{slugify(domain_name)}.parquet"

    def get_relative_path(self, path: StoragePath) -> str:
        return path.path.removeprefix(self.root.path + "/")

    def read_manifest(self) -> RunManifest:
        if not self.manifest_path.is_file():
            raise InputError(f"{self.root} is not a run directory: it has no run.json.")
        return read_run_manifest(self.manifest_path)

    def find_started_run(self) -> RunManifest | None:
        """Return the manifest of the run that has written outputs here, if any.

        Raises:
            InputError: If the directory has another program's run.json or outputs.
        """
        try:
            output_names = [name for name in self.root.list_names() if name in _OUTPUT_NAMES]
        except OSError as error:
            raise InputError(f"Cannot read {self.root}: {error}") from error
        if self.manifest_path.is_file():
            manifest = self.read_manifest()
            return manifest if output_names else None
        if output_names:
            raise InputError(
                f"{self.root} holds {format_names(output_names)} but is not a run directory. Choose another --out."
            )
        return None

    @contextmanager
    def lock_and_validate(self, manifest: RunManifest) -> Iterator[str]:
        """Lock the directory, check `manifest` against any stored one, write it, and yield the run's id."""
        with lock_run_directory(self.root):
            self.root.enable_retries()
            if stored := self.find_started_run():
                if changes := describe_changes(stored.identity, manifest.identity):
                    raise InputError(
                        f"{self.root} holds a run with other settings or data: {'; '.join(changes[:4])}. "
                        "Choose another --out; with --source-model, it can reuse this run's source model."
                    )
                presets = None if stored.presets is None else sorted({*stored.presets, *(manifest.presets or [])})
                manifest = manifest.model_copy(update={"id": stored.id, "presets": presets})
            elif self.manifest_path.is_file() and (unstarted := self.read_manifest()).identity == manifest.identity:
                manifest = manifest.model_copy(update={"id": unstarted.id})  # MLflow may have its parent run.
            self.manifest_path.write_json(manifest.model_dump())
            yield manifest.id


def make_run_id() -> str:
    return uuid.uuid4().hex

"""The schema of result.json, which is also the result of `api.tune` and `api.run`."""

import shlex
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

from pydantic import BaseModel, ConfigDict, Field

from raysfda.errors import InputError
from raysfda.runs.directory import RunDirectory
from raysfda.runs.manifest import FORMAT_VERSION
from raysfda.search.trial import load_trials
from raysfda.storage import StoragePath
from raysfda.tracking.uri import TrackingUri

if TYPE_CHECKING:
    import pandas as pd

_COLUMN_FORMATS = {"score": "{:.4f}", "trial": "{:.0f}", "epoch": "{:.0f}"}


class Accuracies(TypedDict, total=False):
    """Percentages by model role. Both keys are absent for an unlabelled domain."""

    accuracy: dict[str, float]
    class_mean_accuracy: dict[str, float]


class MlflowRecord(TypedDict):
    tracking_uri: str
    run_id: str | None
    complete: bool
    models: dict[str, str]  # The URI of each registered model, by the name of its directory.
    open: str
    registered: NotRequired[str]  # The URI of the version that `--register` added.
    errors: NotRequired[dict[str, str]]  # The requests that MLflow rejected.


class TargetResult(BaseModel):
    model_config = ConfigDict(frozen=True)

    teacher: str
    params: dict[str, Any]
    score: float
    trials: dict[str, int]
    trial: int | None  # None if the teacher is the source model. `note` has the reason.
    epoch: int
    note: str = ""
    accuracy: dict[str, float] = Field(default_factory=dict)
    class_mean_accuracy: dict[str, float] = Field(default_factory=dict)


class Result(BaseModel):
    """Model paths are relative to `out`. `path` makes them absolute."""

    model_config = ConfigDict(frozen=True)

    out: str = Field(exclude=True)
    format: int = FORMAT_VERSION
    select_by: str
    uses_target_labels: bool
    source_model: str
    student: str | None
    student_study: str | None
    student_rejection: str = ""  # Why the teachers should be used instead of the student, if they should.
    targets: dict[str, TargetResult]
    unseen: dict[str, Accuracies]
    # By `--test NAME` or `--unseen NAME`: images that are excluded from its accuracy because they have another role.
    excluded_images: dict[str, int] = Field(default_factory=dict)
    seconds: dict[str, float]
    mlflow: MlflowRecord

    @classmethod
    def read(cls, out: StoragePath) -> "Result":
        run_directory = RunDirectory(out)
        run_directory.read_manifest()
        if not run_directory.result_path.is_file():
            raise InputError(f"The run in {out} has not finished. Run its command again to resume it.")
        result = cls(out=str(out), **run_directory.result_path.read_json())
        tracking_uri = TrackingUri.locate_run(result.mlflow["tracking_uri"], result.mlflow["run_id"], out)
        result.mlflow.update({"tracking_uri": tracking_uri.redacted, "open": tracking_uri.ui_instruction})
        return result

    def write(self) -> None:
        self._run_directory.result_path.write_json(self.model_dump(exclude_unset=True) | {"format": self.format})

    @property
    def _run_directory(self) -> RunDirectory:
        return RunDirectory(StoragePath.parse(self.out))

    @property
    def final_study_directory(self) -> StoragePath:
        """The student's study, or that of the only target."""
        if self.student_study:
            return self._run_directory.root / self.student_study
        return self._run_directory.get_study_directory(next(iter(self.targets)))

    def path(self, model: str) -> str:
        return str(self._run_directory.root / model)

    def trials(self) -> "pd.DataFrame":
        """Return a row for each epoch of each trial of each target. Negative trials are unadapted source models."""
        import pandas as pd

        return pd.DataFrame(
            {
                "target": target_name,
                "trial": trial.number,
                "status": trial.status.value,
                "epoch": candidate.epoch,
                "barred": candidate.rejection.value if candidate.rejection else "",
                **trial.params,
                **candidate.metrics,
            }
            for target_name in self.targets
            for trial in load_trials(self._run_directory.get_study_directory(target_name))
            for candidate in trial.candidates
        )

    def table(self) -> "pd.DataFrame":
        """Return a row for each domain."""
        import pandas as pd

        rows: dict[str, dict[str, Any]] = {
            name: target.accuracy | {"score": target.score, "trial": target.trial, "epoch": target.epoch}
            for name, target in self.targets.items()
        }
        rows |= {f"{name} (unseen)": accuracies.get("accuracy", {}) for name, accuracies in self.unseen.items()}
        return pd.DataFrame(list(rows.values()), index=list(rows))

    def __str__(self) -> str:
        table = self.table().astype(float)
        formatters = {column: _COLUMN_FORMATS.get(column, "{:.1f}").format for column in table}
        label_use = "WITH target labels" if self.uses_target_labels else "without target labels"
        lines = [table.to_string(na_rep="-", formatters=formatters), "", f"Selected by {self.select_by}, {label_use}."]
        lines += [f"{name}: {target.note}" for name, target in self.targets.items() if target.note]
        lines += [self.student_rejection] if self.student_rejection else []
        lines += [
            f"{role}: {count:,} image(s) that also have another role are excluded from its accuracy."
            for role, count in self.excluded_images.items()
        ]
        lines.append(f"Models:  {self.path('models')}")
        lines += [f"         {uri}" for uri in self.mlflow["models"].values()]
        if "registered" in self.mlflow:
            lines.append(f"Version: {self.mlflow['registered']}")
        lines.append(f"Report:  raysfda report {shlex.quote(self.out)}")
        lines.append(f"Compare: {self.mlflow['open']}")
        return "\n".join(lines)

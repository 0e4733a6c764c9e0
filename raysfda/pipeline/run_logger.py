"""The progress lines of a run, and its runs and models in MLflow."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial

from raysfda import __version__
from raysfda.config.schema import flatten_keys
from raysfda.naming import slugify
from raysfda.pipeline.plan import Plan
from raysfda.pipeline.roles import Target
from raysfda.pipeline.run_description import (
    describe_domains,
    describe_targets,
    get_lineage_tags,
    get_parent_params,
    get_student_params,
    get_teacher_params,
)
from raysfda.pipeline.source import SourceTask, get_source_settings
from raysfda.runs.result import MlflowRecord
from raysfda.search.rules import ACCURACY_METRIC, OracleRule
from raysfda.search.trial import Candidate, Trial, TrialState
from raysfda.storage import StoragePath
from raysfda.tracking.artifacts import detach_file
from raysfda.tracking.registry import add_version, register_model
from raysfda.tracking.tracker import PARENT_KEY, REASON_TAG, DatasetUse, MetricPoint, RunSnapshot, RunState, Tracker
from raysfda.training.checkpoints import EpochResult

_WINNER_TAG = "winner"
_STUDENT_STAGE = "distill"

logger = logging.getLogger(__name__)


def _make_metric_points(epochs: Sequence[EpochResult | Candidate]) -> list[MetricPoint]:
    return [
        MetricPoint("/".join(map(slugify, name.split("/"))), value, epoch.timestamp, epoch.epoch)
        for epoch in epochs
        for name, value in epoch.metrics.items()
    ]


class RunLogger:
    def __init__(self, plan: Plan, tracker: Tracker) -> None:
        self._plan = plan
        self._tracker = tracker
        self._tags = {"select_by": plan.rule.name, "uses_target_labels": str(plan.rule.uses_target_labels).lower()}
        self._model_uris: dict[str, str] = {}
        self._registered_uri: str | None = None
        self._logged_devices: set[str] = set()
        self._start_time = time.time()

    def log_parent_run(self, state: RunState, metrics: dict[str, float]) -> None:
        plan = self._plan
        datasets = [
            *describe_domains(plan, plan.data.sources, "source"),
            *describe_targets(plan, plan.data.targets),
            *describe_domains(plan, plan.data.unseen, "unseen"),
        ]
        name = plan.run_directory.root.name + (" (oracle)" if isinstance(plan.rule, OracleRule) else "")
        tags = self._tags | {"stage": "run", "out": str(plan.run_directory.root), "raysfda.version": __version__}
        points = [MetricPoint(key, value, time.time(), 0) for key, value in metrics.items()]
        self._tracker.update_run(PARENT_KEY, RunSnapshot(name, state, get_parent_params(plan), tags, points, datasets))

    def log_source_phase(self, task: SourceTask, phase_index: int, results: list[EpochResult]) -> None:
        name = task.output_directory.name + (f" phase {phase_index + 1}" if phase_index else "")
        state = RunState.FINISHED if results and results[-1].is_last else RunState.RUNNING
        tags = {"stage": "source"} | ({"device": results[-1].device} if results and results[-1].device else {})
        params = flatten_keys(get_source_settings(task.config))
        datasets = describe_domains(self._plan, list(task.domains), "source")
        self._tracker.update_run(name, RunSnapshot(name, state, params, tags, _make_metric_points(results), datasets))

    def make_trial_callback(self, study_name: str, stage: str) -> Callable[[Trial], None]:
        targets = [target for target in self._plan.data.targets if stage == _STUDENT_STAGE or target.name == study_name]
        return partial(self._log_trial, study_name, stage, describe_targets(self._plan, targets))

    def _log_trial(self, study_name: str, stage: str, datasets: list[DatasetUse], trial: Trial) -> None:
        name = f"{study_name} unadapted" if trial.is_baseline else f"{study_name} trial {trial.number}"
        points = _make_metric_points(trial.candidates)
        tags = {"stage": stage, "study": study_name, REASON_TAG: trial.reason, "device": trial.device}
        if trial.is_selectable:  # A table of runs shows only the last point of each curve.
            best = trial.best_candidate
            summary = {"epoch": best.epoch, "score": best.score, "accuracy": best.metrics.get(ACCURACY_METRIC)}
            points += [
                MetricPoint(f"best/{key}", value, best.timestamp, 0)
                for key, value in summary.items()
                if value is not None
            ]
            tags["barred"] = best.rejection or ""
        tags = self._tags | {key: value for key, value in tags.items() if value}
        if stage == _STUDENT_STAGE:
            params = get_student_params(self._plan, trial.params)
        else:
            params = get_teacher_params(self._plan, trial.params, trial.is_baseline)
        snapshot = RunSnapshot(name, RunState(trial.status), params, tags, points, datasets)
        self._tracker.update_run(self._get_trial_key(trial), snapshot)
        self._log_progress(name, trial)

    def _log_progress(self, name: str, trial: Trial) -> None:
        if trial.status is TrialState.FAILED:
            logger.warning(f"{name} failed: {trial.reason}")
        elif trial.candidates and trial.candidates[-1].timestamp > self._start_time:
            if trial.device not in self._logged_devices:
                self._logged_devices.add(trial.device)
                logger.info(f"Device: {trial.device}")
            latest = trial.candidates[-1]
            accuracy = f", accuracy {latest.metrics[ACCURACY_METRIC]:.1f}" if ACCURACY_METRIC in latest.metrics else ""
            state = "" if trial.status is TrialState.RUNNING or trial.is_baseline else f", {trial.status}"
            logger.info(f"{name}: epoch {latest.epoch}, score {latest.score:.4f}{accuracy}{state}")

    def _get_trial_key(self, trial: Trial) -> str:
        return self._plan.run_directory.get_relative_path(trial.directory)

    def tag_best_trial(self, best_trial: Trial, study_trials: Sequence[Trial]) -> None:
        """Move the `winner` tag within one study."""
        tracker = self._tracker
        best_key = self._get_trial_key(best_trial)

        def move_tag() -> None:
            other_ids = {tracker.get_run_id(self._get_trial_key(trial)) for trial in study_trials}
            other_ids.discard(tracker.ensure_run(best_key))
            query = f"tags.{_WINNER_TAG} = 'true'"
            for run in tracker.client.search_runs([tracker.experiment_id], query, max_results=50_000):
                if run.info.run_id in other_ids:
                    tracker.client.delete_tag(run.info.run_id, _WINNER_TAG)
            tracker.client.set_tag(tracker.ensure_run(best_key), _WINNER_TAG, "true")

        tracker.submit_action(f"{_WINNER_TAG} {best_key}", move_tag)

    def register_model(self, model_directory: StoragePath, targets: list[Target], is_best: bool = True) -> None:
        """Register a model that was adapted to `targets`, under the run's own name for it."""
        tags = self._tags | get_lineage_tags(self._plan, targets)
        name = f"{slugify(self._plan.run_directory.root.name)}-{model_directory.name}"

        def register_version() -> None:
            uri = register_model(self._tracker, name, model_directory, tags, is_best)
            self._model_uris[model_directory.name] = uri

        self._tracker.submit_action(f"register {name}", register_version)

    def register_delivered_model(self, name: str, model_directory: StoragePath, is_adapted: bool) -> None:
        """Add a version to the user's registered model `name`. `is_adapted` is False for an unchanged source model."""
        tags = self._tags | get_lineage_tags(self._plan, self._plan.data.targets) | {"adapted": str(is_adapted).lower()}

        def register_version() -> None:
            self._registered_uri = add_version(self._tracker, name, model_directory, tags)

        self._tracker.submit_action(f"--register {name}", register_version)

    def delete_report(self) -> None:
        """Delete the report from the run directory and from MLflow."""
        report_path = self._plan.run_directory.report_path
        if report_path.is_file():
            self._tracker.submit_action(report_path.name, partial(detach_file, self._tracker, report_path.name))
            report_path.delete()

    def flush_record(self) -> MlflowRecord:
        tracker = self._tracker
        is_complete = tracker.flush()
        record = MlflowRecord(
            tracking_uri=tracker.tracking_uri.redacted,
            run_id=tracker.get_run_id(),
            complete=is_complete,
            models=dict(self._model_uris),
            open=tracker.tracking_uri.ui_instruction,
            errors=dict(tracker.errors),
        )
        if self._registered_uri:
            record["registered"] = self._registered_uri
        return record

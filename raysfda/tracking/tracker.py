"""Mirrors a run in MLflow from a background thread, so that a slow or absent server never delays training.

Callers declare the state of each MLflow run. Declarations are idempotent, so a rerun completes the record.
"""

import json
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial
from typing import Any, NamedTuple

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, Run, RunTag

from raysfda.errors import InputError
from raysfda.tracking.client import is_transient_error, open_experiment
from raysfda.tracking.request_queue import RequestQueue
from raysfda.tracking.uri import TrackingUri

PARENT_KEY = "run"
OWNER_TAG = "raysfda.out_id"
REASON_TAG = "reason"
FLUSH_TIMEOUT_SECONDS = 60
_CLOSE_TIMEOUT_SECONDS = 2
_MAX_PARENT_NAME_LENGTH = 120
_KEY_TAG = "raysfda.key"
_STATE_TAG = "state"

logger = logging.getLogger(__name__)


class RunState(StrEnum):
    """The values of the `state` tag."""

    RUNNING = "running"
    FINISHED = "finished"
    FAILED = "failed"
    PRUNED = "pruned"
    INTERRUPTED = "interrupted"


_MLFLOW_STATUSES = {
    RunState.FINISHED: "FINISHED",
    RunState.FAILED: "FAILED",
    RunState.PRUNED: "KILLED",
    RunState.INTERRUPTED: "KILLED",
}


class MetricPoint(NamedTuple):
    key: str
    value: float
    timestamp: float
    step: int


class DatasetUse(NamedTuple):
    name: str
    role: str
    digest: str
    uri: str
    image_count: int


@dataclass(frozen=True)
class RunSnapshot:
    name: str  # That of a child gets its parent's name as a prefix.
    state: RunState
    params: dict[str, Any] = field(default_factory=dict)
    tags: dict[str, Any] = field(default_factory=dict)
    metrics: list[MetricPoint] = field(default_factory=list)
    datasets: list[DatasetUse] = field(default_factory=list)


@dataclass
class _StoredRun:
    """What MLflow is known to have."""

    run_id: str
    name: str
    state: str
    has_datasets: bool = False
    metrics: set[MetricPoint] = field(default_factory=set)
    params: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)


class Tracker:
    client: MlflowClient
    experiment_id: str

    def __init__(
        self, tracking_uri: TrackingUri, experiment_name: str, owner_id: str, artifact_location: str | None
    ) -> None:
        """
        Args:
            tracking_uri: The server or database.
            experiment_name: The experiment, which is created if necessary.
            owner_id: The id of the run directory. It tags every MLflow run that this tracker manages.
            artifact_location: The artifact location of a new experiment.
        """
        self.tracking_uri = tracking_uri
        self.owner_id = owner_id
        self.errors: dict[str, str] = {}  # The message of each rejected request, by key.
        self._open_experiment = partial(open_experiment, tracking_uri, experiment_name, artifact_location)
        self._stored_runs: dict[str, _StoredRun] = {}
        self._snapshots: dict[str, RunSnapshot] = {}  # Of the runs that MLflow may not have yet.
        self._is_synchronized = False
        self._queue = RequestQueue(self._report_outage, self._report_rejection)

    def start(self) -> None:
        """Connect, raising InputError for any failure but the outage of a server."""
        try:
            self._synchronize()
        except Exception as error:
            if not (self.tracking_uri.is_server and is_transient_error(error)):
                message = f"Cannot use MLflow at {self.tracking_uri.redacted}: {error}"
                raise InputError(self.tracking_uri.redact_credentials(message)) from None
        self._queue.start()

    def get_run_id(self, key: str = PARENT_KEY) -> str | None:
        return self._stored_runs[key].run_id if key in self._stored_runs else None

    def update_run(self, key: str, snapshot: RunSnapshot) -> None:
        if key not in self._stored_runs:
            self._snapshots[key] = snapshot
        self.submit_action(key, partial(self._send_snapshot, key, snapshot))

    def submit_action(self, key: str, action: Callable[[], None]) -> None:
        """Call the idempotent `action` in the background, until it succeeds or MLflow rejects it."""

        def send() -> None:
            if not self._is_synchronized:
                self._synchronize()
            action()
            self.errors.pop(key, None)

        self._queue.submit(key, send)

    def ensure_run(self, key: str = PARENT_KEY) -> str:
        """Return the id of the run `key`, creating it if its own request is still pending. For use in actions."""
        if key not in self._stored_runs:
            snapshot = self._snapshots[key]
            tags = _format_values(snapshot.tags) | {OWNER_TAG: self.owner_id, _KEY_TAG: key, _STATE_TAG: "running"}
            if key == PARENT_KEY:
                name = self._make_unique_name(snapshot.name[:_MAX_PARENT_NAME_LENGTH])
            else:
                tags["mlflow.parentRunId"] = self.ensure_run(PARENT_KEY)
                name = f"{self._stored_runs[PARENT_KEY].name}: {snapshot.name}"
            self._is_synchronized = False  # If the response is lost, the run may exist anyway.
            run = self.client.create_run(self.experiment_id, tags=tags, run_name=name[:250])
            self._is_synchronized = True
            self._stored_runs[key] = _StoredRun(run.info.run_id, name, RunState.RUNNING, tags=tags)
        self._snapshots.pop(key, None)
        return self._stored_runs[key].run_id

    def flush(self) -> bool:
        """Wait for the pending requests, and return whether the record is complete."""
        return self._queue.flush(FLUSH_TIMEOUT_SECONDS) and not self.errors

    def close(self, parent_state: RunState) -> None:
        """End every run that is still running, including those of an earlier driver that was killed."""

        def end_running_runs() -> None:
            for key, stored_run in self._stored_runs.items():
                if stored_run.state == RunState.RUNNING and key not in self.errors:
                    state = parent_state if key == PARENT_KEY else RunState.INTERRUPTED
                    self.submit_action(key, partial(self._set_state, stored_run, state))

        self._queue.flush(_CLOSE_TIMEOUT_SECONDS)
        self.submit_action("close", end_running_runs)
        if not self._queue.flush(_CLOSE_TIMEOUT_SECONDS) or self.errors:
            logger.warning("The MLflow record is incomplete. Run the same command again to complete it.")
        self._queue.close()

    def _make_unique_name(self, name: str) -> str:
        """Add a suffix if the parent run of another run directory has `name`."""
        pattern = re.sub(r"[^\w .-]", "_", name)  # A filter cannot quote every character. `_` matches any.
        query = f"tags.`{_KEY_TAG}` = '{PARENT_KEY}' AND attributes.run_name LIKE '{pattern}'"
        runs = self.client.search_runs([self.experiment_id], query)
        return f"{name}-{self.owner_id[:8]}" if any(run.info.run_name == name for run in runs) else name

    def _synchronize(self) -> None:
        self.client, self.experiment_id = self._open_experiment()
        for run in self._iterate_own_runs():
            state = RunState.RUNNING if run.info.status == "RUNNING" else run.data.tags.get(_STATE_TAG, "")
            stored_run = _StoredRun(run.info.run_id, run.info.run_name, state, params=dict(run.data.params))
            self._stored_runs.setdefault(run.data.tags[_KEY_TAG], stored_run)
        self._is_synchronized = True

    def _iterate_own_runs(self) -> Iterator[Run]:
        query = f"tags.`{OWNER_TAG}` = '{self.owner_id}'"
        page_token = None
        while True:
            page = self.client.search_runs([self.experiment_id], query, max_results=200, page_token=page_token)
            yield from page
            if not (page_token := page.token):
                return

    def _send_snapshot(self, key: str, snapshot: RunSnapshot) -> None:
        self.ensure_run(key)
        stored_run = self._stored_runs[key]
        # An ended child is complete. The parent of a rerun gets new metrics even if it ended before.
        if stored_run.state == snapshot.state != RunState.RUNNING and key != PARENT_KEY:
            return
        params = _format_values(snapshot.params) | stored_run.params  # MLflow rejects a changed parameter.
        tags = _format_values(snapshot.tags)
        if stored_run.state == RunState.FAILED and key != PARENT_KEY:
            tags.setdefault(REASON_TAG, "")
        self.client.log_batch(  # Only the changes, because MLflow runs one query for each tag.
            stored_run.run_id,
            [
                Metric(point.key, point.value, int(point.timestamp * 1000), point.step)
                for point in snapshot.metrics
                if point not in stored_run.metrics
            ],
            [Param(*item) for item in params.items() - stored_run.params.items()],
            [RunTag(*item) for item in tags.items() - stored_run.tags.items()],
        )
        stored_run.metrics = set(snapshot.metrics) if snapshot.state is RunState.RUNNING else set()
        stored_run.params = params
        stored_run.tags = tags
        if snapshot.datasets and not stored_run.has_datasets:
            self.client.log_inputs(stored_run.run_id, list(map(_make_dataset_input, snapshot.datasets)))
            stored_run.has_datasets = True
        if stored_run.state != snapshot.state:
            self._set_state(stored_run, snapshot.state)

    def _set_state(self, stored_run: _StoredRun, state: RunState) -> None:
        self.client.set_tag(stored_run.run_id, _STATE_TAG, state.value)
        if state is RunState.RUNNING:
            self.client.update_run(stored_run.run_id, status="RUNNING")
        else:
            self.client.set_terminated(stored_run.run_id, _MLFLOW_STATUSES[state])
        stored_run.state = state

    def _format_error(self, error: Exception) -> str:
        return self.tracking_uri.redact_credentials(str(error))[:300]

    def _report_outage(self, error: Exception) -> None:
        logger.warning(
            f"A request to MLflow at {self.tracking_uri.redacted} failed. Training continues while it is retried: "
            f"{self._format_error(error)}"
        )

    def _report_rejection(self, key: str, error: Exception) -> None:
        if key not in self.errors:
            logger.warning(f"MLflow rejected the request for {key!r}, which is skipped: {self._format_error(error)}")
        self.errors[key] = self._format_error(error)


def _make_dataset_input(use: DatasetUse) -> DatasetInput:
    source_type = use.uri.partition("://")[0] if "://" in use.uri else "local"
    profile = json.dumps({"num_rows": use.image_count})
    dataset = Dataset(use.name[:500], use.digest, source_type, json.dumps({"uri": use.uri}), profile=profile)
    return DatasetInput(dataset, [InputTag("mlflow.data.context", use.role)])


def _format_values(values: dict[str, Any]) -> dict[str, str]:
    return {name: str(value)[:6000] for name, value in values.items()}

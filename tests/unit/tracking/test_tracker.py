"""The tracker and the registry alone, against MLflow's real SQLite store."""

import shutil

import pytest
from tiny import create_untrained_classifier

from raysfda.errors import InputError
from raysfda.models.directory import save_model
from raysfda.storage import StoragePath
from raysfda.tracking import request_queue
from raysfda.tracking.client import open_experiment
from raysfda.tracking.registry import register_model
from raysfda.tracking.tracker import PARENT_KEY, MetricPoint, RunSnapshot, RunState, Tracker
from raysfda.tracking.uri import TrackingUri

pytestmark = pytest.mark.usefixtures("shorten_retry_delay")


@pytest.fixture
def shorten_retry_delay(monkeypatch):
    monkeypatch.setattr(request_queue, "_MAX_RETRY_DELAY_SECONDS", 0.01)


@pytest.fixture(scope="module")
def empty_database(tmp_path_factory):
    path = tmp_path_factory.mktemp("database") / "mlflow.db"
    open_experiment(TrackingUri(f"sqlite:///{path}"), "Default", None)
    return path


@pytest.fixture
def start_tracker(empty_database, tmp_path):
    tracking_uri = TrackingUri(f"sqlite:///{shutil.copy(empty_database, tmp_path)}")
    trackers = []

    def start(owner_id="owner"):
        tracker = Tracker(tracking_uri, "raysfda", owner_id, (tmp_path / "mlartifacts").as_uri())
        tracker.start()
        tracker.update_run(PARENT_KEY, RunSnapshot("parent", RunState.RUNNING))
        trackers.append(tracker)
        return tracker

    yield start
    for tracker in trackers:
        tracker.close(RunState.FINISHED)


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = StoragePath.parse(tmp_path_factory.mktemp("model"))
    save_model(create_untrained_classifier("test_resnet"), directory)
    return directory


def make_snapshot(name, state, epoch_count):
    points = [MetricPoint("score", epoch / 10, 1000 + epoch, epoch) for epoch in range(1, epoch_count + 1)]
    return RunSnapshot(name, state, {"lr": 0.1}, {}, points)


def read_statuses(tracker):
    runs = tracker.client.search_runs([tracker.experiment_id])
    return sorted((run.info.run_name.removeprefix("parent: "), run.info.status) for run in runs)


def lose_first_response(monkeypatch, method_name):
    """Make one call of a client method take effect and then raise."""
    from mlflow import MlflowClient

    method = getattr(MlflowClient, method_name)

    def call_and_raise(*args, **kwargs):
        monkeypatch.setattr(MlflowClient, method_name, method)
        method(*args, **kwargs)
        raise ConnectionResetError

    monkeypatch.setattr(MlflowClient, method_name, call_and_raise)


def test_second_tracker_completes_record_without_duplicates(start_tracker):
    first = start_tracker()
    first.update_run("trial", make_snapshot("trial", RunState.RUNNING, 2))
    first.close(RunState.INTERRUPTED)
    assert read_statuses(first) == [("parent", "KILLED"), ("trial", "KILLED")]
    second = start_tracker()
    second.update_run("trial", make_snapshot("trial", RunState.FINISHED, 3))
    assert second.flush()
    assert read_statuses(second) == [("parent", "RUNNING"), ("trial", "FINISHED")]
    history = second.client.get_metric_history(second.get_run_id("trial"), "score")
    assert sorted(metric.step for metric in history) == [1, 2, 3]


def test_deleted_run_is_reported_once_and_blocks_nothing(start_tracker, caplog):
    tracker = start_tracker()
    tracker.update_run("deleted", make_snapshot("deleted", RunState.RUNNING, 1))
    tracker.flush()
    tracker.client.delete_run(tracker.get_run_id("deleted"))
    for epoch_count in (2, 3):
        tracker.update_run("deleted", make_snapshot("deleted", RunState.RUNNING, epoch_count))
        tracker.update_run("later", make_snapshot("later", RunState.FINISHED, 1))
        assert not tracker.flush()
    assert ("later", "FINISHED") in read_statuses(tracker)
    assert list(tracker.errors) == ["deleted"]
    assert caplog.text.count("MLflow rejected the request for 'deleted'") == 1


def test_request_that_keeps_failing_blocks_nothing(start_tracker):
    tracker = start_tracker()

    def fail_until_later_run_exists():
        if not tracker.get_run_id("later"):
            raise ConnectionResetError

    tracker.submit_action("upload", fail_until_later_run_exists)
    tracker.update_run("later", make_snapshot("later", RunState.FINISHED, 1))
    assert tracker.flush()


def test_lost_responses_create_no_duplicates(start_tracker, model_directory, monkeypatch):
    for method_name in (
        "create_run",
        "create_registered_model",
        "create_logged_model",
        "log_model_artifacts",
        "log_outputs",
        "create_model_version",
    ):
        lose_first_response(monkeypatch, method_name)
    tracker = start_tracker()
    tracker.submit_action("register", lambda: register_model(tracker, "teacher", model_directory, {}, is_best=True))
    assert tracker.flush()
    client = tracker.client
    assert read_statuses(tracker) == [("parent", "RUNNING")]
    assert [(version.name, int(version.version)) for version in client.search_model_versions()] == [("teacher", 1)]
    assert [model.status for model in client.search_logged_models([tracker.experiment_id])] == ["READY"]
    assert len(client.get_run(tracker.get_run_id()).outputs.model_outputs) == 1


@pytest.mark.parametrize("uri", ["databricks", "databricks://profile", "databricks-uc", "uc:http://127.0.0.1:1"])
def test_databricks_uri_is_rejected(uri):
    with pytest.raises(InputError, match="not supported: Databricks"):
        TrackingUri.resolve(uri, StoragePath.parse("runs/first"))


@pytest.mark.parametrize(
    ("uri", "out", "expected"),
    [
        ("postgresql://user:password@db/mlflow", "/data/runs/first", "file:///data/runs/mlartifacts"),
        ("mysql+pymysql://db/mlflow", "s3://bucket/runs/first", "s3://bucket/runs/mlartifacts"),
        ("sqlite:////data/mlflow.db", "s3://bucket/runs/first", "file:///data/mlartifacts"),
        ("https://mlflow.example", "/data/runs/first", None),
    ],
)
def test_artifact_location_is_never_working_directory(uri, out, expected):
    run_directory = StoragePath.parse(out)
    assert TrackingUri.resolve(uri, run_directory).get_artifact_location(run_directory) == expected


def test_experiment_in_ray_working_directory_is_rejected(start_tracker):
    tracker = start_tracker()
    tracker.client.create_experiment("temporary", "/tmp/ray/runtime_resources/working_dir_files/_ray_pkg_1/mlruns")
    with pytest.raises(InputError, match="Ray's temporary directory"):
        Tracker(tracker.tracking_uri, "temporary", "owner", None).start()

"""Model directories, run directories and the MLflow database that commit 33d0eb8 wrote."""

import json
import tarfile
from pathlib import Path

import pandas as pd
import pytest
from processes import TESTS_DIRECTORY
from run_checks import assert_run_complete, read_mlflow_runs, read_weights_hash

from raysfda import api

FINISHED_RUNS = ["finished", "guided", "multi-target", "sticker", "imported"]
INTERRUPTED_RUNS = ["interrupted-source", "interrupted-trial", "interrupted-sticker", "interrupted-student"]
IN_PROCESS = {"resources.ray": False, "distill.trials": 1}


@pytest.fixture
def requests(tmp_path, monkeypatch):
    """Extract the archive into the working directory, and return the arguments of each run."""
    with tarfile.open(TESTS_DIRECTORY / "fixtures" / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    arguments = json.loads(Path("requests.json").read_text())
    return {name: request | {"out": f"runs/{name}"} for name, request in arguments.items()}


def read_epoch_files(run_name):
    return {path: path.read_bytes() for path in Path("runs", run_name).rglob("epoch-*.json")}


def assert_predictions_match(model, expected_path):
    pd.testing.assert_frame_equal(api.predict(model, "images/dusk"), pd.read_parquet(expected_path), atol=1e-4)


def test_every_model_directory_predicts_as_released(requests):
    expected_paths = list(Path("expected").rglob("*.parquet"))
    assert len(expected_paths) == 21
    for path in expected_paths:
        assert_predictions_match(path.relative_to("expected").with_suffix(""), path)


def test_registered_models_load_from_moved_database(requests):
    for directory_name, uri in api.load_result("runs/multi-target").mlflow["models"].items():
        assert_predictions_match(uri, f"expected/runs/multi-target/models/{directory_name}.parquet")


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_finished_run_reports_resumes_and_extends(name, requests):
    released = api.load_result(f"runs/{name}")
    released_fields = json.loads(Path(released.out, "result.json").read_text())
    assert "Learning curves" in Path(api.report(released.out)).read_text()
    client = read_mlflow_runs(released)[0]
    assert [artifact.path for artifact in client.list_artifacts(released.mlflow["run_id"])] == ["report.html"]

    epoch_files = read_epoch_files(name)
    hashes = [read_weights_hash(released.path(target.teacher)) for target in released.targets.values()]
    resumed = api.tune(**requests[name])
    assert read_epoch_files(name) == epoch_files
    assert [read_weights_hash(resumed.path(target.teacher)) for target in resumed.targets.values()] == hashes
    assert resumed.table().equals(released.table())
    assert resumed.mlflow["run_id"] == released.mlflow["run_id"]
    assert all(uri.endswith("/1") and f"/{name}-" in uri for uri in resumed.mlflow["models"].values())
    assert json.loads(Path(resumed.out, "result.json").read_text()).keys() >= released_fields.keys()

    # With no key set, every value and distribution is the stored one. For `sticker`, those of version 0.1.0.
    extended = api.tune(**requests[name] | {"trials": 3, "set": IN_PROCESS})
    assert_run_complete(extended, trial_count=3)
    assert list(extended.trials()) == list(released.trials())
    assert epoch_files.items() <= read_epoch_files(name).items()


@pytest.mark.parametrize("name", INTERRUPTED_RUNS)
def test_interrupted_run_resumes_from_its_checkpoint(name, requests):
    epoch_files = read_epoch_files(name)
    result = api.tune(**requests[name])
    assert_run_complete(result, trial_count=requests[name]["trials"])
    assert epoch_files.items() < read_epoch_files(name).items()


def test_only_trials_that_did_not_diverge_are_retried(requests):
    assert api.load_result("runs/failed-trials").targets["dusk"].trials["failed"] == 5
    assert api.tune(**requests["failed-trials"] | {"set": IN_PROCESS}).targets["dusk"].trials["failed"] >= 2
    trials = [json.loads(path.read_text()) for path in Path("runs/failed-trials").rglob("trial.json")]
    assert all("diverged" in trial["reason"] for trial in trials if trial["status"] == "failed")
    assert sum("failure" not in trial and trial["status"] == "failed" for trial in trials) == 2

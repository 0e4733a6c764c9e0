"""Ownership of registered names, and run directories that move with their database."""

import shutil

import pytest
from mlflow import MlflowClient
from mlflow.exceptions import RestException
from run_checks import assert_run_complete, read_mlflow_runs
from tiny import TINY

from raysfda import api


def assert_uri_loads_teacher(result, domain, uri=None):
    expected = api.predict(result.path("models/teacher-dusk"), domain)
    uri = uri or result.mlflow["models"]["teacher-dusk"]
    assert api.predict(uri, domain, tracking_uri=result.mlflow["tracking_uri"]).equals(expected)


def test_second_run_with_same_name_does_not_move_alias(run_options, domains, tmp_path):
    first = api.run("conmix", **run_options | {"out": tmp_path / "january" / "shared-name"})
    options = {"out": tmp_path / "february" / "shared-name", "source_model": None, "source": domains["fog"]}
    second = api.run("conmix", **run_options | options)
    assert second.mlflow["models"]["teacher-dusk"].startswith("models:/shared-name-teacher-dusk-")
    assert api.run("conmix", **run_options | options).mlflow["models"] == second.mlflow["models"]
    assert_uri_loads_teacher(first, domains["dusk"], "models:/shared-name-teacher-dusk@best")
    for result in (first, second):
        assert_run_complete(result, trial_count=1)
        assert_uri_loads_teacher(result, domains["dusk"])


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_relocated_runs_load_and_write_beside_their_database(relocate, run_options, domains, tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    api.run("conmix", **run_options | {"out": tmp_path / "old runs" / "first"})
    relocate(tmp_path / "old runs", tmp_path / "new runs")
    old_paths = set(tmp_path.glob("old runs/**"))

    result = api.load_result(tmp_path / "new runs" / "first")
    assert result.mlflow["tracking_uri"] == f"sqlite:///{tmp_path}/new runs/mlflow.db"
    api.run("conmix", **run_options | {"out": tmp_path / "new runs" / "second"})
    assert len(list(tmp_path.glob("new runs/mlartifacts/models/*"))) == 2
    assert set(tmp_path.glob("old runs/**")) == old_paths
    shutil.rmtree(tmp_path / "old runs", ignore_errors=True)
    assert_uri_loads_teacher(result, domains["dusk"])


def test_database_copied_without_artifacts_keeps_their_location(run_options, domains, tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    result = api.run("conmix", **run_options | {"out": tmp_path / "runs" / "first"})
    result.mlflow["tracking_uri"] = f"sqlite:///{shutil.copy(tmp_path / 'runs' / 'mlflow.db', tmp_path)}"
    assert_uri_loads_teacher(result, domains["dusk"])


def test_denied_registry_is_reported_and_later_runs_are_recorded(run_options, domains, monkeypatch, caplog):
    def deny_request(*args, **kwargs):
        raise RestException({"error_code": "PERMISSION_DENIED", "message": "no access to the registry"})

    run_options |= {"target": [domains["dusk"], domains["fog"]], "set": TINY}
    with monkeypatch.context() as context:
        context.setattr(MlflowClient, "create_registered_model", deny_request)
        result = api.run("conmix", **run_options | {"out": run_options["out"].with_name("denied")})
    _, parent, children = read_mlflow_runs(result)
    assert parent.info.status == "FINISHED"
    assert "denied: student trial 0" in [run.info.run_name for run in children]
    assert (result.mlflow["complete"], result.mlflow["models"], len(result.mlflow["errors"])) == (False, {}, 3)
    assert "no access to the registry" in caplog.text
    assert_run_complete(api.run("conmix", **run_options | {"out": result.out}), trial_count=1)

"""Assertions on what a finished run has written to its directory and to MLflow."""

from raysfda.models.directory import load_model, read_manifest
from raysfda.storage import StoragePath


def read_weights_hash(model_directory):
    return read_manifest(StoragePath.parse(model_directory))[1]


def read_mlflow_runs(result):
    """Return a client, the parent run and its children."""
    from mlflow import MlflowClient

    client = MlflowClient(result.mlflow["tracking_uri"])
    parent = client.get_run(result.mlflow["run_id"])
    query = f"tags.`raysfda.out_id` = '{parent.data.tags['raysfda.out_id']}'"
    runs = client.search_runs([parent.info.experiment_id], query)
    return client, parent, [run for run in runs if run.info.run_id != parent.info.run_id]


def read_run_statuses(tracking_uri):
    from mlflow import MlflowClient

    client = MlflowClient(tracking_uri)
    runs = client.search_runs([client.get_experiment_by_name("raysfda").experiment_id])
    assert runs
    return {run.info.status for run in runs}


def summarize_outcome(result):
    """Return the weights' hashes and the epochs' metrics, which equal runs share."""
    models = [result.source_model, result.student, *(target.teacher for target in result.targets.values())]
    epochs = result.trials().drop(columns="seconds").to_csv()
    return [read_weights_hash(result.path(model)) for model in models if model], epochs


def assert_run_complete(result, trial_count):
    """Check the trial count, the models, and that each trial has one MLflow run with each epoch once."""
    client, parent, children = read_mlflow_runs(result)
    assert result.mlflow["complete"]
    assert parent.info.status == "FINISHED"
    assert [run.info.run_name for run in children if run.info.status == "RUNNING"] == []
    assert len({run.data.tags["raysfda.key"] for run in children}) == len(children)
    epochs = result.trials()
    for name, target in result.targets.items():
        assert target.trials["finished"] + target.trials["pruned"] == trial_count
        assert target.trials["failed"] == 0
        load_model(StoragePath.parse(result.path(target.teacher)))
        runs = [run for run in children if run.info.run_name.split(": ", 1)[-1].startswith(f"{name} trial")]
        assert len(runs) == trial_count
        for run in runs:
            trial_epochs = epochs[(epochs.target == name) & (epochs.trial == int(run.info.run_name.split()[-1]))]
            steps = sorted(metric.step for metric in client.get_metric_history(run.info.run_id, "score"))
            assert steps == trial_epochs.epoch.tolist() == list(range(1, len(trial_epochs) + 1))
    assert len(result.mlflow["models"]) == len(result.targets) + bool(result.student)
    for directory_name, uri in result.mlflow["models"].items():
        version = client.get_model_version(*uri.removeprefix("models:/").split("/"))
        assert version.run_id == parent.info.run_id
        assert version.tags["weights_sha256"] == read_weights_hash(result.path(f"models/{directory_name}"))
        is_rejected = directory_name == "student" and result.student_rejection
        assert version.aliases == ([] if is_rejected else ["best"])

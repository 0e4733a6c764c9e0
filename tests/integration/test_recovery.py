"""Faults in a run in this process. test_ray_*.py have the faults that need several processes."""

import errno
import itertools
import os
import shutil

import pytest
import torch
from run_checks import assert_run_complete, read_mlflow_runs, read_weights_hash, summarize_outcome
from services import find_free_port, start_mlflow_server
from tiny import TINY

from raysfda import api
from raysfda.errors import InputError, RunError
from raysfda.execution.local import LocalRunner
from raysfda.methods.conmix import Conmix
from raysfda.runs.lock import lock_run_directory
from raysfda.storage import StoragePath
from raysfda.tracking import tracker
from raysfda.training.loop import Trainer


@pytest.fixture
def trained_epochs(monkeypatch):
    epochs = []
    train_epoch = Trainer._train_epoch

    def record_and_train(trainer, *args):
        epochs.append(trainer.epoch)
        return train_epoch(trainer, *args)

    monkeypatch.setattr(Trainer, "_train_epoch", record_and_train)
    return epochs


def raise_in_epoch(monkeypatch, epoch, error):
    train_epoch = Trainer._train_epoch

    def raise_or_train(trainer, *args):
        if trainer.epoch + 1 == epoch:
            raise error
        return train_epoch(trainer, *args)

    monkeypatch.setattr(Trainer, "_train_epoch", raise_or_train)


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_fault_during_write_repeats_at_most_one_epoch(error, domains, tmp_path, trained_epochs):
    options = {"source": domains["studio"], "target": domains["dusk"], "trials": 3, "set": TINY}
    expected = summarize_outcome(api.tune("conmix", **options, out=tmp_path / "baseline"))
    baseline_epoch_count = len(trained_epochs)
    trained_epochs.clear()
    replace_file = os.replace
    for fault_count in itertools.count():
        write_counter = itertools.count(1)

        def replace_or_raise(source, destination, write_counter=write_counter):
            if str(destination).startswith(str(tmp_path / "faulty")) and next(write_counter) == 17:
                raise error
            replace_file(source, destination)

        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(os, "replace", replace_or_raise)
            try:
                result = api.tune("conmix", **options, out=tmp_path / "faulty")
                break
            except type(error):
                assert fault_count < 20
    assert fault_count >= 3
    assert len(trained_epochs) <= baseline_epoch_count + fault_count
    assert summarize_outcome(result) == expected
    assert not list(tmp_path.rglob("*.partial"))
    assert_run_complete(result, trial_count=3)


def test_resumed_trial_retains_epochs_when_pruned_immediately(run_options, monkeypatch):
    run_options["set"]["adapt.epochs"] = 5
    with monkeypatch.context() as context, pytest.raises(KeyboardInterrupt):
        raise_in_epoch(context, 4, KeyboardInterrupt())
        api.tune("conmix", **run_options, trials=1)
    result = api.tune("conmix", **run_options, trials=1, time_budget="0.000000001s")
    assert result.trials().epoch.tolist() == [0, 1, 2, 3]
    assert_run_complete(result, trial_count=1)


def test_rerun_repeats_nothing_and_more_trials_extend_study(run_options, tmp_path, trained_epochs):
    first = api.tune("conmix", **run_options, trials=3)
    client = read_mlflow_runs(first)[0]
    report_path = run_options["out"] / "report.html"
    report_path.write_text("report")
    client.log_artifact(first.mlflow["run_id"], report_path)
    trained_epochs.clear()
    assert api.tune("conmix", **run_options, trials=3).targets == first.targets
    assert not trained_epochs
    assert report_path.exists()
    assert len(client.search_model_versions(f"run_id = '{first.mlflow['run_id']}'")) == 1

    extended = api.tune("conmix", **run_options, trials=8)
    assert_run_complete(extended, trial_count=8)
    assert not report_path.exists()
    assert client.list_artifacts(first.mlflow["run_id"]) == []
    baseline = api.tune("conmix", **run_options | {"out": tmp_path / "baseline"}, trials=8)
    assert summarize_outcome(extended) == summarize_outcome(baseline)
    assert sum("winner" in run.data.tags for run in read_mlflow_runs(extended)[2]) == 1


def test_changed_settings_changed_data_and_second_driver_are_rejected(run_options, tmp_path):
    run_options["target"] = shutil.copytree(run_options["target"], tmp_path / "dusk")
    result = api.run("conmix", **run_options)
    with pytest.raises(InputError, match=r"adapt\.epochs was 3 and is now 4"):
        api.run("conmix", **run_options | {"set": TINY | {"adapt.epochs": 4}})
    with lock_run_directory(StoragePath.parse(run_options["out"])), pytest.raises(InputError, match="Another raysfda"):
        api.run("conmix", **run_options)
    (run_options["target"] / "bike" / "0.png").unlink()
    with pytest.raises(InputError, match="--target dusk"):
        api.run("conmix", **run_options)
    assert api.load_result(run_options["out"]) == result


@pytest.mark.parametrize("content", ['{"format": 1, "lr": 0.1}', "[1, 2]", "", '{"id": "a"'])
def test_run_json_of_another_program_is_rejected_and_unchanged(run_options, content):
    run_options["out"].mkdir()
    (run_options["out"] / "run.json").write_text(content)
    with pytest.raises(InputError, match="not written by raysfda"):
        api.run("conmix", **run_options)
    assert [path.read_text() for path in run_options["out"].iterdir()] == [content]


def test_directories_of_other_programs_are_rejected(run_options, domains, source_model):
    (run_options["out"] / "models").mkdir(parents=True)
    with pytest.raises(InputError, match="not a run directory"):
        api.run("conmix", **run_options)
    with pytest.raises(InputError, match="not empty"):
        api.train_source("conmix", source=domains["studio"], out=source_model, set=TINY)


def test_out_of_memory_fails_only_its_own_trial(run_options, monkeypatch):
    get_objectives = Conmix.objectives

    def raise_out_of_memory(method):
        return torch.empty(2**50) if method.config.batch_size == 48 else get_objectives(method)

    monkeypatch.setattr(Conmix, "objectives", raise_out_of_memory)
    run_options["set"]["search.adapt.batch_size"] = {"choice": [16, 48]}
    assert 0 < api.tune("conmix", **run_options, trials=5).targets["dusk"].trials["failed"] < 5


def test_same_command_retries_failed_trials_from_their_checkpoints(run_options, tmp_path, monkeypatch, trained_epochs):
    with monkeypatch.context() as context, pytest.raises(RunError, match=r"Every trial.*retries.*out of memory"):
        raise_in_epoch(context, 3, torch.OutOfMemoryError("CUDA out of memory"))
        api.run("conmix", **run_options)
    result = api.run("conmix", **run_options)
    assert trained_epochs == [0, 1, 2]
    assert_run_complete(result, trial_count=1)
    assert not any(run.data.tags.get("reason") for run in read_mlflow_runs(result)[2])
    assert summarize_outcome(result) == summarize_outcome(api.run("conmix", **run_options | {"out": tmp_path / "new"}))


def test_workers_need_no_texture_files(domains, tmp_path, monkeypatch):
    def train_source(name):
        textures = shutil.copytree(domains["fog"], tmp_path / "textures", dirs_exist_ok=True)
        settings = TINY | {"source.epochs": 1, "source.sticker.textures": str(textures)}
        return read_weights_hash(
            api.train_source("sticker", source=domains["studio"], out=tmp_path / name, set=settings)
        )

    expected = train_source("baseline")
    run_job = LocalRunner.run_job

    def delete_textures_and_run(runner, job):
        shutil.rmtree(tmp_path / "textures", ignore_errors=True)
        return run_job(runner, job)

    monkeypatch.setattr(LocalRunner, "run_job", delete_textures_and_run)
    assert train_source("remote") == expected


def test_search_continues_during_mlflow_outage_and_rerun_completes_record(run_options, tmp_path, monkeypatch, caplog):
    port = find_free_port()
    run_options["tracking_uri"] = f"http://me:s3cret@127.0.0.1:{port}"
    with monkeypatch.context() as context:
        context.setattr(tracker, "FLUSH_TIMEOUT_SECONDS", 0)
        assert not api.tune("conmix", **run_options, trials=2).mlflow["complete"]
    with start_mlflow_server(tmp_path, port):
        result = api.tune("conmix", **run_options, trials=2)
        assert_run_complete(result, trial_count=2)
    assert "same command again" in caplog.text
    assert "s3cret" not in caplog.text + str(result)
    assert not any(b"s3cret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())

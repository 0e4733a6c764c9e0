import json

import numpy as np
import pytest
import torch

from raysfda.storage import StoragePath
from raysfda.training.checkpoints import CheckpointManager, EpochFile, EpochResult


def write_epoch(manager, epoch, commit=True):
    manager.save_checkpoint(epoch, EpochFile.WEIGHTS, {"weight": torch.tensor(epoch)})
    manager.save_checkpoint(epoch, EpochFile.TRAINER_STATE, {"epoch": epoch})
    if commit:
        result = EpochResult(epoch=epoch, metrics={"score": 0.5}, time=7, last=False)
        manager.commit_epoch(result, {"classes": np.array([epoch])})


@pytest.fixture
def manager(tmp_path):
    manager = CheckpointManager(StoragePath.parse(tmp_path))
    for epoch in (1, 2, 3):
        write_epoch(manager, epoch)
    return manager


def list_checkpoints(directory):
    return sorted(path.name for path in directory.iterdir() if path.suffix in (".pt", ".partial"))


def test_only_committed_epochs_are_read_in_numeric_order(manager):
    write_epoch(manager, 1000)
    write_epoch(manager, 999)
    write_epoch(manager, 1001, commit=False)
    assert [result.epoch for result in manager.read_epoch_results()] == [1, 2, 3, 999, 1000]
    assert manager.read_predictions(999)["classes"].tolist() == [999]
    assert manager.load_checkpoint(2, EpochFile.WEIGHTS)["weight"] == 2


def test_epoch_file_has_stored_field_names(manager, tmp_path):
    expected = {"epoch": 1, "metrics": {"score": 0.5}, "time": 7, "last": False, "device": ""}
    assert json.loads((tmp_path / "epoch-001.json").read_text()) == expected


def test_running_job_retains_best_weights_and_resume_files(manager, tmp_path):
    (tmp_path / "epoch-002.npz.ab.partial").touch()
    (tmp_path / "epoch-004.weights.pt.ab.partial").touch()
    manager.delete_stale_checkpoints(retained_epochs=[1], resume_epoch=3)
    assert list_checkpoints(tmp_path) == [
        "epoch-001.weights.pt",
        "epoch-003.state.pt",
        "epoch-003.weights.pt",
        "epoch-004.weights.pt.ab.partial",
    ]


def test_deleting_all_checkpoints_retains_results_and_predictions(manager, tmp_path):
    manager.delete_stale_checkpoints()
    assert list_checkpoints(tmp_path) == []
    assert len(manager.read_epoch_results()) == len(list(tmp_path.glob("*.npz"))) == 3


def test_reset_deletes_epochs_only_if_latest_checkpoint_is_missing(manager, tmp_path):
    (tmp_path / "trial.json").touch()
    manager.reset_unless_resumable()
    assert len(manager.read_epoch_results()) == 3
    manager.delete_stale_checkpoints()
    manager.reset_unless_resumable()
    assert [path.name for path in tmp_path.iterdir()] == ["trial.json"]

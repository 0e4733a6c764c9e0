"""The directory in which a job stores each epoch. The study and the MLflow record are rebuilt from it.

An epoch's JSON file is written last, so its other files are valid only once that file exists.
"""

import io
import re
from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field
from torch.utils.serialization import config as serialization_config

from raysfda.models.classifier import Classifier
from raysfda.models.directory import load_model
from raysfda.models.predictions import read_arrays, write_arrays
from raysfda.storage import PARTIAL_SUFFIX, StoragePath

_EPOCH_FILE_PATTERN = re.compile(r"epoch-(?P<epoch>\d+)\.(?P<suffix>.+)")


class EpochFile(StrEnum):
    """The suffixes of an epoch's files."""

    RESULT = "json"
    PREDICTIONS = "npz"
    WEIGHTS = "weights.pt"
    TRAINER_STATE = "state.pt"


class EpochResult(BaseModel):
    """The schema of epoch-NNN.json."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)

    epoch: int  # 0 for the source model.
    metrics: dict[str, float]
    timestamp: float = Field(alias="time")
    is_last: bool = Field(alias="last")
    device: str = ""


@dataclass(frozen=True)
class CheckpointManager:
    directory: StoragePath

    def get_path(self, epoch: int, kind: EpochFile) -> StoragePath:
        return self.directory / f"epoch-{epoch:03d}.{kind}"

    def _list_files(self) -> list[tuple[int, str, StoragePath]]:
        """Return the epoch, suffix and path of each file, in epoch order."""
        matches = filter(None, map(_EPOCH_FILE_PATTERN.fullmatch, self.directory.list_names()))
        files = [(int(match["epoch"]), match["suffix"], self.directory / match.string) for match in matches]
        return sorted(files, key=lambda file: file[0])

    def read_epoch_results(self) -> list[EpochResult]:
        paths = [path for _, suffix, path in self._list_files() if suffix == EpochFile.RESULT]
        return [EpochResult.model_validate(path.read_json()) for path in paths]

    def commit_epoch(self, result: EpochResult, predictions: dict[str, np.ndarray]) -> None:
        write_arrays(self.get_path(result.epoch, EpochFile.PREDICTIONS), predictions)
        self.get_path(result.epoch, EpochFile.RESULT).write_json(result.model_dump())

    def read_predictions(self, epoch: int) -> dict[str, np.ndarray]:
        return read_arrays(self.get_path(epoch, EpochFile.PREDICTIONS))

    def save_checkpoint(self, epoch: int, kind: EpochFile, value: Any) -> None:
        # torch never verifies the CRCs, and computing them takes longer than the write.
        disable_crc = serialization_config.patch({"save.compute_crc32": False})  # type: ignore[attr-defined]
        with self.get_path(epoch, kind).open_atomic() as file, disable_crc:
            try:
                torch.save(value, file)
            except RuntimeError as error:  # torch wraps the OSError of a full disk.
                raise error.__context__ or error from None

    def load_checkpoint(self, epoch: int, kind: EpochFile) -> Any:
        return torch.load(io.BytesIO(self.get_path(epoch, kind).read()), map_location="cpu", weights_only=True)

    def load_model(self, initial_model: StoragePath, epoch: int) -> Classifier:
        """Return the model after `epoch`. A checkpoint omits the frozen tensors of `initial_model`."""
        model = load_model(initial_model)
        if epoch:
            self.load_weights(model, epoch)
        return model

    def load_weights(self, model: Classifier, epoch: int) -> None:
        model.load_state_dict(model.state_dict() | self.load_checkpoint(epoch, EpochFile.WEIGHTS))

    def delete_stale_checkpoints(self, retained_epochs: Collection[int] = (), resume_epoch: int | None = None) -> None:
        """Delete weights, trainer states and partial files.

        Args:
            retained_epochs: The epochs whose weights are retained.
            resume_epoch: For a running job, the first epoch from which all files are retained.
        """
        for epoch, suffix, path in self._list_files():
            is_checkpoint = suffix in (EpochFile.WEIGHTS, EpochFile.TRAINER_STATE) or suffix.endswith(PARTIAL_SUFFIX)
            is_retained = suffix == EpochFile.WEIGHTS and epoch in retained_epochs
            if is_checkpoint and not is_retained and (resume_epoch is None or epoch < resume_epoch):
                path.delete()

    def reset_unless_resumable(self) -> None:
        """Delete all epochs if the checkpoint of the latest is missing, so that the job starts again."""
        for result in self.read_epoch_results()[-1:]:
            if not self.get_path(result.epoch, EpochFile.WEIGHTS).is_file():
                for _, _, path in reversed(self._list_files()):
                    path.delete()

"""The output of a prediction pass, and its stored forms."""

import io
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from raysfda.storage import StoragePath

TOP_K = 5

# Array names in .npz files. They are a stored format.
PROBS_ARRAY = "probs"
FEATURES_ARRAY = "features"
CLASSES_ARRAY = "classes"


@dataclass(frozen=True)
class Predictions:
    probs: Tensor  # (N, K)
    features: Tensor  # (N, D), the linear classifier's input.

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray], device: torch.device) -> Self:
        """Invert `to_arrays`, with the tensors on `device`."""
        return cls(
            probs=torch.from_numpy(arrays[PROBS_ARRAY]).to(device),
            features=torch.from_numpy(arrays[FEATURES_ARRAY]).to(device),
        )

    @property
    def labels(self) -> Tensor:
        return self.probs.argmax(1)

    def to(self, device: torch.device) -> "Predictions":
        return Predictions(self.probs.to(device), self.features.to(device))

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return all probabilities and features, for `write_arrays`."""
        return {
            PROBS_ARRAY: self.probs.cpu().numpy(),
            FEATURES_ARRAY: self.features.cpu().numpy(),
        }

    def to_top_k(self) -> dict[str, np.ndarray]:
        """Return the compact form that is stored for every candidate.

        It has int16 class indices and their float16 probabilities in descending order, both of
        shape (N, min(TOP_K, K)).
        """
        top_k = self.probs.topk(min(TOP_K, self.probs.shape[1]))
        return {
            CLASSES_ARRAY: top_k.indices.short().cpu().numpy(),
            PROBS_ARRAY: top_k.values.half().cpu().numpy(),
        }


def write_arrays(file: StoragePath, arrays: dict[str, np.ndarray]) -> None:
    with file.open_atomic() as stream:
        np.savez(stream, allow_pickle=False, **arrays)


def read_arrays(file: StoragePath) -> dict[str, np.ndarray]:
    return dict(np.load(io.BytesIO(file.read())))

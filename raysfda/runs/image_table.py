"""The schema of domains/NAME.parquet, which joins each row of the stored predictions to its image."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raysfda.storage import StoragePath


@dataclass(frozen=True)
class ImageTable:
    paths: list[str]
    listing_indices: np.ndarray
    hashes: list[bytes]  # Without trailing zero bytes.
    labels: np.ndarray  # -1 for no label.

    def write(self, path: StoragePath) -> None:
        columns = {"path": self.paths, "position": self.listing_indices, "hash": self.hashes, "label": self.labels}
        with path.open_atomic() as file:
            pq.write_table(pa.table(columns), file)

    @classmethod
    def read(cls, path: StoragePath) -> "ImageTable":
        table = pq.read_table(path.open())
        return cls(
            table["path"].to_pylist(),
            table["position"].to_numpy(),
            table["hash"].to_pylist(),
            table["label"].to_numpy(),
        )

"""Writers of predictions as CSV or Parquet."""

import csv
import io
from collections.abc import Iterator
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from raysfda.data.spreadsheets import escape_csv_formula
from raysfda.errors import InputError
from raysfda.storage import StoragePath

SCHEMA = pa.schema({"path": pa.string(), "label": pa.string(), "confidence": pa.float32()})


def write_predictions(batches: Iterator[pa.RecordBatch], output_file: StoragePath) -> None:
    """Write `batches` of SCHEMA atomically, in the format of the extension of `output_file`."""
    extension = output_file.name.rpartition(".")[2].lower()
    write_batches = {"csv": _write_csv, "parquet": _write_parquet}.get(extension)
    if write_batches is None:
        raise InputError(f"--out must end in .csv or .parquet, got {output_file}.")
    with output_file.open_atomic() as file:
        write_batches(batches, file)


def _write_csv(batches: Iterator[pa.RecordBatch], file: IO[bytes]) -> None:
    text = io.TextIOWrapper(file, "utf-8", newline="")  # type: ignore[type-var]
    writer = csv.writer(text)
    writer.writerow(SCHEMA.names)
    for batch in batches:
        for path, label, confidence in zip(*batch.to_pydict().values(), strict=True):
            writer.writerow((escape_csv_formula(path), escape_csv_formula(label), f"{confidence:.6f}"))
    text.detach()


def _write_parquet(batches: Iterator[pa.RecordBatch], file: IO[bytes]) -> None:
    with pq.ParquetWriter(file, SCHEMA) as writer:
        for batch in batches:
            writer.write_batch(batch)

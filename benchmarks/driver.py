"""Many trials of a tiny model: the driver's memory and CPU time per report, disk use, and a warm trial's overhead."""

import argparse
import logging
import os
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.common import generate_jpegs, print_header, print_row
from raysfda import api
from raysfda.methods.base import TrainSettings
from raysfda.storage import PARTIAL_SUFFIX

SETTINGS = {"adapt.epochs": TrainSettings().epochs, "source.epochs": 1, "model.frozen_stages": 3}


@dataclass(frozen=True)
class Snapshot:
    trial_count: int
    report_count: int
    cpu_seconds: float
    wall_seconds: float
    memory_megabytes: float
    disk_megabytes: float


class SnapshotHandler(logging.Handler):
    """Counts the trials' progress lines, one for each report, and takes a snapshot every `interval` trials."""

    def __init__(self, output_directory: Path, interval: int) -> None:
        super().__init__()
        self.snapshots: list[Snapshot] = []
        self._output_directory = output_directory
        self._interval = interval
        self._report_count = 0
        self._trial_count = 0

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        self._report_count += " trial " in message
        if message.endswith(("finished", "pruned")):
            self._trial_count += 1
            if self._trial_count % self._interval == 0:
                self.snapshots.append(self._take_snapshot())

    def _take_snapshot(self) -> Snapshot:
        paths = [path for path in self._output_directory.rglob("*") if path.suffix != PARTIAL_SUFFIX]
        return Snapshot(
            trial_count=self._trial_count,
            report_count=self._report_count,
            disk_megabytes=sum(path.stat().st_size for path in paths) / 2**20,
            memory_megabytes=psutil.Process().memory_info().rss / 2**20,
            cpu_seconds=time.process_time(),
            wall_seconds=time.time(),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=500)
    trial_count = parser.parse_args().trials
    with tempfile.TemporaryDirectory() as directory:
        os.environ["RAYSFDA_CACHE"] = f"{directory}/cache"
        images = Path(directory, "images")
        output_directory = Path(directory, "out")
        generate_jpegs(images, 32, (36, 36), 4)
        handler = SnapshotHandler(output_directory, trial_count // 5)
        logger = logging.getLogger("raysfda")
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        result = api.tune(
            "conmix",
            source=images,
            target=images,
            out=output_directory,
            preset="demo",
            trials=trial_count,
            set=SETTINGS,
        )
        training_seconds_per_trial = result.trials()["seconds"].sum() / trial_count
    print_header(["trials ended", "driver MB", "OUT MB"])
    for snapshot in handler.snapshots:
        print_row(snapshot.trial_count, snapshot.memory_megabytes, snapshot.disk_megabytes)
    first, *_, last = handler.snapshots
    seconds_per_report = (last.cpu_seconds - first.cpu_seconds) / (last.report_count - first.report_count)
    core_seconds = (last.wall_seconds - first.wall_seconds) * (os.cpu_count() or 1)
    overhead_seconds = core_seconds / (last.trial_count - first.trial_count) - training_seconds_per_trial
    print(f"\nDriver CPU time for each report, including trial starts and MLflow: {1e3 * seconds_per_report:.1f} ms")
    print(f"Concurrent trials that one driver supports at 10-second epochs: {10 / seconds_per_report:.0f}")
    print(f"Overhead of a warm trial: {overhead_seconds:.2f} s")


if __name__ == "__main__":
    main()

"""Adaptation runs on PACS and Office-31 with the quick preset, for the accuracy benchmarks."""

import argparse
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raysfda import api
from raysfda.commands.benchmark import ensure_source_model
from raysfda.config.options import Options
from raysfda.guide.graph import GuideSettings
from raysfda.runs.result import Result
from raysfda.storage import StoragePath

IN_PROCESS = {"resources.ray": False}
SMALL_GUIDE = {"guide.model": GuideSettings().model}  # The guided recipe's default is slow on a CPU.


@dataclass(frozen=True)
class TaskRunner:
    data_directory: Path
    output_directory: Path

    @classmethod
    def from_command_line(cls, description: str | None) -> "TaskRunner":
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("data_directory", type=Path, help="a directory that holds pacs/ and office31/")
        parser.add_argument("output_directory", type=Path, help="stores the runs; finished ones are reused")
        logging.basicConfig(format="%(message)s")
        return cls(**vars(parser.parse_args()))

    def find_domain(self, name: str) -> Path:
        return next(path for dataset in ("pacs", "office31") if (path := self.data_directory / dataset / name).is_dir())

    def run_search(
        self, run_name: str, recipe: str, source_name: str, target: Path, settings: dict[str, Any], **options: Any
    ) -> Result:
        run_directory = self.output_directory / run_name
        if (run_directory / "result.json").exists():
            return api.load_result(run_directory)
        source_options = Options(source=self.find_domain(source_name), preset="quick", set=IN_PROCESS)
        model = ensure_source_model(recipe, source_options, StoragePath.parse(self.output_directory / "sources"))
        options |= {"source_model": str(model), "target": target, "preset": "quick"}
        return api.tune(recipe, out=run_directory, set=IN_PROCESS | SMALL_GUIDE | settings, **options)

"""An outside method that logs its epochs and can be blocked, so that a test can inject a fault during a trial."""

import os
import time
from pathlib import Path

import torch

from raysfda.methods.conmix import Conmix, ConmixSettings


class GatedSettings(ConmixSettings):
    gate_directory: str = ""
    raises_cuda_error: bool = False


class Gated(Conmix):
    Config = GatedSettings

    def measure(self, predictions):
        Gate(Path(self.config.gate_directory)).log_epoch_and_wait()
        if self.config.raises_cuda_error:
            raise torch.AcceleratorError("CUDA error: device-side assert triggered")
        return {}


class Gate:
    def __init__(self, directory):
        self.log_path = directory / "epochs.log"
        self.limit_path = directory / "limit"
        self.settings = {"method": "gated:Gated", "adapt.gate_directory": str(directory), "pruning.first_cut": 1}

    def read_pids(self):
        """Return the id of the process that trained each epoch."""
        return list(map(int, self.log_path.read_text().split())) if self.log_path.exists() else []

    def block_at(self, epoch_count):
        """Block every worker at the end of its epoch once `epoch_count` epochs are logged in total."""
        partial_path = self.limit_path.with_suffix(".partial")
        partial_path.write_text(str(epoch_count))
        partial_path.replace(self.limit_path)

    def unblock(self):
        self.block_at(10**9)

    def is_blocking(self):
        return len(self.read_pids()) >= int(self.limit_path.read_text())

    def log_epoch_and_wait(self):
        with self.log_path.open("a") as file:
            file.write(f"{os.getpid()}\n")
        while self.is_blocking():
            time.sleep(0.05)

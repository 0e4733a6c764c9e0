"""`make gpu-check`: the CUDA tests, searches on Ray and the epoch benchmark, with no network and no data.

The timeouts of the steps add up to under 8 minutes. Without a GPU, the steps run at a tiny size.
"""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.common import generate_jpegs

SEARCH_PACKAGES = ("ray", "mlflow", "optuna")
CPU_TIMEOUT_SECONDS = 300  # A shared CPU is slower, and has no time limit to meet.
_SHUTDOWN_SECONDS = 5


@dataclass(frozen=True)
class Step:
    name: str
    arguments: list[str]  # Of the Python interpreter.
    timeout_seconds: int
    required_output: str = ""


def make_search_step(gpus: float, directory: Path, has_source_stage: bool) -> Step:
    """Return a search that must report training on the reserved device."""
    source_model = directory / "runs" / "gpus-1" / "models" / "source"
    source = f"--source={directory / 'images'}" if has_source_stage else f"--source-model={source_model}"
    settings = {"resources.gpus": gpus, "source.epochs": 1, "adapt.epochs": 3 if gpus else 1}
    arguments = ["-m", "raysfda", "tune", "conmix", source, f"--target={directory / 'images'}", "--preset=demo"]
    arguments += [f"--out={directory / 'runs' / f'gpus-{gpus}'}", f"--trials={4 if gpus else 1}"]
    arguments += [f"--tracking-uri=sqlite:///{directory}/mlflow.db"]
    arguments += [f"--set={key}={value}" for key, value in settings.items()]
    timeout_seconds = 120 if has_source_stage else 80
    return Step(f"search, resources.gpus={gpus}", arguments, timeout_seconds, f"Device: {'cuda' if gpus else 'cpu'}")


def make_steps(has_gpu: bool, directory: Path) -> list[Step]:
    steps = [Step("CUDA tests", ["-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/gpu"], 100)]
    if missing_packages := [name for name in SEARCH_PACKAGES if not importlib.util.find_spec(name)]:
        print(f"SKIPPED searches: {', '.join(missing_packages)} not installed", flush=True)
    else:
        generate_jpegs(directory / "images", 256 if has_gpu else 16, (36, 36), 4)
        steps.append(make_search_step(1 if has_gpu else 0, directory, has_source_stage=True))
        if has_gpu:
            steps.append(make_search_step(0.25, directory, has_source_stage=False))
    size = "--backbones resnet50 --images 2048 --plain-rounds 1"
    tiny_size = "--backbones test_resnet --stages conmix --images 16 --image-size 32 --rounds 1 --plain-rounds 0"
    return [*steps, Step("epoch benchmark", ["-m", "benchmarks.epoch", *(size if has_gpu else tiny_size).split()], 150)]


def run_step(step: Step, timeout_seconds: int, log_path: Path) -> bool:
    """Run a step, print its output and its outcome, and return whether it passed."""
    start_time = time.monotonic()
    with log_path.open("w") as log:
        process = subprocess.Popen([sys.executable, "-u", *step.arguments], stdout=log, stderr=log, process_group=0)
    try:
        outcome = "FAILED" if process.wait(timeout_seconds) else "PASSED"
    except subprocess.TimeoutExpired:
        outcome = "TIMED OUT"
    finally:
        _stop_process_group(process)
    output = log_path.read_text()
    if outcome == "PASSED" and step.required_output not in output:
        outcome = f"FAILED (no {step.required_output!r} in the output)"
    print(output, f"{outcome}: {step.name}, {time.monotonic() - start_time:.0f} s\n", sep="", flush=True)
    return outcome == "PASSED"


def _stop_process_group(process: subprocess.Popen) -> None:
    """SIGTERM lets a driver stop its Ray."""
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_SHUTDOWN_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    has_gpu = torch.cuda.is_available()
    hardware = torch.cuda.get_device_name() if has_gpu else "NO GPU: this checks only that the steps run"
    print(f"Python {sys.version.split()[0]}, torch {torch.__version__}, {hardware}\n", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        os.environ.update(RAYSFDA_CACHE=f"{directory}/cache", RAY_ADDRESS="local", HF_HUB_OFFLINE="1")
        failed_names = [
            step.name
            for step in make_steps(has_gpu, Path(directory))
            if not run_step(step, step.timeout_seconds if has_gpu else CPU_TIMEOUT_SECONDS, Path(directory, "step.log"))
        ]
    sys.exit(f"Failed: {'; '.join(failed_names)}" if failed_names else 0)


if __name__ == "__main__":
    main()

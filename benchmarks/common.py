"""Timing, data generation and output for the benchmarks. It imports neither Ray nor MLflow."""

import csv
import multiprocessing
import resource
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image


def _synchronize_cuda() -> None:
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the wall-clock time of `function`, including its queued CUDA kernels."""
    _synchronize_cuda()
    start_time = time.perf_counter()
    function()
    _synchronize_cuda()
    return time.perf_counter() - start_time


def _call_and_measure_memory(function: Callable[..., Any], args: tuple) -> tuple[Any, float]:
    return function(*args), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def run_in_new_process(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    """Return `function(*args)`, and the peak resident memory in MB of the process that ran it."""
    context = multiprocessing.get_context("forkserver")  # A direct child inherits `ru_maxrss`.
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_call_and_measure_memory, function, args).result()


def generate_jpegs(
    directory: Path,
    image_count: int,
    size: tuple[int, int] = (500, 375),
    class_count: int = 8,
) -> list[Path]:
    """Write noisy color gradients, which compress about as well as photographs.

    Args:
        directory: Receives one subdirectory for each class.
        image_count: The total number of images. It also seeds their content.
        size: Width and height in pixels.
        class_count: The number of classes, which are assigned in rotation.
    """
    rng = np.random.default_rng(image_count)
    noise = rng.integers(0, 24, (size[1], size[0], 3), dtype=np.uint8)
    color_grids = rng.integers(0, 232, (image_count, 8, 8, 3), dtype=np.uint8)

    def write_image(index: int, color_grid: np.ndarray) -> Path:
        file = directory / f"class{index % class_count}" / f"{index}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        gradient = Image.fromarray(color_grid).resize(size, Image.Resampling.BILINEAR)
        Image.fromarray(np.asarray(gradient) + noise).save(file, quality=90)
        return file

    with ThreadPoolExecutor() as pool:
        return list(pool.map(write_image, range(image_count), color_grids))


def group_images_by_class(domain: Path, seed: int) -> list[list[Path]]:
    """Return the files of each class directory, with classes and files shuffled by `seed`."""
    rng = np.random.default_rng(seed)
    files_by_class: dict[str, list[Path]] = {}
    for file in sorted(domain.absolute().rglob("*.[jp][pn]g")):
        files_by_class.setdefault(file.parent.name, []).append(file)
    groups = [[files[i] for i in rng.permutation(len(files))] for files in files_by_class.values()]
    return [groups[i] for i in rng.permutation(len(groups))]


def sample_images(domain: Path, image_count: int) -> list[Path]:
    """Return a stratified sample of about `image_count` files."""
    groups = group_images_by_class(domain, seed=0)
    fraction = image_count / sum(map(len, groups))
    return [file for files in groups for file in files[: round(fraction * len(files))]]


def write_domain(csv_file: Path, files: Iterable[Path]) -> Path:
    """Write and return `csv_file`, which labels each of `files` with its directory's name."""
    csv_file.parent.mkdir(parents=True, exist_ok=True)
    with csv_file.open("w", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(("path", "label"))
        writer.writerows((file, file.parent.name) for file in files)
    return csv_file


def print_row(*cells: object) -> None:
    """Print one row of a Markdown table."""
    texts = [f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells]
    print(f"| {' | '.join(texts)} |", flush=True)


def print_header(names: Sequence[str]) -> None:
    print()
    print_row(*names)
    print_row(*["---"] * len(names))

"""One epoch of each method and stage against the bare backbone, and CoNMix's against plain PyTorch.

It uses generated JPEGs and untrained weights, and needs no Ray, MLflow or network. A raysfda epoch is
everything that a trial does: training, the prediction pass, every logged score and the checkpoint.
"""

import argparse
import os
import tempfile
from collections import deque
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median

import torch

from benchmarks.bare import BareBackbone, ExecutionMode, RecordedPass, record_backbone_passes
from benchmarks.common import generate_jpegs, measure_seconds, print_header, print_row, run_in_new_process
from benchmarks.plain import train_plain_conmix
from raysfda.data.classes import get_source_classes, match_labels
from raysfda.data.domains import read_domain
from raysfda.data.pixels import get_default_preprocessing
from raysfda.data.store import hash_contents, ingest_images
from raysfda.methods.base import Context, Method
from raysfda.methods.conmix import Conmix, ConmixSettings
from raysfda.methods.distill import Distill
from raysfda.methods.registry import METHODS
from raysfda.methods.sticker_source import StickerGoal, StickerHead, StickerSourceSettings
from raysfda.methods.supervised import Supervised
from raysfda.models.backbones import ModelSettings, create_classifier
from raysfda.models.classifier import ModelSpec
from raysfda.models.directory import load_model, read_manifest, save_model
from raysfda.storage import StoragePath
from raysfda.training.checkpoints import CheckpointManager
from raysfda.training.device import Device, disable_malloc_trim
from raysfda.training.job import Job, evaluate_source_model, run_job, write_labels
from raysfda.training.passes import build_guide
from raysfda.training.scoring import Scoring

STAGES: dict[str, type[Method]] = {
    **METHODS,
    "source": Supervised,
    "sticker-goal": StickerGoal,
    "sticker-head": StickerHead,
    "distill": Distill,
}
HAS_GPU = torch.cuda.is_available()


def make_jobs(options: argparse.Namespace, backbone: str, images: Path, directory: StoragePath) -> dict[str, Job]:
    listing = read_domain(images)
    preprocessing = get_default_preprocessing(options.image_size)
    classes = get_source_classes([listing])
    store = ingest_images(hash_contents(listing), preprocessing)
    settings = ModelSettings(backbone=backbone, pretrained=False, frozen_stages=options.frozen_stages)
    model = create_classifier(settings, classes, preprocessing, seed=0)
    save_model(model, directory / "plain")
    StickerHead(model, StickerSourceSettings(), Context(0, 0))  # Adds the subsidiary head to `model`.
    save_model(model, directory / "with-head")
    write_labels(directory / "labels.npz", match_labels(listing, classes)[store.positions])
    build_guide([(directory / "plain", store.key)], "auto", directory / "guide.npz")
    scoring = Scoring("guide_blend", directory / "baseline", directory / "baseline", directory / "guide.npz")
    jobs = {
        name: Job(
            checkpoints=CheckpointManager(directory / name),
            method=method,
            config=method.Config(epochs=options.rounds + 2, batch_size=options.batch_size, lr=1e-5, min_steps=0),
            initial_model=directory / ("with-head" if name == "sticker" else "plain"),
            train_stores=(store.key,),
            model_settings=settings,
            seed=0,
            scoring=scoring if name in METHODS else None,
            labels_path=None if name in METHODS else directory / "labels.npz",
        )
        for name, method in STAGES.items()
    }
    evaluate_source_model(jobs["conmix"])
    return jobs


def _get_reserved_gpu_megabytes() -> float:
    return torch.cuda.memory_reserved() / 2**20 if HAS_GPU else 0  # `memory_allocated` omits the graphs' pool.


def measure_job_gpu_memory(job: Job) -> float:
    disable_malloc_trim()
    epochs = run_job(job)
    deque(islice(epochs, 2), maxlen=0)
    return _get_reserved_gpu_megabytes()


def measure_bare_gpu_memory(spec: ModelSpec, mode: ExecutionMode, passes: list[RecordedPass]) -> float:
    disable_malloc_trim()
    BareBackbone.from_spec(spec, mode).run(passes * 2)
    return _get_reserved_gpu_megabytes()


def measure_plain_epoch(options: argparse.Namespace, job: Job, files: list[Path]) -> float:
    """Call this in a new process, which has the default allocator and cuDNN settings."""
    assert isinstance(job.config, ConmixSettings)
    train = partial(train_plain_conmix, load_model(job.initial_model))
    arguments = (job.config, options.frozen_stages, options.loader_workers)
    next(train(files[: options.batch_size], *arguments))
    return measure_seconds(partial(next, train(files, *arguments)))


def compare_epochs(options: argparse.Namespace, job: Job, bare: BareBackbone, files: list[Path]) -> list[object]:
    """Return the seconds of an epoch, its ratio to bare, plain's ratio to it, and its memory's ratio to bare's."""
    epochs = run_job(job)
    with record_backbone_passes() as passes:
        next(epochs)  # The warm-up.
    bare.run(list(dict.fromkeys(passes)))
    job_seconds = []
    bare_seconds = []
    plain_seconds: list[float] = []
    for _ in range(options.rounds):
        job_seconds.append(measure_seconds(partial(next, epochs)))
        bare_seconds.append(measure_seconds(partial(bare.run, passes)))
        if job.method is Conmix and len(plain_seconds) < options.plain_rounds:
            plain_seconds.append(run_in_new_process(measure_plain_epoch, options, job, files)[0])
    epochs.close()
    job.checkpoints.directory.delete_directory()
    seconds = median(job_seconds)
    plain_ratio = median(plain_seconds) / seconds if plain_seconds else ""
    memory_ratio: float | str = ""
    if job.method is Conmix and options.memory:
        job_gpu_memory, job_host_memory = run_in_new_process(measure_job_gpu_memory, job)
        spec = read_manifest(job.initial_model)[0]
        bare_gpu_memory, bare_host_memory = run_in_new_process(measure_bare_gpu_memory, spec, bare.mode, passes)
        memory_ratio = job_gpu_memory / bare_gpu_memory if HAS_GPU else job_host_memory / bare_host_memory
    return [seconds, seconds / median(bare_seconds), plain_ratio, memory_ratio]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbones", nargs="+", default=["resnet18", "resnet50", "deit_small_patch16_224"])
    parser.add_argument("--stages", nargs="+", default=list(STAGES), choices=STAGES)
    parser.add_argument("--images", type=int, default=4096 if HAS_GPU else 192)
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--frozen-stages", type=int, default=0)
    parser.add_argument("--loader-workers", type=int, default=8 if HAS_GPU else 2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plain-rounds", type=int, default=3, help="in how many rounds to time plain PyTorch too")
    parser.add_argument("--memory", action="store_true", help="also compare CoNMix's peak memory with bare's")
    options = parser.parse_args()
    disable_malloc_trim()
    print(Device.detect())
    print_header(["backbone", "stage", "seconds", "raysfda ÷ bare", "plain ÷ raysfda", "memory ÷ bare's"])
    with tempfile.TemporaryDirectory() as directory:
        os.environ["RAYSFDA_CACHE"] = f"{directory}/cache"
        images = Path(directory, "images")
        files = generate_jpegs(images, options.images)
        for backbone in options.backbones:
            jobs = make_jobs(options, backbone, images, StoragePath.parse(directory) / backbone)
            bare = BareBackbone.from_spec(read_manifest(jobs["source"].initial_model)[0])
            for stage in options.stages:
                print_row(backbone, stage, *compare_epochs(options, jobs[stage], bare, files))


if __name__ == "__main__":
    main()

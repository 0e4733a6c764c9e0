"""A CoNMix epoch on transformers backbones against their bare passes, in CPU time.

It uses generated JPEGs and untrained weights, and needs no Ray, MLflow or network.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import transformers

from benchmarks.bare import BareBackbone, record_backbone_passes
from benchmarks.common import generate_jpegs, print_header, print_row
from raysfda import api
from raysfda.data.domains import read_domain
from raysfda.data.store import hash_contents, ingest_images
from raysfda.methods.conmix import Conmix, ConmixSettings
from raysfda.models.backbones import ModelSettings
from raysfda.models.directory import get_preprocessing, load_model
from raysfda.storage import StoragePath
from raysfda.training.checkpoints import CheckpointManager
from raysfda.training.device import Device, disable_malloc_trim, reserve_device
from raysfda.training.job import Job, evaluate_source_model, run_job
from raysfda.training.passes import build_guide
from raysfda.training.scoring import Scoring

CONFIGS: dict[str, dict[str, Any]] = {
    "resnet": {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]},  # ResNet-18.
    "vit": {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768},  # ViT-Ti/16.
}


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    start_time = time.process_time()
    function()
    return time.process_time() - start_time


def make_job(options: argparse.Namespace, model_type: str, images: Path, directory: StoragePath) -> Job:
    size = options.image_size
    classes = {index: f"class{index}" for index in range(8)}
    config = transformers.AutoConfig.for_model(model_type, image_size=size, id2label=classes, **CONFIGS[model_type])
    transformers.AutoModelForImageClassification.from_config(config).save_pretrained(directory.path)
    transformers.ConvNextImageProcessor(size={"shortest_edge": size}).save_pretrained(directory.path)
    model_directory = StoragePath.parse(api.import_model(directory.path, out=(directory / "model").path))
    store = ingest_images(hash_contents(read_domain(images)), get_preprocessing(load_model(model_directory).spec))
    build_guide([(model_directory, store.key)], "auto", directory / "guide.npz")
    job = Job(
        checkpoints=CheckpointManager(directory / "trial"),
        method=Conmix,
        config=ConmixSettings(epochs=options.rounds + 2, batch_size=64, lr=1e-5, min_steps=0),
        initial_model=model_directory,
        train_stores=(store.key,),
        model_settings=ModelSettings(),
        seed=0,
        scoring=Scoring("guide_blend", directory / "baseline", directory / "baseline", directory / "guide.npz"),
    )
    evaluate_source_model(job)
    return job


def compare_epochs(options: argparse.Namespace, job: Job) -> tuple[float, float]:
    """Return the median seconds of an epoch, and its ratio to the bare passes in their fastest mode."""
    bare = BareBackbone(load_model(job.initial_model).backbone, options.image_size, "cpu")
    bare._set_mode(bare._find_fastest_mode())
    epochs = run_job(job)
    with record_backbone_passes() as passes:
        next(epochs)  # The warm-up.
    bare.run(list(dict.fromkeys(passes)))
    functions = (partial(next, epochs), partial(bare.run, passes))
    rounds = [list(map(measure_cpu_seconds, functions)) for _ in range(options.rounds)]
    epochs.close()
    job_seconds, bare_seconds = map(median, zip(*rounds, strict=True))
    return job_seconds, job_seconds / bare_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-types", nargs="+", default=list(CONFIGS), choices=CONFIGS)
    parser.add_argument("--images", type=int, default=192)
    parser.add_argument("--image-size", type=int, default=112)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    disable_malloc_trim()
    with tempfile.TemporaryDirectory() as directory, reserve_device(0):
        print(Device.detect())
        print_header(["model type", "CPU seconds", "raysfda ÷ bare"])
        os.environ["RAYSFDA_CACHE"] = f"{directory}/cache"
        images = Path(directory, "images")
        generate_jpegs(images, options.images)
        for model_type in options.model_types:
            job = make_job(options, model_type, images, StoragePath.parse(directory) / model_type)
            print_row(model_type, *compare_epochs(options, job))


if __name__ == "__main__":
    main()

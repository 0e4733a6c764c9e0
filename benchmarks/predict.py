"""Prediction throughput of each interface, relative to the slower of decoding and bare inference."""

import argparse
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.bare import BareBackbone, RecordedPass
from benchmarks.common import generate_jpegs, measure_seconds, print_header, print_row
from raysfda import api
from raysfda.data.domains import read_domain
from raysfda.data.pixels import get_default_preprocessing
from raysfda.data.reading import map_images
from raysfda.models.backbones import ModelSettings, create_classifier
from raysfda.models.directory import save_model
from raysfda.storage import StoragePath
from raysfda.tracking.registry import save_pyfunc
from raysfda.training.device import Device, disable_malloc_trim

IMAGE_SIZE = 224


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default="resnet18")
    parser.add_argument("--images", type=int, default=1024)
    options = parser.parse_args()
    preprocessing = get_default_preprocessing(IMAGE_SIZE)
    disable_malloc_trim()
    with tempfile.TemporaryDirectory() as temporary_directory:
        import mlflow.pyfunc

        root = Path(temporary_directory)
        image_directory = root / "images"
        model_directory = StoragePath.parse(root / "classifier")
        files = generate_jpegs(image_directory, options.images)
        settings = ModelSettings(backbone=options.backbone, pretrained=False)
        model = create_classifier(settings, ["a", "b"], preprocessing, seed=0)
        save_model(model, model_directory)
        logged_model = mlflow.pyfunc.load_model(str(save_pyfunc(model_directory, root)))
        batch_size = Device.detect("fp32").get_inference_batch_size(IMAGE_SIZE)
        bare = BareBackbone.from_spec(model.spec, mode=(False, True))
        bare.run([RecordedPass(batch_size)])  # Warm-up.
        command = [sys.executable, "-m", "raysfda", "predict", str(model_directory)]
        command += [str(image_directory), "--out", str(root / "predictions.csv")]

        def decode_images() -> None:
            listing = read_domain(image_directory)
            deque(map_images(listing, lambda _, content: preprocessing.decode(content)), maxlen=0)

        workloads: dict[str, Callable[[], object]] = {
            "decoding": decode_images,
            "bare": partial(bare.run, [RecordedPass(batch_size)] * (options.images // batch_size)),
            "Python": partial(api.predict, str(model_directory), image_directory),
            "command, with startup": partial(subprocess.run, command, check=True, capture_output=True),
            "logged model": lambda: logged_model.predict([file.read_bytes() for file in files]),
        }
        durations = {name: measure_seconds(workload) for name, workload in workloads.items()}
    bottleneck_seconds = max(durations["decoding"], durations["bare"])
    print_header(["", "images per second", "relative throughput"])
    for name, duration in durations.items():
        print_row(name, options.images / duration, bottleneck_seconds / duration)


if __name__ == "__main__":
    main()

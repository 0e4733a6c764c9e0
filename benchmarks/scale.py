"""CPU time and peak memory by image count: each reader, the store, prediction and the guide."""

import argparse
import io
import json
import os
import tarfile
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks.common import generate_jpegs, print_header, print_row, run_in_new_process, write_domain
from raysfda import api
from raysfda.data.domains import read_domain
from raysfda.data.pixels import get_default_preprocessing
from raysfda.data.store import has_store, hash_contents, ingest_images
from raysfda.guide.graph import Guide
from raysfda.models.backbones import ModelSettings, create_classifier
from raysfda.models.directory import save_model
from raysfda.storage import StoragePath
from raysfda.training.device import disable_malloc_trim

PREPROCESSING = get_default_preprocessing(32)
SHARD_SIZE = 2500


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    start_time = time.process_time()
    function()
    return time.process_time() - start_time


def measure_reader(domain: Path) -> float:
    """List the domain, and read and hash each file."""
    return measure_cpu_seconds(lambda: hash_contents(read_domain(domain)))


def ingest_domain(domain: Path) -> str:
    return ingest_images(hash_contents(read_domain(domain)), PREPROCESSING).key


def measure_ingest(domain: Path) -> float:
    return measure_cpu_seconds(lambda: ingest_domain(domain))


def measure_store_check(domain: Path) -> float:
    key = ingest_domain(domain)
    return measure_cpu_seconds(lambda: has_store(key))


def measure_prediction(domain: Path, model: str) -> float:
    return measure_cpu_seconds(lambda: api.predict_to_file(model, domain, f"{domain}.csv"))


def measure_guide(image_count: int, feature_count: int, class_count: int) -> float:
    disable_malloc_trim()
    features = torch.randn(image_count, feature_count)
    probs = torch.randn(image_count, class_count).softmax(1)
    return measure_cpu_seconds(lambda: Guide.from_features(features).refine_labels(probs, 1.0))


def write_tables(directory: Path, files: Sequence[Path]) -> dict[str, Path]:
    classes = sorted({file.parent.name for file in files})
    lines_by_file = {
        "boxes.txt": [f"{file} {classes.index(file.parent.name)} 0 0 48 48" for file in files],
        "ids.csv": ["id,label", *(f"{file.with_suffix('')},{file.parent.name}" for file in files)],
        "one-hot.csv": [",".join(["path", *classes])],
        "labels.jsonl": [json.dumps({"path": str(file), "label": file.parent.name}) for file in files],
    }
    for file in files:
        flags = (str(int(name == file.parent.name)) for name in classes)
        lines_by_file["one-hot.csv"].append(",".join([str(file), *flags]))
    tables = {"labels.csv": write_domain(directory / "labels.csv", files)}
    for name, lines in lines_by_file.items():
        tables[name] = directory / name
        tables[name].write_text("\n".join(lines))
    return tables


def write_shards(directory: Path, files: Sequence[Path]) -> dict[str, Path]:
    domains = {name: directory / name for name in ("parquet", "webdataset")}
    for domain in domains.values():
        domain.mkdir()
    for start in range(0, len(files), SHARD_SIZE):
        shard_files = files[start : start + SHARD_SIZE]
        columns = {
            "image": [file.read_bytes() for file in shard_files],
            "label": [file.parent.name for file in shard_files],
        }
        pq.write_table(pa.table(columns), domains["parquet"] / f"{start}.parquet")
        with tarfile.open(domains["webdataset"] / f"{start}.tar", "w") as archive:
            for file in shard_files:
                archive.add(file, file.name)
                label = file.parent.name.encode()
                header = tarfile.TarInfo(f"{file.stem}.cls")
                header.size = len(label)
                archive.addfile(header, io.BytesIO(label))
    return domains


def print_measurement(name: str, image_count: int, measure: Callable[..., float], *args: object) -> None:
    cpu_seconds, peak_megabytes = run_in_new_process(measure, *args)
    print_row(name, image_count, f"{cpu_seconds:.4f}", peak_megabytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="*", default=[5_000, 50_000])
    parser.add_argument("--graph", type=int, nargs=3, metavar=("IMAGES", "WIDTH", "CLASSES"))
    options = parser.parse_args()
    print_header(["operation", "images", "CPU seconds", "peak MB"])
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["RAYSFDA_CACHE"] = f"{temporary_directory}/cache"
        model = f"{temporary_directory}/model"
        settings = ModelSettings(backbone="test_resnet", pretrained=False)
        save_model(create_classifier(settings, ["a", "b"], PREPROCESSING, seed=0), StoragePath.parse(model))
        for image_count in options.images:
            directory = Path(temporary_directory, str(image_count))
            images = directory / "images"
            files = generate_jpegs(images, image_count, (48, 48))
            domains = {"directory": images} | write_tables(directory, files) | write_shards(directory, files)
            for name, domain in domains.items():
                print_measurement(f"read {name}", image_count, measure_reader, domain)
            print_measurement("cold start", image_count, measure_ingest, images)
            print_measurement("warm start", image_count, measure_ingest, images)
            print_measurement("store check", image_count, measure_store_check, images)
            print_measurement("predict", image_count, measure_prediction, images, model)
    if options.graph:
        print_measurement("graph and labels", options.graph[0], measure_guide, *options.graph)


if __name__ == "__main__":
    main()

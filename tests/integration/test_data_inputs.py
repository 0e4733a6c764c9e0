"""Common dataset layouts and image encodings: labels and pixels must be read correctly."""

import io
import json
import re
import struct
from contextlib import contextmanager

import numpy as np
import pytest
import timm
import torch
from PIL import ExifTags, Image, TiffTags
from torch import nn
from unit.data.data_files import create_pixels, encode_image, pack_ifd, write_lines, write_parquet_shard, write_tar

from raysfda import api

IMAGE_SIZE = 64
CONFIDENCE_TOLERANCE = 0.005
TRAINING_SETTINGS = {
    "resources.ray": False,
    "model.backbone": "resnet10t",
    "model.pretrained": False,
    "model.image_size": IMAGE_SIZE,
    "source.epochs": 1,
}
EXPECTED_CLASS_COUNTS = {"cat": 4, "dog": 2}
LABELS = ["cat", "dog", "cat", "cat", "dog", "cat"]


@pytest.fixture(autouse=True)
def isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYSFDA_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@contextmanager
def allow_refusal(tmp_path, *required_patterns):
    """Suppress an InputError whose message, with `tmp_path` removed, matches all `required_patterns`."""
    try:
        yield
    except api.InputError as error:
        message = str(error).replace(str(tmp_path), "")
        for pattern in required_patterns:
            assert re.search(pattern, message, re.IGNORECASE), f"InputError does not match {pattern!r}: {message}"


@torch.no_grad()
def import_seeded_model(tmp_path):
    """Import an untrained ResNet with fitted BatchNorm statistics, so that its confidences depend on the pixels."""
    network = timm.create_model("resnet10t", num_classes=3)
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    network.train()(nn.functional.interpolate(torch.randn(16, 3, 6, 6), size=IMAGE_SIZE))
    checkpoint_path = tmp_path / "checkpoint.pt"
    torch.save(network.state_dict(), checkpoint_path)
    options = {"backbone": "resnet10t", "classes": ["dog", "cat", "bird"], "image_size": IMAGE_SIZE}
    return api.import_model(checkpoint_path, out=tmp_path / "model", **options)


def write_images(directory, relative_paths, arrays=None):
    """Write `arrays` (by default, generated RGB images) in the format of each path's extension."""
    for index, relative_path in enumerate(relative_paths):
        path = directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(create_pixels(index) if arrays is None else arrays[index]).save(path)
    return directory


def inspect_domain(path, **options):
    return api.inspect(f"domain={path}", image_size=IMAGE_SIZE, **options)["domain"]


def inspect_source(tmp_path, path):
    """Inspect `path`. If that gives a warning, also train on it, which raises InputError for a refused source."""
    summary = inspect_domain(path)
    if summary["warning"]:
        api.train_source("shot", source=path, out=tmp_path / "source_model", set=TRAINING_SETTINGS)
    return summary


def assert_predictions_equal(tmp_path, directory, expected_arrays):
    """Compare the predictions on `directory` with those on 8-bit PNG files of `expected_arrays`."""
    model_directory = import_seeded_model(tmp_path)
    names = [f"{index}.png" for index in range(len(expected_arrays))]
    expected = api.predict(model_directory, write_images(tmp_path / "reference", names, expected_arrays))
    actual = api.predict(model_directory, directory)
    np.testing.assert_allclose(actual["confidence"], expected["confidence"], rtol=0, atol=CONFIDENCE_TOLERANCE)
    assert list(actual["label"]) == list(expected["label"])


def write_rotated_jpeg(path, exif_entry, trailing_data=b""):
    """Write a JPEG with EXIF Orientation 6 and `exif_entry`, and return its upright pixels."""
    orientation_entry = (ExifTags.Base.Orientation, TiffTags.SHORT, 1, struct.pack("<I", 6))
    exif = b"Exif\0\0II*\0" + struct.pack("<I", 8) + pack_ifd([orientation_entry, exif_entry]) + trailing_data
    stored_array = np.rot90(create_pixels(0))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_image(stored_array, "JPEG", exif=exif))
    with Image.open(io.BytesIO(encode_image(stored_array, "JPEG"))) as image:
        return np.rot90(np.asarray(image), -1)


def test_inspect_does_not_use_split_names_as_classes(tmp_path):
    """train/ and test/, each with images and metadata.csv, give the real labels, or a refusal naming the cause."""
    names = [f"{index}.png" for index in range(len(LABELS))]
    rows = [f"{name},{label}" for name, label in zip(names, LABELS, strict=True)]
    for split in ("train", "test"):
        write_lines(write_images(tmp_path / "dataset" / split, names) / "metadata.csv", ["file_name,label", *rows])
    with allow_refusal(tmp_path, r"metadata\.csv|\bsplits?\b|\btrain\b.*\btest\b|\btest\b.*\btrain\b"):
        assert inspect_source(tmp_path, tmp_path / "dataset")["classes"] in ({"cat": 4, "dog": 2}, {"cat": 8, "dog": 4})


def test_inspect_does_not_pool_parquet_splits(tmp_path):
    """Parquet train and test shards in one directory give one split, or a refusal naming both splits."""
    directory = tmp_path / "dataset"
    for split, labels in {"train": [0, 1, 0, 0, 1, 0], "test": [0, 1, 1]}.items():
        images = [encode_image(create_pixels(index)) for index in range(len(labels))]
        file = directory / f"{split}-00000-of-00001.parquet"
        write_parquet_shard(file, images, {"label": ["cat", "dog"]}, label=labels)
    with allow_refusal(tmp_path, r"\btrain\b", r"\btest\b"):
        assert inspect_source(tmp_path, directory)["classes"] in ({"cat": 4, "dog": 2}, {"cat": 1, "dog": 2})


def test_inspect_resolves_absolute_paths_under_data_root(tmp_path):
    """A list of absolute paths from another machine, with data_root at the local copy, gives all 6 images."""
    paths = [f"{label}/{index}.png" for index, label in enumerate(LABELS)]
    data_root = write_images(tmp_path / "pets", paths)
    lines = [f"/home/author/datasets/pets/{path} {int(path.startswith('dog'))}" for path in paths]
    summary = inspect_domain(write_lines(tmp_path / "list.txt", lines), data_root=data_root)
    assert summary["skipped"] == []
    assert summary["classes"] == EXPECTED_CLASS_COUNTS


def test_inspect_ignores_box_columns_after_label(tmp_path):
    """A list of 6 `path label x1 y1 x2 y2` rows with 2 distinct labels gives 2 classes, not 6."""
    paths = [f"{label}/{index}.png" for index, label in enumerate(LABELS)]
    write_images(tmp_path, paths)
    lines = [f"{path} {int(path.startswith('dog'))} {index} 2 {30 + index} 28" for index, path in enumerate(paths)]
    class_counts = inspect_domain(write_lines(tmp_path / "list.txt", lines))["classes"]
    assert sorted(class_counts.values()) == [2, 4], class_counts


def test_inspect_keeps_one_class_per_numeric_label(tmp_path):
    """A list with label 1 under both dog/ and puppy/ gives 2 classes for 2 labels, or a refusal naming both."""
    labels_by_path = {f"cat/{index}.png": 0 for index in range(10)} | {f"dog/{index}.png": 1 for index in range(10)}
    labels_by_path["puppy/0.png"] = 1
    write_images(tmp_path, labels_by_path)
    list_file = write_lines(tmp_path / "list.txt", [f"{path} {label}" for path, label in labels_by_path.items()])
    with allow_refusal(tmp_path, "dog", "puppy"):
        class_counts = inspect_source(tmp_path, list_file)["classes"]
        assert sorted(class_counts.values()) == [10, 11], class_counts


def test_inspect_resolves_csv_ids_without_extension(tmp_path):
    """A CSV whose `id` column lacks the file extension gives every image with its label."""
    image_ids = [f"a{index}f3" for index in range(len(LABELS))]
    data_root = write_images(tmp_path / "images", [f"{image_id}.jpg" for image_id in image_ids])
    rows = [f"{image_id},{label}" for image_id, label in zip(image_ids, LABELS, strict=True)]
    csv_file = write_lines(tmp_path / "labels.csv", ["id,label", *rows])
    assert inspect_domain(csv_file, data_root=data_root)["classes"] == EXPECTED_CLASS_COUNTS


def test_inspect_reads_one_hot_csv(tmp_path):
    """A one-hot `_classes.csv` gives each image the name of the column that holds 1."""
    directory = write_images(tmp_path / "dataset", [f"{index}.jpg" for index in range(len(LABELS))])
    rows = [f"{index}.jpg, {int(label == 'cat')}, {int(label == 'dog')}" for index, label in enumerate(LABELS)]
    csv_file = write_lines(directory / "_classes.csv", ["filename, cat, dog", *rows])
    assert inspect_domain(csv_file)["classes"] == EXPECTED_CLASS_COUNTS


def test_inspect_reads_metadata_jsonl(tmp_path):
    """A metadata.jsonl with `file_name` and `label` fields gives every image with its label."""
    directory = write_images(tmp_path / "dataset", [f"{index}.png" for index in range(len(LABELS))])
    lines = [json.dumps({"file_name": f"{index}.png", "label": label}) for index, label in enumerate(LABELS)]
    assert inspect_domain(write_lines(directory / "metadata.jsonl", lines))["classes"] == EXPECTED_CLASS_COUNTS


def test_predict_scales_12_bit_tiff(tmp_path):
    """A directory of 16-bit TIFFs with values from 0 to 4095 gives the predictions of the 8-bit PNGs."""
    images = [create_pixels(seed, channel_count=1) for seed in range(4)]
    arrays = [np.round(image / 255 * 4095).astype(np.uint16) for image in images]
    directory = write_images(tmp_path / "dataset", [f"{index}.tif" for index in range(4)], arrays)
    assert_predictions_equal(tmp_path, directory, images)


def test_predict_clips_float_tiff_outlier(tmp_path):
    """A float TIFF from 0 to 1 with one pixel at 1.02 gives the prediction of the 8-bit PNG."""
    image = create_pixels(0, channel_count=1)
    array = (image / 255).astype(np.float32)
    array.flat[array.argmax()] = 1.02
    assert_predictions_equal(tmp_path, write_images(tmp_path / "dataset", ["0.tif"], [array]), [image])


def test_predict_rotates_jpeg_with_ascii_x_resolution(tmp_path):
    """A rotated JPEG whose EXIF XResolution has type ASCII gives the prediction of the upright PNG."""
    exif_entry = (ExifTags.Base.XResolution, TiffTags.ASCII, 3, b"72\0")
    upright_image = write_rotated_jpeg(tmp_path / "dataset" / "0.jpg", exif_entry)
    assert_predictions_equal(tmp_path, tmp_path / "dataset", [upright_image])


def test_predict_reads_ppm(tmp_path):
    """A directory of PPM images gives the predictions of the 8-bit PNGs."""
    images = [create_pixels(seed) for seed in range(4)]
    directory = write_images(tmp_path / "dataset", [f"{index}.ppm" for index in range(4)], images)
    assert_predictions_equal(tmp_path, directory, images)


def test_inspect_reads_webdataset_shards(tmp_path):
    """A directory of 2 WebDataset tar shards (NAME.jpg and NAME.cls) gives all 6 images with their class indices."""
    directory = tmp_path / "dataset"
    for shard_index in range(2):
        members = {}
        for sample_index, label in enumerate([b"0", b"1", b"0"], start=3 * shard_index):
            members[f"{sample_index:06d}.jpg"] = encode_image(create_pixels(sample_index), "JPEG")
            members[f"{sample_index:06d}.cls"] = label
        write_tar(directory / f"shard-{shard_index:06d}.tar", members.items())
    assert inspect_domain(directory)["classes"] == {"0": 4, "1": 2}

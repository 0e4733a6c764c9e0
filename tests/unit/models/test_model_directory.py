"""The stored formats of models and predictions."""

import hashlib
import json
from dataclasses import replace

import pytest
import torch
from tiny import create_untrained_classifier

from raysfda.errors import InputError
from raysfda.models.directory import load_model, read_manifest, save_model
from raysfda.models.predictions import Predictions, read_arrays, write_arrays
from raysfda.storage import StoragePath


@pytest.fixture
def model():
    return create_untrained_classifier("test_resnet").eval()


@pytest.fixture
def directory(model, tmp_path):
    directory = StoragePath.parse(tmp_path / "model")
    save_model(model, directory)
    return directory


def test_loaded_model_equals_saved_model(model, directory):
    loaded = load_model(directory)
    images = torch.randint(256, (2, 32, 32, 3))
    assert loaded.spec == model.spec
    assert torch.equal(loaded(images), model(images))


def test_manifest_has_format_1_layout(model, directory):
    # A name from a non-UTF-8 file system contains a lone surrogate.
    model.spec = replace(model.spec, classes=["a", "\udcff"], mean=[0, 0, 0], std=[1.0, 0.5, 0.5])
    save_model(model, directory)
    expected = {
        "format": 1,
        "sha256": hashlib.sha256((directory / "weights.safetensors").read()).hexdigest(),
        "backbone": "test_resnet",
        "classes": ["a", "\udcff"],
        "mean": [0, 0, 0],
        "std": [1.0, 0.5, 0.5],
        "preprocessing": {
            "image_size": 32,
            "resize": 37,
            "resize_mode": "squash",
            "interpolation": "bilinear",
            "reduced_jpeg": True,
        },
        "width": 96,
        "bottleneck": 256,
        "backbone_args": {},
        "subsidiary": None,
    }
    assert (directory / "manifest.json").read_text() == json.dumps(expected, indent=2) + "\n"
    assert read_manifest(directory) == (model.spec, expected["sha256"])


def test_load_rejects_truncated_weights(directory):
    file = directory / "weights.safetensors"
    file.write(file.read()[:-1])
    with pytest.raises(InputError, match="does not match the sha256"):
        load_model(directory)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"format": 2, "sha256": ""}', "has format 2.*Upgrade"),
        (b'{"format": 1, "sha256": ""}', "corrupt: backbone: Field required"),
        (b"[]", "corrupt: top level"),
        (b"{", "corrupt: Expecting"),
    ],
)
def test_load_rejects_invalid_manifest(content, message, directory):
    (directory / "manifest.json").write(content)
    with pytest.raises(InputError, match=message):
        load_model(directory)


def test_predictions_round_trip_through_format_1_arrays(tmp_path):
    predictions = Predictions(torch.rand(4, 7).softmax(1), torch.rand(4, 3))
    file = StoragePath.parse(tmp_path / "predictions.npz")
    write_arrays(file, predictions.to_arrays())
    arrays = read_arrays(file)
    assert arrays.keys() == {"probs", "features"}
    loaded = Predictions.from_arrays(arrays, torch.device("cpu"))
    assert torch.equal(loaded.probs, predictions.probs)
    assert torch.equal(loaded.features, predictions.features)
    layout = {name: (array.dtype.name, array.shape) for name, array in loaded.to_top_k().items()}
    assert layout == {"classes": ("int16", (4, 5)), "probs": ("float16", (4, 5))}

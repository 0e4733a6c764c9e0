"""Inference tasks that run on a worker's device: guide features and final predictions."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from raysfda.data.cache import get_cached_features
from raysfda.data.store import ImageStore
from raysfda.guide.graph import Guide, center_and_normalize
from raysfda.models.classifier import Classifier
from raysfda.models.directory import load_model, read_manifest
from raysfda.models.predictions import CLASSES_ARRAY, PROBS_ARRAY, write_arrays
from raysfda.naming import compute_digest
from raysfda.storage import StoragePath
from raysfda.training.device import Device, Precision
from raysfda.training.inference import embed_store, predict_store

MIN_TOP2_PROBABILITY_RATIO = np.e  # A margin of one logit, several times bf16's rounding error.


def _load_on_device(directory: StoragePath, precision: Precision) -> tuple[Classifier, Device]:
    model = load_model(directory)
    device = Device.detect(precision)
    device.prepare_model(model, model)
    return model, device


def _get_pooled_features(directory: StoragePath, store_key: str, precision: Precision) -> Tensor:
    """Return a model's (N, D) backbone features, from this node's cache if possible."""
    _, weights_sha256 = read_manifest(directory)

    def compute_features() -> np.ndarray:
        model, device = _load_on_device(directory, precision)
        return embed_store(model.pool, model, ImageStore(store_key), device, None).cpu().numpy()

    return torch.from_numpy(get_cached_features(compute_digest(weights_sha256, store_key, precision), compute_features))


def build_guide(
    encoders: Sequence[tuple[StoragePath, str]],
    precision: Precision,
    output_file: StoragePath,
) -> None:
    """Embed the target, find each image's neighbors, and write the guide.

    Args:
        encoders: Pairs of a model directory and the key of the target's store for that model.
            Their features are concatenated with equal weight.
        precision: The precision of the forward passes.
        output_file: The .npz file to write.
    """
    features = [
        center_and_normalize(_get_pooled_features(directory, store_key, precision)) for directory, store_key in encoders
    ]
    guide = Guide.from_features(torch.cat(features, dim=1).to(Device.detect().device))
    write_arrays(output_file, guide.to_arrays())


def predict_fp32_labels(
    model_directory: StoragePath,
    store_key: str,
    top_k: dict[str, np.ndarray] | None,
) -> np.ndarray:
    """Return the (N,) labels that a saved model predicts in fp32.

    Args:
        model_directory: The saved model.
        store_key: The store of the images.
        top_k: The model's top-k predictions from training, in any precision. If given, only images
            whose top two probabilities are close are predicted again.
    """
    model, device = _load_on_device(model_directory, "fp32")
    store = ImageStore(store_key)
    if top_k is None:
        return predict_store(model, store, device).labels.cpu().numpy()
    labels = top_k[CLASSES_ARRAY][:, 0].astype(np.int64)
    probs = top_k[PROBS_ARRAY].astype(np.float32)
    indices = np.flatnonzero(probs[:, 0] < MIN_TOP2_PROBABILITY_RATIO * probs[:, 1])
    labels[indices] = predict_store(model, store, device, indices).labels.cpu().numpy()
    return labels

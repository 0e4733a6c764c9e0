"""Batched inference over an image store."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from raysfda.models.classifier import Classifier
from raysfda.models.directory import get_preprocessing
from raysfda.models.predictions import Predictions
from raysfda.training.device import Device, Images


@torch.no_grad()
def embed_store(
    embed: Callable[[Tensor], Tensor],
    model: Classifier,
    store: Images,
    device: Device,
    indices: np.ndarray | None,
) -> Tensor:
    """Return the (N, D) features of the images' center crops.

    Args:
        embed: Maps (B, H, W, 3) uint8 images to (B, D) features.
        model: Provides the crop size, and is switched to eval mode.
        store: The decoded images.
        device: The device of `model` and of the result.
        indices: The N store indices to embed, or None for all.
    """
    model.eval()
    if indices is None:
        indices = np.arange(len(store))
    preprocessing = get_preprocessing(model.spec)
    batch_size = device.get_inference_batch_size(model.spec.image_size)
    features = torch.empty(0, model.spec.bottleneck or model.spec.width, device=device.device)
    for start in range(0, len(indices), batch_size):
        images = device.to_device(store.take(indices[start : start + batch_size]))
        batch_features = embed(preprocessing.crop_center(images))  # type: ignore[arg-type]
        if start == 0:
            features = batch_features.new_empty(len(indices), batch_features.shape[1])
        features[start : start + batch_size] = batch_features
    return features


@torch.no_grad()
def predict_store(
    model: Classifier,
    store: Images,
    device: Device,
    indices: np.ndarray | None = None,
) -> Predictions:
    """Predict the center crops of the images at `indices`, or of all images, in eval mode."""
    features = embed_store(model.embed, model, store, device, indices)
    return Predictions(model.classifier(features).softmax(1), features)

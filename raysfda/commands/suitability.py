"""`raysfda suitability`: DSM and TSM of each subsidiary task (Sticker's supplement, section 2.2).

DSM is the domain similarity metric, and TSM the task similarity metric.
"""

import logging
from functools import partial
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from raysfda.config.options import Options, as_list
from raysfda.config.recipe import load_recipe
from raysfda.data.domains import read_domain
from raysfda.data.pixels import get_default_preprocessing
from raysfda.data.stickers import Intervention, Task, draw_glyphs, make_textures
from raysfda.data.store import ImageStore, hash_contents, ingest_images
from raysfda.errors import InputError
from raysfda.evaluation.probes import compute_a_distance, compute_probe_accuracy
from raysfda.methods.sticker import StickerSettings
from raysfda.models.backbones import create_classifier
from raysfda.models.classifier import Classifier
from raysfda.models.directory import get_preprocessing, load_model
from raysfda.pipeline.model_source import open_model_directory
from raysfda.training.device import Device
from raysfda.training.inference import embed_store

SUITABILITY_THRESHOLD = 1.1  # On DSM + TSM.
CLASS_COUNT = 4  # Equal for all tasks, so that their TSMs are comparable.
MIN_IMAGES = 40
MAX_IMAGES = 2000

log = logging.getLogger(__name__)


def measure_suitability(options: Options) -> dict[str, dict[str, float | bool]]:
    """Return `dsm`, `tsm` and `suitable` for each subsidiary task on `options.source`.

    DSM uses the pretrained backbone's features. TSM uses those of `options.source_model`, if given.
    """
    recipe = load_recipe("sticker", options.overrides, as_list(options.preset), search=False)
    config = recipe.make_config()
    assert isinstance(config.adapt, StickerSettings)
    listings = [read_domain(source, options.data_root) for source in as_list(options.source)]
    if not listings:
        raise InputError("--source is required: it names the images to measure.")
    source_model = None
    preprocessing = get_default_preprocessing(config.model.image_size)
    if options.source_model:
        with open_model_directory(options.source_model, options.tracking_uri) as directory:
            source_model = load_model(directory)
        preprocessing = get_preprocessing(source_model.spec)
    store_keys = [ingest_images(hash_contents(listing), preprocessing).key for listing in listings]
    store = ImageStore(*store_keys)
    if len(store) < MIN_IMAGES:
        raise InputError(f"--source must have at least {MIN_IMAGES} images, got {len(store)}.")
    pretrained_model = create_classifier(config.model, ["", ""], preprocessing, config.seed)
    device = Device.detect(config.precision)
    indices = np.random.default_rng(config.seed).permutation(len(store))[:MAX_IMAGES]
    embed = partial(_embed_images, store=store, indices=indices, device=device, seed=config.seed)

    clean_features, _ = embed(pretrained_model, None)
    half = len(indices) // 2
    glyphs = draw_glyphs(CLASS_COUNT).to(device.device)
    textures = make_textures(None, config.seed).to(device.device)
    sticker = config.adapt.sticker
    results = {}
    for task in get_args(Task):
        log.info(f"Measuring the suitability of {task}")
        intervention = Intervention(
            [task],
            glyphs,
            textures,
            sticker.scale_range,
            (sticker.mixup_ratio, sticker.mixup_ratio),
            sticker.location or "anywhere",
        )
        features, labels = embed(pretrained_model, intervention)
        # Disjoint halves, so that no image is in both of the probe's classes.
        dsm = 1 - compute_a_distance(clean_features[:half], features[half:]) / 2
        if source_model:
            features, labels = embed(source_model, intervention)
        tsm = compute_probe_accuracy(features, labels)
        results[task] = {"dsm": dsm, "tsm": tsm, "suitable": is_suitable(dsm, tsm)}
    return results


def is_suitable(dsm: float, tsm: float) -> bool:
    return dsm + tsm > SUITABILITY_THRESHOLD


def _embed_images(
    model: Classifier,
    intervention: Intervention | None,
    store: ImageStore,
    indices: np.ndarray,
    device: Device,
    seed: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return (N, D) backbone features and (N,) task labels, which are empty for clean images."""
    rng = torch.Generator().manual_seed(seed)
    labels = [torch.zeros(0, dtype=torch.long)]

    def embed_batch(images: Tensor) -> Tensor:
        if intervention:
            images, batch_labels = intervention(images.contiguous(), rng)
            labels.append(batch_labels[:, 0].cpu())
        return model.pool(images)

    device.prepare_model(model, model)
    features = embed_store(embed_batch, model, store, device, indices)
    return features.cpu().numpy(), torch.cat(labels).numpy()

"""Tiny domains, models and settings."""

import numpy as np
from PIL import Image

from raysfda.data.pixels import get_default_preprocessing
from raysfda.models.backbones import ModelSettings, create_classifier

CLASSES = ["Alarm_Clock", "bike", "=cat"]
TINY = {
    "model.backbone": "test_resnet",
    "model.image_size": 32,
    "model.pretrained": False,
    "guide.model": "source",
    "select_by": "v_measure",
    "precision": "fp32",
    "source.epochs": 8,
    "source.batch_size": 12,
    "adapt.epochs": 3,
    "adapt.min_steps": 0,
    "adapt.batch_size": 16,
    "distill.epochs": 2,
    "distill.trials": 2,
    "resources.ray": False,
}
ON_RAY = TINY | {"resources.ray": True}


def make_domain(directory, seed, per_class=16):
    """Write a domain in which each class has one color, plus a tint that depends on `seed`, plus noise."""
    rng = np.random.default_rng(seed)
    tint = rng.uniform(0, 90, 3) * bool(seed)
    for class_index, name in enumerate(CLASSES):
        (directory / name).mkdir(parents=True)
        for index in range(per_class):
            pixels = 60 * np.eye(3)[class_index] + tint + rng.uniform(0, 40, 3) + rng.uniform(0, 60, (40, 48, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(directory / name / f"{index}.png")
    return directory


def create_untrained_classifier(backbone, size=32):
    settings = ModelSettings(backbone=backbone, pretrained=False)
    return create_classifier(settings, ["a", "b"], get_default_preprocessing(size), seed=0)

"""MixUp (Zhang, Cisse, Dauphin and Lopez-Paz, ICLR 2018)."""

import numpy as np
import torch
from torch import Generator, Tensor

from raysfda.data.augment import copy_to_device


def apply_mixup(images: Tensor, alpha: float, rng: Generator) -> tuple[Tensor, Tensor]:
    """Mix each image with the preceding one. Return the mixed images and the (B,) weights λ.

    Args:
        images: (B, H, W, 3) images in random order.
        alpha: Each image's own weight is λ ~ Beta(alpha, alpha). 0 disables mixing.
        rng: The generator of the step.
    """
    if alpha == 0:
        return images, torch.ones(len(images), device=images.device)
    seed = int(torch.randint(2**62, (), generator=rng))
    samples = np.random.default_rng(seed).beta(alpha, alpha, len(images))
    weights = copy_to_device(torch.from_numpy(samples).float(), images.device)
    mixed_images = images.roll(1, 0).float().lerp_(images.float(), weights[:, None, None, None])
    return mixed_images, weights

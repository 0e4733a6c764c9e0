"""Draws the manual's figure of the subsidiary tasks, on scikit-learn's sample photographs."""

import sys

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

from raysfda.data.augment import apply_weak_augmentation, shuffle_patches
from raysfda.data.stickers import Intervention, Task, draw_glyphs, make_textures


def main(output_file: str) -> None:
    rng = torch.Generator().manual_seed(0)
    photos = [Image.fromarray(photo).resize((150, 150)) for photo in load_sample_images().images]
    batch = torch.from_numpy(np.stack([np.asarray(photo) for photo in photos])).repeat(4, 1, 1, 1)
    clean_images = apply_weak_augmentation(batch, 120, rng)
    glyphs = draw_glyphs(10)
    textures = make_textures(None, 0)

    def apply_task(task: Task, images: torch.Tensor) -> torch.Tensor:
        intervention = Intervention([task], glyphs, textures, (0.25, 0.55), (0.4, 0.4))
        return intervention(images, rng)[0]

    rows = [
        apply_task("sticker", clean_images),
        apply_task("sticker", shuffle_patches(clean_images, rng)),
        apply_task("jigsaw", clean_images),
    ]
    grid = torch.cat([torch.cat(list(row), 1) for row in rows])
    Image.fromarray(grid.numpy()).save(output_file, quality=85)


if __name__ == "__main__":
    main(sys.argv[1])

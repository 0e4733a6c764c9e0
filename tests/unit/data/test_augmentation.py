from typing import get_args

import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as TF
from PIL import Image

from raysfda.data import augment
from raysfda.data.stickers import Intervention, Task, draw_glyphs, make_textures
from raysfda.training.loop import make_generator

IMAGE = torch.randint(40, 216, (48, 48, 3), dtype=torch.uint8, generator=make_generator(0))
BATCH = IMAGE.repeat(64, 1, 1, 1)


def count_distinct(images):
    return len(images.flatten(1).unique(dim=0))


def make_intervention(tasks=("sticker",), scale=0.3, location="anywhere"):
    return Intervention(tasks, draw_glyphs(10), make_textures(None, 0), (scale, scale), (0.4, 0.4), location)


def test_augmentations_vary_by_image_and_do_not_mutate_the_batch():
    assert count_distinct(augment.apply_weak_augmentation(BATCH, 40, make_generator(0))) > 45
    assert count_distinct(augment.apply_rand_augment(BATCH, make_generator(0))) > 45
    assert count_distinct(augment.shuffle_patches(BATCH, make_generator(0))) == 64
    assert count_distinct(BATCH) == 1


@pytest.mark.parametrize("flip", [True, False])
def test_weak_augmentation_crops_and_flips_only_if_enabled(flip):
    crops = {IMAGE[y : y + 46, x : x + 46].numpy().tobytes() for y in range(3) for x in range(3)}
    views = augment.apply_weak_augmentation(BATCH, 46, make_generator(0), flip)
    is_unflipped = [view.numpy().tobytes() in crops for view in views]
    assert all(
        is_crop or view.flip(1).numpy().tobytes() in crops for is_crop, view in zip(is_unflipped, views, strict=True)
    )
    assert all(is_unflipped) != flip


def test_affine_warp_matches_pillow():
    matrices = augment.make_affine_matrices(48)
    for matrix, warped in zip(matrices, augment.apply_affine_warp(BATCH[:10], matrices), strict=True):
        shifted = torch.cat([matrix[:, :2], (matrix[:, 2] + 24 - 24 * matrix[:, :2].sum(1))[:, None]], dim=1)
        expected = Image.fromarray(IMAGE.numpy()).transform(
            (48, 48), Image.Transform.AFFINE, shifted.flatten().tolist()
        )
        assert (np.asarray(expected) == warped.numpy()).mean() > 0.99


@pytest.mark.parametrize("factor", [0.73, 1.27])
def test_adjust_sharpness_matches_torchvision(factor):
    images = torch.randint(256, (4, 3, 20, 20), dtype=torch.uint8, generator=make_generator(0))
    assert torch.equal(augment.adjust_sharpness(images, factor), TF.adjust_sharpness(images, factor))


def test_shuffle_patches_permutes_patches():
    def extract_patches(image):
        return sorted(image[y : y + 8, x : x + 8].numpy().tobytes() for y in range(0, 48, 8) for x in range(0, 48, 8))

    assert extract_patches(augment.shuffle_patches(BATCH, make_generator(0))[0]) == extract_patches(IMAGE)


def test_sticker_is_blended_only_inside_its_mask():
    """Eq. 9: the image's weight is 0.4 inside the mask and 1 outside it."""
    on_black = make_intervention()(torch.full_like(BATCH, 0), make_generator(0))[0].int()
    on_gray = make_intervention()(torch.full_like(BATCH, 100), make_generator(0))[0].int()
    mask = on_black.any(3)
    assert ((on_gray - on_black)[mask] - 40).abs().max() <= 1 and (on_gray[~mask] == 100).all()
    assert set(mask.any(1).sum(1).tolist()) <= {13, 14, 15}


def test_sticker_label_is_the_glyph_index():
    images, labels = make_intervention(scale=1.0)(torch.zeros(20, 96, 96, 3, dtype=torch.uint8), make_generator(0))
    assert torch.equal(images.any(3).bool(), draw_glyphs(10)[labels[:, 0]])


def test_location_constrains_sticker_offset():
    def measure_offsets(location):
        mask = make_intervention(scale=0.1, location=location)(torch.zeros_like(BATCH), make_generator(0))[0].any(3)
        return torch.stack([(image_mask.nonzero().float().mean(0) - 23.5).abs().max() for image_mask in mask])

    assert measure_offsets("centre").max() < 12.5 and measure_offsets("off_centre").min() > 9.5


@pytest.mark.parametrize("tasks", [[task] for task in get_args(Task)] + [get_args(Task)])
def test_every_task_is_reproducible_and_uses_all_its_classes(tasks):
    images, labels = make_intervention(tasks)(BATCH, make_generator(1))
    repeated_images, _ = make_intervention(tasks)(BATCH, make_generator(1))
    assert torch.equal(images, repeated_images) and images.shape == BATCH.shape and images.dtype == torch.uint8
    assert [len(column.unique()) for column in labels.T] == make_intervention(tasks).class_counts
    assert count_distinct(images) >= 4


def test_textures_are_sampled_from_a_directory(tmp_path):
    Image.new("L", (9, 9), 77).save(tmp_path / "gray.png")
    assert make_textures(str(tmp_path), 0).unique().tolist() == [77]

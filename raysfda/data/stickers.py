"""The sticker intervention and the other subsidiary tasks, on (B, H, W, 3) uint8 batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from torch import Generator, Tensor

from raysfda.data.augment import copy_to_device, rearrange_patches, rotate_quarter_turns
from raysfda.data.domains import read_domain
from raysfda.data.pixels import Preprocessing
from raysfda.data.reading import SkippedImage, map_images
from raysfda.errors import InputError

Task = Literal["sticker", "sticker_rotation", "sticker_location", "image_rotation", "patch_location", "jigsaw"]
Placement = Literal["anywhere", "centre", "off_centre"]

GLYPH_SIDE = 96
TEXTURE_SIDE = 32
TEXTURES = 64
LETTERS = "AEFGJKPRTYBCDLQUVMHNSWXZOI"  # Letters that no 90° rotation maps to a letter come first.
_JIGSAW_PERMUTATIONS = torch.tensor(
    [
        [0, 1, 2, 3, 4, 5, 6, 7, 8],
        [8, 7, 6, 5, 0, 3, 2, 1, 4],
        [5, 3, 8, 6, 2, 7, 1, 4, 0],
        [2, 6, 4, 1, 7, 8, 0, 5, 3],
    ]
)


def draw_glyphs(count: int) -> Tensor:
    """Return the (count, GLYPH_SIDE, GLYPH_SIDE) boolean masks of the first `count` LETTERS."""
    font = ImageFont.load_default(size=2 * GLYPH_SIDE)
    masks = []
    for letter in LETTERS[:count]:
        canvas = Image.new("L", (3 * GLYPH_SIDE, 3 * GLYPH_SIDE))
        ImageDraw.Draw(canvas).text((GLYPH_SIDE // 4, 0), letter, fill=255, font=font, stroke_width=GLYPH_SIDE // 12)
        glyph = canvas.crop(canvas.getbbox()).resize((GLYPH_SIDE, GLYPH_SIDE))
        masks.append(np.asarray(glyph) > 127)
    return torch.from_numpy(np.stack(masks))


def make_textures(directory: str | None, seed: int) -> Tensor:
    """Return (TEXTURES, TEXTURE_SIDE, TEXTURE_SIDE) uint8 grayscale textures.

    Args:
        directory: Images to sample the textures from, or None to generate sums of sine waves.
        seed: Seed of the sample or of the waves.
    """
    rng = torch.Generator().manual_seed(seed)
    if directory is None:
        axis = torch.linspace(0, 1, TEXTURE_SIDE)
        x, y, phase = (torch.randn(3, TEXTURES, 3, 1, 1, generator=rng) * 20).unbind()
        waves = torch.sin(x * axis + y * axis[:, None] + phase).mean(1)
        return (127.5 + 127.5 * (2 * waves).tanh()).to(torch.uint8)
    decode = Preprocessing(TEXTURE_SIDE, TEXTURE_SIDE).decode
    results = map_images(read_domain(directory), lambda _, data: decode(data))
    images = [result for result in results if not isinstance(result, SkippedImage)]
    if not images:
        raise InputError(f"The texture directory {directory} has no readable image.")
    indices = torch.randperm(len(images), generator=rng)[torch.arange(TEXTURES) % len(images)]
    return torch.from_numpy(np.stack([images[index] for index in indices]).mean(3).astype(np.uint8))


@dataclass(frozen=True)
class Intervention:
    """A transform that gives each image one self-supervised label for each task.

    Args:
        tasks: The subsidiary tasks.
        glyphs: The sticker masks, from `draw_glyphs`.
        textures: The sticker textures, from `make_textures`.
        scale: Range of a sticker's side, as a fraction of the image's side.
        mixup_ratio: Range of λ, the image's weight on the sticker's pixels.
        location: Where stickers are pasted, unless `tasks` includes `sticker_location`.
    """

    tasks: Sequence[Task]
    glyphs: Tensor
    textures: Tensor
    scale: tuple[float, float]
    mixup_ratio: tuple[float, float]
    location: Placement = "anywhere"

    @property
    def class_counts(self) -> list[int]:
        return [len(self.glyphs) if task == "sticker" else 4 for task in self.tasks]

    def __call__(self, images: Tensor, rng: Generator) -> tuple[Tensor, Tensor]:
        """Return the transformed images and their (B, len(tasks)) labels."""
        labels = {
            task: torch.randint(class_count, (len(images),), generator=rng)
            for task, class_count in zip(self.tasks, self.class_counts, strict=True)
        }
        if "patch_location" in labels:
            images = _upsample_quadrants(images, labels["patch_location"])
        if "jigsaw" in labels:
            images = rearrange_patches(images, _JIGSAW_PERMUTATIONS[labels["jigsaw"]])
        if "image_rotation" in labels:
            images = rotate_quarter_turns(images, labels["image_rotation"])
        if any(task.startswith("sticker") for task in labels):
            random_indices = torch.randint(len(self.glyphs), (len(images),), generator=rng)
            stickers = self._render_stickers(labels.get("sticker", random_indices), rng)
            if "sticker_rotation" in labels:
                stickers = rotate_quarter_turns(stickers, labels["sticker_rotation"])
            images = self._paste_stickers(images, stickers, labels.get("sticker_location"), rng)
        return images, copy_to_device(torch.stack(list(labels.values()), dim=1), images.device)

    def _render_stickers(self, glyph_indices: Tensor, rng: Generator) -> Tensor:
        """Return (B, GLYPH_SIDE, GLYPH_SIDE, 4): RGB and the mask."""
        batch_size = len(glyph_indices)
        device = self.textures.device
        texture_indices = torch.randint(len(self.textures), (batch_size,), generator=rng)
        textures = self.textures[copy_to_device(texture_indices, device)]
        # Full saturation keeps the sticker visible on a photograph.
        hues = torch.rand(batch_size, 1, 1, 3, generator=rng)
        hues -= hues.amin(3, keepdim=True)
        hues /= hues.amax(3, keepdim=True).clamp_min(1e-6)
        colors = (copy_to_device(hues, device) * (153 + 0.4 * textures[..., None])).to(torch.uint8)
        scale_factor = GLYPH_SIDE // TEXTURE_SIDE
        colors = colors.repeat_interleave(scale_factor, 2).repeat_interleave(scale_factor, 1)
        masks = self.glyphs[copy_to_device(glyph_indices, device)][..., None].to(torch.uint8)
        return torch.cat([colors, masks], dim=3)

    def _paste_stickers(self, images: Tensor, stickers: Tensor, quadrants: Tensor | None, rng: Generator) -> Tensor:
        """Apply Eq. 9 of the supplement: λ·image + (1 − λ)·sticker inside the sticker's mask."""
        batch_size, side = images.shape[:2]
        sizes = torch.empty(batch_size, 1).uniform_(*self.scale, generator=rng) * side
        ratios = torch.empty(batch_size, 1, 1, 1).uniform_(*self.mixup_ratio, generator=rng)
        ratios = copy_to_device(ratios, images.device)
        corners = self._sample_offsets(batch_size, quadrants, rng) * (side - sizes)
        # Map each image row and column to one of the sticker, which has a transparent border.
        coordinates = (torch.arange(side) + 0.5 - corners[..., None]) / sizes[..., None] * GLYPH_SIDE
        indices = coordinates.floor().clamp(-1, GLYPH_SIDE).long() + 1
        row_indices, column_indices = copy_to_device(indices, images.device).unbind(1)
        # As int32, one gather moves all four channels.
        padded = F.pad(stickers, (0, 0, 1, 1, 1, 1)).view(torch.int32)[..., 0]
        layer = padded.gather(1, row_indices[..., None].expand(-1, -1, GLYPH_SIDE + 2))
        layer = layer.gather(2, column_indices[:, None].expand(-1, side, -1))
        layer = layer[..., None].view(torch.uint8)
        blended = images.float().lerp_(layer[..., :3].float(), layer[..., 3:] * (1 - ratios))
        return blended.round_().to(torch.uint8)

    def _sample_offsets(self, batch_size: int, quadrants: Tensor | None, rng: Generator) -> Tensor:
        """Return (B, 2) offsets (y, x), from 0 (top or left edge) to 1 (bottom or right edge)."""
        offsets = torch.rand(batch_size, 2, generator=rng)
        if quadrants is not None:
            return 0.4 * offsets + 0.6 * torch.stack([quadrants // 2, quadrants % 2], dim=1)
        if self.location == "centre":
            return 0.25 + offsets / 2
        if self.location == "off_centre":
            outer_offsets = offsets / 2 + (offsets > 0.5) / 2
            is_outer_axis = F.one_hot(torch.randint(2, (batch_size,), generator=rng), 2).bool()
            return torch.where(is_outer_axis, outer_offsets, offsets)
        return offsets


def _upsample_quadrants(images: Tensor, quadrants: Tensor) -> Tensor:
    half_side = (images.shape[1] + 1) // 2
    halves = (slice(None, half_side), slice(-half_side, None))
    crops = [
        image[halves[quadrant // 2], halves[quadrant % 2]]
        for image, quadrant in zip(images, quadrants.tolist(), strict=True)
    ]
    channels_first = torch.stack(crops).permute(0, 3, 1, 2).float()
    upsampled = F.interpolate(channels_first, images.shape[1:3], mode="bilinear")
    return upsampled.round().to(torch.uint8).permute(0, 2, 3, 1).contiguous()

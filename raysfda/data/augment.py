"""Batched augmentation on the training device, with independent random parameters for each image.

Images are (B, H, W, 3) uint8. Random numbers are drawn on the CPU to avoid device synchronization.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
import torchvision.transforms.v2.functional as TF
from torch import Generator, Tensor

MAGNITUDE = 9 / 30  # RandAugment's magnitude 9, on torchvision's scale of 31 bins.


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` through pinned memory, so that the copy does not wait for queued kernels."""
    return tensor if tensor.device == device else tensor.pin_memory().to(device, non_blocking=True)


def apply_weak_augmentation(images: Tensor, size: int, rng: Generator, flip: bool = True) -> Tensor:
    """Return a random crop of each image.

    Args:
        images: (B, H, W, 3) uint8, with H equal to W.
        size: Side of the crop in pixels.
        rng: CPU generator.
        flip: Whether to flip each crop horizontally with probability 0.5.
    """
    batch_size, side = images.shape[:2]
    corners = torch.randint(side - size + 1, (batch_size, 2), generator=rng).tolist()
    crops = torch.stack([image[y : y + size, x : x + size] for image, (y, x) in zip(images, corners, strict=True)])
    if flip:
        is_flipped = torch.rand(batch_size, generator=rng) < 0.5
        indices = copy_to_device(is_flipped.nonzero().flatten(), crops.device)
        crops.index_copy_(0, indices, crops.index_select(0, indices).flip(2))
    return crops


def apply_affine_warp(images: Tensor, matrices: Tensor) -> Tensor:
    """Warp each image with nearest-neighbor sampling and black fill.

    Args:
        images: (B, H, W, 3) uint8, with H equal to W.
        matrices: (B, 2, 3). Each maps an output (x, y, 1) to an input (x, y), about the center.
    """
    batch_size, side = images.shape[:2]
    center = (side - 1) / 2
    axis = torch.arange(side, device=images.device) - center

    def compute_coordinates(coefficients: Tensor) -> Tensor:
        x_weight, y_weight, shift = coefficients[:, :, None, None].unbind(1)
        coordinates = (x_weight * axis + (shift + center + 1)) + y_weight * axis[:, None]
        return coordinates.round_().clamp_(0, side + 1)

    # Padding with black and clamping costs less than masking the result.
    padded = torch.nn.functional.pad(images, (0, 0, 1, 1, 1, 1))
    x, y = map(compute_coordinates, copy_to_device(matrices, images.device).unbind(1))
    image_offsets = torch.arange(batch_size, device=images.device)[:, None, None] * (side + 2) ** 2
    pixel_indices = x.add_(y, alpha=side + 2).long().add_(image_offsets)
    return padded.view(-1, 3).index_select(0, pixel_indices.flatten()).view(images.shape)


def make_affine_matrices(side: int) -> Tensor:
    """Return (10, 2, 3): shear and translation on each axis, and rotation, with both signs."""
    matrices = []
    for sign in (1, -1):
        shear = sign * 0.3 * MAGNITUDE
        shift = sign * int(150 / 331 * side * MAGNITUDE)
        angle = math.radians(sign * 30 * MAGNITUDE)
        cos = math.cos(angle)
        sin = math.sin(angle)
        matrices += [
            [[1, shear, 0], [0, 1, 0]],
            [[1, 0, 0], [shear, 1, 0]],
            [[1, 0, shift], [0, 1, 0]],
            [[1, 0, 0], [0, 1, shift]],
            [[cos, -sin, 0], [sin, cos, 0]],
        ]
    return torch.tensor(matrices)


def adjust_sharpness(images: Tensor, factor: float) -> Tensor:
    """Equal torchvision's function on (B, 3, H, W), without its blocking copy of the 3×3 kernel."""
    result = images.float()
    column_sums = result[..., :-2, :] + result[..., 1:-1, :] + result[..., 2:, :]
    interior = result[..., 1:-1, 1:-1]
    window_sums = column_sums[..., :-2] + column_sums[..., 1:-1] + column_sums[..., 2:]
    blurred = window_sums.add_(interior, alpha=4).div_(13).round_()
    interior.add_(blurred.sub_(interior), alpha=1 - factor)
    return result.clamp_(0, 255).to(torch.uint8)


def _bind_factor(adjust: Callable[[Tensor, float], Tensor], sign: int) -> Callable[[Tensor], Tensor]:
    return lambda images: adjust(images, 1 + sign * 0.9 * MAGNITUDE)


_SIGNED_OPERATIONS = (
    TF.adjust_brightness,
    TF.adjust_saturation,
    TF.adjust_contrast,
    adjust_sharpness,
)
_COLOR_OPERATIONS: list[Callable[[Tensor], Tensor]] = [
    *(_bind_factor(adjust, sign) for adjust in _SIGNED_OPERATIONS for sign in (1, -1)),
    partial(TF.posterize, bits=8 - round(4 * MAGNITUDE)),
    partial(TF.solarize, threshold=255 * (1 - MAGNITUDE)),
    TF.autocontrast,
    TF.equalize,
]
_WARP = len(_COLOR_OPERATIONS)
_IDENTITY = _WARP + 1
# Each of RandAugment's 14 operations has two entries: one for each sign, or the same one twice.
_OPERATION_BY_DRAW = torch.tensor([*[_WARP] * 10, *range(8), *[*range(8, _WARP), _IDENTITY] * 2])


def apply_rand_augment(images: Tensor, rng: Generator) -> Tensor:
    """Apply two RandAugment operations to each image, batching the images that drew the same one."""
    images = images.clone()
    matrices = make_affine_matrices(images.shape[1])
    for draws in torch.randint(len(_OPERATION_BY_DRAW), (2, len(images)), generator=rng):
        operations, order = _OPERATION_BY_DRAW[draws].sort(stable=True)
        group_sizes = operations.bincount(minlength=_IDENTITY + 1).tolist()
        index_groups = copy_to_device(order, images.device).split(group_sizes)
        draw_groups = draws[order].split(group_sizes)
        for operation, indices in enumerate(index_groups):
            if operation == _IDENTITY or not len(indices):
                continue
            group = images.index_select(0, indices)
            if operation == _WARP:
                augmented = apply_affine_warp(group, matrices[draw_groups[operation]])
            else:
                channels_first = group.permute(0, 3, 1, 2).contiguous()
                augmented = _COLOR_OPERATIONS[operation](channels_first).permute(0, 2, 3, 1)
            images.index_copy_(0, indices, augmented.contiguous())
    return images


def rearrange_patches(images: Tensor, permutations: Tensor) -> Tensor:
    """Split each image into a G×G grid and permute its patches.

    Args:
        images: (B, H, W, 3) uint8, with H equal to W.
        permutations: (B, G²). The input patch for each output patch, in row-major order.
    """
    batch_size, side = images.shape[:2]
    grid = math.isqrt(permutations.shape[1])
    patch_side = side // grid
    extent = grid * patch_side
    patches = images[:, :extent, :extent].reshape(batch_size, grid, patch_side, grid, patch_side, 3)
    indices = (permutations + grid * grid * torch.arange(batch_size)[:, None]).flatten()
    permuted = patches.transpose(2, 3).flatten(0, 2)
    permuted = permuted.index_select(0, copy_to_device(indices, images.device))
    permuted = permuted.view(batch_size, grid, grid, patch_side, patch_side, 3).transpose(2, 3)
    result = images.clone()
    result[:, :extent, :extent] = permuted.reshape(batch_size, extent, extent, 3)
    return result


def shuffle_patches(images: Tensor, rng: Generator, grid: int = 6) -> Tensor:
    """Randomly permute the `grid`×`grid` patches of each image."""
    permutations = torch.rand(len(images), grid * grid, generator=rng).argsort(1)
    return rearrange_patches(images, permutations)


def rotate_quarter_turns(images: Tensor, turn_counts: Tensor) -> Tensor:
    """Rotate each image counterclockwise by 90° times its entry (0 to 3) in `turn_counts`."""
    result = images.clone()
    for turn_count in (1, 2, 3):
        indices = copy_to_device((turn_counts == turn_count).nonzero().flatten(), images.device)
        rotated = images.index_select(0, indices).rot90(turn_count, (1, 2))
        result.index_copy_(0, indices, rotated.contiguous())
    return result

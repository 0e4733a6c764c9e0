"""Grad-CAM (Selvaraju et al., ICCV 2017) on feature maps and on a transformer's tokens."""

import math

import matplotlib
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raysfda.models.backbones import get_feature_level_names
from raysfda.models.classifier import Classifier

_ATTENTION_NORMS = ("norm1", "layernorm_before", "ln_1")  # In timm, transformers and torchvision.


def _find_target_layer(model: Classifier) -> nn.Module:
    backbone = model.backbone
    levels = get_feature_level_names(model)
    last_level = dict(backbone.named_modules()).get(levels[-1]) if levels else None
    if isinstance(last_level, nn.ModuleList):  # It is never called itself.
        last_level = last_level[-1]
    if last_level is None:
        return [module for module in backbone.modules() if isinstance(module, nn.Conv2d)][-1]
    # After a ViT's last block only the class token has a gradient, so use its attention's input.
    return next((getattr(last_level, name) for name in _ATTENTION_NORMS if hasattr(last_level, name)), last_level)


def _to_feature_maps(tensor: Tensor, aspect_ratio: float) -> Tensor:
    """Convert (B, C, H, W) maps, (B, H, W, C) maps or (B, T, C) tokens to (B, C, H, W). `aspect_ratio` is H / W."""
    if tensor.dim() == 3:
        width = int(math.sqrt(tensor.shape[1] / aspect_ratio) + 1e-6)
        height = min(round(width * aspect_ratio), tensor.shape[1] // width)
        return tensor[:, -height * width :].unflatten(1, (height, width)).permute(0, 3, 1, 2)
    _, first, second, third = tensor.shape
    is_channels_first = abs(math.log(second / third / aspect_ratio)) <= abs(math.log(first / second / aspect_ratio))
    return tensor if is_channels_first else tensor.permute(0, 3, 1, 2)


def compute_grad_cam(model: Classifier, images: np.ndarray) -> np.ndarray:
    """Return (B, H, W) heatmaps, from 0 to 1, for the predicted classes of (B, H, W, 3) `images`."""
    activations: list[Tensor] = []

    def record_activation(module: nn.Module, inputs: object, output: Tensor | tuple) -> Tensor | tuple:
        activations.append((output[0] if isinstance(output, tuple) else output).detach().requires_grad_())
        activation = activations[-1].clone()  # The next layer may operate in place.
        return (activation, *output[1:]) if isinstance(output, tuple) else activation

    layer = _find_target_layer(model)
    with layer.register_forward_hook(record_activation), torch.enable_grad():
        logits = model(torch.from_numpy(images).to(model.scale.device))
        # PiT's last stage passes on only its class token, so its heatmap is empty.
        (gradient,) = torch.autograd.grad(logits.max(1).values.sum(), activations[-1], materialize_grads=True)
    height, width = model.spec.input_size
    weights = _to_feature_maps(gradient.float(), height / width).mean((2, 3), keepdim=True)
    heatmaps = (weights * _to_feature_maps(activations[-1].detach(), height / width)).sum(1, keepdim=True).relu()
    heatmaps = F.interpolate(heatmaps, images.shape[1:3], mode="bilinear")[:, 0]
    return (heatmaps / heatmaps.amax((1, 2), keepdim=True).clamp_min(1e-12)).cpu().numpy()


def overlay_heatmaps(images: np.ndarray, heatmaps: np.ndarray) -> np.ndarray:
    """Blend (B, H, W, 3) uint8 `images` with colorized (B, H, W) `heatmaps`."""
    colors = matplotlib.colormaps["turbo"](heatmaps, bytes=True)[..., :3]
    return (0.5 * images + 0.5 * colors).astype(np.uint8)

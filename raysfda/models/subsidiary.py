"""Sticker's subsidiary head: a copy of the backbone's last stage, a bottleneck and a classifier."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from raysfda.data.stickers import GLYPH_SIDE, TEXTURE_SIDE, TEXTURES
from raysfda.models.backbones import split_stages
from raysfda.models.classifier import Classifier, WeightNormLinear, make_bottleneck

SUBSIDIARY_MODULE = "subsidiary"  # The prefix of the head's `state_dict` keys.
BOTTLENECK_WIDTH = 256


class SubsidiaryHead(nn.Module):
    """Classifies the subsidiary tasks.

    Glyphs and textures are buffers, so the source and target sides draw identical stickers.

    Args:
        stage: Copies of the modules in the backbone's last stage, by their names in the backbone.
        width: The backbone's feature dimension.
        class_counts: The number of classes of each task, excluding the out-of-source class.
        glyph_count: The number of sticker glyphs.
    """

    glyphs: Tensor
    textures: Tensor

    def __init__(
        self,
        stage: dict[str, nn.Module],
        width: int,
        class_counts: list[int],
        glyph_count: int,
    ) -> None:
        super().__init__()
        self.module_names = list(stage)
        self.stage = nn.ModuleList(stage.values())
        self.bottleneck = make_bottleneck(width, BOTTLENECK_WIDTH)
        # The last logit of each task is its out-of-source class.
        self.logit_counts = [count + 1 for count in class_counts]
        self.classifier = WeightNormLinear(BOTTLENECK_WIDTH, sum(self.logit_counts))
        glyphs = torch.zeros(glyph_count, GLYPH_SIDE, GLYPH_SIDE, dtype=torch.bool)
        textures = torch.zeros(TEXTURES, TEXTURE_SIDE, TEXTURE_SIDE, dtype=torch.uint8)
        self.register_buffer("glyphs", glyphs)
        self.register_buffer("textures", textures)

    def forward(self, model: Classifier, images: Tensor) -> tuple[Tensor, ...]:
        """Return (B, class count + 1) logits for each task, from (B, H, W, 3) images."""
        # Swapping the copies into the backbone reuses its forward pass, for any timm architecture.
        original_modules = [model.backbone.get_submodule(name) for name in self.module_names]
        try:
            self._replace_last_stage(model, list(self.stage))
            pooled = model.pool(images)
        finally:
            self._replace_last_stage(model, original_modules)
        return self.classifier(self.bottleneck(pooled)).split(self.logit_counts, dim=1)

    def _replace_last_stage(self, model: Classifier, modules: list[nn.Module]) -> None:
        for name, module in zip(self.module_names, modules, strict=True):
            model.backbone.set_submodule(name, module)


def add_subsidiary(model: Classifier, settings: dict[str, Any]) -> SubsidiaryHead:
    """Attach a new subsidiary head to `model`, and return the head.

    Args:
        model: Modified in place. The head starts from a copy of its last stage.
        settings: Stored as `model.spec.subsidiary`. `class_counts` has the number of classes of
            each task, and `classes` the number of glyphs.
    """
    names = split_stages(model)[-1]
    stage = {name: copy.deepcopy(model.backbone.get_submodule(name)) for name in names}
    head = SubsidiaryHead(stage, model.spec.width, settings["class_counts"], settings["classes"])
    model.add_module(SUBSIDIARY_MODULE, head)
    model.spec = replace(model.spec, subsidiary=settings)
    return head

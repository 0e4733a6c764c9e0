"""Resolution of `--backbone` to the architectures that it can mean."""

from dataclasses import dataclass
from typing import Any

import timm
import torch
import torchvision
from timm.layers import to_2tuple
from torch import nn

from raysfda.errors import InputError, make_unknown_name_error
from raysfda.extensions import resolve_extension
from raysfda.models.backbones import get_image_size_args
from raysfda.models.classifier import FUNCTION_PREFIX, TORCHVISION_PREFIX, make_network
from raysfda.models.user_functions import trust_function

# The key prefixes of the auxiliary classifiers, which run only in training.
AUXILIARY_PREFIXES = {"inception_v3": ("AuxLogits.",), "googlenet": ("aux1.", "aux2.")}


@dataclass(frozen=True)
class Architecture:
    name: str  # `name` and `args` are the arguments of `make_network`.
    args: dict[str, Any]

    @property
    def is_function(self) -> bool:
        return self.name.startswith(FUNCTION_PREFIX)

    @property
    def is_timm(self) -> bool:
        return ":" not in self.name

    @property
    def auxiliary_prefixes(self) -> tuple[str, ...]:
        return AUXILIARY_PREFIXES.get(self.name.removeprefix(TORCHVISION_PREFIX).partition(".")[0], ())

    def build(self, structure: dict[str, Any]) -> nn.Module:
        try:
            network = make_network(self.name, self.args, structure)
        except Exception as error:  # The user's function or arguments can cause any exception.
            raise InputError(f"Cannot build {self.name}: {type(error).__name__}: {error}") from error
        if not isinstance(network, nn.Module):
            raise InputError(f"{self.name} must return a torch.nn.Module, got {type(network).__name__}.")
        return network

    def build_for_inspection(self, structure: dict[str, Any]) -> nn.Module:
        """Build the network, without storage if it is timm's. Other constructors may read tensor values."""
        with torch.device("meta" if self.is_timm else "cpu"):
            return self.build(structure)


def find_architectures(backbone: str, image_size: Any, args: dict[str, Any]) -> list[Architecture]:
    """Return the user's function, or timm's architecture and then torchvision's, which may have other keys.

    Args:
        backbone: A timm or torchvision name, or `package.module:function`.
        image_size: A side, a (height, width) pair, or None for the architecture's default.
        args: The user's arguments for the factory.
    """
    name = backbone.removeprefix(TORCHVISION_PREFIX)
    if ":" in name:
        resolve_extension("function", name, {})
        trust_function(name)
        return [Architecture(FUNCTION_PREFIX + name, args)]
    if name in AUXILIARY_PREFIXES:
        return [_make_inception_architecture(name, args)]
    torchvision_names = torchvision.models.list_models(torchvision.models)
    architectures = []
    if name == backbone and timm.is_model(name):
        architectures.append(Architecture(name, (get_image_size_args(name, image_size) if image_size else {}) | args))
    if name in torchvision_names:
        size_args = {"image_size": to_2tuple(image_size)[0]} if image_size and name.startswith("vit_") else {}
        architectures.append(Architecture(TORCHVISION_PREFIX + name, size_args | args))
    if not architectures:
        raise make_unknown_name_error("backbone", backbone, [*timm.list_models(), *torchvision_names])
    return architectures


def _make_inception_architecture(name: str, args: dict[str, Any]) -> Architecture:
    if not isinstance(args.get("transform_input"), bool):
        raise InputError(
            f"The weights of torchvision's {name} do not record transform_input, which changes its predictions. Pass "
            "--backbone-arg transform_input=true if it was created with pretrained weights or with that argument, "
            "and otherwise --backbone-arg transform_input=false. For timm's model, give a name with a tag, such as "
            "inception_v3.tv_in1k."
        )
    return Architecture(TORCHVISION_PREFIX + name, args | {"aux_logits": False, "init_weights": False})

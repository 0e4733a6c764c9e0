"""The network: a backbone, an optional bottleneck and a linear classifier.

Logged models include a copy of this file, so it imports nothing from raysfda.
Attribute names of submodules and parameters are `state_dict` keys, and so a stored format.
"""

import pkgutil
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

TORCHVISION_PREFIX = "torchvision:"
TRANSFORMERS_PREFIX = "transformers:"
FUNCTION_PREFIX = "function:"
TEMPLATE_BUFFER = "template"
HEAD_LAYERS: dict[str, type[nn.Module]] = {
    "linear": nn.Linear,
    "batchnorm": nn.BatchNorm1d,
    "layernorm": nn.LayerNorm,
    "dropout": nn.Dropout,
    "flatten": nn.Flatten,
    "relu": nn.ReLU,
    "leakyrelu": nn.LeakyReLU,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "mish": nn.Mish,
    "hardswish": nn.Hardswish,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
}
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # Those of Pillow's mode "L".
BackbonePass = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class ModelSpec:
    """The information required to rebuild a model from its weights, without a download."""

    backbone: str
    classes: list[str]
    mean: list[float]
    std: list[float]
    preprocessing: dict[str, Any]
    width: int  # The backbone's feature dimension.
    bottleneck: int = 256  # The bottleneck's feature dimension, or 0 for no bottleneck.
    backbone_args: dict[str, Any] = field(default_factory=dict)
    subsidiary: dict[str, Any] | None = None  # The subsidiary head's settings, if there is one.
    structure: dict[str, Any] | None = None  # Of an imported network. Its schema is `manifest.Structure`.
    template_size: int = 0  # In bytes. The template has the layout of the files that were imported.

    @property
    def image_size(self) -> int:
        return self.preprocessing["image_size"]

    @property
    def input_size(self) -> tuple[int, int]:
        """The height and width of the backbone's input."""
        height, width = self.preprocessing.get("input_size") or (self.image_size, self.image_size)
        return height, width


class WeightNormLinear(nn.Module):
    """Has the tensors of torch's `weight_norm(Linear)`, but supports `deepcopy` and export."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        weight = nn.init.xavier_normal_(torch.empty(out_features, in_features))
        self.weight_v = nn.Parameter(weight)
        self.weight_g = nn.Parameter(weight.norm(dim=1, keepdim=True))
        self.bias = nn.Parameter(torch.zeros(out_features))

    def forward(self, features: Tensor) -> Tensor:
        scale = self.weight_g / self.weight_v.norm(dim=1, keepdim=True)
        return F.linear(features, self.weight_v * scale, self.bias)


class BinaryLinear(nn.Linear):
    """Maps its one logit z to (0, z), whose softmax is (1 - sigmoid(z), sigmoid(z))."""

    def forward(self, features: Tensor) -> Tensor:
        return F.pad(super().forward(features), (1, 0))


class AveragedHeads(nn.ModuleList):
    """Applies each head to its own slice of the features, and averages the logits, as a distilled DeiT does."""

    def forward(self, features: Tensor) -> Tensor:
        slices = features.chunk(len(self), dim=1)
        return torch.stack([head(part) for head, part in zip(self, slices, strict=True)]).mean(0)


class _FeatureSlice(nn.Module):
    """Replaces head `index` of `count`, so that the network's average of its heads concatenates their inputs."""

    def __init__(self, index: int, count: int) -> None:
        super().__init__()
        self.index = index
        self.count = count

    def forward(self, features: Tensor) -> Tensor:
        width = features.shape[1]
        return F.pad(features * self.count, (self.index * width, (self.count - 1 - self.index) * width))


def make_bottleneck(in_features: int, out_features: int) -> nn.Module:
    """Create a linear layer followed by batch normalization."""
    linear = nn.Linear(in_features, out_features)
    nn.init.xavier_normal_(linear.weight)
    nn.init.zeros_(linear.bias)
    return nn.Sequential(linear, nn.BatchNorm1d(out_features))


def find_last_linear_name(network: nn.Module) -> str:
    return [name for name, module in network.named_modules() if isinstance(module, nn.Linear)][-1]


def make_backbone(name: str, **args: Any) -> nn.Module:
    """Create a network without its classifier.

    Args:
        name: A timm model name, or a torchvision model name after `TORCHVISION_PREFIX`.
        **args: Passed to that library's model factory.
    """
    if not name.startswith(TORCHVISION_PREFIX):
        return timm.create_model(name, **{**args, "num_classes": 0})
    network = torchvision.models.get_model(name.removeprefix(TORCHVISION_PREFIX), **args)
    network.set_submodule(find_last_linear_name(network), nn.Identity())
    return network


def make_network(name: str, args: dict[str, Any], structure: dict[str, Any]) -> nn.Module:
    """Create an imported network as its owner defined it, with its classifier.

    Args:
        name: A timm model name, or a name after one of this module's prefixes.
        args: Passed to the factory. For transformers, they are the fields of the config.
        structure: The owner's changes to the architecture: `grayscale_layer`, `head_module` and `head_layers`.
    """
    factory_name = name.partition(":")[2]
    if name.startswith(TORCHVISION_PREFIX):
        network = torchvision.models.get_model(factory_name, **args)
    elif name.startswith(TRANSFORMERS_PREFIX):
        from transformers import AutoConfig, AutoModelForImageClassification

        config = AutoConfig.for_model(factory_name, **args)
        network = AutoModelForImageClassification.from_config(config, dtype=torch.float32, trust_remote_code=False)
    elif name.startswith(FUNCTION_PREFIX):
        network = pkgutil.resolve_name(factory_name)(**args)
    else:
        network = timm.create_model(name, **args)
    if layer_name := structure.get("grayscale_layer"):
        convolution = network.get_submodule(layer_name)
        convolution.in_channels = 1
        convolution.weight = nn.Parameter(convolution.weight[:, :1].detach().clone())
    if descriptions := structure.get("head_layers"):
        layers = OrderedDict((layer["name"], HEAD_LAYERS[layer["type"]](**layer["args"])) for layer in descriptions)
        network.set_submodule(structure["head_module"], layers[""] if "" in layers else nn.Sequential(layers))
    return network


def get_logits(output: Any) -> Tensor:
    """Return the logits in a network's `output`: a tensor, a mapping such as transformers', or a tuple."""
    if isinstance(output, Tensor):
        return output
    return output["logits"] if isinstance(output, Mapping) else output[0]


def _unwrap_output(module: nn.Module, inputs: object, output: Any) -> Tensor:
    return get_logits(output)


def make_spec_backbone(spec: ModelSpec) -> nn.Module:
    """Create the backbone of any model, imported or not."""
    if spec.structure is None:
        return make_backbone(spec.backbone, **spec.backbone_args)
    network = make_network(spec.backbone, spec.backbone_args, spec.structure)
    names = spec.structure["output_layers"]
    for index, name in enumerate(names):
        network.set_submodule(name, _FeatureSlice(index, len(names)) if len(names) > 1 else nn.Identity())
    network.register_forward_hook(_unwrap_output)
    return network


def _make_classifier(spec: ModelSpec) -> nn.Module:
    if spec.bottleneck:
        return WeightNormLinear(spec.bottleneck, len(spec.classes))
    if spec.structure is None:
        return nn.Linear(spec.width, len(spec.classes))
    head_count = len(spec.structure["output_layers"])
    output_count = spec.structure["output_count"]
    layer_class = BinaryLinear if output_count == 1 else nn.Linear
    heads = [layer_class(spec.width // head_count, output_count, spec.structure["has_bias"]) for _ in range(head_count)]
    return AveragedHeads(heads) if head_count > 1 else heads[0]


def _undo_stretch(images: Tensor, dim: int, length: int) -> Tensor:
    """Drop the rows or columns that `resizing.resize_to_square` repeated."""
    indices = (torch.arange(length, device=images.device) * images.shape[dim] + length - 1) // length
    return images.index_select(dim, indices)


def _run_backbone_directly(backbone_pass: BackbonePass, images: Tensor) -> Tensor:
    return backbone_pass(images)


class Classifier(nn.Module):
    """Maps (B, H, W, 3) images of any dtype, with values from 0 to 255, to (B, K) logits."""

    scale: Tensor
    shift: Tensor

    def __init__(self, spec: ModelSpec, backbone: nn.Module | None = None) -> None:
        super().__init__()
        self.spec = spec
        self.backbone = make_spec_backbone(spec) if backbone is None else backbone
        self.bottleneck = make_bottleneck(spec.width, spec.bottleneck) if spec.bottleneck else nn.Identity()
        self.classifier = _make_classifier(spec)
        if spec.template_size:
            self.register_buffer(TEMPLATE_BUFFER, torch.zeros(spec.template_size, dtype=torch.uint8))
        # Tiled along a pixel row, since a CPU cannot vectorize an inner loop of three channels.
        mean = torch.tensor(spec.mean).repeat(spec.input_size[1])
        std = torch.tensor(spec.std).repeat(spec.input_size[1])
        self.register_buffer("scale", 1 / (255 * std), persistent=False)
        self.register_buffer("shift", -mean / std, persistent=False)
        # Training replaces this hook to set the precision and to shard batches across workers.
        self.run_backbone: Callable[[BackbonePass, Tensor], Tensor] = _run_backbone_directly

    def normalize(self, images: Tensor) -> Tensor:
        """Map (B, H, W, 3) images to the backbone's normalized (B, C, H, W) input in channels-last format."""
        height, width = self.spec.input_size
        if height != width and images.shape[1] == images.shape[2]:
            images = _undo_stretch(_undo_stretch(images, 1, height), 2, width)
        channel_count = len(self.spec.mean)
        if channel_count == 1:
            red, green, blue = (images[..., index, None].float() * _LUMA_WEIGHTS[index] for index in range(3))
            images = red + green + blue
        elif self.spec.structure and self.spec.structure.get("is_bgr"):
            images = images.flip(3)
        pixel_rows = images.flatten(2).to(self.scale.dtype, copy=True)
        pixel_rows.mul_(self.scale).add_(self.shift)
        return pixel_rows.unflatten(2, (-1, channel_count)).permute(0, 3, 1, 2)

    def pool(self, images: Tensor) -> Tensor:
        """Return the backbone's pooled features, (B, spec.width)."""
        return self.run_backbone(lambda shard: self.backbone(self.normalize(shard)), images)

    def embed(self, images: Tensor) -> Tensor:
        """Return the linear classifier's input z, (B, D)."""
        return self.bottleneck(self.pool(images))

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.embed(images))

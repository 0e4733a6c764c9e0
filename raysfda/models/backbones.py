"""Creation of classifiers on timm backbones, and the split of a backbone into four stages."""

import inspect
import logging
from dataclasses import asdict
from itertools import takewhile
from typing import Annotated, Any

import timm
import torch
from pydantic import Field
from timm.layers import to_2tuple
from torch import nn

from raysfda.data.pixels import Preprocessing
from raysfda.errors import InputError, make_unknown_name_error
from raysfda.models.classifier import Classifier, ModelSpec, make_backbone
from raysfda.settings import Settings

STAGE_COUNT = 4
LOCAL_PREFIX = "local-dir:"
HUB_PREFIXES = ("hf-hub:", "hf_hub:", LOCAL_PREFIX)
_DEFAULT_REMEDY = (
    "Run once with network access, pass a downloaded copy as local-dir:DIRECTORY, or set model.pretrained=false."
)
ImageSize = Annotated[int, Field(ge=16, le=2048)]

logging.getLogger("timm").setLevel(logging.ERROR)


class ModelSettings(Settings):
    backbone: str = "resnet50.tv_in1k"
    """Any timm model, by name or as `hf-hub:OWNER/NAME` or `local-dir:DIRECTORY`."""
    image_size: ImageSize = 224
    """Side length of the network's input crop, in pixels."""
    pretrained: bool = True
    """Initialize the source model and the student from the backbone's published weights."""
    frozen_stages: Annotated[int, Field(ge=0, le=STAGE_COUNT)] = 0
    """Freeze the stem and this many of the backbone's four stages."""
    flip: bool = True
    """Flip images horizontally at random. Disable it for digits and text."""


def get_image_size_args(name: str, image_size: int | tuple[int, int]) -> dict[str, Any]:
    """Return `{"img_size": image_size}` if the timm model `name` accepts it, or an empty dict."""
    if ":" not in name and not timm.is_model(name):
        raise make_unknown_name_error("backbone", name, timm.list_models())
    with torch.device("meta"):
        network = make_backbone(name)
    for network_class in takewhile(lambda base: base is not nn.Module, type(network).__mro__):
        parameters = inspect.signature(network_class).parameters
        if "img_size" in parameters:
            return {"img_size": image_size}
        if "args" not in parameters:  # A distilled DeiT passes all its arguments to its base class.
            break
    return {}


@torch.no_grad()
def infer_output_width(backbone: nn.Module, name: str, image_size: int | tuple[int, int]) -> int:
    """Return the feature dimension of `backbone`, from a forward pass in eval mode.

    Args:
        backbone: A network without its classifier.
        name: The backbone's name, for the error message.
        image_size: Side length of the input, or its height and width, in pixels.
    """
    try:
        return backbone.eval()(torch.zeros(1, 3, *to_2tuple(image_size))).shape[1]
    except (RuntimeError, AssertionError) as error:
        message = f"The backbone {name!r} does not support image_size={image_size}: {error}"
        raise InputError(message) from error


def resolve_architecture(name: str) -> tuple[str, dict[str, Any]]:
    """Return the timm architecture and arguments that rebuild `name` without its hub or directory."""
    if not name.startswith(HUB_PREFIXES):
        return name, {}
    location = name.partition(":")[2]
    if name.startswith(LOCAL_PREFIX):
        _, architecture, args = timm.models._hub.load_model_config_from_path(location)
    else:
        _, architecture, args = timm.models.load_model_config_from_hf(location)
    return architecture, args


def create_classifier(
    settings: ModelSettings,
    classes: list[str],
    preprocessing: Preprocessing,
    seed: int,
    remedy: str = _DEFAULT_REMEDY,
) -> Classifier:
    """Create a classifier with a randomly initialized bottleneck and head.

    Args:
        settings: Names the backbone, and whether to load its published weights.
        classes: Class names in output order.
        preprocessing: Stored in the model's spec. Its `image_size` overrides that of `settings`.
        seed: Seeds the initialization. The global RNG state is unchanged.
        remedy: Appended to the error message if the backbone cannot be loaded.
    """
    image_size = asdict(preprocessing).get("input_size") or preprocessing.image_size
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        try:
            size_args = get_image_size_args(settings.backbone, image_size)
            backbone: Any = make_backbone(
                settings.backbone,
                pretrained=settings.pretrained,
                **size_args,
            )
        except Exception as error:  # The hub client raises its HTTP library's exceptions.
            reason = str(error).strip().partition("\n")[0]
            raise InputError(f"Cannot load {settings.backbone!r}: {reason}\n{remedy}") from error
        architecture, args = resolve_architecture(settings.backbone)
        spec = ModelSpec(
            backbone=architecture,
            classes=classes,
            mean=list(backbone.pretrained_cfg["mean"]),
            std=list(backbone.pretrained_cfg["std"]),
            preprocessing=asdict(preprocessing),
            width=infer_output_width(backbone, architecture, image_size),
            backbone_args=args | size_args,
        )
        return Classifier(spec, backbone)


def get_feature_level_names(model: Classifier) -> list[str]:
    """Return the name of the last module of each feature level.

    timm declares its levels. In other networks they are the outermost containers, as in a ResNet's
    `layer1` to `layer4`, or else the items of the largest one, as in a ViT's list of blocks.
    """
    backbone = model.backbone
    if hasattr(backbone, "feature_info") or model.spec.structure is None:
        return [level["module"] for level in getattr(backbone, "feature_info", [])]
    output_layer = model.spec.structure["output_layers"][-1]
    containers: dict[str, nn.Module] = {}
    for name, module in backbone.named_modules():
        is_nested = any(name.startswith(f"{outer_name}.") for outer_name in containers)
        is_container = isinstance(module, nn.Sequential | nn.ModuleList) and _count_parameters(module) > 0
        if is_container and not is_nested and not output_layer.startswith(f"{name}." if name else ""):
            containers[name] = module
    if len(containers) >= STAGE_COUNT or not containers:
        return list(containers)
    largest_name = max(containers, key=lambda name: _count_parameters(containers[name]))
    items = containers[largest_name].named_children()
    return [f"{largest_name}.{name}" for name, module in items if _count_parameters(module)]


def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def split_stages(model: Classifier) -> list[list[str]]:
    """Return the names of the outermost modules in each of the four stages.

    The stem belongs to the first stage. This relies on modules being registered in execution order.
    """
    levels = get_feature_level_names(model)
    names = [name for name, _ in model.backbone.named_modules() if name]
    if len(levels) < STAGE_COUNT or not set(levels) <= set(names):
        raise InputError(
            f"The backbone {model.spec.backbone!r} cannot be split into stages, which "
            "model.frozen_stages and a subsidiary head require. Use a backbone with four or "
            "more feature levels, such as a ResNet, ConvNeXt or ViT; or set model.frozen_stages=0 "
            "and use a method with no subsidiary head."
        )
    if len(levels) <= STAGE_COUNT + 2:
        boundaries = levels[-STAGE_COUNT:-1]
    else:  # A ViT has one level for each block, so divide the blocks equally.
        block_counts = [len(levels) * stage // STAGE_COUNT for stage in range(1, STAGE_COUNT)]
        boundaries = [levels[count - 1] for count in block_counts]
    stages: list[list[str]] = [[]]
    for name in names:
        has_listed_parent = any(name.startswith(f"{stage[-1]}.") for stage in stages if stage)
        contains_boundary = any(boundary.startswith(f"{name}.") for boundary in boundaries)
        if not has_listed_parent and not contains_boundary:
            stages[-1].append(name)
            if name in boundaries:
                stages.append([])
    return stages


def get_frozen_parts(
    model: Classifier,
    frozen_stages: int,
) -> tuple[list[nn.Module], list[nn.Parameter]]:
    """Return the modules and the parameters to freeze for the first `frozen_stages` stages.

    The parameters include those outside every stage, such as a ViT's class token.
    """
    if not frozen_stages:
        return [], []
    stages = [list(map(model.backbone.get_submodule, stage)) for stage in split_stages(model)]
    frozen_modules = [module for stage in stages[:frozen_stages] for module in stage]
    trained_modules = [module for stage in stages[frozen_stages:] for module in stage]
    trained = {parameter for module in trained_modules for parameter in module.parameters()}
    frozen = [parameter for parameter in model.backbone.parameters() if parameter not in trained]
    return frozen_modules, frozen

"""Conversion of a whole network to a `Classifier`, verified against the network's own logits."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from timm.layers import to_2tuple
from torch import Tensor, nn

from raysfda.errors import InputError
from raysfda.models.classifier import Classifier, ModelSpec, get_logits
from raysfda.models.importers.settings import ImportSettings, resolve_classes, resolve_image_fields
from raysfda.models.manifest import Structure
from raysfda.models.state_dicts import load_state_dict_strictly, to_classifier_state

_TOLERANCE = 1e-4
_LINEAR_OUTPUT_REMEDY = (
    "The network must return the output of a final Linear layer, with no softmax, sigmoid or scaling after it."
)


@dataclass(frozen=True, kw_only=True)
class LoadedNetwork:
    network: nn.Module  # With its weights.
    name: str  # `name`, `args` and `structure` are the arguments of `make_network`.
    args: dict[str, Any]
    structure: dict[str, Any] = field(default_factory=dict)
    image_defaults: dict[str, Any]  # See `resolve_image_fields`.
    classes: Sequence[str] | None  # As the model's files state them.


def find_first_convolution(network: nn.Module) -> tuple[str, int]:
    """Return the name and the input channels of the first convolution, or ("", 3) if there is none."""
    convolutions = (item for item in network.named_modules() if isinstance(item[1], nn.Conv2d))
    return next(((name, module.in_channels) for name, module in convolutions), ("", 3))


@torch.no_grad()
def convert_network(loaded: LoadedNetwork, settings: ImportSettings) -> Classifier:
    """Split the network before its final linear layer, in the form that `load_model` rebuilds."""
    network = loaded.network.float().eval()
    channel_count = find_first_convolution(network)[1]
    # A stem that folds pixels into channels takes RGB. If it does not, the forward pass reports that.
    image_fields = resolve_image_fields(settings, loaded.image_defaults, 1 if channel_count == 1 else 3)
    preprocessing = image_fields["preprocessing"]
    height, width = to_2tuple(preprocessing.get("input_size") or preprocessing["image_size"])
    inputs = torch.randn(2, len(image_fields["mean"]), height, width)
    try:
        logits, layer_outputs = _trace_linear_layers(network, inputs)
    except (RuntimeError, AssertionError, ValueError) as error:
        raise InputError(
            f"{loaded.name} fails on an input of {inputs.shape[1]} channel(s) and {height}x{width} pixels: {error}"
        ) from error
    if not logits.isfinite().all():
        raise InputError(f"{loaded.name} returns NaN or infinite logits with these weights.")
    if logits.dim() == 1:
        raise InputError(f"{loaded.name} must return logits of shape (batch, outputs). Remove its final squeeze.")
    if logits.dim() != 2 or not layer_outputs:
        raise InputError(f"Cannot import {loaded.name}. {_LINEAR_OUTPUT_REMEDY}")
    names = _select_output_layers(logits, layer_outputs)
    layer: Any = network.get_submodule(names[-1])
    structure = Structure(
        output_layers=names, output_count=len(layer.weight), has_bias=layer.bias is not None, **loaded.structure
    )
    spec = ModelSpec(
        backbone=loaded.name,
        classes=resolve_classes(settings, loaded.classes, logits.shape[1]),
        width=len(names) * layer.weight[0].numel(),
        bottleneck=0,
        backbone_args=loaded.args,
        structure=structure.model_dump(),
        **image_fields,
    )
    model = Classifier(spec).eval()
    state = to_classifier_state(network.state_dict(), names)
    load_state_dict_strictly(model, state, loaded.name, _LINEAR_OUTPUT_REMEDY)
    if not has_equal_logits(model, network, inputs):
        raise InputError(f"Cannot split {loaded.name} into a backbone and a classifier. {_LINEAR_OUTPUT_REMEDY}")
    return model


@torch.no_grad()
def has_equal_logits(model: Classifier, network: Callable[[Tensor], Any], inputs: Tensor) -> bool:
    """Return whether `model` reproduces `network` on normalized (B, C, H, W) `inputs`."""
    expected = get_logits(network(inputs))
    try:
        actual = model.classifier(model.backbone(inputs))[:, -expected.shape[1] :]
        return torch.allclose(actual, expected, rtol=_TOLERANCE, atol=_TOLERANCE)
    except RuntimeError:  # The shapes differ.
        return False


def _trace_linear_layers(network: nn.Module, inputs: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the logits, and the outputs of the last two linear or convolutional layers that run."""
    outputs: list[tuple[str, Tensor]] = []

    def record_output(name: str, module: nn.Module, layer_inputs: object, output: Tensor) -> None:
        outputs[:] = [*outputs[-1:], (name, output)]

    with ExitStack() as hooks:
        for name, module in network.named_modules():
            if isinstance(module, nn.Linear | nn.Conv2d):
                hooks.enter_context(module.register_forward_hook(partial(record_output, name)))
        return get_logits(network(inputs)), dict(outputs)


def _select_output_layers(logits: Tensor, layer_outputs: dict[str, Tensor]) -> list[str]:
    """Return both layers if the logits are their average, as in distilled models, and otherwise the last."""
    *_, last_name = layer_outputs
    outputs = list(layer_outputs.values())
    if all(output.shape == logits.shape for output in outputs) and not torch.equal(outputs[-1], logits):
        return list(layer_outputs)
    return [last_name]

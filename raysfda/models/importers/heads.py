"""Reconstruction of a classifier head that replaces an architecture's own."""

import logging
from typing import Any

from torch import nn

from raysfda.errors import InputError, make_unknown_name_error
from raysfda.models.classifier import HEAD_LAYERS
from raysfda.models.state_dicts import StateDict, find_mismatches

_WEIGHTED_TYPES = ("linear", "batchnorm", "layernorm")
_OUTPUT_ACTIVATIONS = ("softmax", "logsoftmax", "sigmoid")
_DEFAULT_DROPOUT = 0.2  # The weights do not record it, and it affects only training.

log = logging.getLogger(__name__)


def infer_head(network: nn.Module, state: StateDict, head_option: str | None) -> dict[str, Any]:
    """Return the `head_module` and `head_layers` of `Structure`, or nothing if `state` has no replaced head.

    Args:
        network: The unmodified architecture.
        state: The user's weights.
        head_option: The value of `--head`: layer types, separated by commas.
    """
    mismatched_keys = [key for keys in find_mismatches(network.state_dict(), state).values() for key in keys]
    if not (mismatched_keys or head_option):
        return {}
    for module_name in _list_head_modules(network):
        layers = _describe_weighted_layers(state, f"{module_name}.")
        if layers and all(key.startswith(f"{module_name}.") for key in mismatched_keys):
            if head_option and len(layers) < sum(name in _WEIGHTED_TYPES for name in _parse_types(head_option)):
                continue  # --head describes an enclosing module.
            types = _parse_types(head_option) if head_option else _infer_types(layers, module_name)
            return {"head_module": module_name, "head_layers": _merge_layers(types, layers, module_name)}
    if head_option and not mismatched_keys:
        raise InputError(f"--head {head_option} has more layers with weights than the model's head.")
    return {}


def _list_head_modules(network: nn.Module) -> list[str]:
    """Return the last linear layer, and then each Sequential that encloses it."""
    names = [name for name, module in network.named_modules() if isinstance(module, nn.Linear)][-1:]
    while names and "." in names[-1]:
        parent_name = names[-1].rpartition(".")[0]
        if not isinstance(network.get_submodule(parent_name), nn.Sequential):
            break
        names.append(parent_name)
    return names


def _describe_weighted_layers(state: StateDict, prefix: str) -> list[dict[str, Any]]:
    """Return the layers under `prefix` in order, or nothing if one cannot be a layer of a Sequential."""
    layers = []
    for key, weight in state.items():
        name, _, tensor_name = key.removeprefix(prefix).rpartition(".")
        if not key.startswith(prefix) or tensor_name != "weight":
            continue
        if "." in name or weight.dim() not in (1, 2):
            return []
        stem = key.removesuffix("weight")
        args: dict[str, Any]
        if weight.dim() == 2:
            layer_type = "linear"
            args = {"in_features": weight.shape[1], "out_features": len(weight), "bias": f"{stem}bias" in state}
        elif f"{stem}running_mean" in state:
            layer_type = "batchnorm"
            args = {"num_features": len(weight)}
        else:
            layer_type = "layernorm"
            args = {"normalized_shape": len(weight)}
        layers.append({"name": name, "type": layer_type, "args": args})
    # safetensors does not retain the order of keys.
    return sorted(layers, key=lambda layer: int(layer["name"])) if _are_indexed(layers) else layers


def _are_indexed(layers: list[dict[str, Any]]) -> bool:
    return all(layer["name"].isdecimal() for layer in layers)


def _parse_types(head_option: str) -> list[str]:
    types = [name.strip().lower().replace("_", "").removesuffix("1d") for name in head_option.split(",")]
    if types[-1] in _OUTPUT_ACTIVATIONS:  # raysfda applies it to the logits itself.
        types.pop()
    for name in types:
        if name not in HEAD_LAYERS:
            raise make_unknown_name_error("--head layer", name, HEAD_LAYERS)
    return types


def _infer_types(layers: list[dict[str, Any]], module_name: str) -> list[str]:
    """Return the layer types if no activation can be among them. A state dict does not record activations."""
    names = [layer["name"] for layer in layers]
    types = [layer["type"] for layer in layers]
    if names in ([""], [str(index) for index in range(len(layers))]):
        return types
    if names == ["1"]:
        log.info(f"{module_name} is taken to be Sequential(Dropout, Linear). If it is not, pass --head.")
        return ["dropout", *types]
    example = ",".join(types).replace("linear,", "linear,relu,dropout,")
    raise InputError(
        f"{module_name} is a custom head whose layers with weights are {_format_layers(layers)}. The weights do not "
        f"record the activations between them. List all its layers in order, as in --head {example}."
    )


def _format_layers(layers: list[dict[str, Any]]) -> str:
    return ", ".join(f"{layer['type']} ({layer['name']!r})" for layer in layers)


def _merge_layers(types: list[str], weighted_layers: list[dict[str, Any]], module_name: str) -> list[dict[str, Any]]:
    """Return a layer for each of `types`. Those with weights retain their names, and so their keys."""
    if [name for name in types if name in _WEIGHTED_TYPES] != [layer["type"] for layer in weighted_layers]:
        raise InputError(
            f"--head {','.join(types)} does not match {module_name}, whose layers with weights are "
            f"{_format_layers(weighted_layers)}."
        )
    remaining_layers = iter(weighted_layers)
    return [
        next(remaining_layers)
        if name in _WEIGHTED_TYPES
        else {"name": f"{name}_{index}", "type": name, "args": {"p": _DEFAULT_DROPOUT} if name == "dropout" else {}}
        for index, name in enumerate(types)
    ]

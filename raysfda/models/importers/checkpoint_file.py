"""The importer of one weights file, for a timm or torchvision architecture or a user's function."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from raysfda.errors import InputError
from raysfda.models.checkpoints import Checkpoint, read_checkpoint
from raysfda.models.classifier import Classifier
from raysfda.models.importers import metadata as stored
from raysfda.models.importers.architectures import Architecture, find_architectures
from raysfda.models.importers.heads import infer_head
from raysfda.models.importers.locations import (
    Location,
    extract_state,
    find_locations,
    iterate_state_dicts,
    make_skeleton,
    select_location,
)
from raysfda.models.importers.network import LoadedNetwork, convert_network, find_first_convolution, has_equal_logits
from raysfda.models.importers.settings import ImportSettings
from raysfda.models.importers.timm_directory import get_timm_image_defaults
from raysfda.models.state_dicts import StateDict, load_state_dict_strictly
from raysfda.models.template import Template
from raysfda.storage import StoragePath

_MISMATCH_REMEDY = (
    "Check --backbone and --image-size. For a network of your own, pass a function that builds it, as in "
    "--backbone package.module:function."
)


def read_weights_file(file: StoragePath, trust_code: bool) -> Checkpoint:
    checkpoint = read_checkpoint(file, trust_code)
    if not any(iterate_state_dicts(checkpoint.content)):
        raise InputError(f"{file} contains no state dict.")
    return checkpoint


def import_checkpoint_file(file: StoragePath, settings: ImportSettings) -> tuple[Classifier, Template]:
    checkpoint = read_weights_file(file, settings.trust_code)
    metadata = stored.read_metadata(checkpoint)
    backbone = settings.backbone or stored.get_stored_backbone(metadata)
    if not backbone:
        raise InputError(
            f"{file} does not name its architecture. Pass it to `raysfda import-model`, as in --backbone resnet50 or "
            "--backbone package.module:function."
        )
    image_defaults = stored.get_stored_image_settings(metadata)
    image_size = settings.image_size or image_defaults.get("image_size")
    args = stored.get_stored_backbone_args(metadata) | settings.backbone_args
    candidates = find_architectures(backbone, image_size, args)
    architecture, unmodified, locations = _match_architecture(candidates, checkpoint)
    selected = select_location(checkpoint.content, locations, settings.weights_key)
    state = extract_state(selected, locations, [*settings.ignore_keys, *architecture.auxiliary_prefixes])
    structure: dict[str, Any] = {}
    if not architecture.is_function:
        architecture, structure = _fit_architecture(architecture, unmodified, state, settings.head)
    network = architecture.build(structure)
    load_state_dict_strictly(network, state, architecture.name, _MISMATCH_REMEDY)
    loaded = LoadedNetwork(
        network=network,
        name=architecture.name,
        args=architecture.args,
        structure=structure,
        image_defaults=get_architecture_defaults(network, stored.is_from_timm_script(metadata)) | image_defaults,
        classes=stored.get_stored_classes(metadata),
    )
    model = convert_network(loaded, settings)
    if checkpoint.network is None:
        skeletons = {file.name: make_skeleton(checkpoint.content, locations, {key: key for key in state})}
    else:
        _check_stored_network(model, checkpoint, file)
        skeletons = {}
    return model, Template(False, {file.name: checkpoint.format}, skeletons)


def _match_architecture(
    candidates: list[Architecture], checkpoint: Checkpoint
) -> tuple[Architecture, nn.Module, list[Location]]:
    """Return the first candidate with the most matching tensors, its network, and the locations of its weights."""
    matches = []
    for architecture in candidates:
        network = architecture.build_for_inspection({})
        expected = network.state_dict()
        locations = find_locations(checkpoint.content, expected.keys())
        state = locations[0].state
        match_count = sum(key in state and state[key].shape == tensor.shape for key, tensor in expected.items())
        matches.append((match_count, (architecture, network, locations)))
    return max(matches, key=lambda match: match[0])[1]


def _fit_architecture(
    architecture: Architecture, unmodified: nn.Module, state: StateDict, head_option: str | None
) -> tuple[Architecture, dict[str, Any]]:
    """Return the architecture and the structure that have the output count, input channels and head of `state`."""
    args = dict(architecture.args)
    structure: dict[str, Any] = {}
    output_key = [key for key in unmodified.state_dict() if key.endswith(".weight")][-1]
    if output_key in state:
        args["num_classes"] = len(state[output_key])
    first_layer, channel_count = find_first_convolution(unmodified)
    first_weight = state.get(f"{first_layer}.weight", torch.empty(0))
    if first_weight.dim() == 4 and first_weight.shape[1] != channel_count:
        if first_weight.shape[1] != 1:
            raise InputError(f"The model takes {first_weight.shape[1]} input channels. Only 1 and 3 are supported.")
        structure["grayscale_layer"] = first_layer
    architecture = replace(architecture, args=args)
    return architecture, structure | infer_head(architecture.build_for_inspection(structure), state, head_option)


def get_architecture_defaults(network: nn.Module, is_from_timm_script: bool = False) -> dict[str, Any]:
    """Other scripts than timm's usually resize as torchvision's examples do, whatever the architecture."""
    if not hasattr(network, "pretrained_cfg"):
        return {}
    defaults = get_timm_image_defaults(network)
    return defaults if is_from_timm_script else {name: defaults[name] for name in ("image_size", "mean", "std")}


def _check_stored_network(model: Classifier, checkpoint: Checkpoint, file: StoragePath) -> None:
    assert checkpoint.network is not None
    batch_size = checkpoint.input_shape[0] if checkpoint.input_shape else 2
    inputs = torch.randn(batch_size, len(model.spec.mean), *model.spec.input_size)
    try:
        is_equal = has_equal_logits(model, checkpoint.network.float(), inputs)
    except Exception as error:  # The user's code can raise any exception.
        raise InputError(f"The network in {file} fails on an input of shape {tuple(inputs.shape)}: {error}") from error
    if not is_equal:
        raise InputError(
            f"The network in {file} has the weights of {model.spec.backbone}, but computes other logits. Check --head, "
            "or pass a function that builds it, as in --backbone package.module:function."
        )

"""`raysfda export --format original`: a model's weights under the keys and in the files that were imported."""

import copy
import io
import tempfile
import warnings
from pathlib import Path, PurePosixPath
from typing import Any

import safetensors.torch
import torch
from torch import nn

from raysfda.models.checkpoints import load_plain_data, serialize_with_torch
from raysfda.models.classifier import Classifier, make_network
from raysfda.models.state_dicts import StateDict, to_network_state
from raysfda.models.template import PLACEHOLDER_TAG, Template, WeightsFormat


def serialize_original_files(model: Classifier, template: Template) -> dict[str, bytes]:
    """Return the content of each file of `template`, with the weights of `model`."""
    state = model.state_dict()
    if model.spec.structure:
        state = to_network_state(state, model.spec.structure["output_layers"])
    files = dict(template.files)
    for path, weights_format in template.formats.items():
        if weights_format is WeightsFormat.TRANSFORMERS:
            files |= _serialize_transformers(_build_network(model, state), path)
        elif path in template.files:
            checkpoint = _fill_placeholders(load_plain_data(template.files[path]), state)
            files[path] = _serialize_checkpoint(checkpoint, weights_format)
        else:
            files[path] = _serialize_network(_build_network(model, state), weights_format, model)
    return files


def _fill_placeholders(value: Any, state: StateDict) -> Any:
    if isinstance(value, tuple) and len(value) == 3 and isinstance(value[0], str) and value[0] == PLACEHOLDER_TAG:
        _, key, meta_tensor = value
        return state[key].reshape(meta_tensor.shape).to(meta_tensor.dtype, copy=True).contiguous()
    if not isinstance(value, dict):
        return value
    filled = copy.copy(value)  # Retains the type, and a state dict's `_metadata`.
    for key, item in value.items():
        filled[key] = _fill_placeholders(item, state)
    return filled


def _build_network(model: Classifier, state: StateDict) -> nn.Module:
    network = make_network(model.spec.backbone, model.spec.backbone_args, model.spec.structure or {})
    network.load_state_dict({key: state[key].reshape(tensor.shape) for key, tensor in network.state_dict().items()})
    return network.eval()


def _serialize_checkpoint(checkpoint: Any, weights_format: WeightsFormat) -> bytes:
    if weights_format is WeightsFormat.TORCH:
        return serialize_with_torch(checkpoint)
    # safetensors rejects tensors that share memory or are not contiguous.
    tensors = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in checkpoint.items()}
    return safetensors.torch.save(tensors, metadata={"format": "pt"})


def _serialize_network(network: nn.Module, weights_format: WeightsFormat, model: Classifier) -> bytes:
    if weights_format in (WeightsFormat.TORCH, WeightsFormat.SAFETENSORS):
        return _serialize_checkpoint(network.state_dict(), weights_format)
    if weights_format is WeightsFormat.PICKLED_MODULE:
        return serialize_with_torch(network)
    # torch.export specializes a dimension of size 1, so the example batch has two images.
    example = (torch.zeros(2, len(model.spec.mean), *model.spec.input_size),)
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        program = torch.export.export(network, example, dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
        torch.export.save(program, buffer)
    return buffer.getvalue()


def _serialize_transformers(network: Any, directory: str) -> dict[str, bytes]:
    """Use `save_pretrained`, because transformers renames some keys between its modules and its files."""
    from transformers.utils import logging

    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as temporary_directory:
        network.save_pretrained(temporary_directory)
        files = Path(temporary_directory).glob("*.safetensors*")
        return {str(PurePosixPath(directory, file.name)): file.read_bytes() for file in files}

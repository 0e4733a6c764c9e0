"""The model directory: the only artifact that passes from the source side to the target side."""

import hashlib
from dataclasses import replace

import safetensors.torch
import torch
from pydantic import ValidationError
from torch import Tensor

from raysfda.data.pixels import Preprocessing
from raysfda.errors import InputError
from raysfda.models.classifier import FUNCTION_PREFIX, TRANSFORMERS_PREFIX, Classifier, ModelSpec
from raysfda.models.manifest import FORMAT_VERSION, Manifest, ManifestHeader
from raysfda.models.preprocessing import make_preprocessing
from raysfda.models.state_dicts import load_state_dict_strictly
from raysfda.models.subsidiary import SUBSIDIARY_MODULE, add_subsidiary
from raysfda.models.user_functions import check_function
from raysfda.storage import PARTIAL_SUFFIX, StoragePath

MANIFEST_FILE = "manifest.json"
WEIGHTS_FILE = "weights.safetensors"


def get_preprocessing(spec: ModelSpec) -> Preprocessing:
    return make_preprocessing(spec.preprocessing)


def save_model(model: Classifier, directory: StoragePath, subsidiary: bool = True) -> None:
    """Write the weights and the manifest of `model`.

    Args:
        model: The model to save, on any device.
        directory: The model directory. Existing files are replaced.
        subsidiary: Whether to include the subsidiary head, if the model has one.
    """
    spec = model.spec if subsidiary else replace(model.spec, subsidiary=None)
    tensors = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in model.state_dict().items()
        if subsidiary or not name.startswith(f"{SUBSIDIARY_MODULE}.")
    }
    weights = safetensors.torch.save(tensors)
    manifest = Manifest.from_spec(spec, hashlib.sha256(weights).hexdigest())
    (directory / WEIGHTS_FILE).write(weights)
    # Written last and with the weights' hash, so that readers detect an interrupted save.
    (directory / MANIFEST_FILE).write_json(manifest.model_dump())


def has_model(directory: StoragePath) -> bool:
    return (directory / MANIFEST_FILE).is_file()


def check_directory_empty(directory: StoragePath) -> None:
    """Raise `InputError` if `directory` is a file or has entries, except hidden or partial files."""
    has_entries = any(not name.startswith(".") and not name.endswith(PARTIAL_SUFFIX) for name in directory.list_names())
    if directory.is_file() or has_entries:
        raise InputError(f"{directory} is not empty. Choose another --out, or remove it.")


def read_manifest(directory: StoragePath) -> tuple[ModelSpec, str]:
    """Return the model's spec and the SHA-256 of its weights file."""
    if not has_model(directory):
        if directory.is_file():
            raise InputError(f"{directory} is a file. Convert it to a model directory with `raysfda import-model`.")
        raise InputError(f"{directory} is not a model directory: it has no {MANIFEST_FILE}.")
    file = directory / MANIFEST_FILE
    try:
        content = file.read_json()
    except ValueError as error:
        raise InputError(f"{file} is corrupt: {error}") from error
    try:
        version = ManifestHeader.model_validate(content).format
        if version != FORMAT_VERSION:
            raise InputError(
                f"{directory} has format {version}, but this version of raysfda reads format "
                f"{FORMAT_VERSION}. Upgrade raysfda."
            )
        manifest = Manifest.model_validate(content)
    except ValidationError as error:
        detail = error.errors()[0]
        key = ".".join(map(str, detail["loc"])) or "top level"
        raise InputError(f"{file} is corrupt: {key}: {detail['msg']}.") from error
    return manifest.to_spec(), manifest.sha256


def read_model(directory: StoragePath) -> tuple[ModelSpec, dict[str, Tensor]]:
    """Return the model's spec and state dict, after verifying the weights' hash."""
    spec, expected_sha256 = read_manifest(directory)
    file = directory / WEIGHTS_FILE
    weights = file.read() if file.is_file() else b""
    if hashlib.sha256(weights).hexdigest() != expected_sha256:
        raise InputError(
            f"{file} is missing or does not match the sha256 in {MANIFEST_FILE}. Copy the whole model directory again."
        )
    return spec, safetensors.torch.load(weights)


def build_model(spec: ModelSpec, tensors: dict[str, Tensor]) -> Classifier:
    """Build a model in eval mode from the state dict `tensors`, without changing the RNG state."""
    if spec.backbone.startswith(FUNCTION_PREFIX):
        check_function(spec.backbone.removeprefix(FUNCTION_PREFIX))
    with torch.random.fork_rng(devices=[]):
        model = Classifier(spec)
        if spec.subsidiary:
            add_subsidiary(model, spec.subsidiary)
    load_state_dict_strictly(model, tensors, spec.backbone, _get_mismatch_remedy(spec))
    return model.eval()


def _get_mismatch_remedy(spec: ModelSpec) -> str:
    if spec.backbone.startswith(TRANSFORMERS_PREFIX):
        return f"The model was imported with transformers {spec.backbone_args['transformers_version']}. Install that."
    return "The code that defines the architecture has changed since the model was saved."


def load_model(directory: StoragePath) -> Classifier:
    return build_model(*read_model(directory))

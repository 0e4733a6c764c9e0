"""Reading of user-supplied weight files. No code in a file runs without `trust_code`."""

import argparse
import io
import pathlib
import pickle
import re
import warnings
import zipfile
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.torch
import torch
from numpy._core import multiarray
from torch import nn

from raysfda.errors import InputError
from raysfda.models.template import WeightsFormat
from raysfda.storage import StoragePath

_PATH_CLASSES = {
    "PosixPath": pathlib.PosixPath,
    "PurePosixPath": pathlib.PurePosixPath,
    "WindowsPath": pathlib.PureWindowsPath,
    "PureWindowsPath": pathlib.PureWindowsPath,
}
# Plain data that training scripts save with the weights, under its names in each Python and NumPy version.
_DATA_GLOBALS: list[Any] = [
    argparse.Namespace,
    np.dtype,
    np.ndarray,
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"},
    *[
        (getattr(multiarray, name), f"numpy.{package}.multiarray.{name}")
        for package in ("core", "_core")
        for name in ("scalar", "_reconstruct")
    ],
    *[(value, f"{module}.{name}") for module in ("pathlib", "pathlib._local") for name, value in _PATH_CLASSES.items()],
]
_LEGACY_MAGIC_NUMBER = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
_LFS_POINTER_PREFIX = b"version https://git-lfs"


@dataclass(frozen=True)
class Checkpoint:
    content: Any  # For a file that holds a whole network, its state dict.
    format: WeightsFormat
    network: nn.Module | None = None  # The whole network, if the file holds one.
    input_shape: tuple[int, ...] | None = None  # The (B, C, H, W) that `network` was exported with.


def serialize_with_torch(value: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def load_plain_data(data: bytes) -> Any:
    """Load the output of `torch.save`. Raise UnpicklingError if it has anything but tensors and plain data."""
    with torch.serialization.safe_globals(_DATA_GLOBALS):
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def read_checkpoint(file: StoragePath, trust_code: bool = False) -> Checkpoint:
    """Read a safetensors, torch or pt2 file.

    Args:
        file: The file. Only safetensors is identified by its extension.
        trust_code: Whether to load a file that holds code or arbitrary pickled objects.
    """
    if not file.is_file():
        raise InputError(f"{file} does not exist.")
    data = file.read()
    if data.startswith(_LFS_POINTER_PREFIX):
        raise InputError(f"{file} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    try:
        with warnings.catch_warnings(action="ignore"):
            if file.name.lower().endswith(".safetensors"):
                return Checkpoint(safetensors.torch.load(data), WeightsFormat.SAFETENSORS)
            return _load_torch_file(data, file, trust_code)
    except InputError:
        raise
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"{file} needs code that cannot be imported: {error}. Install it or set PYTHONPATH."
        ) from error
    except Exception as error:  # Unpickling an arbitrary file can raise any exception.
        raise InputError(f"{file} is corrupt or truncated: {type(error).__name__}: {error}") from error


def _list_archive_entries(data: bytes) -> set[str]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name.partition("/")[2] for name in archive.namelist()}


def _load_torch_file(data: bytes, file: StoragePath, trust_code: bool) -> Checkpoint:
    if data.startswith(b"PK"):
        entries = _list_archive_entries(data)
        if "constants.pkl" in entries:
            raise InputError(f"{file} is TorchScript, which this torch cannot load. Use the model's state dict.")
        if "archive_format" in entries:
            _require_consent(trust_code, f"{file} is a program that torch.export saved.")
            program = torch.export.load(io.BytesIO(data))
            input_shape = tuple(program.example_inputs[0][0].shape) if program.example_inputs else None
            return Checkpoint(dict(program.state_dict), WeightsFormat.PT2, program.module(), input_shape)
        try:
            return Checkpoint(load_plain_data(data), WeightsFormat.TORCH)
        except pickle.UnpicklingError as error:
            match = re.search(r"GLOBAL (\S+)", str(error))
            content_name = f"a pickled {match[1]}" if match else "a pickle that weights_only=True rejects"
            _require_consent(trust_code, f"{file} contains {content_name}.")
    elif _LEGACY_MAGIC_NUMBER in data[:32]:
        _require_consent(trust_code, f"{file} has the format of PyTorch before 1.6, which weights_only=True rejects.")
    else:
        raise InputError(f"{file} is neither a file of torch.save nor a .safetensors file.")
    content = torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)
    if isinstance(content, nn.Module):
        return Checkpoint(content.state_dict(), WeightsFormat.PICKLED_MODULE, content.eval())
    return Checkpoint(content, WeightsFormat.TORCH)


def _require_consent(trust_code: bool, cause: str) -> None:
    if not trust_code:
        raise InputError(
            f"{cause} Loading it can run code. If you trust the file, import it with `raysfda import-model "
            "--trust-code`. Otherwise ask for torch.save(model.state_dict(), FILE)."
        )

"""The template: everything about the imported files but their weights, for `export --format original`.

It is a zip archive in a buffer of the model, so that every adapted, copied or registered model has it.
"""

import io
import zipfile
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import PurePosixPath
from typing import Self

import torch
from pydantic import TypeAdapter
from torch import Tensor

from raysfda.errors import InputError
from raysfda.models.classifier import TEMPLATE_BUFFER, Classifier

PLACEHOLDER_TAG = "raysfda.tensor"
_INDEX_ENTRY = "index.json"


class WeightsFormat(StrEnum):
    TORCH = "torch"
    SAFETENSORS = "safetensors"
    PICKLED_MODULE = "pickled_module"
    PT2 = "pt2"
    TRANSFORMERS = "transformers"  # Its path is the directory of the weights.


_INDEX_SCHEMA = TypeAdapter(tuple[bool, dict[str, WeightsFormat]])


def make_placeholder(key: str, tensor: Tensor) -> tuple[str, str, Tensor]:
    """Return what a skeleton has in place of `tensor`: the model's `key` for it, and its shape and dtype."""
    return PLACEHOLDER_TAG, key, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


@dataclass(frozen=True)
class Template:
    """Paths are relative to the exported directory.

    Args:
        is_directory: False if a single file was imported.
        formats: The format of each weights file.
        files: The contents of the other files. For a weights file, this may have its skeleton: the
            checkpoint as `torch.save` writes it, with placeholders.
    """

    is_directory: bool
    formats: dict[str, WeightsFormat]
    files: dict[str, bytes] = field(default_factory=dict)

    def nest(self, directory: str, outer_files: dict[str, bytes]) -> Self:
        """Return the template of a directory that has this one's files under `directory`, and `outer_files`."""
        return replace(
            self,
            is_directory=True,
            formats={str(PurePosixPath(directory, path)): value for path, value in self.formats.items()},
            files=outer_files | {str(PurePosixPath(directory, path)): value for path, value in self.files.items()},
        )


def attach_template(model: Classifier, template: Template) -> None:
    entries = {f"files/{path}": content for path, content in template.files.items()}
    entries[_INDEX_ENTRY] = _INDEX_SCHEMA.dump_json((template.is_directory, template.formats))
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in sorted(entries.items()):
            archive.writestr(zipfile.ZipInfo(name), content)  # ZipInfo's fixed date keeps the model's hash stable.
    tensor = torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)
    model.register_buffer(TEMPLATE_BUFFER, tensor)
    model.spec = replace(model.spec, template_size=len(tensor))


def read_template(model: Classifier) -> Template:
    if not model.spec.template_size:
        raise InputError(
            "This model has no original format: raysfda trained it, or it derives from a model that was imported by "
            "a release that did not record the format. Import the original again and adapt that, or export this "
            "model as .onnx or .pt2."
        )
    with zipfile.ZipFile(io.BytesIO(model.get_buffer(TEMPLATE_BUFFER).numpy().tobytes())) as archive:
        is_directory, formats = _INDEX_SCHEMA.validate_json(archive.read(_INDEX_ENTRY))
        files = {name.removeprefix("files/"): archive.read(name) for name in archive.namelist() if name != _INDEX_ENTRY}
    for path in map(PurePosixPath, [*formats, *files]):
        if path.is_absolute() or ".." in path.parts:
            raise InputError(f"The model's template is corrupt: the path {path} leaves the output directory.")
    return Template(is_directory, formats, files)

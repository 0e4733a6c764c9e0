"""`raysfda export`: an ONNX or pt2 file with the class names and preprocessing as metadata."""

import io
import json
import logging
import warnings

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from raysfda.errors import InputError
from raysfda.models.classifier import TEMPLATE_BUFFER, Classifier, ModelSpec
from raysfda.models.subsidiary import SUBSIDIARY_MODULE
from raysfda.storage import StoragePath

_SQUARE_INPUT = "uint8 RGB of shape (batch, image_size, image_size, 3): resize, then crop the centre"
_RECTANGULAR_INPUT = "uint8 RGB of shape (batch, *input_size, 3): resize to scale_size, then crop the centre"


class _SoftmaxWrapper(nn.Module):
    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images).softmax(1)


def _build_metadata(spec: ModelSpec) -> dict[str, str]:
    preprocessing = {
        **spec.preprocessing,
        "input": _RECTANGULAR_INPUT if "input_size" in spec.preprocessing else _SQUARE_INPUT,
        "normalisation_inside_the_model": {"mean": spec.mean, "std": spec.std},
    }
    return {"classes": json.dumps(spec.classes), "preprocessing": json.dumps(preprocessing)}


def _trace_model(model: Classifier) -> ExportedProgram:
    # torch.export specializes a dimension of size 1, so the example batch has two images.
    example = torch.zeros(2, *model.spec.input_size, 3, dtype=torch.uint8)
    program = torch.export.export(
        _SoftmaxWrapper(model).eval(),
        (example,),
        dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
    )
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # Stack traces contain the exporting machine's paths.
    return program


def _serialize_pt2(program: ExportedProgram, metadata: dict[str, str]) -> bytes:
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files=metadata)
    return buffer.getvalue()


def _serialize_onnx(program: ExportedProgram, metadata: dict[str, str]) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    onnx_program = torch.onnx.export(
        program,
        input_names=["images"],
        output_names=["probabilities"],
        verbose=False,
    )
    assert onnx_program is not None
    onnx_program.model.metadata_props.update(metadata)
    return onnx_program.model_proto.SerializeToString()


_SERIALIZERS = {"onnx": _serialize_onnx, "pt2": _serialize_pt2}


def export(model: Classifier, output_file: StoragePath) -> None:
    """Export a program that maps (B, H, W, 3) uint8 images to (B, K) probabilities.

    Args:
        model: The model to export. Its subsidiary head and its template, if any, are deleted.
        output_file: Its extension, `.onnx` or `.pt2`, selects the format.
    """
    serialize = _SERIALIZERS.get(output_file.name.rpartition(".")[2].lower())
    if serialize is None:
        raise InputError(
            f"--out must end in .onnx or .pt2, got {output_file}. For other files, pass --format original."
        )
    if model.spec.subsidiary:
        delattr(model, SUBSIDIARY_MODULE)
    if model.spec.template_size:
        delattr(model, TEMPLATE_BUFFER)
    with warnings.catch_warnings(action="ignore"):
        content = serialize(_trace_model(model), _build_metadata(model.spec))
    output_file.write(content)

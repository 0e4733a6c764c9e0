"""`raysfda export`."""

from contextlib import ExitStack
from pathlib import PurePosixPath

from raysfda.commands.output_files import guard_output_file, list_model_files
from raysfda.errors import InputError, make_unknown_name_error
from raysfda.models import export
from raysfda.models.directory import load_model
from raysfda.models.original import serialize_original_files
from raysfda.models.template import WeightsFormat, read_template
from raysfda.storage import StoragePath

_FORMATS = ("onnx", "pt2", "original")


def export_model(
    model_directory: StoragePath, output_path: StoragePath, overwrite: bool = False, format_name: str | None = None
) -> None:
    """Write a model for use without raysfda.

    Args:
        model_directory: The model.
        output_path: A file, or a directory if the format is `original` and a directory was imported.
        overwrite: See `guard_output_file`.
        format_name: `onnx`, `pt2` or `original`. By default, the extension of `output_path`.
    """
    if format_name == "original":
        _export_original(model_directory, output_path, overwrite)
        return
    if format_name and format_name not in _FORMATS:
        raise make_unknown_name_error("format", format_name, _FORMATS)
    if format_name and not output_path.name.lower().endswith(f".{format_name}"):
        raise InputError(f"With --format {format_name}, --out must end in .{format_name}, got {output_path}.")
    with guard_output_file(output_path, list_model_files(model_directory), overwrite):
        export.export(load_model(model_directory), output_path)


def _export_original(model_directory: StoragePath, output_path: StoragePath, overwrite: bool) -> None:
    model = load_model(model_directory)
    template = read_template(model)
    if not template.is_directory:
        ((name, weights_format),) = template.formats.items()
        # Loaders select safetensors by the extension.
        if output_path.name.lower().endswith(".safetensors") != (weights_format is WeightsFormat.SAFETENSORS):
            raise InputError(f"The model was imported from {name}, so --out must end in {PurePosixPath(name).suffix}.")
    elif output_path.is_file():
        raise InputError(f"The model was imported from a directory, and --out {output_path} is a file.")
    contents = {
        output_path / path if template.is_directory else output_path: content
        for path, content in serialize_original_files(model, template).items()
    }
    with ExitStack() as guards:  # Check every file before writing any.
        for file in contents:
            guards.enter_context(guard_output_file(file, list_model_files(model_directory), overwrite))
        for file, content in contents.items():
            file.write(content)

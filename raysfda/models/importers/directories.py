"""Access to model directories on a local disk, in a bucket or on the Hugging Face Hub."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pyarrow import fs

from raysfda.errors import InputError
from raysfda.models.backbones import HUB_PREFIXES, LOCAL_PREFIX
from raysfda.storage import StoragePath

MLMODEL_FILE = "MLmodel"
CONFIG_FILE = "config.json"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w.-]+)?", re.ASCII)
_WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".pt2", ".ckpt", ".tar", ".onnx")
_SIDE_FILES = (CONFIG_FILE, "preprocessor_config.json", "processor_config.json")


def get_hub_name(source: str) -> str | None:
    """Return the OWNER/NAME that `source` means, or None if it is a path. An existing OWNER directory makes it one."""
    if source.startswith(HUB_PREFIXES):
        return None if source.startswith(LOCAL_PREFIX) else source.partition(":")[2]
    is_path = source.endswith(_WEIGHTS_SUFFIXES) or os.path.lexists(source.partition("/")[0])
    return source if _HUB_NAME.fullmatch(source) and not is_path else None


def parse_model_path(source: str) -> StoragePath:
    return StoragePath.parse(source.removeprefix(LOCAL_PREFIX))


def is_external_directory(source: str) -> bool:
    """Return whether `source` is a Hub name, or a directory of transformers, timm or MLflow."""
    if get_hub_name(source):
        return True
    return any((parse_model_path(source) / name).is_file() for name in (CONFIG_FILE, MLMODEL_FILE))


@contextmanager
def open_local_directory(source: str) -> Iterator[Path]:
    """Yield the directory `source`, or a local copy of it."""
    if hub_name := get_hub_name(source):
        yield _download_snapshot(hub_name)
        return
    directory = parse_model_path(source)
    if directory.is_local:
        yield Path(directory.path)
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        selector = fs.FileSelector(directory.path, recursive=(directory / MLMODEL_FILE).is_file())
        for entry in directory.filesystem.get_file_info(selector):
            if entry.is_file:
                relative_path = entry.path.removeprefix(f"{directory.path}/")
                (StoragePath.parse(temporary_directory) / relative_path).write((directory / relative_path).read())
        yield Path(temporary_directory)


def _download_snapshot(hub_name: str) -> Path:
    from huggingface_hub import snapshot_download

    repository, _, revision = hub_name.partition("@")
    try:
        for weights_pattern in ("model*.safetensors*", "pytorch_model*.bin*"):
            patterns = [*_SIDE_FILES, weights_pattern]
            directory = Path(snapshot_download(repository, revision=revision or None, allow_patterns=patterns))
            if any(directory.glob(weights_pattern)):
                break
    except Exception as error:  # The hub client raises its HTTP library's exceptions.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{hub_name} does not exist as a path, and cannot be downloaded from the Hugging Face Hub: {reason}"
        ) from error
    return directory


def read_side_files(directory: Path) -> dict[str, bytes]:
    """Return the configuration files that a transformers or timm loader reads."""
    return {name: (directory / name).read_bytes() for name in _SIDE_FILES if (directory / name).is_file()}

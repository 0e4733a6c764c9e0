"""Protection of existing files from the commands that write one output file.

The cache records the path and hash of each output. A file without a matching record is the user's:
raysfda did not write it, or it was edited afterward.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from raysfda.data.cache import DIRECTORY_MODE, open_private
from raysfda.errors import InputError
from raysfda.models.directory import MANIFEST_FILE, WEIGHTS_FILE
from raysfda.naming import compute_digest
from raysfda.storage import StoragePath, get_cache_directory

_CHUNK_BYTES = 8 << 20


def list_model_files(model_directory: StoragePath) -> list[StoragePath]:
    return [model_directory / MANIFEST_FILE, model_directory / WEIGHTS_FILE]


@contextmanager
def guard_output_file(output_file: StoragePath, input_files: Iterable[StoragePath], overwrite: bool) -> Iterator[None]:
    """Refuse an `output_file` that must not be replaced, and record it after the block writes it.

    Args:
        output_file: The file that the block writes.
        input_files: Files that are never replaced, even with `overwrite` or through a link.
        overwrite: Whether to replace a file that is not an unmodified output of raysfda.
    """
    if output_file.is_directory():
        raise InputError(f"--out {output_file} is a directory. Give the path of a file.")
    if output_file.is_file():
        if input_file := _find_same_file(output_file, input_files):
            raise InputError(f"--out {output_file} would replace the input {input_file}. Choose another path.")
        if not (overwrite or _is_unmodified_output(output_file)):
            raise InputError(
                f"--out {output_file} exists and is not an unmodified output of raysfda. "
                "Choose another path, or pass --overwrite to replace it."
            )
    yield
    with suppress(OSError):  # Without a writable cache, the next run only needs --overwrite.
        record_path = _get_record_path(output_file)
        record_path.parent.mkdir(DIRECTORY_MODE, exist_ok=True)
        with open(record_path, "wb", opener=open_private) as record:
            record.write(_hash_file(output_file))


def _find_same_file(target: StoragePath, files: Iterable[StoragePath]) -> StoragePath | None:
    if not target.is_local:  # The same object may be addressed with different URI options.
        return next((file for file in files if (file.scheme, file.path) == (target.scheme, target.path)), None)
    target_status = os.stat(target.path)
    for file in files:
        with suppress(OSError):  # A listed image may be missing.
            if file.is_local and os.path.samestat(os.stat(file.path), target_status):
                return file
    return None


def _is_unmodified_output(file: StoragePath) -> bool:
    try:
        return _get_record_path(file).read_bytes() == _hash_file(file)
    except OSError:
        return False


def _get_record_path(file: StoragePath) -> Path:
    location = file.path
    if file.is_local:
        location = os.path.join(os.path.realpath(file.parent.path), file.name)
    return get_cache_directory() / "output-hashes" / compute_digest(file.scheme, location)


def _hash_file(file: StoragePath) -> bytes:
    digest = hashlib.sha256()
    with file.open() as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest().encode()

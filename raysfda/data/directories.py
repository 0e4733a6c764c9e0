"""Reader for directory trees of image files."""

import os
import posixpath
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import chain

from pyarrow import fs

from raysfda.data.labels import infer_tree_labels
from raysfda.data.listing import Listing, check_image_count, has_image_suffix
from raysfda.data.options import DomainOptions
from raysfda.data.splits import get_directory_splits, select_splits
from raysfda.data.tables import SPLIT_COLUMNS, Table, find_column, read_table_labels
from raysfda.data.text_tables import MissingPathColumnError, parse_csv, parse_json_lines
from raysfda.errors import InputError
from raysfda.storage import StoragePath

# The label files of Hugging Face's ImageFolder and of Roboflow.
_METADATA_PARSERS = {
    "metadata.csv": parse_csv,
    "metadata.jsonl": parse_json_lines,
    "_classes.csv": parse_csv,
}
_OTHER_SUFFIXES = (".parquet", ".tar", *_METADATA_PARSERS)


def is_ignored_name(name: str) -> bool:
    """Return whether a file or directory is hidden or was created by an operating system."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


def list_data_files(root: StoragePath) -> list[str]:
    """Return the sorted relative paths of the images, shards and metadata files under `root`."""
    paths = []
    image_count = 0
    for path in _walk_local(root.path, "", ()) if root.is_local else _walk_bucket(root):
        if has_image_suffix(path):
            paths.append(path)
            image_count += 1
            check_image_count(image_count, root)
        elif path.lower().endswith(_OTHER_SUFFIXES):
            paths.append(path)
    return sorted(paths)


def read_directory(name: str, root: StoragePath, file_paths: Sequence[str], options: DomainOptions) -> Listing:
    """Return the listing of the image files in a directory tree.

    Args:
        name: The domain's name.
        root: The directory.
        file_paths: The result of `list_data_files(root)`.
        options: The domain's options.
    """
    table = Table(root, list(filter(has_image_suffix, file_paths)))
    metadata_paths = [path for path in file_paths if posixpath.basename(path) in _METADATA_PARSERS]
    metadata_ambiguity = "" if options.level else _join_metadata(table, metadata_paths, options)
    split_column = find_column(table.columns, SPLIT_COLUMNS)
    splits = table.columns[split_column] if split_column else get_directory_splits(table.paths)
    mask, split_ambiguity = select_splits(splits, options, root)
    table = table.filter_rows(mask)
    paths = table.paths
    labels, label_info = read_table_labels(table, options, infer_tree_labels)
    return Listing(
        name,
        paths,
        labels,
        readers=lambda: ((root / path).read for path in paths),
        label_info=label_info.add_ambiguity(metadata_ambiguity).add_ambiguity(split_ambiguity),
        list_input_files=lambda: (root / path for path in chain(metadata_paths, paths)),
    )


def _join_metadata(table: Table, metadata_paths: Sequence[str], options: DomainOptions) -> str:
    """Add the metadata files' columns to `table`, and return any ambiguity."""
    if not metadata_paths:
        return ""
    row_indices = {_normalize_path(path): index for index, path in enumerate(table.paths)}
    ambiguity = ""
    for metadata_path in metadata_paths:
        try:
            _join_metadata_file(table, metadata_path, row_indices, options)
        except MissingPathColumnError:
            continue  # The file describes something other than images.
        except InputError as error:  # Prediction needs no labels, so it can proceed.
            ambiguity = f"{error} To ignore that file and use the directories, append ::level=N to the path."
    return ambiguity


def _join_metadata_file(table: Table, metadata_path: str, row_indices: dict[str, int], options: DomainOptions) -> None:
    directory, file_name = posixpath.split(metadata_path)
    metadata = _METADATA_PARSERS[file_name](table.location / metadata_path, options)
    indices = [row_indices.get(_normalize_path(posixpath.join(directory, path))) for path in metadata.paths]
    if metadata.columns and set(indices) == {None}:
        raise InputError(f"No path in {metadata.location} is that of an image beside it.")
    for column, values in metadata.columns.items():
        joined_values = table.columns.setdefault(column, [None] * len(table.paths))
        for index, value in zip(indices, values, strict=True):
            if index is not None:
                joined_values[index] = value


def _normalize_path(path: str) -> str:
    return unicodedata.normalize("NFC", posixpath.normpath(path.replace("\\", "/")))


def _walk_local(directory: str, prefix: str, ancestors: tuple[str, ...]) -> Iterator[str]:
    real_path = os.path.realpath(directory)
    if real_path in ancestors:  # A symbolic link cycle.
        return
    try:
        entries = os.scandir(directory)
    except PermissionError as error:
        raise InputError(f"No permission to read the directory {directory}.") from error
    with entries:
        for entry in entries:
            if is_ignored_name(entry.name):
                continue
            if entry.is_dir():
                yield from _walk_local(entry.path, f"{prefix}{entry.name}/", (*ancestors, real_path))
            else:
                yield prefix + entry.name


def _walk_bucket(root: StoragePath) -> Iterator[str]:
    for entry in root.filesystem.get_file_info(fs.FileSelector(root.path, recursive=True)):
        path = entry.path[len(root.path) + 1 :]
        if entry.is_file and not any(map(is_ignored_name, path.split("/"))):
            yield path

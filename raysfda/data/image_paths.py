"""Resolution of the image paths in a list or table to files."""

import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from raysfda.data.listing import Listing, has_image_suffix
from raysfda.data.options import DomainOptions
from raysfda.data.splits import get_common_prefix
from raysfda.data.tables import Table, read_table_labels, select_split_rows
from raysfda.errors import InputError, format_names
from raysfda.storage import StoragePath

_SAMPLE_SIZE = 20


def make_path_listing(name: str, table: Table, options: DomainOptions, data_root: StoragePath | None) -> Listing:
    """Return the listing of a table whose rows refer to image files.

    Args:
        name: The domain's name.
        table: The rows. Its location is the file that they came from.
        options: The domain's options.
        data_root: The directory that paths start from, or None to search from the table upward.
    """
    table = replace(table, paths=[path.replace("\\", "/") for path in table.paths])
    mask, split_ambiguity = select_split_rows(table, options)
    table = table.filter_rows(mask)
    file = table.location
    paths = table.paths
    if not paths:
        raise InputError(f"{file} lists no images.")
    if invalid_path := next((path for path in paths if "\0" in path), None):
        raise InputError(f"{file}: the path {invalid_path!r} contains a NUL character.")
    resolver = _find_resolver(file, paths, data_root)
    labels, label_info = read_table_labels(table, options)
    return Listing(
        name,
        paths,
        labels,
        readers=lambda: (resolver.resolve_path(path).read for path in paths),
        label_info=label_info.add_ambiguity(split_ambiguity),
        list_input_files=lambda: chain([file], map(resolver.resolve_path, paths)),
    )


@dataclass
class _PathResolver:
    """Maps listed paths to files under `root`, after it removes `prefix` from them."""

    root: StoragePath
    prefix: str = ""
    _names_by_stem: dict[StoragePath, dict[str, list[str]]] = field(default_factory=dict)

    def resolve_path(self, path: str) -> StoragePath:
        path = path.removeprefix(self.prefix)
        if _is_absolute(path):
            file = StoragePath.parse(path)
        elif path.isascii():
            file = self.root / path
        else:
            # macOS stores accented characters decomposed; other systems keep them as written.
            spellings = (path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))
            files = [self.root / spelling for spelling in spellings]
            file = next((candidate for candidate in files if candidate.is_file()), files[0])
        return file if has_image_suffix(path) else self._add_suffix(file)

    def count_files(self, paths: Sequence[str]) -> int:
        return sum(self.resolve_path(path).is_file() for path in paths)

    def _add_suffix(self, file: StoragePath) -> StoragePath:
        directory = file.parent
        if directory not in self._names_by_stem:
            self._names_by_stem[directory] = _index_by_stem(directory)
        names = self._names_by_stem[directory].get(unicodedata.normalize("NFC", file.name), [])
        if not names or file.name in names:
            return file
        if len(names) > 1:
            raise InputError(f"{file} could be {format_names(names)}. List it with its extension.")
        return directory / names[0]


def _is_absolute(path: str) -> bool:
    return "://" in path or path.startswith(("/", "~/"))


def _index_by_stem(directory: StoragePath) -> dict[str, list[str]]:
    names_by_stem = defaultdict(list)
    try:
        names = directory.list_names()
    except PermissionError:
        return {}
    for name in names:
        stem = posixpath.splitext(name)[0] if has_image_suffix(name) else name
        if stem != name or "." not in name:
            names_by_stem[unicodedata.normalize("NFC", stem)].append(name)
    return names_by_stem


def _find_resolver(file: StoragePath, paths: Sequence[str], data_root: StoragePath | None) -> _PathResolver:
    """Return the first candidate resolver that finds the most files in a sample of `paths`."""
    sample = paths[:: max(1, len(paths) // _SAMPLE_SIZE)]
    candidates = _list_prefix_resolvers(data_root, paths) if data_root else _list_ancestor_resolvers(file)
    best_resolver = None
    best_count = 0
    for resolver in candidates:
        file_count = resolver.count_files(sample)
        if file_count > best_count:
            best_resolver = resolver
            best_count = file_count
        if file_count == len(sample):
            break
    if best_resolver:
        return best_resolver
    if data_root:
        raise InputError(f"{file} lists {paths[0]!r}, which is not under --data-root {data_root}.")
    raise InputError(
        f"{file} lists {paths[0]!r}, which was not found from its directory or any parent directory. "
        "Set --data-root to the directory of the images."
    )


def _list_ancestor_resolvers(file: StoragePath) -> Iterator[_PathResolver]:
    directory = file.parent
    yield _PathResolver(directory)
    while directory.parent != directory:
        directory = directory.parent
        yield _PathResolver(directory)


def _list_prefix_resolvers(data_root: StoragePath, paths: Sequence[str]) -> Iterator[_PathResolver]:
    """Yield resolvers that replace ever more of the paths' common directories with `data_root`."""
    yield _PathResolver(data_root)
    common_directories = get_common_prefix({tuple(path.split("/")[:-1]) for path in paths})
    for depth in range(1, len(common_directories) + 1):
        if not _has_closer_match(data_root, common_directories[:depth]):
            yield _PathResolver(data_root, "/".join(common_directories[:depth]) + "/")


def _has_closer_match(data_root: StoragePath, prefix: Sequence[str]) -> bool:
    """Return whether `prefix` names a sibling of `data_root` or of one of its parents.

    A list of webcam/ must not resolve in amazon/, whose files may have the same names.
    """
    directory = data_root
    for name in reversed(prefix):
        if name != directory.name:
            return name not in ("", ".", "..") and (directory.parent / name).is_directory()
        directory = directory.parent
    return False

"""Recognition and selection of data set splits, such as train and test."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import compress, takewhile

from raysfda.data.options import DomainOptions
from raysfda.errors import InputError, format_names
from raysfda.storage import StoragePath

ALL_SPLITS = "all"

_SPLIT = r"(trainval|train|test|val|dev|eval)(?:ing|id|idation|uation)?"
_SPLIT_NAME = re.compile(rf"{_SPLIT}[ _-]?(?:set|split|data|images?|imgs?|\d+)?", re.IGNORECASE)
_SPLIT_WORD = re.compile(rf"(?<![a-z]){_SPLIT}(?![a-z])", re.IGNORECASE)
_UNLABELED_WORD = re.compile(r"(?<![a-z])(?:unlabell?ed|extra|pred)(?![a-z])", re.IGNORECASE)
_HUGGING_FACE_SHARD = re.compile(r"(.+?)-\d{5}-of-\d{5}")

Directories = tuple[str, ...]  # The directory names of one path, outermost first.


def get_directories(path: str) -> Directories:
    return tuple(name for name in path.split("/")[:-1] if name not in ("", "."))


def get_common_prefix(hierarchy: Collection[Directories]) -> Directories:
    names_by_depth = map(set, zip(*hierarchy, strict=False))
    return tuple(names.pop() for names in takewhile(lambda names: len(names) == 1, names_by_depth))


def are_split_names(names: Collection[str]) -> bool:
    """Return whether sibling directories are splits. `train` beside `bus` is a class."""
    exact_splits = [match[1].lower() for name in names if (match := _SPLIT_NAME.fullmatch(name))]
    if len(set(exact_splits)) > 1:
        return True
    labeled_names = [name for name in names if not _UNLABELED_WORD.search(name)]
    if exact_splits and len(exact_splits) == len(labeled_names):
        return True
    words = [match[1].lower() for name in labeled_names if (match := _SPLIT_WORD.search(name))]
    return len(words) == len(labeled_names) and len(set(words)) > 1


def find_split_depths(hierarchy: Collection[Directories]) -> list[int]:
    """Return the depths at which the directories of `hierarchy` are splits."""
    children: dict[int, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for directories in hierarchy:
        for depth, name in enumerate(directories):
            children[depth][name].update(directories[depth + 1 : depth + 2])
    depths = []
    for depth, children_by_name in children.items():
        parents = [name for name, names in children_by_name.items() if len(names) > 1]
        # train/CLASS/ beside a flat directory of any name.
        has_one_nested_split = len(parents) == 1 and _SPLIT_NAME.fullmatch(parents[0])
        if has_one_nested_split or are_split_names(children_by_name):
            depths.append(depth)
    return depths


def get_directory_splits(paths: Sequence[str]) -> list[str | None]:
    """Return the split directory of each path, or None."""
    hierarchy = set(map(get_directories, paths))
    depths = find_split_depths(hierarchy)
    splits = {
        directories: next((directories[depth] for depth in depths if depth < len(directories)), None)
        for directories in hierarchy
    }
    return [splits[get_directories(path)] for path in paths]


def select_splits(
    splits: Sequence[str | None], options: DomainOptions, location: StoragePath
) -> tuple[list[bool], str]:
    """Return a mask of the items that `options.split` selects, and any remaining ambiguity.

    Args:
        splits: Each item's split, or None.
        options: The domain's options.
        location: The domain, for error messages.
    """
    names = sorted({split for split in splits if split})
    if options.split in (None, ALL_SPLITS):
        ambiguity = ""
        if options.split is None and len(names) > 1:
            ambiguity = (
                f"It has the splits {format_names(names, 10)}. Append ::split={names[-1]} to the "
                f"path to read one, or ::split={ALL_SPLITS} to pool them."
            )
        return [True] * len(splits), ambiguity
    selected = str(options.split).split("+")
    if not set(selected) <= set(names):
        raise InputError(f"{location} has no split {options.split!r}. Its splits: {format_names(names, 10) or 'none'}.")
    return [split in selected for split in splits], ""


def select_shards(
    root: StoragePath, shard_paths: Sequence[str], options: DomainOptions
) -> tuple[list[StoragePath], DomainOptions]:
    """Return the shards of the selected split, and the options that remain for their rows."""
    directory_splits = get_directory_splits(shard_paths)
    splits = [
        directory_split or _get_shard_split(posixpath.basename(path))
        for path, directory_split in zip(shard_paths, directory_splits, strict=True)
    ]
    if not any(splits):
        return [root / path for path in shard_paths], options
    mask, ambiguity = select_splits([split or "other" for split in splits], options, root)
    if ambiguity:
        raise InputError(f"{root}: {ambiguity}")
    if options.split:
        options = replace(options, split=ALL_SPLITS)
    return [root / path for path in compress(shard_paths, mask)], options


def _get_shard_split(file_name: str) -> str | None:
    if match := _HUGGING_FACE_SHARD.match(file_name):
        return match[1]
    match = _SPLIT_WORD.search(file_name)
    return match[0] if match else None

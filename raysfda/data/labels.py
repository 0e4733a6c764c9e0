"""Derivation of class names from stated labels or from directories."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from decimal import Decimal

from raysfda.data.class_names import find_case_variants, make_class_names_unique, read_class_file
from raysfda.data.listing import LabelInfo, Labels
from raysfda.data.options import DomainOptions
from raysfda.data.splits import Directories, are_split_names, find_split_depths, get_common_prefix, get_directories
from raysfda.errors import InputError, format_names

Labeling = tuple[Labels, LabelInfo]

# pandas and NumPy may save integers as 3.0 or 3.0e+00.
_NUMBER = re.compile(r"[+-]?\d+(?:[.,]\d+)?(?:[eE][+-]\d\d)?")
_UNLABELED_NUMBER = -1


def get_directory_name(path: str, level: int) -> str | None:
    """Return the directory of `path` at `level`: 1 is the first and -1 the last."""
    directories = get_directories(path)
    if abs(level) > len(directories):
        return None
    return directories[level - 1 if level > 0 else level]


def parse_integer(text: str) -> int | None:
    if not _NUMBER.fullmatch(text):
        return None
    number = Decimal(text.replace(",", "."))
    return int(number) if number == int(number) else None


def is_one_to_one(first: Sequence[str | None], second: Sequence[str | None]) -> bool:
    """Return whether `second` groups the labeled items of `first` exactly as `first` does."""
    pairs = {pair for pair in zip(first, second, strict=True) if pair[0] is not None}
    first_values = {value for value, _ in pairs}
    second_values = {value for _, value in pairs}
    return None not in second_values and len(pairs) == len(first_values) == len(second_values)


def resolve_stated_labels(paths: Sequence[str], stated: Labels, options: DomainOptions) -> Labeling:
    """Return class names that group the images exactly as the `stated` labels do.

    Published lists number the same classes in different orders, so a number takes the name of a
    directory if the two correspond one to one.
    """
    numbers = _parse_numbers(stated)
    if numbers is None:
        parents = [get_directory_name(path, -1) for path in paths]
        return stated, LabelInfo(is_case_sensitive=is_one_to_one(stated, parents))
    number_count = len(set(numbers) - {None})
    info = LabelInfo(is_numbering_unknown=True)
    if options.classes or options.offset is not None:
        return numbers, info
    for level in (-1, -2):
        names = [
            None if number is None else get_directory_name(path, level)
            for path, number in zip(paths, numbers, strict=True)
        ]
        if is_one_to_one(numbers, names) and not are_split_names(set(filter(None, names))):
            if number_count > 1:
                return names, LabelInfo(is_case_sensitive=True)
            # Any common directory corresponds to a single number, so only a model can confirm it.
            return numbers, replace(info, allows_parent_directory=level == -1)
    return numbers, info


def get_level_labels(paths: Sequence[str], level: int) -> Labeling:
    labels = [get_directory_name(path, level) for path in paths]
    if not any(labels):
        raise InputError(f"::level={level} selects no directory in paths such as {paths[0]!r}.")
    return labels, LabelInfo(is_case_sensitive=True)


def infer_parent_labels(paths: Sequence[str]) -> Labeling:
    """Label listed paths by their innermost directory that is neither a split nor common to all."""
    hierarchy = set(map(get_directories, paths))
    common_depth = len(get_common_prefix(hierarchy))
    without_splits = _remove_splits(hierarchy, common_depth)
    names = {key: directories[-1] for key, directories in without_splits.items() if directories}
    if len(set(names.values())) < 2:
        names = {}
    return _label_by_directories(paths, names)


def infer_tree_labels(paths: Sequence[str]) -> Labeling:
    """Label the files of a directory tree by its first level that is not a split or a wrapper."""
    without_splits = _remove_splits(set(map(get_directories, paths)))
    hierarchy = set(without_splits.values()) - {()}
    depth = 0
    while _is_wrapper(hierarchy, depth):
        depth += 1
    names = {key: directories[depth] for key, directories in without_splits.items() if directories}
    if set(names.values()) == {"images"}:
        names = {}
    labels, info = _label_by_directories(paths, names)
    if ambiguity := _describe_two_levels(without_splits, depth):
        info = replace(info, ambiguity=ambiguity, allows_parent_directory=True)
    return labels, info


def apply_label_options(labeling: Labeling, options: DomainOptions) -> Labeling:
    """Apply the options `offset`, `classes` and `case`."""
    labels, info = labeling
    if options.classes or options.offset is not None:
        labels = _renumber_labels(labels, options)
        info = LabelInfo(info.ambiguity, is_case_sensitive=True)
    variants = find_case_variants(labels)
    if options.case == "ignore":
        spellings = {name: group[0].casefold() for group in variants for name in group}
        labels = [label and spellings.get(label, label) for label in labels]
        return labels, replace(info, is_case_sensitive=False)
    are_letters = all(len(name) == 1 for group in variants for name in group)
    if options.case == "match" or are_letters:
        return labels, replace(info, is_case_sensitive=True)
    if not info.is_case_sensitive:
        info = info.add_ambiguity(
            f"The labels {format_names(variants[0])} differ only by case. Append ::case=ignore to "
            "the path if they are one class, or ::case=match if they are distinct classes."
        )
    return labels, info


def check_numbering(numbers: Collection[int], class_numbers: Collection[int], subject: str) -> None:
    """Refuse labels that start at 1 and fit 0-based classes both as written and minus 1."""
    if min(numbers, default=0) != 1 or 0 not in class_numbers:
        return
    if all(number in class_numbers and number - 1 in class_numbers for number in numbers):
        raise InputError(
            f"{subject}: the labels are 1 to {max(numbers)} and the classes are 0 to "
            f"{max(class_numbers)}, so the numbering is ambiguous. Append ::offset=-1 to the path if "
            "the labels count from 1, or ::offset=0 if they count from 0 and class 0 has no image."
        )


def _parse_numbers(labels: Labels) -> Labels | None:
    """Return `labels` as canonical integers with -1 as None, or None if one is not an integer."""
    numbers: dict[str | None, str | None] = {}
    for label in set(filter(None, labels)):
        number = parse_integer(label)
        if number is None:
            return None
        numbers[label] = None if number == _UNLABELED_NUMBER else str(number)
    return [numbers.get(label) for label in labels]


def _renumber_labels(labels: Labels, options: DomainOptions) -> Labels:
    parsed = _parse_numbers(labels)
    if parsed is None:
        examples = format_names(sorted(set(filter(None, labels))))
        raise InputError(f"::offset and ::classes need integer labels, got {examples}.")
    numbers = {label: int(label) + (options.offset or 0) for label in set(parsed) if label}
    if not options.classes:
        return [label and str(numbers[label]) for label in parsed]
    class_names, first_number = read_class_file(options.classes)
    names = dict(enumerate(make_class_names_unique(class_names), start=first_number or 0))
    if unknown_numbers := sorted(set(numbers.values()) - names.keys()):
        raise InputError(
            f"{options.classes} names {len(names)} classes from number {first_number or 0}, and none "
            f"for the labels {format_names(unknown_numbers)}. Use ::offset=N to shift the labels."
        )
    if first_number is None and options.offset is None:
        check_numbering(numbers.values(), names, str(options.classes))
    return [label and names[numbers[label]] for label in parsed]


def _remove_splits(hierarchy: set[Directories], first_depth: int = 0) -> dict[Directories, Directories]:
    split_depths = find_split_depths(hierarchy)
    return {
        directories: tuple(
            name for depth, name in enumerate(directories) if depth >= first_depth and depth not in split_depths
        )
        for directories in hierarchy
    }


def _is_wrapper(hierarchy: set[Directories], depth: int) -> bool:
    """Return whether one directory at `depth` contains all others, as Office-31's images/ does."""
    if not all(len(directories) > depth + 1 for directories in hierarchy):
        return False
    return len({directories[depth] for directories in hierarchy}) == 1


def _label_by_directories(paths: Sequence[str], names: dict[Directories, str]) -> Labeling:
    # Sibling directories A/ and a/ are distinct classes; train/Dog and test/dog may be one.
    siblings = defaultdict(set)
    for directories, name in names.items():
        siblings[directories[: directories.index(name)]].add(name)
    is_case_sensitive = any(map(find_case_variants, siblings.values()))
    labels = [names.get(get_directories(path)) for path in paths]
    return labels, LabelInfo(is_case_sensitive=is_case_sensitive)


def _describe_two_levels(without_splits: dict[Directories, Directories], depth: int) -> str:
    """Describe the ambiguity of a layout such as photo/dog, photo/cat, sketch/dog, sketch/cat."""
    examples: dict[str, dict[str, Directories]] = defaultdict(dict)
    for original, directories in sorted(without_splits.items()):
        if len(directories) > depth + 1:
            examples[directories[depth + 1]][directories[depth]] = original
    repeated = [(inner, outers) for inner, outers in examples.items() if len(outers) > 1]
    if len(repeated) < 2:
        return ""
    inner, outers = repeated[0]
    outer, other_outer = list(outers)[:2]
    outer_level = outers[outer].index(outer) + 1
    inner_level = outers[outer].index(inner, outer_level) + 1
    return (
        f"It has two levels of directories ({outer}/{inner}, {other_outer}/{inner}). Append "
        f"::level={outer_level} to the path if {outer!r} is a class, or ::level={inner_level} if "
        f"{inner!r} is."
    )

"""Matching of labels to classes by name, never by index."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence

import numpy as np

from raysfda.data.class_names import (
    find_case_variants,
    make_class_names_unique,
    normalize_class_name,
    normalize_separators,
)
from raysfda.data.labels import check_numbering, get_directory_name
from raysfda.data.listing import Labels, Listing
from raysfda.errors import InputError, format_names

MAX_CLASSES = 10_000
UNLABELLED = -1

_MATCH_KEYS: tuple[Callable[[str], str], ...] = (str, normalize_separators, normalize_class_name)

log = logging.getLogger(__name__)


def check_classes(classes: Sequence[str], subject: str) -> None:
    """Check the number of `classes`, and warn of repeated names. `subject` starts each message."""
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise InputError(f"{subject} has {len(classes):,} classes; a classifier needs 2 to {MAX_CLASSES:,}.")
    if renamed := sorted(set(make_class_names_unique(classes)) - set(classes)):
        log.warning(f"{subject} repeats a name. Labels refer to those classes as {format_names(renamed)}.")


def get_distinct_classes(label_sets: Sequence[Collection[str | None]]) -> list[str]:
    """Return one spelling of each class, sorted independently of the order of the labels.

    Args:
        label_sets: The labels of each domain. Names that differ by case are distinct classes if one
            domain has both.
    """
    spellings = {}
    for name in sorted({name for labels in label_sets for name in labels if name}, reverse=True):
        spellings[normalize_class_name(name)] = [name]
    variants = [name for labels in label_sets for group in find_case_variants(labels) for name in group]
    for group in find_case_variants(variants):
        spellings[normalize_class_name(group[0])] = group
    keys = sorted(spellings, key=lambda key: (len(key) if key.isdecimal() else 0, key))
    return [name for key in keys for name in spellings[key]]


def get_source_classes(sources: Sequence[Listing]) -> list[str]:
    """Return the classes of a model trained on `sources`, whose labels must be unambiguous."""
    for source in sources:
        if source.label_info.ambiguity:
            raise InputError(f"Source {source.name!r} is ambiguous. {source.label_info.ambiguity}")
        if not any(source.labels):
            raise InputError(
                f"Source {source.name!r} has no labels. Put its images in one directory for each "
                "class, or list them with labels."
            )
    label_sets = [set(filter(None, source.labels)) for source in sources]
    first_keys = set(map(normalize_class_name, label_sets[0]))
    for source, labels in zip(sources, label_sets, strict=True):
        if first_keys.isdisjoint(map(normalize_class_name, labels)):
            raise InputError(f"Sources {sources[0].name!r} and {source.name!r} have no class name in common.")
    classes = get_distinct_classes(label_sets)
    check_classes(classes, f"Source {format_names(source.name for source in sources)}")
    return classes


def match_labels(listing: Listing, classes: Sequence[str]) -> np.ndarray:
    """Return each image's index in `classes`, or UNLABELLED, and log the labels that do not match."""
    labels = listing.labels
    class_indices = _match_names(labels, classes, listing)
    if not class_indices and listing.label_info.allows_parent_directory:
        parents = [label and get_directory_name(path, -1) for path, label in zip(listing.paths, labels, strict=True)]
        if class_indices := _match_names(parents, classes, listing):
            labels = parents
    if listing.label_info.ambiguity:
        log.warning(f"{listing.name} is ambiguous. {listing.label_info.ambiguity}")
    _check_matches(listing, labels, class_indices, classes)
    return np.array([class_indices.get(label or "", UNLABELLED) for label in labels], dtype=np.int64)


def _match_names(labels: Labels, classes: Sequence[str], listing: Listing) -> dict[str, int]:
    """Return the class index of each label that has one. A closer spelling takes precedence."""
    unique_names = make_class_names_unique(classes)
    unmatched = sorted(set(filter(None, labels)))
    class_indices: dict[str, int] = {}
    for make_key in _MATCH_KEYS:
        indices_by_key = defaultdict(set)
        for index, name in (*enumerate(classes), *enumerate(unique_names)):
            indices_by_key[make_key(name)].add(index)
        is_exclusive = make_key is normalize_class_name and listing.label_info.is_case_sensitive
        assigned_indices = set(class_indices.values()) if is_exclusive else set()
        matches = {}
        for label in unmatched:
            indices = sorted(indices_by_key[make_key(label)] - assigned_indices)
            if len(indices) > 1:
                raise InputError(
                    f"{listing.name}: the label {label!r} could be the model's class "
                    f"{' or '.join(repr(unique_names[index]) for index in indices)}. Use one of these names."
                )
            if indices:
                matches[label] = indices[0]
        if is_exclusive and (variants := find_case_variants(matches)):
            raise InputError(
                f"{listing.name}: the classes {format_names(variants[0])} all match the model's class "
                f"{classes[matches[variants[0][0]]]!r}. Append ::case=ignore to the path to merge them."
            )
        class_indices |= matches
        unmatched = [label for label in unmatched if label not in matches]
    return class_indices


def _check_matches(listing: Listing, labels: Labels, class_indices: dict[str, int], classes: Sequence[str]) -> None:
    counts = Counter(filter(None, labels))
    are_numbers = all(label.isdecimal() for label in counts)
    unknown_names = sorted(counts.keys() - class_indices.keys())
    if not unknown_names:
        if are_numbers and listing.label_info.is_numbering_unknown:
            class_numbers = {int(name) for name in classes if name.isdecimal()}
            check_numbering(set(map(int, counts)), class_numbers, listing.name)
        return
    problem = f"{listing.name}: the model has no class called {format_names(unknown_names)}."
    if not class_indices:
        remedy = " Append ::classes=FILE to the path to name the numbers." if are_numbers else ""
        log.warning(f"{problem} No label matches, so the domain counts as unlabelled.{remedy}")
    elif are_numbers:
        raise InputError(
            f"{problem} The labels may count from 0 and the classes from 1, or the reverse. "
            "Append ::offset=1 or ::offset=-1 to the path, or use class names."
        )
    else:
        image_count = sum(counts[name] for name in unknown_names)
        log.warning(f"{problem} Those {image_count:,} images are excluded from accuracy.")

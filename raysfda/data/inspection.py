"""`raysfda inspect`: a summary of how each domain is read."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from raysfda.data.class_names import normalize_class_name, normalize_separators
from raysfda.data.classes import get_distinct_classes
from raysfda.data.listing import Listing
from raysfda.data.pixels import Preprocessing, ValueRange, decode_image
from raysfda.data.reading import SkippedImage, map_images
from raysfda.data.store import compute_store_bytes, hash_file


def inspect_domains(listings: Sequence[Listing], preprocessing: Preprocessing) -> dict[str, dict[str, Any]]:
    """Decode every image, and return the summary of each domain by name."""
    summaries = {}
    hash_counts = {}
    for listing in listings:
        summaries[listing.name], hash_counts[listing.name] = _summarize_domain(listing, preprocessing)
    all_classes = get_distinct_classes([summary["classes"] for summary in summaries.values()])
    for name, summary in summaries.items():
        summary["missing_classes"] = _find_missing_classes(list(summary["classes"]), all_classes)
        summary["duplicates"] = _count_duplicates(name, hash_counts)
    return summaries


def _summarize_domain(listing: Listing, preprocessing: Preprocessing) -> tuple[dict[str, Any], Counter[bytes]]:
    def probe_image(_: int, data: bytes) -> tuple[bytes, bool, ValueRange | None]:
        decoded = decode_image(data, preprocessing.draft_side)
        return hash_file(data), decoded.is_composited, decoded.value_range

    label_counts = Counter[str | None]()
    hash_counts = Counter[bytes]()
    range_counts = Counter[str]()
    composited_count = 0
    skipped = []
    for label, result in zip(listing.labels, map_images(listing, probe_image), strict=True):
        if isinstance(result, SkippedImage):
            skipped.append(asdict(result))
            continue
        content_hash, is_composited, value_range = result
        label_counts[label and normalize_separators(label)] += 1
        hash_counts[content_hash] += 1
        composited_count += is_composited
        if value_range:
            range_counts["{:g}:{:g}".format(*value_range)] += 1
    classes = get_distinct_classes([listing.labels])
    class_counts = {name: label_counts[normalize_separators(name)] for name in classes}
    summary = {
        "images": hash_counts.total(),
        "classes": {name: count for name, count in class_counts.items() if count},
        "unlabelled": label_counts[None],
        "skipped": skipped,
        "composited": composited_count,
        "value_ranges": dict(range_counts),
        "warning": listing.label_info.ambiguity,
        "store_bytes": compute_store_bytes(hash_counts.total(), preprocessing.resize),
    }
    return summary, hash_counts


def _find_missing_classes(classes: Sequence[str], all_classes: Sequence[str]) -> list[str]:
    if not classes:
        return []
    variant_counts = Counter(map(normalize_class_name, all_classes))

    def make_key(name: str) -> str:
        key = normalize_class_name(name)
        return normalize_separators(name) if variant_counts[key] > 1 else key

    keys = set(map(make_key, classes))
    return [name for name in all_classes if make_key(name) not in keys]


def _count_duplicates(name: str, hash_counts: dict[str, Counter[bytes]]) -> dict[str, int]:
    """Return how many of the domain's files are repeated in each domain, itself included."""
    own_counts = hash_counts[name]
    duplicate_counts = {
        other_name: sum(count for content_hash, count in own_counts.items() if content_hash in other_counts)
        for other_name, other_counts in hash_counts.items()
    }
    duplicate_counts[name] = own_counts.total() - len(own_counts)
    return {other_name: count for other_name, count in duplicate_counts.items() if count}

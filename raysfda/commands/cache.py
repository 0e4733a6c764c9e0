"""`raysfda cache list` and `raysfda cache prune`."""

from datetime import datetime
from typing import Any

from raysfda.data import cache
from raysfda.errors import InputError
from raysfda.storage import get_cache_directory


def list_cache() -> dict[str, Any]:
    """Return the cache's directory, size, limit and entries, least recently used first."""
    entries = cache.list_entries()
    return {
        "directory": str(get_cache_directory()),
        "bytes": sum(entry.size_bytes for entry in entries),
        "limit_bytes": cache.get_cache_limit_bytes(),
        "entries": [_describe_entry(entry, cache.is_entry_in_use(entry)) for entry in entries],
    }


def prune_cache(keep_gb: float = 0) -> dict[str, Any]:
    """Delete entries that no run is using, and return `list_cache()` with the `removed` entries.

    Args:
        keep_gb: Stop once the cache is this small. The least recently used entries go first.
    """
    if not keep_gb >= 0:
        raise InputError(f"--keep-gb must be a non-negative number, got {keep_gb}.")
    removed = cache.evict_entries(keep_gb * cache.BYTES_PER_GB)
    return list_cache() | {"removed": [_describe_entry(entry, is_in_use=False) for entry in removed]}


def _describe_entry(entry: cache.CacheEntry, is_in_use: bool) -> dict[str, Any]:
    last_used = datetime.fromtimestamp(entry.last_used).astimezone()
    return {
        "name": entry.path.name,
        "kind": "images" if ".arrow" in entry.path.suffixes else "features",
        "bytes": entry.size_bytes,
        "last_used": last_used.isoformat(timespec="seconds"),
        "in_use": is_in_use,
    }

"""This node's cache of stores and features: private, validated and limited in size.

An entry is the file NAME. NAME.stamp records its size, modification time and a sampled checksum;
the stamp's own modification time is the entry's last use. A process holds a shared `flock` on each
entry that it uses, which prevents eviction and ends when the process exits.
"""

import fcntl
import logging
import math
import os
import re
import shutil
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from filelock import FileLock, Timeout

from raysfda.errors import InputError
from raysfda.storage import PARTIAL_SUFFIX, get_cache_directory

LIMIT_VARIABLE = "RAYSFDA_CACHE_LIMIT_GB"
DEFAULT_LIMIT_GB = 50
BYTES_PER_GB = 10**9
FILE_MODE = 0o600
DIRECTORY_MODE = 0o700

# RAYSFDA_CACHE may also hold the user's own files, which are never listed or deleted.
_ENTRY_NAME = re.compile(r"[0-9a-f]{16}\.(?:arrow|features\.npz)")
_SAMPLE_COUNT = 64
_SAMPLE_BYTES = 1024

_held_files: dict[Path, IO[bytes]] = {}
_scope_count = 0
_scope_lock = threading.Lock()

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CacheEntry:
    path: Path
    size_bytes: int
    last_used: float  # Seconds since the epoch.


def get_cache_limit_bytes() -> float:
    text = os.environ.get(LIMIT_VARIABLE) or str(DEFAULT_LIMIT_GB)
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text) * BYTES_PER_GB
    raise InputError(f"{LIMIT_VARIABLE} must be a non-negative number of gigabytes, got {text!r}.")


def open_private(path: str, flags: int) -> int:
    """An `opener` for `open` that creates files which only their owner can read."""
    return os.open(path, flags, FILE_MODE)


def acquire_entry(name: str) -> bool:
    """Return whether the entry `name` is valid, and if so mark it as in use by this process."""
    path = get_cache_directory() / name
    try:
        file = path.open("rb", buffering=0)
    except (FileNotFoundError, PermissionError):
        return False
    try:
        fcntl.flock(file, fcntl.LOCK_SH)
        # Read after locking: an eviction that held the lock has deleted the stamp by now.
        is_valid = _get_stamp_path(path).read_bytes() == _compute_stamp(file)
    except FileNotFoundError:
        is_valid = False
    if not is_valid:
        file.close()
        return False
    os.utime(_get_stamp_path(path))
    _hold_file(path, file)
    return True


@contextmanager
def create_entry(name: str, size_bytes: int) -> Iterator[Path | None]:
    """Yield an empty private file to write the entry to, or None if a valid entry exists.

    The entry appears atomically when the block ends, and is marked as in use either way.

    Args:
        name: The entry's file name.
        size_bytes: Its expected size. Least recently used entries are evicted to make room for it.
    """
    if acquire_entry(name):
        yield None
        return
    path = get_cache_directory() / name
    with _lock_creation(path):
        if acquire_entry(name):
            yield None
            return
        if path.exists():
            log.warning(f"The cached {path} failed its integrity check and is being rebuilt.")
        partial_path = _get_partial_path(path)
        try:
            _delete_entry_files(path)
            _reserve_space(size_bytes)
            partial_path.touch(FILE_MODE, exist_ok=False)
            yield partial_path
            _commit_entry(partial_path, path)
        finally:
            partial_path.unlink(missing_ok=True)
    evict_entries(get_cache_limit_bytes())  # Concurrent writers may each have assumed the same room.


def get_cached_features(key: str, compute_features: Callable[[], np.ndarray]) -> np.ndarray:
    """Return the array cached under the digest `key`, computing it if it is missing or corrupt."""
    name = f"{key}.features.npz"
    if acquire_entry(name):
        with np.load(get_cache_directory() / name) as arrays:
            return arrays["features"]
    features = compute_features()
    with create_entry(name, features.nbytes) as path:
        if path:
            with path.open("wb") as file:
                np.savez(file, features=features)
    return features


@contextmanager
def release_entries_on_exit() -> Iterator[None]:
    """Release this process's entries when the last such block ends, as a long-lived process must."""
    global _scope_count
    with _scope_lock:
        _scope_count += 1
    try:
        yield
    finally:
        with _scope_lock:
            _scope_count -= 1
            while _held_files and not _scope_count:
                _held_files.popitem()[1].close()


def list_entries() -> list[CacheEntry]:
    """Return this user's entries, least recently used first. It includes incomplete ones."""
    entries = []
    for file in get_cache_directory().iterdir():
        name = file.name.removesuffix(PARTIAL_SUFFIX)
        if not _ENTRY_NAME.fullmatch(name):
            continue
        with suppress(FileNotFoundError):  # Another process evicted it.
            status = file.stat()
            stamp_path = _get_stamp_path(file)
            last_used = stamp_path.stat().st_mtime if stamp_path.exists() else status.st_mtime
            if status.st_uid == os.geteuid() or os.access(file, os.W_OK):
                entries.append(CacheEntry(file, status.st_size, last_used))
    return sorted(entries, key=lambda entry: entry.last_used)


def is_entry_in_use(entry: CacheEntry) -> bool:
    with _lock_unused_entry(entry.path) as is_unused:
        return not is_unused


def evict_entries(max_bytes: float) -> list[CacheEntry]:
    """Delete unused entries, least recently used first, until at most `max_bytes` remain."""
    entries = list_entries()
    total_bytes = sum(entry.size_bytes for entry in entries)
    evicted = []
    for entry in entries:
        if max_bytes > 0 and total_bytes <= max_bytes:
            break
        with _lock_unused_entry(entry.path) as is_unused:
            if is_unused:
                _delete_entry_files(entry.path)
                total_bytes -= entry.size_bytes
                evicted.append(entry)
    return evicted


def _get_stamp_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.stamp")


def _get_partial_path(path: Path) -> Path:
    return path.with_name(path.name + PARTIAL_SUFFIX)


def _make_creation_lock(path: Path) -> FileLock:
    return FileLock(path.with_name(f"{path.name.removesuffix(PARTIAL_SUFFIX)}.lock"), mode=FILE_MODE)


@contextmanager
def _lock_creation(path: Path) -> Iterator[None]:
    try:
        held_lock = _make_creation_lock(path).acquire()
    except PermissionError as error:
        raise InputError(
            f"No permission to write {error.filename}. Set RAYSFDA_CACHE to a directory of your own."
        ) from error
    with held_lock:
        yield


@contextmanager
def _lock_unused_entry(path: Path) -> Iterator[bool]:
    """Yield whether no process uses or creates the entry. If so, none can until the block ends."""
    with ExitStack() as stack:
        try:
            stack.enter_context(_make_creation_lock(path).acquire(blocking=False))
            file = stack.enter_context(path.open("r+b"))  # NFS needs write access for LOCK_EX.
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_unused = True
        except (Timeout, BlockingIOError, FileNotFoundError, PermissionError):
            is_unused = False
        yield is_unused


def _compute_stamp(file: IO[bytes]) -> bytes:
    """Summarize a file in constant time; a full checksum would take longer than a warm start.

    Any write changes the modification time. The samples detect blocks that a crash left zeroed.
    """
    status = os.fstat(file.fileno())
    last_offset = max(0, status.st_size - _SAMPLE_BYTES)
    checksum = 0
    for index in range(_SAMPLE_COUNT):
        offset = last_offset * index // (_SAMPLE_COUNT - 1)
        checksum = zlib.crc32(os.pread(file.fileno(), _SAMPLE_BYTES, offset), checksum)
    return f"{status.st_size} {status.st_mtime_ns} {checksum}\n".encode()


def _commit_entry(partial_path: Path, path: Path) -> None:
    partial_path.chmod(FILE_MODE)  # The writer may have replaced the file.
    file = partial_path.open("rb", buffering=0)
    _hold_file(path, file)
    os.fsync(file.fileno())
    fcntl.flock(file, fcntl.LOCK_SH)
    # A second in the past, so that even a write within the same clock tick changes the time.
    modified_ns = os.fstat(file.fileno()).st_mtime_ns - 10**9
    os.utime(partial_path, ns=(modified_ns, modified_ns))
    with open(_get_stamp_path(path), "wb", opener=open_private) as stamp:
        stamp.write(_compute_stamp(file))
    partial_path.replace(path)


def _hold_file(path: Path, file: IO[bytes]) -> None:
    with _scope_lock:
        if previous_file := _held_files.get(path):
            previous_file.close()
        _held_files[path] = file


def _delete_entry_files(path: Path) -> None:
    for file in (_get_stamp_path(path), path, _get_partial_path(path)):
        file.unlink(missing_ok=True)


def _reserve_space(size_bytes: int) -> None:
    directory = get_cache_directory()
    entries = list_entries()
    for entry in entries:
        with suppress(OSError):
            entry.path.chmod(FILE_MODE)  # An entry without a stamp may have a wider mode.
    evict_entries(get_cache_limit_bytes() - size_bytes)
    missing_bytes = size_bytes - shutil.disk_usage(directory).free
    cached_bytes = sum(entry.size_bytes for entry in list_entries())
    if 0 < missing_bytes <= cached_bytes:
        evict_entries(cached_bytes - missing_bytes)
    free_bytes = shutil.disk_usage(directory).free
    if size_bytes > free_bytes:
        raise InputError(
            f"The cache needs {size_bytes / BYTES_PER_GB:.2f} GB in {directory}, which has "
            f"{free_bytes / BYTES_PER_GB:.2f} GB free. Free some space, or set RAYSFDA_CACHE to a "
            "directory on a larger disk."
        )

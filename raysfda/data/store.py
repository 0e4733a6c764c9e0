"""Decoded images in a memory-mapped Arrow file that all processes on a node share.

A store holds only pixels, sorted by the hash of each file: directory order would leak the labels.
"""

import hashlib
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from raysfda.data.cache import acquire_entry, create_entry
from raysfda.data.listing import Listing
from raysfda.data.pixels import Preprocessing, UnreadableImageError
from raysfda.data.reading import SkippedImage, check_skipped_fraction, format_skipped_images, map_images
from raysfda.errors import InputError
from raysfda.naming import compute_digest
from raysfda.storage import get_cache_directory

_FORMAT = 2  # Increment it when the layout changes, or the pixels that any file decodes to.
_BATCH_BYTES = 16 << 20
_ERROR_BYTES = 96  # Fixed-width rows can be written in place and in any order.

log = logging.getLogger(__name__)


def get_store_path(key: str) -> Path:
    return get_cache_directory() / f"{key}.arrow"


def has_store(key: str) -> bool:
    """Return whether this node has a valid store `key`, and if so protect it from eviction."""
    return acquire_entry(get_store_path(key).name)


def create_store_atomically(key: str, size: int) -> AbstractContextManager[Path | None]:
    """Yield a path to write a store of `size` bytes to, or None if this node has a valid one."""
    return create_entry(get_store_path(key).name, size)


def compute_store_bytes(image_count: int, side: int) -> int:
    return image_count * (3 * side * side + _ERROR_BYTES)


class ImageStore:
    """The readable images of one or more stores, concatenated. `sizes` has each store's count."""

    def __init__(self, *keys: str) -> None:
        self._batches: list[np.ndarray] = []
        self.sizes: list[int] = []
        locations = []
        for key in keys:
            self.sizes.append(0)
            for pixels, errors in _iterate_batches(_map_file(get_store_path(key))):
                side = round((pixels.shape[1] // 3) ** 0.5)
                row_indices = np.flatnonzero(errors[:, 0] == 0)
                batch_indices = np.full_like(row_indices, len(self._batches))
                locations.append(np.stack([batch_indices, row_indices], axis=1))
                self._batches.append(pixels.reshape(-1, side, side, 3))
                self.sizes[-1] += len(row_indices)
        self._locations = np.concatenate(locations)

    def __len__(self) -> int:
        return len(self._locations)

    def take(self, indices: np.ndarray | Sequence[int], /) -> np.ndarray:
        """Return (len(indices), side, side, 3) uint8."""
        locations = self._locations[np.asarray(indices)].tolist()
        return np.stack([self._batches[batch_index][row_index] for batch_index, row_index in locations])


@dataclass(frozen=True)
class ContentHashIndex:
    """A listing's files by hash: the only link from a store's rows to paths and labels.

    Args:
        listing: The domain.
        order: The listing indices of the files that exist, by ascending hash.
        hashes: Their hashes, in that order.
        missing: The files that could not be opened.
    """

    listing: Listing
    order: np.ndarray
    hashes: np.ndarray
    missing: list[SkippedImage]

    @property
    def digest(self) -> str:
        """Identifies the files and any options that change their pixels. Run directories store it."""
        digest = hashlib.sha256(self.hashes.tobytes())
        if self.listing.pixel_format:
            digest.update("".join(self.listing.pixel_format.explicit_options).encode())
        return digest.hexdigest()[:16]


@dataclass(frozen=True)
class IngestedStore:
    key: str
    positions: np.ndarray  # The listing index of each image in the ImageStore.
    skipped: list[SkippedImage]


def hash_file(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]


def hash_contents(listing: Listing) -> ContentHashIndex:
    hashes = np.zeros(len(listing.paths), dtype="S16")
    is_present = np.ones(len(hashes), dtype=bool)
    missing = []
    for index, result in enumerate(map_images(listing, lambda _, data: hash_file(data))):
        if isinstance(result, SkippedImage):
            is_present[index] = False
            missing.append(result)
            check_skipped_fraction(listing, missing)
        else:
            hashes[index] = result
    order = np.argsort(hashes, kind="stable")
    order = order[is_present[order]]
    return ContentHashIndex(listing, order, hashes[order], missing)


def ingest_images(contents: ContentHashIndex, preprocessing: Preprocessing) -> IngestedStore:
    """Decode the images into a store, unless this node's cache has a valid one."""
    listing = contents.listing
    image_count = len(contents.order)
    # The digest omits the full 16-bit range, which can still differ from the inferred one.
    value_range = listing.pixel_format and listing.pixel_format.value_range
    key = compute_digest(_FORMAT, contents.digest, asdict(preprocessing), value_range)
    with create_store_atomically(key, compute_store_bytes(image_count, preprocessing.resize)) as path:
        if path:
            log.info(f"Decoding {image_count:,} images of {listing.name}")
            _preallocate_store(path, image_count, preprocessing.resize)
            _fill_store(path, contents, preprocessing)
    readable_masks = []
    skipped = list(contents.missing)
    batch_start = 0
    for _, errors in _iterate_batches(_map_file(get_store_path(key))):
        readable_masks.append(errors[:, 0] == 0)
        for row_index in np.flatnonzero(errors[:, 0]):
            reason = errors[row_index].tobytes().rstrip(b"\0").decode(errors="ignore")
            skipped.append(SkippedImage(listing.paths[contents.order[batch_start + row_index]], reason))
        batch_start += len(errors)
    check_skipped_fraction(listing, skipped)
    if skipped:
        log.warning(f"{listing.name}: skipped {len(skipped)} unreadable: {format_skipped_images(skipped)}")
    return IngestedStore(key, contents.order[np.concatenate(readable_masks)], skipped)


def _map_file(path: Path) -> pa.Buffer:
    return pa.memory_map(str(path)).read_buffer()


def _view_column(column: pa.Array) -> np.ndarray:
    byte_count = len(column) * column.type.byte_width
    return np.frombuffer(column.buffers()[1], np.uint8, byte_count).reshape(len(column), -1)


def _iterate_batches(buffer: pa.Buffer) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield zero-copy views of each record batch's pixels and error messages."""
    reader = pa.ipc.open_file(buffer)
    for batch_index in range(reader.num_record_batches):
        batch = reader.get_batch(batch_index)
        yield _view_column(batch.column("pixels")), _view_column(batch.column("error"))


def _preallocate_store(path: Path, image_count: int, side: int) -> None:
    """Write a valid file of zeroed rows, so that images can be written to their rows in any order."""
    schema = pa.schema({"pixels": pa.binary(3 * side * side), "error": pa.binary(_ERROR_BYTES)})
    batch_size = max(1, _BATCH_BYTES // compute_store_bytes(1, side))
    zeros = pa.py_buffer(bytes(compute_store_bytes(batch_size, side)))
    with pa.ipc.new_file(str(path), schema) as writer:
        for batch_start in range(0, image_count, batch_size):
            row_count = min(batch_size, image_count - batch_start)
            columns = [pa.Array.from_buffers(data_type, row_count, [None, zeros]) for data_type in schema.types]
            writer.write_batch(pa.record_batch(columns, schema))


def _compute_cell_offsets(path: Path) -> np.ndarray:
    """Return (rows, 2): the file offsets of each row's pixels and error message."""
    buffer = _map_file(path)

    def compute_offsets(view: np.ndarray) -> np.ndarray:
        return view.ctypes.data - buffer.address + view.strides[0] * np.arange(len(view))

    batches = [np.stack(list(map(compute_offsets, views)), 1) for views in _iterate_batches(buffer)]
    return np.concatenate(batches)


def _write_at(descriptor: int, data: bytes, offset: int) -> None:
    while data:  # pwrite writes only part of the data when the disk is nearly full.
        written_count = os.pwrite(descriptor, data, offset)
        data = data[written_count:]
        offset += written_count


def _fill_store(path: Path, contents: ContentHashIndex, preprocessing: Preprocessing) -> None:
    listing = contents.listing
    offsets = np.full((len(listing.paths), 2), -1)
    offsets[contents.order] = _compute_cell_offsets(path)
    expected_hashes = np.zeros(len(offsets), dtype=contents.hashes.dtype)
    expected_hashes[contents.order] = contents.hashes
    changed_error = InputError(f"The files of {listing.name} changed while being read. Run the command again.")

    def write_image(index: int, data: bytes) -> None:
        if hash_file(data).rstrip(b"\0") != expected_hashes[index]:  # NumPy strips trailing zeros.
            raise changed_error
        pixels_offset, error_offset = offsets[index].tolist()
        try:
            _write_at(file.fileno(), preprocessing.decode(data).tobytes(), pixels_offset)
        except UnreadableImageError as error:
            _write_at(file.fileno(), str(error).encode()[:_ERROR_BYTES], error_offset)
            raise

    skipped = []
    with path.open("r+b") as file:
        for index, result in enumerate(map_images(listing, write_image)):
            if result is None:
                continue
            skipped.append(result)
            check_skipped_fraction(listing, skipped)
            error_offset = offsets[index, 1]
            was_deleted = error_offset >= 0 and os.pread(file.fileno(), 1, error_offset) == b"\0"
            if was_deleted:
                raise changed_error

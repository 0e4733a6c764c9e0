"""Parallel reading of a listing's images, in order and in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import batched

from raysfda.data.listing import Listing, Reader
from raysfda.data.pixels import AmbiguousRangeError, UnreadableImageError, attach_pixel_format
from raysfda.errors import InputError

MAX_SKIPPED_FRACTION = 0.01
_CHUNK_SIZE = 8  # Submitting one image to a thread costs more than decoding a small one.
_MAX_THREADS = 32
_MAX_LISTED_IMAGES = 5


@dataclass(frozen=True)
class SkippedImage:
    path: str
    reason: str


def get_cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_images[T](listing: Listing, function: Callable[[int, bytes], T]) -> Iterator[T | SkippedImage]:
    """Yield `function(listing_index, file_contents)` for each image, or why it is unreadable.

    It uses threads, since Pillow and hashlib release the GIL.
    """

    def process_image(index: int, reader: Reader) -> T | SkippedImage:
        path = listing.paths[index]
        try:
            data = reader()
        except PermissionError:
            return SkippedImage(path, "permission denied")
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            return SkippedImage(path, "no such file")
        if listing.pixel_format:
            data = attach_pixel_format(data, listing.pixel_format)
        try:
            return function(index, data)
        except UnreadableImageError as error:
            return SkippedImage(path, str(error))
        except AmbiguousRangeError as error:
            raise InputError(
                f"{listing.name}, at {path}: {error}. Append the range from black to white to the "
                "domain's path, such as ::range=0:4095 for 12 bits or ::range=0:65535 for 16 bits."
            ) from None

    def process_chunk(chunk: Iterable[tuple[int, Reader]]) -> list[T | SkippedImage]:
        return [process_image(index, reader) for index, reader in chunk]

    thread_count = min(_MAX_THREADS, get_cpu_count())
    pending: deque[Future[list[T | SkippedImage]]] = deque()
    with ThreadPoolExecutor(thread_count) as pool:
        for chunk in batched(enumerate(listing.readers()), _CHUNK_SIZE):
            pending.append(pool.submit(process_chunk, chunk))
            if len(pending) > 4 * thread_count:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()


def check_skipped_fraction(listing: Listing, skipped: Sequence[SkippedImage]) -> None:
    if len(skipped) > MAX_SKIPPED_FRACTION * len(listing.paths):
        raise InputError(
            f"{listing.name}: more than {MAX_SKIPPED_FRACTION:.0%} of its {len(listing.paths):,} images "
            f"cannot be read: {format_skipped_images(skipped)}. `raysfda inspect` lists them all."
        )


def format_skipped_images(skipped: Sequence[SkippedImage]) -> str:
    entries = [f"{image.path} ({image.reason})" for image in skipped[:_MAX_LISTED_IMAGES]]
    if len(skipped) > _MAX_LISTED_IMAGES:
        entries.append("...")
    return "; ".join(entries)

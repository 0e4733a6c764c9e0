"""The result of reading a domain of any format."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from raysfda.data.pixels import PixelFormat, ValueRange
from raysfda.errors import InputError
from raysfda.storage import StoragePath

MAX_IMAGES = 2_000_000
# Includes formats that cannot be decoded, so that such files are reported and not ignored.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif"),
    *(".heic", ".heif", ".ppm", ".pgm", ".pbm", ".pnm", ".jxl", ".jp2", ".dcm"),
)

Reader = Callable[[], bytes]
Labels = list[str | None]


@dataclass(frozen=True)
class LabelInfo:
    """What class matching needs to know about the origin of a listing's labels.

    Args:
        ambiguity: The possible readings and the option that selects one; empty if there is one.
        is_case_sensitive: Whether labels that differ only by case are known to be distinct classes.
        is_numbering_unknown: Whether the labels are integers that could count from 0 or from 1.
        allows_parent_directory: Whether each image's parent directory is tried as its label when no
            label matches the model's classes.
    """

    ambiguity: str = ""
    is_case_sensitive: bool = False
    is_numbering_unknown: bool = False
    allows_parent_directory: bool = False

    def add_ambiguity(self, ambiguity: str) -> "LabelInfo":
        return replace(self, ambiguity=f"{self.ambiguity} {ambiguity}".strip())


@dataclass(frozen=True)
class Listing:
    """The images of a domain, in the user's order. Creating it opens no image.

    Args:
        name: The domain's name.
        paths: Each image's path as the user wrote it.
        labels: Each image's class name, or None.
        readers: Returns one thread-safe reader for each path.
        label_info: See `LabelInfo`.
        list_input_files: Returns every file that the domain is read from.
        pixel_format: How the images' sample values are interpreted.
    """

    name: str
    paths: list[str]
    labels: Labels
    readers: Callable[[], Iterator[Reader]]
    label_info: LabelInfo = LabelInfo()
    list_input_files: Callable[[], Iterable[StoragePath]] = tuple
    pixel_format: PixelFormat | None = None


def has_image_suffix(path: str) -> bool:
    return path.lower().endswith(IMAGE_SUFFIXES)


def check_image_count(image_count: int, location: StoragePath) -> None:
    if image_count > MAX_IMAGES:
        raise InputError(f"{location} has more than {MAX_IMAGES:,} images, the limit for a domain. Use a subset.")


def escape_surrogates(name: str) -> str:
    """Make a file name that is not valid UTF-8 encodable."""
    return name.encode(errors="backslashreplace").decode()


def make_pixel_format(
    iterate_readers: Callable[[], Iterable[Reader]], value_range: ValueRange | None, ignore_alpha: bool
) -> PixelFormat:
    """Return the `PixelFormat` that the files of `iterate_readers()` share."""

    def read_files() -> Iterator[bytes]:
        for reader in iterate_readers():
            with suppress(OSError):  # `map_images` reports it.
                yield reader()

    return PixelFormat(read_files, value_range, ignore_alpha)

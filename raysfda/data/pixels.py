"""Decoding of image files to square RGB arrays.

Logged models include a copy of this file, so it imports nothing from raysfda.
"""

import io
import math
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

MAX_PIXELS = 150_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "PPM")

ValueRange = tuple[float, float]  # The sample values of black and white.

_MAX_ASPECT_RATIO = 16
_FULL_RANGE = (0, 65535)
_MAX_14_BIT = 16383
# For each white value, the interval in which a domain's maximum sample implies it.
_INTEGER_MAXIMA = {
    255: (230, 255),
    1023: (920, 1023),
    4095: (3685, 4095),
    _MAX_14_BIT: (14745, _MAX_14_BIT),
    65535: (_MAX_14_BIT + 1, 65535),
}
_FLOAT_MAXIMA = {**_INTEGER_MAXIMA, 1: (0.1, 1.25), 255: (64, 320)}
_SATURATED_MAXIMA = ((0.9, 1.25), (1023, 1023), (4095, 4095))
_COLOR_16_BIT_RAW_MODE = re.compile(r"(RGB[AX]?;16)([BLN])")
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SCAN_LOCK = threading.Lock()


class UnreadableImageError(ValueError):
    """One image cannot be decoded."""


class AmbiguousRangeError(ValueError):
    """The sample values of a set of images do not determine their bit depth."""


def parse_value_range(text: str) -> ValueRange:
    """Parse `BLACK:WHITE`, or raise ValueError."""
    with suppress(ValueError):
        black, white = map(float, text.split(":"))
        if -math.inf < black < white < math.inf:
            return black, white
    raise ValueError(f"range must be BLACK:WHITE, such as 0:4095, got {text!r}")


class PixelFormat:
    """The interpretation of sample values that a set of images shares.

    Args:
        read_files: Returns the contents of every file in the set. It is called only if a file has
            more than 8 bits per sample and `value_range` is None.
        value_range: The values of black and white in such files, or None to infer them.
        ignore_alpha: Whether to drop the alpha channel instead of compositing over white.
    """

    def __init__(
        self,
        read_files: Callable[[], Iterable[bytes]],
        value_range: ValueRange | None = None,
        ignore_alpha: bool = False,
    ) -> None:
        self.value_range = value_range
        self.ignore_alpha = ignore_alpha
        self._read_files = read_files
        self._extrema_by_is_float: dict[bool, ValueRange] = {}

    @property
    def explicit_options(self) -> list[str]:
        """The options that differ from the default, for use in digests."""
        options = ["alpha=ignore"] if self.ignore_alpha else []
        if self.value_range and self.value_range != _FULL_RANGE:
            options.append("range={!r}:{!r}".format(*self.value_range))
        return options

    def get_value_range(self, samples: np.ndarray) -> ValueRange:
        """Return the range of one image's `samples`. A dark image takes that of the whole set."""
        if self.value_range:
            return self.value_range
        if _requires_16_bits(samples):
            return _FULL_RANGE
        is_float = samples.dtype.kind == "f"
        minimum, maximum = self._scan_extrema(is_float)
        white = _infer_white_value(minimum, maximum, is_float)
        image_maximum = float(samples.max())
        is_saturated = any(low <= image_maximum <= high for low, high in _SATURATED_MAXIMA)
        if is_saturated and (is_float or image_maximum > 1) and image_maximum < white / 2:
            raise AmbiguousRangeError(
                f"one image's values end at {image_maximum:g} and another's reach {maximum:g}, "
                "so it is either dark or of a lower bit depth"
            )
        return 0, white

    def _scan_extrema(self, is_float: bool) -> ValueRange:
        with _SCAN_LOCK:
            if is_float not in self._extrema_by_is_float:
                minimum = maximum = 0.0
                for samples in self._read_high_depth_samples():
                    if (samples.dtype.kind == "f") == is_float:
                        minimum = min(minimum, float(samples.min()))
                        maximum = max(maximum, float(samples.max()))
                        if _requires_16_bits(samples):
                            break
                self._extrema_by_is_float[is_float] = (minimum, maximum)
            return self._extrema_by_is_float[is_float]

    def _read_high_depth_samples(self) -> Iterator[np.ndarray]:
        for data in self._read_files():
            with suppress(UnreadableImageError), _translate_decoder_errors():
                samples = _read_samples(_open_image(data), data)
                if samples is not None:
                    yield _drop_alpha(samples)


class EncodedImage(bytes):
    """The contents of an image file, with the `PixelFormat` of the set that it belongs to."""

    pixel_format: PixelFormat


def attach_pixel_format(data: bytes, pixel_format: PixelFormat) -> EncodedImage:
    image = EncodedImage(data)
    image.pixel_format = pixel_format
    return image


@dataclass(frozen=True)
class DecodedImage:
    image: Image.Image  # RGB, with the EXIF orientation applied.
    is_composited: bool  # Whether any pixel was blended with white.
    value_range: ValueRange | None  # None for 8 bits per sample.


def decode_image(data: bytes, draft_side: int | None = None) -> DecodedImage:
    """Decode an image file.

    Args:
        data: The file's contents. Plain bytes are treated as a set of one image.
        draft_side: If set, a JPEG may be decoded at a reduced size of at least this many pixels.

    Raises:
        UnreadableImageError: The file is corrupt, too large or of an unsupported format.
        AmbiguousRangeError: The bit depth cannot be inferred.
    """
    pixel_format = data.pixel_format if isinstance(data, EncodedImage) else PixelFormat(lambda: [data])
    with _translate_decoder_errors():
        file = _open_image(data)
        if draft_side:
            file.draft(None, (draft_side, draft_side))
        if pixel_format.ignore_alpha and _get_raw_mode(file).startswith("RGBa"):
            # Pillow would divide the color channels by the fourth one.
            _set_raw_mode(file, _get_raw_mode(file).replace("RGBa", "RGBA"))
        samples = _read_samples(file, data)
        file.load()
        # ImageOps.exif_transpose also serializes the tags, which fails if one is mistyped.
        transpose = _TRANSPOSE_BY_ORIENTATION.get(file.getexif().get(ExifTags.Base.Orientation, 1))
    image: Image.Image = file
    value_range = None
    if samples is not None:
        value_range = pixel_format.get_value_range(_drop_alpha(samples))
        if samples.ndim == 2 or value_range != _FULL_RANGE:  # Otherwise Pillow's result is right.
            image = _scale_to_8_bits(samples, value_range)
    with _translate_decoder_errors():
        is_composited = False
        if image.has_transparency_data:
            image = image.convert("RGBA")
            is_opaque = image.getchannel("A").getextrema() == (255, 255)
            is_composited = not (is_opaque or pixel_format.ignore_alpha)
        if is_composited:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        if image.mode != "RGB":
            image = image.convert("RGB")
    if transpose is not None:
        image = image.transpose(transpose)
    return DecodedImage(image, is_composited, value_range)


@dataclass(frozen=True)
class Preprocessing:
    """A model's resizing and cropping. The field names are stored in manifest.json.

    Args:
        image_size: Side of the crop: random in training, central in prediction.
        resize: Side of the decoded square.
        resize_mode: `squash`, or `shorter` to keep the aspect ratio and crop the longer side.
        interpolation: The name of a Pillow resampling filter.
        reduced_jpeg: Whether to decode large JPEGs at a reduced size. False for imported models,
            whose input must equal that of their original loader.
    """

    image_size: int
    resize: int
    resize_mode: str = "squash"
    interpolation: str = "bilinear"
    reduced_jpeg: bool = True

    def decode(self, data: bytes) -> np.ndarray:
        """Return (resize, resize, 3) uint8. It raises the errors of `decode_image`."""
        return np.asarray(self._resize_to_square(decode_image(data, self.draft_side).image))

    def crop_center(self, squares: np.ndarray) -> np.ndarray:
        """Return the central crop of one decoded image or of a batch."""
        crop = slice(self._margin, self._margin + self.image_size)
        return squares[..., crop, crop, :]

    @property
    def draft_side(self) -> int | None:
        return 2 * self.resize if self.reduced_jpeg else None

    @property
    def _margin(self) -> int:
        return round((self.resize - self.image_size) / 2)

    def _resize_to_square(self, image: Image.Image) -> Image.Image:
        side = self.resize
        resample = Image.Resampling[self.interpolation.upper()]
        if self.resize_mode == "squash":
            return image.resize((side, side), resample)
        short_side = min(image.size)
        if max(image.size) > _MAX_ASPECT_RATIO * short_side:
            # Resizing before cropping could allocate gigabytes.
            left = (image.width - short_side) // 2
            top = (image.height - short_side) // 2
            box = (left, top, left + short_side, top + short_side)
            return image.resize((side, side), resample, box=box)
        width = int(side * image.width / short_side)
        height = int(side * image.height / short_side)
        # With these offsets, `crop_center` selects the same pixels as torchvision's CenterCrop.
        left = round((width - self.image_size) / 2) - self._margin
        top = round((height - self.image_size) / 2) - self._margin
        return image.resize((width, height), resample).crop((left, top, left + side, top + side))


def get_default_preprocessing(image_size: int) -> Preprocessing:
    return Preprocessing(image_size, resize=round(image_size * 256 / 224))


@contextmanager
def _translate_decoder_errors() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise UnreadableImageError(f"not one of {', '.join(FORMATS)}, HEIC") from None
    except Image.DecompressionBombError:
        raise UnreadableImageError(f"over the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except (MemoryError, ImportError):
        raise
    except Exception as error:  # Decoders raise many exception types on malformed files.
        raise UnreadableImageError(f"corrupt: {error}") from None


def _open_image(data: bytes) -> ImageFile.ImageFile:
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except UnidentifiedImageError:
        if data[4:8] != b"ftyp":
            raise
        from pillow_heif import HeifImageFile

        image = HeifImageFile(io.BytesIO(data))
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


def _get_raw_mode(image: ImageFile.ImageFile) -> str:
    """Return the sample layout of a PNG or TIFF that is not loaded yet, or an empty string."""
    if image.format not in ("PNG", "TIFF") or not image.tile:
        return ""
    arguments = image.tile[0].args
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _set_raw_mode(image: ImageFile.ImageFile, raw_mode: str) -> None:
    image.tile = [
        tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
        for tile in image.tile
    ]


def _read_samples(image: ImageFile.ImageFile, data: bytes) -> np.ndarray | None:
    """Return the unscaled samples of an image with more than 8 bits per sample, or None."""
    if image.mode.startswith(("I", "F")):
        return np.nan_to_num(np.asarray(image), posinf=0, neginf=0)
    match = _COLOR_16_BIT_RAW_MODE.fullmatch(_get_raw_mode(image))
    if not match:
        return None
    # Pillow keeps only the high byte of 16-bit color. The opposite byte order gives the low one.
    is_big_endian = match[2] == "B" or (match[2] == "N" and sys.byteorder == "big")
    low_bytes = _open_image(data)
    _set_raw_mode(low_bytes, match[1] + ("L" if is_big_endian else "B"))
    return np.asarray(image).astype(np.uint16) << 8 | np.asarray(low_bytes)


def _drop_alpha(samples: np.ndarray) -> np.ndarray:
    return samples if samples.ndim == 2 else samples[..., :3]


def _requires_16_bits(samples: np.ndarray) -> bool:
    return samples.dtype.kind == "u" and samples.dtype.itemsize == 2 and samples.max() > _MAX_14_BIT


def _infer_white_value(minimum: float, maximum: float, is_float: bool) -> float:
    if minimum == maximum == 0:
        return 1
    for white, (low, high) in (_FLOAT_MAXIMA if is_float else _INTEGER_MAXIMA).items():
        if low <= maximum <= high and minimum >= -white / 4:
            return white
    raise AmbiguousRangeError(f"the sample values span {minimum:g} to {maximum:g}, which identifies no bit depth")


def _scale_to_8_bits(samples: np.ndarray, value_range: ValueRange) -> Image.Image:
    black, white = value_range
    scaled = (samples.astype(np.float32) - black) * (255 / (white - black))
    return Image.fromarray(scaled.clip(0, 255).round().astype(np.uint8))

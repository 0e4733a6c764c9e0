"""Decoding: formats, orientation, bit depth and the fourth channel."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from data_files import create_pixels, encode_image, pack_ifd, write_files
from PIL import ExifTags, Image, ImageOps, TiffTags
from torchvision import transforms

from raysfda.data.domains import read_domain
from raysfda.data.inspection import inspect_domains
from raysfda.data.pixels import Preprocessing, UnreadableImageError, decode_image
from raysfda.data.reading import map_images
from raysfda.errors import InputError

PREPROCESSING = Preprocessing(16, 18)
ORANGE = Image.new("RGB", (30, 20), (200, 100, 0))
GRAY = create_pixels(0, channel_count=1)


def encode_heic(image, **options):
    buffer = io.BytesIO()
    pillow_heif.from_pillow(image).save(buffer, quality=95, **options)
    return buffer.getvalue()


def encode_16_bit_color_png(samples):
    def pack_chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = struct.pack(">IIBBBBB", samples.shape[1], samples.shape[0], 16, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(pack_chunk, chunks))


def encode_color_tiff(samples, compress=False, extra_sample=None):
    height, width, channel_count = samples.shape
    strip = zlib.compress(samples.tobytes()) if compress else samples.tobytes()
    tags = {256: width, 257: height, 258: 8 * samples.itemsize, 259: 8 if compress else 1, 262: 2}
    tags |= {273: 8, 277: channel_count, 278: height, 279: len(strip)}
    if extra_sample is not None:
        tags[338] = extra_sample
    entries = [(tag, TiffTags.SHORT, 1, struct.pack("<I", value)) for tag, value in tags.items()]
    return b"II*\0" + struct.pack("<I", 8 + len(strip)) + strip + pack_ifd(entries)


def scale_samples(pixels, white, dtype=np.uint16):
    samples = pixels / 255 * white
    return (samples.round() if np.issubdtype(dtype, np.integer) else samples).astype(dtype)


def decode_domain(directory, files, options=""):
    write_files(directory, [f"{index}.tif" for index in range(len(files))], files)
    listing = read_domain(f"{directory}{options}")
    return list(map_images(listing, lambda _, data: np.asarray(decode_image(data).image)))


def convert_to_rgb(pixels):
    return np.asarray(Image.fromarray(pixels).convert("RGB"))


@pytest.mark.parametrize(
    ("data", "color"),
    [
        *((encode_image(ORANGE, name), (200, 100, 0)) for name in ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")),
        (encode_heic(ORANGE), (200, 100, 0)),
        (encode_image(ORANGE.convert("CMYK"), "JPEG"), (200, 100, 0)),
        (encode_image(ORANGE.quantize()), (200, 100, 0)),
        (encode_image(ORANGE.quantize(), transparency=0), (255, 255, 255)),
        (encode_image(Image.new("L", (1, 1), 90)), (90, 90, 90)),
        (encode_image(Image.new("RGBA", (5, 5), (0, 0, 0, 128))), (127, 127, 127)),
        *((encode_image(np.full((5, 5), 25700, np.uint16), name), (100,) * 3) for name in ("PNG", "TIFF", "PPM")),
        (encode_image(ORANGE.resize((8660, 5773)), "JPEG"), (200, 100, 0)),
    ],
    ids=lambda value: str(value)[:16],
)
def test_formats_and_modes(data, color):
    decoded = PREPROCESSING.decode(data)
    assert decoded.shape == (18, 18, 3)
    assert np.abs(decoded - np.array(color)).max() <= 3


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
def test_exif_orientation_matches_pillow(image_format):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        data = encode_image(create_pixels(0), image_format, exif=exif)
        assert np.array_equal(decode_image(data).image, ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


def test_heic_is_rotated_once():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    data = encode_heic(Image.fromarray(np.rot90(convert_to_rgb(GRAY))), exif=exif.tobytes())
    assert np.abs(np.asarray(decode_image(data).image, int) - convert_to_rgb(GRAY)).mean() < 2


def test_orientation_is_applied_despite_a_mistyped_exif_tag():
    orientation = (ExifTags.Base.Orientation, TiffTags.SHORT, 1, struct.pack("<I", 6))
    resolution = (ExifTags.Base.XResolution, TiffTags.ASCII, 3, b"72\0")
    exif = b"Exif\0\0II*\0" + struct.pack("<I", 8) + pack_ifd([orientation, resolution])
    expected = np.rot90(decode_image(encode_image(create_pixels(0), "JPEG")).image, -1)
    assert np.array_equal(decode_image(encode_image(create_pixels(0), "JPEG", exif=exif)).image, expected)


@pytest.mark.parametrize("size", [(50, 77), (101, 64), (64, 64), (333, 100), (3, 40)])
def test_shorter_mode_matches_torchvision(size):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (*size, 3), np.uint8))
    preprocessing = Preprocessing(32, 37, "shorter", reduced_jpeg=False)
    expected = transforms.CenterCrop(32)(transforms.Resize(37)(image))
    assert np.array_equal(preprocessing.crop_center(preprocessing.decode(encode_image(image))), expected)


def test_unreadable_image_error_states_the_reason(monkeypatch):
    for data in (encode_image(Image.effect_noise((99, 99), 50), "JPEG")[:1500], encode_heic(ORANGE)[:60]):
        with pytest.raises(UnreadableImageError, match="corrupt"):
            decode_image(data)
    monkeypatch.setattr("raysfda.data.pixels.MAX_PIXELS", 100)
    with pytest.raises(UnreadableImageError, match="limit"):
        decode_image(encode_image(ORANGE))


@pytest.mark.parametrize(
    ("white", "dtype", "image_format"),
    [
        *((white, np.uint16, name) for white in (255, 1023, 4095, 16383, 65535) for name in ("PNG", "TIFF")),
        *((white, np.float32, "TIFF") for white in (1, 255, 4095, 65535)),
        (4095, np.int32, "TIFF"),
    ],
)
def test_bit_depth_is_inferred_for_the_whole_domain(tmp_path, white, dtype, image_format):
    images = [GRAY // 10, GRAY * 0, GRAY]
    files = [encode_image(scale_samples(pixels, white, dtype), image_format) for pixels in images]
    assert np.array_equal(decode_domain(tmp_path, files), list(map(convert_to_rgb, images)))


@pytest.mark.parametrize("white", [1023, 4095, 65535])
@pytest.mark.parametrize(
    "encode",
    [encode_16_bit_color_png, encode_color_tiff, lambda samples: encode_color_tiff(samples, compress=True)],
)
def test_bit_depth_of_color_images(encode, white):
    pixels = create_pixels(0)
    assert np.array_equal(decode_image(encode(scale_samples(pixels, white))).image, pixels)


def test_float_outlier_is_clipped():
    samples = scale_samples(GRAY, 1, np.float32)
    samples.flat[samples.argmax()] = 1.02
    assert np.array_equal(decode_image(encode_image(samples, "TIFF")).image, convert_to_rgb(GRAY))


@pytest.mark.parametrize(("black", "white", "dtype"), [(0, 3000, np.uint16), (0, 9000, np.uint16), (-1, 1, np.float32)])
def test_ambiguous_range_needs_the_range_option(tmp_path, black, white, dtype):
    files = [encode_image(scale_samples(GRAY, white - black, dtype) + dtype(black), "TIFF")]
    with pytest.raises(InputError, match="::range="):
        decode_domain(tmp_path, files)
    assert np.array_equal(decode_domain(tmp_path, files, f"::range={black}:{white}"), [convert_to_rgb(GRAY)])


def test_mixed_bit_depths_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"0\.tif.*::range="):
        decode_domain(tmp_path, [encode_image(scale_samples(GRAY, white)) for white in (4095, 65535)])


@pytest.mark.parametrize("extra_sample", [1, 2], ids=["premultiplied", "straight"])
def test_alpha_option_drops_the_fourth_channel(tmp_path, extra_sample):
    samples = create_pixels(0, channel_count=4)
    opaque_samples = np.dstack([samples[..., :3], np.full_like(GRAY, 255)])
    files = [encode_color_tiff(pixels, extra_sample=extra_sample) for pixels in (samples, opaque_samples)]
    assert np.array_equal(decode_domain(tmp_path, files, "::alpha=ignore"), [samples[..., :3]] * 2)
    listings = [read_domain(f"default={tmp_path}"), read_domain(f"ignored={tmp_path}::alpha=ignore")]
    summaries = inspect_domains(listings, PREPROCESSING)
    assert [summary["composited"] for summary in summaries.values()] == [1, 0]

"""Three digit domains that need no download.

`handwritten` is scikit-learn's copy of the UCI optical digits (Alpaydin and Kaynak, 1998).
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps

from raysfda.data.cache import DIRECTORY_MODE, FILE_MODE, open_private
from raysfda.storage import get_cache_directory

IMAGE_SIDE = 36
LabeledImages = Iterator[tuple[int, Image.Image]]


def generate_demo_domains() -> dict[str, Path]:
    """Return the directory of each domain, source first. The first call writes them to the cache."""
    root = get_cache_directory() / "demo-1"
    generators = {
        "printed": _generate_printed,
        "handwritten": _generate_handwritten,
        "weathered": _generate_weathered,
    }
    root.mkdir(DIRECTORY_MODE, exist_ok=True)
    root.chmod(DIRECTORY_MODE)
    with FileLock(f"{root}.lock", mode=FILE_MODE):
        if not (root / ".complete").exists():
            for seed, (name, generate) in enumerate(generators.items()):
                _write_domain(root / name, generate(np.random.default_rng(seed)))
            (root / ".complete").touch(FILE_MODE)
    return {name: root / name for name in generators}


def _write_domain(directory: Path, images: LabeledImages) -> None:
    directory.mkdir(DIRECTORY_MODE, exist_ok=True)
    for index, (digit, image) in enumerate(images):
        class_directory = directory / str(digit)
        class_directory.mkdir(DIRECTORY_MODE, exist_ok=True)
        with open(class_directory / f"{index:04d}.png", "wb", opener=open_private) as file:
            image.save(file, "PNG")


def _render_digit(digit: int, rng: np.random.Generator) -> Image.Image:
    canvas = Image.new("L", (128, 128))
    font = ImageFont.load_default(size=72)
    stroke_width = int(rng.integers(1, 6))
    ImageDraw.Draw(canvas).text((64, 64), str(digit), 255, font, "mm", stroke_width=stroke_width)
    corners = np.array([0, 0, 0, 128, 128, 128, 128, 0]) + rng.uniform(-18, 18, 8)
    canvas = canvas.transform(canvas.size, Image.Transform.QUAD, corners.tolist(), Image.Resampling.BILINEAR)
    width = int(rng.integers(17, 26))
    height = int(rng.integers(25, 31))
    return _resize_and_pad(canvas.crop(canvas.getbbox()), width, height)


def _resize_and_pad(glyph: Image.Image, width: int, height: int) -> Image.Image:
    image = Image.new("L", (IMAGE_SIDE, IMAGE_SIDE))
    corner = ((IMAGE_SIDE - width) // 2, (IMAGE_SIDE - height) // 2)
    image.paste(glyph.resize((width, height), Image.Resampling.BILINEAR), corner)
    return image


def _generate_printed(rng: np.random.Generator) -> LabeledImages:
    for index in range(2000):
        yield index % 10, _render_digit(index % 10, rng)


def _generate_handwritten(rng: np.random.Generator) -> LabeledImages:
    from sklearn.datasets import load_digits

    digits = load_digits()
    for pixels, digit in zip(digits.images, digits.target, strict=True):
        glyph = Image.fromarray((pixels * 255 / 16).astype(np.uint8))
        yield int(digit), _resize_and_pad(glyph, 29, 29)


def _generate_weathered(rng: np.random.Generator) -> LabeledImages:
    for index in range(1000):
        image = _render_digit(index % 10, rng)
        image = image.filter(ImageFilter.GaussianBlur(rng.uniform(0.5, 1.2)))
        background = tuple(rng.integers(40, 130, 3).tolist())
        foreground = tuple(rng.integers(150, 240, 3).tolist())
        pixels = np.asarray(ImageOps.colorize(image, background, foreground))
        noisy = pixels + rng.normal(0, 18, (IMAGE_SIDE, IMAGE_SIDE, 3))
        yield index % 10, Image.fromarray(noisy.clip(0, 255).astype(np.uint8))

"""Writers of small domains in each format."""

import io
import json
import struct
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image


def create_pixels(seed, channel_count=3):
    """Return a seeded 32×48 uint8 array whose values span 0 to 255; 2-D for one channel."""
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 6, channel_count), dtype=np.uint8)
    blocks[0, 0] = 0
    blocks[2, 3] = 255
    return blocks.repeat(8, axis=0).repeat(8, axis=1).squeeze()


def encode_image(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image)
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def pack_ifd(entries):
    """Serialize a little-endian TIFF IFD from entries of (tag, type, count, 4-byte value)."""
    fields = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return struct.pack("<H", len(entries)) + fields + bytes(4)


def write_files(directory, paths, contents=None):
    """Write `contents` to `paths`. By default each file holds its own path, which needs no encoder."""
    for index, path in enumerate(paths):
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_bytes(path.encode() if contents is None else contents[index])
    return directory


def write_lines(file, lines):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return file


def write_parquet_shard(file, images, class_names, **columns):
    """Write a Hugging Face shard. `class_names` has the names of each ClassLabel column."""
    features = {column: {"names": names, "_type": "ClassLabel"} for column, names in class_names.items()}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    image_column = [{"bytes": data, "path": None} for data in images]
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"image": image_column, **columns}, metadata=metadata), file)
    return file


def write_tar(file, members):
    """Write `members`, which are pairs of a name and its contents."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(file, "w") as archive:
        for name, data in members:
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return file


def read_contents(listing):
    return [reader() for reader in listing.readers()]

"""Reads a sample of a finished run's images. Missing domains and files are omitted."""

import base64
import io
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from raysfda.data.domains import read_domain
from raysfda.data.listing import Listing
from raysfda.data.pixels import Preprocessing
from raysfda.data.reading import SkippedImage, map_images
from raysfda.data.store import hash_file
from raysfda.errors import InputError
from raysfda.runs.image_table import ImageTable

THUMBNAIL_SIZE = (128, 128)


def find_listings(domains: Sequence[str], data_root: str | None) -> dict[str, Listing]:
    """Return the listing, by name, of each of `domains` that is still readable."""
    listings = {}
    for domain in domains:
        try:
            listing = read_domain(domain, data_root)
        except InputError:
            continue
        listings[listing.name] = listing
    return listings


def read_files(listing: Listing, listing_indices: Sequence[int]) -> dict[int, bytes]:
    """Return the encoded images at `listing_indices`, by index."""
    selected = {index for index in listing_indices if index < len(listing.paths)}
    indices = sorted(selected)
    subset = replace(
        listing,
        paths=[listing.paths[index] for index in indices],
        readers=lambda: (reader for index, reader in enumerate(listing.readers()) if index in selected),
    )
    files = zip(indices, map_images(subset, lambda _, content: content), strict=True)
    return {index: content for index, content in files if not isinstance(content, SkippedImage)}


def read_target_files(
    listing: Listing | None,
    image_table: ImageTable,
    row_indices: Sequence[int],
) -> dict[int, bytes]:
    """Return a target's encoded images by row index, except files that changed after the run.

    Args:
        listing: The target's current listing, or None if it is no longer readable.
        image_table: The listing index and content hash of each prediction row.
        row_indices: The rows of the saved predictions to read.
    """
    if not listing:
        return {}
    listing_indices = image_table.listing_indices
    contents = read_files(listing, listing_indices[list(row_indices)].tolist())
    files = {}
    for row_index in row_indices:
        content = contents.get(listing_indices[row_index])
        # NumPy's fixed-width bytes type strips trailing NULs from the stored hashes.
        if content and hash_file(content).rstrip(b"\0") == image_table.hashes[row_index]:
            files[row_index] = content
    return files


def decode_center_crops(files: Sequence[bytes], preprocessing: Preprocessing) -> np.ndarray:
    """Decode encoded images to (B, H, W, 3) uint8 center crops."""
    return preprocessing.crop_center(np.stack([preprocessing.decode(file) for file in files]))


def encode_data_uri(content: bytes, image_subtype: str) -> str:
    return f"data:image/{image_subtype};base64,{base64.b64encode(content).decode()}"


def encode_thumbnail(pixels: np.ndarray) -> str:
    """Encode (H, W, 3) uint8 `pixels` as the data URI of a JPEG thumbnail."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).resize(THUMBNAIL_SIZE).save(buffer, "JPEG", quality=85)
    return encode_data_uri(buffer.getvalue(), "jpeg")

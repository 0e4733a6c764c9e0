"""Reader for WebDataset shards: tar files in which consecutive members share a sample's key."""

import json
import posixpath
import tarfile
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress, groupby, islice

import pyarrow as pa

from raysfda.data.directories import is_ignored_name
from raysfda.data.listing import Listing, Reader, check_image_count, has_image_suffix
from raysfda.data.options import DomainOptions
from raysfda.data.tables import Table, format_cell, read_table_labels, select_split_rows
from raysfda.errors import InputError, format_names
from raysfda.storage import StoragePath

_LABEL_EXTENSIONS = ("cls", "class", "label")
_BUFFER_BYTES = 1 << 20
_PROBE_MEMBER_COUNT = 8


@dataclass(frozen=True)
class _Member:
    path: str
    key: str
    extension: str
    offset: int
    size: int
    annotation: bytes | None  # The contents of a label or JSON member.


def has_labeled_samples(shard: StoragePath) -> bool:
    """Return whether a tar file starts with an annotated image, unlike a plain archive."""
    try:
        members = list(islice(_iterate_members(shard), _PROBE_MEMBER_COUNT))
    except InputError:
        return False
    image_keys = {member.key for member in members if has_image_suffix(member.path)}
    return any(member.annotation is not None and member.key in image_keys for member in members)


def read_webdataset(name: str, shards: Sequence[StoragePath], options: DomainOptions) -> Listing:
    """Return the listing of the samples in `shards`. It keeps only each image's offset and size."""
    table = Table(shards[0])
    extents = [_append_shard(table, shard, options) for shard in shards]
    if not table.paths:
        raise InputError(f"{shards[0]} has no images.")
    mask, split_ambiguity = select_split_rows(table, options)
    table = table.filter_rows(mask)

    def iterate_readers() -> Iterator[Reader]:
        return compress(chain.from_iterable(map(_iterate_shard_readers, shards, extents)), mask)

    labels, label_info = read_table_labels(table, options)
    label_info = label_info.add_ambiguity(split_ambiguity)
    return Listing(name, table.paths, labels, iterate_readers, label_info, lambda: shards)


def _iterate_members(shard: StoragePath) -> Iterator[_Member]:
    try:
        with shard.open() as file:
            # Sequential reads avoid one request to an object store for each header.
            stream = pa.BufferedInputStream(file, _BUFFER_BYTES)
            with tarfile.open(fileobj=stream, mode="r|") as archive:
                while header := archive.next():
                    archive.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
                    if member := _read_member(archive, header, shard):
                        yield member
                # tarfile treats a missing or corrupt header as the end of the archive.
                if file.read_at(tarfile.BLOCKSIZE, archive.offset) != bytes(tarfile.BLOCKSIZE):
                    raise tarfile.ReadError(f"no header or end marker at byte {archive.offset}")
    except (tarfile.TarError, OSError) as error:
        raise InputError(f"{shard} is not a complete, uncompressed tar file: {error}") from error


def _read_member(archive: tarfile.TarFile, header: tarfile.TarInfo, shard: StoragePath) -> _Member | None:
    path = posixpath.normpath(header.name)
    if header.isdir() or any(map(is_ignored_name, path.split("/"))):
        return None
    if not header.isfile() or header.issparse():
        raise InputError(f"{shard}: {path} is not a regular file. Extract the archive.")
    directory, file_name = posixpath.split(path)
    stem, _, extension = file_name.partition(".")
    annotation = None
    if extension.lower() in (*_LABEL_EXTENSIONS, "json") and (contents := archive.extractfile(header)):
        annotation = contents.read()
    key = posixpath.join(directory, stem)
    return _Member(path, key, extension.lower(), header.offset_data, header.size, annotation)


def _append_shard(table: Table, shard: StoragePath, options: DomainOptions) -> array:
    """Append the shard's samples to `table`, and return their images' offsets and sizes."""
    extents = array("q")
    keys = set()
    for key, group in groupby(_iterate_members(shard), key=lambda member: member.key):
        if key in keys:
            raise InputError(f"{shard}: the files of sample {key!r} are not adjacent. Sort the archive by name.")
        keys.add(key)
        members = list(group)
        images = [member for member in members if has_image_suffix(member.path)]
        if options.image:
            images = [image for image in images if image.extension == options.image.lower()]
        if len(images) > 1:
            raise InputError(
                f"{shard}: sample {key!r} has the images {format_names(image.path for image in images)}. "
                f"Append ::image={images[0].extension} to the path to choose one, or extract the archive."
            )
        if images:
            table.append_row(images[0].path, _parse_annotations(members, shard).items())
            extents.extend((images[0].offset, images[0].size))
            check_image_count(len(table.paths), shard)
    return extents


def _parse_annotations(members: Sequence[_Member], shard: StoragePath) -> dict[str, str | None]:
    cells = {}
    for member in members:
        if member.annotation is None:
            continue
        try:
            text = member.annotation.decode("utf-8-sig")
            fields = json.loads(text) if member.extension == "json" else {member.extension: text}
        except ValueError as error:
            raise InputError(f"{shard}: cannot parse {member.path}: {error}") from error
        if isinstance(fields, dict):
            cells.update({field: format_cell(value) for field, value in fields.items()})
    return cells


def _iterate_shard_readers(shard: StoragePath, extents: array) -> Iterator[Reader]:
    file = shard.open()  # Closed when its last reader is released.
    for offset, size in zip(extents[::2], extents[1::2], strict=True):
        yield partial(file.read_at, size, offset)

"""Reader for Parquet files with a column of image bytes or of paths."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, compress

import pyarrow as pa
import pyarrow.parquet as pq

from raysfda.data.class_names import make_class_names_unique
from raysfda.data.image_paths import make_path_listing
from raysfda.data.listing import LabelInfo, Labels, Listing, Reader, check_image_count
from raysfda.data.options import DomainOptions
from raysfda.data.tables import (
    DOMAIN_COLUMNS,
    LABEL_COLUMNS,
    Table,
    find_column,
    find_path_column,
    format_cell,
    read_table_labels,
    select_relevant_columns,
    select_split_rows,
)
from raysfda.errors import InputError, format_names
from raysfda.storage import StoragePath

_PREDICTION_COLUMNS = ["path", "label", "confidence"]


def has_embedded_images(shard: StoragePath) -> bool:
    try:
        return bool(_list_binary_columns(_open_shard(shard).schema_arrow))
    except InputError:
        return False


def is_predictions_file(shard: StoragePath) -> bool:
    return _open_shard(shard).schema_arrow.names == _PREDICTION_COLUMNS


def read_parquet(
    name: str, shards: Sequence[StoragePath], options: DomainOptions, data_root: StoragePath | None
) -> Listing:
    """Return the listing of the rows of `shards`.

    Args:
        name: The domain's name. It selects rows if a `domain` column has several values.
        shards: The Parquet files.
        options: The domain's options.
        data_root: The directory that the paths in a path column start from.
    """
    table = Table(shards[0])
    image_columns = [_append_shard(table, shard, options) for shard in shards]
    domain_mask = _select_domain_rows(name, table)
    table = table.filter_rows(domain_mask)
    if not any(image_columns):
        listing = make_path_listing(name, table, options, data_root)
        return replace(listing, list_input_files=lambda: chain(shards, listing.list_input_files()))
    if not all(image_columns):
        path_shard = shards[image_columns.index("")]
        raise InputError(f"{path_shard} has only paths, but other shards beside it have images.")
    split_mask, split_ambiguity = select_split_rows(table, options)
    table = table.filter_rows(split_mask)

    def iterate_readers() -> Iterator[Reader]:
        readers = chain.from_iterable(map(_iterate_shard_readers, shards, image_columns))
        return compress(compress(readers, domain_mask), split_mask)

    # The paths beside embedded images are the author's, so their directories are not labels.
    labels, label_info = read_table_labels(table, options, lambda paths: ([None] * len(paths), LabelInfo()))
    label_info = label_info.add_ambiguity(split_ambiguity)
    return Listing(name, table.paths, labels, iterate_readers, label_info, lambda: shards)


def _open_shard(shard: StoragePath) -> pq.ParquetFile:
    try:
        return pq.ParquetFile(shard.open(), buffer_size=1 << 20, pre_buffer=False)
    except (pa.ArrowInvalid, OSError) as error:
        raise InputError(f"{shard} is not a readable Parquet file: {error}") from error


def _append_shard(table: Table, shard: StoragePath, options: DomainOptions) -> str:
    """Append the shard's rows to `table`, and return its column of image bytes, if it has one."""
    file = _open_shard(shard)
    schema = file.schema_arrow
    check_image_count(len(table.paths) + file.metadata.num_rows, shard)
    image_column = _find_image_column(schema, options)
    binary_columns = _list_binary_columns(schema)
    other_columns = [column for column in schema.names if column not in binary_columns]
    path_column = find_path_column(other_columns, replace(options, image=None) if image_column else options)
    if not (image_column or path_column):
        raise InputError(
            f"{shard} has no column of images or paths among {format_names(schema.names, 10)}. "
            "Append ::image=COLUMN to the path to choose one."
        )
    other_columns = [column for column in other_columns if column != path_column]
    columns = {
        column: _read_text_column(file, column, shard)
        for column in select_relevant_columns(other_columns, options)
        if column == options.label or not _is_vector_column(schema, column, other_columns)
    }
    table.class_columns.update(column for column in columns if _get_class_names(schema, column))
    for row_index, path in enumerate(_read_paths(file, image_column, path_column)):
        cells = ((column, values[row_index]) for column, values in columns.items())
        table.append_row(f"{shard.name}#{row_index}" if path in (None, "") else str(path), cells)
    return image_column


def _is_vector_column(schema: pa.Schema, column: str, header: Sequence[str]) -> bool:
    """Return whether `column` is nested data, such as embeddings, and not named as a label."""
    return pa.types.is_nested(schema.field(column).type) and column != find_column(header, LABEL_COLUMNS)


def _list_binary_columns(schema: pa.Schema) -> list[str]:
    return [
        field.name
        for field in schema
        if field.type in (pa.binary(), pa.large_binary()) or _has_child_field(field.type, "bytes")
    ]


def _has_child_field(data_type: pa.DataType, name: str) -> bool:
    return pa.types.is_struct(data_type) and data_type.get_field_index(name) >= 0


def _find_image_column(schema: pa.Schema, options: DomainOptions) -> str:
    columns = _list_binary_columns(schema)
    if options.image:
        return options.image if options.image in columns else ""
    if "image" in columns:
        return "image"
    if len(columns) > 1:
        raise InputError(
            f"The columns {format_names(columns)} could each hold the images. "
            f"Append ::image={columns[0]} to the path to choose one."
        )
    return columns[0] if columns else ""


def _read_paths(file: pq.ParquetFile, image_column: str, path_column: str | None) -> list[object]:
    if image_column and _has_child_field(file.schema_arrow.field(image_column).type, "path"):
        return file.read([f"{image_column}.path"]).flatten().column(0).to_pylist()
    if path_column:
        return file.read([path_column]).column(0).to_pylist()
    return [None] * file.metadata.num_rows


def _get_class_names(schema: pa.Schema, column: str) -> list[str]:
    """Return the names of a Hugging Face ClassLabel column, or an empty list."""
    if not pa.types.is_integer(schema.field(column).type):
        return []
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    feature = metadata.get("info", {}).get("features", {}).get(column, {})
    return make_class_names_unique(feature.get("names") or [])


def _read_text_column(file: pq.ParquetFile, column: str, shard: StoragePath) -> Labels:
    values = file.read([column]).column(0).to_pylist()
    names = _get_class_names(file.schema_arrow, column)
    if not names:
        return list(map(format_cell, values))
    if any(value is not None and value >= len(names) for value in values):
        raise InputError(f"{shard}: column {column!r} has indices beyond its {len(names)} class names.")
    return [None if value is None or value < 0 else names[value] for value in values]


def _select_domain_rows(name: str, table: Table) -> list[bool]:
    column = find_column(table.columns, DOMAIN_COLUMNS)
    domains = [domain or "" for domain in table.columns[column]] if column else []
    domain_names = sorted(set(domains))
    if len(domain_names) < 2:
        return [True] * len(table.paths)
    if name not in domain_names:
        raise InputError(
            f"{table.location} has the domains {format_names(domain_names, 10)}. "
            f"Choose one, as in {domain_names[-1]}=PATH."
        )
    return [domain == name for domain in domains]


def _iterate_shard_readers(shard: StoragePath, column: str) -> Iterator[Reader]:
    for batch in _open_shard(shard).iter_batches(batch_size=64, columns=[column]):
        for value in batch.column(0).to_pylist():
            image = value if isinstance(value, dict) else {"bytes": value}
            if image["bytes"] is None and image.get("path"):
                yield (shard.parent / image["path"]).read
            else:
                yield partial(bytes, image["bytes"] or b"")

"""Parsing of a DOMAIN argument, `[NAME=]PATH[::KEY=VALUE]...`, and dispatch to its reader."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import PurePosixPath

from raysfda.data.directories import list_data_files, read_directory
from raysfda.data.image_paths import make_path_listing
from raysfda.data.labels import apply_label_options
from raysfda.data.listing import Listing, has_image_suffix, make_pixel_format
from raysfda.data.lists import parse_list
from raysfda.data.options import OPTION_SEPARATOR, DomainOptions, parse_options, split_options
from raysfda.data.parquet import has_embedded_images, is_predictions_file, read_parquet
from raysfda.data.splits import select_shards
from raysfda.data.text_tables import parse_csv, parse_json_lines
from raysfda.data.webdataset import has_labeled_samples, read_webdataset
from raysfda.errors import InputError, format_names
from raysfda.storage import StoragePath

PathLike = str | os.PathLike[str]

_TABLE_PARSERS = {
    ".csv": parse_csv,
    ".tsv": parse_csv,
    ".jsonl": parse_json_lines,
    ".ndjson": parse_json_lines,
}
_UNSUPPORTED_SUFFIXES = (".xlsx", ".xls", ".ods", ".json", ".zip", ".gz", ".tgz")


def parse_domain(domain: PathLike) -> tuple[str, StoragePath]:
    """Return a domain's name and location. The default name is the directory's, or the file's stem."""
    text, _ = split_options(os.fspath(domain))
    name, separator, path = text.partition("=")
    if not (separator and name) or "://" in name or os.path.exists(os.path.expanduser(text)):
        name = ""
        path = text
    if not path.strip():
        raise InputError(f"The domain {text!r} has no path.")
    location = StoragePath.parse(path)
    if not name:
        name = PurePosixPath(location.name).stem if location.is_file() else location.name
    return name, location


def format_absolute_domain(domain: PathLike) -> str:
    """Return an equivalent DOMAIN argument that does not depend on the working directory."""
    name, location = parse_domain(domain)
    _, values = split_options(os.fspath(domain))
    if "classes" in values:
        values["classes"] = str(StoragePath.parse(values["classes"]))
    options = (f"{key}={value}" for key, value in values.items())
    return OPTION_SEPARATOR.join([f"{name}={location}", *options])


def read_domain(domain: PathLike, data_root: PathLike | None = None) -> Listing:
    """List a domain's images and labels.

    Args:
        domain: `[NAME=]PATH[::KEY=VALUE]...`; see docs/inputs.md.
        data_root: The directory that the paths in a list or table start from.
    """
    name, location = parse_domain(domain)
    options = parse_options(split_options(os.fspath(domain))[1])
    root = None if data_root is None else StoragePath.parse(data_root)
    if root and not root.is_directory():
        raise InputError(f"--data-root {root} is not a directory.")
    if location.is_directory():
        listing = _read_directory_domain(name, location, options, root)
    elif location.is_file():
        listing = _read_file_domain(name, location, options, root)
    else:
        raise InputError(f"{location} does not exist.")
    if not listing.paths:
        raise InputError(f"{location} has no images.")
    return _apply_options(listing, options)


def check_unique_names(names: Sequence[str]) -> None:
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"More than one domain is called {format_names(duplicates)}. Rename one with NAME=PATH.")


def read_domains(domains: Sequence[PathLike], data_root: PathLike | None = None) -> list[Listing]:
    """Call `read_domain` on each domain, and check that their names differ."""
    listings = [read_domain(domain, data_root) for domain in domains]
    check_unique_names([listing.name for listing in listings])
    return listings


def _read_file_domain(name: str, file: StoragePath, options: DomainOptions, data_root: StoragePath | None) -> Listing:
    suffix = PurePosixPath(file.name).suffix.lower()
    if suffix == ".parquet":
        return read_parquet(name, [file], options, data_root)
    if suffix == ".tar":
        return read_webdataset(name, [file], options)
    if has_image_suffix(file.name):
        return Listing(name, [file.name], [None], lambda: iter([file.read]), list_input_files=lambda: [file])
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise InputError(f"{file}: {suffix} files are not supported. Extract it, or save it as CSV.")
    parse_table = _TABLE_PARSERS.get(suffix, parse_list)
    return make_path_listing(name, parse_table(file, options), options, data_root)


def _read_directory_domain(
    name: str, root: StoragePath, options: DomainOptions, data_root: StoragePath | None
) -> Listing:
    file_paths = list_data_files(root)
    paths_by_format = {
        "images": list(filter(has_image_suffix, file_paths)),
        "parquet": [path for path in file_paths if path.lower().endswith(".parquet")],
        "webdataset": [path for path in file_paths if path.lower().endswith(".tar")],
    }
    data_format = options.format or _detect_format(root, paths_by_format)
    paths = paths_by_format[data_format]
    if not paths:
        raise InputError(f"{root} has no images" + (f" in format {data_format}." if options.format else "."))
    if data_format == "images":
        return read_directory(name, root, file_paths, options)
    if data_format == "parquet":
        paths = [path for path in paths if not is_predictions_file(root / path)] or paths
    shards, options = select_shards(root, paths, options)
    if data_format == "parquet":
        return read_parquet(name, shards, options, data_root)
    return read_webdataset(name, shards, options)


def _detect_format(root: StoragePath, paths_by_format: dict[str, list[str]]) -> str:
    """Return the one format in which the directory holds image data."""
    formats = [data_format for data_format, paths in paths_by_format.items() if paths]
    if len(formats) > 1:
        # A table of paths, or the archive that the images came from, is not a second data set.
        probes: dict[str, Callable[[StoragePath], bool]] = {
            "images": lambda _: True,
            "parquet": has_embedded_images,
            "webdataset": has_labeled_samples,
        }
        formats = [
            data_format
            for data_format in formats
            if any(probes[data_format](root / path) for path in paths_by_format[data_format])
        ] or formats
    if len(formats) > 1:
        readings = (f"::format={name} for files such as {paths_by_format[name][0]}" for name in formats)
        raise InputError(f"{root} has images in several formats. Append to the path {', or '.join(readings)}.")
    return formats[0] if formats else "images"


def _apply_options(listing: Listing, options: DomainOptions) -> Listing:
    labels, label_info = apply_label_options((listing.labels, listing.label_info), options)
    return replace(
        listing,
        labels=labels,
        label_info=label_info,
        list_input_files=lambda: chain(filter(None, [options.classes]), listing.list_input_files()),
        pixel_format=make_pixel_format(listing.readers, options.range, ignore_alpha=options.alpha == "ignore"),
    )

"""`--pool`: several domains as one target."""

from collections.abc import Iterator, Sequence
from itertools import chain

from raysfda.config.options import PathLike
from raysfda.data.domains import parse_domain, read_domain
from raysfda.data.listing import MAX_IMAGES, LabelInfo, Listing, Reader, make_pixel_format
from raysfda.errors import InputError


def read_pooled_domain(name: str, domains: Sequence[PathLike], data_root: PathLike | None) -> Listing:
    """Return the images of all `domains` as one listing. Each path starts with its domain's location."""
    listings = [read_domain(domain, data_root) for domain in domains]
    locations = [parse_domain(domain)[1] for domain in domains]
    if sum(len(listing.paths) for listing in listings) > MAX_IMAGES:
        raise InputError(f"--pool {name} has more than {MAX_IMAGES:,} images, the limit for a domain. Use a subset.")
    formats = [listing.pixel_format for listing in listings if listing.pixel_format]
    pixel_options = {(pixel_format.value_range, pixel_format.ignore_alpha) for pixel_format in formats}
    if len(pixel_options) > 1:
        raise InputError(f"The domains of --pool {name} must have the same range and alpha options.")

    def iterate_readers() -> Iterator[Reader]:
        return chain.from_iterable(listing.readers() for listing in listings)

    infos = [listing.label_info for listing in listings]
    return Listing(
        name=name,
        paths=[
            f"{location}/{path}"
            for location, listing in zip(locations, listings, strict=True)
            for path in listing.paths
        ],
        labels=[label for listing in listings for label in listing.labels],
        readers=iterate_readers,
        label_info=LabelInfo(
            ambiguity=" ".join(dict.fromkeys(info.ambiguity for info in infos if info.ambiguity)),
            is_case_sensitive=any(info.is_case_sensitive for info in infos),
            is_numbering_unknown=any(info.is_numbering_unknown for info in infos),
            allows_parent_directory=any(info.allows_parent_directory for info in infos),
        ),
        list_input_files=lambda: chain.from_iterable(listing.list_input_files() for listing in listings),
        pixel_format=make_pixel_format(iterate_readers, *pixel_options.pop()),
    )

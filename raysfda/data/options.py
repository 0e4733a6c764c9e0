"""The options that follow the path in a DOMAIN argument: `PATH::KEY=VALUE::KEY=VALUE`."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from raysfda.data.pixels import ValueRange, parse_value_range
from raysfda.errors import InputError, make_unknown_name_error
from raysfda.storage import StoragePath

OPTION_SEPARATOR = "::"


@dataclass(frozen=True)
class DomainOptions:
    """Choices among the readings of a domain. None selects the default; see docs/inputs.md."""

    format: str | None = None
    split: str | None = None
    image: str | None = None
    label: str | None = None
    level: int | None = None
    classes: StoragePath | None = None
    offset: int | None = None
    case: str | None = None
    range: ValueRange | None = None
    alpha: str | None = None


def _parse_choice(choices: tuple[str, ...], text: str) -> str:
    if text not in choices:
        raise ValueError(f"expected one of {', '.join(choices)}")
    return text


def _parse_integer(text: str) -> int:
    if not re.fullmatch(r"[+-]?\d+", text):
        raise ValueError("expected an integer")
    return int(text)


def _parse_level(text: str) -> int:
    if _parse_integer(text) == 0:
        raise ValueError("1 is the first directory of a path and -1 the last")
    return int(text)


_PARSERS: dict[str, Callable[[str], Any]] = {
    "format": partial(_parse_choice, ("images", "parquet", "webdataset")),
    "split": str,
    "image": str,
    "label": str,
    "level": _parse_level,
    "classes": StoragePath.parse,
    "offset": _parse_integer,
    "case": partial(_parse_choice, ("match", "ignore")),
    "range": parse_value_range,
    "alpha": partial(_parse_choice, ("composite", "ignore")),
}


def split_options(text: str) -> tuple[str, dict[str, str]]:
    """Return `text` without its trailing options, and their unparsed values by key."""
    values: dict[str, str] = {}
    while not os.path.exists(os.path.expanduser(text)):
        head, separator, option = text.rpartition(OPTION_SEPARATOR)
        match = re.fullmatch(r"(\w+)=(.*)", option)
        if not (separator and match):
            break
        if match[1] in values or not match[2]:
            raise InputError(f"The domain option {match[1]!r} needs exactly one value in {text!r}.")
        values = {match[1]: match[2]} | values
        text = head
    return text, values


def parse_options(values: dict[str, str]) -> DomainOptions:
    parsed = {}
    for key, text in values.items():
        if key not in _PARSERS:
            raise make_unknown_name_error("domain option", key, _PARSERS)
        try:
            parsed[key] = _PARSERS[key](text)
        except ValueError as error:
            raise InputError(f"Invalid domain option ::{key}={text}: {error}.") from None
    if "label" in parsed and "level" in parsed:
        raise InputError("The domain options ::label and ::level both choose the labels. Use one.")
    return DomainOptions(**parsed)

"""Lookup of methods and scores, including those that users define."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from raysfda.errors import InputError, make_unknown_name_error


def resolve_extension(kind: str, name: str, built_ins: Mapping[str, Any]) -> Any:
    """Return `built_ins[name]`, or import `name` if it has the form `package.module:Name`."""
    if name in built_ins:
        return built_ins[name]
    if ":" not in name:
        raise make_unknown_name_error(kind, name, built_ins)
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot import the {kind} {name!r}: {error}. Install it, or set PYTHONPATH.") from error

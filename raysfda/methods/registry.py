"""Lookup of methods by name or import path."""

from raysfda.errors import InputError
from raysfda.extensions import resolve_extension
from raysfda.methods.aad import Aad
from raysfda.methods.base import Method
from raysfda.methods.conmix import Conmix
from raysfda.methods.guided import Guided
from raysfda.methods.nrc import Nrc
from raysfda.methods.shot import Shot
from raysfda.methods.sticker import Sticker
from raysfda.methods.supervised import Supervised

METHODS: dict[str, type[Method]] = {
    "conmix": Conmix,
    "sticker": Sticker,
    "guided": Guided,
    "shot": Shot,
    "nrc": Nrc,
    "aad": Aad,
}


def find_method(name: str) -> type[Method]:
    """Return the method class for a key of `METHODS` or a `module:Class` import path."""
    method = resolve_extension("method", name, METHODS)
    if not (isinstance(method, type) and issubclass(method, Method)):
        raise InputError(f"The method {name!r} is not a subclass of raysfda.methods.base.Method.")
    return method


def get_source_phases(method: type[Method]) -> tuple[type[Method], ...]:
    """Return the methods that train the source model of `method`, in order."""
    return method.source_phases or (Supervised,)

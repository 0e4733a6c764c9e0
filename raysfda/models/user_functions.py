"""Consent to call the function that builds a user's network.

A manifest names the function, so without consent a downloaded model directory could run any importable code.
"""

import os
from pathlib import Path

from raysfda.errors import InputError
from raysfda.extensions import resolve_extension
from raysfda.naming import compute_digest
from raysfda.storage import get_cache_directory

TRUST_VARIABLE = "RAYSFDA_TRUSTED_FUNCTIONS"


def _get_record_path(import_path: str) -> Path:
    return get_cache_directory() / "trusted-functions" / compute_digest(import_path)


def trust_function(import_path: str) -> None:
    """Record that the user named `import_path` on this machine."""
    record_path = _get_record_path(import_path)
    record_path.parent.mkdir(exist_ok=True)
    record_path.touch()


def check_function(import_path: str) -> None:
    """Raise InputError unless `import_path` is trusted and can be imported."""
    if import_path not in os.environ.get(TRUST_VARIABLE, "").split(",") and not _get_record_path(import_path).exists():
        raise InputError(
            f"This model is built by calling {import_path}, and it was not imported on this machine. "
            f"If you trust that code, set {TRUST_VARIABLE}={import_path}."
        )
    resolve_extension("function", import_path, {})

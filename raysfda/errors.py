"""Errors whose messages are written for users."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Invalid input or options. The command prints the message and exits with status 2."""


class RunError(RuntimeError):
    """A failure on valid input. The command prints the message and exits with status 1."""


def make_unknown_name_error(kind: str, name: str, known_names: Iterable[str]) -> InputError:
    """Return an error that suggests the closest of `known_names`, or lists them all."""
    known_names = sorted(known_names)
    matches = difflib.get_close_matches(name, known_names, n=1)
    hint = f"Did you mean {matches[0]!r}?" if matches else f"Choose from: {', '.join(known_names)}."
    return InputError(f"Unknown {kind} {name!r}. {hint}")


def format_names(names: Iterable[object], max_count: int = 5) -> str:
    """Join the first `max_count` names for a message, and count the rest."""
    quoted_names = [repr(name) for name in names]
    omitted_count = len(quoted_names) - max_count
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(quoted_names[:max_count]) + suffix

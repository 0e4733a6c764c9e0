"""Comparison of class names, and the files that list them."""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from raysfda.errors import InputError
from raysfda.storage import StoragePath

# A separator between digits (1_12, 11_2) or at either end (A-, -1) is significant.
_INSIGNIFICANT_SEPARATOR = re.compile(r"(?<=[^\d\s_-])[\s_-]+(?=[^\s_-])|(?<=\d)[\s_-]+(?=[^\d\s_-])")
_NUMBERED_LINE = re.compile(r"(\d+)[.)]?[\s,;:]+(.+)")


def normalize_separators(name: str) -> str:
    """Return a key that is equal for `Alarm_Clock` and `AlarmClock`, and for `007` and `7`."""
    text = unicodedata.normalize("NFKC", name).strip()
    if text.isdecimal():
        return str(int(text))
    return _INSIGNIFICANT_SEPARATOR.sub("", text).replace("_", " ")


def normalize_class_name(name: str) -> str:
    """Return a key that ignores case as well as separators."""
    return normalize_separators(name).casefold()


def find_case_variants(labels: Iterable[str | None]) -> list[list[str]]:
    """Return each group of `labels` that differ by case, with one sorted name for each spelling."""
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for name in sorted({label for label in labels if label}):
        groups[normalize_class_name(name)].setdefault(normalize_separators(name), name)
    return [list(spellings.values()) for spellings in groups.values() if len(spellings) > 1]


def make_class_names_unique(names: Sequence[str]) -> list[str]:
    """Append the index to each repeated name: ImageNet has `crane (134)` and `crane (517)`."""
    counts = Counter(names)
    return [f"{name} ({index})" if counts[name] > 1 else name for index, name in enumerate(names)]


def read_class_file(file: StoragePath) -> tuple[list[str], int | None]:
    """Return the class names in order, and the first one's number if the file states numbers.

    A text file has one name on each line, optionally after its number. A JSON file has a list, or
    a map between names and numbers. Numbers are consecutive and start at 0 or 1.
    """
    text = file.read_text()
    if file.name.lower().endswith(".json"):
        return _parse_json(text, file)
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    matches = [match for line in lines if (match := _NUMBERED_LINE.fullmatch(line))]
    names_by_number = {int(match[1]): match[2] for match in matches}
    # `1 euro` and `2 euro` are names.
    if len(names_by_number) < len(lines) or len(set(names_by_number.values())) < 2:
        return lines, None
    if not _is_consecutive(names_by_number):
        raise InputError(
            f"{file}: every line starts with a number, but the numbers are not consecutive from 0 "
            "or 1. Renumber the lines, or use a JSON list if the numbers are part of the names."
        )
    return _sort_by_number(names_by_number)


def _is_consecutive(names_by_number: dict[int, str]) -> bool:
    numbers = sorted(names_by_number)
    return any(numbers == list(range(first, first + len(numbers))) for first in (0, 1))


def _sort_by_number(names_by_number: dict[int, str]) -> tuple[list[str], int]:
    return [names_by_number[number] for number in sorted(names_by_number)], min(names_by_number)


def _parse_json(text: str, file: StoragePath) -> tuple[list[str], int | None]:
    error = InputError(f"{file} must hold a list of class names, or a map between names and 0, 1, 2, ...")
    try:
        content = json.loads(text)
        first_number = None
        if isinstance(content, dict) and content:
            if all(isinstance(value, int) for value in content.values()):
                names_by_number = {number: name for name, number in content.items()}
            else:
                names_by_number = {int(number): name for number, name in content.items()}
            if len(names_by_number) < len(content) or not _is_consecutive(names_by_number):
                raise error
            content, first_number = _sort_by_number(names_by_number)
    except ValueError:
        raise error from None
    if not (isinstance(content, list) and all(isinstance(name, str | int) for name in content)):
        raise error
    return [str(name).strip() for name in content], first_number

"""Parser for list files: one image path on each line, optionally followed by a label."""

import io
import re
from collections.abc import Sequence

from raysfda.data.listing import IMAGE_SUFFIXES, check_image_count
from raysfda.data.options import DomainOptions
from raysfda.data.tables import Table, format_cell
from raysfda.errors import InputError
from raysfda.storage import StoragePath

_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
_LINE = re.compile(rf"""["']?(?P<path>.+(?:{_SUFFIX}))["']?(?:[\s,;]+(?P<rest>\S.*)?)?""", re.IGNORECASE)
_LINE_WITHOUT_SUFFIX = re.compile(r"(?P<path>[^\s,;]+)(?:[\s,;]+(?P<rest>\S.*))?")
_NUMBER = r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?"
_SEPARATOR = r"[\s,;]+"
# A name may end in one integer, as `Boeing 737` does.
_NAME_AND_NUMBERS = re.compile(rf"(.*?\S)(?:(?:{_SEPARATOR}{_NUMBER}){{2,}}|{_SEPARATOR}\d+\.\d+)")
_NUMBER_AND_MORE = re.compile(rf"{_NUMBER}{_SEPARATOR}\S.*")
_BOX_COLUMN_COUNT = 4
_FIRST_COLUMN_NUMBER = 2  # The path is column 1.


def parse_list(file: StoragePath, options: DomainOptions) -> Table:
    """Return a table with a `label` column, or with columns named 2, 3, ... if it is ambiguous."""
    text = file.read_text()
    has_suffixes = re.search(_SUFFIX, text, re.IGNORECASE)
    pattern = _LINE if has_suffixes else _LINE_WITHOUT_SUFFIX
    paths = []
    remainders = []
    for line_number, raw_line in enumerate(io.StringIO(text, newline=None), start=1):
        line = raw_line.strip()
        match = pattern.fullmatch(line)
        is_comment = re.match(r"#\s", line) or (line.startswith("#") and not _LINE.fullmatch(line))
        if not line or is_comment:
            continue
        if not match:
            raise InputError(
                f"{file}, line {line_number}: expected an image path and an optional label, got {line[:80]!r}."
            )
        paths.append(match["path"])
        remainders.append((match["rest"] or "").rstrip(",; \t"))
        check_image_count(len(paths), file)
    rows = _split_columns(remainders, options)
    table = Table(file)
    for path, cells in zip(paths, rows, strict=True):
        numbered_cells = enumerate(cells, start=_FIRST_COLUMN_NUMBER)
        table.append_row(path, ((str(number), format_cell(cell)) for number, cell in numbered_cells))
    if options.label is None and table.columns and _is_first_column_label(table):
        table.columns = {"label": table.columns[str(_FIRST_COLUMN_NUMBER)]}
    return table


def _split_columns(remainders: Sequence[str], options: DomainOptions) -> list[list[str]]:
    """Split the text after each path. A label may contain spaces, so all lines must agree."""
    stated = set(filter(None, remainders))
    if any("\t" in text for text in stated):
        return [text.split("\t") for text in remainders]
    has_leading_numbers = all(re.fullmatch(_NUMBER, text) or _NUMBER_AND_MORE.fullmatch(text) for text in stated)
    if has_leading_numbers or options.label:
        return [re.split(_SEPARATOR, text) for text in remainders]
    if all(_NAME_AND_NUMBERS.fullmatch(text) for text in stated):
        return [[_remove_trailing_numbers(text)] for text in remainders]
    return [[text] for text in remainders]


def _remove_trailing_numbers(text: str) -> str:
    # Trying a box first keeps the number in `Boeing 737 0 0 64 48`.
    match = re.fullmatch(rf"(.*\S)(?:{_SEPARATOR}{_NUMBER}){{{_BOX_COLUMN_COUNT}}}", text)
    match = match or _NAME_AND_NUMBERS.fullmatch(text)
    return match[1].rstrip(",;") if match else text


def _is_first_column_label(table: Table) -> bool:
    """Return whether the columns are a label alone, or a label and then a bounding box."""
    first, *others = (set(filter(None, values)) for values in table.columns.values())
    if not all(re.fullmatch(_NUMBER, value) for values in others for value in values):
        return False
    if not others or not all(re.fullmatch(_NUMBER, value) for value in first):
        return True
    # `x1 y1 x2 y2 label` has the same shape, but its last column has the fewest values.
    return len(others) == _BOX_COLUMN_COUNT and not 1 < len(others[-1]) <= len(first)

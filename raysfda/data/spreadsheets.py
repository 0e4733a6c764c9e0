"""Protection against CSV formula injection: a leading apostrophe makes a cell plain text."""

import re

_FORMULA_PREFIX = re.compile(r"\s*[=+\-@]|[\t\r\n]")


def escape_csv_formula(text: str) -> str:
    return f"'{text}" if _FORMULA_PREFIX.match(text) else text


def unescape_csv_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA_PREFIX.match(cell, 1) else cell

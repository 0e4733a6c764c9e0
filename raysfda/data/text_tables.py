"""Parsers for CSV and JSON Lines files."""

import csv
import io
import json
from collections.abc import Iterator
from itertools import islice

from raysfda.data.listing import check_image_count
from raysfda.data.options import DomainOptions
from raysfda.data.spreadsheets import unescape_csv_formula
from raysfda.data.tables import Table, find_path_column, format_cell, select_relevant_columns
from raysfda.errors import InputError
from raysfda.storage import StoragePath

_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 50


class MissingPathColumnError(InputError):
    """A table has no column of image paths."""


def parse_csv(file: StoragePath, options: DomainOptions) -> Table:
    table = Table(file)
    try:
        header, path_column, records = _find_header(file, options)
        path_index = header.index(path_column)
        other_columns = [column for column in header if column != path_column]
        relevant_columns = select_relevant_columns(other_columns, options)
        column_indices = {column: header.index(column) for column in relevant_columns}
        for record in records:
            cells = [unescape_csv_formula(cell.strip()) for cell in record]
            if not any(cells) or cells == header:
                continue
            cells += [""] * (len(header) - len(cells))
            if not cells[path_index] or any(cells[len(header) :]):
                raise InputError(f"{file}: the row {record} has no path, or more cells than the header {header}.")
            values = ((column, format_cell(cells[index])) for column, index in column_indices.items())
            table.append_row(cells[path_index], values)
            check_image_count(len(table.paths), file)
    except csv.Error as error:
        raise InputError(f"{file} is not a valid CSV file: {error}") from error
    return table


def parse_json_lines(file: StoragePath, options: DomainOptions) -> Table:
    table = Table(file)
    columns_by_fields: dict[tuple[str, ...], tuple[str, list[str]]] = {}
    for line_number, line in enumerate(io.StringIO(file.read_text(), newline=None), start=1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except ValueError as error:
            raise InputError(f"{file}, line {line_number}: invalid JSON: {error}") from error
        fields = tuple(record) if isinstance(record, dict) else ()
        if fields not in columns_by_fields:
            path_field = find_path_column(fields, options)
            if path_field is None:
                raise _make_missing_path_error(f"{file}, line {line_number},", options)
            other_fields = [field for field in fields if field != path_field]
            columns_by_fields[fields] = (path_field, select_relevant_columns(other_fields, options))
        path_field, columns = columns_by_fields[fields]
        path = record[path_field]
        if not isinstance(path, str | int) or path == "":
            raise InputError(f"{file}, line {line_number}: {path_field!r} must be a path, got {path!r}.")
        table.append_row(str(path).strip(), ((column, format_cell(record[column])) for column in columns))
        check_image_count(len(table.paths), file)
    return table


def _find_header(file: StoragePath, options: DomainOptions) -> tuple[list[str], str, Iterator[list[str]]]:
    """Return the first row that has a path column, that column, and the remaining rows.

    The delimiter is the one that gives this row the most cells.
    """
    data = file.read_text().encode()  # A StringIO would take four bytes for each character.
    candidates = []
    for delimiter in _DELIMITERS:
        lines = io.TextIOWrapper(io.BytesIO(data), "utf-8")
        records = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        for record in islice(records, _MAX_TITLE_ROWS):
            header = [unescape_csv_formula(cell.strip()) for cell in record]
            if path_column := find_path_column(header, options):
                candidates.append((header, path_column, records))
                break
    if not candidates:
        raise _make_missing_path_error(str(file), options)
    return max(candidates, key=lambda candidate: len(candidate[0]))


def _make_missing_path_error(subject: str, options: DomainOptions) -> MissingPathColumnError:
    if options.image:
        return MissingPathColumnError(f"{subject} has no column {options.image!r}.")
    return MissingPathColumnError(
        f"{subject} has no path column. Name that column 'path', or append ::image=COLUMN to the path."
    )

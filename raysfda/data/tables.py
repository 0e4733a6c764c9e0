"""Selection of the path, label and split columns of a table in any file format."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

from raysfda.data.labels import (
    Labeling,
    get_level_labels,
    infer_parent_labels,
    is_one_to_one,
    parse_integer,
    resolve_stated_labels,
)
from raysfda.data.listing import LabelInfo, Labels
from raysfda.data.options import DomainOptions
from raysfda.data.splits import get_directory_splits, select_splits
from raysfda.errors import InputError, format_names, make_unknown_name_error
from raysfda.storage import StoragePath

# In order of precedence, without case or punctuation.
PATH_COLUMNS = (
    *("path", "filepath", "imagepath", "imgpath", "filename", "file", "imagefile", "image", "img"),
    *("imagename", "imageid", "imgid", "id"),
)
LABEL_COLUMNS = ("classname", "labelname", "label", "labels", "class", "category", "cls")
SPLIT_COLUMNS = ("split",)
DOMAIN_COLUMNS = ("domain",)
NO_LABEL_COLUMN = "none"
MULTIPLE_VALUES = "\0multiple values"

_METADATA_COLUMN = re.compile(
    r"|unnamed\d*|index|idx|split|domain|(image|img)?(width|height|size)|confidence|score|url"
    r"|text|caption|notes?|comments?|date|time(stamp)?|[xy](\d|min|max)?|bbox"
)
_MISSING_VALUES = frozenset(
    ("", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A", "#DIV/0!", "#REF!", "#VALUE!"),
)
_BOOLEAN_VALUES = {"false": 0, "true": 1}
_MIN_ROWS_FOR_IDENTIFIER = 50


@dataclass
class Table:
    """One row for each image.

    Args:
        location: The file or directory, for error messages.
        paths: Each row's image path.
        columns: The other columns as text, with None for a missing value.
        class_columns: The columns whose values are names from a declared list of classes.
    """

    location: StoragePath
    paths: list[str] = field(default_factory=list)
    columns: dict[str, Labels] = field(default_factory=dict)
    class_columns: set[str] = field(default_factory=set)

    def append_row(self, path: str, cells: Iterable[tuple[str, str | None]]) -> None:
        for column, value in cells:
            if column not in self.columns:
                self.columns[column] = [None] * len(self.paths)
            self.columns[column].append(value)
        self.paths.append(path)
        for values in self.columns.values():
            if len(values) < len(self.paths):
                values.append(None)

    def filter_rows(self, mask: Sequence[bool]) -> "Table":
        columns = {name: list(compress(values, mask)) for name, values in self.columns.items()}
        return replace(self, paths=list(compress(self.paths, mask)), columns=columns)


def format_cell(value: object) -> str | None:
    """Convert a cell of any type to text, or to None if it is missing."""
    if isinstance(value, list):
        return MULTIPLE_VALUES if len(value) > 1 else format_cell(next(iter(value), None))
    if isinstance(value, dict):
        return MULTIPLE_VALUES
    text = "" if value is None else str(value).strip()
    return None if text in _MISSING_VALUES else text


def find_column(header: Iterable[str], known_names: Sequence[str]) -> str | None:
    """Return the column that has the earliest of `known_names`, ignoring case and punctuation."""
    keys = [(_normalize_column_name(column), column) for column in header]
    for name in known_names:
        columns = [column for key, column in keys if key == name]
        if len(columns) > 1:
            raise InputError(f"The columns {format_names(columns)} have one name. Rename one.")
        if columns:
            return columns[0]
    return None


def find_path_column(header: Collection[str], options: DomainOptions) -> str | None:
    if options.image:
        return options.image if options.image in header else None
    return find_column(header, PATH_COLUMNS)


def select_relevant_columns(header: Sequence[str], options: DomainOptions) -> list[str]:
    """Return the columns that can affect the labels or the rows, so that no other is loaded."""
    label_column = options.label if options.label in header else find_column(header, LABEL_COLUMNS)
    if label_column is None or options.label not in (None, label_column):
        return list(header)
    others = (find_column(header, names) for names in (SPLIT_COLUMNS, DOMAIN_COLUMNS))
    return list(dict.fromkeys([label_column, *filter(None, others)]))


def select_split_rows(table: Table, options: DomainOptions) -> tuple[list[bool], str]:
    """Return a mask of the rows in `options.split`, and any ambiguity about the splits."""
    if column := find_column(table.columns, SPLIT_COLUMNS):
        return select_splits(table.columns[column], options, table.location)
    if options.split is None:  # The author chose these rows, whichever directories they are in.
        return [True] * len(table.paths), ""
    return select_splits(get_directory_splits(table.paths), options, table.location)


def read_table_labels(
    table: Table,
    options: DomainOptions,
    infer_labels: Callable[[Sequence[str]], Labeling] = infer_parent_labels,
) -> Labeling:
    """Return each row's label.

    Args:
        table: The rows.
        options: The domain's options.
        infer_labels: Derives labels from the paths. It is used if no column states any.
    """
    if options.level:
        return get_level_labels(table.paths, options.level)
    if options.label in table.columns:
        return _read_label_column(table, str(options.label), options)
    if options.label == NO_LABEL_COLUMN:
        return [None] * len(table.paths), LabelInfo()
    if options.label:
        raise make_unknown_name_error("::label column", options.label, [*table.columns, NO_LABEL_COLUMN])
    if column := find_column(table.columns, LABEL_COLUMNS):
        has_labels = any(table.columns[column])
        return _read_label_column(table, column, options) if has_labels else infer_labels(table.paths)
    return _infer_label_column(table, options, infer_labels(table.paths))


def _normalize_column_name(column: str) -> str:
    return re.sub(r"[\W_]", "", column).lower()


def _make_ambiguous_labeling(table: Table, ambiguity: str) -> Labeling:
    return [None] * len(table.paths), LabelInfo(ambiguity)


def _read_label_column(table: Table, column: str, options: DomainOptions) -> Labeling:
    values = table.columns[column]
    if MULTIPLE_VALUES in values:
        path = table.paths[values.index(MULTIPLE_VALUES)]
        ambiguity = f"Column {column!r} has several values for {path!r}; an image needs one label."
        return _make_ambiguous_labeling(table, ambiguity)
    labels, info = resolve_stated_labels(table.paths, values, options)
    if column in table.class_columns:
        info = replace(info, is_case_sensitive=True, is_numbering_unknown=False)
    return labels, info


def _infer_label_column(table: Table, options: DomainOptions, from_directories: Labeling) -> Labeling:
    """Handle a table in which no column has one of the LABEL_COLUMNS names."""
    candidates = [name for name, values in table.columns.items() if _may_hold_labels(name, values)]
    if not candidates:
        return from_directories
    declared = [name for name in candidates if name in table.class_columns]
    if len(declared) == 1:
        return _read_label_column(table, declared[0], options)
    if not declared and (one_hot := _read_one_hot_columns(table, candidates)):
        return one_hot
    directory_labels = from_directories[0]
    if len(candidates) == 1:
        is_only_reading = not any(directory_labels) and sum(map(any, table.columns.values())) == 1
        if is_only_reading or is_one_to_one(table.columns[candidates[0]], directory_labels):
            return _read_label_column(table, candidates[0], options)
    candidates = declared or candidates
    alternative = "::level=-1 to use the directories" if any(directory_labels) else "::label=none"
    return _make_ambiguous_labeling(
        table,
        f"The labels could be in column {format_names(candidates, 10)}. Append "
        f"::label={candidates[0]} to the path to choose a column, or {alternative}.",
    )


def _may_hold_labels(column: str, values: Labels) -> bool:
    key = _normalize_column_name(column)
    if key in PATH_COLUMNS or _METADATA_COLUMN.fullmatch(key) or not any(values):
        return False
    is_identifier = len(values) >= _MIN_ROWS_FOR_IDENTIFIER and len(set(values)) == len(values)
    return not is_identifier


def _parse_flags(values: Labels) -> list[bool] | None:
    """Return a column of 0 and 1 as booleans, or None if it has other values or none."""
    numbers = {value: _BOOLEAN_VALUES.get(value.lower(), parse_integer(value)) for value in set(filter(None, values))}
    if not numbers or not set(numbers.values()) <= {0, 1}:
        return None
    return [value is not None and numbers[value] == 1 for value in values]


def _read_one_hot_columns(table: Table, candidates: Sequence[str]) -> Labeling | None:
    """Return the labels of a table with one 0-or-1 column for each class, or None."""
    flags_by_column = {name: flags for name, values in table.columns.items() if (flags := _parse_flags(values))}
    if len(flags_by_column) < 2:
        return None
    labels: Labels = [None] * len(table.paths)
    for column, flags in flags_by_column.items():
        for row_index in compress(range(len(labels)), flags):
            if labels[row_index] is not None:
                return _make_ambiguous_labeling(
                    table,
                    f"{table.paths[row_index]!r} has 1 in both {labels[row_index]!r} and {column!r}, "
                    "so the columns are not one-hot. Append ::label=COLUMN to the path to choose one.",
                )
            labels[row_index] = column
    # Rows without a 1 suggest independent flags, such as is_blurry, or a class column with a typo.
    has_other_candidates = not flags_by_column.keys() >= set(candidates)
    max_unlabeled_count = 0 if has_other_candidates else len(labels) // 2
    if labels.count(None) > max_unlabeled_count:
        return None
    return labels, LabelInfo(is_case_sensitive=True)

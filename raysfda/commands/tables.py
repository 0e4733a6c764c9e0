"""Accuracy tables: one column for each task, with the mean ± standard deviation over seeds."""

import re
from collections.abc import Iterable

import pandas as pd

from raysfda.data.spreadsheets import escape_csv_formula
from raysfda.storage import StoragePath


def summarize_runs(runs: pd.DataFrame) -> pd.DataFrame:
    """Aggregate accuracies over seeds, and add a `mean` column over tasks.

    Args:
        runs: Has the columns `task`, `seed`, `row` (the table row's name) and `accuracy`.
            Tasks and rows keep their order of first appearance.
    """
    by_seed = runs.pivot(index=["row", "seed"], columns="task", values="accuracy")
    by_seed = by_seed[runs["task"].unique()]
    by_seed["mean"] = by_seed.mean(axis=1, skipna=False)
    table = by_seed.groupby("row").agg(_format_mean_and_std)
    return table.loc[runs["row"].unique()].rename_axis(index=None, columns=None)


def _format_mean_and_std(values: pd.Series) -> str:
    return f"{values.mean():.1f}" + (f" ± {values.std():.1f}" if len(values) > 1 else "")


def format_markdown_table(table: pd.DataFrame) -> str:
    rows = [["", *table.columns], ["---"] * (table.shape[1] + 1), *table.itertuples()]
    return "".join(map(_format_markdown_row, rows))


def _format_markdown_row(cells: Iterable[object]) -> str:
    escaped = [re.sub(r"([\\`*|<>\[\]])", r"\\\1", str(cell)) for cell in cells]
    return f"| {' | '.join(escaped)} |\n"


def write_tables(table: pd.DataFrame, directory: StoragePath, name: str) -> None:
    """Write `table` to NAME.md, NAME.csv and NAME.tex in `directory`."""
    contents = {
        "md": format_markdown_table(table),
        "csv": table.rename(columns=escape_csv_formula).to_csv(),
        "tex": table.to_latex(escape=True).replace("→", r"$\rightarrow$").replace("±", r"$\pm$"),
    }
    for extension, text in contents.items():
        (directory / f"{name}.{extension}").write(text.encode())

"""Prints docs/keys.md from the settings classes. `make keys` saves it, and a test checks that it is current."""

import json

from raysfda.config.schema import Config, get_config_class, iterate_fields
from raysfda.methods.registry import METHODS

INTRODUCTION = """# Keys

Set a key in a [recipe](recipes.md) or with `--set KEY=VALUE`. A recipe's own values replace these defaults.
`make keys` generates this page.
"""
TABLE_HEADER = "| Key | Default | Meaning |\n|---|---|---|\n"


def format_rows(settings):
    return [
        f"| `{key}` | {'' if field.is_required() else f'`{json.dumps(field.default)}`'} "
        f"| {' '.join(field.description.split())} |"
        for key, field in iterate_fields(settings)
    ]


def format_key_reference():
    common_rows = format_rows(Config)
    tables = {"All methods": common_rows}
    for name in METHODS:
        tables[name] = [row for row in format_rows(get_config_class(name)) if row not in common_rows]
    sections = [f"\n## {title}\n\n{TABLE_HEADER}" + "\n".join(rows) + "\n" for title, rows in tables.items()]
    return INTRODUCTION + "".join(sections)


if __name__ == "__main__":
    print(format_key_reference(), end="")

"""Dispatch from parsed arguments to the Python interface."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from raysfda import api
from raysfda.cli import formatting
from raysfda.data.listing import escape_surrogates
from raysfda.errors import InputError


@dataclass(frozen=True)
class Command:
    function: Callable[..., Any]
    format_result: Callable[[Any], str]
    get_exit_status: Callable[[Any], int] = lambda result: 0


_COMMANDS = {
    "tune": Command(api.tune, str),
    "run": Command(api.run, str),
    "train-source": Command(api.train_source, formatting.format_written_path),
    "import-model": Command(api.import_model, formatting.format_written_path),
    "predict": Command(api.predict_to_file, formatting.format_written_path),
    "evaluate": Command(api.evaluate, formatting.format_evaluation),
    "export": Command(api.export, formatting.format_written_path),
    "inspect": Command(api.inspect, formatting.format_inspection),
    "doctor": Command(api.doctor, formatting.format_diagnosis, lambda diagnosis: 0 if diagnosis["ok"] else 2),
    "cache": Command(api.cache, formatting.format_cache),
    "report": Command(api.report, formatting.format_written_path),
    "suitability": Command(api.suitability, formatting.format_suitability),
    "benchmark": Command(api.benchmark, lambda table: table.to_string()),
}


def _parse_assignments(option: str, assignments: list[str]) -> dict[str, Any]:
    from raysfda.config.recipe_files import parse_yaml

    overrides = {}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        if not separator:
            raise InputError(f"{option} takes KEY=VALUE, got {assignment!r}.")
        overrides[key.strip()] = parse_yaml(value, f"{option} {key}")
    return overrides


def _parse_channel_values(arguments: list[str]) -> list[str]:
    return " ".join(arguments).strip("[]()").replace(",", " ").split()


_ARGUMENT_PARSERS: dict[str, Callable[[list[str]], Any]] = {
    "set": partial(_parse_assignments, "--set"),
    "backbone_args": partial(_parse_assignments, "--backbone-arg"),
    "mean": _parse_channel_values,
    "std": _parse_channel_values,
}


def execute_command(arguments: dict[str, Any]) -> int:
    """Run the command in `arguments`, print its result, and return the exit status."""
    command = _COMMANDS[arguments.pop("command")]
    as_json = arguments.pop("json", False)
    for name in _ARGUMENT_PARSERS.keys() & arguments.keys():
        arguments[name] = _ARGUMENT_PARSERS[name](arguments[name])
    result = command.function(**arguments)
    print(json.dumps(result, indent=2) if as_json else escape_surrogates(command.format_result(result)))
    return command.get_exit_status(result)

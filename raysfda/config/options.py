"""The options of a run, declared once for the command line and the Python interface.

`raysfda --help` imports this module, so it uses the standard library only.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from raysfda.errors import InputError

PathLike = str | os.PathLike[str]
Domains = PathLike | Sequence[PathLike]

MODEL_HELP = "a raysfda, transformers or timm directory, its s3:// or gs:// URI, a Hub name, or a models:/ URI"
DOMAIN_HELP = "a directory, list, table or shard; NAME=PATH names it, and PATH::KEY=VALUE sets an option"
_SECONDS_PER_UNIT = {"d": 86400, "h": 3600, "m": 60, "min": 60, "s": 1, "": 1}


@dataclass(frozen=True)
class Flag:
    """The command-line form of a field of `Options`."""

    metavar: str
    help: str
    repeatable: bool = False
    type: type = str


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of `raysfda tune`. `set` maps dotted keys to values."""

    source: Annotated[
        Domains, Flag("DOMAIN", f"labelled source images: {DOMAIN_HELP}. Repeat for multi-source", repeatable=True)
    ] = ()
    source_model: Annotated[PathLike | None, Flag("MODEL", f"start from {MODEL_HELP}, with no source image")] = None
    target: Annotated[
        Domains, Flag("DOMAIN", "images to adapt to. Repeat for multi-target, which adds a student", repeatable=True)
    ] = ()
    pool: Annotated[str | None, Flag("NAME", "adapt to all --target domains as one target with this name")] = None
    unseen: Annotated[Domains, Flag("DOMAIN", "evaluated only, never adapted to", repeatable=True)] = ()
    validation: Annotated[
        Domains, Flag("DOMAIN", "labelled target images to select on; TARGET=PATH for several targets", repeatable=True)
    ] = ()
    test: Annotated[
        Domains, Flag("DOMAIN", "a target's separate test list; TARGET=PATH for several targets", repeatable=True)
    ] = ()
    data_root: Annotated[PathLike | None, Flag("DIR", "the base directory of the paths in lists and tables")] = None
    out: Annotated[
        PathLike | None, Flag("DIR_OR_URI", "the run directory (default: under runs/). The same command resumes it")
    ] = None
    trials: Annotated[int | None, Flag("N", "trials for each target; a larger number extends a run", type=int)] = None
    time_budget: Annotated[str | float | None, Flag("2h", "end each study after this time")] = None
    select_by: Annotated[str | None, Flag("NAME", "a label-free score, or oracle, which uses target labels")] = None
    workers: Annotated[int | None, Flag("N", "Ray Train workers for each stage or trial", type=int)] = None
    tracking_uri: Annotated[
        str | None, Flag("URI", "default: MLFLOW_TRACKING_URI, else mlflow.db in the parent directory of OUT")
    ] = None
    experiment: Annotated[str, Flag("NAME", "the MLflow experiment (default: raysfda)")] = "raysfda"
    register: Annotated[str | None, Flag("NAME", "add the delivered model as a version of this registered model")] = (
        None
    )
    preset: Annotated[
        str | Sequence[str], Flag("NAME", "a named set of keys, such as quick or conmix-office31", repeatable=True)
    ] = ()
    set: Annotated[
        Mapping[str, Any], Flag("KEY=VALUE", "override a key; a searched key becomes fixed", repeatable=True)
    ] = field(default_factory=dict)

    @property
    def overrides(self) -> dict[str, Any]:
        """`set`, merged with the keys that have an option of their own."""
        shorthands = {"trials": self.trials, "select_by": self.select_by, "resources.workers": self.workers}
        return {**self.set, **{key: value for key, value in shorthands.items() if value is not None}}


def parse_time_budget(time_budget: str | float | None) -> float:
    """Convert a duration such as `1h30m` to seconds. None is unlimited."""
    if time_budget is None:
        return float("inf")
    text = str(time_budget).lower().replace(" ", "")
    terms = re.findall(r"(\d+(?:\.\d+)?)(min|[dhms]?)", text)
    is_fully_parsed = "".join(map("".join, terms)) == text
    has_units = len(terms) == 1 or all(unit for _, unit in terms)
    seconds = sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in terms)
    if not (is_fully_parsed and has_units and seconds):
        raise InputError(f"--time-budget must be a duration such as 90s, 45m, 2h or 1h30m, got {time_budget!r}.")
    return seconds


def as_list(value: Any) -> list[Any]:
    """Wrap the single value of a repeatable option in a list."""
    return list(value) if isinstance(value, list | tuple) else [value]

"""`raysfda benchmark`: a recipe over a data set's tasks and seeds."""

import itertools
import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np
import pandas as pd

from raysfda.commands.tables import summarize_runs, write_tables
from raysfda.commands.train_source import train_source
from raysfda.config.options import Options, PathLike, as_list
from raysfda.config.recipe import load_recipe
from raysfda.data.classes import get_source_classes
from raysfda.data.domains import read_domains
from raysfda.errors import InputError, make_unknown_name_error
from raysfda.execution.ray.connection import connect_to_ray
from raysfda.models.directory import has_model
from raysfda.naming import compute_digest, slugify
from raysfda.pipeline.adapt import adapt
from raysfda.pipeline.domain import Domain
from raysfda.pipeline.source import compute_source_key
from raysfda.pipeline.teacher import PSEUDO_LABEL_ACCURACY_METRIC
from raysfda.runs.result import Result
from raysfda.search.rules import ACCURACY_METRIC
from raysfda.search.trial import load_trials
from raysfda.storage import StoragePath, resolve_output_path

logger = logging.getLogger(__name__)


class Protocol(StrEnum):
    SINGLE_TARGET = "single-target"
    MULTI_TARGET = "multi-target"
    MULTI_SOURCE = "multi-source"
    OPEN_DOMAIN = "open-domain"


@dataclass(frozen=True)
class Task:
    name: str
    sources: list[str]
    targets: list[str]
    unseen: list[str]


def make_tasks(protocol: str, domain_names: Sequence[str]) -> list[Task]:
    def list_other_names(*excluded_names: str) -> list[str]:
        return [name for name in domain_names if name not in excluded_names]

    if protocol not in Protocol:
        raise make_unknown_name_error("protocol", protocol, map(str, Protocol))
    min_domain_count = 2 if protocol == Protocol.SINGLE_TARGET else 3
    if len(domain_names) < min_domain_count:
        raise InputError(f"The {protocol} protocol needs at least {min_domain_count} domains.")
    pairs = itertools.permutations(domain_names, 2)
    match protocol:
        case Protocol.MULTI_TARGET:
            return [Task(f"{name}:rest", [name], list_other_names(name), []) for name in domain_names]
        case Protocol.MULTI_SOURCE:
            return [Task(f"rest:{name}", list_other_names(name), [name], []) for name in domain_names]
        case Protocol.OPEN_DOMAIN:
            return [
                Task(f"{source}:{name}", [source], list_other_names(source, name), [name]) for source, name in pairs
            ]
        case _:
            return [Task(f"{source}:{name}", [source], [name], []) for source, name in pairs]


def _compute_table_rows(result: Result) -> dict[str, float]:
    """Return accuracies on the unseen domain, or means over the targets. They are the student's if there is one."""
    delivered_role = "student" if result.student else "teacher"
    selected_row = "chosen by labels" if result.uses_target_labels else "label-free pick"
    accuracies = [domain["accuracy"] for domain in result.unseen.values()]
    accuracies = accuracies or [target.accuracy for target in result.targets.values()]
    rows = {
        row: float(np.mean([accuracy[role] for accuracy in accuracies]))
        for row, role in (("source model", "source"), (selected_row, delivered_role))
    }
    if result.unseen:  # It is not evaluated between epochs.
        return rows
    trials = [
        trial for trial in load_trials(result.final_study_directory) if trial.candidates and not trial.is_baseline
    ]
    if trials:
        candidates = trials[0].candidates
        # The selected model was evaluated again in fp32, and one model must have one accuracy.
        selections = [(target.trial, target.epoch) for target in result.targets.values()]
        is_selected = not result.student and selections == [(0, candidates[-1].epoch)]
        rows["last epoch"] = rows[selected_row] if is_selected else candidates[-1].metrics[ACCURACY_METRIC]
        if PSEUDO_LABEL_ACCURACY_METRIC in candidates[0].metrics:
            rows["first pseudo labels"] = candidates[0].metrics[PSEUDO_LABEL_ACCURACY_METRIC]
    epoch_accuracies = [candidate.metrics[ACCURACY_METRIC] for trial in trials for candidate in trial.candidates]
    rows["oracle"] = max(*epoch_accuracies, rows[selected_row]) if result.student else accuracies[0]["oracle"]
    return rows


def ensure_source_model(recipe_name: str, options: Options, models_directory: StoragePath) -> StoragePath:
    """Train the source model once for all tasks, protocols and recipes that share it, and return its directory."""
    config = load_recipe(recipe_name, options.overrides, as_list(options.preset), search=False).make_config()
    listings = read_domains(as_list(options.source), options.data_root)
    classes = get_source_classes(listings)
    fingerprints = [Domain.read(listing, classes).compute_fingerprint() for listing in listings]
    digest = compute_digest(compute_source_key(config), fingerprints)
    directory = models_directory / f"{slugify('-'.join(listing.name for listing in listings))}-{digest[:8]}"
    if not has_model(directory):
        train_source(recipe_name, replace(options, out=str(directory)))
    return directory


def _make_table_name(recipe_name: str, protocol: str, search: bool, options: Options) -> str:
    overrides = {key: value for key, value in options.overrides.items() if not key.startswith(("resources.", "trials"))}
    digest = compute_digest(overrides)[:6] if overrides else ""
    parts = [slugify(recipe_name), "tuned" if search else "", *as_list(options.preset), digest, protocol]
    return "-".join(filter(None, parts))


def run_benchmark(
    recipe_name: str,
    domains: Sequence[PathLike],
    protocol: str,
    seeds: Sequence[int],
    task_names: Sequence[str],
    search: bool,
    options: Options,
) -> pd.DataFrame:
    """Run each task with each seed, write the tables to `options.out`, and return the table. See `api.benchmark`."""
    if not options.out:
        raise InputError("A benchmark needs --out.")
    output_directory = resolve_output_path(options.out)
    recipe = load_recipe(recipe_name, options.overrides, as_list(options.preset), search)
    listings = read_domains(domains, options.data_root)
    tasks = {task.name: task for task in make_tasks(protocol, [listing.name for listing in listings])}
    if unknown_names := [name for name in task_names if name not in tasks]:
        raise make_unknown_name_error("task", unknown_names[0], tasks)
    get_source_classes(listings)  # Every domain needs labels that match the others'.
    domains_by_name = {listing.name: domain for listing, domain in zip(listings, domains, strict=True)}
    table_name = _make_table_name(recipe.name, protocol, search, options)

    def run_task(task: Task, seed: int) -> Result:
        seeded_options = replace(options, set={**options.set, "seed": seed})
        source_options = replace(seeded_options, source=[domains_by_name[name] for name in task.sources])
        source_model = ensure_source_model(recipe_name, source_options, output_directory / "sources")
        logger.info(f"Task {task.name}, seed {seed}")
        task_options = replace(
            seeded_options,
            source_model=str(source_model),
            target=[domains_by_name[name] for name in task.targets],
            unseen=[domains_by_name[name] for name in task.unseen],
            out=str(output_directory / f"{table_name}-{slugify(task.name.replace(':', '-to-'))}-seed{seed}"),
        )
        return adapt(recipe_name, task_options, search)

    with connect_to_ray() if recipe.make_config().resources.ray else nullcontext():
        records = [
            {"task": name.replace(":", "→"), "seed": seed, "row": row, "accuracy": accuracy}
            for seed in dict.fromkeys(seeds)
            for name in task_names or tasks
            for row, accuracy in _compute_table_rows(run_task(tasks[name], seed)).items()
        ]
    table = summarize_runs(pd.DataFrame(records))
    write_tables(table, output_directory, table_name)
    return table

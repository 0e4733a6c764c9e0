"""Everything about a run that is decided, and validated, before any training."""

import logging
import re
from dataclasses import dataclass, replace
from functools import cached_property

from raysfda.config.added_keys import VALUES_BEFORE_ADDITION
from raysfda.config.options import Options, as_list, parse_time_budget
from raysfda.config.recipe import KeyGroup, Recipe, load_recipe
from raysfda.config.schema import Config
from raysfda.data.domains import check_unique_names, format_absolute_domain
from raysfda.data.listing import Listing
from raysfda.errors import InputError, format_names
from raysfda.models.backbones import get_frozen_parts
from raysfda.models.classifier import TORCHVISION_PREFIX, Classifier
from raysfda.models.directory import load_model, read_manifest
from raysfda.naming import compute_digest, slugify
from raysfda.pipeline.model_source import DEFAULT_RUNS_DIRECTORY, convert_to_model_directory, fetch_model
from raysfda.pipeline.pooling import read_pooled_domain
from raysfda.pipeline.roles import RunData, read_listings, read_run_data
from raysfda.runs.directory import RunDirectory, make_run_id
from raysfda.runs.fingerprint import (
    DATA_PREFIX,
    Fingerprint,
    compute_settings_fingerprint,
    get_method_settings,
    restore_stored_settings,
)
from raysfda.runs.manifest import RunManifest
from raysfda.search.rules import VALIDATION_RULE, SelectionRule, make_selection_rule
from raysfda.selection.scores import needs_guide
from raysfda.storage import StoragePath, resolve_output_path

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    options: Options
    recipe: Recipe
    run_directory: RunDirectory
    manifest: RunManifest
    data: RunData
    source_model: Classifier | None  # From `--source-model`.
    source_model_uri: str | None
    rule: SelectionRule
    time_budget_seconds: float

    @cached_property
    def config(self) -> Config:
        """The configuration of the first trial."""
        return self.recipe.make_config(self.recipe.get_default_params(KeyGroup.ADAPT))

    @property
    def source_configs(self) -> list[Config]:
        """A configuration for each source model that a trial can start from. The default is first."""
        return [self.config, *map(self.recipe.make_config, self.recipe.iterate_source_params())]

    @property
    def is_student_source_copy(self) -> bool:
        """Whether the student starts as the source model, to retain its architecture and its original format."""
        if not self.source_model or self.config.distill.backbone:
            return False
        spec = self.source_model.spec
        return bool(spec.template_size) or spec.backbone.startswith(TORCHVISION_PREFIX)

    @property
    def needs_guide(self) -> bool:
        methods = [config.method_class for config in self.source_configs]
        return needs_guide(self.rule.worker_score) or any(method.needs_guide for method in methods)


def make_plan(recipe_name: str, options: Options, search: bool) -> Plan:
    is_demo = not (options.source or options.source_model or options.target)
    options = _normalize_options(_add_demo_options(options) if is_demo else options)
    time_budget_seconds = parse_time_budget(options.time_budget)
    preset_names = as_list(options.preset)
    recipe = load_recipe(recipe_name, options.overrides, preset_names, search)
    make_selection_rule(recipe.make_config().select_by)  # Rejects an unknown name before any file is hashed.

    listings = _read_listings(options)
    source_model = None
    source_model_sha256 = None
    source_model_uri = None
    if options.source_model:
        with (
            fetch_model(options.source_model, options.tracking_uri) as (source, source_model_uri),
            convert_to_model_directory(source) as directory,
        ):
            source_model = load_model(directory)
            source_model_sha256 = read_manifest(directory)[1]
    data = read_run_data(listings, source_model.spec.classes if source_model else None)
    data_fingerprint = data.fingerprint | {f"{DATA_PREFIX}source-model": source_model_sha256}

    out = options.out or _make_default_output_path(recipe, data_fingerprint, is_demo)
    run_directory = RunDirectory(resolve_output_path(out))
    if stored_manifest := run_directory.find_started_run():
        recipe = restore_stored_settings(recipe, stored_manifest, preset_names)
    if source_model:
        _check_source_model(source_model, recipe)
    rule = make_selection_rule(recipe.make_config().select_by)
    for target in data.targets:
        rule.check_target(target.name, target.accuracy_domain.has_labels, target.validation is not None)

    manifest = RunManifest(
        id=make_run_id(),
        identity=compute_settings_fingerprint(recipe) | data_fingerprint,
        method_settings=get_method_settings(recipe),
        presets=preset_names,
        domains={
            role: list(map(format_absolute_domain, as_list(getattr(options, role)))) for role in ("source", "target")
        },
        data_root=str(StoragePath.parse(options.data_root)) if options.data_root else None,
        pool=options.pool,
    )
    return Plan(
        options, recipe, run_directory, manifest, data, source_model, source_model_uri, rule, time_budget_seconds
    )


def _read_listings(options: Options) -> dict[str, list[Listing]]:
    if not options.pool:
        return read_listings(options)
    listings = read_listings(replace(options, target=()))
    check_unique_names([options.pool, *(listing.name for listing in listings["unseen"])])
    return listings | {"target": [read_pooled_domain(options.pool, as_list(options.target), options.data_root)]}


def _add_demo_options(options: Options) -> Options:
    from raysfda.data.demo import generate_demo_domains

    logger.info("No data was given, so this runs on the built-in demo domains: printed → handwritten, weathered.")
    source, *targets = generate_demo_domains().values()
    return replace(options, source=source, target=targets, preset=["demo", *as_list(options.preset)])


def _normalize_options(options: Options) -> Options:
    if bool(options.source) == bool(options.source_model):
        raise InputError("Give either --source, to train a source model, or --source-model.")
    if not options.target:
        raise InputError("Give the images to adapt to with --target.")
    if options.register is not None and not re.fullmatch(r"\w([\w. -]{0,200}\w)?", options.register):
        raise InputError(
            f"--register takes a name of letters, digits, spaces, '_', '-' and '.', got {options.register!r}."
        )
    if not options.validation:
        return options
    if options.select_by not in (None, VALIDATION_RULE):
        raise InputError("--validation selects by the labels of its images. Remove it or --select-by.")
    return replace(options, select_by=VALIDATION_RULE)


def _make_default_output_path(recipe: Recipe, data_fingerprint: Fingerprint, is_demo: bool) -> str:
    # A key that a release adds must not rename the directory of an unchanged command.
    ignored_keys = VALUES_BEFORE_ADDITION.keys() - recipe.user_keys - recipe.fixed_keys
    settings = {key: value for key, value in compute_settings_fingerprint(recipe).items() if key not in ignored_keys}
    prefix = "demo-" if is_demo else ""
    return f"{DEFAULT_RUNS_DIRECTORY}/{prefix}{slugify(recipe.name)}-{compute_digest(settings | data_fingerprint)[:6]}"


def _check_source_model(model: Classifier, recipe: Recipe) -> None:
    if searched_keys := [key for key in recipe.distributions if key.startswith(("source.", "model."))]:
        raise InputError(
            f"Searching {format_names(searched_keys)} trains source models, so it needs --source, not --source-model."
        )
    settings = recipe.make_config().model
    for key, expected, actual in (
        ("model.image_size", settings.image_size, model.spec.image_size),
        ("model.backbone", settings.backbone.partition(".")[0], model.spec.backbone.partition(".")[0]),
    ):
        if key in recipe.fixed_keys and expected != actual and ":" not in str(expected):
            raise InputError(f"{key} is set to {expected}, but the source model has {actual}. Remove that key.")
    get_frozen_parts(model, settings.frozen_stages)
    for config in map(recipe.make_config, recipe.iterate_source_params()):
        config.method_class.check(model, config.adapt)

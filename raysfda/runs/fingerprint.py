"""The settings that identify a run, and their restoration on a rerun."""

import ast
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from raysfda.config.added_keys import VALUES_BEFORE_ADDITION
from raysfda.config.distributions import SearchDistribution
from raysfda.config.recipe import Params, Recipe, merge_presets, parse_distributions
from raysfda.config.recipe_files import SEARCH_PREFIX
from raysfda.config.schema import get_method_keys
from raysfda.errors import format_names
from raysfda.runs.manifest import RunManifest

Fingerprint = dict[str, Any]
# `--target NAME`, `--source` and so on hold digests of the data.
DATA_PREFIX = "--"
CLASSES_KEY = "classes"
_UNSTORED_PREFIXES = ("resources.", "trials", "distill.trials")  # A rerun may change these.

logger = logging.getLogger(__name__)


def get_stored_settings(recipe: Recipe, params: Params) -> Params:
    values = recipe.make_config(params).to_flat_dict()
    return {key: value for key, value in values.items() if not key.startswith(_UNSTORED_PREFIXES)}


def compute_settings_fingerprint(recipe: Recipe) -> Fingerprint:
    fingerprint: Fingerprint = {}
    for params in [*recipe.iterate_source_params(), {}]:
        fingerprint |= get_stored_settings(recipe, params)
    for key, distributions in recipe.distributions.items():
        fingerprint[SEARCH_PREFIX + key] = _format_distributions(distributions)
    return fingerprint


def get_method_settings(recipe: Recipe) -> dict[str, Params]:
    if "method" not in recipe.distributions:
        return {}
    return {name: get_stored_settings(recipe, {"method": name}) for name in recipe.method_names}


def _format_distributions(distributions: Sequence[SearchDistribution]) -> str:
    return str([distribution.model_dump(exclude_defaults=True) for distribution in distributions])


def describe_changes(stored: Fingerprint, current: Fingerprint) -> list[str]:
    """List the differences that make `current` a different run. A key that only one release has is not one."""
    stored = {key: value for key, value in VALUES_BEFORE_ADDITION.items() if key in current} | stored
    compared_keys = [
        key
        for key in sorted(stored.keys() | current.keys())
        if key.startswith((DATA_PREFIX, SEARCH_PREFIX)) or (key in stored and key in current)
    ]
    return [
        f"{key} was {stored.get(key, 'absent')!r} and is now {current.get(key, 'absent')!r}"
        for key in compared_keys
        if stored.get(key) != current.get(key)
    ]


def restore_stored_settings(recipe: Recipe, manifest: RunManifest, preset_names: Sequence[str]) -> Recipe:
    """Give each key and distribution that the user did not set its value from `manifest`.

    A preset that the run already used counts as a default, because a later release may change it.
    """
    if manifest.identity.get("method", recipe.values["method"]) != recipe.values["method"]:
        return recipe  # Another recipe, which `describe_changes` reports.
    preset_keys = merge_presets([name for name in preset_names if not _has_used_preset(manifest, name)]).keys()
    user_keys = recipe.user_keys.union(preset_keys, (SEARCH_PREFIX + key for key in preset_keys))
    restored = replace(recipe, distributions=_restore_distributions(recipe, manifest.identity, user_keys))
    stored_values = {
        name: {
            key: value for key, value in _get_stored_values(restored, manifest, name).items() if key not in user_keys
        }
        for name in restored.method_names
    }
    restored = replace(restored, stored_values=stored_values)
    defaults = compute_settings_fingerprint(recipe)
    fingerprint = compute_settings_fingerprint(restored)
    if keys := [key for key in defaults | fingerprint if defaults.get(key) != fingerprint.get(key)]:
        logger.info(f"Resuming with this run's stored values of {format_names(keys, 8)}.")
    return restored


def _has_used_preset(manifest: RunManifest, name: str) -> bool:
    if manifest.presets is not None:
        return name in manifest.presets
    values = merge_presets([name])
    return all(manifest.identity.get(key, value) == value for key, value in values.items())


def _restore_distributions(
    recipe: Recipe, identity: Fingerprint, user_keys: frozenset[str]
) -> dict[str, list[SearchDistribution]]:
    declarations = {
        key.removeprefix(SEARCH_PREFIX): ast.literal_eval(value)
        for key, value in identity.items()
        if key.startswith(SEARCH_PREFIX)
    }
    if not (declarations and recipe.distributions):  # `run` never continues a search, nor `tune` a plain run.
        return recipe.distributions
    distributions = parse_distributions(declarations)
    for key in [*distributions, *recipe.distributions]:
        if SEARCH_PREFIX + key not in user_keys:
            continue
        if key in recipe.distributions:
            distributions[key] = recipe.distributions[key]
        else:
            distributions.pop(key, None)
    return distributions


def _get_stored_values(recipe: Recipe, manifest: RunManifest, method_name: str) -> Params:
    values = manifest.method_settings.get(method_name, manifest.identity)
    default_method = recipe.values["method"]
    if method_name != default_method and not manifest.method_settings:
        # `identity` has the default method's value of a shared key, and each method has its own defaults.
        shared_keys = {key for key in get_method_keys(default_method) if key.startswith(("adapt.", "source."))}
        values = {key: value for key, value in values.items() if key not in shared_keys}
    keys = get_method_keys(method_name) - {"method"}
    return {key: value for key, value in (VALUES_BEFORE_ADDITION | values).items() if key in keys}

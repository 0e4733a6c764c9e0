"""A recipe: a method's settings, and the distributions from which a study samples some of them."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from raysfda.config.distributions import SearchDistribution
from raysfda.config.options import as_list
from raysfda.config.recipe_files import SEARCH_PREFIX, read_cluster_resources, read_presets, read_recipe
from raysfda.config.schema import Config, flatten_keys, get_method_keys, make_config
from raysfda.errors import InputError, make_unknown_name_error
from raysfda.settings import validate_settings

Params = dict[str, Any]
# Takes the key, its name in Optuna, its distribution and the values sampled so far.
SampleValue = Callable[[str, str, SearchDistribution, Params], Any]


class KeyGroup(Enum):
    """Key prefixes, from the most specific group to the least."""

    DISTILL = ("distill.",)  # Sampled by the student's study.
    SOURCE = ("method", "source.", "model.")  # Each combination of values needs its own source model.
    ADAPT = ("method", "source.", "model.", "adapt.")  # Sampled by a target's study.

    def contains(self, key: str) -> bool:
        return key.startswith(self.value)


@dataclass(frozen=True)
class Recipe:
    name: str
    values: Params
    # Ordered so that each condition depends on earlier keys only: `method`, then other choices, then the rest.
    distributions: dict[str, list[SearchDistribution]]
    fixed_keys: frozenset[str] = frozenset()  # Set by a preset or an override.
    user_keys: frozenset[str] = frozenset()  # Set by an override or the user's own file, with or without SEARCH_PREFIX.
    stored_values: dict[str, Params] = field(default_factory=dict)  # By method. On a rerun, they replace `values`.

    @property
    def method_names(self) -> list[Any]:
        choices = [
            name for distribution in self.distributions.get("method", []) for name in distribution.extreme_values
        ]
        return [self.values.get("method"), *choices]

    def make_config(self, params: Mapping[str, Any] | None = None) -> Config:
        """Return the configuration of a trial with the sampled `params`."""
        params = dict(params or {})
        method_name = (self.values | params)["method"]
        return make_config(self.values | self.stored_values.get(method_name, {}) | params)

    def sample_params(self, group: KeyGroup, sample_value: SampleValue) -> Params:
        """Call `sample_value` for each searched key in `group` whose condition holds."""
        params: Params = {}
        for key, distributions in self.distributions.items():
            values = self.values | params
            if not (group.contains(key) and key in get_method_keys(values["method"])):
                continue
            if any(distribution.when for distribution in distributions):
                values = self.make_config(params).to_flat_dict()
            for number, distribution in enumerate(distributions, start=1):
                if distribution.is_active(values):
                    optuna_name = f"{key} ({number})" if len(distributions) > 1 else key
                    params[key] = sample_value(key, optuna_name, distribution, params)
                    break
        return params

    def get_default_params(self, group: KeyGroup) -> Params:
        """Return the first trial's parameters: the recipe's values, clamped to their distributions."""

        def clamp_default(key: str, optuna_name: str, distribution: SearchDistribution, params: Params) -> Any:
            return distribution.clamp_value(self.make_config(params).to_flat_dict()[key])

        return self.sample_params(group, clamp_default)

    def iterate_source_params(self) -> Iterator[Params]:
        """Yield every combination of the choices that affect the source model."""

        def get_choice(indices: dict[str, int], key: str, _: str, distribution: SearchDistribution, __: Params) -> Any:
            return distribution.extreme_values[indices[key] % len(distribution.extreme_values)]

        choice_counts = {
            key: max(len(distribution.extreme_values) for distribution in distributions)
            for key, distributions in self.distributions.items()
            if KeyGroup.SOURCE.contains(key)
        }
        for indices in itertools.product(*map(range, choice_counts.values())):
            indices_by_key = dict(zip(choice_counts, indices, strict=True))
            yield self.sample_params(KeyGroup.SOURCE, partial(get_choice, indices_by_key))


def load_recipe(
    name: str, overrides: Mapping[str, Any] | None = None, preset_names: Sequence[str] = (), search: bool = True
) -> Recipe:
    """Read and validate a recipe.

    Args:
        name: A built-in recipe, a path or a URI.
        overrides: Values by dotted key, and distributions by `search.KEY`. They take precedence over presets.
        preset_names: Presets to apply, in order.
        search: If false, the distributions are validated and then dropped.
    """
    recipe_file = read_recipe(name)
    overrides = overrides or {}
    search_overrides = {key: value for key, value in overrides.items() if key.startswith(SEARCH_PREFIX)}
    value_overrides = flatten_keys({key: value for key, value in overrides.items() if key not in search_overrides})
    fixed_values = merge_presets(preset_names) | value_overrides
    declarations = {key: value for key, value in recipe_file.distributions.items() if key not in fixed_values}
    declarations |= {key.removeprefix(SEARCH_PREFIX): value for key, value in search_overrides.items()}
    distributions = parse_distributions(declarations)

    cluster_values = flatten_keys(read_cluster_resources().model_dump(exclude_unset=True), "resources.")
    values = cluster_values | recipe_file.values | fixed_values
    if "method" in distributions:
        values.setdefault("method", distributions["method"][0].extreme_values[0])
    user_keys = recipe_file.user_keys.union(
        search_overrides, value_overrides, (SEARCH_PREFIX + key for key in value_overrides)
    )
    recipe = Recipe(PurePosixPath(name).stem, values, distributions, frozenset(fixed_values), user_keys)
    _check_recipe(recipe)
    return recipe if search else replace(recipe, distributions={})


def merge_presets(preset_names: Sequence[str]) -> Params:
    presets = read_presets() if preset_names else {}
    values: Params = {}
    for name in preset_names:
        if name not in presets:
            raise make_unknown_name_error("preset", name, presets)
        values |= presets[name]
    return values


def parse_distributions(declarations: Mapping[str, Any]) -> dict[str, list[SearchDistribution]]:
    """Validate each key's distributions, drop the keys that are None, and sort them into sampling order."""
    distributions = {}
    for key, declaration in declarations.items():
        if declaration is None:
            continue
        entries = as_list(declaration)
        if not entries or not all(isinstance(entry, dict) for entry in entries):
            raise InputError(f"search.{key} must name its kind, as in {{log: [0.001, 0.1]}} or {{choice: [1, 2]}}.")
        distributions[key] = [validate_settings(SearchDistribution, entry, f"search.{key}") for entry in entries]

    def get_sort_key(key: str) -> tuple[bool, bool, bool]:
        first = distributions[key][0]
        return key != "method", first.choice is None, bool(first.when)

    return {key: distributions[key] for key in sorted(distributions, key=get_sort_key)}


def _check_recipe(recipe: Recipe) -> None:
    """Validate the extreme values of every distribution, so that no trial can sample an invalid value."""
    if not all(isinstance(name, str) for name in recipe.method_names):
        raise InputError(f"The recipe {recipe.name!r} must name a method, as in `method: conmix` or `extends: conmix`.")
    known_keys = frozenset().union(*map(get_method_keys, recipe.method_names))
    condition_keys = [key for entry in itertools.chain(*recipe.distributions.values()) for key in entry.when]
    for key in [*recipe.values, *recipe.distributions, *condition_keys]:
        if key not in known_keys:
            raise make_unknown_name_error("key", key, known_keys)
    for method_name in recipe.method_names:
        recipe.make_config({"method": method_name})
    for key, distributions in recipe.distributions.items():
        if not any(group.contains(key) for group in KeyGroup) or key in ("distill.trials", "distill.backbone"):
            raise InputError(f"{key} cannot be searched. Search `method`, or keys of adapt, distill, source and model.")
        for distribution in distributions:
            if KeyGroup.SOURCE.contains(key) and distribution.choice is None:
                raise InputError(f"search.{key} must be a `choice`: each value needs a source model of its own.")
            _check_condition(recipe, key, distribution)
            _check_extreme_values(recipe, key, distribution)


def _check_extreme_values(recipe: Recipe, key: str, distribution: SearchDistribution) -> None:
    for method_name, value in itertools.product(recipe.method_names, distribution.extreme_values):
        if method_name in as_list(distribution.when.get("method", method_name)):
            config = recipe.make_config({"method": method_name, key: value})
            if (distribution.log or distribution.linear) and type(config.to_flat_dict().get(key)) is int:
                raise InputError(f"search.{key} takes integers: use an `integer` range or a `choice`.")


def _check_condition(recipe: Recipe, key: str, distribution: SearchDistribution) -> None:
    searched_keys = list(recipe.distributions)
    earlier_keys = searched_keys[: searched_keys.index(key)]
    group = next(group for group in KeyGroup if group.contains(key))
    for condition_key, expected in distribution.when.items():
        if condition_key not in searched_keys:
            continue
        if condition_key not in earlier_keys or not group.contains(condition_key):
            raise InputError(f"search.{key} cannot depend on {condition_key}, which is not sampled before it.")
        choices = [value for entry in recipe.distributions[condition_key] for value in entry.choice or ()]
        for value in as_list(expected):
            if value not in choices:
                raise InputError(f"search.{key} requires {condition_key}={value!r}, which is not among its choices.")

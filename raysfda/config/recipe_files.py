"""Readers of recipe files, presets and the cluster's default resources."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from raysfda.config.distributions import SearchDistribution
from raysfda.config.schema import Resources, flatten_keys
from raysfda.errors import InputError, make_unknown_name_error
from raysfda.settings import validate_settings
from raysfda.storage import StoragePath

SEARCH_PREFIX = "search."
RESOURCES_VARIABLE = "RAYSFDA_RESOURCES"
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel holds the recipes inside the package, and a checkout beside it.
RECIPE_DIRECTORY = next(
    path for parent in (_PACKAGE_DIRECTORY, _PACKAGE_DIRECTORY.parent) if (path := parent / "search_spaces").is_dir()
)
_MAX_YAML_LENGTH = 1 << 20


class _StrictLoader(yaml.SafeLoader):
    """Rejects duplicate keys, of which PyYAML would keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen_keys.add(str(key.value))
        return super().construct_mapping(node, deep)


# YAML 1.1 parses 1e-3 as a string.
_StrictLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


@dataclass(frozen=True)
class RecipeFile:
    """A recipe file, merged over those that it extends."""

    values: dict[str, Any]
    distributions: dict[str, Any]  # As written, by dotted key.
    user_keys: frozenset[str]  # The keys, with or without SEARCH_PREFIX, from files that are not built in.


def parse_yaml(text: str, origin: str) -> Any:
    """Parse `text`, naming `origin` in any InputError."""
    if len(text) > _MAX_YAML_LENGTH:
        raise InputError(f"{origin} is over 1 MB, the limit for a recipe.")
    try:
        return yaml.load(text, _StrictLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        raise InputError(f"{origin}{line}: not valid YAML: {getattr(error, 'problem', error)}.") from None


def list_built_in_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(RECIPE_DIRECTORY.glob("*.yaml"))}


def _flatten_distributions(tree: Any, origin: str, prefix: str = "") -> dict[str, Any]:
    """Treat `adapt: {lr: {log: ...}}` as `adapt.lr: {log: ...}`."""
    if not isinstance(tree, dict):
        raise InputError(f"{origin}: `search` must map keys to ranges, as in `adapt.lr: {{log: [0.001, 0.1]}}`.")
    distributions: dict[str, Any] = {}
    for name, value in tree.items():
        is_group = isinstance(value, dict) and any(
            isinstance(child, dict) for key, child in value.items() if key not in SearchDistribution.model_fields
        )
        if is_group:
            distributions |= _flatten_distributions(value, origin, f"{prefix}{name}.")
        else:
            distributions[f"{prefix}{name}"] = value
    return distributions


def read_recipe(name: str, descendants: tuple[StoragePath, ...] = ()) -> RecipeFile:
    """Read a recipe and the recipes that it extends.

    Args:
        name: A built-in recipe, a path or a URI.
        descendants: The files that extend this one. A relative path starts from the last one's directory.
    """
    built_ins = list_built_in_recipes()
    path = StoragePath.parse(built_ins.get(name, name))
    if descendants and name not in built_ins and "://" not in name:
        path = descendants[-1].parent / name
    if not path.is_file():
        if "." in name or "/" in name:
            raise InputError(f"{path} does not exist.")
        raise make_unknown_name_error("recipe", name, built_ins)
    if path in descendants:
        raise InputError(f"{path} extends itself.")
    tree = parse_yaml(path.read_text(), str(path))
    if not isinstance(tree, dict):
        raise InputError(f"{path} is not a recipe: it must hold keys such as `method: conmix`.")

    parent_name = tree.pop("extends", None)
    parent = read_recipe(str(parent_name), (*descendants, path)) if parent_name else RecipeFile({}, {}, frozenset())
    distributions = _flatten_distributions(tree.pop("search", None) or {}, str(path))
    values = flatten_keys({key: value for key, value in tree.items() if value is not None})
    user_keys = [] if name in built_ins else [*values, *(SEARCH_PREFIX + key for key in distributions)]
    return RecipeFile(
        parent.values | values,
        {key: value for key, value in (parent.distributions | distributions).items() if value is not None},
        parent.user_keys.union(user_keys),
    )


def read_presets() -> dict[str, dict[str, Any]]:
    """Return the dotted keys of each built-in preset."""
    return {
        name: flatten_keys(tree)
        for path in sorted((RECIPE_DIRECTORY / "presets").glob("*.yaml"))
        for name, tree in parse_yaml(path.read_text("utf-8"), str(path)).items()
    }


def read_cluster_resources() -> Resources:
    """Return the `resources` defaults that a deploy file states in RESOURCES_VARIABLE."""
    values = parse_yaml(os.environ.get(RESOURCES_VARIABLE) or "{}", RESOURCES_VARIABLE)
    return validate_settings(Resources, values, RESOURCES_VARIABLE)

"""Location of a network's weights in a checkpoint, whatever dictionaries and key prefixes wrap them."""

import copy
import logging
import pickle
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from raysfda.errors import InputError, format_names
from raysfda.models.checkpoints import load_plain_data, serialize_with_torch
from raysfda.models.state_dicts import StateDict
from raysfda.models.template import make_placeholder

_EMA_ENTRIES = ("state_dict_ema", "model_ema")  # timm's loader prefers these, in this order.
_LIGHTNING_MARKER = "pytorch-lightning_version"
# The buffers of losses and metrics, and the step count of torch's AveragedModel.
_TRAINING_KEY = re.compile(r"[^.]*(criterion|loss|metric|accuracy)[^.]*\..*|(.*\.)?n_averaged", re.IGNORECASE)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Location:
    path: tuple[Any, ...]  # The dictionary keys that lead to `tensors`.
    tensors: StateDict
    prefix: str = ""

    @property
    def name(self) -> str:
        """The value of `--weights-key` that selects this location."""
        return "/".join(filter(None, [*map(str, self.path), self.prefix.rstrip(".")]))

    @property
    def state(self) -> StateDict:
        items = self.tensors.items()
        return {key.removeprefix(self.prefix): tensor for key, tensor in items if key.startswith(self.prefix)}


def iterate_state_dicts(content: Any, path: tuple[Any, ...] = ()) -> Iterator[Location]:
    if isinstance(content, dict):
        if tensors := {key: item for key, item in content.items() if isinstance(key, str) and isinstance(item, Tensor)}:
            yield Location(path, tensors)
        for key, item in content.items():
            yield from iterate_state_dicts(item, (*path, key))


def find_locations(content: Any, expected_keys: Collection[str]) -> list[Location]:
    """Return the locations that have the most of `expected_keys`. If none has any, return the largest state dict."""
    state_dicts = list(iterate_state_dicts(content))
    counts: Counter[tuple[int, str]] = Counter()
    for index, location in enumerate(state_dicts):
        for key in location.tensors:
            starts = [0, *(match.end() for match in re.finditer(r"\.", key))]
            counts.update((index, key[:start]) for start in starts if key[start:] in expected_keys)
    if not counts:
        return [max(state_dicts, key=lambda location: len(location.tensors))]
    best_count = max(counts.values())
    if 2 * best_count < len(expected_keys):  # Too few to identify a network, so only one is reported as a mismatch.
        counts = Counter(dict(counts.most_common(1)))
    return [
        Location(state_dicts[index].path, state_dicts[index].tensors, prefix)
        for (index, prefix), count in counts.items()
        if count == best_count
    ]


def select_location(content: Any, locations: list[Location], weights_key: str | None) -> Location:
    """Return the location that `weights_key` names, or that the checkpoint's own library would load."""
    names = [location.name for location in locations]
    if weights_key is not None:
        pattern = re.escape(weights_key.rstrip("./")) + "([./].*)?"
        locations = [location for location in locations if re.fullmatch(pattern, location.name)]
        if not locations:
            raise InputError(f"--weights-key must be one of {format_names(names)}, got {weights_key!r}.")
    else:
        for entry in ("state_dict",) if _LIGHTNING_MARKER in content else _EMA_ENTRIES:
            if preferred := [location for location in locations if location.path[:1] == (entry,)]:
                locations = preferred
                break
    selected, *others = locations
    if any(not _are_equal(selected.state, other.state) for other in others):
        raise InputError(
            f"The checkpoint has several sets of weights: {format_names(names)}. Select one with --weights-key."
        )
    if len(names) > 1:
        log.info(f"Of the weights {format_names(names)}, {selected.name!r} is imported. --weights-key selects others.")
    return selected


def _are_equal(first: StateDict, second: StateDict) -> bool:
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def extract_state(selected: Location, locations: list[Location], ignored_prefixes: Sequence[str]) -> StateDict:
    """Return the network's weights. Raise InputError if tensors next to them may affect the predictions."""
    prefixes = tuple(location.prefix for location in locations if location.path == selected.path)
    ignored = tuple(ignored_prefixes)
    unknown_keys = [
        key for key in selected.tensors if not (key.startswith(prefixes + ignored) or _TRAINING_KEY.fullmatch(key))
    ]
    if unknown_keys:
        raise InputError(
            f"The checkpoint has tensors outside the network {selected.prefix.rstrip('.')!r}: "
            f"{format_names(unknown_keys, 3)}. If predictions do not use them, pass their prefix with --ignore-keys. "
            "Otherwise pass a function that builds the whole model, as in --backbone package.module:function."
        )
    return {
        key: tensor
        for key, tensor in selected.state.items()
        if not (key.startswith(ignored) or (selected.prefix + key).startswith(ignored))
    }


def make_skeleton(content: dict, locations: list[Location], model_keys: dict[str, str]) -> bytes:
    """Serialize `content` with placeholders for the network's tensors, and without optimizer state or code.

    Args:
        content: The checkpoint.
        locations: Every copy of the network. All get the adapted weights, since a loader may read any.
        model_keys: For each of the network's keys, the key of the tensor that the export will write.
    """
    skeleton = copy.copy(content)
    for location in locations:
        node = skeleton
        for key in location.path:
            node[key] = copy.copy(node[key])
            node = node[key]
        for key, tensor in location.state.items():
            if key in model_keys:
                node[location.prefix + key] = make_placeholder(model_keys[key], tensor)
    for key, value in content.items():
        if str(key).startswith("optim") and isinstance(value, dict | list):
            del skeleton[key]
        elif not isinstance(value, Tensor) and not _is_plain_data(skeleton[key]):
            log.warning(f"The checkpoint's entry {key!r} holds pickled objects, so an export will not include it.")
            del skeleton[key]
    return serialize_with_torch(skeleton)


def _is_plain_data(value: object) -> bool:
    try:
        load_plain_data(serialize_with_torch(value))
    except (pickle.PickleError, AttributeError, TypeError):
        return False
    return True

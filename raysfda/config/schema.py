"""The schema of every recipe key. Each method supplies the classes of `source` and `adapt`."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Annotated, Any

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, create_model
from pydantic.fields import FieldInfo

from raysfda.errors import InputError
from raysfda.guide.graph import GuideSettings
from raysfda.methods.base import Method, SourceSettings, TrainSettings
from raysfda.methods.distill import DistillSettings
from raysfda.methods.registry import find_method
from raysfda.models.backbones import ModelSettings
from raysfda.settings import Settings, UnitInterval, validate_settings
from raysfda.training.device import Precision


class PruningSettings(Settings):
    first_cut: UnitInterval = 0.2
    """ASHA first compares trials after this fraction of their epochs. 1 disables pruning."""
    reduction: Annotated[int, Field(ge=2)] = 3
    """ASHA's reduction factor: one trial in this many continues past each rung."""


class Resources(Settings):
    """These keys may change when a run is resumed."""

    workers: PositiveInt = 1
    """Ray Train workers for each stage or trial; the same as `--workers`."""
    cpus: PositiveFloat | None = None
    """CPUs for each worker. By default the CPUs are divided between the concurrent workers."""
    gpus: UnitInterval | None = None
    """GPUs for each worker: 0 trains on the CPU, and with 0.25 four trials share a GPU. By default 1 if a live node
    has a GPU."""
    max_concurrent: PositiveInt | None = None
    """The maximum number of concurrent trials. With 1, a search is exactly repeatable."""
    max_nodes: PositiveInt | None = None
    """The number of nodes with CPUs that the cluster can grow to. By default an autoscaling cluster is asked for as
    many as the pending trials need."""
    timeout: PositiveFloat = 1200
    """Seconds to wait for nodes while no trial or stage fits the cluster."""
    train_trials: bool = False
    """Run one-worker trials under Ray Train too, which adds tens of seconds to each."""
    ray: bool = True
    """false runs everything in this process, one trial at a time: for debugging and small jobs."""


class Config(Settings):
    method: str
    """conmix, sticker, guided, shot, nrc, aad, or an import path such as `my_lab.methods:Mine`."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Seeds the weights, batches, augmentation and sampler."""
    select_by: str = "guide_blend"
    """The selection rule; the same as `--select-by`."""
    trials: Annotated[int, Field(ge=1, le=100_000)] = 16
    """Trials in each target's study; the same as `--trials`."""
    precision: Precision = "auto"
    """auto, bf16 or fp32. auto is bf16 where the hardware supports it."""
    model: ModelSettings = ModelSettings()
    source: SourceSettings = SourceSettings()
    adapt: TrainSettings = TrainSettings()
    distill: DistillSettings = DistillSettings()
    guide: GuideSettings = GuideSettings()
    pruning: PruningSettings = PruningSettings()
    resources: Resources = Resources()

    @property
    def method_class(self) -> type[Method]:
        return find_method(self.method)

    def to_flat_dict(self) -> dict[str, Any]:
        """Return the JSON value of each dotted key."""
        return flatten_keys(self.model_dump(mode="json"))


@cache
def get_config_class(method_name: str) -> type[Config]:
    """Return the subclass of `Config` with this method's `source` and `adapt` keys."""
    method = find_method(method_name)
    return create_model(
        "Config",
        __base__=Config,
        source=(method.SourceConfig, method.SourceConfig()),
        adapt=(method.Config, method.Config()),
    )


def iterate_fields(settings: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield each dotted key with its pydantic field."""
    for name, field in settings.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from iterate_fields(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


@cache
def get_method_keys(method_name: str) -> frozenset[str]:
    return frozenset(key for key, _ in iterate_fields(get_config_class(method_name)))


def flatten_keys(tree: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Convert nested mappings to dotted keys, raising InputError if a key occurs twice."""
    values: dict[str, Any] = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        entries = flatten_keys(value, f"{key}.") if isinstance(value, Mapping) else {key: value}
        if duplicate_keys := values.keys() & entries.keys():
            raise InputError(f"The key {min(duplicate_keys)!r} is given twice.")
        values |= entries
    return values


def make_config(values: Mapping[str, Any]) -> Config:
    """Validate dotted keys. Keys of other methods are ignored, because a recipe may search over several."""
    tree: dict[str, Any] = {}
    for key in get_method_keys(values["method"]) & values.keys():
        *group_names, name = key.split(".")
        subtree = tree
        for group_name in group_names:
            subtree = subtree.setdefault(group_name, {})
        subtree[name] = values[key]
    return validate_settings(get_config_class(values["method"]), tree)

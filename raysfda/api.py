"""The Python interface: one function for each command, with the same name.

Each function imports what it needs, so that predicting loads neither Ray nor MLflow.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Concatenate

from raysfda.config.options import Domains, Options, PathLike, as_list
from raysfda.data.domains import read_domain, read_domains
from raysfda.errors import InputError, RunError, make_unknown_name_error
from raysfda.pipeline.model_source import open_model_directory
from raysfda.storage import StoragePath, resolve_output_path

if TYPE_CHECKING:
    import pandas as pd

    from raysfda.models.classifier import Classifier
    from raysfda.runs.result import Result
    from raysfda.training.device import Precision

__all__ = [
    "InputError",
    "RunError",
    "benchmark",
    "cache",
    "doctor",
    "evaluate",
    "export",
    "import_model",
    "inspect",
    "load_model",
    "load_result",
    "predict",
    "predict_to_file",
    "report",
    "run",
    "suitability",
    "train_source",
    "tune",
]


def _accept_fields_of[**P, R](
    options_class: Callable[P, Options],
) -> Callable[[Callable[..., R]], Callable[Concatenate[PathLike, P], R]]:
    """Declare to type checkers that a function takes a recipe and the fields of `options_class`."""
    return lambda function: function


@_accept_fields_of(Options)
def tune(recipe: PathLike, **options: Any) -> "Result":
    """Search, select, distil and register. `options` are the fields of `Options`."""
    from raysfda.pipeline.adapt import adapt

    return adapt(os.fspath(recipe), Options(**options), search=True)


@_accept_fields_of(Options)
def run(recipe: PathLike, **options: Any) -> "Result":
    """The same as `tune`, with the recipe's values and no search."""
    from raysfda.pipeline.adapt import adapt

    return adapt(os.fspath(recipe), Options(**options), search=False)


@_accept_fields_of(Options)
def train_source(recipe: PathLike, **options: Any) -> str:
    """Train on `source`, write a model directory at `out`, and return its path."""
    from raysfda.commands import train_source

    return str(train_source.train_source(os.fspath(recipe), Options(**options)))


def load_result(out: PathLike) -> "Result":
    from raysfda.runs.result import Result

    return Result.read(StoragePath.parse(out))


def load_model(model: PathLike, tracking_uri: str | None = None) -> "Classifier":
    """Return a torch module from (B, H, W, 3) images, with values from 0 to 255, to logits."""
    from raysfda.models import directory

    with open_model_directory(model, tracking_uri) as model_directory:
        return directory.load_model(model_directory)


def import_model(
    files: Domains,
    *,
    out: PathLike,
    classes: PathLike | Sequence[str] | None = None,
    backbone: str | None = None,
    backbone_args: Mapping[str, Any] | None = None,
    head: str | None = None,
    weights_key: str | None = None,
    ignore_keys: str | Sequence[str] = (),
    trust_code: bool = False,
    tracking_uri: str | None = None,
    **image_settings: Any,
) -> str:
    """Write a model directory from a classifier trained elsewhere, and return its path.

    Args:
        files: A weights file, SHOT's three files, a transformers, timm or MLflow directory, a Hub name, or a
            `models:/` URI.
        out: The new model directory.
        classes: The class names in output order, or a file of them. By default, those that the model states.
        backbone: For a weights file: a timm or torchvision name, or `package.module:function`.
        backbone_args: Keyword arguments for that architecture or function.
        head: The layers of a custom head, as in `linear,relu,dropout,linear`.
        weights_key: Selects one of several sets of weights in a checkpoint.
        ignore_keys: Key prefixes of tensors that predictions do not use.
        trust_code: Whether to load a file that can run code.
        tracking_uri: The registry of a `models:/` URI.
        image_settings: Any of image_size, resize, resize_mode, interpolation, mean and std.
    """
    from raysfda.commands import import_model
    from raysfda.data.class_names import read_class_file
    from raysfda.models.importers.settings import ImportSettings
    from raysfda.settings import validate_settings

    if isinstance(classes, str | os.PathLike):
        classes, _ = read_class_file(StoragePath.parse(classes))
    values = {
        "classes": classes,
        "backbone": backbone,
        "backbone_args": backbone_args or {},
        "head": head,
        "weights_key": weights_key,
        "ignore_keys": as_list(ignore_keys),
        "trust_code": trust_code,
    }
    settings = validate_settings(ImportSettings, values | image_settings)
    output_directory = resolve_output_path(out)
    import_model.import_model(as_list(files), settings, output_directory, tracking_uri)
    return str(output_directory)


def predict(
    model: PathLike,
    domain: PathLike,
    *,
    precision: "Precision" = "fp32",
    data_root: PathLike | None = None,
    tracking_uri: str | None = None,
) -> "pd.DataFrame":
    """Return the columns path, label and confidence. An unreadable image is logged and has no row."""
    listing = read_domain(domain, data_root)
    import pyarrow as pa

    from raysfda.commands.predict import iterate_prediction_batches

    batches = iterate_prediction_batches(load_model(model, tracking_uri), listing, precision)
    return pa.Table.from_batches(batches).to_pandas()


def predict_to_file(
    model: PathLike,
    domain: PathLike,
    out: PathLike,
    *,
    precision: "Precision" = "fp32",
    data_root: PathLike | None = None,
    tracking_uri: str | None = None,
    overwrite: bool = False,
) -> str:
    """Like `predict`, streamed to a .csv or .parquet file. Return the file's path.

    An existing `out` is replaced only if it is an unmodified output of raysfda, or with
    `overwrite`. An input file is never replaced.
    """
    listing = read_domain(domain, data_root)
    from raysfda.commands import predict

    output_file = resolve_output_path(out)
    with open_model_directory(model, tracking_uri) as model_directory:
        predict.predict_to_file(model_directory, listing, output_file, precision, overwrite)
    return str(output_file)


def evaluate(
    model: PathLike, domains: Domains, *, data_root: PathLike | None = None, tracking_uri: str | None = None
) -> dict[str, dict[str, Any]]:
    """Return the accuracy, the per-class mean and each class's accuracy, by domain."""
    listings = read_domains(as_list(domains), data_root)
    from raysfda.commands import predict

    return predict.evaluate(load_model(model, tracking_uri), listings)


def export(
    model: PathLike,
    out: PathLike,
    *,
    format: str | None = None,
    tracking_uri: str | None = None,
    overwrite: bool = False,
) -> str:
    """Write `model` for use without raysfda, and return the path.

    Args:
        model: A model directory or URI.
        out: The file, or the directory of a model that was imported from one.
        format: `onnx`, `pt2`, or `original` for the form that was imported. By default, the extension of `out`.
        tracking_uri: The registry of a `models:/` URI.
        overwrite: As in `predict_to_file`.
    """
    from raysfda.commands.export import export_model

    output_path = resolve_output_path(out)
    with open_model_directory(model, tracking_uri) as model_directory:
        export_model(model_directory, output_path, overwrite, format)
    return str(output_path)


def cache(action: str = "list", *, keep_gb: float | None = None) -> dict[str, Any]:
    """Return this node's cache: `directory`, `bytes`, `limit_bytes` and `entries`.

    Args:
        action: `list`, or `prune` to first delete the entries that no run is using. Those are
            returned as `removed`.
        keep_gb: For `prune`, the size at which to stop. The default is 0.
    """
    from raysfda.commands.cache import list_cache, prune_cache

    if action == "prune":
        return prune_cache(keep_gb or 0)
    if action != "list":
        raise make_unknown_name_error("cache action", action, ["list", "prune"])
    if keep_gb is not None:
        raise InputError("--keep-gb applies only to `raysfda cache prune`.")
    return list_cache()


def inspect(domains: Domains, *, image_size: int = 224, data_root: PathLike | None = None) -> dict[str, dict[str, Any]]:
    """Return the class counts, unreadable files, duplicates and store size of each domain."""
    from raysfda.data.inspection import inspect_domains
    from raysfda.data.pixels import get_default_preprocessing

    if not 16 <= image_size <= 2048:
        raise InputError(f"--image-size must be from 16 to 2048, got {image_size}.")
    return inspect_domains(read_domains(as_list(domains), data_root), get_default_preprocessing(image_size))


def doctor(*, out: PathLike | None = None, tracking_uri: str | None = None) -> dict[str, Any]:
    """Check the cluster. Return `ok`, and `checks` with the name, node, ok, detail and remedy of each."""
    from raysfda.commands.doctor import diagnose_cluster

    return diagnose_cluster(out, tracking_uri)


def suitability(**options: Any) -> dict[str, dict[str, float | bool]]:
    """Return DSM, TSM and the verdict of each subsidiary task on `source`. `options` are the fields of `Options`."""
    from raysfda.commands import suitability
    from raysfda.data.cache import release_entries_on_exit

    with release_entries_on_exit():
        return suitability.measure_suitability(Options(**options))


def report(out: PathLike, *, tracking_uri: str | None = None) -> str:
    """Write OUT/report.html, attach it to the MLflow run, and return its path."""
    from raysfda.report.page import write_report

    return str(write_report(StoragePath.parse(out), tracking_uri))


def benchmark(
    recipe: PathLike,
    domains: Domains,
    *,
    protocol: str = "single-target",
    seeds: Sequence[int] = (0,),
    tasks: Sequence[str] = (),
    search: bool = False,
    **options: Any,
) -> "pd.DataFrame":
    """Run a recipe over a data set's tasks, write the table to `out`, and return it.

    Args:
        recipe: A built-in recipe or a YAML file.
        domains: The data set's labelled domains.
        protocol: single-target, multi-target, multi-source or open-domain.
        seeds: Each task runs once with each seed.
        tasks: `FROM:TO` names. By default, all tasks of the protocol.
        search: Whether to tune each task instead of running the recipe's values.
        options: The fields of `Options`.
    """
    from raysfda.commands.benchmark import run_benchmark

    return run_benchmark(os.fspath(recipe), as_list(domains), protocol, seeds, tasks, search, Options(**options))

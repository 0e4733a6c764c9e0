"""The source stage: training a model on labelled images, one phase after another."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from raysfda.config.added_keys import VALUES_BEFORE_ADDITION
from raysfda.config.schema import Config
from raysfda.data.pixels import Preprocessing, get_default_preprocessing
from raysfda.data.store import ImageStore
from raysfda.errors import RunError
from raysfda.execution.runner import Runner
from raysfda.methods.base import Method
from raysfda.methods.registry import get_source_phases
from raysfda.methods.sticker_source import StickerGoal, StickerHead
from raysfda.methods.supervised import Supervised
from raysfda.models.backbones import create_classifier, get_frozen_parts
from raysfda.models.classifier import Classifier
from raysfda.models.directory import has_model, save_model
from raysfda.naming import compute_digest
from raysfda.pipeline.domain import Domain
from raysfda.storage import StoragePath
from raysfda.training.checkpoints import CheckpointManager, EpochResult
from raysfda.training.job import Job, build_method, write_labels
from raysfda.training.loop import DivergenceError

FIT_METRIC = "fit"
# These names are in stored fingerprints and in the digests that name directories.
_PHASE_NAMES = {Supervised: "Supervised", StickerGoal: "StickerGoal", StickerHead: "StickerHead"}

PhaseCallback = Callable[[int, list[EpochResult]], None]  # Takes a phase's index and its epochs so far.

logger = logging.getLogger(__name__)


def _get_phase_name(phase: type[Method]) -> str:
    return _PHASE_NAMES.get(phase, phase.__qualname__)


def get_source_settings(config: Config) -> dict[str, Any]:
    """Return everything in `config` that affects the source model."""
    settings = config.model_dump(mode="json", include={"model", "source", "seed", "precision"})
    return {"phases": list(map(_get_phase_name, get_source_phases(config.method_class))), **settings}


def compute_source_key(config: Config) -> str:
    def omit_added_keys(tree: dict[str, Any], prefix: str) -> dict[str, Any]:
        return {
            name: omit_added_keys(value, f"{prefix}{name}.") if isinstance(value, dict) else value
            for name, value in tree.items()
            if (prefix + name, value) not in VALUES_BEFORE_ADDITION.items()
        }

    return compute_digest(omit_added_keys(get_source_settings(config), ""))[:8]


@dataclass(frozen=True)
class SourceTask:
    """One source model to train."""

    config: Config
    domains: Sequence[Domain]
    classes: list[str]
    work_directory: StoragePath
    output_directory: StoragePath

    @property
    def preprocessing(self) -> Preprocessing:
        return get_default_preprocessing(self.config.model.image_size)

    @property
    def labels_path(self) -> StoragePath:
        return self.work_directory / "labels.npz"


@dataclass(frozen=True)
class SourceInputs:
    initial_model: Classifier
    store_keys: tuple[str, ...]
    assets: list[dict[str, torch.Tensor]]  # For each phase.


def load_source_inputs(task: SourceTask) -> SourceInputs | None:
    """Do every step that can fail on bad input. Return None if the model is already trained."""
    if has_model(task.output_directory):
        return None
    config = task.config
    model = create_classifier(config.model, task.classes, task.preprocessing, config.seed)
    get_frozen_parts(model, config.model.frozen_stages)
    phases = get_source_phases(config.method_class)
    for phase in phases:
        phase.check(model, config.source)
    assets = [phase.load_assets(config.source, config.seed) for phase in phases]
    return SourceInputs(model, tuple(domain.ensure_store(task.preprocessing) for domain in task.domains), assets)


def train_source_model(task: SourceTask, inputs: SourceInputs | None, runner: Runner, on_epoch: PhaseCallback) -> None:
    """Train the phases that are not done, report all phases to `on_epoch`, and delete the intermediate files."""
    phases = get_source_phases(task.config.method_class)
    initial_models = [task.work_directory / f"before-phase-{index}" for index in range(len(phases))]
    output_models = [*initial_models[1:], task.output_directory]
    if inputs and not has_model(initial_models[0]):
        write_labels(task.labels_path, np.concatenate([domain.labels for domain in task.domains]))
        save_model(inputs.initial_model, initial_models[0])
    for index, phase in enumerate(phases):
        checkpoints = CheckpointManager(task.work_directory / f"phase-{index}")
        if inputs and not has_model(output_models[index]):
            job = Job(
                checkpoints=checkpoints,
                method=phase,
                config=task.config.source,
                initial_model=initial_models[index],
                train_stores=inputs.store_keys,
                model_settings=task.config.model,
                seed=task.config.seed,
                precision=task.config.precision,
                labels_path=task.labels_path,
                assets=inputs.assets[index],
            )
            save_model(_train_phase(job, runner, partial(on_epoch, index)), output_models[index])
        on_epoch(index, checkpoints.read_epoch_results())
        checkpoints.delete_stale_checkpoints()
    for directory in initial_models:
        directory.delete_directory()
    task.labels_path.delete()


def _train_phase(job: Job, runner: Runner, on_epoch: Callable[[list[EpochResult]], None]) -> Classifier:
    results = job.checkpoints.read_epoch_results()
    is_done = bool(results) and results[-1].is_last
    try:
        for result in [] if is_done else runner.run_job(job):
            if result.epoch > len(results):
                results.append(result)
                job.checkpoints.delete_stale_checkpoints([_get_best_epoch(results)], resume_epoch=result.epoch)
                on_epoch(results)
                _log_epoch(job.method, result)
    except DivergenceError as error:
        raise RunError(f"Source {error}. Lower source.lr, and choose another --out.") from None
    # The method adds its own modules, such as the subsidiary head.
    model = build_method(job, len(ImageStore(*job.train_stores)), torch.device("cpu")).model
    job.checkpoints.load_weights(model, _get_best_epoch(results))
    return model


def _log_epoch(phase: type[Method], result: EpochResult) -> None:
    fit = result.metrics.get(FIT_METRIC)
    accuracy = "" if fit is None else f", held-out accuracy {100 * fit:.1f}"
    device = f", on {result.device}" if result.epoch == 1 else ""
    logger.info(f"source ({_get_phase_name(phase)}): epoch {result.epoch}{accuracy}{device}")


def _get_best_epoch(results: list[EpochResult]) -> int:
    return max(results, key=lambda result: (result.metrics.get(FIT_METRIC, 0), result.epoch)).epoch

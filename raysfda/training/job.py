"""A job trains one method on some image stores and writes checkpoints. Every runner executes this code."""

import time
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import torch

from raysfda.data.store import ImageStore
from raysfda.methods.base import Context, Method, TrainSettings
from raysfda.models.backbones import ModelSettings
from raysfda.models.classifier import Classifier, ModelSpec
from raysfda.models.directory import build_model, load_model, read_manifest, read_model
from raysfda.models.predictions import Predictions, read_arrays, write_arrays
from raysfda.storage import StoragePath
from raysfda.training.checkpoints import CheckpointManager, EpochFile, EpochResult
from raysfda.training.device import Device, Precision
from raysfda.training.inference import predict_store
from raysfda.training.loop import Trainer
from raysfda.training.scoring import Scoring, write_source_predictions

PSEUDO_LABELS_KEY = "pseudo_labels"
_LABELS_KEY = "labels"


@dataclass(frozen=True, kw_only=True)
class Job:
    """It is sent to workers, so it holds no target label and no image path."""

    checkpoints: CheckpointManager
    method: type[Method]
    config: TrainSettings
    initial_model: StoragePath
    train_stores: tuple[str, ...]
    model_settings: ModelSettings
    seed: int
    precision: Precision = "auto"
    labels_path: StoragePath | None = None  # Written by `write_labels`.
    scoring: Scoring | None = None
    eval_stores: dict[str, str] = field(default_factory=dict)  # Further stores to predict each epoch, by name.
    assets: dict[str, torch.Tensor] = field(default_factory=dict)

    @property
    def required_stores(self) -> list[str]:
        return [*self.train_stores, *self.eval_stores.values()]


def write_labels(path: StoragePath, labels: np.ndarray) -> None:
    write_arrays(path, {_LABELS_KEY: labels})


@lru_cache(maxsize=1)
def _read_initial_model(directory: StoragePath, sha256: str) -> tuple[ModelSpec, dict[str, torch.Tensor]]:
    """Cached, so that a reused worker reads the weights once for all its trials."""
    return read_model(directory)


def build_method(job: Job, image_count: int, device: torch.device) -> Method:
    """Construct the job's method on the CPU. Only its guide is loaded on `device`."""
    labels = torch.from_numpy(read_arrays(job.labels_path)[_LABELS_KEY]).long() if job.labels_path else None
    guide = job.scoring.load_reference(device).guide if job.scoring and job.method.needs_guide else None
    model = build_model(*_read_initial_model(job.initial_model, read_manifest(job.initial_model)[1]))
    context = Context(image_count, job.seed, job.model_settings.flip, labels, guide, job.assets)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(job.seed)  # For any layers that the method adds.
        return job.method(model, job.config, context)


def _collect_predictions(job: Job, model: Classifier, device: Device, on_train: Predictions) -> dict[str, np.ndarray]:
    """Return the top-k form of `on_train`, and that of each evaluation store under the prefix `NAME/`."""
    return on_train.to_top_k() | {
        f"{store_name}/{array_name}": array
        for store_name, store_key in job.eval_stores.items()
        for array_name, array in predict_store(model, ImageStore(store_key), device).to_top_k().items()
    }


def evaluate_source_model(job: Job) -> None:
    """Predict the target once with the job's initial model, and store that as epoch 0 of its baseline."""
    assert job.scoring is not None
    device = Device.detect(job.precision)
    model = load_model(job.initial_model)
    device.prepare_model(model, model)
    predictions = predict_store(model, ImageStore(*job.train_stores), device)
    write_source_predictions(job.scoring.baseline_directory, predictions)
    metrics = job.scoring.compute_metrics(predictions, job.scoring.read_reference(device.device))
    result = EpochResult(epoch=0, metrics=metrics, time=time.time(), last=True, device=str(device))
    arrays = _collect_predictions(job, model, device, predictions)
    CheckpointManager(job.scoring.baseline_directory).commit_epoch(result, arrays)


def run_job(job: Job) -> Generator[EpochResult, None, None]:
    """Yield the stored epochs, then train and yield the remaining ones. Every worker of a group runs this."""
    device = Device.detect(job.precision)
    stored_results = device.broadcast_from_rank_zero(job.checkpoints.read_epoch_results())
    yield from stored_results
    if stored_results and stored_results[-1].is_last:
        return
    store = ImageStore(*job.train_stores)
    trainer = Trainer(build_method(job, len(store), device.device), store, device, job.model_settings.frozen_stages)
    if stored_results:
        trainer.load_state_dict(
            job.checkpoints.load_checkpoint(stored_results[-1].epoch, EpochFile.WEIGHTS),
            job.checkpoints.load_checkpoint(stored_results[-1].epoch, EpochFile.TRAINER_STATE),
        )
    reference = job.scoring.load_reference(device.device) if job.scoring else None
    source_predictions = job.scoring.load_source_predictions(device.device) if job.scoring else None
    start_time = time.perf_counter()
    for epoch in trainer.fit(source_predictions):
        is_last = epoch.number == trainer.method.config.epochs
        checkpoint = {EpochFile.WEIGHTS: trainer.get_trainable_weights()}
        if not is_last:
            checkpoint[EpochFile.TRAINER_STATE] = trainer.state_dict()
        with ThreadPoolExecutor() as executor:  # Overlaps the writes with scoring.
            writes = [
                executor.submit(job.checkpoints.save_checkpoint, epoch.number, kind, value)
                for kind, value in checkpoint.items()
                if device.rank == 0
            ]
            arrays = _collect_predictions(job, trainer.method.model, device, epoch.predictions)
            if epoch.pseudo_labels is not None:
                arrays[PSEUDO_LABELS_KEY] = epoch.pseudo_labels.short().cpu().numpy()
            scores = job.scoring.compute_metrics(epoch.predictions, reference) if job.scoring and reference else {}
        for write in writes:
            write.result()
        metrics = epoch.metrics | scores | {"seconds": time.perf_counter() - start_time}
        result = EpochResult(epoch=epoch.number, metrics=metrics, time=time.time(), last=is_last, device=str(device))
        if device.rank == 0:
            job.checkpoints.commit_epoch(result, arrays)
        yield result
        start_time = time.perf_counter()

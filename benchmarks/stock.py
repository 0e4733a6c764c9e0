"""The stock search baseline.

It uses the plain PyTorch loop, a TorchTrainer in each Tune trial, Ray's MLflow callback, and no
pruning.
"""

import argparse
import os
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from benchmarks.plain import train_plain_conmix
from raysfda import api
from raysfda.config.recipe import KeyGroup, load_recipe
from raysfda.methods.conmix import ConmixSettings
from raysfda.models.directory import save_model
from raysfda.selection.scores import Evidence, Reference, compute_v_measure
from raysfda.storage import StoragePath

CHECKPOINT_FILE = "model.pt"


def _run_worker(options: argparse.Namespace, files: list[Path], params: dict[str, Any]) -> None:
    import ray.train

    torch.manual_seed(options.seed)  # One seed for all trials, as in raysfda.
    model = api.load_model(options.model)
    true_labels = torch.tensor([model.spec.classes.index(file.parent.name) for file in files])
    config = ConmixSettings(epochs=options.epochs, **params)
    epochs = train_plain_conmix(model, files, config, options.frozen_stages, loader_workers=0)
    start_time = time.perf_counter()
    for predictions in epochs:
        evidence = Evidence(predictions.probs, predictions.features, Reference(predictions))
        metrics = {
            "score": compute_v_measure(evidence),
            "accuracy": 100 * (predictions.labels.cpu() == true_labels).float().mean().item(),
        }
        with tempfile.TemporaryDirectory() as directory:
            torch.save(model.state_dict(), Path(directory, CHECKPOINT_FILE))
            metrics["seconds"] = time.perf_counter() - start_time
            ray.train.report(metrics, ray.train.Checkpoint.from_directory(directory))
        start_time = time.perf_counter()


def _run_trial(
    params: dict[str, Any],
    options: argparse.Namespace,
    files: list[Path],
    storage_directory: str,
) -> None:
    from ray import train, tune
    from ray.train.torch import TorchTrainer
    from ray.tune.integration.ray_train import TuneReportCallback

    checkpoint_config = train.CheckpointConfig(num_to_keep=1, checkpoint_score_attribute="score")
    TorchTrainer(
        lambda: _run_worker(options, files, params),
        scaling_config=train.ScalingConfig(num_workers=1, use_gpu=torch.cuda.is_available()),
        run_config=train.RunConfig(
            name=tune.get_context().get_trial_id(),
            storage_path=f"{storage_directory}/train",
            checkpoint_config=checkpoint_config,
            callbacks=[TuneReportCallback()],
        ),
    ).fit()


def run_stock_search(
    options: argparse.Namespace,
    files: list[Path],
    storage_directory: str,
    max_concurrent: int,
) -> pd.DataFrame:
    """Search the `conmix` recipe's ranges, and return one row for each epoch of each trial.

    Args:
        options: Has `model`, `trials`, `epochs`, `frozen_stages` and `seed`.
        files: The target images, in class directories.
        storage_directory: Receives Ray's results and the MLflow database.
        max_concurrent: The maximum number of concurrent trials.
    """
    from ray import tune
    from ray.air.integrations.mlflow import MLflowLoggerCallback
    from ray.tune.search.optuna import OptunaSearch

    recipe = load_recipe("conmix")
    search_space = {}
    for key in recipe.get_default_params(KeyGroup.ADAPT):
        distribution = recipe.distributions[key][0]
        sampler = tune.loguniform if distribution.log else tune.uniform
        search_space[key.removeprefix("adapt.")] = sampler(*distribution.extreme_values)
    trial = partial(_run_trial, options=options, files=files, storage_directory=storage_directory)
    resources = tune.PlacementGroupFactory([{"memory": 2**20}])
    tracking_uri = f"sqlite:///{storage_directory}/stock.db"
    results = tune.Tuner(
        tune.with_resources(lambda params: trial(params), resources),
        param_space=search_space,
        tune_config=tune.TuneConfig(
            mode="max",
            metric="score",
            search_alg=OptunaSearch(seed=options.seed),
            num_samples=options.trials,
            max_concurrent_trials=max_concurrent,
        ),
        run_config=tune.RunConfig(
            storage_path=storage_directory,
            verbose=0,
            callbacks=[MLflowLoggerCallback(tracking_uri, experiment_name="stock")],
        ),
    ).fit()
    return pd.concat([result.metrics_dataframe for result in results], ignore_index=True)


def save_best_stock_model(source_model: str, epochs: pd.DataFrame, directory: StoragePath) -> str:
    """Save the best-scoring checkpoint in `epochs` as a model directory, and return its path."""
    checkpoints = epochs.sort_values("score", ascending=False)["checkpoint_path"]
    # Of a trial's checkpoints with equal scores, Ray retains only one.
    file = next(filter(os.path.exists, checkpoints + f"/{CHECKPOINT_FILE}"))
    model = api.load_model(source_model)
    model.load_state_dict(torch.load(file, map_location="cpu"))
    save_model(model, directory)
    return str(directory)

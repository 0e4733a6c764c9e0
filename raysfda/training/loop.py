"""The training loop, which is independent of any method."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor, nn

from raysfda.data.store import ImageStore
from raysfda.methods.base import Batch, LrSchedule, Method, Objective, TrainSettings
from raysfda.models.backbones import get_frozen_parts, split_stages
from raysfda.models.classifier import Classifier
from raysfda.models.predictions import Predictions
from raysfda.training.cuda_graphs import CudaGraphRunner
from raysfda.training.device import Device, Images
from raysfda.training.inference import predict_store

# Identifiers of the independent random streams that derive from a run's seed.
_SHUFFLE_STREAM = 0
_DROPOUT_STREAM = 1
_BATCH_STREAM = 2


class DivergenceError(ArithmeticError):
    """A loss, prediction or score is not finite."""


@dataclass(frozen=True)
class EpochOutput:
    number: int  # One-based.
    metrics: dict[str, float]
    predictions: Predictions
    pseudo_labels: Tensor | None  # The (N,) hard pseudo labels that the epoch trained on.


def make_generator(*keys: int) -> Generator:
    """Return a CPU generator whose seed is a hash of `keys`."""
    seed = np.random.SeedSequence(keys).generate_state(1, np.uint64)[0]
    return torch.Generator().manual_seed(int(seed))


def make_equal_batches(indices: Tensor, max_batch_size: int, rng: Generator, min_steps: int = 0) -> Tensor:
    """Shuffle `indices` into the (step count, B) batches of one epoch.

    Args:
        indices: The row indices to train on. A few repeat in each pass, so that B is constant and
            at least 2, as batch normalization requires.
        max_batch_size: The upper bound of B.
        rng: The generator of the permutations.
        min_steps: If one pass has fewer batches, further passes supply the remainder.
    """
    steps_per_pass = math.ceil(len(indices) / max_batch_size)
    batch_size = max(2, math.ceil(len(indices) / steps_per_pass))
    step_count = max(steps_per_pass, min_steps)
    positions = torch.arange(steps_per_pass * batch_size) % len(indices)
    passes = [
        indices[torch.randperm(len(indices), generator=rng)][positions]
        for _ in range(math.ceil(step_count / steps_per_pass))
    ]
    return torch.cat(passes).view(-1, batch_size)[:step_count]


def compute_lr_multiplier(schedule: LrSchedule, progress: float) -> float:
    """Return the multiplier of the initial learning rates at `progress`, which is in [0, 1]."""
    match schedule:
        case "inverse":
            return (1 + 10 * progress) ** -0.75
        case "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
        case "constant":
            return 1.0


class Trainer:
    """Trains a method on an image store.

    Args:
        method: The method, which holds the model and the settings.
        store: The images.
        device: The device, precision and worker group.
        frozen_stages: The number of leading backbone stages to freeze.
    """

    def __init__(self, method: Method, store: ImageStore, device: Device, frozen_stages: int = 0) -> None:
        self.method = method
        self.store = store
        self.device = device
        self.epoch = 0
        device.prepare_model(method, method.model)
        self._frozen_modules, frozen_parameters = get_frozen_parts(method.model, frozen_stages)
        self.objectives = method.objectives()
        self.objective_parameters = [
            _get_trainable_parameters(objective, set(frozen_parameters)) for objective in self.objectives
        ]
        self.optimizers = list(map(self._create_optimizer, self.objectives, self.objective_parameters))
        self._active_objective_index: int | None = None
        self.graph_runner: CudaGraphRunner | None = None
        is_replayable = vars(type(method)).get("replayable")  # Ignores an inherited value.
        if is_replayable and device.device.type == "cuda" and device.world_size == 1:
            self.graph_runner = CudaGraphRunner(method.model.backbone, device.run_backbone)
            method.model.run_backbone = self.graph_runner

    @cached_property
    def _images(self) -> Images:
        return self.device.cache_images(self.store)

    def fit(self, source_predictions: Predictions | None = None) -> Iterator[EpochOutput]:
        """Train the remaining epochs. At each yield, `state_dict` is a consistent checkpoint.

        Args:
            source_predictions: The initial model's predictions, if they are already computed.
        """
        method = self.method
        train_indices, prediction_indices = method.split()

        def predict_images() -> Predictions:
            return predict_store(method.model, self._images, self.device, prediction_indices.numpy())

        if self.epoch == 0 and method.needs_predictions:
            method.start_epoch(source_predictions.to(self.device.device) if source_predictions else predict_images())
        while self.epoch < method.config.epochs:
            losses = self._train_epoch(train_indices)
            predictions = predict_images()
            self.epoch += 1
            if not (np.isfinite(list(losses.values())).all() and predictions.probs.isfinite().all()):
                raise DivergenceError(f"training diverged in epoch {self.epoch}")
            pseudo_labels = method.pseudo_labels
            if pseudo_labels is not None and pseudo_labels.dim() == 2:
                pseudo_labels = pseudo_labels.argmax(1)
            metrics = losses | method.measure(predictions)
            if method.needs_predictions and self.epoch < method.config.epochs:
                method.start_epoch(predictions)
            yield EpochOutput(self.epoch, metrics, predictions, pseudo_labels)

    def activate_objective(self, objective_index: int) -> None:
        """Enable train mode and gradients for the modules of one objective, and for no others."""
        if objective_index == self._active_objective_index:
            return
        self._active_objective_index = objective_index
        self.method.eval().requires_grad_(False)
        for module in self.objectives[objective_index].trains:
            module.train()
        for module in self._frozen_modules:
            module.eval()
        for parameter in self.objective_parameters[objective_index]:
            parameter.requires_grad_(True)

    def get_trainable_weights(self) -> dict[str, Tensor]:
        """Return the model's state dict without the parameters that no objective trains."""
        model = self.method.model
        trainable = {parameter for parameters in self.objective_parameters for parameter in parameters}
        frozen_names = {name for name, parameter in model.named_parameters() if parameter not in trainable}
        return {name: tensor for name, tensor in model.state_dict().items() if name not in frozen_names}

    def state_dict(self) -> dict[str, Any]:
        """Return the training state without the model's weights. The keys are a stored format."""
        method_state = self.method.state_dict()
        return {
            "epoch": self.epoch,
            "method": {name: tensor for name, tensor in method_state.items() if not name.startswith("model.")},
            "optimisers": [optimizer.state_dict() for optimizer in self.optimizers],
        }

    def load_state_dict(self, weights: dict[str, Tensor], state: dict[str, Any]) -> None:
        """Restore a checkpoint.

        Args:
            weights: The result of `get_trainable_weights`.
            state: The result of `state_dict`.
        """
        self.epoch = state["epoch"]
        self.method.model.load_state_dict(self.method.model.state_dict() | weights)
        for name, tensor in state["method"].items():
            module_name, _, attribute_name = name.rpartition(".")
            module = self.method.get_submodule(module_name)
            attribute = getattr(module, attribute_name)
            if isinstance(attribute, nn.Parameter):
                attribute.data.copy_(tensor)
            else:  # A buffer may have no shape until the first epoch, so it is replaced.
                setattr(module, attribute_name, tensor.to(self.device.device))
        for optimizer, optimizer_state in zip(self.optimizers, state["optimisers"], strict=True):
            optimizer.load_state_dict(optimizer_state)

    def _train_epoch(self, indices: Tensor) -> dict[str, float]:
        seed = self.method.context.seed
        loss_sums: dict[str, Tensor] = {}  # On the device, so that no step synchronizes.
        step_counts: Counter[str] = Counter()
        self._active_objective_index = None  # The prediction pass set every module to eval mode.
        cuda_devices = [self.device.device] if self.device.device.type == "cuda" else []
        with torch.random.fork_rng(cuda_devices):
            dropout_rng = make_generator(seed, _DROPOUT_STREAM, self.epoch, self.device.rank)
            torch.manual_seed(dropout_rng.initial_seed())
            for step, batch in self._iterate_batches(indices):
                for name, loss in self._train_step(step % len(self.objectives), batch).items():
                    loss_sums[name] = loss + loss_sums.get(name, 0)
                    step_counts[name] += 1
        self.device.all_reduce_mean(
            buffer
            for module in self.method.modules()
            if isinstance(module, nn.BatchNorm2d)
            for buffer in module.buffers()
            if buffer.is_floating_point()
        )
        return {f"loss/{name}": total.item() / step_counts[name] for name, total in loss_sums.items()}

    def _iterate_batches(self, indices: Tensor) -> Iterator[tuple[int, Batch]]:
        """Yield the global step index and the batch of each step of the current epoch."""
        config = self.method.config
        seed = self.method.context.seed
        shuffle_rng = make_generator(seed, _SHUFFLE_STREAM, self.epoch)
        min_epoch_steps = math.ceil(config.min_steps / config.epochs)
        batches = make_equal_batches(indices, config.batch_size, shuffle_rng, min_epoch_steps)
        for step, batch_indices in enumerate(batches, start=self.epoch * len(batches)):
            batch = Batch(
                images=self.device.to_device(self._images.take(batch_indices.numpy())),
                rows=self.device.to_device(batch_indices),
                rng=make_generator(seed, _BATCH_STREAM, step),
                progress=step / (config.epochs * len(batches)),
            )
            yield step, batch

    def _train_step(self, objective_index: int, batch: Batch) -> dict[str, Tensor]:
        self.activate_objective(objective_index)
        if self.graph_runner:
            self.graph_runner.start_step(objective_index)
        losses = self.objectives[objective_index].losses(batch)
        torch.stack(list(losses.values())).sum().backward()
        parameters = self.objective_parameters[objective_index]
        self.device.all_reduce_mean(parameter.grad for parameter in parameters if parameter.grad is not None)
        optimizer = self.optimizers[objective_index]
        lr_multiplier = compute_lr_multiplier(self.method.config.lr_schedule, batch.progress)
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"] * lr_multiplier
        optimizer.step()
        optimizer.zero_grad()
        return {name: loss.detach() for name, loss in losses.items()}

    def _create_optimizer(self, objective: Objective, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        config = self.method.config
        groups = _group_parameters(parameters, self.method.model, config)
        if objective.optimiser == "adam":
            return torch.optim.Adam(groups, fused=True)
        return torch.optim.SGD(groups, momentum=0.9, weight_decay=config.weight_decay, nesterov=True, fused=True)


def _get_trainable_parameters(objective: Objective, frozen: set[nn.Parameter]) -> list[nn.Parameter]:
    parameters = nn.ModuleList(objective.trains).parameters()
    return [parameter for parameter in parameters if parameter not in frozen]


def _group_parameters(parameters: list[nn.Parameter], model: Classifier, config: TrainSettings) -> list[dict[str, Any]]:
    """Return optimizer groups for the backbone, the heads and, if it has its own rate, the last stage.

    Stored optimizer states depend on the number and order of the groups.
    """
    lr_ratios = [config.backbone_lr_ratio, 1.0]
    group_indices = dict.fromkeys(parameters, 1) | dict.fromkeys(model.backbone.parameters(), 0)
    if config.last_stage_lr_ratio is not None:
        lr_ratios.append(config.last_stage_lr_ratio)
        for module_name in split_stages(model)[-1]:
            group_indices |= dict.fromkeys(model.backbone.get_submodule(module_name).parameters(), 2)
    return [
        {
            "params": [parameter for parameter in parameters if group_indices[parameter] == group_index],
            "initial_lr": config.lr * lr_ratio,
        }
        for group_index, lr_ratio in enumerate(lr_ratios)
    ]

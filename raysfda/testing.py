"""Contract tests that every method must pass. To run them on a method, subclass the contract:

class TestMyMethod(raysfda.testing.MethodContract):
    method = MyMethod
"""

import copy
import tempfile
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import Tensor, nn

from raysfda.data.pixels import get_default_preprocessing
from raysfda.data.store import ImageStore
from raysfda.guide.graph import Guide
from raysfda.methods.base import Batch, Context, Method
from raysfda.methods.registry import get_source_phases
from raysfda.models.backbones import ModelSettings, create_classifier, get_frozen_parts
from raysfda.training.device import Device
from raysfda.training.inference import predict_store
from raysfda.training.loop import Trainer, make_generator

IMAGE_COUNT = 27
BATCH_SIZE = 9  # Odd, so that the shards of two workers need padding.
CLASS_NAMES = ["a", "b", "c"]
STORED_IMAGE_SIZE = 37
CPU = Device(torch.device("cpu"), bf16=False)


class _InMemoryStore(ImageStore):
    def __init__(self, pixels: np.ndarray) -> None:
        self.pixels = pixels

    def __len__(self) -> int:
        return len(self.pixels)

    def take(self, indices: Any) -> np.ndarray:
        return self.pixels[np.asarray(indices)]


def _generate_noise_images() -> np.ndarray:
    rng = np.random.default_rng(0)
    noise = rng.integers(0, 128, (IMAGE_COUNT, STORED_IMAGE_SIZE, STORED_IMAGE_SIZE, 3), np.uint8)
    colors = rng.integers(0, 128, (IMAGE_COUNT, 1, 1, 3), np.uint8)
    return noise + colors


def _copy_weights(trainer: Trainer) -> dict[str, Tensor]:
    return copy.deepcopy(trainer.method.model.state_dict())


def _fit_and_copy_weights(trainer: Trainer) -> dict[str, Tensor]:
    for _ in trainer.fit():
        pass
    return _copy_weights(trainer)


def _run_worker(rank: int, contract: "MethodContract", directory: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{directory}/rendezvous", world_size=2, rank=rank)
    weights = contract.fit_on_device(Device(CPU.device, bf16=False, rank=rank, world_size=2))
    torch.save(weights, Path(directory, f"{rank}.pt"))
    dist.destroy_process_group()


def increase_adam_epsilon(trainer: Trainer) -> None:
    """Prevent Adam from normalizing the rounding error of a zero gradient into a full-size update."""
    for optimizer in trainer.optimizers:
        for group in optimizer.param_groups:
            group["eps"] = 0.1


class MethodContract:
    """A pytest base class.

    Attributes:
        method: The method class under test.
        settings: Values for the fields of `method.Config`.
        labelled: Whether the method requires `Context.labels`, as source phases and students do.
    """

    method: ClassVar[type[Method]]
    settings: ClassVar[dict[str, Any]] = {}
    labelled: ClassVar[bool] = False

    def create_trainer(self, backbone: str = "test_resnet", device: Device = CPU, frozen_stages: int = 0) -> Trainer:
        """Return a trainer for the method, with a randomly initialized model and noise images."""
        model_settings = ModelSettings(backbone=backbone, pretrained=False)
        model = create_classifier(model_settings, CLASS_NAMES, get_default_preprocessing(32), seed=0)
        labels = torch.arange(IMAGE_COUNT) % len(CLASS_NAMES)
        torch.manual_seed(0)
        for phase in get_source_phases(self.method):  # A phase may add modules to the model.
            phase(model, self.method.SourceConfig(), Context(IMAGE_COUNT, seed=0, labels=labels))
        guide = None
        if self.method.needs_guide:
            guide = Guide.from_features(torch.randn(IMAGE_COUNT, 8).to(device.device))
        context = Context(IMAGE_COUNT, seed=0, labels=labels if self.labelled else None, guide=guide)
        values = {"epochs": 2, "min_steps": 0, "batch_size": BATCH_SIZE} | self.settings
        config = self.method.Config.model_validate(values)
        store = _InMemoryStore(_generate_noise_images())
        return Trainer(self.method(model, config, context), store, device, frozen_stages)

    def fit_on_device(self, device: Device) -> dict[str, Tensor]:
        """Train a ViT and return its weights. CPU workers cannot synchronize batch normalization."""
        trainer = self.create_trainer("test_vit", device)
        increase_adam_epsilon(trainer)
        return _fit_and_copy_weights(trainer)

    def test_each_term_has_a_gradient(self) -> None:
        trainer = self.create_trainer()
        trainer.method.start_epoch(predict_store(trainer.method.model, trainer.store, CPU))
        indices = torch.arange(BATCH_SIZE)
        for objective_index, objective in enumerate(trainer.objectives):
            trainer.activate_objective(objective_index)
            parameters = trainer.objective_parameters[objective_index]
            images = torch.from_numpy(trainer.store.take(indices.numpy()))
            losses = objective.losses(Batch(images, indices, make_generator(0), progress=0.5))
            assert losses, f"objective {objective_index} returned no loss terms"
            for name, loss in losses.items():
                assert loss.requires_grad, f"loss term {name!r} has no gradient"
                gradients = torch.autograd.grad(loss, parameters, retain_graph=True, allow_unused=True)
                squared_norm = sum(gradient.square().sum() for gradient in gradients if gradient is not None)
                assert 0 < squared_norm < float("inf"), f"the squared gradient norm of {name!r} is {squared_norm}"

    def test_frozen_parts_stay_unchanged(self) -> None:
        trainer = self.create_trainer(frozen_stages=2)
        model = trainer.method.model
        frozen_modules, _ = get_frozen_parts(model, 2)
        trained_modules = [module for objective in trainer.objectives for module in objective.trains]
        mutable_modules = set(nn.ModuleList(trained_modules).modules())
        mutable_modules -= set(nn.ModuleList(frozen_modules).modules())
        initial_weights = _copy_weights(trainer)
        final_weights = _fit_and_copy_weights(trainer)
        changed_names = [name for name in final_weights if not final_weights[name].equal(initial_weights[name])]
        assert changed_names, "training changed no tensor of the model"
        for name in changed_names:
            module = model.get_submodule(name.rpartition(".")[0])
            assert module in mutable_modules, f"frozen tensor {name!r} changed"

    def test_resumed_equals_uninterrupted(self) -> None:
        interrupted_trainer = self.create_trainer()
        resumed_trainer = self.create_trainer()
        next(interrupted_trainer.fit())
        torch.manual_seed(1)  # A restart does not preserve the global generator's state.
        resumed_trainer.load_state_dict(interrupted_trainer.get_trainable_weights(), interrupted_trainer.state_dict())
        resumed_weights = _fit_and_copy_weights(resumed_trainer)
        expected_weights = _fit_and_copy_weights(self.create_trainer())
        torch.testing.assert_close(resumed_weights, expected_weights, rtol=0, atol=0)

    def test_two_workers_equal_one(self) -> None:
        with tempfile.TemporaryDirectory() as directory:
            # The fork server imports torch once for all contracts.
            torch.multiprocessing.set_forkserver_preload([__name__])
            torch.multiprocessing.start_processes(_run_worker, (self, directory), nprocs=2, start_method="forkserver")
            expected_weights = self.fit_on_device(CPU)
            for rank in range(2):
                worker_weights = torch.load(Path(directory, f"{rank}.pt"))
                torch.testing.assert_close(worker_weights, expected_weights, rtol=1e-4, atol=1e-5)

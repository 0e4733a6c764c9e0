import gc

import numpy as np
import pytest
import torch
from unit.methods.test_methods import CONTRACTS

from raysfda.methods.base import Batch
from raysfda.testing import BATCH_SIZE, CPU, IMAGE_COUNT, increase_adam_epsilon
from raysfda.training.device import Device
from raysfda.training.loop import make_generator

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")]
ConmixContract = CONTRACTS[0]
BACKBONES = ("test_resnet", "test_vit", "test_convnext", "test_efficientnet")


def train_first_epoch(contract, device):
    return next(contract().create_trainer(device=device).fit())


@pytest.mark.parametrize("contract", CONTRACTS)
def test_gpu_losses_match_cpu_losses(contract):
    cpu_metrics = train_first_epoch(contract, CPU).metrics
    gpu_metrics = train_first_epoch(contract, Device.detect("fp32")).metrics
    assert gpu_metrics == pytest.approx(cpu_metrics, rel=0.1, abs=0.05)
    assert train_first_epoch(contract, Device.detect()).predictions.probs.isfinite().all()


@pytest.mark.parametrize(
    ("contract", "backbone", "frozen_stages"),
    [
        *((contract, "test_resnet", 0) for contract in CONTRACTS),
        *((ConmixContract, backbone, 2) for backbone in BACKBONES),
    ],
)
def test_graph_replay_matches_eager_training(contract, backbone, frozen_stages):
    graph_trainer = contract().create_trainer(backbone, Device.detect("fp32"), frozen_stages)
    eager_trainer = contract().create_trainer(backbone, Device.detect("fp32"), frozen_stages)
    eager_trainer.graph_runner = None
    for trainer in (graph_trainer, eager_trainer):
        trainer.method.config = trainer.method.config.model_copy(update={"epochs": 4})
        increase_adam_epsilon(trainer)
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            list(trainer.fit())
    assert len(graph_trainer.graph_runner.captured_passes) == len(graph_trainer.objectives)
    torch.testing.assert_close(
        graph_trainer.get_trainable_weights(), eager_trainer.get_trainable_weights(), rtol=1e-3, atol=1e-4
    )


def test_replayable_is_not_inherited():
    class SubclassContract(ConmixContract):
        method = type("ConmixSubclass", (ConmixContract.method,), {})

    assert SubclassContract().create_trainer(device=Device.detect()).graph_runner is None


def test_synchronizing_backbone_runs_eagerly():
    trainer = ConmixContract().create_trainer(device=Device.detect())
    output_sums = []
    trainer.method.model.backbone.register_forward_hook(
        lambda module, inputs, output: output_sums.append(output.sum().item())
    )
    list(trainer.fit())
    assert not trainer.graph_runner.captured_passes
    assert len(output_sums) == 6 + 3  # Training steps and prediction passes.


@pytest.mark.parametrize("contract", CONTRACTS)
def test_training_step_does_not_synchronize(contract):
    trainer = contract().create_trainer(device=Device.detect())
    list(trainer.fit())
    indices = np.arange(BATCH_SIZE)
    images = trainer.device.cache_images(trainer.store)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for step in range(30):  # Enough steps to sample every augmentation.
            batch = Batch(images.take(indices), trainer.device.to_device(indices), make_generator(step), 1.0)
            losses = trainer._train_step(step % len(trainer.objectives), batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(loss.isfinite() for loss in losses.values())


def test_gpu_image_cache_matches_the_store():
    store = ConmixContract().create_trainer().store
    indices = np.array([IMAGE_COUNT - 1, 0, 7, 7])
    images = Device.detect().cache_images(store).take(indices)
    assert images.is_cuda
    assert np.array_equal(images.cpu(), store.take(indices))


def test_trials_do_not_leak_gpu_memory():
    def measure_memory_after_trial():
        list(ConmixContract().create_trainer(device=Device.detect()).fit())
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    reserved_bytes = [measure_memory_after_trial() for _ in range(5)]
    assert reserved_bytes[-1] <= reserved_bytes[0]

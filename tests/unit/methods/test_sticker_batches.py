"""Which images of a batch get a sticker, and which modules Sticker's losses train."""

import pytest
import torch

from raysfda.methods.base import Batch
from raysfda.methods.sticker import Sticker
from raysfda.testing import CPU, STORED_IMAGE_SIZE, MethodContract
from raysfda.training.inference import predict_store
from raysfda.training.loop import make_generator

GOAL_LOSSES = ["self_training", "diversity"]


def create_trainer(**overrides):
    class Contract(MethodContract):
        method = Sticker
        settings = overrides

    trainer = Contract().create_trainer()
    trainer.method.start_epoch(predict_store(trainer.method.model, trainer.store, CPU))
    trainer.activate_objective(0)
    return trainer


def compute_losses_on_black_images(trainer, batch_size):
    images = torch.zeros(batch_size, STORED_IMAGE_SIZE, STORED_IMAGE_SIZE, 3, dtype=torch.uint8)
    return trainer.objectives[0].losses(Batch(images, torch.arange(batch_size), make_generator(0), 0))


@pytest.mark.parametrize(
    ("overrides", "batch_size", "expected_passes"),
    [
        ({}, 6, [[1, 1, 1], [1, 1, 1, 0, 0, 0]]),
        ({}, 2, [[1, 1], [1, 1]]),
        ({"sticker": {"fraction": 0}}, 4, [[1, 1], [1, 1, 0, 0]]),
        ({"sticker": {"fraction": 0}, "losses": GOAL_LOSSES}, 4, [[0, 0, 0, 0]]),
        ({"sticker": {"keep_clean": True}, "losses": GOAL_LOSSES}, 4, [[0, 0, 0, 0, 1, 1]]),
        ({"sticker": {"fraction": 1, "keep_clean": True}}, 2, [[1, 1], [0, 0, 1, 1]]),
    ],
)
def test_stickered_images_in_each_backbone_pass(overrides, batch_size, expected_passes):
    trainer = create_trainer(**overrides)
    passes = []

    def record_pass(backbone_pass, images):
        passes.append(images.flatten(1).any(1).tolist())
        return backbone_pass(images)

    trainer.method.model.run_backbone = record_pass
    compute_losses_on_black_images(trainer, batch_size)
    assert passes == expected_passes


def test_subsidiary_weight_scales_only_the_subsidiary_loss():
    unweighted = compute_losses_on_black_images(create_trainer(subsidiary_weight=1), 6)
    weighted = compute_losses_on_black_images(create_trainer(subsidiary_weight=0.25), 6)
    torch.testing.assert_close(weighted, unweighted | {"subsidiary": unweighted["subsidiary"] / 4})


@pytest.mark.parametrize("train_classifier", [False, True])
def test_train_classifier(train_classifier):
    trainer = create_trainer(train_classifier=train_classifier, epochs=1)
    classifier = trainer.method.model.classifier
    initial_weight = classifier.weight_v.clone()
    list(trainer.fit())
    assert torch.equal(classifier.weight_v, initial_weight) != train_classifier

from typing import ClassVar, get_args

import pytest
import torch
from tiny import create_untrained_classifier

from raysfda.data.stickers import Task
from raysfda.errors import InputError
from raysfda.methods import conmix
from raysfda.methods.base import Batch, Context
from raysfda.methods.distill import Distill
from raysfda.methods.registry import METHODS
from raysfda.methods.sticker_source import StickerGoal, StickerHead, StickerSourceSettings
from raysfda.methods.supervised import Supervised, split_stratified
from raysfda.models.backbones import split_stages
from raysfda.testing import CPU, MethodContract
from raysfda.training.inference import predict_store
from raysfda.training.loop import make_equal_batches, make_generator


class TestConmix(MethodContract):
    method = METHODS["conmix"]


class TestSticker(MethodContract):
    method = METHODS["sticker"]


class TestStickerSupplement(TestSticker):
    settings: ClassVar = {
        "goal_loss": "entropy",
        "optimiser": "round_robin",
        "train_classifier": False,
        "sticker": {"fraction": 1.0, "keep_clean": True},
    }


class TestGuided(MethodContract):
    method = METHODS["guided"]
    settings: ClassVar = {"nuclear_weight": 1, "mixup_alpha": 0.3, "strong": True}


class TestShot(MethodContract):
    method = METHODS["shot"]


class TestNrc(MethodContract):
    method = METHODS["nrc"]


class TestAad(MethodContract):
    method = METHODS["aad"]


class TestSupervised(MethodContract):
    method = Supervised
    labelled = True


class TestDistill(TestSupervised):
    method = Distill


class TestStickerGoal(TestSupervised):
    method = StickerGoal


class TestStickerHead(TestSupervised):
    method = StickerHead


CONTRACTS = [
    *(TestConmix, TestSticker, TestStickerSupplement, TestGuided, TestShot, TestNrc, TestAad),
    *(TestSupervised, TestDistill, TestStickerGoal, TestStickerHead),
]


def test_every_method_has_a_contract():
    assert {contract.method for contract in CONTRACTS} >= set(METHODS.values())


def test_conmix_pairs_weak_and_strong_views_of_the_same_images(monkeypatch):
    trainer = TestConmix().create_trainer()
    pixel_values = []
    monkeypatch.setattr(conmix, "apply_rand_augment", lambda images, rng: images)
    trainer.method.start_epoch(predict_store(trainer.method.model, trainer.store, CPU))
    trainer.method.model.register_forward_pre_hook(
        lambda module, inputs: pixel_values.append(inputs[0][:, 0, 0, 0].tolist())
    )
    for indices in (torch.tensor([1, 2, 3]), torch.tensor([7, 8, 9])):
        constant_images = indices.byte()[:, None, None, None].expand(3, 37, 37, 3).contiguous()
        trainer.method.compute_losses(Batch(constant_images, indices, make_generator(0), 0))
    assert pixel_values == [[1, 2, 3, 1, 2, 3], [7, 8, 9, 7, 8, 9]]


def test_round_robin_sticker_uses_one_adam_per_loss_and_freezes_the_classifier():
    trainer = TestStickerSupplement().create_trainer()
    initial_weight = trainer.method.model.classifier.weight_v.clone()
    list(trainer.fit())
    step_counts = [{state["step"].item() for state in adam.state.values()} for adam in trainer.optimizers]
    assert step_counts == [{2}] * 3
    assert torch.equal(initial_weight, trainer.method.model.classifier.weight_v)


@pytest.mark.parametrize(
    ("backbone", "last_stage_start"),
    [
        ("test_resnet", "layer4"),
        ("test_vit", "blocks.5"),
        ("test_convnext", "stages.3"),
        ("mobilenetv3_small_050", "blocks.4"),
    ],
)
def test_subsidiary_head_branches_before_the_last_stage(backbone, last_stage_start):
    model = create_untrained_classifier(backbone)
    StickerHead(model, StickerSourceSettings(sticker={"tasks": get_args(Task)}), Context(1, 0))
    assert split_stages(model)[-1][0] == last_stage_start
    task_logits = model.subsidiary(model, torch.rand(4, 32, 32, 3) * 255)
    assert [logits.shape[1] for logits in task_logits] == [11, 5, 5, 5, 5, 5]
    task_logits[0].square().sum().backward()
    for stage_index, module_names in enumerate(split_stages(model)):
        stage = torch.nn.ModuleList(map(model.backbone.get_submodule, module_names))
        assert {parameter.grad is not None for parameter in stage.parameters()} == {stage_index < 3}


def test_sticker_head_rejects_a_backbone_without_stages():
    model = create_untrained_classifier("test_resnet")
    del model.backbone.feature_info
    with pytest.raises(InputError, match=r"cannot be split.*Use a backbone"):
        StickerHead.check(model, StickerSourceSettings())


@pytest.mark.parametrize("image_count", [1, 2, 5, 64, 65, 129, 1000])
def test_batches_cover_every_image_and_have_at_least_two(image_count):
    batches = make_equal_batches(torch.arange(image_count), 64, make_generator(0))
    assert set(batches.flatten().tolist()) == set(range(image_count))
    assert 2 <= batches.shape[1] <= 64
    assert batches.numel() <= image_count + len(batches)


def test_holdout_is_stratified_and_excludes_unlabeled_images():
    labels = torch.tensor([0] * 50 + [1] * 20 + [2] + [-1] * 5)
    train_indices, holdout_indices = split_stratified(labels, 0.1, seed=0)
    assert labels[holdout_indices].bincount().tolist() == [5, 2]
    assert labels[train_indices].bincount().tolist() == [45, 18, 1]
    assert not set(train_indices.tolist()) & set(holdout_indices.tolist())

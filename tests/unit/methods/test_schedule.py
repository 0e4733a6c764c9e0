"""The number of steps, and the learning rate of each parameter at each step."""

import math

import pytest
import torch
from tiny import create_untrained_classifier

from raysfda.errors import InputError
from raysfda.methods.shot import Shot, ShotSettings
from raysfda.testing import MethodContract
from raysfda.training.loop import make_equal_batches, make_generator


def create_trainer(**overrides):
    """Return a trainer whose images make three batches."""

    class Contract(MethodContract):
        method = Shot
        settings = overrides

    return Contract().create_trainer()


def record_head_learning_rates(trainer):
    learning_rates = []
    trainer.optimizers[0].register_step_post_hook(
        lambda optimizer, args, kwargs: learning_rates.append(optimizer.param_groups[1]["lr"])
    )
    return learning_rates


@pytest.mark.parametrize(("min_steps", "expected_step_count"), [(0, 6), (6, 6), (7, 8), (14, 14)])
def test_min_steps_lengthens_epochs_without_adding_any(min_steps, expected_step_count):
    trainer = create_trainer(epochs=2, min_steps=min_steps)
    learning_rates = record_head_learning_rates(trainer)
    assert [output.number for output in trainer.fit()] == [1, 2]
    assert len(learning_rates) == expected_step_count


def test_each_additional_pass_is_a_new_permutation():
    batches = make_equal_batches(torch.arange(12), 4, make_generator(0), min_steps=7)
    assert batches.shape == (7, 4)
    first_pass, second_pass = batches[:6].view(2, 12).tolist()
    assert sorted(first_pass) == sorted(second_pass) == list(range(12))
    assert first_pass != second_pass


@pytest.mark.parametrize(
    ("schedule", "compute_multiplier"),
    [
        ("inverse", lambda t: 1 / (1 + 10 * t) ** 0.75),
        ("cosine", lambda t: math.cos(math.pi * t / 2) ** 2),
        ("constant", lambda t: 1),
    ],
)
def test_schedule_spans_all_steps(schedule, compute_multiplier):
    trainer = create_trainer(lr=0.02, lr_schedule=schedule, min_steps=8)
    learning_rates = record_head_learning_rates(trainer)
    list(trainer.fit())
    assert learning_rates == pytest.approx([0.02 * compute_multiplier(step / 8) for step in range(8)])


@pytest.mark.parametrize(("ratio", "expected_lr", "expected_group_count"), [(None, 0.1, 2), (0.5, 0.5, 3)])
def test_last_stage_learning_rate(ratio, expected_lr, expected_group_count):
    trainer = create_trainer(lr=1, backbone_lr_ratio=0.1, last_stage_lr_ratio=ratio)
    groups = trainer.optimizers[0].param_groups
    assert len(groups) == expected_group_count  # Stored optimizer states depend on it.
    learning_rates = {parameter: group["initial_lr"] for group in groups for parameter in group["params"]}
    model = trainer.method.model
    for name, parameter in model.backbone.named_parameters():
        assert learning_rates[parameter] == (expected_lr if name.startswith("layer4.") else 0.1)
    assert {learning_rates[parameter] for parameter in model.bottleneck.parameters()} == {1}


def test_last_stage_learning_rate_requires_a_backbone_with_stages():
    model = create_untrained_classifier("test_resnet")
    del model.backbone.feature_info
    Shot.check(model, ShotSettings())
    with pytest.raises(InputError, match="stages"):
        Shot.check(model, ShotSettings(last_stage_lr_ratio=1))

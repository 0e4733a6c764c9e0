"""The lower bound on time: only the backbone's forward and backward passes, on resident tensors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self
from unittest.mock import patch

import torch
from torch import Tensor, nn

from benchmarks.common import measure_seconds
from raysfda.models.classifier import Classifier, ModelSpec, make_backbone
from raysfda.training.device import has_fast_bf16

ExecutionMode = tuple[bool, bool]  # Whether to use bf16, and whether to use channels-last.


@dataclass(frozen=True)
class RecordedPass:
    """One call of the backbone. Both tuples are empty for an inference pass."""

    batch_size: int
    requires_grad: tuple[bool, ...] = ()  # For each parameter.
    training: tuple[bool, ...] = ()  # For each module.


def _describe_training_pass(backbone: nn.Module, batch_size: int) -> RecordedPass:
    return RecordedPass(
        batch_size,
        requires_grad=tuple(parameter.requires_grad for parameter in backbone.parameters()),
        training=tuple(module.training for module in backbone.modules()),
    )


@contextmanager
def record_backbone_passes() -> Iterator[list[RecordedPass]]:
    """Yield a list that receives every backbone pass of every `Classifier`."""
    passes: list[RecordedPass] = []
    original_pool = Classifier.pool

    def record_and_pool(model: Classifier, images: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            passes.append(_describe_training_pass(model.backbone, len(images)))
        else:
            passes.append(RecordedPass(len(images)))
        return original_pool(model, images)

    with patch.object(Classifier, "pool", record_and_pool):
        yield passes


class BareBackbone:
    """Replays recorded passes on random inputs."""

    def __init__(self, backbone: nn.Module, image_size: int, device: str) -> None:
        self.backbone = backbone
        self.image_size = image_size
        self.device = device
        self.mode: ExecutionMode = (False, False)
        self._memory_format = torch.contiguous_format
        self._inputs: dict[int, Tensor] = {}  # By batch size.

    @classmethod
    def from_spec(cls, spec: ModelSpec, mode: ExecutionMode | None = None) -> Self:
        """Build the backbone of `spec` in `mode`, or in the fastest mode if that is None."""
        device = "cuda" if torch.cuda.is_available() else "cpu"
        backbone = make_backbone(spec.backbone, **spec.backbone_args).to(device)
        bare = cls(backbone, spec.image_size, device)
        bare._set_mode(mode or bare._find_fastest_mode())
        return bare

    def run(self, passes: Sequence[RecordedPass]) -> None:
        self._allocate_inputs(passes)
        use_bf16, _ = self.mode
        previous = None
        for recorded in passes:
            if recorded != previous:
                self._apply_flags(recorded)
                previous = recorded
            with (
                torch.set_grad_enabled(bool(recorded.requires_grad)),
                torch.autocast(self.device, torch.bfloat16, enabled=use_bf16),
            ):
                features = self.backbone(self._inputs[recorded.batch_size])
            if features.requires_grad:
                features.float().square().mean().backward()
                self.backbone.zero_grad()

    def _set_mode(self, mode: ExecutionMode) -> None:
        _, channels_last = mode
        self.mode = mode
        self._inputs.clear()
        self._memory_format = torch.channels_last if channels_last else torch.contiguous_format
        self.backbone.to(memory_format=self._memory_format)  # type: ignore[call-overload]

    def _find_fastest_mode(self) -> ExecutionMode:
        # Timing emulated bf16 would take minutes.
        bf16_options = {False, has_fast_bf16(torch.device(self.device))}
        modes = [(bf16, channels_last) for bf16 in bf16_options for channels_last in (True, False)]
        return min(modes, key=self._time_mode)

    def _time_mode(self, mode: ExecutionMode) -> float:
        self._set_mode(mode)
        is_cuda = self.device == "cuda"
        batch_size = 128 if is_cuda else 8
        step_count = 4 if is_cuda else 1  # One GPU step would time only the kernel launches.
        passes = [_describe_training_pass(self.backbone.train(), batch_size)] * step_count
        return min(measure_seconds(lambda: self.run(passes)) for _ in range(2))

    def _allocate_inputs(self, passes: Sequence[RecordedPass]) -> None:
        size = self.image_size
        for batch_size in {recorded.batch_size for recorded in passes} - self._inputs.keys():
            images = torch.randn(batch_size, 3, size, size, device=self.device)
            self._inputs[batch_size] = images.contiguous(memory_format=self._memory_format)

    def _apply_flags(self, recorded: RecordedPass) -> None:
        self.backbone.eval()
        for parameter, flag in zip(self.backbone.parameters(), recorded.requires_grad, strict=False):
            parameter.requires_grad_(flag)
        for module, flag in zip(self.backbone.modules(), recorded.training, strict=False):
            module.training = flag

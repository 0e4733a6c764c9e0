"""CUDA graphs of the backbone's training passes.

On a fast GPU, launching a backbone's kernels individually takes as long as running them. A graph
replay removes that overhead, so the CPU can prepare the next batch concurrently.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from raysfda.models.classifier import BackbonePass


@dataclass(frozen=True)
class _CapturedPass:
    """A forward graph and a backward graph, and their static input and output tensors."""

    forward_graph: torch.cuda.CUDAGraph
    backward_graph: torch.cuda.CUDAGraph
    images: Tensor
    output: Tensor
    output_gradient: Tensor
    parameters: list[nn.Parameter]
    parameter_gradients: tuple[Tensor | None, ...]


def _capture_pass(
    backbone_pass: BackbonePass, images: Tensor, parameters: list[nn.Parameter], memory_pool: Any
) -> _CapturedPass:
    """Capture both graphs. No kernel runs, so batch normalization statistics do not change."""
    static_images = torch.empty_like(images)
    forward_graph = torch.cuda.CUDAGraph()
    backward_graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(forward_graph, memory_pool):
        output = backbone_pass(static_images)
    output_gradient = torch.empty_like(output)
    with torch.cuda.graph(backward_graph, memory_pool):
        gradients = torch.autograd.grad(output, parameters, output_gradient, allow_unused=True)
    return _CapturedPass(
        forward_graph=forward_graph,
        backward_graph=backward_graph,
        images=static_images,
        output=output.detach(),
        output_gradient=output_gradient,
        parameters=parameters,
        parameter_gradients=gradients,
    )


class _GraphReplay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, captured_pass: _CapturedPass, images: Tensor, *parameters: Tensor) -> Tensor:
        ctx.captured_pass = captured_pass
        captured_pass.images.copy_(images)
        captured_pass.forward_graph.replay()
        return captured_pass.output.clone()

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        ctx.captured_pass.output_gradient.copy_(output_gradient)
        ctx.captured_pass.backward_graph.replay()
        gradients = ctx.captured_pass.parameter_gradients
        return None, None, *(None if gradient is None else gradient.detach() for gradient in gradients)


class CudaGraphRunner:
    """A replacement for `Classifier.run_backbone` that replays one captured pass for each objective.

    An objective's first step runs eagerly and its second step is captured. Only the first backbone
    pass of a step is replayed, because a second replay would overwrite its activations.

    Args:
        backbone: The module whose parameters receive gradients.
        run_backbone: The eager implementation.
    """

    def __init__(self, backbone: nn.Module, run_backbone: Callable[[BackbonePass, Tensor], Tensor]) -> None:
        self.captured_passes: dict[int, _CapturedPass] = {}
        self._backbone = backbone
        self._run_backbone = run_backbone
        self._is_capturable: dict[int, bool] = {}
        self._objective_index: int | None = None
        # Steps never overlap, so all graphs share one memory pool.
        self._memory_pool = torch.cuda.graph_pool_handle()

    def start_step(self, objective_index: int) -> None:
        self._objective_index = objective_index

    def __call__(self, backbone_pass: BackbonePass, images: Tensor) -> Tensor:
        eager_pass = partial(self._run_backbone, backbone_pass)
        index = self._objective_index
        if index is None or not torch.is_grad_enabled():
            return eager_pass(images)
        self._objective_index = None
        if index not in self._is_capturable:
            output, has_synchronized = _run_and_detect_synchronization(eager_pass, images)
            self._is_capturable[index] = output.requires_grad and not has_synchronized
            return output
        if not self._is_capturable[index]:
            return eager_pass(images)
        if index not in self.captured_passes:
            parameters = [parameter for parameter in self._backbone.parameters() if parameter.requires_grad]
            self.captured_passes[index] = _capture_pass(eager_pass, images, parameters, self._memory_pool)
        captured_pass = self.captured_passes[index]
        return _GraphReplay.apply(captured_pass, images, *captured_pass.parameters)


def _run_and_detect_synchronization(backbone_pass: BackbonePass, images: Tensor) -> tuple[Tensor, bool]:
    """Return the output, and whether the pass synchronized with the host, which prevents capture."""
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            output = backbone_pass(images)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return output, any("called a synchronizing" in str(warning.message) for warning in caught_warnings)

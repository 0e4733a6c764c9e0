"""The device and precision of the backbone, and the collectives between the workers of one job."""

import ctypes
import platform
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from raysfda.data.augment import copy_to_device
from raysfda.data.store import ImageStore
from raysfda.errors import InputError
from raysfda.models.classifier import BackbonePass, Classifier

Precision = Literal["auto", "bf16", "fp32"]

_M_TRIM_THRESHOLD = -1  # From mallopt(3).
_M_MMAP_MAX = -4
_MAX_CACHED_MEMORY_FRACTION = 0.1
_uses_gpu: bool | None = None  # Set by `reserve_device`.


class PeerLostError(RuntimeError):
    """A collective failed because another worker of the job exited."""


@contextmanager
def reserve_device(gpu_count: float | None) -> Iterator[None]:
    """Bind `Device.detect` in this process to a reservation.

    Args:
        gpu_count: 0 selects the CPU even if a GPU is visible. A positive value requires a usable
            GPU. None selects a GPU if there is one.
    """
    global _uses_gpu
    if gpu_count and (error := probe_gpu()):
        raise InputError(
            f"A GPU is reserved on {platform.node()}, but torch {torch.__version__} cannot use it: {error} "
            "Run `raysfda doctor`, or train on the CPU with --set resources.gpus=0."
        )
    previous_value = _uses_gpu
    _uses_gpu = None if gpu_count is None else gpu_count > 0
    try:
        yield
    finally:
        _uses_gpu = previous_value


def probe_gpu(device: str = "cuda") -> str | None:
    """Run a kernel on `device`, and return the first line of the error if that fails."""
    try:
        torch.ones(2, device=device).sum().item()
    except torch.OutOfMemoryError:  # The context works. The job reports this error itself.
        return None
    except (RuntimeError, AssertionError) as error:  # A CPU-only build raises AssertionError.
        return str(error).strip().partition("\n")[0].rstrip(".") + "."
    return None


def has_fast_bf16(device: torch.device) -> bool:
    """Return whether `device` has bf16 instructions. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))


@cache
def disable_malloc_trim() -> None:
    """Set glibc's M_MMAP_MAX to 0 and maximize M_TRIM_THRESHOLD, so freed memory is reused without page faults."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


@contextmanager
def _translate_collective_errors() -> Iterator[None]:
    """Gloo reports a closed connection as a plain RuntimeError."""
    try:
        yield
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except RuntimeError as error:
        raise PeerLostError(str(error)) from error


class _AllGather(torch.autograd.Function):
    """Every worker computes the same loss from the output, so each needs only its own shard of the gradient."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor) -> Tensor:
        shards = [torch.empty_like(shard) for _ in range(dist.get_world_size())]
        with _translate_collective_errors():
            dist.all_gather(shards, shard)
        return torch.cat(shards)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        world_size = dist.get_world_size()
        return gradient.chunk(world_size)[dist.get_rank()] * world_size  # `all_reduce_mean` divides by it.


class Images(Protocol):
    def __len__(self) -> int: ...

    def take(self, indices: np.ndarray, /) -> np.ndarray | Tensor: ...


@dataclass(frozen=True)
class _GpuImages:
    pixels: Tensor

    def __len__(self) -> int:
        return len(self.pixels)

    def take(self, indices: np.ndarray, /) -> Tensor:
        return self.pixels.index_select(0, copy_to_device(torch.as_tensor(indices), self.pixels.device))


@dataclass(frozen=True)
class Device:
    device: torch.device
    bf16: bool
    rank: int = 0
    world_size: int = 1

    @classmethod
    def detect(cls, precision: Precision = "auto") -> "Device":
        """Return the reserved device, or a GPU if there is no reservation and one is available."""
        uses_gpu = torch.cuda.is_available() if _uses_gpu is None else _uses_gpu
        device = torch.device("cuda", torch.cuda.current_device()) if uses_gpu else torch.device("cpu")
        bf16 = has_fast_bf16(device) if precision == "auto" else precision == "bf16"
        if uses_gpu:
            torch.backends.cudnn.benchmark = True
            torch.backends.cudnn.allow_tf32 = precision != "fp32"
        if dist.is_available() and dist.is_initialized():
            return cls(device, bf16, dist.get_rank(), dist.get_world_size())
        return cls(device, bf16)

    def __str__(self) -> str:
        is_gpu = self.device.type == "cuda"
        hardware = torch.cuda.get_device_name(self.device) if is_gpu else f"{torch.get_num_threads()} thread(s)"
        workers = f", {self.world_size} workers" if self.world_size > 1 else ""
        return f"{self.device.type} ({hardware}), {'bf16' if self.bf16 else 'fp32'}{workers}"

    def prepare_model(self, module: nn.Module, model: Classifier) -> None:
        """Move `module`, which is or contains `model`, to this device."""
        if self.world_size > 1 and self.device.type == "cuda":  # SyncBatchNorm rejects CPU tensors.
            from timm.layers import convert_sync_batchnorm  # torch's drops the activation of timm's fused layers.

            for name, submodule in model.named_modules():
                if name in ("backbone", "subsidiary.stage"):
                    convert_sync_batchnorm(submodule)
        module.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        model.run_backbone = self.run_backbone

    def to_device(self, array: np.ndarray | Tensor) -> Tensor:
        return copy_to_device(torch.as_tensor(array), self.device)

    def cache_images(self, store: ImageStore) -> Images:
        """Return a copy of `store` on the GPU if it needs a small fraction of the free memory, else `store`."""
        if self.device.type != "cuda":
            return store
        image = store.take([0])[0]
        if len(store) * image.nbytes >= _MAX_CACHED_MEMORY_FRACTION * torch.cuda.mem_get_info()[0]:
            return store
        pixels = torch.empty(len(store), *image.shape, dtype=torch.uint8, device=self.device)
        for indices in torch.arange(len(store)).split(64):
            pixels[indices[0] : indices[-1] + 1] = self.to_device(store.take(indices.numpy()))
        return _GpuImages(pixels)

    def get_inference_batch_size(self, image_size: int) -> int:
        # A CPU is fastest while the activations fit in its cache.
        pixel_count = (128 if self.device.type == "cuda" else 8) * 224**2
        return self.world_size * max(1, min(512, pixel_count // image_size**2))

    def run_backbone(self, backbone_pass: BackbonePass, images: Tensor) -> Tensor:
        """Shard only the backbone and gather its output, because the losses couple the whole batch."""
        image_count = len(images)
        if self.world_size > 1:
            shard_size = -(-image_count // self.world_size)
            images = images[(self.rank * shard_size + torch.arange(shard_size, device=self.device)) % image_count]
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16):
            pooled = backbone_pass(images).float()
        return _AllGather.apply(pooled.contiguous())[:image_count] if self.world_size > 1 else pooled

    def all_reduce_mean(self, tensors: Iterable[Tensor]) -> None:
        """Average `tensors` over all workers, in place."""
        if self.world_size > 1 and (tensors := list(tensors)):
            buffer = torch.cat([tensor.flatten() for tensor in tensors]).div_(self.world_size)
            with _translate_collective_errors():
                dist.all_reduce(buffer)
            for tensor, mean in zip(tensors, buffer.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(mean.view(tensor.shape))

    def broadcast_from_rank_zero(self, value: Any) -> Any:
        objects = [value]
        if self.world_size > 1:
            with _translate_collective_errors():
                dist.broadcast_object_list(objects)
        return objects[0]

"""The checks that `raysfda doctor` runs on each node."""

import importlib.metadata
import platform
import shutil
from dataclasses import dataclass

from raysfda import __version__
from raysfda.storage import StoragePath, get_cache_directory, probe_shared_directory
from raysfda.training.device import probe_gpu

MIN_FREE_CACHE_BYTES = 2 * 10**9  # About 10,000 images at 224 px.
_COMPARED_PACKAGES = ("ray", "torch", "torchvision", "timm", "pyarrow", "pydantic")


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    remedy: str  # Shown only if the check failed.
    node: str | None = None


def get_versions() -> dict[str, str]:
    packages = {name: importlib.metadata.version(name).partition("+")[0] for name in _COMPARED_PACKAGES}
    return {"python": ".".join(platform.python_version_tuple()[:2]), "raysfda": __version__, **packages}


def check_versions(driver_versions: dict[str, str]) -> Check:
    versions = get_versions()
    detail = ", ".join(
        f"{name} {version}" + ("" if version == driver_versions[name] else f" (driver: {driver_versions[name]})")
        for name, version in versions.items()
    )
    return Check("versions", versions == driver_versions, detail, "Run the same image on every node.")


def check_gpus(gpu_count: int) -> list[Check]:
    """Run a kernel on each of the `gpu_count` GPUs that Ray schedules on this node."""
    import torch

    if platform.system() == "Darwin" or not gpu_count:
        remedy = "Start Ray on this node with --num-gpus, or set resources.gpus=0 to train on its CPUs."
        has_unscheduled_gpu = torch.cuda.is_available()
        detail = "torch has a GPU that Ray does not schedule" if has_unscheduled_gpu else "none; it trains on CPUs"
        return [Check("GPU", not has_unscheduled_gpu, detail, remedy)]
    remedy = (
        "Install a CUDA build of torch and an NVIDIA driver that supports it. In Docker, use the NVIDIA runtime with "
        "NVIDIA_VISIBLE_DEVICES=all. To train on CPUs instead, set resources.gpus=0."
    )
    checks = []
    for index in range(gpu_count):
        error = probe_gpu(f"cuda:{index}")
        checks.append(Check(f"GPU {index}", not error, error or torch.cuda.get_device_name(index), remedy))
    return checks


def check_cache_space() -> Check:
    remedy = "Free some space, or set RAYSFDA_CACHE to a writable directory on a larger disk."
    try:
        directory = get_cache_directory()
    except OSError as error:
        return Check("cache", False, str(error), remedy)
    free_bytes = shutil.disk_usage(directory).free
    return Check("cache", free_bytes >= MIN_FREE_CACHE_BYTES, f"{free_bytes / 1e9:.1f} GB free in {directory}", remedy)


def check_output_access(marker_path: StoragePath, marker_content: bytes, remedy: str) -> Check:
    error = probe_shared_directory(marker_path, marker_content)
    return Check("OUT", not error, error or f"can read and write {marker_path.parent}", remedy)

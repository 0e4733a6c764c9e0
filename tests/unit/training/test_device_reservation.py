import pytest
import torch

from raysfda.errors import InputError
from raysfda.training.device import Device, reserve_device


def test_zero_gpus_selects_cpu_although_gpu_is_visible(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with reserve_device(0):
        assert str(Device.detect("fp32")) == f"cpu ({torch.get_num_threads()} thread(s)), fp32"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("gpu_count", [1, 0.25])
def test_unusable_reserved_gpu_raises(gpu_count):
    with pytest.raises(InputError, match=r"A GPU is reserved.*resources\.gpus=0"), reserve_device(gpu_count):
        pass

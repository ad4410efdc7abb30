"""Device capabilities, and operations whose behaviour differs between devices."""

import torch
from torch import Tensor

from swarmfit.compute.thread_pool import CPU

DEVICE_TYPES_WITHOUT_FLOAT64 = {"mps"}


def get_widest_dtype(device: torch.device) -> torch.dtype:
    """Return the most precise floating-point dtype that `device` supports."""
    return torch.float32 if device.type in DEVICE_TYPES_WITHOUT_FLOAT64 else torch.float64


def get_float64_device(device: torch.device) -> torch.device:
    """Return `device` if it supports float64, and otherwise the CPU."""
    return CPU if device != CPU and device.type in DEVICE_TYPES_WITHOUT_FLOAT64 else device


def compute_median(values: Tensor) -> Tensor:
    """Return the lower median along the first axis, ignoring NaN.

    `torch.nanmedian` is not deterministic on CUDA.
    """
    median_index = ((values == values).sum(0, keepdim=True) - 1).clamp(min=0) // 2
    return values.sort(0).values.gather(0, median_index)[0]

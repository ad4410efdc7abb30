"""Selection of the backend for a tensor's device and dtype."""

import os
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from swarmfit.backends.fallback import FAILED_DEVICES, fall_back_to_torch
from swarmfit.backends.torch import TorchBackend
from swarmfit.errors import require_choice

BACKEND_NAMES = ("torch", "numba", "triton")
MIN_TRITON_CAPABILITY = (8, 0)  # Older GPUs have no TF32 tensor cores.

_TORCH_BACKEND = TorchBackend()


def select_backend(tensor: Tensor) -> TorchBackend:
    """Return the backend that `SWARMFIT_BACKEND` names, or else the fastest for `tensor`."""
    if tensor.dtype not in (torch.float32, torch.float64):
        return _TORCH_BACKEND
    backend = _load_backend(os.environ.get("SWARMFIT_BACKEND"), tensor.device)
    has_failed = FAILED_DEVICES and (backend.name, tensor.device) in FAILED_DEVICES
    return _TORCH_BACKEND if has_failed else backend


def _get_default_name(device: torch.device) -> str:
    if device.type == "cpu":
        return "numba"
    has_triton = device.type == "cuda" and torch.version.cuda and find_spec("triton")
    if has_triton and torch.cuda.get_device_capability(device) >= MIN_TRITON_CAPABILITY:
        return "triton"
    return "torch"


@cache
def _load_backend(name: str | None, device: torch.device) -> TorchBackend:
    name = name or _get_default_name(device)
    require_choice("SWARMFIT_BACKEND", name, BACKEND_NAMES)
    backend = _TORCH_BACKEND
    try:
        if name == "numba":
            from swarmfit.backends.numba import NumbaBackend

            backend = NumbaBackend()
        elif name == "triton":
            from swarmfit.backends.triton import TritonBackend

            backend = TritonBackend()
        backend.check_device(device)
    except (ImportError, NotImplementedError) as error:
        fall_back_to_torch(name, device, error)
    return backend

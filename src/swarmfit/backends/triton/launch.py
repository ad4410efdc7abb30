"""Launching a kernel on the device of its tensors."""

import warnings
from typing import Any

import torch
import triton

IS_INTERPRETED: bool = triton.knobs.runtime.interpret


def launch_kernel(kernel: Any, grid: tuple[int, ...], /, *arguments: Any, **constants: Any) -> None:
    """Launch `kernel` on the device of its first argument, which need not be the current one."""
    # The interpreter computes in NumPy, which would warn about every NaN and overflow.
    ignore_warnings = warnings.catch_warnings(action="ignore", category=RuntimeWarning)
    with ignore_warnings if IS_INTERPRETED else torch.cuda.device_of(arguments[0]):
        kernel[grid](*arguments, **constants, enable_fp_fusion=True)

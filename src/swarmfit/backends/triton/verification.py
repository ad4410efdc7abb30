"""Checking each kernel against torch before its first use.

Kernels are compiled for each shape and setting, so each combination is checked, on a small case
that uses the same compiled kernel.
"""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import perf_counter

import torch
from torch import Tensor

from swarmfit.backends.fallback import FAILED_DEVICES, fall_back_to_torch
from swarmfit.backends.torch import TorchBackend
from swarmfit.backends.torch.distances import use_full_precision

TOLERANCE = 1e-3  # relative to the largest expected value

_LOCK = threading.RLock()
_CHECKED: set[Hashable] = set()
_REPORT_SECONDS: ContextVar[Callable[[float], None] | None] = ContextVar("report", default=None)


@contextmanager
def time_first_uses(report: Callable[[float], None] | None) -> Iterator[None]:
    """Report the duration of each check in this context, which includes compiling its kernels."""
    token = _REPORT_SECONDS.set(report)
    try:
        yield
    finally:
        _REPORT_SECONDS.reset(token)


def is_verified(
    backend: TorchBackend,
    run_case: Callable[..., Iterable[Tensor]],
    device: torch.device,
    *parameters: Hashable,
) -> bool:
    """Return whether `run_case(backend, device, *parameters)` gives the results of torch.

    Each case runs once. After any failure, `backend` is disabled on `device`.
    """
    key = run_case, device, parameters
    with _LOCK:
        if key not in _CHECKED and (backend.name, device) not in FAILED_DEVICES:
            _CHECKED.add(key)  # The case itself calls the methods that it checks.
            start = perf_counter()
            try:
                with time_first_uses(None), torch.no_grad(), use_full_precision(device):
                    actual = run_case(backend, device, *parameters)
                    _compare_results(actual, run_case(TorchBackend(), device, *parameters))
            except torch.OutOfMemoryError, KeyboardInterrupt:
                _CHECKED.remove(key)
                raise
            except Exception as error:  # Triton's errors share no base class.
                fall_back_to_torch(backend.name, device, error)
            if report := _REPORT_SECONDS.get():
                report(perf_counter() - start)
    return (backend.name, device) not in FAILED_DEVICES


def _compare_results(actual_results: Iterable[Tensor], expected_results: Iterable[Tensor]) -> None:
    for actual, expected in zip(actual_results, expected_results, strict=True):
        error, scale = float((actual - expected).abs().max()), float(expected.abs().max())
        if not error <= TOLERANCE * scale:
            raise ArithmeticError(
                f"a kernel differs from torch by {error:g} on values up to {scale:g}"
            )

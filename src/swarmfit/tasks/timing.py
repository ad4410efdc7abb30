"""Timing that excludes the one-time start-up cost of a process's first job."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter

import torch
from torch import Tensor

from swarmfit.backends import select_backend


@dataclass
class Duration:
    """The result of `measure_time`."""

    seconds: float = 0.0


@contextmanager
def measure_time(x: Tensor) -> Iterator[Duration]:
    """Time a block that works on `x`. The `Duration` is complete once the block has ended.

    It excludes importing the backend, and the compilation time that the backend reports.
    """
    duration, compile_times = Duration(), list[float]()
    with select_backend(x).time_compilation(compile_times.append):
        start = _read_clock(x)
        yield duration
        elapsed = _read_clock(x) - start
    duration.seconds = elapsed - sum(compile_times)


def _read_clock(x: Tensor) -> float:
    """Return the time once the device of `x` has finished its queued work."""
    if x.is_cuda:
        torch.cuda.synchronize(x.device)
    return perf_counter()

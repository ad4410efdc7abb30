"""Limiting torch's intra-op threads for the calling thread only.

`torch.set_num_threads` also sets a process-wide count, which each new thread adopts permanently at
its first torch call. The OpenMP and MKL functions that it wraps are thread-local.
"""

import ctypes
from collections.abc import Callable
from pathlib import Path

import torch

# A lookup in torch's extension module also searches its dependencies, except on Windows.
_LIBRARIES = [
    ctypes.PyDLL(str(path))
    for path in (torch._C.__file__, *Path(torch.__file__).parent.glob("lib/libiomp5md.dll"))
]


def _find_setter(symbol: str) -> Callable[[int], int]:
    """Return the C function `symbol`, or a no-op if torch was built without its library."""
    functions = (getattr(library, symbol) for library in _LIBRARIES if hasattr(library, symbol))
    return next(functions, lambda thread_count: 0)


_set_openmp_threads = _find_setter("omp_set_num_threads")
_swap_mkl_threads = _find_setter("MKL_Set_Num_Threads_Local")  # It returns the previous value.


def swap_thread_counts(openmp_count: int, mkl_count: int) -> tuple[int, int]:
    """Set the calling thread's OpenMP and MKL thread counts, and return the previous ones."""
    previous_openmp_count = torch.get_num_threads()  # This runs torch's per-thread initialization.
    _set_openmp_threads(openmp_count)
    return previous_openmp_count, _swap_mkl_threads(mkl_count)

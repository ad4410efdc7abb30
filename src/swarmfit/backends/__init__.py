"""One interface with three implementations: torch, numba on the CPU, and Triton on CUDA.

`TorchBackend` defines every operation in plain torch. The other two override the operations that
they accelerate, and each is imported only when it is selected.
"""

from swarmfit.backends.selection import select_backend

__all__ = ["select_backend"]

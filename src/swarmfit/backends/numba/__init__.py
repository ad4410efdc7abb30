"""The CPU backend: SIMD loops that numba compiles on first use.

Kernels do not check indices, so the Python code that calls them checks shapes first. Inner
loops cast indices to `uintp`, which removes numba's branch for negative indices.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from numba.core.event import install_timer
from torch import Tensor

from swarmfit.backends.interface import (
    Batch,
    BatchSampler,
    MLPSpec,
    ModuleSpec,
    Step,
    SwarmState,
    get_batch_dtype,
)
from swarmfit.backends.losses import Loss
from swarmfit.backends.numba import batches as batch_kernels
from swarmfit.backends.numba import merging
from swarmfit.backends.numba import swarm as swarm_kernels
from swarmfit.backends.numba.network import NumbaNetwork
from swarmfit.backends.numba.points import NumbaPoints
from swarmfit.backends.numba.threads import limit_torch_threads
from swarmfit.backends.torch import TorchBackend
from swarmfit.backends.torch.network import TorchNetwork
from swarmfit.backends.torch.swarm import Iteration

MIN_THREADED_ELEMENTS = 2**15  # For a smaller swarm, waking torch's threads is a net loss.


class NumbaBackend(TorchBackend):
    """Kernels for swarms, float32 MLPs and clustering. Other work falls back to torch."""

    name = "numba"

    def check_device(self, device: torch.device) -> None:
        if device.type != "cpu":
            raise NotImplementedError("it supports only CPU tensors")

    def create_execution_scope(self, position: Tensor) -> AbstractContextManager[None]:
        is_small = position.numel() < MIN_THREADED_ELEMENTS
        return limit_torch_threads() if is_small else nullcontext()

    def time_compilation(self, report: Callable[[float], None]) -> AbstractContextManager[object]:
        return install_timer("numba:compiler_lock", report)

    def draw_uniforms(
        self, swarm: SwarmState, iteration: Iteration, first_counter: int = 0
    ) -> tuple[Tensor, Tensor]:
        return swarm_kernels.draw_uniforms(swarm, int(iteration), first_counter)

    def move_particles(self, swarm: SwarmState, step: Step | Tensor) -> None:
        swarm_kernels.move_particles(swarm, step)

    def update_bests(self, swarm: SwarmState, losses: Tensor) -> None:
        swarm_kernels.update_bests(swarm, losses)

    def draw_batch(self, sampler: BatchSampler, iteration: Iteration) -> Batch:
        return batch_kernels.draw_batch(sampler, int(iteration))

    def prepare_network(
        self, spec: MLPSpec | ModuleSpec, loss: Loss, batches: Batch | BatchSampler
    ) -> TorchNetwork:
        if isinstance(spec, MLPSpec) and get_batch_dtype(batches) == torch.float32:
            return NumbaNetwork(self, spec, loss, batches)
        return super().prepare_network(spec, loss, batches)

    def prepare_points(
        self,
        x: Tensor,
        weight: Tensor | None = None,
        origin: Tensor | None = None,
        min_weight: float = 0.0,
    ) -> NumbaPoints:
        return NumbaPoints(x, weight, origin, min_weight)

    def merge_clusters(self, sums: Tensor, merge_count: int) -> Tensor:
        return merging.merge_clusters(sums, merge_count)

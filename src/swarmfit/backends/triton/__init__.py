"""The CUDA backend: Triton kernels, each checked against torch before its first use.

With `TRITON_INTERPRET=1`, Triton's interpreter runs the same kernels on CPU tensors.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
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
from swarmfit.backends.torch import TorchBackend
from swarmfit.backends.torch.network import TorchNetwork
from swarmfit.backends.torch.points import TorchPoints
from swarmfit.backends.torch.swarm import Iteration
from swarmfit.backends.triton import batches as batch_kernels
from swarmfit.backends.triton import swarm as swarm_kernels
from swarmfit.backends.triton.cases import SwarmSettings, run_batch_case, run_swarm_case
from swarmfit.backends.triton.launch import IS_INTERPRETED
from swarmfit.backends.triton.network import TritonNetwork, choose_tiling
from swarmfit.backends.triton.points import TritonPoints
from swarmfit.backends.triton.verification import is_verified, time_first_uses

MAX_ROWS = 2**30  # Lists of rows are int32.


class TritonBackend(TorchBackend):
    """Runs each operation on a verified Triton kernel, or falls back to torch."""

    name = "triton"

    def check_device(self, device: torch.device) -> None:
        if device.type != "cuda" and not (device.type == "cpu" and IS_INTERPRETED):
            raise NotImplementedError(
                f"expected a CUDA device, or the CPU with TRITON_INTERPRET=1; got {device}"
            )

    def time_compilation(self, report: Callable[[float], None]) -> AbstractContextManager[object]:
        return time_first_uses(report)

    def draw_uniforms(
        self, swarm: SwarmState, iteration: Iteration, first_counter: int = 0
    ) -> tuple[Tensor, Tensor]:
        if self._supports_swarm(swarm):
            return swarm_kernels.draw_uniforms(swarm, int(iteration), first_counter)
        return super().draw_uniforms(swarm, iteration, first_counter)

    def move_particles(self, swarm: SwarmState, step: Step | Tensor) -> None:
        if self._supports_swarm(swarm):
            return swarm_kernels.move_particles(swarm, step)
        return super().move_particles(swarm, step)

    def update_bests(self, swarm: SwarmState, losses: Tensor) -> None:
        if self._supports_swarm(swarm):
            return swarm_kernels.update_bests(swarm, losses)
        return super().update_bests(swarm, losses)

    def draw_batch(self, sampler: BatchSampler, iteration: Iteration) -> Batch:
        if not is_verified(
            self, run_batch_case, sampler.x.device, sampler.squash, sampler.target_dtype
        ):
            return super().draw_batch(sampler, iteration)
        if not isinstance(iteration, Tensor):
            iteration = sampler.keys.new_full((), iteration)
        return batch_kernels.draw_batch(sampler, iteration)

    def prepare_network(
        self, spec: MLPSpec | ModuleSpec, loss: Loss, batches: Batch | BatchSampler
    ) -> TorchNetwork:
        is_float32 = get_batch_dtype(batches) == torch.float32
        if is_float32 and isinstance(spec, MLPSpec) and (tiling := choose_tiling(spec)):
            return TritonNetwork(self, spec, loss, batches, tiling)
        return super().prepare_network(spec, loss, batches)

    def prepare_points(
        self,
        x: Tensor,
        weight: Tensor | None = None,
        origin: Tensor | None = None,
        min_weight: float = 0.0,
    ) -> TorchPoints:
        if 0 < len(x) <= MAX_ROWS:
            return TritonPoints(self, x, weight, origin, min_weight)
        return super().prepare_points(x, weight, origin, min_weight)

    def _supports_swarm(self, swarm: SwarmState) -> bool:
        is_supported = (
            swarm.position.shape[1] <= swarm_kernels.MAX_PARTICLES
            and swarm.velocity.is_contiguous()
        )
        return is_supported and is_verified(
            self, run_swarm_case, swarm.position.device, SwarmSettings.from_state(swarm)
        )

"""Swarms of multilayer perceptrons on the Triton kernels: three or four launches per iteration."""

from itertools import accumulate, pairwise
from math import prod
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from swarmfit.backends.fallback import FAILED_DEVICES
from swarmfit.backends.formulas import ACTIVATION_NAMES, LOSS_NAMES, NO_LOSS
from swarmfit.backends.interface import Batch, BatchSampler, MLPSpec, SwarmState
from swarmfit.backends.losses import Loss
from swarmfit.backends.torch import TorchBackend
from swarmfit.backends.torch.network import TorchNetwork
from swarmfit.backends.triton import batches as batch_kernels
from swarmfit.backends.triton.cases import run_network_case
from swarmfit.backends.triton.launch import launch_kernel
from swarmfit.backends.triton.mlp_loss import evaluate_kernel, finish_kernel
from swarmfit.backends.triton.verification import is_verified

# A wider layer does not fit in registers and shared memory, and is fast enough in cuBLAS.
MAX_WIDTH, MAX_LATER_WEIGHTS = 128, 6144
MAX_SPLIT_COUNT = 64


class Tiling(NamedTuple):
    """How `evaluate_kernel` divides its work.

    It does not depend on the number of trials, so neither does the rounding of a trial's losses.
    """

    row_block: int
    particle_block: int
    split_size: int  # the minimum number of rows in one program
    warp_count: int
    stage_count: int = 1
    unroll_factor: int = 1
    max_feature_block: int = 32


def pad_widths(widths: tuple[int, ...]) -> list[int]:
    """Round up to powers of two. The inner dimension of a product must be at least 16."""
    return [max(16, triton.next_power_of_2(width)) for width in widths[:-1]] + [
        triton.next_power_of_2(widths[-1])
    ]


def choose_tiling(spec: MLPSpec) -> Tiling | None:
    """Return the tiling for `spec`, or `None` if a layer is too large for the kernels."""
    _, *blocks = pad_widths(spec.widths)
    if len(blocks) == 2 and spec.widths[0] < 64 and blocks[1] <= 4:
        return Tiling(64, 32, 64, 4, 2)
    if max(blocks) > MAX_WIDTH or sum(map(prod, pairwise(blocks))) > MAX_LATER_WEIGHTS:
        return None
    return (
        Tiling(32, 1, 256, 1) if max(blocks) <= 32 else Tiling(32, 1, 256, 4, max_feature_block=16)
    )


class TritonNetwork(TorchNetwork):
    """The kernels compute the forward pass and a built-in loss. Torch computes a user's loss."""

    spec: MLPSpec

    def __init__(
        self,
        backend: TorchBackend,
        spec: MLPSpec,
        loss: Loss,
        batches: Batch | BatchSampler,
        tiling: Tiling,
    ) -> None:
        if isinstance(batches, Batch):
            batches = Batch(*(tensor.contiguous() for tensor in batches[:3]))
        super().__init__(backend, spec, loss, batches)
        self.iterations_per_graph = 32 if loss.name else 1
        self._device = batches.x.device
        self._tiling, self._sum_count = tiling, loss.get_sum_count(spec.widths[-1])
        self._costs, self._decision = (
            None
            if matrix is None
            else torch.as_tensor(matrix).to(self._device, torch.float32).contiguous()
            for matrix in (loss.costs, loss.decision)
        )
        row_count = batches.x.shape[1] if isinstance(batches, Batch) else batches.batch_size
        blocks_per_split = triton.cdiv(row_count, MAX_SPLIT_COUNT * tiling.split_size)
        self._split_size = blocks_per_split * tiling.split_size
        self._split_count = triton.cdiv(row_count, self._split_size)
        blocks = pad_widths((spec.widths[0] + 1, *spec.widths[1:]))
        if tiling.particle_block == 1:  # The first layer loops over blocks of features.
            blocks[0] = min(pad_widths(spec.widths)[0], tiling.max_feature_block)
        layers = {
            "WIDTHS": spec.widths,
            "BLOCKS": blocks,
            "OFFSETS": accumulate(spec.layer_sizes[:-1], initial=0),
            "ACTIVATIONS": map(ACTIVATION_NAMES.index, spec.activations),
        }
        self._constants = {
            **{name: tuple(map(tl.constexpr, values)) for name, values in layers.items()},
            "DIMS": sum(spec.layer_sizes),
            "ROW_BLOCK": tiling.row_block,
            "PARTICLE_BLOCK": tiling.particle_block,
            "UNROLL": tiling.unroll_factor,
            "num_warps": tiling.warp_count,
            "num_stages": tiling.stage_count,
        }

    def get_backend_name(self) -> str:
        return "torch" if ("triton", self._device) in FAILED_DEVICES else "triton"

    def compute_outputs(self, position: Tensor) -> Tensor:
        if not self._supports_mode(""):
            return super().compute_outputs(position)
        outputs = position.new_empty(
            *position.shape[:2], self.spec.widths[-1], self.batch.x.shape[1]
        )
        self._launch_evaluation([position.contiguous()], outputs, NO_LOSS)
        return outputs

    def compute_sums(self, position: Tensor) -> Tensor:
        if self.loss.name and self._supports_mode(self.loss.name):
            return self._compute_split_sums([position.contiguous()])[0].sum(2)
        outputs = map(self.compute_outputs, self._split_particles(position))
        return torch.cat([self.loss.sum_batch(block, self.batch) for block in outputs], 1)

    def run_iteration(self, swarm: SwarmState, step: Tensor, decay: Tensor, losses: Tensor) -> None:
        sampling = self.sampler and (self.sampler.squash, self.sampler.target_dtype)
        if not (self.loss.name and self._supports_mode(self.loss.name, sampling, swarm.memory)):
            return super().run_iteration(swarm, step, decay, losses)
        self.backend.move_particles(swarm, step)
        if self.sampler is not None:
            self.batch = batch_kernels.draw_batch(self.sampler, step, offset=1)
        rescore = self.sampler is not None and swarm.memory
        sums = self._compute_split_sums([swarm.position, swarm.best_position][: 1 + rescore])
        return launch_kernel(
            finish_kernel,
            (losses.numel(),),
            *(swarm.position, swarm.best_position, swarm.best_loss, sums, decay, losses),
            *(losses.shape[1], self._split_count),
            DIMS=swarm.position.shape[2],
            SUM_COUNT=self._sum_count,
            MEMORY=swarm.memory,
            RESCORE=rescore,
            num_warps=2,
        )

    def _supports_mode(
        self,
        loss_name: str,
        sampling: tuple[float, torch.dtype] | None = None,
        memory: bool | None = None,
    ) -> bool:
        """Return whether the kernels work in the mode that these arguments of the case select."""
        has_decision = bool(loss_name) and self.loss.decision is not None
        parameters = self.spec, loss_name, has_decision, sampling, memory
        return is_verified(self.backend, run_network_case, self._device, *parameters)

    def _compute_split_sums(self, positions: list[Tensor]) -> Tensor:
        """Return the sums of each of `positions`, (sets, trials, particles, splits, sums)."""
        shape = len(positions), *positions[0].shape[:2], self._split_count, self._sum_count
        sums = positions[0].new_empty(shape, dtype=torch.float64)
        self._launch_evaluation(positions, sums, LOSS_NAMES.index(self.loss.name))
        return sums

    def _launch_evaluation(self, positions: list[Tensor], result: Tensor, loss: int) -> None:
        (trial_count, particle_count, dim_count), (x, y, weight, _) = positions[0].shape, self.batch
        assert (trial_count, dim_count) == (len(x), self._constants["DIMS"])
        block_count = triton.cdiv(particle_count, self._tiling.particle_block)
        loss_arguments = (
            (None,) * 4 if loss == NO_LOSS else (y, weight, self._costs, self._decision)
        )
        launch_kernel(
            evaluate_kernel,
            (trial_count * block_count, self._split_count, len(positions)),
            *(positions[0], positions[-1], x, *loss_arguments, result),
            *(particle_count, x.shape[1], self._split_size),
            LOSS=loss,
            **self._constants,
        )

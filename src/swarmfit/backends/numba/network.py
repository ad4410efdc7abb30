"""Swarms of multilayer perceptrons on the CPU kernels."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from swarmfit.backends.interface import Batch, BatchSampler, MLPSpec, SwarmState
from swarmfit.backends.losses import Loss
from swarmfit.backends.numba.batches import SamplerArrays
from swarmfit.backends.numba.fused_pso import FusedRun, allocate_counters, run_trial_kernel
from swarmfit.backends.numba.mlp_forward import PackedMLP
from swarmfit.backends.numba.mlp_loss import LossAccumulator
from swarmfit.backends.numba.mlp_scoring import PaddedBatch, ScoreBuffers, score_groups_kernel
from swarmfit.backends.numba.simd_types import LANES
from swarmfit.backends.numba.swarm import SwarmArrays
from swarmfit.backends.numba.threads import CHUNKS_PER_THREAD, limit_torch_threads, run_threads
from swarmfit.backends.torch import TorchBackend
from swarmfit.backends.torch.network import TorchNetwork
from swarmfit.backends.torch.swarm import Iteration
from swarmfit.compute import thread_pool

MIN_THREADED_MULTIPLICATIONS = 2e7  # This takes a few times as long as waking a thread.
MIN_SHARED_MULTIPLICATIONS = 3e5  # In a smaller iteration, synchronizing threads is a net loss.


class NumbaNetwork(TorchNetwork):
    """The kernels compute the forward pass and a built-in loss. Torch computes a user's loss."""

    spec: MLPSpec

    def __init__(
        self, backend: TorchBackend, spec: MLPSpec, loss: Loss, batches: Batch | BatchSampler
    ) -> None:
        super().__init__(backend, spec, loss, batches)
        if isinstance(batches, Batch):
            self._padded_batch = PaddedBatch.from_batch(batches)
        else:
            self.load_batch(0)  # The fused kernel overwrites this batch's arrays.

    def get_backend_name(self) -> str:
        return "numba"

    def create_execution_scope(self) -> AbstractContextManager[None]:
        return limit_torch_threads() if self.loss.name else nullcontext()

    def load_batch(self, iteration: Iteration) -> None:
        if self.sampler is not None:
            super().load_batch(iteration)
            self._padded_batch = PaddedBatch.from_batch(self.batch)

    def compute_outputs(self, position: Tensor) -> Tensor:
        shape = self.spec.widths[-1], self.batch.x.shape[1]
        results = ScoreBuffers.allocate(len(position), position.shape[1], 0, *shape)
        self._score_particles(
            position, np.zeros(len(position)), results, replace(self.loss, name="")
        )
        return torch.from_numpy(results.outputs).movedim(3, 1)

    def compute_sums(self, position: Tensor) -> Tensor:
        if not self.loss.name:
            return self.loss.sum_batch(self.compute_outputs(position), self.batch)
        sum_count = self.loss.get_sum_count(self.spec.widths[-1])
        results = ScoreBuffers.allocate(len(position), position.shape[1], sum_count)
        self._score_particles(position, np.zeros(len(position)), results, self.loss)
        return torch.from_numpy(results.sums)

    def compute_losses(self, position: Tensor, decay: Tensor) -> Tensor:
        if not self.loss.name:
            return super().compute_losses(position, decay)
        results = ScoreBuffers.allocate(len(position), position.shape[1])
        self._score_particles(position, decay.numpy(), results, self.loss)
        return torch.from_numpy(results.losses)

    def run_iterations(self, swarm: SwarmState, schedule: Tensor, decay: Tensor) -> Tensor:
        batch = self._padded_batch
        if not self.loss.name:
            return super().run_iterations(swarm, schedule, decay)
        arrays, sampler = SwarmArrays.from_state(swarm), SamplerArrays.from_sampler(self.sampler)
        self._check_shapes(arrays.position, self.loss)
        trial_count, particle_count = shape = arrays.best_loss.shape
        results, counters = ScoreBuffers.allocate(*shape), allocate_counters(*shape)
        steps, decays = schedule.contiguous().numpy(), np.array(decay.tolist())
        run = FusedRun(arrays, batch, sampler, decays, steps, results, np.empty(shape), counters)
        thread_count = thread_pool.get_worker_count(thread_pool.CPU) // trial_count
        is_large = arrays.position[0].size * batch.y.shape[1] > MIN_SHARED_MULTIPLICATIONS
        thread_count = max(1, min(thread_count * is_large, -(-particle_count // LANES)))

        def run_trials(jobs: Iterator[int]) -> None:
            workspace = self._create_workspace(self.loss)
            for job in jobs:  # Leaders come first, so a helper's leader has always started.
                thread, trial = divmod(job, trial_count)
                run_trial_kernel(run, *workspace, trial, thread, thread_count)

        run_threads(run_trials, trial_count * thread_count)
        return torch.from_numpy(results.losses)

    def _score_particles(
        self, position: Tensor, decay: np.ndarray, results: ScoreBuffers, loss: Loss
    ) -> None:
        array, batch = position.contiguous().numpy(), self._padded_batch
        self._check_shapes(array, loss)
        group_count = len(array) * -(-array.shape[1] // LANES)
        is_large = array.size * batch.y.shape[1] > MIN_THREADED_MULTIPLICATIONS
        chunk_count = (
            CHUNKS_PER_THREAD * thread_pool.get_worker_count(thread_pool.CPU) if is_large else 1
        )
        chunks = thread_pool.split_range(group_count, chunk_count)

        def run_chunks(chunk_indices: Iterator[int]) -> None:
            workspace = self._create_workspace(loss)
            for chunk in map(chunks.__getitem__, chunk_indices):
                score_groups_kernel(
                    *workspace, array, batch, decay, chunk.start, chunk.stop, results
                )

        run_threads(run_chunks, len(chunks))

    def _create_workspace(self, loss: Loss) -> tuple[PackedMLP, LossAccumulator]:
        output_count = self.spec.widths[-1]
        return PackedMLP.from_spec(self.spec), LossAccumulator.from_loss(loss, output_count)

    def _check_shapes(self, position: np.ndarray, loss: Loss) -> None:
        batch, widths = self._padded_batch, self.spec.widths
        assert position.shape[::2] == (len(batch.x), sum(self.spec.layer_sizes))
        assert batch.x.shape[2] == widths[0] and position.flags.c_contiguous
        assert loss.decision is None or len(loss.decision) == len(position)
        if loss.name and loss.task == "classification":
            assert 0 <= batch.y.min() <= batch.y.max() < widths[-1]

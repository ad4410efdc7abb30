"""The losses of a swarm of networks, and the swarm's iterations on them."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from swarmfit.backends.interface import Batch, BatchSampler, MLPSpec, ModuleSpec, SwarmState
from swarmfit.backends.losses import Loss
from swarmfit.backends.torch.graphs import capture_graph
from swarmfit.backends.torch.swarm import Iteration, replace_nonfinite_losses, unpack_step
from swarmfit.compute import thread_pool

if TYPE_CHECKING:
    from swarmfit.backends.torch import TorchBackend


def add_penalty(losses: Tensor, position: Tensor, decay: Tensor) -> Tensor:
    """Add `decay`, (trials,), times each particle's sum of squared weights to `losses`."""
    return losses + decay[:, None] * position.square().sum(2)


class TorchNetwork:
    """A network and a loss on the current batch. A position is (trials, particles, dims).

    Attributes:
        batch: The current batch. With a `BatchSampler`, `load_batch` sets it.
    """

    iterations_per_graph = 1
    batch: Batch

    def __init__(
        self,
        backend: TorchBackend,
        spec: MLPSpec | ModuleSpec,
        loss: Loss,
        batches: Batch | BatchSampler,
    ) -> None:
        self.backend, self.spec, self.loss = backend, spec, loss
        self.sampler = batches if isinstance(batches, BatchSampler) else None
        if isinstance(batches, Batch):
            self.batch = batches
        self._sum_block: Callable[[Tensor, Batch], Tensor] = partial(_sum_block, spec, loss)
        if isinstance(spec, ModuleSpec) and spec.compiled:
            self._sum_block = torch.compile(self._sum_block)
        self._loop: _SwarmLoop | None = None

    def get_backend_name(self) -> str:
        """Return the name of the backend that computes the forward pass."""
        return "torch"

    def create_execution_scope(self) -> AbstractContextManager[None]:
        """Return the context in which to train, and to evaluate between calls."""
        return nullcontext()

    def load_batch(self, iteration: Iteration) -> None:
        """Make the batch of `iteration` current. A fixed batch is left unchanged."""
        if self.sampler is not None:
            self.batch = self.backend.draw_batch(self.sampler, iteration)

    def compute_outputs(self, position: Tensor) -> Tensor:
        """Return the outputs, (trials, particles, outputs, rows)."""
        return torch.cat(
            [self.spec.forward(block, self.batch.x) for block in self._split_particles(position)], 1
        )

    def compute_sums(self, position: Tensor) -> Tensor:
        """Return `Loss.compute_sums` over this rank's rows, (trials, particles, sums)."""
        return torch.cat(
            [self._sum_block(block, self.batch) for block in self._split_particles(position)], 1
        )

    def compute_losses(self, position: Tensor, decay: Tensor) -> Tensor:
        """Return the losses with the penalty of `add_penalty`, (trials, particles), in float64."""
        return add_penalty(self.loss.reduce_sums(self.compute_sums(position)), position, decay)

    def run_iterations(self, swarm: SwarmState, schedule: Tensor, decay: Tensor) -> Tensor:
        """Run one iteration for each row of `schedule`, and return the last one's losses."""
        if self._loop is None or not self._loop.matches_swarm(swarm):
            self._loop = _SwarmLoop(self, swarm, decay)
        self._loop.decay.copy_(decay)
        for steps in schedule.split(self.iterations_per_graph):
            self._loop.run(steps)
        return self._loop.losses.clone()

    def run_iteration(self, swarm: SwarmState, step: Tensor, decay: Tensor, losses: Tensor) -> None:
        """Move the particles, write their losses into `losses`, and update the personal bests."""
        self.backend.move_particles(swarm, step)
        if self.sampler is not None:
            self.load_batch(unpack_step(step).iteration + 1)
            if swarm.memory:  # Losses on different batches are not comparable.
                swarm.best_loss.copy_(
                    replace_nonfinite_losses(self.compute_losses(swarm.best_position, decay))
                )
        losses.copy_(self.compute_losses(swarm.position, decay))
        self.backend.update_bests(swarm, losses)

    def _split_particles(self, position: Tensor) -> list[Tensor]:
        """Split the particles into blocks whose widest layer fits in working memory."""
        particle_bytes = self.spec.max_width * self.batch.weight.nbytes
        blocks = thread_pool.split_into_blocks(position.shape[1], particle_bytes, position.device)
        return [position[:, block] for block in blocks]


def _sum_block(spec: MLPSpec | ModuleSpec, loss: Loss, position: Tensor, batch: Batch) -> Tensor:
    return loss.sum_batch(spec.forward(position, batch.x), batch)


class _SwarmLoop:
    """The captured iterations of one swarm, with the buffers that the graphs refer to."""

    def __init__(self, network: TorchNetwork, swarm: SwarmState, decay: Tensor) -> None:
        self.swarm, self.decay = swarm, torch.empty_like(decay)
        self.losses = torch.empty_like(swarm.best_loss)
        # Reference cycles would delay freeing the swarm until the next garbage collection.
        arguments, network_proxy = (self.decay, self.losses), weakref.proxy(network)

        def run_steps(steps: Tensor) -> None:
            for step in steps:
                network_proxy.run_iteration(swarm, step, *arguments)

        self.run: Callable[[Tensor], None] = capture_graph(run_steps, swarm.position.device)

    def matches_swarm(self, swarm: SwarmState) -> bool:
        """Return whether `swarm` has the tensors and settings that were captured."""
        return self.swarm.neighborhood == swarm.neighborhood and all(
            captured is current
            for name, captured, current in zip(swarm._fields, self.swarm, swarm, strict=True)
            if name != "neighborhood"
        )

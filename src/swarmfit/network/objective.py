"""The training loss of a swarm of networks, and the PSO iterations that minimize it."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from swarmfit.backends import select_backend
from swarmfit.backends.interface import Batch, BatchSampler, MLPSpec, ModuleSpec
from swarmfit.backends.losses import Loss
from swarmfit.backends.torch.network import TorchNetwork, add_penalty
from swarmfit.backends.torch.swarm import Iteration
from swarmfit.compute.ranks import SINGLE_PROCESS, Ranks
from swarmfit.data.batches import MiniBatches
from swarmfit.models import FeedForward
from swarmfit.network.ensemble import Ensemble
from swarmfit.network.low_rank import LowRankSwarms
from swarmfit.swarm import Swarm
from swarmfit.swarm.loop import run_iterations


@dataclass
class TrainingLoss:
    """A loss on training rows, plus each trial's `decay` times its sum of squared weights.

    Attributes:
        batches: One batch for all iterations, or a source of one mini-batch per iteration.
        compiled: Whether to use `torch.compile` in place of the backend's MLP kernels.
    """

    ensemble: Ensemble
    loss: Loss
    batches: Batch | MiniBatches
    decay: Tensor  # (trials,)
    ranks: Ranks = SINGLE_PROCESS
    compiled: bool = False

    @cached_property
    def network(self) -> TorchNetwork:
        """The backend's network on this rank's rows."""
        if isinstance(self.batches, MiniBatches) and self.batches.is_fused:
            return self._prepare_network(self.batches.sampler)
        return self._prepare_network(self.get_batch(0))

    def get_batch(self, iteration: Iteration) -> Batch:
        """Return this rank's rows for `iteration`."""
        return self.batches if isinstance(self.batches, Batch) else self.batches(iteration)

    def create_execution_scope(self) -> AbstractContextManager[None]:
        """Return the context for `minimize` and for evaluations between its calls."""
        return self.network.create_execution_scope()

    @torch.no_grad()
    def minimize(self, swarm: Swarm | LowRankSwarms, iteration_count: int, is_stale: bool) -> None:
        """Run `iteration_count` iterations of `swarm` on this loss.

        Args:
            is_stale: Whether the personal bests have not yet been evaluated on this loss.
        """
        if isinstance(swarm, LowRankSwarms):
            swarm.minimize(self, iteration_count)
            return
        is_sampled = isinstance(self.batches, MiniBatches)
        is_fused = self.batches.is_fused if isinstance(self.batches, MiniBatches) else True
        load_batch = lru_cache(1)(self._load_batch)

        def compute_losses(position: Tensor) -> Tensor:
            network = load_batch(swarm.iteration) if is_sampled else self.network
            if self.ranks.size == 1:
                return network.compute_losses(position, self.decay)
            losses = self.loss.reduce_sums(
                self.ranks.all_reduce_sum(network.compute_sums(position))
            )
            return add_penalty(losses, position, self.decay)

        if is_stale:
            swarm.set_best_losses(compute_losses(swarm.best_position))
        if swarm.update is not None or self.ranks.size > 1 or not is_fused:
            needs_reevaluation = is_sampled and swarm.rule.memory
            run_iterations(
                swarm, compute_losses, iteration_count, reevaluate_bests=needs_reevaluation
            )
        else:
            schedule = swarm.get_schedule(iteration_count)
            swarm.loss = self.network.run_iterations(swarm.state, schedule, self.decay)
            swarm.iteration += iteration_count

    def _load_batch(self, iteration: int) -> TorchNetwork:
        if isinstance(self.batches, MiniBatches) and not self.batches.is_fused:
            return self._prepare_network(self.get_batch(iteration))
        self.network.load_batch(iteration)
        return self.network

    def _prepare_network(self, batches: Batch | BatchSampler) -> TorchNetwork:
        ensemble, module = self.ensemble, self.ensemble.module
        spec: MLPSpec | ModuleSpec = ModuleSpec(
            ensemble.forward_swarm, ensemble.max_width, self.compiled
        )
        if type(module) is FeedForward and not self.compiled:
            spec = MLPSpec(tuple(module.widths), (module.activation,) * (len(module.widths) - 2))
        return select_backend(ensemble.weights).prepare_network(spec, self.loss, batches)

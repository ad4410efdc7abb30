"""Training an ensemble with `rule="low_rank"`, one swarm for each trial."""

from functools import partial
from math import inf
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from swarmfit.backends.interface import Batch
from swarmfit.compute.memory import require_memory
from swarmfit.compute.ranks import SINGLE_PROCESS
from swarmfit.compute.rng import create_generator
from swarmfit.models import ACTIVATIONS, FeedForward
from swarmfit.network.ensemble import Ensemble
from swarmfit.optim.evaluators import SequentialEvaluator, VmapEvaluator
from swarmfit.optim.low_rank.search import LowRankSearch
from swarmfit.optim.low_rank.swarm import LowRankSwarm
from swarmfit.optim.scoring import ClosureCache

if TYPE_CHECKING:
    from swarmfit.network.objective import TrainingLoss


class LowRankSwarms:
    """The swarms of all trials of `ensemble`, with the members of `Swarm` that training uses.

    Attributes:
        weights: Each trial's result, (trials, dims). The swarms' parameters are views of it.
        loss: The objective of `weights` on the latest batch, (trials,).
    """

    rule: Any  # Only the other rules have coefficients.

    def __init__(self, ensemble: Ensemble, particle_count: int, seed: int) -> None:
        self.ensemble, self.particle_count, self.iteration = ensemble, particle_count, 0
        trials, device = range(len(ensemble.weights)), ensemble.weights.device
        require_memory(3 * ensemble.weights.nbytes, device, f"{len(trials)} low-rank swarms")
        generators = (create_generator(seed, "start", trial) for trial in trials)
        samples = [ensemble.sample_initial_weights(generator, 1) for generator in generators]
        self.weights, self.loss = torch.cat(samples).to(device), torch.full((len(trials),), inf)
        self.swarms = [LowRankSwarm(self._get_parameters(trial), seed, trial) for trial in trials]
        self._caches = [ClosureCache() for _ in trials]

    def minimize(self, objective: TrainingLoss, iteration_count: int) -> None:
        """Run `iteration_count` iterations of every trial on `objective`."""
        for _ in range(iteration_count):
            self.iteration += 1
            batch = objective.get_batch(self.iteration)
            for trial in range(len(self.swarms)):
                search = self._create_search(objective, batch, trial)
                search.run(1, is_mini_batch=False)
                self.loss[trial] = search.objective

    def get_best(self) -> tuple[Tensor, Tensor]:
        return self.weights, self.loss.to(self.weights.device)

    def compute_diversity(self) -> Tensor:
        """Return each trial's spread, (trials,)."""
        return self.weights.new_tensor([swarm.spread for swarm in self.swarms])

    def state_dict(self) -> dict[str, Any]:
        trial_states = [swarm.state_dict() for swarm in self.swarms]
        return {"iteration": self.iteration, "loss": self.loss, "trials": trial_states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.iteration, self.loss = state["iteration"], state["loss"].to("cpu", copy=True)
        for swarm, trial_state in zip(self.swarms, state["trials"], strict=True):
            swarm.load_state_dict(trial_state)
            swarm.write_parameters(0)

    def _get_parameters(self, trial: int) -> list[Tensor]:
        parameters = self.ensemble.unflatten_weights(self.weights[trial])
        if self.ensemble.is_feed_forward:
            return [part for layer in parameters for part in (layer[:, :-1], layer[:, -1])]
        return parameters

    def _create_search(self, objective: TrainingLoss, batch: Batch, trial: int) -> LowRankSearch:
        swarm, loss, ranks = self.swarms[trial], objective.loss.select_trial(trial), objective.ranks
        batch = Batch(*(tensor[trial : trial + 1] for tensor in batch[:3]))
        forward = partial(self._forward, swarm.parameters, batch.x[0])
        # A plain sum is reduced over the ranks for all particles at once. A ratio of sums, such as
        # F1, needs a collective for each particle, which vmap cannot replay.
        is_vectorised = ranks.size == 1 or (loss.is_additive and loss.get_sum_count(1) == 1)
        sum_ranks, loss_ranks = (
            (SINGLE_PROCESS, ranks) if is_vectorised else (ranks, SINGLE_PROCESS)
        )

        def compute_loss() -> Tensor:
            sums = loss.sum_batch(forward().T[None, None], batch)
            return loss.reduce_sums(sum_ranks.all_reduce_sum(sums))[0, 0]

        evaluator_class = VmapEvaluator if is_vectorised else SequentialEvaluator
        evaluator = evaluator_class(compute_loss, swarm.parameters, self._caches[trial])
        decays = [2 * float(objective.decay[trial])] * len(swarm.parameters)
        return LowRankSearch(
            swarm,
            evaluator,
            evaluator.compute_initial_loss(),
            self.particle_count,
            decays,
            lambda losses: loss_ranks.all_reduce_sum(losses.double()),
            is_guided=ranks.size == 1,
        )

    def _forward(self, parameters: list[Tensor], x: Tensor) -> Tensor:
        """Return the outputs, (rows, outputs), through calls that the tracer knows as layers."""
        module = self.ensemble.module
        if type(module) is not FeedForward:
            return self.ensemble.call_module(parameters, x)
        for index in range(0, len(parameters), 2):
            x = ACTIVATIONS[module.activation](x) if index else x
            x = functional.linear(x, *parameters[index : index + 2])
        return x

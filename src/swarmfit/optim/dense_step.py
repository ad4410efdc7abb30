"""One `PSO.step` of the rules whose swarms store every weight of every particle."""

from itertools import starmap
from math import inf, isfinite

import torch
from torch import Tensor

from swarmfit.compute.devices import get_widest_dtype
from swarmfit.optim.averaging import ProbeLosses
from swarmfit.optim.evaluators import SequentialEvaluator
from swarmfit.optim.group import MultiGroupSwarm, ParameterGroupSwarm
from swarmfit.optim.loss_changes import LossChange
from swarmfit.swarm.loop import require_finite_loss, run_iterations


class DenseStep:
    """Runs the swarms of `groups` on the closure of `evaluator`.

    Attributes:
        weights: Each group's best weights so far, (dims,).
        loss, objective: The closure's loss at `weights`, and the value that is minimized.
    """

    def __init__(
        self, groups: list[ParameterGroupSwarm], evaluator: SequentialEvaluator, loss: Tensor
    ) -> None:
        self.groups, self.evaluator, self.loss = groups, evaluator, loss
        self.weights = [group.weights for group in groups]
        self.objective = float(self._compute_objective(loss, self.weights))

    def run(self, iteration_count: int, change: LossChange) -> None:
        """Improve `weights`, and leave them in the parameters after a last call of the closure.

        On a mini-batch, only the first iteration's losses are a fair test for averaging.
        """
        is_averaging = any(group.step_size.averaging for group in self.groups)
        round_count = iteration_count if is_averaging and not change.is_mini_batch else 1
        try:
            if is_averaging and change.is_mini_batch:
                self._try_initial_weights()
            for index in range(round_count):
                is_stale = change.is_stale and not index
                self._run_round(iteration_count // round_count, is_stale, is_averaging)
        except BaseException:  # Never leave an arbitrary particle's weights in the model.
            self._write_parameters(self.weights)
            raise
        if not isfinite(self.objective):
            require_finite_loss(torch.tensor(self.objective))

    def _run_round(self, iteration_count: int, is_stale: bool, is_averaging: bool) -> None:
        """Run the swarm, and accept its result unless that is worse than `weights`."""
        groups, first_swarm = self.groups, self.groups[0].swarm
        joint_swarm = MultiGroupSwarm(groups)
        # Losses on different mini-batches are not comparable, so personal bests are re-evaluated.
        if is_stale and (first_swarm.rule.memory or first_swarm.iteration == 0):
            run_iterations(joint_swarm, self._evaluate_positions, 0, is_stale=True)
        if is_averaging:
            run_iterations(joint_swarm, self._evaluate_with_probes, 1)
            for group in groups:
                group.step_size.adapt_to_noise(group.swarm, group.weights, self._probe_losses)
        run_iterations(joint_swarm, self._evaluate_positions, iteration_count - is_averaging)
        if not first_swarm.loss.is_cpu:
            joint_swarm.increase_spread_if_tied()

        # The closure evaluates the result, since vmap rounds differently.
        loss, objective, recorded_objective = self._evaluate_candidate()
        compared_objectives = recorded_objective, objective
        if is_averaging:
            compared_objectives = self._probe_losses.average, self.objective
        if self.evaluator.needs_verification(*compared_objectives):
            # The result goes first, since the swarm seeks out losses that vmap understates.
            positions = [
                torch.cat([group.weights[None, None], group.swarm.position], 1) for group in groups
            ]
            if not self.evaluator.verify_losses(self._unflatten_positions(positions)):
                run_iterations(joint_swarm, self._evaluate_positions, 1, is_stale=True)
            loss, objective, _ = self._evaluate_candidate()
        is_failure = not isfinite(objective) or (
            isfinite(self.objective) and objective > self.objective
        )
        for group, weights in zip(groups, self.weights, strict=True):
            if is_failure:
                group.step_size.record_failure(group.swarm, group.rule, weights, iteration_count)
            else:
                group.step_size.record_success()
        # Other weights with an equal loss may be much worse on other batches.
        pairs = zip(self.weights, self._get_written_weights(), strict=True)
        has_moved = not all(starmap(torch.equal, pairs))
        is_tie = has_moved and objective == self.objective and not is_averaging
        if is_failure or is_tie:
            self.loss, self.objective = self._evaluate_weights(self.weights)
        else:
            self.weights = self._get_written_weights()
            self.loss, self.objective = loss, objective

    def _try_initial_weights(self) -> None:
        """Undo the steps before the noise was detected, if they only fitted their own batches."""
        initial_weights = [group.initial_weights for group in self.groups]
        if all(weights is not None for weights in initial_weights):
            loss, objective = self._evaluate_weights(initial_weights)  # type: ignore[arg-type]
            if objective <= self.objective:
                self.weights = self._get_written_weights()
                self.loss, self.objective = loss, objective
                for group in self.groups:
                    group.initial_weights = None
            self._write_parameters(self.weights)

    def _evaluate_with_probes(self, positions: list[Tensor]) -> Tensor:
        """Return the objective of `positions`, and evaluate the groups' probes along with them."""
        probes = (group.get_probes() for group in self.groups)
        objectives = self._evaluate_positions(
            [torch.cat(pair, 1) for pair in zip(positions, probes, strict=True)]
        )
        self._probe_losses = ProbeLosses(*objectives[0, -3:].nan_to_num(inf, inf, inf).tolist())
        return objectives[:, :-3]

    def _evaluate_candidate(self) -> tuple[Tensor, float, float]:
        """Return `_evaluate_weights` of the groups' candidates, and the swarm's best objective."""
        best_loss, best_index = self.groups[0].swarm.best_loss[0].min(0)
        pairs = zip(self.groups, self.weights, strict=True)
        candidates = [group.get_candidate(weights, int(best_index)) for group, weights in pairs]
        if replicas := self.evaluator.replicas:  # Other hardware may round the moves differently.
            candidates = [*map(replicas.broadcast_tensor, candidates)]
        return *self._evaluate_weights(candidates), float(best_loss)

    def _evaluate_weights(self, weights: list[Tensor]) -> tuple[Tensor, float]:
        """Write each group's `weights`, (dims,), and return the closure's loss and objective."""
        self._write_parameters(weights)
        loss = self.evaluator.runner.compute_eager_loss(self.evaluator.closure)
        return loss, float(self._compute_objective(loss, self._get_written_weights()))

    def _evaluate_positions(self, positions: list[Tensor]) -> Tensor:
        """Return the objective, (1, particles), given each group's (1, particles, dims)."""
        losses = self.evaluator.compute_losses(self._unflatten_positions(positions))
        return self._compute_objective(losses.unsqueeze(0), positions)

    def _compute_objective(self, loss: Tensor, positions: list[Tensor]) -> Tensor:
        """Return `loss`, negated for `maximize`, plus weight decay, averaged over the ranks."""
        loss = loss.to(get_widest_dtype(self.groups[0].weights.device))
        objective = -loss if self.groups[0].settings["maximize"] else loss
        for group, position in zip(self.groups, positions, strict=True):
            objective = group.add_weight_decay(objective, position)
        replicas = self.evaluator.replicas
        return replicas.reduce_mean(objective) if replicas else objective

    def _unflatten_positions(self, positions: list[Tensor]) -> list[Tensor]:
        """Return each parameter's values, (particles, ...), given each group's positions."""
        return [
            stack
            for group, position in zip(self.groups, positions, strict=True)
            for stack in group.unflatten_position(position[0])
        ]

    def _get_written_weights(self) -> list[Tensor]:
        return [group.weights for group in self.groups]

    def _write_parameters(self, weights: list[Tensor]) -> None:
        for group, group_weights in zip(self.groups, weights, strict=True):
            group.write_parameters(group_weights)

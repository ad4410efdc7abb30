"""A low-rank swarm on one closure, in the form that `run_iterations` takes."""

from collections.abc import Callable
from math import inf, isfinite

import torch
from torch import Tensor

from swarmfit.optim.averaging import ProbeLosses
from swarmfit.optim.evaluators import SequentialEvaluator
from swarmfit.optim.low_rank.swarm import LowRankSwarm
from swarmfit.optim.vmap.rank_one import RankOneStack
from swarmfit.swarm.loop import require_finite_loss, run_iterations


class LowRankSearch:
    """Runs `swarm` on the closure of `evaluator`. The parameters must hold `swarm.average`.

    Args:
        loss: The closure's loss at `swarm.average`.
        weight_decays: For each parameter, the coefficient of half its sum of squares.
        compute_objective: Maps the closure's losses to what is minimized, such as their mean over
            ranks.
        is_guided: Whether offsets follow the layers' inputs. Ranks have different inputs, so they
            must draw from the seed alone.

    Attributes:
        loss, objective: The closure's loss and the objective at `swarm.average`.
        is_last_call_at_average: Whether the closure's side effects are those of the result.
    """

    position: list[RankOneStack]

    def __init__(
        self,
        swarm: LowRankSwarm,
        evaluator: SequentialEvaluator,
        loss: Tensor,
        particle_count: int,
        weight_decays: list[float],
        compute_objective: Callable[[Tensor], Tensor],
        is_guided: bool,
    ) -> None:
        self.swarm, self.evaluator, self.particle_count = swarm, evaluator, particle_count
        self.weight_decays, self.compute_objective = weight_decays, compute_objective
        self.is_guided = is_guided
        self.loss, self.objective = loss, self._compute_parameter_objective(loss)
        self.is_last_call_at_average, self._is_batch_new = True, True

    def run(self, iteration_count: int, is_mini_batch: bool) -> None:
        """Lower `objective`, and leave `swarm.average` in the parameters.

        With `is_mini_batch`, only the first iteration's losses are a fair test for averaging.
        """
        self._is_mini_batch = is_mini_batch
        try:
            run_iterations(self, self._evaluate_particles, iteration_count)
        except BaseException:  # Never leave an arbitrary particle's weights in the model.
            self.swarm.write_parameters(0)
            raise
        if not isfinite(self.objective):
            require_finite_loss(self._particle_objectives.nan_to_num(inf, inf, inf).min())

    def move(self) -> None:
        """Trace the closure at the center, and draw the particles around it."""
        self._midpoint_objective = self._evaluate_point(0.5)[1] if self._is_batch_new else inf
        self.swarm.write_parameters(1)
        self._center_objective = self._compute_parameter_objective(self.evaluator.trace_closure())
        calls = self.evaluator.calls if self.is_guided else []
        self.position = self.swarm.draw_particles(self.particle_count, calls)

    def tell(self, loss: Tensor) -> None:
        """Move the center, and move the average towards it unless that raises the objective."""
        swarm, self._particle_objectives = self.swarm, loss
        if self._is_batch_new:
            objectives = self.objective, self._midpoint_objective, self._center_objective
            swarm.adapt_to_noise(ProbeLosses(*objectives))
        swarm.update_center(self.position, loss, self._center_objective)
        del self.position
        self._is_batch_new, self.is_last_call_at_average = not self._is_mini_batch, False
        if rate := swarm.averaging.averaging_rate:
            candidate_loss, objective = self._evaluate_point(rate)
            if objective <= self.objective:
                swarm.update_average(rate)
                self.loss, self.objective = candidate_loss, objective
                self.is_last_call_at_average = True
                return
        swarm.write_parameters(0)

    def _evaluate_point(self, fraction: float) -> tuple[Tensor, float]:
        self.swarm.write_parameters(fraction)
        loss = self.evaluator.runner.compute_eager_loss(self.evaluator.closure)
        return loss, self._compute_parameter_objective(loss)

    def _evaluate_particles(self, stacks: list[RankOneStack]) -> Tensor:
        if self.evaluator.needs_verification(0, 0):
            self.evaluator.verify_losses(stacks)
        objectives = self.compute_objective(self.evaluator.compute_losses(stacks))
        for decay, stack in zip(self.weight_decays, stacks, strict=True):
            if decay:
                objectives = objectives + decay / 2 * stack.compute_squared_norms().to(objectives)
        return objectives

    def _compute_parameter_objective(self, loss: Tensor) -> float:
        """Return the objective at the parameters. A non-finite one ranks last, as `inf`."""
        objective = float(self.compute_objective(loss))
        for decay, parameter in zip(self.weight_decays, self.swarm.parameters, strict=True):
            if decay:
                objective += decay / 2 * float(torch.linalg.vector_norm(parameter)) ** 2
        return objective if isfinite(objective) else inf

"""The state of a low-rank swarm, and its update from the particles' losses."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from swarmfit.compute.rng import create_generator
from swarmfit.errors import InputError
from swarmfit.optim.averaging import AveragingController, ProbeLosses
from swarmfit.optim.group import require_finite_weights
from swarmfit.optim.low_rank.layers import find_layers
from swarmfit.optim.low_rank.offsets import OffsetSampler
from swarmfit.optim.vmap.rank_one import RankOneStack
from swarmfit.optim.vmap.tracer import TracedCall

VECTORISED_PARTICLE_COUNT = 128  # With fewer, the fixed cost of an iteration dominates.
DEFAULT_SPREAD, MIN_SPREAD, MAX_SPREAD = 0.2, 1e-7, 1e3
SPREAD_FACTOR, TIE_SPREAD_FACTOR = 1.02, 1.2
# The spread shrinks while curvature changes the particles' loss by more than this times the slope.
MAX_CURVATURE_RATIO = 2.5


class LowRankSwarm:
    """Mirrored pairs of particles, each a rank-1 offset of every parameter from one `center`.

    The center moves towards the better particle of each pair, in proportion to its advantage.

    Args:
        parameters: The tensors to train.
        seed, trial: With the iteration, they determine all random numbers.

    Attributes:
        center, average: Each parameter's value at the center, and in its moving average, which is
            the result. Their dtype is at least float32, so that small steps are not rounded away.
        spread: The size of an offset, relative to the variation of the layer's outputs.
        averaging: Its step size is the center's step, as a multiple of `spread`.
    """

    def __init__(self, parameters: list[Tensor], seed: int, trial: int = 0) -> None:
        self.parameters, self.seed, self.trial = parameters, seed, trial
        self.average = [_copy_widened(parameter) for parameter in parameters]
        self.center = [_copy_widened(parameter) for parameter in parameters]
        self.spread, self.max_scales = DEFAULT_SPREAD, dict[str, float]()
        self.averaging, self.iteration = AveragingController(0.1, 0.03, 1e3), 0

    def write_parameters(self, fraction: float) -> None:
        """Write the point `fraction` of the way from `average` to `center` to the parameters."""
        if fraction in (0, 1):
            torch._foreach_copy_(self.parameters, self.center if fraction else self.average)
            return
        for parameter, average, center in self._zip_tensors():
            if parameter.dtype == average.dtype:
                torch.lerp(average, center, fraction, out=parameter.detach())
            else:
                parameter.copy_(average.lerp(center, fraction))

    def sync_from_parameters(self) -> bool:
        """Move the swarm with external changes to the parameters; return whether there were any."""
        has_changed = False
        for parameter, average, center in self._zip_tensors():
            if not parameter.equal(average.to(parameter.dtype)):
                require_finite_weights(parameter)
                center.sub_(average).add_(average.copy_(parameter))
                has_changed = True
        return has_changed

    def draw_particles(self, particle_count: int, calls: list[TracedCall]) -> list[RankOneStack]:
        """Return each parameter's particles. `calls` is a trace at the center, or empty."""
        rng = create_generator(self.seed, "rank-1 offsets", self.trial, self.iteration)
        generator = torch.Generator().manual_seed(int(rng.integers(2**63)))
        sampler = OffsetSampler(particle_count // 2, self.spread, self.max_scales, generator)
        with torch.autocast(self.center[0].device.type, enabled=False):
            layers = find_layers(self.parameters, calls, generator)
            factors = sampler.draw_factors(self.center, layers)
        return [
            RankOneStack(center, left, right, range(2 * len(left)))
            for center, (left, right) in zip(self.center, factors, strict=True)
        ]

    def adapt_to_noise(self, losses: ProbeLosses) -> None:
        """Update `averaging` from a batch that the swarm has not used, and apply its retreat."""
        self.averaging.update(losses)
        if self.averaging.retreat_rate:
            torch._foreach_lerp_(self.center, self.average, self.averaging.retreat_rate)

    def update_center(self, stacks: list[RankOneStack], losses: Tensor, center_loss: float) -> None:
        """Move the center and adapt the spread, given the `losses` of `stacks`, (particles,)."""
        self.iteration += 1
        losses = losses.cpu().double()
        is_finite = losses.isfinite()
        if not is_finite.any():
            self.spread = max(MIN_SPREAD, self.spread / 2)
            torch._foreach_copy_(self.center, self.average)
            return
        direct, mirrored = losses.where(is_finite, losses[is_finite].max()).chunk(2)
        advantages = (mirrored - direct) / 2
        slope = float(advantages.square().mean().sqrt())
        if slope:
            weights = advantages * (self.averaging.step_size / slope / len(advantages))
            for stack in stacks:
                left = stack.left.T * weights.to(stack.left)
                stack.center.view(len(left), -1).addmm_(left, stack.right)
        self._adapt_spread(slope, float((direct + mirrored).mean()) / 2 - center_loss)

    def update_average(self, fraction: float) -> None:
        """Move `average` to the point that `write_parameters(fraction)` wrote."""
        for _, average, center in self._zip_tensors():
            torch.lerp(average, center, fraction, out=average)

    def state_dict(self) -> dict[str, Any]:
        """Return the mutable state, as built-ins and copies of the tensors."""
        return {
            "center": [tensor.clone() for tensor in self.center],
            "average": [tensor.clone() for tensor in self.average],
            "spread": self.spread,
            "max_scales": dict(self.max_scales),
            "averaging": asdict(self.averaging),
            "iteration": self.iteration,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`, without writing to the parameters."""
        shapes = [
            [tuple(tensor.shape) for tensor in item] for item in (state["center"], self.center)
        ]
        if shapes[0] != shapes[1]:
            raise InputError(
                f"state_dict has parameters of shapes {shapes[0]}; expected {shapes[1]}. Use the "
                "same model, with the same parameters frozen"
            )
        saved_tensors = state["center"] + state["average"]
        for tensor, saved in zip(self.center + self.average, saved_tensors, strict=True):
            tensor.copy_(saved)
        self.spread, self.max_scales = state["spread"], dict(state["max_scales"])
        self.averaging = AveragingController.from_dict(state["averaging"])
        self.iteration = state["iteration"]

    def _adapt_spread(self, slope: float, curvature: float) -> None:
        if not slope:  # All pairs tie, as on a plateau of an error rate.
            self.spread = min(self.spread * TIE_SPREAD_FACTOR, MAX_SPREAD)
        elif curvature > MAX_CURVATURE_RATIO * slope or self.spread > DEFAULT_SPREAD:
            self.spread = max(self.spread / SPREAD_FACTOR, MIN_SPREAD)
        else:
            self.spread = min(self.spread * SPREAD_FACTOR, DEFAULT_SPREAD)

    def _zip_tensors(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        return zip(self.parameters, self.average, self.center, strict=True)


def _copy_widened(parameter: Tensor) -> Tensor:
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    return parameter.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)

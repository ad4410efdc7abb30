"""Step size control for the swarm of one parameter group."""

from dataclasses import asdict, dataclass
from math import inf
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from swarmfit.compute.devices import get_widest_dtype
from swarmfit.compute.rng import create_generator
from swarmfit.optim.averaging import AveragingController, ProbeLosses
from swarmfit.swarm.core import Swarm

# The rules whose particle 0 is at the mean of the elite, which outperforms any elite particle.
CENTERED_RULES = ("elite", "noisy")
GROWTH_FACTOR, DECAY_FACTOR = 1.02, 0.97  # For the step scale, after a new best loss and otherwise.
NOISY_TIE_GROWTH_FACTOR = 1.05
MIN_STEP_SCALE, MAX_STEP_SCALE = 1e-7, 3
STAGNATION_RATIO = 1e-3  # A swarm has stagnated when RMS velocity / spread is below this.
MAX_SCALE_RATIO = 1e3  # Ties stop increasing the scale at this multiple of max(1, RMS weight).
MAX_FAILED_ITERATIONS = 20
DEFAULT_PARTICLE_COUNT = 50


@dataclass(eq=False)
class StepSizeController:
    """The spread and the velocity limit of a single-trial swarm, and their adaptation.

    Attributes:
        settings: The optimizer's `param_group`. Changes to it apply immediately.
        group_index: The index of the group, which selects its random stream.
        scale: The initial RMS weight, or more if wide bounds or tied losses require it.
        step_state: The step scale, which multiplies the automatic clamp, and the lowest loss of
            particle 0, (2,). It is a tensor so that an update needs no device synchronization.
        failed_iteration_count: The number of iterations in the latest run of rejected steps.
        averaging: On a noisy loss, it selects the result, and the step scale of `noisy`.
    """

    settings: dict[str, Any]
    group_index: int
    scale: float
    step_state: Tensor
    failed_iteration_count: int = 0
    averaging: AveragingController | None = None

    @classmethod
    def from_weights(
        cls,
        settings: dict[str, Any],
        group_index: int,
        weights: Tensor,
        bounds: tuple[Tensor, Tensor] | None,
    ) -> Self:
        """Create a controller whose scale suits `weights` and `bounds`, each (dims,)."""
        wide_weights = weights.to(get_widest_dtype(weights.device))
        scale = float(_compute_rms(wide_weights)) or 1.0
        if bounds is not None:
            widths = (bounds[1] - bounds[0]).nan_to_num(0, 0)
            scale = max(scale, float(widths.mean()) / len(widths) ** 0.5 / 3)
        return cls(settings, group_index, scale, wide_weights.new_tensor([1, inf]))

    @property
    def spread(self) -> float:
        """The standard deviation of the largest offset of a particle from the weights."""
        return self._get_spread(self.scale)

    def draw_initial_positions(self, weights: Tensor) -> Tensor:
        """Return positions, (particles, dims), around `weights`. Particle 0 equals `weights`."""
        return weights + self._draw_offsets(weights, self.spread, iteration=0)

    def compute_velocity_limit(self, swarm: Swarm, rule: Any) -> Tensor | None:
        """Return the automatic clamp, or `None` if `clamp` is set or `rule` uses no velocities.

        It grows with the weights, so that a distant optimum is reached quickly. It decreases with
        their number, because long steps in many dimensions seldom improve the loss.
        """
        if self.settings["clamp"] != "auto" or swarm.update is not None:
            return None
        dim_factor = swarm.position.shape[2] ** 0.25
        if self.averaging:
            # Noise makes weights grow by chance, and a limit that followed them would amplify it.
            return self.step_state.new_tensor(
                self.scale * 8.5 / dim_factor * self.averaging.step_size
            )
        relative_limit = (0.6 if rule == "elite" else 3) / dim_factor
        return self._compute_current_scale(swarm) * relative_limit * self.step_state[0]

    def start_stage(self) -> None:
        """Forget what was learned about the previous loss function."""
        self.step_state = self.step_state.new_tensor([1, inf])
        self.averaging = self.averaging and self.averaging.restart()

    def set_averaging(self, is_enabled: bool) -> None:
        """Start or stop averaging. The steps start long, since the average is safe from them."""
        if is_enabled != bool(self.averaging):
            self.averaging = AveragingController(1, 0.001, 1) if is_enabled else None

    def adapt_to_noise(self, swarm: Swarm, weights: Tensor, losses: ProbeLosses) -> None:
        """Update `averaging`, whose average is `weights`, (dims,), and apply its retreat."""
        if self.averaging:
            self.averaging.update(losses)
            if self.averaging.retreat_rate and swarm.update is None:
                shift = self.averaging.retreat_rate * (weights - swarm.position[0, 0])
                for positions in swarm.position, swarm.best_position:
                    positions += shift
                    if swarm.bounds is not None:
                        positions.clamp_(*swarm.bounds)

    def update_step_scale(self, rule: Any, loss: Tensor) -> None:
        """For `elite`, lengthen the steps if particle 0 has a new best loss, else shorten them.

        `loss` is (1, particles), with the dtype and device of `step_state`.
        """
        if rule != "elite":
            return
        (step_scale, best_loss), center_loss = self.step_state, loss[0, 0]
        step_scale = step_scale * torch.where(center_loss < best_loss, GROWTH_FACTOR, DECAY_FACTOR)
        step_scale = step_scale.clamp(MIN_STEP_SCALE, MAX_STEP_SCALE)
        self.step_state = torch.stack([step_scale, center_loss.fmin(best_loss)])

    def increase_spread(self, swarm: Swarm, weights: Tensor) -> None:
        """Double an automatic spread and add matching velocities, to leave a loss plateau."""
        if self.averaging and self.averaging.step_size < self.averaging.max_step_size:
            self.averaging.scale_step_size(NOISY_TIE_GROWTH_FACTOR)
            return
        max_scale = MAX_SCALE_RATIO * max(1, float(_compute_rms(weights)))
        if swarm.update is None and self.scale < max_scale and self.settings["spread"] == "auto":
            self.scale *= 2
            swarm.velocity += self._draw_offsets(swarm.velocity, self.spread, swarm.iteration)
            self.step_state[0].clamp_(min=1)

    def reinitialize_velocity(self, swarm: Swarm) -> None:
        """Add random velocities to `swarm` if it has stagnated, so that it can track a new loss."""
        spread = self._get_spread(float(self._compute_current_scale(swarm)))
        is_stagnant = _compute_rms(swarm.velocity) < STAGNATION_RATIO * spread
        if swarm.iteration and is_stagnant:
            swarm.velocity += self._draw_offsets(swarm.velocity, spread, swarm.iteration)
            self.step_state = self.step_state.new_tensor([1, inf])

    def record_success(self) -> None:
        """Record a step whose best particle was accepted."""
        self.failed_iteration_count = 0

    def record_failure(
        self, swarm: Swarm, rule: Any, weights: Tensor, iteration_count: int
    ) -> None:
        """Record a step of `iteration_count` iterations that ended worse than `weights`, (dims,).

        After `MAX_FAILED_ITERATIONS`, an `elite` swarm returns to `weights` at half its size.
        """
        self.failed_iteration_count += iteration_count
        if self.failed_iteration_count >= MAX_FAILED_ITERATIONS:
            self.failed_iteration_count = 0
            if rule == "elite":
                self._contract_swarm(swarm, weights)

    def state_dict(self) -> dict[str, Any]:
        """Return the group's entries. `PSO` stores the failure count once for all groups."""
        averaging = self.averaging and asdict(self.averaging)
        return {"scale": self.scale, "stride": self.step_state, "averaging": averaging}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`. Format 1 has no `stride`."""
        self.scale = state["scale"]
        self.averaging = (averaging := state.get("averaging")) and AveragingController.from_dict(
            averaging
        )
        self.step_state = state.get("stride", self.step_state).to(self.step_state, copy=True)

    def _contract_swarm(self, swarm: Swarm, weights: Tensor) -> None:
        swarm.position.copy_(weights + (swarm.position - swarm.position[:, :1]) / 2)
        swarm.position.clamp_(*swarm.bounds or (-inf, inf))
        swarm.best_position.copy_(swarm.position)
        self.step_state[0] /= 2

    def _compute_current_scale(self, swarm: Swarm) -> Tensor:
        return _compute_rms(swarm.best_position[0, 0]).clamp(min=self.scale)

    def _get_spread(self, scale: float) -> float:
        return scale if self.settings["spread"] == "auto" else self.settings["spread"]

    def _draw_offsets(self, template: Tensor, spread: float, iteration: int) -> Tensor:
        """Return Gaussian noise, (particles, dims), for a `template` of shape (..., dims).

        Its standard deviation is log-spaced over the particles, from `spread / 100` to `spread`,
        which suits both an untrained model and a nearly optimal one.
        """
        particle_count = get_particle_count(self.settings)
        rng = create_generator(
            self.settings["seed"], "offsets from weights", self.group_index, iteration
        )
        noise = rng.standard_normal((particle_count, template.shape[-1]), np.float32)
        noise *= np.logspace(-2, 0, particle_count, dtype=np.float32)[:, None]
        noise[0] = 0
        return spread * torch.from_numpy(noise).to(template)


def get_particle_count(settings: dict[str, Any], default: int = DEFAULT_PARTICLE_COUNT) -> int:
    """Return the `particles` of a `param_group`, or `default` for `auto`."""
    return default if settings["particles"] == "auto" else settings["particles"]


def _compute_rms(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor) / tensor.numel() ** 0.5

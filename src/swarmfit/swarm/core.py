"""The state of a particle swarm, and the operations of one iteration.

The caller owns the objective: it evaluates `position`, passes the losses to `tell`, and calls
`move`. The velocity update itself is `swarmfit.backends.formulas.update_velocity`.
"""

from math import inf
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from swarmfit.backends import select_backend
from swarmfit.backends.interface import Step, SwarmState
from swarmfit.backends.torch.swarm import (
    apply_velocity_update,
    compute_attractor,
    replace_nonfinite_losses,
)
from swarmfit.compute import devices, thread_pool
from swarmfit.compute.rng import create_hash_keys
from swarmfit.errors import InputError
from swarmfit.swarm.rule import Rule
from swarmfit.swarm.topology import get_neighborhood

STATE_TENSOR_NAMES = ("position", "velocity", "best_position", "best_loss")


class PositionUpdate(Protocol):
    """A replacement for the velocity update."""

    def move(self, swarm: Swarm) -> Tensor:
        """Return the next positions, (trials, particles, dims), which `swarm` then clips."""


class Swarm:
    """A batch of independent swarms, one per trial.

    Args:
        position: The initial positions, (trials, particles, dims). They are updated in place.
        rule: The parameters of the velocity update.
        seed: With the trial index, it determines all of a trial's random numbers.
        first_trial: The index of the first trial, if these trials are part of a larger run.
        velocity: The initial velocities; zero by default.
        bounds: The lower and upper bounds, as scalar tensors or (dims,).
        update: A replacement for the velocity update.

    Attributes:
        loss: The losses last passed to `tell`, (trials, particles).
        best_position, best_loss: The personal bests.
        notes: The tensors that `update` keeps between iterations. `state_dict` includes them.
        spread: The typical search radius along each dimension, (dims,).
        velocity_limit: A scalar on the device that overrides `rule.clamp`, or `None`.
    """

    def __init__(
        self,
        position: Tensor,
        rule: Rule,
        *,
        seed: int = 0,
        first_trial: int = 0,
        velocity: Tensor | None = None,
        bounds: tuple[Tensor, Tensor] | None = None,
        update: PositionUpdate | None = None,
    ) -> None:
        self.update, self.notes, self._draw_count = update, dict[str, Tensor](), 0
        self.spread = position.new_ones(position.shape[2])
        self.rule, self.bounds, self.iteration = rule, bounds, 0
        self.velocity_limit: Tensor | None = None
        self.position = position.contiguous()
        if bounds is not None:
            self.position.clamp_(*bounds)
        self.velocity = torch.zeros_like(self.position) if velocity is None else velocity
        self.best_position = self.position.clone()
        trial_indices = range(first_trial, first_trial + len(position))
        self.keys = torch.from_numpy(create_hash_keys(seed, "moves", trial_indices)).to(
            position.device
        )
        # Double precision holds any loss exactly, whatever the dtype of the positions.
        self.best_loss = position.new_full(
            position.shape[:2], inf, dtype=devices.get_widest_dtype(position.device)
        )
        self.loss = self.best_loss.clone()

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes = vars(self)
        attributes.update(state)
        if "reach" in attributes:  # Format 2 pickles have these two names.
            self.velocity_limit = attributes.pop("reach")
        if "_draws" in attributes:
            self._draw_count = attributes.pop("_draws")

    @property
    def state(self) -> SwarmState:
        """The view of this swarm that a backend takes. It shares the swarm's tensors."""
        rule = self.rule
        return SwarmState(
            self.position,
            self.velocity,
            self.best_position,
            self.best_loss,
            self.keys,
            self.bounds,
            self.velocity_limit,
            get_neighborhood(rule.topology, self.best_loss.size(1)),
            rule.boundary == "reflect",
            rule.memory,
        )

    @property
    def progress(self) -> float:
        """The completed fraction of `rule.iterations`, at most 1."""
        return min(1, self.iteration / self.rule.iterations)

    def uniforms(self) -> tuple[Tensor, Tensor]:
        """Draw two tensors of uniform random numbers on [0, 1), shaped like `position`.

        They depend on the seed, the trial, the iteration and the call count in that iteration.
        """
        first_counter = self._draw_count * self.position[0].numel()
        self._draw_count += 1
        return select_backend(self.position).draw_uniforms(
            self.state, self.iteration, first_counter
        )

    def normals(self) -> Tensor:
        """Draw standard normal random numbers, shaped like `position`."""
        return self.uniforms()[0].mul_(2).sub_(1 - 2**-24).erfinv_().mul_(2**0.5)

    def get_schedule(self, iteration_count: int) -> Tensor:
        """Return the `Step` of each of the next iterations, (iteration_count, 6), on the CPU."""
        steps = self._get_step(self.iteration + np.arange(iteration_count, dtype=np.float64))
        return torch.from_numpy(np.stack(np.broadcast_arrays(*steps), 1))

    def move(self) -> None:
        """Update the positions, and increment `iteration`."""
        self._draw_count = 0
        if self.update is None:
            select_backend(self.position).move_particles(self.state, self._get_step(self.iteration))
        else:
            self._set_position(self.update.move(self))
        self.iteration += 1

    def attractor(self) -> Tensor:
        """Return the attractor of the social term, (trials, particles or 1, dims)."""
        return compute_attractor(self.state, self.iteration)

    def move_towards(self, personal_best: Tensor, attractor: Tensor) -> None:
        """Apply the velocity update with these targets for the cognitive and social terms."""
        self._draw_count, step = 0, self._get_step(self.iteration)
        apply_velocity_update(self.state, step, personal_best, attractor, *self.uniforms())

    def tell(self, loss: Tensor) -> None:
        """Record the losses of `position`, (trials, particles), and update the personal bests."""
        self.loss = loss
        select_backend(self.position).update_bests(self.state, loss)

    def set_best_losses(self, loss: Tensor) -> None:
        """Replace the losses of `best_position`, after the objective has changed."""
        self.best_loss.copy_(replace_nonfinite_losses(loss))
        self.loss = self.loss if self.iteration else loss

    def get_best(self) -> tuple[Tensor, Tensor]:
        """Return each trial's best position, (trials, dims), and its loss, (trials,)."""
        loss, index = self.best_loss.min(1)
        index = index.view(-1, 1, 1).expand(-1, 1, self.position.shape[2])
        return self.best_position.gather(1, index).squeeze(1), loss

    def compute_diversity(self) -> Tensor:
        """Return each trial's mean distance from a particle to the centroid, (trials,)."""
        trial_slices = thread_pool.split_into_blocks(
            len(self.position), 8 * self.position[0].nbytes, self.position.device
        )
        chunks = (self.position[trial_slice] for trial_slice in trial_slices)
        return torch.cat(
            [(chunk - chunk.mean(1, keepdim=True)).norm(dim=2).mean(1) for chunk in chunks]
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the mutable state. Random numbers are counter-based, so they have none."""
        state = {"iteration": self.iteration, "loss": self.loss, "notes": self.notes}
        return state | {name: getattr(self, name) for name in STATE_TENSOR_NAMES}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Copy the result of `state_dict` into this swarm, on its device."""
        self.iteration = state["iteration"]
        for name in STATE_TENSOR_NAMES:
            getattr(self, name).copy_(state[name])
        # Format 1 had only the velocity update, and stored neither `loss` nor `notes`.
        self.loss = state.get("loss", self.best_loss).to(self.best_loss, copy=True)
        notes = state.get("notes", {}).items()
        self.notes = {name: value.to(self.position.device, copy=True) for name, value in notes}

    def _set_position(self, position: Tensor) -> None:
        if not torch.is_tensor(position) or position.shape != self.position.shape:
            actual = tuple(position.shape) if torch.is_tensor(position) else position
            raise InputError(
                "rule.move must return positions of shape (trials, particles, dims) = "
                f"{tuple(self.position.shape)}; got {actual}"
            )
        if self.bounds is None:
            self.position.copy_(position)
        else:
            torch.clamp(position.nan_to_num(), *self.bounds, out=self.position)

    def _get_step(self, iteration: int | np.ndarray) -> Step:
        rule = self.rule
        return Step(
            iteration, *rule.compute_step_parameters(iteration), rule.cognitive, rule.social
        )

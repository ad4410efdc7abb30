"""The parts of the velocity update, in torch."""

from math import inf

import torch
from torch import Tensor

from swarmfit.backends.formulas import (
    apply_bounds,
    draw_integer,
    draw_uniform_pair,
    update_velocity,
)
from swarmfit.backends.interface import Step, SwarmState

type Iteration = int | Tensor
"""An iteration number. Within a CUDA graph it is an int32 scalar on the device."""


def unpack_step(step: Tensor) -> Step:
    """Unpack a row of a schedule: to numbers if it is on the CPU, and to scalars otherwise."""
    if step.is_cpu:
        iteration, *coefficients = step.tolist()
        return Step(int(iteration), *coefficients)
    return Step(step[0].int(), *step[1:])


def split_keys(swarm: SwarmState) -> tuple[Tensor, Tensor]:
    """Return each trial's key and salt, (trials, 1, 1)."""
    return swarm.keys[:, 0, None, None], swarm.keys[:, 1, None, None]


def replace_nonfinite_losses(losses: Tensor) -> Tensor:
    """Replace each loss that is not finite by infinity, which ranks last."""
    return losses.nan_to_num(inf, inf, inf)


def compute_attractor(swarm: SwarmState, iteration: Iteration) -> Tensor:
    """Return the target of the social term, (trials, particles or 1, dims)."""
    losses, (elite_count, fixed_offsets, informant_count) = swarm.best_loss, swarm.neighborhood
    trial_count, particle_count = losses.shape
    trials = torch.arange(trial_count, device=losses.device).unsqueeze(1)
    if elite_count:
        elite = losses.argsort(dim=1, stable=True)[:, :elite_count]
        return swarm.best_position[trials, elite].mean(1, keepdim=True)
    offsets: list[int | Tensor] = [*fixed_offsets]
    if informant_count:
        counters = _get_particle_counters(swarm)[:, 1:]
        offsets += draw_integer(particle_count, *split_keys(swarm), iteration, counters).unbind(2)
    particles = torch.arange(particle_count, device=losses.device).expand(trial_count, -1)
    neighbors = torch.stack([particles + offset for offset in offsets], 2) % particle_count
    leaders = losses.gather(1, neighbors.flatten(1)).view_as(neighbors).argmin(2, keepdim=True)
    return swarm.best_position[trials, neighbors.gather(2, leaders).squeeze(2)]


def apply_velocity_update(
    swarm: SwarmState, step: Step, personal_best: Tensor, attractor: Tensor, r1: Tensor, r2: Tensor
) -> None:
    """Move the particles, given the targets of the cognitive and social terms."""
    x, inertia = swarm.position, step.inertia
    if torch.is_tensor(step.inertia_range) or step.inertia_range:
        counters = _get_particle_counters(swarm)[:, :1]
        uniforms = draw_uniform_pair(*split_keys(swarm), step.iteration, counters)[0]
        inertia = inertia + step.inertia_range * uniforms.to(x.dtype)
    limit = step.velocity_limit if swarm.velocity_limit is None else swarm.velocity_limit
    v = update_velocity(
        x, swarm.velocity, personal_best, attractor, r1, r2, inertia, step.cognitive, step.social
    ).clamp(-limit, limit)
    x = x + v
    if swarm.bounds is not None:
        x, v = apply_bounds(x, v, *swarm.bounds, swarm.reflect)
    swarm.position.copy_(x)
    swarm.velocity.copy_(v)


def _get_particle_counters(swarm: SwarmState) -> Tensor:
    """Return the hash counters of each particle's inertia and informants.

    They are negative, because r1 and r2 use the counters from 0 up.
    """
    shape = swarm.position.shape[1], 1 + swarm.neighborhood.informant_count
    counters = torch.arange(shape[0] * shape[1], dtype=torch.int32, device=swarm.keys.device)
    return -1 - counters.view(shape)

"""Swarm moves and personal bests, as `TorchBackend` defines them, with one dimension per lane."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from swarmfit.backends.formulas import (
    apply_bounds,
    draw_integer,
    draw_uniform_pair,
    update_velocity,
)
from swarmfit.backends.interface import Step, SwarmState
from swarmfit.backends.numba.jit import jit_helper, jit_inline, jit_kernel
from swarmfit.backends.numba.simd_lanes import extract_lane, make_iota
from swarmfit.backends.numba.simd_memory import load_masked, store_masked
from swarmfit.backends.numba.simd_types import LANES
from swarmfit.backends.operations import clamp
from swarmfit.backends.torch.swarm import unpack_step


class SwarmArrays(NamedTuple):
    """A `SwarmState` as arrays that share its memory, with the kernels' workspace."""

    position: np.ndarray
    velocity: np.ndarray
    best_position: np.ndarray
    best_loss: np.ndarray
    keys: np.ndarray
    bounds: np.ndarray  # (2, dims), or (0, dims)
    reflect: bool
    memory: bool
    elite_count: int  # This field and the next two are those of `Neighborhood`.
    neighbor_offsets: np.ndarray
    informant_count: int
    elite_mean: np.ndarray  # workspace, (trials, 1, dims)
    ranking: np.ndarray  # workspace, (trials, particles)

    @classmethod
    def from_state(cls, swarm: SwarmState) -> SwarmArrays:
        x, v, best = swarm.position.numpy(), swarm.velocity.numpy(), swarm.best_position.numpy()
        best_loss, keys = swarm.best_loss.numpy(), swarm.keys.numpy()
        trial_count, particle_count, dim_count = x.shape
        assert x.shape == v.shape == best.shape and x.dtype == v.dtype == best.dtype
        assert best_loss.shape == (trial_count, particle_count) and keys.shape == (trial_count, 2)
        assert x.flags.c_contiguous and v.flags.c_contiguous and best.flags.c_contiguous
        bounds = np.empty((0 if swarm.bounds is None else 2, dim_count), x.dtype)
        if swarm.bounds is not None:
            bounds[0], bounds[1] = map(Tensor.numpy, swarm.bounds)
        elite_count, offsets, informant_count = swarm.neighborhood
        return cls(
            *(x, v, best, best_loss, keys, bounds, swarm.reflect, swarm.memory),
            *(elite_count, np.array(offsets, np.int64), informant_count),
            np.empty((trial_count, 1, dim_count), x.dtype),
            np.empty((trial_count, particle_count), np.int64),
        )


def move_particles(swarm: SwarmState, step: Step | Tensor) -> None:
    """Update the velocities and positions of `swarm` in place."""
    values = step if isinstance(step, Step) else unpack_step(step)
    if swarm.velocity_limit is not None:
        values = values._replace(velocity_limit=swarm.velocity_limit.item())
    _move_particles_kernel(SwarmArrays.from_state(swarm), np.array(values, np.float64))


def update_bests(swarm: SwarmState, losses: Tensor) -> None:
    """Update the personal bests of `swarm` in place, given `losses`, (trials, particles)."""
    x, best = swarm.position.numpy(), swarm.best_position.numpy()
    best_loss = swarm.best_loss.numpy()
    loss = np.ascontiguousarray(losses.numpy(), np.float64)
    assert loss.shape == best_loss.shape == x.shape[:2] and x.shape == best.shape
    assert x.dtype == best.dtype and x.flags.c_contiguous and best.flags.c_contiguous
    _update_bests_kernel(x, best, best_loss, swarm.memory, loss)


def draw_uniforms(swarm: SwarmState, iteration: int, first_counter: int) -> tuple[Tensor, Tensor]:
    """Return two tensors of uniform numbers, each with the shape and dtype of the positions."""
    r1, r2 = torch.empty_like(swarm.position), torch.empty_like(swarm.position)
    assert swarm.keys.shape == (len(r1), 2) and r1.is_contiguous()
    _draw_uniforms_kernel(swarm.keys.numpy(), iteration, first_counter, r1.numpy(), r2.numpy())
    return r1, r2


@jit_kernel
def _draw_uniforms_kernel(
    keys: np.ndarray, iteration: int, first_counter: int, r1: np.ndarray, r2: np.ndarray
) -> None:
    trial_size, iteration_vector = r1[0].size, make_iota(0) * 0 + iteration
    zero = load_masked(r1, 0, 0)  # Adding it promotes a vector to the dtype of the arrays.
    for trial in range(len(keys)):
        for index in range(0, trial_size, LANES):
            counters = make_iota(first_counter + index)
            uniforms = draw_uniform_pair(keys[trial, 0], keys[trial, 1], iteration_vector, counters)
            store_masked(r1, trial * trial_size + index, trial_size - index, zero + uniforms[0])
            store_masked(r2, trial * trial_size + index, trial_size - index, zero + uniforms[1])


@jit_kernel
def _move_particles_kernel(swarm: SwarmArrays, step: np.ndarray) -> None:
    for trial in range(len(swarm.position)):
        compute_elite_mean(swarm, trial)
        move_trial_particles(swarm, trial, step, 0, swarm.position.shape[1])


@jit_kernel
def _update_bests_kernel(
    x: np.ndarray, best: np.ndarray, best_loss: np.ndarray, memory: bool, loss: np.ndarray
) -> None:
    for trial in range(len(x)):
        update_trial_bests(
            x[trial], best[trial], best_loss[trial], memory, loss[trial], 0, x.shape[1]
        )


@jit_helper
def move_trial_particles(
    swarm: SwarmArrays, trial: int, step: np.ndarray, start: int, stop: int
) -> None:
    """Move particles `range(start, stop)` after `compute_elite_mean`. `step` is a `Step`."""
    iteration, inertia, inertia_range, velocity_limit = int(step[0]), step[1], step[2], step[3]
    cognitive, social = step[4], step[5]
    _, particle_count, dim_count = swarm.position.shape
    key, salt = swarm.keys[trial, 0], swarm.keys[trial, 1]
    iteration_vector = make_iota(0) * 0 + iteration  # An int32 vector overflows as in torch.
    attractors, attractor_offset = swarm.elite_mean, trial * dim_count
    for particle in range(start, stop):
        # Negative counters are reserved for the numbers that are drawn once per particle.
        particle_counter, particle_inertia = -1 - particle * (1 + swarm.informant_count), inertia
        if inertia_range:
            uniform = draw_uniform_pair(key, salt, iteration_vector, make_iota(particle_counter))[0]
            particle_inertia += inertia_range * extract_lane(uniform, 0)
        if not swarm.elite_count:
            leader = _find_best_neighbor(swarm, trial, particle, iteration_vector, particle_counter)
            attractors = swarm.best_position
            attractor_offset = (trial * particle_count + leader) * dim_count
        for dim in range(0, dim_count, LANES):
            offset = (trial * particle_count + particle) * dim_count + dim
            lane_count, counters = dim_count - dim, make_iota(particle * dim_count + dim)
            r1, r2 = draw_uniform_pair(key, salt, iteration_vector, counters)
            x = load_masked(swarm.position, offset, lane_count)
            v = load_masked(swarm.velocity, offset, lane_count)
            personal_best = load_masked(swarm.best_position, offset, lane_count) if cognitive else x
            attractor = load_masked(attractors, attractor_offset + dim, lane_count)
            unclamped_velocity = update_velocity(
                x, v, personal_best, attractor, r1, r2, particle_inertia, cognitive, social
            )
            v = clamp(unclamped_velocity, -velocity_limit, velocity_limit)
            x += v
            if len(swarm.bounds):
                lower = load_masked(swarm.bounds, dim, lane_count)
                upper = load_masked(swarm.bounds, dim_count + dim, lane_count)
                x, v = apply_bounds(x, v, lower, upper, swarm.reflect)
            store_masked(swarm.position, offset, lane_count, x)
            store_masked(swarm.velocity, offset, lane_count, v)


@jit_helper
def update_trial_bests(
    x: np.ndarray,
    best: np.ndarray,
    best_loss: np.ndarray,
    memory: bool,
    loss: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Copy each improved row of `x` to `best`. Without `memory`, any finite loss improves."""
    dim_count = x.shape[1]
    for particle in range(start, stop):
        new_loss = sanitize_loss(loss[particle])
        previous_loss = best_loss[particle] if memory else np.inf
        best_loss[particle] = min(new_loss, previous_loss)
        if new_loss < previous_loss:
            for dim in range(0, dim_count, LANES):
                offset, lane_count = particle * dim_count + dim, dim_count - dim
                store_masked(best, offset, lane_count, load_masked(x, offset, lane_count))


@jit_inline
def sanitize_loss(loss: float) -> float:
    """Return `loss` if it is finite, and otherwise infinity."""
    return loss if -np.inf < loss < np.inf else np.inf


@jit_inline
def _find_best_neighbor(
    swarm: SwarmArrays, trial: int, particle: int, iteration_vector: Any, particle_counter: int
) -> int:
    particle_count, fixed_count = swarm.best_loss.shape[1], len(swarm.neighbor_offsets)
    best_neighbor = (particle + swarm.neighbor_offsets[0]) % particle_count
    for index in range(1, fixed_count + swarm.informant_count):
        if index < fixed_count:
            offset = swarm.neighbor_offsets[index]
        else:
            key, salt = swarm.keys[trial, 0], swarm.keys[trial, 1]
            counters = make_iota(particle_counter - 1 - (index - fixed_count))
            offsets = draw_integer(particle_count, key, salt, iteration_vector, counters)
            offset = extract_lane(offsets, 0)
        neighbor = (particle + offset) % particle_count
        if swarm.best_loss[trial, neighbor] < swarm.best_loss[trial, best_neighbor]:
            best_neighbor = neighbor
    return best_neighbor


@jit_helper
def compute_elite_mean(swarm: SwarmArrays, trial: int) -> None:
    """Write the mean of the trial's `elite_count` best personal bests to `swarm.elite_mean`."""
    if not swarm.elite_count:
        return
    _, particle_count, dim_count = swarm.position.shape
    loss, ranking = swarm.best_loss[trial], swarm.ranking[trial]
    for particle in range(particle_count):  # An insertion sort that keeps only the elite.
        rank = min(particle, swarm.elite_count)
        while rank and loss[particle] < loss[ranking[rank - 1]]:
            ranking[rank] = ranking[rank - 1]
            rank -= 1
        ranking[rank] = particle
    for dim in range(0, dim_count, LANES):
        offset, lane_count = trial * particle_count * dim_count + dim, dim_count - dim
        total = load_masked(swarm.best_position, offset + ranking[0] * dim_count, lane_count)
        for rank in range(1, swarm.elite_count):
            particle_offset = offset + ranking[rank] * dim_count
            total += load_masked(swarm.best_position, particle_offset, lane_count)
        mean = total / swarm.elite_count
        store_masked(swarm.elite_mean, trial * dim_count + dim, lane_count, mean)

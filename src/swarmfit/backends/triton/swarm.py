"""Kernels that move a swarm, update its personal bests, and draw its random numbers."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from swarmfit.backends.interface import Step, SwarmState
from swarmfit.backends.triton.formulas import (
    apply_bounds,
    draw_integer,
    draw_uniform_pair,
    update_velocity,
)
from swarmfit.backends.triton.launch import launch_kernel
from swarmfit.backends.triton.operations import clamp

MAX_PARTICLES = 1024  # One program of `move_kernel` holds all of a trial's particles.
MOVE_TILE, MOVE_WARPS = 2048, 8  # particles × dims in one program
ELEMENT_BLOCK = tl.constexpr(512)
INF = tl.constexpr(float("inf"))


def get_move_constants(swarm: SwarmState) -> dict[str, Any]:
    """Return the compile-time arguments of `move_kernel`."""
    particle_block = max(16, triton.next_power_of_2(swarm.position.shape[1]))
    elite_count, offsets, informant_count = swarm.neighborhood
    return {
        "ELITE_COUNT": elite_count,
        "OFFSETS": offsets,
        "INFORMANT_COUNT": informant_count,
        "REFLECT": swarm.reflect,
        "BOUND_STRIDES": swarm.bounds and tuple(int(bound.numel() > 1) for bound in swarm.bounds),
        "PARTICLE_BLOCK": particle_block,
        "DIM_BLOCK": max(4, min(32, MOVE_TILE // particle_block)),
    }


def move_particles(swarm: SwarmState, step: Step | Tensor) -> None:
    """Implement `TorchBackend.move_particles` with one launch."""
    (trial_count, particle_count, dim_count), device = swarm.position.shape, swarm.position.device
    if isinstance(step, Step):
        step = torch.tensor(step, dtype=torch.float64, device="cpu")
    constants = get_move_constants(swarm)
    lower, upper = (bound.contiguous() for bound in swarm.bounds) if swarm.bounds else (None, None)
    launch_kernel(
        move_kernel,
        (trial_count * triton.cdiv(dim_count, constants["DIM_BLOCK"]),),
        *swarm[:5],
        *(lower, upper, swarm.velocity_limit, step.to(device, non_blocking=True)),
        *(particle_count, dim_count),
        **constants,
        num_warps=MOVE_WARPS,
    )


def update_bests(swarm: SwarmState, losses: Tensor) -> None:
    """Implement `TorchBackend.update_bests` with one launch."""
    launch_kernel(
        update_bests_kernel,
        (swarm.best_loss.numel(),),
        *(swarm.position, swarm.best_position, swarm.best_loss),
        *(losses.to(swarm.best_loss).contiguous(), swarm.position.shape[2]),
        MEMORY=swarm.memory,
    )


def draw_uniforms(swarm: SwarmState, iteration: int, first_counter: int) -> tuple[Tensor, Tensor]:
    """Implement `TorchBackend.draw_uniforms` with one launch."""
    r1, r2 = torch.empty_like(swarm.position), torch.empty_like(swarm.position)
    block_count = triton.cdiv(r1[0].numel(), ELEMENT_BLOCK.value)
    arguments = r1, r2, swarm.keys, iteration, first_counter, r1[0].numel()
    launch_kernel(draw_uniforms_kernel, (len(r1) * block_count,), *arguments)
    return r1, r2


@triton.jit(do_not_specialize=["particle_count", "dim_count"])
def move_kernel(
    position_ptr: tl.tensor,
    velocity_ptr: tl.tensor,
    best_position_ptr: tl.tensor,
    best_loss_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    lower_ptr: tl.tensor,
    upper_ptr: tl.tensor,
    limit_ptr: tl.tensor,
    step_ptr: tl.tensor,
    particle_count: tl.tensor,
    dim_count: tl.tensor,
    ELITE_COUNT: tl.constexpr,
    OFFSETS: tl.constexpr,
    INFORMANT_COUNT: tl.constexpr,
    REFLECT: tl.constexpr,
    BOUND_STRIDES: tl.constexpr,
    PARTICLE_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
) -> None:
    """Move all of one trial's particles along one block of dimensions."""
    block_count = tl.cdiv(dim_count, DIM_BLOCK)
    trial = (tl.program_id(0) // block_count).to(tl.int64)
    dims = tl.program_id(0) % block_count * DIM_BLOCK + tl.arange(0, DIM_BLOCK)[None, :]
    particles = tl.arange(0, PARTICLE_BLOCK)
    mask = (particles < particle_count)[:, None] & (dims < dim_count)
    offsets = (trial * particle_count + particles[:, None]) * dim_count + dims
    x, v = tl.load(position_ptr + offsets, mask), tl.load(velocity_ptr + offsets, mask)
    personal_best = tl.load(best_position_ptr + offsets, mask)

    key, salt = tl.load(keys_ptr + 2 * trial), tl.load(keys_ptr + 2 * trial + 1)
    iteration = tl.load(step_ptr).to(tl.int32)
    inertia, inertia_range = tl.load(step_ptr + 1).to(x.dtype), tl.load(step_ptr + 2).to(x.dtype)
    limit = tl.load(step_ptr + 3 if limit_ptr is None else limit_ptr).to(x.dtype)
    cognitive, social = tl.load(step_ptr + 4).to(x.dtype), tl.load(step_ptr + 5).to(x.dtype)
    counters = -1 - particles * (1 + INFORMANT_COUNT)

    losses_ptr = best_loss_ptr + trial * particle_count
    if ELITE_COUNT > 0:
        is_elite = select_elite(losses_ptr, particles, particle_count, ELITE_COUNT)
        attractor = tl.sum(tl.where(is_elite[:, None], personal_best, 0.0), 0)[None, :]
        attractor /= ELITE_COUNT
    else:
        leaders = (particles + particle_count + OFFSETS[0]) % particle_count
        for index in tl.static_range(1, len(OFFSETS)):
            neighbors = (particles + particle_count + OFFSETS[index]) % particle_count
            leaders = select_better_particle(losses_ptr, leaders, neighbors)
        for index in tl.static_range(INFORMANT_COUNT):
            random_offsets = draw_integer(
                particle_count, key, salt, iteration, counters - 1 - index
            )
            neighbors = (particles + random_offsets.to(tl.int32)) % particle_count
            leaders = select_better_particle(losses_ptr, leaders, neighbors)
        leader_offsets = (trial * particle_count + leaders[:, None]) * dim_count + dims
        attractor = tl.load(best_position_ptr + leader_offsets, mask)

    inertia += inertia_range * draw_uniform_pair(key, salt, iteration, counters[:, None])[0]
    r1, r2 = draw_uniform_pair(key, salt, iteration, particles[:, None] * dim_count + dims)
    v = update_velocity(x, v, personal_best, attractor, r1, r2, inertia, cognitive, social)
    v = clamp(v, -limit, limit)
    x += v
    if lower_ptr is not None:
        lower = tl.load(lower_ptr + dims * BOUND_STRIDES[0], dims < dim_count).to(x.dtype)
        upper = tl.load(upper_ptr + dims * BOUND_STRIDES[1], dims < dim_count).to(x.dtype)
        x, v = apply_bounds(x, v, lower, upper, REFLECT)
    tl.store(position_ptr + offsets, x, mask)
    tl.store(velocity_ptr + offsets, v, mask)


@triton.jit
def select_elite(
    losses_ptr: tl.tensor, particles: tl.tensor, particle_count: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:
    """Return whether each particle has one of the `COUNT` lowest losses. The first wins a tie."""
    keys = load_sort_keys(losses_ptr, particles, particle_count)
    if COUNT == 1:
        is_elite = particles == tl.argmin(keys, 0)
    else:
        preceding = tl.zeros([16, particles.shape[0]], tl.int32)
        for start in range(0, particle_count, 16):
            others = start + tl.arange(0, 16)[:, None]
            other_keys = load_sort_keys(losses_ptr, others, particle_count)
            preceding += (other_keys < keys[None, :] + (others < particles[None, :])).to(tl.int32)
        is_elite = tl.sum(preceding, 0) < COUNT
    return is_elite


@triton.jit
def load_sort_keys(
    losses_ptr: tl.tensor, particles: tl.tensor, particle_count: tl.tensor
) -> tl.tensor:
    """Load losses as int64 in the same order, since most GPUs compare float64 slowly."""
    bits = tl.load(losses_ptr + particles, particles < particle_count, INF).to(
        tl.int64, bitcast=True
    )
    return tl.where(bits < 0, -(bits & 0x7FFFFFFFFFFFFFFF), bits)


@triton.jit
def select_better_particle(losses_ptr: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.where(tl.load(losses_ptr + second) < tl.load(losses_ptr + first), second, first)


@triton.jit(do_not_specialize=["dim_count"])
def update_bests_kernel(
    position_ptr: tl.tensor,
    best_position_ptr: tl.tensor,
    best_loss_ptr: tl.tensor,
    losses_ptr: tl.tensor,
    dim_count: tl.tensor,
    MEMORY: tl.constexpr,
) -> None:
    """Update one particle's personal best."""
    particle = tl.program_id(0).to(tl.int64)
    loss = tl.load(losses_ptr + particle)
    best_loss = tl.load(best_loss_ptr + particle) if MEMORY else INF
    update_best(
        position_ptr, best_position_ptr, best_loss_ptr, particle, dim_count, loss, best_loss
    )


@triton.jit
def update_best(
    position_ptr: tl.tensor,
    best_position_ptr: tl.tensor,
    best_loss_ptr: tl.tensor,
    particle: tl.tensor,
    dim_count: tl.tensor,
    loss: tl.tensor,
    best_loss: tl.tensor,
) -> None:
    """Store the lower of `loss` and `best_loss`, and copy the position if that is `loss`."""
    loss = replace_nonfinite_loss(loss)
    tl.debug_barrier()  # Every thread must load the previous best loss before one overwrites it.
    tl.store(best_loss_ptr + particle, tl.minimum(loss, best_loss))
    if loss < best_loss:
        for start in range(0, dim_count, ELEMENT_BLOCK):
            dims = start + tl.arange(0, ELEMENT_BLOCK)
            offsets, mask = particle * dim_count + dims, dims < dim_count
            tl.store(best_position_ptr + offsets, tl.load(position_ptr + offsets, mask), mask)


@triton.jit
def replace_nonfinite_loss(loss: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(loss) < INF, loss, INF)


@triton.jit(do_not_specialize=["iteration", "first_counter", "element_count"])
def draw_uniforms_kernel(
    r1_ptr: tl.tensor,
    r2_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    iteration: tl.tensor,
    first_counter: tl.tensor,
    element_count: tl.tensor,
) -> None:
    """Draw one block of one trial's `element_count` pairs."""
    block_count = tl.cdiv(element_count, ELEMENT_BLOCK)
    trial = (tl.program_id(0) // block_count).to(tl.int64)
    elements = tl.program_id(0) % block_count * ELEMENT_BLOCK + tl.arange(0, ELEMENT_BLOCK)
    key, salt = tl.load(keys_ptr + 2 * trial), tl.load(keys_ptr + 2 * trial + 1)
    r1, r2 = draw_uniform_pair(key, salt, iteration, (first_counter + elements).to(tl.int32))
    tl.store(r1_ptr + trial * element_count + elements, r1, elements < element_count)
    tl.store(r2_ptr + trial * element_count + elements, r2, elements < element_count)

"""Many iterations of one swarm in one call, while its state stays in the cache.

An iteration has one job for each group of `LANES` particles. The thread that leads the trial
publishes the jobs, and any threads that are otherwise idle help it. An iteration is too short to
wake a thread, so helpers poll. The leader runs every job that no helper has claimed.
"""

from typing import NamedTuple

import numpy as np

from swarmfit.backends.numba.atomics import add_atomic, load_atomic, replace_atomic
from swarmfit.backends.numba.batches import SamplerArrays, draw_trial_batch
from swarmfit.backends.numba.jit import jit_helper, jit_kernel
from swarmfit.backends.numba.mlp_forward import PackedMLP
from swarmfit.backends.numba.mlp_loss import LossAccumulator
from swarmfit.backends.numba.mlp_scoring import PaddedBatch, ScoreBuffers, score_group
from swarmfit.backends.numba.simd_types import LANES
from swarmfit.backends.numba.swarm import (
    SwarmArrays,
    compute_elite_mean,
    move_trial_particles,
    sanitize_loss,
    update_trial_bests,
)

# Indices into a trial's counters. Each has its own cache line.
PUBLISHED, FINISHED, FIRST_GROUP, COUNTER_STRIDE = 0, 16, 32, 16
MAX_IDLE_POLLS = 2**21  # A few milliseconds. A helper then leaves: the leader has lost its core.


class FusedRun(NamedTuple):
    """What all threads of a call share."""

    swarm: SwarmArrays
    batch: PaddedBatch  # A sampler overwrites it.
    sampler: SamplerArrays
    decay: np.ndarray  # (trials,)
    schedule: np.ndarray  # (iterations, the fields of `Step`)
    results: ScoreBuffers
    previous_best_loss: np.ndarray  # (trials, particles), the personal bests' on the new batch
    # (trials, counters): the iterations published, the jobs finished, and each group's claims
    counters: np.ndarray


def allocate_counters(trial_count: int, particle_count: int) -> np.ndarray:
    """Return the initial `FusedRun.counters`."""
    group_count = -(-particle_count // LANES)
    return np.zeros((trial_count, FIRST_GROUP + group_count * COUNTER_STRIDE), np.int64)


@jit_kernel
def run_trial_kernel(
    run: FusedRun,
    network: PackedMLP,
    accumulator: LossAccumulator,
    trial: int,
    thread: int,
    thread_count: int,
) -> None:
    """Run `TorchNetwork.run_iteration` for each row of the schedule. Thread 0 is the leader."""
    swarm, batch, counters = run.swarm, run.batch, run.counters[trial]
    is_sampled, group_count = len(run.sampler.row_indices) > 0, -(-swarm.position.shape[1] // LANES)
    index = 0
    while index < len(run.schedule):
        if thread:
            for _ in range(MAX_IDLE_POLLS):
                if load_atomic(counters, PUBLISHED) > index:
                    break
            if load_atomic(counters, PUBLISHED) <= index:
                return
            index = load_atomic(counters, PUBLISHED) - 1
        else:
            compute_elite_mean(swarm, trial)
            if is_sampled:
                x, y, weight = batch.x[trial], batch.y[trial], batch.weight[trial]
                draw_trial_batch(run.sampler, trial, int(run.schedule[index, 0]) + 1, x, y, weight)
            add_atomic(counters, PUBLISHED, 1)

        # A thread starts with the same groups each time, whose particles are in its core's cache.
        for offset in range(group_count):
            group = (offset + thread * group_count // thread_count) % group_count
            if replace_atomic(counters, FIRST_GROUP + group * COUNTER_STRIDE, index, index + 1):
                _run_job(run, network, accumulator, trial, index, group * LANES)
                add_atomic(counters, FINISHED, 1)
        index += 1

        if not thread:
            while load_atomic(counters, FINISHED) < index * group_count:
                pass
            if not swarm.elite_count:
                _update_bests(run, trial, 0, swarm.position.shape[1])


@jit_helper
def _run_job(
    run: FusedRun,
    network: PackedMLP,
    accumulator: LossAccumulator,
    trial: int,
    index: int,
    start: int,
) -> None:
    """Move and evaluate the group of particles from `start`, in iteration `index` of the call."""
    swarm, results = run.swarm, run.results
    stop = min(start + LANES, swarm.position.shape[1])
    move_trial_particles(swarm, trial, run.schedule[index], start, stop)
    # Pass 0 evaluates the personal bests on the new batch, and pass 1 the new positions.
    for is_moved in range(0 if len(run.sampler.row_indices) and swarm.memory else 1, 2):
        for particle in range(start, stop):
            is_reevaluated = is_moved and len(run.sampler.row_indices) and swarm.memory
            loss = results.losses if is_reevaluated else swarm.best_loss
            run.previous_best_loss[trial, particle] = sanitize_loss(loss[trial, particle])
        position = swarm.position[trial] if is_moved else swarm.best_position[trial]
        score_group(
            network, accumulator, position, run.batch, run.decay[trial], results, trial, start
        )
    if swarm.elite_count:  # Otherwise other groups may still be reading their neighbors' bests.
        _update_bests(run, trial, start, stop)


@jit_helper
def _update_bests(run: FusedRun, trial: int, start: int, stop: int) -> None:
    swarm = run.swarm
    for particle in range(start, stop):
        swarm.best_loss[trial, particle] = run.previous_best_loss[trial, particle]
    x, best, best_loss = swarm.position[trial], swarm.best_position[trial], swarm.best_loss[trial]
    update_trial_bests(x, best, best_loss, swarm.memory, run.results.losses[trial], start, stop)

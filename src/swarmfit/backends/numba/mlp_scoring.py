"""Kernels that evaluate groups of `LANES` particles on one batch."""

from typing import NamedTuple

import numpy as np

from swarmfit.backends.formulas import NO_LOSS
from swarmfit.backends.interface import Batch
from swarmfit.backends.numba.dense import BLOCK_ROWS, TILE_ROWS, UNIT_STRIDE
from swarmfit.backends.numba.jit import jit_helper, jit_kernel
from swarmfit.backends.numba.mlp_forward import (
    PackedMLP,
    pack_weights,
    run_forward,
    subtract_first_output,
)
from swarmfit.backends.numba.mlp_loss import (
    LossAccumulator,
    accumulate_tile,
    apply_decision_costs,
    reduce_loss,
)
from swarmfit.backends.numba.simd_lanes import extract_lane
from swarmfit.backends.numba.simd_memory import load_masked, load_vector, store_block, store_masked
from swarmfit.backends.numba.simd_types import LANES


class PaddedBatch(NamedTuple):
    """A `Batch` as float32 arrays, with the rows of `x` padded to a multiple of `BLOCK_ROWS`."""

    x: np.ndarray  # (trials, padded rows, features)
    y: np.ndarray  # (trials, rows); class labels are floats too
    weight: np.ndarray  # (trials, rows)

    @classmethod
    def from_batch(cls, batch: Batch) -> PaddedBatch:
        x, y, weight, _ = batch
        trial_count, row_count, feature_count = x.shape
        assert y.shape == weight.shape == (trial_count, row_count)
        padded_row_count = row_count + -row_count % BLOCK_ROWS
        padded_x = np.zeros((trial_count, padded_row_count, feature_count), np.float32)
        padded_x[:, :row_count] = x.numpy()
        return cls(
            padded_x, *(np.ascontiguousarray(tensor.numpy(), np.float32) for tensor in (y, weight))
        )


class ScoreBuffers(NamedTuple):
    """The results of `score_group`, which skips the empty arrays."""

    losses: np.ndarray  # (trials, particles), including the L2 penalty
    sums: np.ndarray  # (trials, particles, sums), from which the loss is computed
    outputs: np.ndarray  # (trials, outputs, rows, particles)

    @classmethod
    def allocate(
        cls,
        trial_count: int,
        particle_count: int,
        sum_count: int = 0,
        output_count: int = 0,
        row_count: int = 0,
    ) -> ScoreBuffers:
        """Return uninitialized buffers. By default, only `losses` is not empty."""
        return cls(
            np.empty((trial_count, particle_count)),
            np.empty((trial_count, particle_count, sum_count)),
            np.empty((trial_count, output_count, row_count, particle_count), np.float32),
        )


@jit_kernel
def score_groups_kernel(
    network: PackedMLP,
    accumulator: LossAccumulator,
    position: np.ndarray,
    batch: PaddedBatch,
    decay: np.ndarray,
    start: int,
    stop: int,
    results: ScoreBuffers,
) -> None:
    """Score the particle groups `range(start, stop)`, which are numbered across all trials."""
    groups_per_trial = -(-position.shape[1] // LANES)
    for group in range(start, stop):
        trial, particle = group // groups_per_trial, group % groups_per_trial * LANES
        score_group(
            network, accumulator, position[trial], batch, decay[trial], results, trial, particle
        )


@jit_helper
def score_group(
    network: PackedMLP,
    accumulator: LossAccumulator,
    position: np.ndarray,
    batch: PaddedBatch,
    decay: float,
    results: ScoreBuffers,
    trial: int,
    first_particle: int,
) -> None:
    """Score up to `LANES` rows of `position`, (particles, dims), from `first_particle` on."""
    x, y, weight = batch.x[trial], batch.y[trial], batch.weight[trial]
    particle_count, weights, tile = len(position), network.weights, network.tiles[0]
    lane_count = min(LANES, particle_count - first_particle)
    pack_weights(position, first_particle, weights)
    squared_norm = load_masked(weights, 0, 0)
    for offset in range(0, weights.size if decay else 0, LANES):
        squared_norm += load_vector(weights, offset) * load_vector(weights, offset)
    if accumulator.uses_margin:
        subtract_first_output(network)
    for offset in range(0, accumulator.sums.size, LANES):
        store_block(accumulator.sums, offset, load_masked(accumulator.sums, 0, 0))

    for first_row in range(0, len(y), TILE_ROWS):
        row_count = min(TILE_ROWS, len(y) - first_row)
        run_forward(network, x, first_row, row_count, int(accumulator.uses_margin))
        if len(accumulator.decision_costs):
            apply_decision_costs(network.tiles, accumulator.decision_costs[trial], row_count)
        if accumulator.loss_code != NO_LOSS:
            accumulate_tile(accumulator, tile, network.widths[-1], y, weight, first_row, row_count)
        for output in range(results.outputs.shape[1]):
            for row in range(row_count):
                offset = (output * len(y) + first_row + row) * particle_count + first_particle
                values = load_vector(tile, output * UNIT_STRIDE + row * LANES)
                store_masked(results.outputs[trial], offset, lane_count, values)

    for lane in range(lane_count):
        particle, penalty = first_particle + lane, decay * extract_lane(squared_norm, lane)
        results.losses[trial, particle] = reduce_loss(accumulator.sums, lane) + penalty
        for index in range(results.sums.shape[2]):
            results.sums[trial, particle, index] = accumulator.sums[index, lane]

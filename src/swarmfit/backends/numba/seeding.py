"""Selecting initial centres, as `TorchPoints.seed_centers` defines it, with one row per lane."""

from functools import partial
from itertools import product
from threading import Event
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import uintp
from torch import Tensor

from swarmfit.backends.numba.distances import compute_tile_distances
from swarmfit.backends.numba.jit import jit_inline, jit_kernel
from swarmfit.backends.numba.point_array import TILE_ROWS, PointArray
from swarmfit.backends.numba.simd_lanes import sum_lanes, sum_vectors
from swarmfit.backends.numba.simd_memory import allocate_aligned, store_block
from swarmfit.backends.numba.simd_types import LANES
from swarmfit.backends.numba.threads import run_jobs
from swarmfit.backends.numba.tiles import Tiles, load_tile_values
from swarmfit.backends.operations import minimum

MAX_CALL_CYCLES = 1e8  # Python handles Ctrl-C only between calls of a kernel.


class SeedingWorkspace(NamedTuple):
    """One thread's buffers.

    The first three arrays have `candidates + 1` slots. One slot holds the current sampling weights,
    and each other slot the weights that would result from selecting one candidate.
    """

    sampling_weights: np.ndarray  # (slots, tiles × TILE_ROWS)
    tile_totals: np.ndarray  # (slots, tiles)
    totals: np.ndarray  # (slots,)
    current_slot: np.ndarray  # (1,)
    candidate_rows: np.ndarray  # (candidates,)
    centers: np.ndarray  # (candidates, features)
    squared_distances: np.ndarray  # (candidates, TILE_ROWS)


def seed_centers(points: PointArray, uniforms: Tensor, by_distance: bool) -> Tensor:
    """Return row indices, (starts, clusters), given `uniforms`, (starts, clusters, candidates)."""
    (row_count, feature_count), dtype = points.x.shape, points.x.dtype
    start_count, cluster_count, candidate_count = uniforms.shape
    feature_count = feature_count if by_distance else 0
    tiles = Tiles.from_points(points)
    selected_rows = np.empty((start_count, cluster_count), np.int64)

    def create_workspace() -> SeedingWorkspace:
        slot_count, tile_count = candidate_count + 1, len(tiles.weight)
        return SeedingWorkspace(
            allocate_aligned(dtype, slot_count, tile_count * TILE_ROWS),
            np.empty((slot_count, tile_count)),
            np.empty(slot_count),
            np.empty(1, np.int64),
            np.empty(candidate_count, np.int64),
            np.empty((candidate_count, feature_count), dtype),
            allocate_aligned(dtype, candidate_count, TILE_ROWS),
        )

    cycles_per_center = row_count * candidate_count * (feature_count + 8) / 32
    batch_size, cancelled = max(1, int(MAX_CALL_CYCLES / cycles_per_center)), Event()
    uniform_array = uniforms.contiguous().numpy()
    kernel = partial(_seed_centers_kernel, points, tiles, uniform_array, selected_rows)

    def seed_in_batches(workspace: SeedingWorkspace, start: int, stop: int) -> None:
        try:
            for job, cluster in product(range(start, stop), range(0, cluster_count, batch_size)):
                if not cancelled.is_set():
                    stop_cluster = min(cluster + batch_size, cluster_count)
                    kernel(cluster, stop_cluster, workspace, job, job + 1)
        except KeyboardInterrupt:
            cancelled.set()
            raise

    run_jobs(
        partial(kernel, 0, cluster_count) if cluster_count <= batch_size else seed_in_batches,
        create_workspace,
        start_count,
        start_count * cluster_count * cycles_per_center,
    )
    return torch.from_numpy(selected_rows)


@jit_kernel
def _seed_centers_kernel(
    points: PointArray,
    tiles: Tiles,
    uniforms: np.ndarray,
    selected_rows: np.ndarray,
    first_cluster: int,
    stop_cluster: int,
    workspace: SeedingWorkspace,
    start: int,
    stop: int,
) -> None:
    """Run greedy k-means++, or sample without replacement if `workspace.centers` has no columns."""
    (max_candidate_count, feature_count), totals = workspace.centers.shape, workspace.totals
    for job in range(start, stop):
        if first_cluster == 0:
            workspace.current_slot[0], totals[0] = 0, 0
            for tile in range(len(tiles.weight)):
                weights = load_tile_values(tiles.weight, tile * TILE_ROWS, LANES)
                _store_weights(workspace, 0, tile, weights)
        for cluster in range(first_cluster, stop_cluster):
            current_slot = workspace.current_slot[0]
            candidate_count = max_candidate_count if cluster else 1
            for candidate in range(candidate_count):
                uniform = uniforms[job, cluster, candidate]
                row = min(_draw_row(workspace, current_slot, uniform), len(points.x) - 1)
                workspace.candidate_rows[candidate] = row
                totals[_get_slot(candidate, current_slot)] = 0
                for feature in range(feature_count):
                    value = points.x[uintp(row), uintp(feature)]
                    workspace.centers[uintp(candidate), uintp(feature)] = value
            best = 0
            if feature_count:
                _evaluate_candidates(tiles, workspace, current_slot, candidate_count, cluster == 0)
                for candidate in range(candidate_count):
                    total = totals[_get_slot(candidate, current_slot)]
                    if total < totals[_get_slot(best, current_slot)]:
                        best = candidate
                workspace.current_slot[0] = _get_slot(best, current_slot)
            else:
                row = workspace.candidate_rows[0]
                workspace.sampling_weights[0, row] = 0
                totals[0] -= workspace.tile_totals[0, row // TILE_ROWS]
                weights = load_tile_values(workspace.sampling_weights, row - row % TILE_ROWS, LANES)
                _store_weights(workspace, 0, row // TILE_ROWS, weights)
            selected_rows[job, cluster] = workspace.candidate_rows[best]


@jit_inline
def _get_slot(candidate: int, current_slot: int) -> int:
    """Return the slot of `candidate`. Candidates use the slots in order, except `current_slot`."""
    return candidate + (candidate >= current_slot)


@jit_inline
def _evaluate_candidates(
    tiles: Tiles,
    workspace: SeedingWorkspace,
    current_slot: int,
    candidate_count: int,
    is_first_center: bool,
) -> None:
    """Fill each candidate's slot with the weighted squared distances to the nearest centre."""
    centers, distances = workspace.centers, workspace.squared_distances
    feature_count, current_weights = centers.shape[1], workspace.sampling_weights[current_slot]
    for tile in range(len(tiles.weight)):
        x = tiles.x[tile * feature_count :]
        compute_tile_distances(x, feature_count, centers, 0, candidate_count, distances)
        row_weight = load_tile_values(tiles.weight, tile * TILE_ROWS, LANES)
        current_cost = load_tile_values(current_weights, tile * TILE_ROWS, LANES)
        for candidate in range(candidate_count):
            cost = load_tile_values(distances, candidate * TILE_ROWS, LANES) * row_weight
            weights = cost if is_first_center else minimum(cost, current_cost)
            _store_weights(workspace, _get_slot(candidate, current_slot), tile, weights)


@jit_inline
def _store_weights(workspace: SeedingWorkspace, slot: int, tile: int, weights: Any) -> None:
    """Store one tile's sampling `weights` in `slot`, and add their sum to the slot's total."""
    offset = slot * workspace.sampling_weights.shape[1] + tile * TILE_ROWS
    store_block(workspace.sampling_weights, offset, weights)
    workspace.tile_totals[uintp(slot), uintp(tile)] = tile_total = sum_lanes(sum_vectors(weights))
    workspace.totals[uintp(slot)] += tile_total


@jit_inline
def _draw_row(workspace: SeedingWorkspace, slot: int, uniform: float) -> int:
    """Return the first row whose cumulative sampling weight exceeds `uniform` times the total."""
    tile_totals, weights = workspace.tile_totals, workspace.sampling_weights
    remainder, tile = uniform * workspace.totals[slot], 0
    while tile < tile_totals.shape[1] - 1 and remainder >= tile_totals[slot, uintp(tile)]:
        remainder -= tile_totals[slot, uintp(tile)]
        tile += 1
    # If rounding leaves a remainder, the result is the tile's last row of positive weight.
    selected_row = tile * TILE_ROWS
    for row in range(tile * TILE_ROWS, (tile + 1) * TILE_ROWS):
        if weights[slot, uintp(row)] > 0:
            selected_row, remainder = row, remainder - weights[slot, uintp(row)]
            if remainder < 0:
                break
    return selected_row

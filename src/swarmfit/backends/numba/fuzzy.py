"""The step of Fuzzy C-Means, as `TorchFuzzyStep` defines it, with one row per lane."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import uintp
from torch import Tensor

from swarmfit.backends.formulas import compute_unnormalized_membership
from swarmfit.backends.numba.centers import (
    MAX_FUSED_STEPS,
    SolverArrays,
    restore_centers,
    update_trial,
)
from swarmfit.backends.numba.distances import compute_tile_distances
from swarmfit.backends.numba.jit import jit_helper, jit_inline, jit_kernel
from swarmfit.backends.numba.point_array import TILE_ROWS, PointArray, Workspace
from swarmfit.backends.numba.simd_lanes import sum_lanes, sum_vectors
from swarmfit.backends.numba.simd_math import compute_safe_log
from swarmfit.backends.numba.simd_memory import (
    allocate_aligned,
    load_masked,
    load_vector,
    store_block,
)
from swarmfit.backends.numba.simd_types import LANES, to_float64
from swarmfit.backends.numba.threads import run_jobs
from swarmfit.backends.numba.tiles import (
    Tiles,
    broadcast_to_tile,
    gather_weighted_range,
    load_tile_values,
)
from swarmfit.backends.operations import clamp, minimum, power
from swarmfit.backends.solver_state import SolverState
from swarmfit.backends.torch.points import TorchPoints
from swarmfit.backends.torch.steps import TorchFuzzyStep

PARTIAL_SUM_ROWS = 64 * TILE_ROWS  # Rows are summed in the table's dtype in groups of this size.
SHARD_CYCLES = (
    2e5  # The cycles of a shard's distances. A whole step takes about three times as many.
)
OBJECTIVE, PARTITION_COEFFICIENT, PARTITION_ENTROPY = range(3)  # indices in `totals`


class FuzzyWorkspace(NamedTuple):
    """One thread's buffers, including the results of `_compute_step`."""

    base: Workspace
    centers: np.ndarray  # (clusters, features), in the table's units and dtype
    shifts: np.ndarray  # (clusters,); an unused output of `restore_centers`
    membership_weights: np.ndarray  # (clusters, TILE_ROWS), unnormalized and to the power m
    partial_sums: np.ndarray  # (clusters × (features + 2), LANES), relative to each centre
    sums: np.ndarray  # (clusters, features + 2), relative to the origin
    totals: np.ndarray  # (3,)
    distance_limits: tuple[float, float]  # the range to which a squared distance is clamped

    @classmethod
    def from_points(cls, points: PointArray, cluster_count: int) -> FuzzyWorkspace:
        feature_count, dtype = points.x.shape[1], points.x.dtype
        limits = np.finfo(dtype)
        return cls(
            points.create_workspace(cluster_count),
            np.zeros((cluster_count, feature_count), dtype),
            np.empty(cluster_count, dtype),
            allocate_aligned(dtype, cluster_count, TILE_ROWS),
            allocate_aligned(dtype, cluster_count * (feature_count + 2), LANES),
            np.empty((cluster_count, feature_count + 2)),
            np.empty(3),
            (float(limits.tiny), float(limits.max) / PARTIAL_SUM_ROWS),
        )


class NumbaFuzzyStep(TorchFuzzyStep):
    """A step that is parallel over trials for a small table, and over shards for a large one."""

    def __init__(self, points: TorchPoints, array: PointArray, m: float) -> None:
        super().__init__(points, m)
        self.array = array
        assert len(array.origin)

    def compute_statistics(
        self, centers: Tensor, active: Tensor | None = None, with_scores: bool = False
    ) -> tuple[Tensor, Tensor]:
        points, (trial_count, cluster_count, feature_count) = self.array, centers.shape
        assert feature_count == points.x.shape[1]
        trials = np.arange(trial_count) if active is None else np.flatnonzero(active.numpy())
        edges = points.get_shard_edges(cluster_count, SHARD_CYCLES)
        sums = np.zeros((len(edges) - 1, trial_count, cluster_count, feature_count + 2))
        totals = np.zeros((len(edges) - 1, trial_count, 3))
        no_tiles = Tiles(*[np.empty((0, TILE_ROWS), points.x.dtype)] * 2)
        arguments = np.ascontiguousarray(centers.numpy()), trials, self.m, with_scores, edges
        run_jobs(
            partial(_compute_statistics_kernel, points, no_tiles, *arguments, sums, totals),
            partial(FuzzyWorkspace.from_points, points, cluster_count),
            len(trials) * len(sums),
            3 * len(trials) * points.estimate_cycles(cluster_count),
        )
        return torch.from_numpy(sums.sum(0)), torch.from_numpy(totals.sum(0))

    def run_to_convergence(self, state: SolverState) -> None:
        points, (trial_count, cluster_count, feature_count) = self.array, state.centers.shape
        assert feature_count == points.x.shape[1]
        if points.estimate_cycles(cluster_count) > 2 * SHARD_CYCLES:
            return super().run_to_convergence(state)
        tiles, arrays = Tiles.from_points(points), SolverArrays.from_state(state)
        return run_jobs(
            partial(_run_to_convergence_kernel, points, tiles, arrays, self.m),
            partial(FuzzyWorkspace.from_points, points, cluster_count),
            trial_count,
            50 * trial_count * points.estimate_cycles(cluster_count),
        )


@jit_kernel
def _run_to_convergence_kernel(
    points: PointArray,
    tiles: Tiles,
    state: SolverArrays,
    m: float,
    workspace: FuzzyWorkspace,
    start: int,
    stop: int,
) -> None:
    all_rows = np.intp(0), len(points.x)
    for trial in range(start, stop):
        for _ in range(MAX_FUSED_STEPS + 1):
            centers = state.centers[trial]
            _compute_step(points, tiles, centers, m, np.bool_(False), all_rows, workspace)
            if not state.running[trial]:
                state.objective[trial] = workspace.totals[OBJECTIVE]
                break
            update_trial(state, trial, workspace.sums, 0.0)


@jit_kernel
def _compute_statistics_kernel(
    points: PointArray,
    tiles: Tiles,
    centers: np.ndarray,
    trials: np.ndarray,
    m: float,
    with_scores: bool,
    edges: np.ndarray,
    sums: np.ndarray,
    totals: np.ndarray,
    workspace: FuzzyWorkspace,
    start: int,
    stop: int,
) -> None:
    for job in range(start, stop):
        shard, trial = job // len(trials), trials[job % len(trials)]
        row_range = edges[shard], edges[shard + 1]
        _compute_step(points, tiles, centers[trial], m, with_scores, row_range, workspace)
        for index in range(workspace.sums.size):
            sums[shard, trial].flat[index] = workspace.sums.flat[index]
        for index in range(3):
            totals[shard, trial, index] = workspace.totals[index]


@jit_helper
def _compute_step(
    points: PointArray,
    tiles: Tiles,
    centers: np.ndarray,
    m: float,
    with_scores: bool,
    row_range: tuple[int, int],
    workspace: FuzzyWorkspace,
) -> None:
    """Fill the workspace's `sums` and `totals`. If `tiles` is empty, gather the rows instead."""
    restore_centers(points, centers, workspace.centers, workspace.shifts)
    for index in range(workspace.sums.size):
        workspace.sums.flat[index] = 0
    for index in range(3):
        workspace.totals[index] = 0
    base, partial_sums = workspace.base, workspace.partial_sums
    for start in range(row_range[0], row_range[1], PARTIAL_SUM_ROWS):
        for index in range(partial_sums.size // LANES):
            store_block(partial_sums, index * LANES, load_masked(partial_sums, 0, 0))
        for first_row in range(start, min(start + PARTIAL_SUM_ROWS, row_range[1]), TILE_ROWS):
            tile, weights = base.tile, base.nearest[0]
            if len(tiles.weight):
                tile = tiles.x[first_row // TILE_ROWS * points.x.shape[1] :]
                weights = tiles.weight[first_row // TILE_ROWS]
            else:
                gather_weighted_range(
                    points, first_row, row_range[1], base.row_indices, tile, weights
                )
            _accumulate_tile(tile, load_tile_values(weights, 0, LANES), m, with_scores, workspace)
        _flush_partial_sums(points, workspace)


@jit_inline
def _accumulate_tile(
    tile: np.ndarray, row_weight: Any, m: float, with_scores: bool, workspace: FuzzyWorkspace
) -> None:
    """Add the rows of `tile` to the workspace's `partial_sums`, and their scores to `totals`."""
    cluster_count, feature_count = workspace.centers.shape
    distances, (lower, upper) = workspace.base.squared_distances, workspace.distance_limits
    partial_sums, totals = workspace.partial_sums, workspace.totals
    compute_tile_distances(tile, feature_count, workspace.centers, 0, cluster_count, distances)
    min_distance, membership_sum = row_weight * 0 + upper, row_weight * 0
    for offset in range(0, cluster_count * TILE_ROWS, TILE_ROWS):
        distance = clamp(load_tile_values(distances, offset, LANES), lower, upper)
        store_block(distances, offset, distance)
        min_distance = minimum(min_distance, distance)
    for offset in range(0, cluster_count * TILE_ROWS, TILE_ROWS):
        distance = load_tile_values(distances, offset, LANES)
        membership, weight = compute_unnormalized_membership(distance, min_distance, m)
        store_block(workspace.membership_weights, offset, weight)
        membership_sum += membership
    scale = power(membership_sum, -m) * row_weight
    for cluster in range(cluster_count):
        distance = load_tile_values(distances, cluster * TILE_ROWS, LANES)
        weight = load_tile_values(workspace.membership_weights, cluster * TILE_ROWS, LANES) * scale
        first_index = cluster * (feature_count + 2)
        for feature in range(feature_count):
            center = broadcast_to_tile(workspace.centers, cluster * feature_count + feature, 0)
            difference = load_tile_values(tile, feature * TILE_ROWS, LANES) - center
            _add_to_sum(partial_sums, first_index + feature, weight * difference)
        _add_to_sum(partial_sums, first_index + feature_count, weight)
        _add_to_sum(partial_sums, first_index + feature_count + 1, weight * distance)
        if with_scores:
            u = compute_unnormalized_membership(distance, min_distance, m)[0] / membership_sum
            totals[PARTITION_COEFFICIENT] += sum_lanes(sum_vectors(u * u * row_weight))
            entropy_terms = u * compute_safe_log(u) * row_weight
            totals[PARTITION_ENTROPY] -= sum_lanes(sum_vectors(entropy_terms))


@jit_inline
def _add_to_sum(sums: np.ndarray, index: int, block: Any) -> None:
    store_block(sums, index * LANES, load_vector(sums, index * LANES) + sum_vectors(block))


@jit_inline
def _flush_partial_sums(points: PointArray, workspace: FuzzyWorkspace) -> None:
    """Add `partial_sums`, which are relative to each centre for precision, to `sums`."""
    (cluster_count, feature_count), partial_sums = workspace.centers.shape, workspace.partial_sums
    for cluster in range(cluster_count):
        offset, sums = cluster * (feature_count + 2) * LANES, workspace.sums[cluster]
        weight_offset = offset + feature_count * LANES
        weight = sum_lanes(to_float64(load_vector(partial_sums, weight_offset)))
        square_sum = sum_lanes(to_float64(load_vector(partial_sums, weight_offset + LANES)))
        workspace.totals[OBJECTIVE] += square_sum
        for feature in range(feature_count):
            residual = np.float64(sum_lanes(load_vector(partial_sums, offset + feature * LANES)))
            origin = points.origin[uintp(feature)]
            center = workspace.centers[uintp(cluster), uintp(feature)] - origin
            sums[uintp(feature)] += residual + weight * center
            square_sum += center * (2 * residual + weight * center)
        sums[feature_count] += weight
        sums[feature_count + 1] += square_sum

"""Lloyd's steps, as `TorchLloydStep` defines them, accelerated by the triangle inequality.

A row's *margin* is its distance from the second nearest centre minus that from the nearest. When
the centres move, it decreases by at most the shift of the row's centre plus the largest shift of
another (Hamerly, 2010). Only rows whose margin may have reached zero are reassigned, and only rows
that change cluster update the sums.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from numpy import uintp
from torch import Tensor

from swarmfit.backends.cluster_sums import make_placeholder_sums
from swarmfit.backends.numba.assignment import accumulate_row, assign_rows, reduce_shard_sums
from swarmfit.backends.numba.centers import (
    MAX_FUSED_STEPS,
    SolverArrays,
    move_to_means,
    restore_centers,
    update_trial,
)
from swarmfit.backends.numba.distances import compute_expansion, find_nearest
from swarmfit.backends.numba.jit import jit_helper, jit_inline, jit_kernel
from swarmfit.backends.numba.point_array import INDEX_BUFFER_ROWS, TILE_ROWS, PointArray, Workspace
from swarmfit.backends.numba.simd_memory import allocate_aligned, store_block
from swarmfit.backends.numba.simd_types import LANES
from swarmfit.backends.numba.threads import run_jobs
from swarmfit.backends.numba.tiles import gather_rows, load_tile_values
from swarmfit.backends.operations import sqrt
from swarmfit.backends.solver_state import SolverState
from swarmfit.backends.torch.points import TorchPoints
from swarmfit.backends.torch.steps import TorchLloydStep

SHARD_CYCLES = 3e6  # The cycles of a shard's first step. Later steps take about a tenth as many.


class HamerlyState(NamedTuple):
    """The state that persists between steps. Each array has a leading axis of trials."""

    centers: np.ndarray  # (clusters, features), in the table's units and dtype
    expansion: np.ndarray  # the `compute_expansion` of `centers`
    margin_decrements: np.ndarray  # (clusters,), due to the last shift of `centers`
    is_initialized: np.ndarray  # whether the next three arrays hold values
    labels: np.ndarray  # (rows,)
    margins: np.ndarray  # (rows,), lower bounds
    sums: np.ndarray  # (shards, clusters, `PointArray.sum_column_count`)

    @classmethod
    def from_points(
        cls, points: PointArray, trial_count: int, cluster_count: int, shard_count: int
    ) -> HamerlyState:
        (row_count, feature_count), dtype = points.x.shape, points.x.dtype
        sums_shape = trial_count, shard_count, cluster_count, points.sum_column_count
        return cls(
            np.zeros((trial_count, cluster_count, feature_count), dtype),
            np.empty((trial_count, cluster_count + 1, feature_count + 1), dtype),
            np.empty((trial_count, cluster_count), dtype),
            np.zeros(trial_count, np.bool_),
            np.empty((trial_count, row_count), np.int32),
            np.empty((trial_count, row_count), dtype),
            allocate_aligned(np.float64, *sums_shape),
        )


class NumbaLloydStep(TorchLloydStep):
    """A step that is parallel over trials for a small table, and over shards for a large one."""

    def __init__(
        self, points: TorchPoints, array: PointArray, trial_count: int, cluster_count: int
    ) -> None:
        super().__init__(points)
        self.array, self.shape = array, (trial_count, cluster_count, array.x.shape[1])
        self.is_small = array.estimate_cycles(cluster_count) <= 2 * SHARD_CYCLES
        assert len(array.origin)

    def compute_sums(self, centers: Tensor, active: Tensor | None = None) -> Tensor:
        self._update_state(centers, active)
        sums = reduce_shard_sums(self._hamerly.sums, self.shape[2], self.array.min_weight)
        return torch.from_numpy(sums)

    def assign_labels(self, centers: Tensor) -> Tensor:
        self._update_state(centers, None)
        return torch.from_numpy(self._hamerly.labels)

    def run_to_convergence(self, state: SolverState) -> None:
        if not self.is_small:
            return super().run_to_convergence(state)
        assert state.centers.shape == self.shape
        return self._run_trials(
            partial(_run_to_convergence_kernel, self.array, SolverArrays.from_state(state))
        )

    def run_steps(
        self, centers: Tensor, step_count: int, overshoot: float, spherical: bool
    ) -> Tensor:
        if not self.is_small:
            return super().run_steps(centers, step_count, overshoot, spherical)
        assert centers.shape == self.shape
        points, (trial_count, cluster_count, feature_count) = self.array, self.shape
        center_array = np.array(centers.numpy(), order="C")
        sums = allocate_aligned(np.float64, trial_count, 1, cluster_count, points.sum_column_count)
        self._run_trials(
            partial(_run_steps_kernel, points, center_array, sums, step_count, overshoot, spherical)
        )
        result = torch.from_numpy(reduce_shard_sums(sums, feature_count, points.min_weight))
        return result + make_placeholder_sums(centers)

    @cached_property
    def _shard_edges(self) -> np.ndarray:
        return self.array.get_shard_edges(self.shape[1], SHARD_CYCLES)

    @cached_property
    def _hamerly(self) -> HamerlyState:
        hamerly = HamerlyState.from_points(self.array, *self.shape[:2], len(self._shard_edges) - 1)
        hamerly.sums.fill(0)
        return hamerly

    def _update_state(self, centers: Tensor, active: Tensor | None) -> None:
        assert centers.shape == self.shape
        points, hamerly, edges = self.array, self._hamerly, self._shard_edges
        trials = np.arange(len(centers)) if active is None else np.flatnonzero(active.numpy())
        _set_centers_kernel(points, hamerly, np.ascontiguousarray(centers.numpy()), trials)
        run_jobs(
            partial(_reassign_shards_kernel, points, hamerly, trials, edges),
            points.create_workspace,
            len(trials) * (len(edges) - 1),
            len(trials) * points.estimate_cycles(self.shape[1]),
        )
        hamerly.is_initialized[trials] = True

    def _run_trials(self, kernel: Callable[..., None]) -> None:
        points, (trial_count, cluster_count, _) = self.array, self.shape

        def create_workspace() -> tuple[Workspace, HamerlyState]:
            return points.create_workspace(), HamerlyState.from_points(points, 1, cluster_count, 1)

        total_cycles = 4 * trial_count * points.estimate_cycles(cluster_count)
        run_jobs(kernel, create_workspace, trial_count, total_cycles)


@jit_kernel
def _run_steps_kernel(
    points: PointArray,
    centers: np.ndarray,
    sums: np.ndarray,
    step_count: int,
    overshoot: float,
    spherical: bool,
    workspaces: tuple[Workspace, HamerlyState],
    start: int,
    stop: int,
) -> None:
    # The thread's `HamerlyState` has one slot, which its trials use sequentially.
    (workspace, hamerly), all_rows, slot = workspaces, (np.intp(0), len(points.x)), np.intp(0)
    for trial in range(start, stop):
        for step in range(step_count):
            _set_centers(points, hamerly, slot, centers[trial])
            _reassign_rows(points, hamerly, slot, sums[trial, 0], all_rows, step == 0, workspace)
            move_to_means(sums[trial, 0], centers[trial], spherical, overshoot, points.min_weight)


@jit_kernel
def _run_to_convergence_kernel(
    points: PointArray,
    state: SolverArrays,
    workspaces: tuple[Workspace, HamerlyState],
    start: int,
    stop: int,
) -> None:
    (workspace, hamerly), all_rows, slot = workspaces, (np.intp(0), len(points.x)), np.intp(0)
    restored, expansion, sums = hamerly.centers[0], hamerly.expansion[0], hamerly.sums[0, 0]
    for trial in range(start, stop):
        centers, step_count, has_empty_cluster = state.centers[trial], 0, False
        while state.running[trial] and not has_empty_cluster and step_count < MAX_FUSED_STEPS:
            _set_centers(points, hamerly, slot, centers)
            _reassign_rows(points, hamerly, slot, sums, all_rows, step_count == 0, workspace)
            step_count += 1
            for cluster in range(len(sums)):
                has_empty_cluster |= sums[cluster, -2] <= points.min_weight
            if not has_empty_cluster:
                update_trial(state, trial, sums, points.min_weight)
        if not state.running[trial] and np.isnan(state.objective[trial]):
            _set_centers(points, hamerly, slot, centers)
            no_labels, no_distances = workspace.row_indices[:0], restored[0, :0]
            state.objective[trial] = assign_rows(
                points, restored, expansion, all_rows, no_labels, no_distances, workspace
            )


@jit_kernel
def _set_centers_kernel(
    points: PointArray, hamerly: HamerlyState, centers: np.ndarray, trials: np.ndarray
) -> None:
    for trial in trials:
        _set_centers(points, hamerly, trial, centers[trial])


@jit_inline
def _set_centers(
    points: PointArray, hamerly: HamerlyState, trial: int, centers: np.ndarray
) -> None:
    """Store one trial's new `centers`, with their expansion and margin decrements."""
    shifts, max_shift, second_shift = hamerly.margin_decrements[trial], 0.0, 0.0
    restore_centers(points, centers, hamerly.centers[trial], shifts)
    for shift in shifts:
        max_shift, second_shift = max(max_shift, shift), max(second_shift, min(max_shift, shift))
    for cluster in range(len(shifts)):  # Add the largest shift of any other centre.
        shifts[cluster] += second_shift if shifts[cluster] == max_shift else max_shift
    compute_expansion(hamerly.centers[trial], hamerly.expansion[trial])


@jit_kernel
def _reassign_shards_kernel(
    points: PointArray,
    hamerly: HamerlyState,
    trials: np.ndarray,
    edges: np.ndarray,
    workspace: Workspace,
    start: int,
    stop: int,
) -> None:
    for job in range(start, stop):
        shard, trial_index = divmod(job, len(trials))
        trial, row_range = trials[trial_index], (edges[shard], edges[shard + 1])
        sums, is_first_step = hamerly.sums[trial, shard], not hamerly.is_initialized[trial]
        _reassign_rows(points, hamerly, trial, sums, row_range, is_first_step, workspace)


@jit_helper
def _reassign_rows(
    points: PointArray,
    hamerly: HamerlyState,
    trial: int,
    sums: np.ndarray,
    row_range: tuple[int, int],
    is_first_step: bool,
    workspace: Workspace,
) -> None:
    """Update the labels, margins and `sums` for `row_range`. The first step initializes them."""
    centers, expansion = hamerly.centers[trial], hamerly.expansion[trial]
    labels, margins = hamerly.labels[trial], hamerly.margins[trial]
    decrements = hamerly.margin_decrements[trial]
    row_indices, nearest = workspace.row_indices, workspace.nearest
    for index in range(sums.size if is_first_step else 0):
        sums.flat[index] = 0
    for start in range(row_range[0], row_range[1], INDEX_BUFFER_ROWS):
        stop, pending_count = min(start + INDEX_BUFFER_ROWS, row_range[1]), 0
        if is_first_step:
            pending_count = _fill_range(start, stop, row_indices)
        for row in range(uintp(start), uintp(start if is_first_step else stop)):
            margins[row] = margin = margins[row] - decrements[uintp(labels[row])]
            row_indices[uintp(pending_count)] = row
            pending_count += not margin > 0
        for padding_index in range(pending_count, pending_count + -pending_count % TILE_ROWS):
            row_indices[uintp(padding_index)] = start
        for tile_start in range(0, pending_count, TILE_ROWS):
            gather_rows(points.x, row_indices, tile_start, workspace.tile)
            find_nearest(workspace, centers, expansion, np.bool_(False))
            smallest = load_tile_values(nearest, TILE_ROWS, LANES)
            second_smallest = load_tile_values(nearest, 2 * TILE_ROWS, LANES)
            store_block(nearest, TILE_ROWS, sqrt(second_smallest) - sqrt(smallest))
            for lane in range(uintp(min(TILE_ROWS, pending_count - tile_start))):
                row, label = row_indices[uintp(tile_start) + lane], np.int32(nearest[0, lane])
                margins[uintp(row)] = nearest[1, lane]
                if is_first_step or label != labels[uintp(row)]:
                    if not is_first_step:
                        accumulate_row(points, row, -1.0, sums, labels[uintp(row)])
                    accumulate_row(points, row, 1.0, sums, label)
                    labels[uintp(row)] = label


@jit_inline
def _fill_range(start: int, stop: int, row_indices: np.ndarray) -> int:
    """Write `range(start, stop)` to the beginning of `row_indices`, and return its length."""
    for row in range(start, stop):
        row_indices[uintp(row - start)] = row
    return stop - start

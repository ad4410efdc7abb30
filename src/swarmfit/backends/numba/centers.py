"""Updating centres from cluster sums, as `SolverState.update` defines it."""

from typing import NamedTuple

import numpy as np
from numpy import uintp
from torch import Tensor

from swarmfit.backends.numba.jit import jit_helper, jit_inline
from swarmfit.backends.numba.point_array import PointArray
from swarmfit.backends.solver_state import SolverState

MAX_FUSED_STEPS = 300  # per trial and kernel call, since Python handles Ctrl-C only between calls


class SolverArrays(NamedTuple):
    """A `SolverState` as arrays that share its memory. A missing history is empty."""

    centers: np.ndarray
    objective: np.ndarray
    iterations: np.ndarray
    running: np.ndarray
    max_iterations: int
    min_shift: float
    spherical: bool
    history_iterations: np.ndarray
    history_centers: np.ndarray
    history_objective: np.ndarray

    @classmethod
    def from_state(cls, state: SolverState) -> SolverArrays:
        history = _NO_HISTORY if state.history is None else map(Tensor.numpy, state.history)
        return cls._make([*map(Tensor.numpy, state[:4]), *state[4:7], *history])


_NO_HISTORY = np.empty(0, np.int64), np.empty((0, 0, 0, 0)), np.empty((0, 0))


@jit_inline
def update_trial(state: SolverArrays, trial: int, sums: np.ndarray, min_weight: float) -> None:
    """Move one trial to the means of `sums`, apply the stopping rule, and record its history."""
    centers = state.centers[trial]
    squared_shift = move_to_means(sums, centers, state.spherical, 1.0, min_weight)
    state.iterations[trial] += 1
    if squared_shift <= state.min_shift or state.iterations[trial] >= state.max_iterations:
        state.running[trial] = False
    if len(state.history_iterations):
        slot, scatter = 0, 0.0
        while state.history_iterations[slot] < state.iterations[trial]:
            slot += 1
        for cluster in range(len(centers)):
            weight, norm = sums[cluster, -2], _compute_norm(sums, cluster, centers.shape[1])
            if weight > min_weight and state.spherical:
                scatter += max(2 * (weight - norm), 0.0)
            elif weight > min_weight:
                scatter += max(sums[cluster, -1] - norm * norm / weight, 0.0)
            for feature in range(centers.shape[1]):
                state.history_centers[trial, slot, cluster, feature] = centers[cluster, feature]
        state.history_objective[trial, slot] = scatter


@jit_helper
def restore_centers(
    points: PointArray, centers: np.ndarray, restored: np.ndarray, shifts: np.ndarray
) -> None:
    """Write `centers + points.origin` to `restored`, which has the table's dtype.

    `shifts`, (clusters,), receives each centre's distance from its previous value in `restored`.
    """
    for cluster in range(len(centers)):
        squared_shift = 0.0
        for feature in range(centers.shape[1]):
            index = uintp(cluster), uintp(feature)
            previous = np.float64(restored[index])
            restored[index] = centers[index] + points.origin[uintp(feature)]
            squared_shift += (restored[index] - previous) * (restored[index] - previous)
        shifts[cluster] = np.sqrt(squared_shift)


@jit_helper
def move_to_means(
    sums: np.ndarray, centers: np.ndarray, spherical: bool, overshoot: float, min_weight: float
) -> float:
    """Add `overshoot * (mean - center)` to each centre, and return the sum of `|mean - center|²`.

    A cluster whose weight is at most `min_weight` does not move.
    """
    feature_count, squared_shift = centers.shape[1], 0.0
    for cluster in range(len(centers)):
        weight = sums[cluster, -2]
        if weight > min_weight:
            divisor = _compute_norm(sums, cluster, feature_count) if spherical else weight
            for feature in range(feature_count):
                index = uintp(cluster), uintp(feature)
                mean = sums[index] / divisor
                difference = mean - centers[index]
                squared_shift += difference * difference
                centers[index] = mean + (overshoot - 1) * difference
    return squared_shift


@jit_inline
def _compute_norm(sums: np.ndarray, cluster: int, feature_count: int) -> float:
    squared_norm = 1e-300  # The norm is used as a divisor.
    for feature in range(feature_count):
        squared_norm += sums[cluster, feature] * sums[cluster, feature]
    return np.sqrt(squared_norm)

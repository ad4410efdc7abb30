"""Lloyd's step for wide rows, on the kernels of `elkan`."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from swarmfit.backends.numba.assignment import reduce_shard_sums
from swarmfit.backends.numba.centers import restore_centers
from swarmfit.backends.numba.distances import compute_expansion
from swarmfit.backends.numba.elkan import (
    BLOCK_ROWS,
    BlockWorkspace,
    ElkanState,
    reassign_shards_kernel,
)
from swarmfit.backends.numba.jit import jit_kernel
from swarmfit.backends.numba.lloyd import SHARD_CYCLES
from swarmfit.backends.numba.point_array import PointArray
from swarmfit.backends.numba.simd_memory import allocate_aligned
from swarmfit.backends.numba.threads import run_jobs
from swarmfit.backends.torch.points import TorchPoints
from swarmfit.backends.torch.steps import TorchLloydStep


class ElkanLloydStep(TorchLloydStep):
    """A step that is parallel over trials and shards, with `group_count` bounds for each row."""

    def __init__(
        self,
        points: TorchPoints,
        array: PointArray,
        trial_count: int,
        cluster_count: int,
        group_count: int,
    ) -> None:
        super().__init__(points)
        (row_count, feature_count), dtype = array.x.shape, array.x.dtype
        self.array = array
        self.block_edges = -(-array.get_shard_edges(cluster_count, SHARD_CYCLES) // BLOCK_ROWS)
        shard_count, block_count = len(self.block_edges) - 1, int(self.block_edges[-1])
        self.state = ElkanState(
            np.zeros((trial_count, cluster_count, feature_count), dtype),
            np.empty((trial_count, cluster_count + 1, feature_count + 1), dtype),
            np.empty((trial_count, cluster_count), dtype),
            np.zeros((trial_count, group_count), dtype),
            np.arange(cluster_count) // -(-cluster_count // group_count),
            np.full((trial_count, row_count), -1, np.int32),
            np.empty((trial_count, row_count), dtype),
            allocate_aligned(dtype, trial_count, block_count, group_count, BLOCK_ROWS),
            np.zeros((trial_count, shard_count, cluster_count, array.sum_column_count)),
        )

    def compute_sums(self, centers: Tensor, active: Tensor | None = None) -> Tensor:
        self._update_state(centers, active)
        sums = reduce_shard_sums(self.state.sums, centers.shape[2], self.array.min_weight)
        return torch.from_numpy(sums)

    def assign_labels(self, centers: Tensor) -> Tensor:
        self._update_state(centers, None)
        return torch.from_numpy(self.state.labels)

    def _update_state(self, centers: Tensor, active: Tensor | None) -> None:
        points, state, edges = self.array, self.state, self.block_edges
        assert centers.shape == state.centers.shape
        trials = np.arange(len(centers)) if active is None else np.flatnonzero(active.numpy())
        _set_centers_kernel(points, state, np.ascontiguousarray(centers.numpy()), trials)
        run_jobs(
            partial(reassign_shards_kernel, points, state, trials, edges),
            partial(BlockWorkspace.from_points, points, state.group_shifts.shape[1]),
            len(trials) * (len(edges) - 1),
            len(trials) * points.estimate_cycles(centers.shape[1]),
        )


@jit_kernel
def _set_centers_kernel(
    points: PointArray, state: ElkanState, centers: np.ndarray, trials: np.ndarray
) -> None:
    for trial in trials:
        shifts, group_shifts = state.shifts[trial], state.group_shifts[trial]
        restore_centers(points, centers[trial], state.centers[trial], shifts)
        compute_expansion(state.centers[trial], state.expansion[trial])
        largest_shift = 0.0
        for cluster in range(len(shifts) if state.labels[trial, 0] >= 0 else 0):
            group, largest_shift = state.groups[cluster], max(largest_shift, shifts[cluster])
            if cluster == len(shifts) - 1 or state.groups[cluster + 1] != group:
                group_shifts[group] += largest_shift
                largest_shift = 0.0

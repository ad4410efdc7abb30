"""The table and the workspace that the clustering kernels take."""

from typing import NamedTuple

import numpy as np
from numpy import uintp
from torch import Tensor

from swarmfit.backends.numba.jit import jit_inline
from swarmfit.backends.numba.simd_memory import allocate_aligned
from swarmfit.backends.numba.simd_types import HAS_AVX512, LANES
from swarmfit.backends.numba.threads import WAKE_CYCLES

TILE_ROWS = (4 if HAS_AVX512 else 2) * LANES  # A tile is (features, TILE_ROWS).
CENTER_CHUNK_SIZE = 32  # The number of centres whose distances to a tile are stored at a time.
INDEX_BUFFER_ROWS = 2048  # The number of rows whose indices are collected at a time.
MAX_SHARD_COUNT = 32

_NO_WEIGHTS = np.empty(0)


class PointArray(NamedTuple):
    """The fields of `TorchPoints`, as arrays that share their memory."""

    x: np.ndarray  # (rows, features)
    weight: np.ndarray  # (rows,) in float64, or empty if all weights are 1
    origin: np.ndarray  # (features,) in float64
    min_weight: float  # Incremental updates leave rounding error in an empty cluster's weight.

    @classmethod
    def from_tensors(
        cls, x: Tensor, weight: Tensor | None, origin: Tensor, min_weight: float
    ) -> PointArray:
        points = cls(
            x.numpy(), _NO_WEIGHTS if weight is None else weight.numpy(), origin.numpy(), min_weight
        )
        assert points.x.flags.c_contiguous and points.weight.shape in ((0,), points.x.shape[:1])
        assert points.origin.shape in ((0,), points.x.shape[1:])
        return points

    @property
    def padded_feature_count(self) -> int:
        """The feature count, rounded up to a multiple of `LANES`."""
        return self.x.shape[1] + -self.x.shape[1] % LANES

    @property
    def sum_column_count(self) -> int:
        """The padded length of a cluster's sums, whose weight and square are the last two."""
        return self.padded_feature_count + 8

    def estimate_cycles(self, cluster_count: int) -> float:
        """Estimate the CPU cycles that the distances from all rows to one set of centres take."""
        row_count, feature_count = self.x.shape
        return row_count * ((cluster_count + 6) * (feature_count + 3) * self.x.itemsize / 128 + 6)

    def get_shard_edges(self, cluster_count: int, shard_cycles: float = WAKE_CYCLES) -> np.ndarray:
        """Return the edges, (shards + 1,), of row ranges that each take about `shard_cycles`.

        They do not depend on the thread count, so neither does the order of summation.
        """
        row_count = len(self.x)
        limit = min(max(row_count / cluster_count / 64, 2), MAX_SHARD_COUNT)
        shard_count = int(min(self.estimate_cycles(cluster_count) / shard_cycles, limit))
        shard_count -= shard_count % 2
        if not shard_count:
            return np.array([0, row_count])
        return np.arange(shard_count + 1) * row_count // shard_count

    def create_workspace(self, cluster_count: int = 0) -> Workspace:
        """Allocate a workspace that holds a tile's distances to `cluster_count` centres or more."""
        tile_stop = self.padded_feature_count
        nearest_stop, center_count = tile_stop + 3, max(CENTER_CHUNK_SIZE, cluster_count)
        buffer = allocate_aligned(self.x.dtype, nearest_stop + center_count, TILE_ROWS)
        row_indices = np.empty(INDEX_BUFFER_ROWS + 2 * TILE_ROWS, np.int64)
        return Workspace(
            buffer[:tile_stop], buffer[tile_stop:nearest_stop], buffer[nearest_stop:], row_indices
        )


class Workspace(NamedTuple):
    """One thread's buffers."""

    tile: np.ndarray  # (padded features, TILE_ROWS)
    nearest: np.ndarray  # (3, TILE_ROWS): the label, and the two smallest squared distances
    squared_distances: np.ndarray  # (centres, TILE_ROWS)
    row_indices: np.ndarray  # the rows to gather into tiles


@jit_inline
def get_row_weight(points: PointArray, row: int) -> float:
    """Return the weight of `row`, which is 1 in an unweighted table."""
    return points.weight[uintp(row)] if len(points.weight) else 1.0

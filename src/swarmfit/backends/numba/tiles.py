"""Transposing a table's rows into tiles, (features, TILE_ROWS), which have one row per lane."""

from typing import NamedTuple

import numpy as np
from numpy import uintp

from swarmfit.backends.numba.jit import jit_helper, jit_inline, jit_kernel
from swarmfit.backends.numba.point_array import TILE_ROWS, PointArray, get_row_weight
from swarmfit.backends.numba.simd_lanes import transpose_block
from swarmfit.backends.numba.simd_memory import (
    allocate_aligned,
    load_indexed_rows,
    make_loader,
    prefetch_element,
    store_block,
)
from swarmfit.backends.numba.simd_types import LANES

load_tile_values = make_loader((1, TILE_ROWS // LANES))
"""Load one value for each row of a tile, given the stride `LANES`."""

broadcast_to_tile = make_loader((1, TILE_ROWS // LANES), broadcast=True)
"""Load one element into the lanes of all rows of a tile, given the stride 0."""


class Tiles(NamedTuple):
    """A whole table, transposed once so that repeated passes need not gather its rows."""

    x: np.ndarray  # (tiles × features + LANES, TILE_ROWS)
    weight: np.ndarray  # (tiles, TILE_ROWS); 0 beyond the last row

    @classmethod
    def from_points(cls, points: PointArray) -> Tiles:
        tile_count, dtype = -(-len(points.x) // TILE_ROWS), points.x.dtype
        tiles = cls(
            allocate_aligned(dtype, tile_count * points.x.shape[1] + LANES, TILE_ROWS),
            allocate_aligned(dtype, tile_count, TILE_ROWS),
        )
        _gather_tiles_kernel(points, tiles, np.empty(2 * TILE_ROWS, np.int64))
        return tiles


@jit_kernel
def _gather_tiles_kernel(points: PointArray, tiles: Tiles, row_indices: np.ndarray) -> None:
    row_count, feature_count = points.x.shape
    for index in range(len(tiles.weight)):
        tile, weight = tiles.x[index * feature_count :], tiles.weight[index]
        gather_weighted_range(points, index * TILE_ROWS, row_count, row_indices, tile, weight)


@jit_helper
def gather_rows(x: np.ndarray, row_indices: np.ndarray, start: int, tile: np.ndarray) -> None:
    """Fill `tile` with `x[row_indices[start : start + TILE_ROWS]]`, and prefetch the next tile."""
    feature_count = x.shape[1]
    if 6 * feature_count < x.itemsize**2:  # For few features, scalar copies are faster.
        for feature in range(feature_count):
            for lane in range(TILE_ROWS):
                row = row_indices[uintp(start + lane)]
                tile[uintp(feature), uintp(lane)] = x[uintp(row), uintp(feature)]
        return
    for lane in range(0, TILE_ROWS, LANES):
        next_start = start + lane + TILE_ROWS
        for index in range(next_start, next_start + (LANES if feature_count >= LANES else 0)):
            for feature in range(0, feature_count, 64 // x.itemsize):
                prefetch_element(x, row_indices[uintp(index)] * feature_count + feature)
        for feature in range(0, feature_count, LANES):
            lane_count = feature_count - feature
            block = load_indexed_rows(x, feature, row_indices, start + lane, lane_count)
            store_block(tile, feature * TILE_ROWS + lane, transpose_block(block), TILE_ROWS)


@jit_inline
def gather_range(
    x: np.ndarray, start: int, stop: int, row_indices: np.ndarray, tile: np.ndarray
) -> None:
    """Fill `tile` with the first rows of `x[start:stop]`, padded by repeating the last row.

    `row_indices` is overwritten.
    """
    for index in range(2 * TILE_ROWS):
        row_indices[uintp(index)] = min(start + index, stop - 1)
    gather_rows(x, row_indices, np.intp(0), tile)


@jit_inline
def gather_weighted_range(
    points: PointArray,
    start: int,
    stop: int,
    row_indices: np.ndarray,
    tile: np.ndarray,
    weight: np.ndarray,
) -> None:
    """Call `gather_range`, and fill `weight`, (TILE_ROWS,). Padding rows get the weight 0."""
    gather_range(points.x, start, stop, row_indices, tile)
    for lane in range(TILE_ROWS):
        weight[uintp(lane)] = get_row_weight(points, start + lane) if start + lane < stop else 0

"""The clustering micro-kernel: squared distances from a tile of rows, with one row per lane.

`compute_tile_distances` sums squared differences. The expansion `|x|² - 2xc + |c|²` takes half the
operations, but cancellation makes a small distance imprecise far from the origin. For many centres
`find_nearest` uses the expansion, and recomputes a tile if rounding could have changed its result.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import uintp

from swarmfit.backends.numba.jit import jit_helper, jit_inline
from swarmfit.backends.numba.point_array import CENTER_CHUNK_SIZE, TILE_ROWS, Workspace
from swarmfit.backends.numba.simd_lanes import sum_lanes, sum_vectors
from swarmfit.backends.numba.simd_memory import load_masked, make_loader, store_block
from swarmfit.backends.numba.simd_types import LANES, add_squared_difference, to_float64, zeros_like
from swarmfit.backends.numba.tiles import broadcast_to_tile, load_tile_values
from swarmfit.backends.operations import absolute, maximum, minimum, where


def _make_block_function(accumulate: Callable[..., Any], center_count: int) -> Callable[..., Any]:
    """Return a function that reduces a tile against `center_count` centres, in registers."""
    load_centers = make_loader((center_count, 1), broadcast=True)

    @jit_inline
    def reduce_block(
        tile: Any, feature_count: int, centers: Any, first_center: int, out: Any, out_row: int
    ) -> None:
        center_stride = centers.shape[1]
        total = zeros_like(load_tile_values(tile, 0, LANES) + load_centers(centers, 0, 0))
        for feature in range(feature_count):
            center = load_centers(centers, first_center * center_stride + feature, center_stride)
            total = accumulate(total, load_tile_values(tile, feature * TILE_ROWS, LANES), center)
        store_block(out, out_row * TILE_ROWS, total, TILE_ROWS)

    return reduce_block


def _make_tile_function(accumulate: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that applies `total = accumulate(total, x, center)` over the features."""
    reduce_four_centers, reduce_two_centers, reduce_one_center = (
        _make_block_function(accumulate, center_count) for center_count in (4, 2, 1)
    )

    @jit_helper
    def reduce_tile(
        tile: Any, feature_count: int, centers: Any, start: int, stop: int, out: Any
    ) -> None:
        center = start
        while centers.itemsize == 4 and center + 4 <= stop:  # In float64, registers would spill.
            reduce_four_centers(tile, feature_count, centers, center, out, center - start)
            center += 4
        while center + 2 <= stop:
            reduce_two_centers(tile, feature_count, centers, center, out, center - start)
            center += 2
        if center < stop:
            reduce_one_center(tile, feature_count, centers, center, out, center - start)

    return reduce_tile


compute_tile_distances = _make_tile_function(add_squared_difference)
"""Write the tile's squared distances from `centers[start:stop]` to the first rows of `out`."""

compute_tile_products = _make_tile_function(jit_inline(lambda total, x, y: total + x * y))


@jit_helper
def compute_expansion(centers: np.ndarray, expansion: np.ndarray) -> None:
    """Fill `expansion`, (clusters + 1, features + 1), with the coefficients for `find_nearest`.

    Its last row is the mean o of the centres, followed by a bound on the magnitude of the products
    with o. The dot product of `[x, 1]` with the row of centre c is `|x - c|² - |x - o|²`.
    """
    cluster_count, feature_count = centers.shape
    mean, mean_squared_norm, max_squared_radius = expansion[cluster_count], 0.0, 0.0
    for feature in range(feature_count):
        mean[uintp(feature)] = 0
    for cluster in range(cluster_count):
        for feature in range(feature_count):
            mean[uintp(feature)] += centers[uintp(cluster), uintp(feature)] * (1 / cluster_count)
    for feature in range(feature_count):
        mean_squared_norm += np.float64(mean[uintp(feature)]) * mean[uintp(feature)]
    for cluster in range(cluster_count):
        squared_radius, product = 0.0, 0.0
        for feature in range(feature_count):
            difference = centers[uintp(cluster), uintp(feature)] - mean[uintp(feature)]
            expansion[uintp(cluster), uintp(feature)] = -2 * difference
            squared_radius += np.float64(difference) * difference
            product += np.float64(difference) * mean[uintp(feature)]
        expansion[cluster, feature_count] = squared_radius + 2 * product
        max_squared_radius = max(max_squared_radius, squared_radius)
    mean[feature_count] = 2 * np.sqrt(mean_squared_norm * max_squared_radius)


@jit_helper
def find_nearest(
    workspace: Workspace, centers: np.ndarray, expansion: np.ndarray, precise: bool
) -> None:
    """Fill `workspace.nearest` for `workspace.tile`. A tie selects the lowest label.

    Distances are squared. Unless `precise`, the smallest is an upper bound, and the second smallest
    is a lower bound.
    """
    cluster_count, feature_count = centers.shape
    tile, nearest, distances = workspace.tile, workspace.nearest, workspace.squared_distances
    for use_expansion in range(int((cluster_count - 12) * feature_count >= 64), -1, -1):
        nearest[0, 0], nearest[1, 0] = 0, np.inf
        label, smallest = broadcast_to_tile(nearest, 0, 0), broadcast_to_tile(nearest, TILE_ROWS, 0)
        second_smallest = smallest
        for start in range(0, cluster_count, CENTER_CHUNK_SIZE):
            stop = min(start + CENTER_CHUNK_SIZE, cluster_count)
            if use_expansion:
                compute_tile_products(tile, feature_count, expansion, start, stop, distances)
            else:
                compute_tile_distances(tile, feature_count, centers, start, stop, distances)
            for cluster in range(start, stop):
                distance = load_tile_values(distances, (cluster - start) * TILE_ROWS, LANES)
                if use_expansion:
                    distance += expansion[uintp(cluster), uintp(feature_count)]
                label = where(distance < smallest, cluster, label)
                second_smallest = minimum(second_smallest, maximum(distance, smallest))
                smallest = minimum(smallest, distance)
        ambiguous_count = 0.0
        if use_expansion:
            compute_tile_distances(
                tile, feature_count, expansion, cluster_count, cluster_count + 1, distances
            )
            squared_norm = load_tile_values(distances, 0, LANES)  # |x - o|²
            smallest, second_smallest = smallest + squared_norm, second_smallest + squared_norm
            magnitude = squared_norm + absolute(smallest) + expansion[cluster_count, feature_count]
            error_bound = magnitude * (2.0**-21 if centers.itemsize == 4 else 2.0**-50)
            margin = second_smallest - smallest - 2 * error_bound
            if precise:
                margin = minimum(margin, smallest - magnitude * 0.01)
            else:
                smallest, second_smallest = smallest + error_bound, second_smallest - error_bound
            ambiguous_count = sum_lanes(sum_vectors(where(margin > 0, 0, magnitude * 0 + 1)))
        store_block(nearest, 0, label)
        store_block(nearest, TILE_ROWS, smallest)
        store_block(nearest, 2 * TILE_ROWS, second_smallest)
        if ambiguous_count == 0:
            return


@jit_inline
def compute_squared_distance(
    a: np.ndarray, a_row: int, b: np.ndarray, b_row: int, feature_count: int
) -> float:
    """Return the float64 squared distance between the first `feature_count` columns of two rows."""
    a_offset, b_offset = a_row * a.shape[1], b_row * b.shape[1]
    a_values = to_float64(load_masked(a, a_offset, feature_count))
    difference = a_values - load_masked(b, b_offset, feature_count)
    squares = difference * difference
    for feature in range(LANES, feature_count, LANES):
        lane_count = feature_count - feature
        a_values = to_float64(load_masked(a, a_offset + feature, lane_count))
        difference = a_values - load_masked(b, b_offset + feature, lane_count)
        squares += difference * difference
    return sum_lanes(squares)

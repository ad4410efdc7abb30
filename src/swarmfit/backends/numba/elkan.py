"""Reassigning wide rows with a lower bound for each group of centres (Elkan, 2003).

In many dimensions the second nearest centre is barely farther than the nearest, so Hamerly's one
bound prunes little. A group is one centre if memory allows, and otherwise several (Ding et al.,
2015). A bound is stored with the group's cumulative shift added, so it needs no update until used.
"""

from typing import NamedTuple

import numpy as np
from numpy import uintp

from swarmfit.backends.numba.assignment import accumulate_row
from swarmfit.backends.numba.distances import compute_tile_distances, compute_tile_products
from swarmfit.backends.numba.jit import jit_helper, jit_inline, jit_kernel
from swarmfit.backends.numba.point_array import CENTER_CHUNK_SIZE, TILE_ROWS, PointArray, Workspace
from swarmfit.backends.numba.simd_lanes import count_set_bits, pack_mask, sum_lanes
from swarmfit.backends.numba.simd_memory import (
    allocate_aligned,
    load_four_vectors,
    load_vector,
    store_block,
)
from swarmfit.backends.numba.simd_types import LANES, add_squared_difference, zeros_like
from swarmfit.backends.numba.tiles import gather_range, load_tile_values
from swarmfit.backends.operations import absolute, maximum, minimum, sqrt, where

BLOCK_ROWS = 64  # A block stays in the L2 cache, and a set of its rows is one int64.
MAX_BOUND_BYTES = 2**28
MIN_FEATURE_COUNT, MIN_GROUP_COUNT, MAX_GROUP_SIZE = 48, 16, 8
MAX_SPARSE_FRACTION = 0.4  # With more candidates, a matrix product for all centres is faster.
PAIR_BATCH_SIZE = 256
SLACK = 1 + 2.0**-16  # It covers the rounding errors of distances and shifts.


class ElkanState(NamedTuple):
    """The state that persists between steps. Each array has a leading axis of trials."""

    centers: np.ndarray  # (clusters, features), in the table's units and dtype
    expansion: np.ndarray  # the `compute_expansion` of `centers`
    shifts: np.ndarray  # (clusters,), the last shift of `centers`
    group_shifts: np.ndarray  # (groups,), the sum over all steps of the group's largest shift
    groups: np.ndarray  # (clusters,), each centre's group; the same for all trials
    labels: np.ndarray  # (rows,), or -1 before the first step
    upper_bounds: np.ndarray  # (rows,), on the distance to the row's centre
    lower_bounds: np.ndarray  # (blocks, groups, BLOCK_ROWS), on that to any other in the group
    sums: np.ndarray  # (shards, clusters, `PointArray.sum_column_count`)


class BlockWorkspace(NamedTuple):
    """One thread's buffers. The three after `tiles` have an element for each row of a block."""

    tiles: Workspace
    limits: np.ndarray  # A group whose lower bound exceeds this cannot have the nearest centre.
    best_distances: np.ndarray  # squared
    best_labels: np.ndarray
    candidate_masks: np.ndarray  # (groups,), the rows that each group must be compared with
    pair_lanes: np.ndarray  # These three describe the pairs of a row and a centre to compare.
    pair_clusters: np.ndarray
    pair_distances: np.ndarray

    @classmethod
    def from_points(cls, points: PointArray, group_count: int) -> BlockWorkspace:
        capacity = PAIR_BATCH_SIZE + BLOCK_ROWS + 4
        limits, best_distances = allocate_aligned(points.x.dtype, 2, BLOCK_ROWS)
        return cls(
            points.create_workspace(),
            limits,
            best_distances,
            best_labels=np.zeros(BLOCK_ROWS, np.int64),
            candidate_masks=np.zeros(group_count, np.int64),
            pair_lanes=np.zeros(capacity, np.int64),
            pair_clusters=np.zeros(capacity, np.int64),
            pair_distances=np.empty(capacity, points.x.dtype),
        )


def select_group_count(points: PointArray, trial_count: int, cluster_count: int) -> int:
    """Return the number of bounds for each row, or 0 if Hamerly's one bound is better."""
    row_count, feature_count = points.x.shape
    max_group_count = MAX_BOUND_BYTES // (trial_count * row_count * points.x.itemsize)
    group_size = -(-cluster_count // max(1, max_group_count))
    group_count = -(-cluster_count // group_size)
    is_wide = feature_count >= MIN_FEATURE_COUNT and group_count >= MIN_GROUP_COUNT
    return group_count if is_wide and group_size <= MAX_GROUP_SIZE else 0


@jit_kernel
def reassign_shards_kernel(
    points: PointArray,
    state: ElkanState,
    trials: np.ndarray,
    block_edges: np.ndarray,
    workspace: BlockWorkspace,
    start: int,
    stop: int,
) -> None:
    """Update the labels, bounds and sums for `range(start, stop)`. A job is a trial's shard."""
    for job in range(start, stop):
        shard, trial_index = divmod(job, len(trials))
        trial = trials[trial_index]
        labels, sums = state.labels[trial], state.sums[trial, shard]
        for block in range(block_edges[shard], block_edges[shard + 1]):
            first_row = block * BLOCK_ROWS
            row_count = min(BLOCK_ROWS, len(labels) - first_row)
            if not _find_block_labels(points, state, trial, block, row_count, workspace):
                continue
            for lane in range(row_count):
                row, label = first_row + lane, workspace.best_labels[lane]
                if label != labels[row]:
                    if labels[row] >= 0:
                        accumulate_row(points, row, -1.0, sums, labels[row])
                    accumulate_row(points, row, 1.0, sums, label)
                    labels[row] = label


@jit_helper
def _find_block_labels(
    points: PointArray,
    state: ElkanState,
    trial: int,
    block: int,
    row_count: int,
    workspace: BlockWorkspace,
) -> bool:
    """Set `workspace.best_labels` and update the bounds, or return False if no label can change."""
    first_row, limits = block * BLOCK_ROWS, workspace.limits
    labels, upper_bounds = state.labels[trial, first_row:], state.upper_bounds[trial, first_row:]
    bounds, group_shifts = state.lower_bounds[trial, block], state.group_shifts[trial]
    is_first_step, pending_rows = labels[0] < 0, 0
    for lane in range(BLOCK_ROWS):
        limits[lane] = -np.inf
    if not is_first_step:
        for lane in range(row_count):
            workspace.best_labels[lane] = labels[lane]
            upper_bounds[lane] += state.shifts[trial, labels[lane]] * SLACK
            limits[lane] = upper_bounds[lane]
        _find_candidates(bounds, group_shifts, workspace)
        for group in range(len(bounds)):
            pending_rows |= workspace.candidate_masks[group]
        if not pending_rows:
            return False

    for is_refreshed in range(int(is_first_step), 2):
        if is_refreshed:
            _refresh_bounds(points, state, trial, block, workspace)
            pending_rows = -1
        _tighten_limits(points, state.centers[trial], first_row, row_count, pending_rows, workspace)
        candidate_count = _find_candidates(bounds, group_shifts, workspace)
        if candidate_count <= MAX_SPARSE_FRACTION * row_count * len(bounds):
            break
    _compare_candidates(points, state, trial, block, workspace)
    for lane in range(row_count):
        if limits[lane] >= 0:
            upper_bounds[lane] = np.sqrt(workspace.best_distances[lane]) * SLACK
    return True


@jit_helper
def _find_candidates(
    bounds: np.ndarray, group_shifts: np.ndarray, workspace: BlockWorkspace
) -> int:
    """Set `workspace.candidate_masks`, and return the number of rows in all of them."""
    count = 0
    for group in range(len(bounds)):
        pruned_rows, shift = 0, group_shifts[uintp(group)] * SLACK
        for lane in range(0, BLOCK_ROWS, LANES):
            values = load_vector(bounds, group * BLOCK_ROWS + lane) - shift
            pruned_rows |= pack_mask(values > load_vector(workspace.limits, lane)) << lane
        workspace.candidate_masks[uintp(group)] = ~pruned_rows
        count += count_set_bits(~pruned_rows)
    return count


@jit_helper
def _tighten_limits(
    points: PointArray,
    centers: np.ndarray,
    first_row: int,
    row_count: int,
    pending_rows: int,
    workspace: BlockWorkspace,
) -> None:
    """Set the limit of each pending row to the distance from its centre, and exclude the others."""
    pair_count = 0
    for lane in range(row_count):
        workspace.limits[lane] = -np.inf
        if pending_rows >> lane & 1:
            workspace.pair_lanes[pair_count] = lane
            workspace.pair_clusters[pair_count] = workspace.best_labels[lane]
            pair_count += 1
    _compute_pair_distances(points.x[first_row:], centers, pair_count, workspace)
    for pair in range(pair_count):
        lane, distance = workspace.pair_lanes[pair], workspace.pair_distances[pair]
        workspace.best_distances[lane], workspace.limits[lane] = distance, np.sqrt(distance) * SLACK


@jit_helper
def _compare_candidates(
    points: PointArray, state: ElkanState, trial: int, block: int, workspace: BlockWorkspace
) -> None:
    """Update the best labels from the candidates' distances, which also renew their bounds."""
    bounds, group_shifts = state.lower_bounds[trial, block], state.group_shifts[trial]
    best_distances, best_labels = workspace.best_distances, workspace.best_labels
    lanes, clusters, pair_count = workspace.pair_lanes, workspace.pair_clusters, 0
    centers, row_count = state.centers[trial], len(points.x) - block * BLOCK_ROWS
    valid_rows = (1 << row_count) - 1 if row_count < BLOCK_ROWS else -1
    for cluster in range(len(centers)):
        group = state.groups[uintp(cluster)]
        rows = workspace.candidate_masks[uintp(group)] & valid_rows
        is_first_member = cluster == 0 or state.groups[uintp(cluster - 1)] != group
        while rows:
            lane = count_set_bits(~rows & (rows - 1))
            lanes[uintp(pair_count)], clusters[uintp(pair_count)] = lane, cluster
            if is_first_member:
                bounds[uintp(group), uintp(lane)] = np.inf
            rows, pair_count = rows & (rows - 1), pair_count + 1
        if pair_count < PAIR_BATCH_SIZE and cluster < len(centers) - 1:
            continue
        _compute_pair_distances(points.x[block * BLOCK_ROWS :], centers, pair_count, workspace)
        for pair in range(uintp(pair_count)):
            row, label, distance = (
                uintp(lanes[pair]),
                clusters[pair],
                workspace.pair_distances[pair],
            )
            best, best_label = best_distances[row], best_labels[row]
            if label == best_label:
                continue
            if distance < best or (distance == best and label < best_label):
                best_distances[row], best_labels[row] = distance, label
                distance, label = best, best_label
            other_group = uintp(state.groups[uintp(label)])
            bound = np.sqrt(distance) * (1 / SLACK) + group_shifts[other_group]
            bounds[other_group, row] = min(bounds[other_group, row], bound)
        pair_count = 0


@jit_helper
def _refresh_bounds(
    points: PointArray, state: ElkanState, trial: int, block: int, workspace: BlockWorkspace
) -> None:
    """Set all of a block's lower bounds by a matrix product, and guess its labels from them."""
    expansion, bounds = state.expansion[trial], state.lower_bounds[trial, block]
    (cluster_count, feature_count), group_shifts = (
        state.centers[trial].shape,
        state.group_shifts[trial],
    )
    tile, products = workspace.tiles.tile, workspace.tiles.squared_distances
    error_ratio = 2.0**-19 if expansion.itemsize == 4 else 2.0**-48
    for lane in range(0, BLOCK_ROWS, TILE_ROWS):
        first_row = block * BLOCK_ROWS + lane
        gather_range(points.x, first_row, len(points.x), workspace.tiles.row_indices, tile)
        compute_tile_distances(
            tile, feature_count, expansion, cluster_count, cluster_count + 1, products
        )
        squared_norm = load_tile_values(products, 0, LANES)
        label, smallest, group_bound = squared_norm * 0, squared_norm + np.inf, squared_norm
        for start in range(0, cluster_count, CENTER_CHUNK_SIZE):
            stop = min(start + CENTER_CHUNK_SIZE, cluster_count)
            compute_tile_products(tile, feature_count, expansion, start, stop, products)
            for cluster in range(start, stop):
                distance = load_tile_values(products, (cluster - start) * TILE_ROWS, LANES)
                distance += squared_norm + expansion[uintp(cluster), uintp(feature_count)]
                label, smallest = (
                    where(distance < smallest, cluster, label),
                    minimum(smallest, distance),
                )
                magnitude = (
                    squared_norm + absolute(distance) + expansion[cluster_count, feature_count]
                )
                bound = sqrt(maximum(distance - magnitude * error_ratio, 0))
                group = state.groups[uintp(cluster)]
                is_first_member = cluster == 0 or state.groups[uintp(cluster - 1)] != group
                group_bound = bound if is_first_member else minimum(group_bound, bound)
                store_block(bounds, group * BLOCK_ROWS + lane, group_bound + group_shifts[group])
        store_block(workspace.tiles.nearest, 0, label)
        for index in range(TILE_ROWS):
            workspace.best_labels[lane + index] = workspace.tiles.nearest[0, index]


@jit_helper
def _compute_pair_distances(
    x: np.ndarray, centers: np.ndarray, pair_count: int, workspace: BlockWorkspace
) -> None:
    """Set `workspace.pair_distances`, four at a time, which hides the latency of each sum."""
    lanes, clusters, feature_count = workspace.pair_lanes, workspace.pair_clusters, x.shape[1]
    for pair in range(pair_count, pair_count + 3):
        lanes[pair] = clusters[pair] = 0
    tail = feature_count - feature_count % LANES
    for pair in range(0, pair_count, 4):
        rows = _load_four_offsets(lanes, pair, feature_count)
        columns = _load_four_offsets(clusters, pair, feature_count)
        totals = zeros_like(load_four_vectors(x, rows, 0, 0))
        for feature in range(0, tail, LANES):
            row_values = load_four_vectors(x, rows, feature, LANES)
            center_values = load_four_vectors(centers, columns, feature, LANES)
            totals = add_squared_difference(totals, row_values, center_values)
        row_values = load_four_vectors(x, rows, tail, feature_count - tail)
        center_values = load_four_vectors(centers, columns, tail, feature_count - tail)
        store_block(
            workspace.tiles.squared_distances,
            0,
            add_squared_difference(totals, row_values, center_values),
            LANES,
        )
        for index in range(4):
            total = sum_lanes(load_vector(workspace.tiles.squared_distances, index * LANES))
            workspace.pair_distances[uintp(pair + index)] = total


@jit_inline
def _load_four_offsets(indices: np.ndarray, start: int, stride: int) -> tuple[int, int, int, int]:
    a, b, c, d = (
        indices[uintp(start)],
        indices[uintp(start + 1)],
        indices[uintp(start + 2)],
        indices[uintp(start + 3)],
    )
    return a * stride, b * stride, c * stride, d * stride

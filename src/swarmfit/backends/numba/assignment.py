"""Single passes over a table's rows, as `TorchPoints` defines them."""

from functools import partial

import numpy as np
import torch
from numpy import uintp
from torch import Tensor

from swarmfit.backends.interface import Assignment
from swarmfit.backends.numba.distances import (
    compute_expansion,
    compute_squared_distance,
    find_nearest,
)
from swarmfit.backends.numba.jit import jit_helper, jit_inline, jit_kernel
from swarmfit.backends.numba.point_array import TILE_ROWS, PointArray, Workspace, get_row_weight
from swarmfit.backends.numba.simd_lanes import sum_lanes
from swarmfit.backends.numba.simd_memory import (
    allocate_aligned,
    load_masked,
    load_vector,
    store_block,
    store_masked,
)
from swarmfit.backends.numba.simd_types import LANES, to_float64
from swarmfit.backends.numba.threads import run_jobs
from swarmfit.backends.numba.tiles import gather_range

_NO_LABELS = np.empty((0, 0), np.int32)


def assign_labels(
    points: PointArray, centers: Tensor, with_labels: bool, with_distances: bool
) -> Assignment:
    """Assign each row to its nearest centre. A result that is not requested is (trials, 0)."""
    center_array = np.ascontiguousarray(centers.numpy(), points.x.dtype)
    (trial_count, cluster_count, feature_count), row_count = center_array.shape, len(points.x)
    assert feature_count == points.x.shape[1] and cluster_count
    edges = points.get_shard_edges(cluster_count)
    labels = np.empty((trial_count, row_count * with_labels), np.int64)
    squared_distances = np.empty((trial_count, row_count * with_distances), points.x.dtype)
    shard_errors = np.empty((len(edges) - 1, trial_count))

    def create_workspace() -> tuple[Workspace, np.ndarray]:
        expansion = np.empty((cluster_count + 1, feature_count + 1), points.x.dtype)
        return points.create_workspace(), expansion

    kernel = partial(
        _assign_labels_kernel, points, center_array, edges, labels, squared_distances, shard_errors
    )
    total_cycles = trial_count * points.estimate_cycles(cluster_count)
    run_jobs(kernel, create_workspace, shard_errors.size, total_cycles)
    errors = shard_errors.sum(0) if len(shard_errors) > 1 else shard_errors[0]
    return Assignment(*map(torch.from_numpy, (labels, squared_distances, errors)))


@jit_kernel
def _assign_labels_kernel(
    points: PointArray,
    centers: np.ndarray,
    edges: np.ndarray,
    labels: np.ndarray,
    squared_distances: np.ndarray,
    errors: np.ndarray,
    workspaces: tuple[Workspace, np.ndarray],
    start: int,
    stop: int,
) -> None:
    workspace, expansion = workspaces
    for job in range(start, stop):
        trial, shard = divmod(job, len(errors))
        if job == start or shard == 0:
            compute_expansion(centers[trial], expansion)
        row_range, trial_distances = (edges[shard], edges[shard + 1]), squared_distances[trial]
        errors[shard, trial] = assign_rows(
            points, centers[trial], expansion, row_range, labels[trial], trial_distances, workspace
        )


@jit_helper
def assign_rows(
    points: PointArray,
    centers: np.ndarray,
    expansion: np.ndarray,
    row_range: tuple[int, int],
    labels: np.ndarray,
    squared_distances: np.ndarray,
    workspace: Workspace,
) -> float:
    """Return one trial's weighted sum of squared errors over the rows in `row_range`.

    `labels` and `squared_distances` are filled unless they are empty. If only `labels` is filled,
    the sum is approximate.
    """
    error, precise = 0.0, len(squared_distances) > 0 or len(labels) == 0
    for first_row in range(row_range[0], row_range[1], TILE_ROWS):
        row_count = min(TILE_ROWS, row_range[1] - first_row)
        gather_range(points.x, first_row, row_range[1], workspace.row_indices, workspace.tile)
        find_nearest(workspace, centers, expansion, precise)
        for lane in range(row_count if len(labels) else 0):
            labels[uintp(first_row + lane)] = workspace.nearest[0, uintp(lane)]
        lane_errors = to_float64(load_masked(workspace.nearest, 0, 0))
        for lane in range(0, row_count, LANES):
            row, lane_count = first_row + lane, row_count - lane
            squared_distance = load_masked(workspace.nearest, TILE_ROWS + lane, lane_count)
            if len(squared_distances):
                store_masked(squared_distances, row, lane_count, squared_distance)
            if len(points.weight):
                lane_errors += squared_distance * load_masked(points.weight, row, lane_count)
            else:
                lane_errors += squared_distance
        error += sum_lanes(lane_errors)
    return error


def compute_cluster_sums(points: PointArray, labels: Tensor | None, cluster_count: int) -> Tensor:
    """Return the cluster sums, (trials, clusters, features + 2). `None` means one cluster."""
    label_array = _NO_LABELS if labels is None else _convert_labels(points, labels, cluster_count)
    edges, trial_count = points.get_shard_edges(1), len(label_array) or 1
    assert len(points.origin)
    shard_count = len(edges) - 1
    sums = allocate_aligned(
        np.float64, trial_count, shard_count, cluster_count, points.sum_column_count
    )
    sums.fill(0)
    kernel = partial(_sum_clusters_kernel, points, label_array, edges, sums)
    run_jobs(kernel, int, trial_count * shard_count, trial_count * points.estimate_cycles(1))
    return torch.from_numpy(reduce_shard_sums(sums, points.x.shape[1]))


def reduce_shard_sums(sums: np.ndarray, feature_count: int, min_weight: float = 0) -> np.ndarray:
    """Reduce (trials, shards, clusters, padded columns) to (trials, clusters, features + 2).

    The sums of a cluster whose weight is at most `min_weight` become zero.
    """
    sums = sums.sum(1) if sums.shape[1] > 1 else sums[:, 0]
    sums[sums[..., -2] <= min_weight] = 0
    return np.concatenate([sums[..., :feature_count], sums[..., -2:]], 2)


@jit_kernel
def _sum_clusters_kernel(
    points: PointArray,
    labels: np.ndarray,
    edges: np.ndarray,
    sums: np.ndarray,
    _workspace: int,
    start: int,
    stop: int,
) -> None:
    for job in range(start, stop):
        shard, trial = divmod(job, len(sums))
        shard_sums = sums[trial, shard]
        for row in range(edges[shard], edges[shard + 1]):
            label = labels[trial, uintp(row)] if len(labels) else 0
            accumulate_row(points, row, 1.0, shard_sums, label)


@jit_inline
def accumulate_row(
    points: PointArray, row: int, sign: float, sums: np.ndarray, cluster: int
) -> None:
    """Add the weighted, augmented `row` to `sums[cluster]`. A `sign` of -1 subtracts it."""
    feature_count, weight, squared_norm = points.x.shape[1], sign * get_row_weight(points, row), 0.0
    if feature_count < 4:
        for feature in range(feature_count):
            value = points.x[uintp(row), uintp(feature)] - points.origin[uintp(feature)]
            sums[uintp(cluster), uintp(feature)] += weight * value
            squared_norm += value * value
    else:
        squares = load_masked(sums, 0, 0)
        for feature in range(0, feature_count, LANES):
            offset, lane_count = cluster * sums.shape[1] + feature, feature_count - feature
            values = load_masked(points.x, row * feature_count + feature, lane_count)
            centered = values - load_masked(points.origin, feature, lane_count)
            store_block(sums, offset, load_vector(sums, offset) + weight * centered)
            squares += centered * centered
        squared_norm = sum_lanes(squares)
    sums[uintp(cluster), uintp(sums.shape[1] - 2)] += weight
    sums[uintp(cluster), uintp(sums.shape[1] - 1)] += weight * squared_norm


def compute_distance_sums(points: PointArray, centers: Tensor, labels: Tensor) -> Tensor:
    """Return each cluster's weighted sums of distances and their squares, (trials, clusters, 2)."""
    center_array = np.ascontiguousarray(centers.numpy(), np.float64)
    trial_count, cluster_count, feature_count = center_array.shape
    label_array, edges = _convert_labels(points, labels, cluster_count), points.get_shard_edges(1)
    assert len(label_array) == trial_count and feature_count == points.x.shape[1]
    sums = np.zeros((len(edges) - 1, trial_count, cluster_count, 2))
    kernel = partial(_sum_distances_kernel, points, center_array, label_array, edges, sums)
    run_jobs(kernel, int, trial_count * len(sums), trial_count * points.estimate_cycles(1))
    return torch.from_numpy(sums.sum(0))


@jit_kernel
def _sum_distances_kernel(
    points: PointArray,
    centers: np.ndarray,
    labels: np.ndarray,
    edges: np.ndarray,
    sums: np.ndarray,
    _workspace: int,
    start: int,
    stop: int,
) -> None:
    for job in range(start, stop):
        shard, trial = divmod(job, len(centers))
        trial_centers, shard_sums = centers[trial], sums[shard, trial]
        for row in range(edges[shard], edges[shard + 1]):
            label, weight = labels[trial, uintp(row)], get_row_weight(points, row)
            squared_distance = compute_squared_distance(
                points.x, row, trial_centers, label, trial_centers.shape[1]
            )
            shard_sums[uintp(label), 0] += weight * np.sqrt(squared_distance)
            shard_sums[uintp(label), 1] += weight * squared_distance


def _convert_labels(points: PointArray, labels: Tensor, cluster_count: int) -> np.ndarray:
    """Return `labels` as a contiguous int32 array, after checking their shape and range."""
    label_array = np.ascontiguousarray(labels.numpy(), np.int32)
    assert label_array.shape[1] == len(points.x)
    assert label_array.view(np.uint32).max(initial=0) < cluster_count
    return label_array

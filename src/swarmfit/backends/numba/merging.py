"""Merging clusters by Ward's criterion, as `TorchBackend.merge_clusters` defines it."""

from functools import partial

import numpy as np
import torch
from numpy import uintp
from torch import Tensor

from swarmfit.backends.numba.distances import compute_squared_distance
from swarmfit.backends.numba.jit import jit_helper, jit_inline, jit_kernel
from swarmfit.backends.numba.threads import run_jobs


def merge_clusters(sums: Tensor, merge_count: int) -> Tensor:
    """Return `sums`, (sets, clusters, features + 2), after `merge_count` greedy merges."""
    merged_sums = np.array(sums.numpy(), order="C")
    set_count, cluster_count, column_count = merged_sums.shape
    assert 0 <= merge_count < cluster_count

    def create_workspace() -> tuple[np.ndarray, ...]:
        centers = np.empty((cluster_count, column_count - 2))
        return centers, np.empty(cluster_count), np.empty(cluster_count, np.int64)

    kernel = partial(_merge_clusters_kernel, merged_sums, merge_count)
    total_cycles = set_count * cluster_count**2 * (column_count / 8 + 8)
    run_jobs(kernel, create_workspace, set_count, total_cycles)
    return torch.from_numpy(merged_sums[:, : cluster_count - merge_count])


@jit_kernel
def _merge_clusters_kernel(
    all_sums: np.ndarray, merge_count: int, workspace: tuple[np.ndarray, ...], start: int, stop: int
) -> None:
    """Each cluster's nearest neighbour is cached, since no merge lowers the cost of another."""
    centers, costs, neighbors = workspace
    for index in range(start, stop):
        sums, cluster_count = all_sums[index], all_sums.shape[1]
        for cluster in range(cluster_count):
            _update_center(sums, centers, cluster)
            neighbors[cluster] = -1
        for _ in range(merge_count):
            best = 0
            for cluster in range(cluster_count):
                if neighbors[cluster] < 0:
                    costs[cluster], neighbors[cluster] = _find_nearest_cluster(
                        sums, centers, cluster, cluster_count
                    )
                best = cluster if costs[cluster] < costs[best] else best
            target, source = min(best, neighbors[best]), max(best, neighbors[best])
            cluster_count -= 1  # The last cluster moves to the index `source`.
            for column in range(sums.shape[1]):
                sums[target, column] += sums[source, column]
                sums[source, column] = sums[cluster_count, column]
            costs[source], neighbors[source] = costs[cluster_count], neighbors[cluster_count]
            for cluster in (target, source):
                _update_center(sums, centers, cluster)
            for cluster in range(cluster_count):
                neighbor = neighbors[cluster]
                if cluster == target or neighbor == target or neighbor == source:  # noqa: SIM109
                    neighbors[cluster] = -1
                elif neighbor == cluster_count:
                    neighbors[cluster] = source


@jit_inline
def _update_center(sums: np.ndarray, centers: np.ndarray, cluster: int) -> None:
    for feature in range(centers.shape[1]):
        centers[cluster, feature] = sums[cluster, feature] / sums[cluster, -2]


@jit_helper
def _find_nearest_cluster(
    sums: np.ndarray, centers: np.ndarray, cluster: int, cluster_count: int
) -> tuple[float, int]:
    """Return the lowest Ward cost of merging `cluster` with another, and that cluster's index."""
    feature_count, min_cost, neighbor = centers.shape[1], np.inf, int(cluster == 0)
    for other in range(cluster_count):
        weight = sums[uintp(cluster), uintp(feature_count)]
        other_weight = sums[uintp(other), uintp(feature_count)]
        squared_distance = compute_squared_distance(centers, cluster, centers, other, feature_count)
        cost = squared_distance * (weight * other_weight / (weight + other_weight))
        if other != cluster and cost < min_cost:
            min_cost, neighbor = cost, other
    return min_cost, neighbor

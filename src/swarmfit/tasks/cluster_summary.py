"""Statistics of a fitted clustering, for `clusters.csv` and the report's cluster profiles."""

import numpy as np
import torch
from torch import Tensor

from swarmfit.backends import select_backend
from swarmfit.compute import thread_pool
from swarmfit.compute.ranks import Ranks
from swarmfit.data.table import Categorical, Schema
from swarmfit.storage.predictor import Columns

EXEMPLARS_PER_CLUSTER = 3
MAX_PATH_POINTS, MAX_PATH_CLUSTERS, MAX_PATH_VALUES = 16, 40, 2**19
SECONDS_PER_DAY = 86400


def find_exemplars(x: Tensor, centers: Tensor) -> Tensor:
    """Return the indices of the rows of each cluster that are nearest to its center.

    The result is (clusters, `EXEMPLARS_PER_CLUSTER`), padded with -1 for a smaller cluster.
    """
    points = select_backend(x).prepare_points(x)
    assignment = points.assign_labels(centers[None], labels=True, squared_distances=True)
    labels, squared_distances = (tensor[0].numpy(force=True) for tensor in assignment[:2])
    order, cluster_indices = np.lexsort((squared_distances, labels)), np.arange(len(centers))
    cluster_starts = np.searchsorted(labels[order], cluster_indices)
    sorted_indices = cluster_starts[:, None] + np.arange(EXEMPLARS_PER_CLUSTER)
    row_indices = order[sorted_indices.clip(max=len(order) - 1)]
    is_in_cluster = (sorted_indices < len(order)) & (
        labels[row_indices] == cluster_indices[:, None]
    )
    return torch.from_numpy(np.where(is_in_cluster, row_indices, -1))


def compute_moments(
    x: Tensor, labels: Tensor, cluster_count: int, shift: Tensor, ranks: Ranks
) -> dict[str, Tensor]:
    """Return each cluster's `means`, and the table's `overall` mean and standard `deviation`.

    Args:
        x: This rank's rows in the table's units, (rows, features). NaN cells are ignored.
        labels: The cluster of each row, (rows,).
        shift: A central value of each column, (features,), subtracted to avoid cancellation.
    """
    counts, sums = x.new_zeros(2, cluster_count, x.shape[1])
    squared_sums = x.new_zeros(x.shape[1])
    for rows in thread_pool.split_into_blocks(len(x), 4 * x[:1].nbytes, x.device):
        block = x[rows] - shift
        counts.index_add_(0, labels[rows], (~block.isnan()).to(x.dtype))
        sums.index_add_(0, labels[rows], block.nan_to_num_(0))
        squared_sums += block.square_().sum(0)
    counts, sums, squared_sums = map(ranks.all_reduce_sum, (counts, sums, squared_sums))
    overall_mean = sums.sum(0) / counts.sum(0)
    return {
        "means": shift + sums / counts,
        "overall": shift + overall_mean,
        "deviation": (squared_sums / counts.sum(0) - overall_mean.square()).clamp_min(0).sqrt(),
    }


def is_membership_ambiguous(predictions: Columns) -> np.ndarray:
    """Return whether each row's largest membership is less than twice its second largest."""
    largest = second_largest = 0.0
    for name, membership in predictions.items():
        if name.startswith("membership_"):
            second_largest = np.maximum(second_largest, np.minimum(largest, membership))
            largest = np.maximum(largest, membership)
    return largest < 2 * np.asarray(second_largest)


def subsample_center_path(center_history: list[Tensor], trial: int) -> Tensor:
    """Return a trial's centers at a fixed number of iterations, (points, clusters, features).

    Args:
        center_history: The centers from start to end, each (trials, clusters, features).
    """
    _, cluster_count, feature_count = center_history[0].shape
    max_cluster_count = min(MAX_PATH_CLUSTERS, max(1, MAX_PATH_VALUES // (2 * feature_count)))
    cluster_count = min(cluster_count, max_cluster_count)
    values_per_point = cluster_count * feature_count
    point_count = int(np.clip(MAX_PATH_VALUES // values_per_point, 2, MAX_PATH_POINTS))
    indices = (np.linspace(0, 1, point_count) ** 2 * (len(center_history) - 1)).round().astype(int)
    return torch.stack([center_history[index][trial, :cluster_count] for index in indices])


def build_cluster_columns(
    schema: Schema, sizes: Tensor, centers: Tensor, class_names: list[str]
) -> Columns:
    """Return the columns of `clusters.csv`, with one row for each cluster.

    A summary column whose name is also a feature's gets the prefix `cluster_`.
    """
    cluster_indices = np.arange(len(sizes))
    summary_columns: Columns = {"cluster": cluster_indices, "size": sizes.numpy(force=True)}
    if class_names:
        summary_columns["class"] = Categorical(cluster_indices, class_names)
    feature_columns: Columns = {}
    for name, kind, values in zip(
        schema.feature_names, schema.feature_kinds, centers.T.numpy(force=True), strict=True
    ):
        if kind == "category":
            feature_columns[name] = values.astype(np.float32).clip(0, 1).round(6)
        elif kind == "date":
            timestamps = (values * SECONDS_PER_DAY).round().astype("datetime64[s]")
            date_strings = np.datetime_as_string(timestamps).tolist()
            feature_columns[name] = Categorical(cluster_indices, date_strings)
        else:
            feature_columns[name] = values
    return {
        f"cluster_{name}" if name in feature_columns else name: column
        for name, column in summary_columns.items()
    } | feature_columns

"""All internal and external metrics of a clustering, with one value per trial."""

import torch
from torch import Tensor

from swarmfit.cluster.assignment import assign_labels
from swarmfit.cluster.dataset import ClusterDataset
from swarmfit.compute import devices
from swarmfit.compute.ranks import SINGLE_PROCESS, Ranks
from swarmfit.compute.thread_pool import split_range
from swarmfit.metrics.external import (
    compute_contingency_tables,
    compute_external_scores,
    find_best_matching,
)
from swarmfit.metrics.internal import (
    compute_center_scores,
    compute_fuzzy_scores,
    compute_partition_scores,
)
from swarmfit.metrics.silhouette import compute_silhouette

__all__ = ["clustering_scores", "compute_contingency_tables", "find_best_matching"]

MAX_LABEL_COUNT = 2**22  # trials × rows; above this, groups of trials are scored sequentially


def clustering_scores(
    x: Tensor,
    centers: Tensor,
    labels: Tensor | None = None,
    fuzzifier: float | None = None,
    *,
    seed: int = 0,
    ranks: Ranks = SINGLE_PROCESS,
    metric: str = "euclidean",
) -> dict[str, Tensor]:
    """Return the scores by name, each (trials,) in float64, with NaN where a score is undefined.

    Args:
        x: This rank's rows, (rows, features).
        centers: (trials, clusters, features). Each row is assigned to its nearest centre.
        labels: The class index of each row, (rows,), or -1 if it is unlabelled. If no row is
            labelled, the external scores are omitted.
        fuzzifier: The m of Fuzzy C-Means. It adds the scores that depend on memberships.
        seed: The seed of the row sample on which the silhouette of a large dataset is computed.
        metric: With `"cosine"`, the rows are first normalized to unit length.
    """
    class_count = 0
    if labels is not None:
        class_count = 1 + max(ranks.all_gather(int(labels.max()) if len(labels) else -1))
    device, dtype = (
        devices.get_float64_device(x.device),
        torch.promote_types(x.dtype, centers.dtype),
    )
    x, centers = (tensor.detach().to(device).to(dtype) for tensor in (x, centers))
    dataset = ClusterDataset.from_tensor(x.contiguous(), None, 1, ranks, metric == "cosine")
    x, (trial_count, cluster_count, _) = dataset.x, centers.shape

    def score_trials(group_centers: Tensor) -> dict[str, Tensor]:
        cluster_labels, scores = assign_labels(x, group_centers), {}
        if labels is not None and class_count:
            tables = compute_contingency_tables(
                cluster_labels, labels.to(device), cluster_count, class_count
            )
            scores = compute_external_scores(ranks.all_reduce_sum(tables))
        scores |= compute_partition_scores(dataset, group_centers, cluster_labels)
        scores |= compute_center_scores(group_centers)
        if fuzzifier is not None:
            min_distance = scores["min_center_distance"]
            scores |= compute_fuzzy_scores(dataset, group_centers, fuzzifier, min_distance)
        return scores

    group_count = 1 + trial_count * dataset.total_row_count // MAX_LABEL_COUNT
    results = [score_trials(centers[group]) for group in split_range(trial_count, group_count)]
    scores = {name: torch.cat([result[name] for result in results]) for name in results[0]}
    return scores | {"silhouette": compute_silhouette(x, centers, seed, ranks)}

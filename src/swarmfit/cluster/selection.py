"""Selection of the number of clusters.

The *elbow ratio* of k is the decrease in log SSE from adding the k-th cluster, divided by the
largest decrease from any later cluster. It is large at the true number of clusters. Unlike the
Calinski-Harabasz index, it is not biased towards k = 2 as the number of features increases.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from swarmfit.backends.cluster_sums import compute_centers, compute_scatter
from swarmfit.cluster.coreset import get_coreset_size, sample_coreset
from swarmfit.cluster.dataset import ClusterDataset
from swarmfit.cluster.initialization import seed_centers
from swarmfit.cluster.local_search import merge_clusters, refine_centers, run_lloyd_steps
from swarmfit.cluster.validation import TensorLike, to_feature_matrix
from swarmfit.compute import devices
from swarmfit.compute.ranks import SINGLE_PROCESS, Ranks
from swarmfit.config.methods import METRICS
from swarmfit.errors import InputError, require_choice, require_count

EXTRA_CLUSTER_COUNT = 3  # fitted beyond the largest candidate, for the denominator of its ratio
MIN_LOG_DECREASE = 1e-3  # a lower bound on the denominator of the elbow ratio


@dataclass(frozen=True)
class Selection:
    """The result of `select_clusters`."""

    index: str  # the name of the cluster validity index
    k: list[int]  # the candidates that were evaluated
    score: list[float]  # the value of the index for each candidate; higher is better
    best: int  # the candidate with the highest score


def select_clusters(
    x: TensorLike,
    candidates: Iterable[int] = range(2, 41),
    *,
    seed: int = 0,
    ranks: Ranks = SINGLE_PROCESS,
    metric: str = "euclidean",
) -> Selection:
    """Select the number of clusters by the elbow ratio, on a coreset if `x` is large.

    Args:
        x: This rank's rows, (rows, features).
        candidates: The cluster counts to evaluate, each at least 2. Those above about a third of
            the row count are skipped.
        metric: `"euclidean"` or `"cosine"`.
    """
    candidates = sorted(set(candidates))
    for k in candidates:
        require_count("each candidate cluster count", k, minimum=2)
    require_choice("metric", metric, METRICS)
    x = to_feature_matrix(x).detach()
    x = x.to(devices.get_float64_device(x.device))
    dataset = ClusterDataset.from_tensor(x, None, 2, ranks, metric == "cosine")
    # As k approaches the row count, log SSE decreases steeply for any data.
    row_count = dataset.total_row_count
    max_cluster_count = min(row_count, row_count // 3 + 2)
    max_candidate = max(2, max_cluster_count - 1)
    valid_candidates = [int(k) for k in candidates if k <= max_candidate]
    if not valid_candidates:
        raise InputError(
            f"With {row_count} rows, candidates must include a cluster count from 2 to "
            f"{max_candidate}; got {candidates}"
        )
    max_cluster_count = min(max_cluster_count, valid_candidates[-1] + EXTRA_CLUSTER_COUNT)
    coreset = sample_coreset(dataset, get_coreset_size(max_cluster_count), seed)
    sse = _compute_sse_curve(coreset, max_cluster_count, seed)
    decreases = -np.diff(np.log(sse))  # decreases[k - 2] is due to the k-th cluster.
    scores = [
        float(decreases[k - 2] / decreases[k - 1 :].max(initial=MIN_LOG_DECREASE))
        for k in valid_candidates
    ]
    best_candidate = valid_candidates[scores.index(max(scores))]
    return Selection("elbow_ratio", valid_candidates, scores, best_candidate)


def _compute_sse_curve(dataset: ClusterDataset, max_cluster_count: int, seed: int) -> np.ndarray:
    """Return the SSE for k from 1 to `max_cluster_count`. Each k starts from k + 1, merged."""
    centers = seed_centers("k-means++", dataset, max_cluster_count, seed, range(1))
    sums = run_lloyd_steps(dataset, refine_centers(dataset, centers, seed, range(1), round_count=5))
    sse_values = [compute_scatter(sums, dataset.spherical).sum()]
    for _ in range(max_cluster_count - 1):
        centers = compute_centers(merge_clusters(sums, 1), dataset.spherical)
        sums = run_lloyd_steps(dataset, centers, step_count=6)
        sse_values.append(compute_scatter(sums, dataset.spherical).sum())
    sse = torch.stack(sse_values[::-1]).numpy(force=True)
    # The offset keeps each value above the rounding error, and its logarithm finite.
    return sse + sse[0] * 10 * torch.finfo(dataset.x.dtype).eps + 1e-300

"""Selection of a fuzzifier m at which the centres of Fuzzy C-Means do not collapse.

As m increases, centres coincide, until all equal the grand mean and every membership is 1/k. With
many features this happens well below the conventional m = 2.
"""

from math import inf

import torch
from torch import Tensor

from swarmfit.backends.cluster_sums import WEIGHT, compute_centers
from swarmfit.cluster.dataset import ClusterDataset
from swarmfit.cluster.fuzzy_step import FuzzyStep
from swarmfit.cluster.geometry import compute_center_distances, split_center_blocks
from swarmfit.cluster.initialization import seed_centers
from swarmfit.cluster.local_search import refine_centers
from swarmfit.cluster.solver import fit_centers
from swarmfit.compute.rng import create_generator

DEFAULT_FUZZIFIER, MIN_FUZZIFIER = 2.0, 1.005
BACKOFF_FACTOR = 0.7  # multiplies m - 1 when m collapses the centres
CHECK_COUNT, CHECK_INTERVAL = 10, 30  # A pilot fit has up to 10 checks, 30 iterations apart.


def select_fuzzifier(
    dataset: ClusterDataset, cluster_count: int, max_fuzzifier: float = DEFAULT_FUZZIFIER
) -> float:
    """Return `max_fuzzifier`, or a lower m if the centres collapse in a pilot fit on `dataset`."""
    if cluster_count == 1:
        return max_fuzzifier
    m = min(max_fuzzifier, reduce_fuzzifier(estimate_collapse_threshold(dataset)))
    if dataset.count_distinct_rows(cluster_count) < cluster_count:  # Every m collapses.
        return m
    # The result varies more between initializations on a small dataset.
    trial_indices = range(4 if dataset.total_row_count * cluster_count < 2**14 else 1)
    centers = seed_centers("k-means++", dataset, cluster_count, 0, trial_indices)
    if m == DEFAULT_FUZZIFIER:
        if not _collapses_in_pilot_fit(dataset, centers, m):
            return m
        m = reduce_fuzzifier(m)
    centers = refine_centers(dataset, centers, 0, trial_indices)
    while m > MIN_FUZZIFIER and _collapses_in_pilot_fit(dataset, centers, m):
        m = reduce_fuzzifier(m)
    return m


def reduce_fuzzifier(m: float) -> float:
    """Return the next fuzzifier to try after `m` has collapsed the centres."""
    return 1 + BACKOFF_FACTOR * (m - 1)


def _collapses_in_pilot_fit(dataset: ClusterDataset, centers: Tensor, m: float) -> bool:
    """Fit from `centers`, and check periodically, because a collapse can develop very slowly."""
    for _ in range(CHECK_COUNT):
        centers, _, iterations, _ = fit_centers(
            FuzzyStep(dataset, m), centers, CHECK_INTERVAL, 1e-8 * dataset.variance
        )
        if has_collapsed_centers(dataset, centers, max_ratio=0.3).any():
            return True
        if iterations.max() < CHECK_INTERVAL:
            break
    return False


def estimate_collapse_threshold(dataset: ClusterDataset) -> float:
    """Return the m above which the grand mean attracts all centres (Yu, Cheng and Huang, 2004).

    It is `1 / (1 - 2L)`, where L is the largest eigenvalue of the second-moment matrix of the
    centred, normalized rows. Power iteration can only underestimate L, which is conservative.
    """
    augmented_rows = dataset.points.get_augmented_rows()
    x = dataset.x - (dataset.origin + compute_centers(augmented_rows.sum(0)))
    weight_fractions = augmented_rows[:, WEIGHT, None] / augmented_rows[:, WEIGHT].sum()
    x = (x / x.norm(dim=1, keepdim=True)).nan_to_num_(0, 0, 0) * weight_fractions.sqrt()
    eigenvector = torch.as_tensor(create_generator(0, "direction").normal(size=x.shape[1])).to(x)
    for _ in range(20):
        eigenvector = (x @ (eigenvector / eigenvector.norm())) @ x
    eigenvalue = float(eigenvector.norm())
    return 1 / (1 - 2 * eigenvalue) if 0 < eigenvalue < 0.5 else inf


def has_collapsed_centers(
    dataset: ClusterDataset, centers: Tensor, max_ratio: float = 0.1
) -> Tensor:
    """Return whether each trial has a collapsed pair of centres, (trials,).

    A pair has collapsed if its distance is negligible, or at most `max_ratio` times the distance
    between the means of the two hard clusters.
    """
    lloyd_step = dataset.points.prepare_lloyd(*centers.shape[:2])
    hard_means = compute_centers(dataset.ranks.all_reduce_sum(lloyd_step.compute_sums(centers)))
    min_threshold, block_results = (1e-8 * dataset.variance) ** 0.5, []
    for block in split_center_blocks(centers):
        thresholds = (max_ratio * compute_center_distances(hard_means, block)).nan_to_num(0)
        distances = compute_center_distances(centers, block)
        block_results.append((distances <= thresholds.clamp_min(min_threshold)).flatten(1).any(1))
    return torch.stack(block_results).any(0)

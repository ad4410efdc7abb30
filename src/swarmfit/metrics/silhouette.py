"""The mean silhouette (Rousseeuw, 1987). Its cost is quadratic, so large datasets are sampled."""

from math import inf, nan

import torch
from torch import Tensor

from swarmfit.backends import select_backend
from swarmfit.backends.cluster_sums import WEIGHT
from swarmfit.backends.torch.distances import compute_float64_distances, split_row_blocks
from swarmfit.cluster.assignment import assign_labels
from swarmfit.compute.ranks import Ranks
from swarmfit.compute.rng import create_generator

MAX_SAMPLE_SIZE = 3000


def compute_silhouette(x: Tensor, centers: Tensor, seed: int, ranks: Ranks) -> Tensor:
    """Return the mean silhouette, (trials,), on one uniform sample of up to `MAX_SAMPLE_SIZE` rows.

    `x` is this rank's rows, and `centers` is (trials, clusters, features).
    """
    _, row_count = ranks.locate_shard(len(x))
    sample_size = min(row_count, MAX_SAMPLE_SIZE)
    indices = create_generator(seed, "silhouette").choice(row_count, sample_size, replace=False)
    x = ranks.gather_rows(x, torch.as_tensor(indices, device=x.device))
    row_blocks = split_row_blocks(x, x)
    distances = torch.cat(
        [compute_float64_distances(x, x[block]).sqrt().to(x.dtype) for block in row_blocks]
    ).fill_diagonal_(0)
    # The cluster sums of the distance matrix are each row's total distance to each cluster.
    origin = distances.new_zeros(len(x), dtype=torch.float64)
    points = select_backend(distances).prepare_points(distances, origin=origin)

    def score_trial(labels: Tensor) -> Tensor:
        # Renumber the clusters, since there may be more of them than sampled rows.
        nonempty_clusters, labels = labels.unique(return_inverse=True)
        cluster_count, index = len(nonempty_clusters), labels[None]
        sums = points.compute_cluster_sums(index, cluster_count)[0]
        distance_sums, sizes = sums[:, :WEIGHT], sums[:, WEIGHT]
        cohesion = distance_sums.gather(0, index)[0] / (sizes[labels] - 1)
        separation = (distance_sums / sizes.unsqueeze(1)).scatter_(0, index, inf).amin(0)
        silhouettes = (separation - cohesion) / torch.maximum(cohesion, separation)
        silhouettes.nan_to_num_(0)  # A singleton cluster has a silhouette of 0.
        return silhouettes.mean() * (1 if 1 < cluster_count < len(x) else nan)

    return torch.stack([*map(score_trial, assign_labels(x, centers))])

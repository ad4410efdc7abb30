"""Lloyd's step, reduced over all ranks, with the relocation of empty clusters."""

from itertools import chain

from torch import Tensor

from swarmfit.backends.cluster_sums import (
    SQUARE,
    WEIGHT,
    compute_centers,
    compute_scatter,
    make_placeholder_sums,
)
from swarmfit.cluster.dataset import ClusterDataset


class LloydStep:
    """A `Step` with hard assignments, for the trial and cluster counts of `initial_centers`."""

    def __init__(self, dataset: ClusterDataset, initial_centers: Tensor) -> None:
        self.dataset = dataset
        self.local_step = dataset.points.prepare_lloyd(*initial_centers.shape[:2])

    def compute_sums(self, centers: Tensor, running: Tensor) -> Tensor:
        sums = self.dataset.ranks.all_reduce_sum(self.local_step.compute_sums(centers, running))
        has_empty_cluster = running & (sums[..., WEIGHT] == 0).any(1)
        for trial in has_empty_cluster.nonzero().view(-1).tolist():
            self._relocate_empty_clusters(sums[trial], centers[trial])
        return sums

    def compute_objective(self, centers: Tensor) -> Tensor:
        points, ranks = self.dataset.points, self.dataset.ranks
        sums = ranks.all_reduce_sum(self.local_step.compute_sums(centers))
        absolute_centers = points.restore_centers(centers)
        offsets = (compute_centers(sums) - (absolute_centers - points.origin)).nan_to_num(0)
        sse = (compute_scatter(sums) + sums[..., WEIGHT] * offsets.square().sum(2)).sum(1)
        if (sse > 1e-4 * sums[..., SQUARE].sum(1)).all():
            return sse
        # The clusters are so tight that cancellation lost precision, so sum the row distances.
        labels = self.local_step.assign_labels(centers)
        return ranks.all_reduce_sum(
            points.compute_distance_sums(absolute_centers, labels)[..., 1].sum(1)
        )

    def _relocate_empty_clusters(self, sums: Tensor, centers: Tensor) -> None:
        """Move the rows farthest from their centres to one trial's empty clusters, in `sums`."""
        dataset, points = self.dataset, self.dataset.points
        empty_clusters = (sums[:, WEIGHT] == 0).nonzero().view(-1).tolist()
        (labels,), (squared_distances,), _ = points.assign_labels(
            points.restore_centers(centers)[None], labels=True, squared_distances=True
        )
        largest, indices = squared_distances.topk(min(len(empty_clusters), len(points.x)))
        local_candidates = zip(
            largest.tolist(),
            labels[indices].tolist(),
            points.get_augmented_rows(indices).cpu(),
            strict=True,
        )
        gathered = dataset.ranks.all_gather(list(local_candidates))
        candidates = sorted(chain(*gathered), key=lambda candidate: -candidate[0])
        for cluster, candidate in zip(empty_clusters, candidates, strict=False):
            squared_distance, source_cluster, augmented_row = candidate
            # If this is false, there are fewer distinct rows than clusters.
            if squared_distance > dataset.resolution:
                sums[cluster] = augmented_row
                sums[source_cluster] -= sums[cluster]
        # A cluster that is still empty keeps its centre.
        is_nonempty = sums[:, WEIGHT, None] > points.min_weight
        sums.copy_(sums.where(is_nonempty, make_placeholder_sums(centers)))

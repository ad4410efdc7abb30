"""K-Means by Lloyd's algorithm."""

import torch
from torch import Tensor

from swarmfit.backends.torch.points import TorchPoints
from swarmfit.cluster.base import Clustering
from swarmfit.cluster.dataset import ClusterDataset
from swarmfit.cluster.lloyd import LloydStep
from swarmfit.cluster.solver import UNMONITORED, FitResult, Monitor, fit_centers
from swarmfit.compute.thread_pool import split_range

MAX_LABEL_COUNT = 2**22  # trials × rows; above this, groups of trials run sequentially


class KMeans(Clustering):
    """Minimizes the sum of squared distances from rows to their nearest centre.

    A trial also stops when no label changes. An empty cluster is relocated to the row that is
    farthest from its assigned centre. See `Clustering` for the arguments and attributes.
    """

    def _fit_dataset(self, dataset: ClusterDataset, monitor: Monitor) -> FitResult:
        initial_centers, min_shift = self._initialize_centers(dataset), self._get_min_shift(dataset)

        def fit_trials(centers: Tensor) -> FitResult:
            step = LloydStep(dataset, centers)
            return fit_centers(step, centers, self.max_iter, min_shift, monitor)

        group_count = 1 + self.n_trials * dataset.total_row_count // MAX_LABEL_COUNT
        if group_count == 1 or monitor != UNMONITORED:
            result = fit_trials(initial_centers)
        else:
            groups = split_range(len(initial_centers), group_count)
            group_results = [fit_trials(initial_centers[group]) for group in groups]
            centers, objective, iterations, _ = zip(*group_results, strict=True)
            result = FitResult(torch.cat(centers), torch.cat(objective), torch.cat(iterations))
        negligible_sse = 1e-10 * dataset.variance * dataset.feature_count * dataset.total_row_count
        if min(result.objective.tolist()) <= negligible_sse:
            self._warn_if_too_few_distinct_rows(dataset)
        return result

    def _compute_statistics(self, points: TorchPoints, centers: Tensor) -> tuple[Tensor, Tensor]:
        restored = points.restore_centers(centers)
        labels, _, errors = points.assign_labels(restored, labels=True, squared_distances=True)
        return points.compute_cluster_sums(labels, centers.shape[1]), errors

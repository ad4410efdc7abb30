"""The Fuzzy C-Means step, reduced over all ranks."""

from torch import Tensor

from swarmfit.cluster.dataset import ClusterDataset


class FuzzyStep:
    """A `Step` in which rows are summed with the weights `u**m`, where u is the membership."""

    def __init__(self, dataset: ClusterDataset, m: float) -> None:
        self.dataset, self.local_step = dataset, dataset.points.prepare_fuzzy(m)

    def compute_sums(self, centers: Tensor, running: Tensor) -> Tensor:
        return self.dataset.ranks.all_reduce_sum(self.local_step.compute_sums(centers, running))

    def compute_objective(self, centers: Tensor) -> Tensor:
        """Return the sum of `u**m` times the squared distance, (trials,)."""
        _, totals = self.local_step.compute_statistics(centers)
        return self.dataset.ranks.all_reduce_sum(totals[:, 0])

    def compute_totals(self, centers: Tensor) -> Tensor:
        """Return the objective, and the sums of `u**2` and of `-u ln u`, (trials, 3)."""
        _, totals = self.local_step.compute_statistics(centers, with_scores=True)
        return self.dataset.ranks.all_reduce_sum(totals)

"""K-Means initialized from the best particle of a swarm (Pednekar).

A particle is one flattened set of centres. Its fitness is evaluated on a coreset of the rows.
"""

from typing import Any, Self

import torch
from torch import Tensor

from swarmfit.backends.cluster_sums import normalize_rows
from swarmfit.cluster.coreset import sample_coreset
from swarmfit.cluster.dataset import ClusterDataset
from swarmfit.cluster.geometry import split_center_blocks
from swarmfit.cluster.initialization import seed_centers
from swarmfit.cluster.kmeans import KMeans
from swarmfit.cluster.local_search import run_local_search_round
from swarmfit.cluster.validation import TensorLike
from swarmfit.errors import require_count
from swarmfit.swarm import Rule, Swarm
from swarmfit.swarm.loop import run_iterations

FITNESS_TOLERANCE = 2e-4  # the relative difference up to which two fitness values are equal
MAX_STALL_COUNT = 2  # the number of consecutive stalled iterations at which a swarm stops


class PSOKMeans(KMeans):
    """K-Means whose initial centres are optimized by a swarm. `plain` creates the paper's variant.

    See `Clustering` for the other arguments and attributes. `init` initializes the particles, or
    only the first particle if it is an array. `iterations` counts only the final Lloyd iterations.

    Args:
        particles: The number of particles in each trial's swarm.
        swarm_iterations: The maximum number of fitness evaluations per particle. With `refine`, a
            swarm stops early once its personal bests are equal and no longer improve.
        rule: The parameters of the velocity update. The default has the stable coefficients.
        refine: Whether each particle also runs a split-and-merge local search, and has the centres
            of each attractor matched to its centres before the velocity update.
        velocity: Whether to apply the velocity update. Without it, particles are independent.
        sample_rows: The approximate size of the coreset, but at least 16 rows per cluster. The
            default increases with the numbers of clusters and features.
    """

    def __init__(
        self,
        n_clusters: int = 8,
        n_trials: int = 1,
        init: str | TensorLike = "k-means++",
        max_iter: int = 300,
        tol: float = 1e-5,
        seed: int = 0,
        first_trial: int = 0,
        *,
        metric: str = "euclidean",
        particles: int = 3,
        swarm_iterations: int = 12,
        rule: Rule | None = None,
        refine: bool = True,
        velocity: bool = True,
        sample_rows: int | None = None,
    ) -> None:
        super().__init__(
            n_clusters, n_trials, init, max_iter, tol, seed, first_trial, metric=metric
        )
        require_count("particles", particles)
        require_count("swarm_iterations", swarm_iterations)
        if sample_rows is not None:
            require_count("sample_rows", sample_rows)
        self.particles, self.swarm_iterations = particles, swarm_iterations
        self.rule, self.refine, self.velocity = rule or Rule(), refine, velocity
        self.sample_rows = sample_rows

    @classmethod
    def plain(cls, n_clusters: int = 8, **overrides: Any) -> Self:
        """Create Pednekar's variant: 100 particles of random rows, c1 = c2 = 2, no local search."""
        defaults: dict[str, Any] = {
            "init": "random",
            "particles": 100,
            "swarm_iterations": 50,
            "rule": Rule(cognitive=2, social=2),
            "refine": False,
            "sample_rows": 1000,
        }
        return cls(n_clusters, **defaults | overrides)

    def _initialize_centers(self, dataset: ClusterDataset) -> Tensor:
        coreset = sample_coreset(dataset, self._get_sample_size(dataset), self.seed)
        trials = self._trial_indices
        particle_indices = range(trials.start * self.particles, trials.stop * self.particles)
        method = self.init if isinstance(self.init, str) else "k-means++"
        position = seed_centers(method, coreset, self.n_clusters, self.seed, particle_indices)
        position = position.reshape(self.n_trials, self.particles, -1)
        if not isinstance(self.init, str):
            position[:, 0] = super()._initialize_centers(coreset).flatten(1)

        swarm = self._create_swarm(position)
        self._run_swarm(swarm, coreset, particle_indices)
        centers = swarm.get_best()[0].view(self.n_trials, self.n_clusters, dataset.feature_count)
        return normalize_rows(centers) if dataset.spherical else centers

    def _get_sample_size(self, dataset: ClusterDataset) -> int:
        """Return the size of the coreset on which the fitness is evaluated."""
        size = self.sample_rows or max(2048, self.n_clusters * min(32 * dataset.feature_count, 512))
        if self.sample_rows is None and dataset.total_row_count < 2 * size:
            size = dataset.total_row_count  # The speedup would not justify the sampling error.
        return max(size, 16 * self.n_clusters)

    def _create_swarm(self, position: Tensor) -> Swarm:
        options: dict[str, Any] = {"seed": self.seed, "first_trial": self.first_trial}
        if not self.velocity:
            return _StationarySwarm(position, self.rule, **options)
        if self.refine:
            return _CenterMatchingSwarm(self.n_clusters, position, self.rule, **options)
        return Swarm(position, self.rule, **options)

    def _run_swarm(self, swarm: Swarm, coreset: ClusterDataset, particle_indices: range) -> None:
        """Run up to `swarm_iterations` iterations. A stalled trial's bests no longer change."""
        centers = swarm.position.view(len(particle_indices), self.n_clusters, -1)
        stall_count = centers.new_zeros(self.n_trials, 1)

        def compute_fitness(_: Tensor) -> Tensor:
            if self.refine:
                progress = swarm.iteration / self.swarm_iterations
                sse = run_local_search_round(
                    coreset, centers, progress, self.seed, particle_indices
                )
            elif coreset.spherical:
                sse = coreset.points.assign_labels(normalize_rows(centers)).errors
            else:
                sse = coreset.points.assign_labels(coreset.points.restore_centers(centers)).errors
            fitness = (sse.clamp_min(0).sqrt() / coreset.total_row_count).view(self.n_trials, -1)
            return fitness.where(stall_count < MAX_STALL_COUNT, torch.inf)

        swarm.tell(compute_fitness(swarm.position))
        for _ in range(1, self.swarm_iterations):
            previous_best_loss = swarm.best_loss.amin(1, keepdim=True)
            run_iterations(swarm, compute_fitness, 1)
            if self.refine:
                min_loss, max_loss = swarm.best_loss.aminmax(dim=1, keepdim=True)
                threshold = min_loss * (1 + FITNESS_TOLERANCE)
                is_stalled = max_loss.maximum(previous_best_loss) <= threshold
                stall_count = (stall_count + 1) * is_stalled
                if stall_count.min() >= MAX_STALL_COUNT:
                    return


class _StationarySwarm(Swarm):
    """A swarm without a velocity update, whose particles change only by local search."""

    def move(self) -> None:
        self.iteration += 1


class _CenterMatchingSwarm(Swarm):
    """Moves each centre towards an attractor's nearest centre, since cluster order is arbitrary."""

    def __init__(self, cluster_count: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.cluster_count = cluster_count

    def move(self) -> None:
        self.move_towards(
            self._match_centers(self.best_position), self._match_centers(self.attractor())
        )
        self.iteration += 1

    def _match_centers(self, attractor: Tensor) -> Tensor:
        """Return the centre of `attractor` that is nearest to each centre of `position`."""
        shape = self.cluster_count, -1
        centers = self.position.unflatten(2, shape)
        attractor_centers = attractor.expand_as(self.position).unflatten(2, shape)
        nearest_indices = [
            torch.cdist(centers[:, :, block], attractor_centers).argmin(3)
            for block in split_center_blocks(centers.flatten(0, 1))
        ]
        indices = torch.cat(nearest_indices, 2).unsqueeze(3)
        return attractor_centers.take_along_dim(indices, 2).flatten(2)

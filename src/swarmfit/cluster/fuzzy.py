"""Fuzzy C-Means."""

import warnings
from functools import partial
from math import floor

import torch
from torch import Tensor

from swarmfit.backends.torch.points import TorchPoints
from swarmfit.backends.torch.steps import compute_memberships
from swarmfit.cluster.base import Clustering
from swarmfit.cluster.dataset import ClusterDataset
from swarmfit.cluster.fuzzifier import (
    DEFAULT_FUZZIFIER,
    has_collapsed_centers,
    reduce_fuzzifier,
    select_fuzzifier,
)
from swarmfit.cluster.fuzzy_step import FuzzyStep
from swarmfit.cluster.initialization import seed_centers_from_memberships
from swarmfit.cluster.local_search import refine_centers
from swarmfit.cluster.solver import FitResult, Monitor, fit_centers
from swarmfit.cluster.validation import TensorLike
from swarmfit.errors import SwarmfitWarning, require_number

# Centres that are initialized near the grand mean can take this many iterations to separate.
MIN_ITERATIONS_FOR_COLLAPSE_CHECK = 100


class FuzzyCMeans(Clustering):
    """Minimizes the sum of `u**m` times the squared distance, over memberships `u` and centres.

    See `Clustering` for the other arguments and attributes. The default `tol` is lower than that of
    K-Means, because the centres converge only asymptotically. `init="random"` draws memberships
    instead of rows, as is conventional.

    Args:
        m: The fuzzifier, above 1. `"auto"` selects 2, or a lower value if 2 collapses the centres.

    Attributes:
        fuzzifier: The m that the fit used, a scalar.
    """

    fuzzifier: Tensor

    def __init__(
        self,
        n_clusters: int = 8,
        n_trials: int = 1,
        init: str | TensorLike = "k-means++",
        max_iter: int = 300,
        tol: float = 1e-9,
        seed: int = 0,
        first_trial: int = 0,
        m: float | str = "auto",
        *,
        metric: str = "euclidean",
    ) -> None:
        super().__init__(
            n_clusters, n_trials, init, max_iter, tol, seed, first_trial, metric=metric
        )
        require_number("m", m, above=1, auto=True)
        self.m = m
        self.register_buffer("fuzzifier", torch.tensor(torch.nan))

    def memberships(self, x: TensorLike, trial: int | None = None) -> Tensor:
        """Return the memberships in `trial` or `best_trial`, (rows, clusters). Rows sum to 1."""
        function = partial(compute_memberships, m=float(self.fuzzifier))
        return self._map_squared_distances(function, x, trial)

    def _fit_dataset(self, dataset: ClusterDataset, monitor: Monitor) -> FitResult:
        centers = self._initialize_centers(dataset)
        if self.m == "auto":
            coreset = self._sample_coreset(dataset)
            m = select_fuzzifier(coreset, self.n_clusters)
            if m < DEFAULT_FUZZIFIER and isinstance(self.init, str):
                # In such data, two centres initialized in one cluster collapse at almost any m.
                centers = refine_centers(coreset, centers, self.seed, self._trial_indices)
        else:
            m = float(self.m)
        result = fit_centers(
            FuzzyStep(dataset, m), centers, self.max_iter, self._get_min_shift(dataset), monitor
        )
        self.fuzzifier = result.objective.new_tensor(m)

        best_trial = int(result.objective.argmin())
        has_converged = int(result.iterations[best_trial]) < self.max_iter
        should_check = has_converged or self.max_iter >= MIN_ITERATIONS_FOR_COLLAPSE_CHECK
        if should_check and has_collapsed_centers(dataset, result.centers[best_trial, None]).item():
            self._warn_about_collapse(dataset, m)
        return result

    def _compute_statistics(self, points: TorchPoints, centers: Tensor) -> tuple[Tensor, Tensor]:
        sums, totals = points.prepare_fuzzy(float(self.fuzzifier)).compute_statistics(centers)
        return sums, totals[:, 0]

    def _convert_extra_buffers(self, dtype: torch.dtype, device: torch.device) -> None:
        self.fuzzifier = self.fuzzifier.to(dtype).to(device)

    def _initialize_centers(self, dataset: ClusterDataset) -> Tensor:
        if isinstance(self.init, str) and self.init == "random":
            # Centres initialized at two identical rows would never separate.
            return seed_centers_from_memberships(
                self._sample_coreset(dataset), self.n_clusters, self.seed, self._trial_indices
            )
        return super()._initialize_centers(dataset)

    def _warn_about_collapse(self, dataset: ClusterDataset, m: float) -> None:
        if not self._warn_if_too_few_distinct_rows(dataset):
            max_fuzzifier = min(DEFAULT_FUZZIFIER, reduce_fuzzifier(m))
            coreset = self._sample_coreset(dataset)
            suggested_m = select_fuzzifier(coreset, self.n_clusters, max_fuzzifier)
            message = (
                f"With m={m:g} centres collapsed onto each other, so their clusters are "
                f"degenerate. Use m={max(1.001, floor(suggested_m * 1000) / 1000):g}"
            )
            warnings.warn(message, SwarmfitWarning, stacklevel=4)

"""Updating centres from blocks of rows: one running mean for each cluster, or exact passes."""

from collections.abc import Callable
from dataclasses import dataclass
from math import isfinite
from typing import Any

import torch
from torch import Tensor

from swarmfit.backends import select_backend
from swarmfit.backends.cluster_sums import (
    WEIGHT,
    augment_rows,
    compute_centers,
    compute_scatter,
    make_placeholder_sums,
)
from swarmfit.backends.torch.points import TorchPoints
from swarmfit.cluster.dataset import ClusterDataset, drop_zero_weight_rows, project_to_sphere
from swarmfit.cluster.initialization import draw_uniforms
from swarmfit.cluster.local_search import merge_clusters
from swarmfit.cluster.streams import Block, RowStream
from swarmfit.cluster.validation import is_all_finite, require_finite
from swarmfit.compute.ranks import SINGLE_PROCESS
from swarmfit.errors import InputError

# A block has new clusters if its error per unit of weight exceeds the earlier by this factor.
DRIFT_RATIO = 2

type StatisticsFunction = Callable[[TorchPoints, Tensor], tuple[Tensor, Tensor]]
"""Maps points and centres, relative to their origin, to cluster sums and each trial's objective."""


def prepare_block(block: Block, origin: Tensor, spherical: bool) -> TorchPoints:
    """Return the rows of positive weight, normalized if `spherical`."""
    x, weight = block
    if x.shape[1] != len(origin):
        raise InputError(
            f"x has {x.shape[1]} features; expected {len(origin)}, like the fitted centres"
        )
    if weight is not None:
        x, weight = drop_zero_weight_rows(x, weight, SINGLE_PROCESS)
    x = project_to_sphere(x, SINGLE_PROCESS) if spherical else x
    return select_backend(x).prepare_points(x, weight, origin)


def _compute_finite_statistics(
    compute_statistics: StatisticsFunction, points: TorchPoints, centers: Tensor
) -> tuple[Tensor, Tensor]:
    sums, errors = compute_statistics(points, centers)
    if points.x.dtype == torch.float32 and not 1e-24 < float(errors.sum()) < torch.inf:
        # The squared distances may have underflowed or overflowed.
        points = select_backend(points.x).prepare_points(
            points.x.double(), points.weight, points.origin
        )
        sums, errors = compute_statistics(points, centers)
    if not isfinite(errors.sum() + sums[..., -1].sum()):
        require_finite("x", is_all_finite(points.x))
        raise InputError("x contains values too large to square in float64; scale x down")
    return sums, errors


@dataclass
class OnlineState:
    """Each trial's running means.

    Attributes:
        centers: (trials, clusters, features), in float64 and relative to the points' origin.
        weights: The weight of earlier rows in each centre, (trials, clusters).
        errors: The sum of squared errors that the blocks have added, (trials,).
    """

    centers: Tensor
    weights: Tensor
    errors: Tensor

    def add_block(
        self,
        points: TorchPoints,
        compute_statistics: StatisticsFunction,
        spherical: bool,
        seed: int,
        trials: range,
    ) -> None:
        """Move the centres to the means of their earlier rows and of their rows in `points`."""
        sums, errors = _compute_finite_statistics(compute_statistics, points, self.centers)
        # Earlier rows were assigned to worse centres. Discounting them by half of the new weight
        # makes each block's influence proportional to its position in the stream.
        weights, new_weights = self.weights, sums[..., WEIGHT]
        has_drifted = errors * weights.sum(1) > DRIFT_RATIO * self.errors * new_weights.sum(1)
        discounted = weights * (weights / (weights + new_weights)).nan_to_num(0).sqrt()
        earlier_sums = augment_rows(self.centers, 0) * discounted.clamp_min(2.0**-200)[..., None]
        sums += earlier_sums
        for index in has_drifted.nonzero()[:, 0].tolist():
            uniforms = draw_uniforms(seed, "drift", trials[index : index + 1], sums.shape[1], 2)
            sums[index] = _add_new_clusters(
                points, earlier_sums[index], uniforms, compute_statistics
            )
        self.centers, self.weights = compute_centers(sums, spherical), sums[..., WEIGHT].clone()
        self.errors = self.errors + compute_scatter(sums, spherical).sum(1)


def _add_new_clusters(
    points: TorchPoints, earlier_sums: Tensor, uniforms: Tensor, compute: StatisticsFunction
) -> Tensor:
    """Give a block as many new centres as there are, and merge the cheapest pairs of all."""
    new_centers = points.x[points.seed_centers(uniforms, True)] - points.origin
    centers = torch.cat([compute_centers(earlier_sums)[None], new_centers], 1)
    sums = compute(points, centers)[0]
    sums += torch.cat([earlier_sums[None], make_placeholder_sums(new_centers)], 1)
    return merge_clusters(sums, len(earlier_sums))[0]


@dataclass
class StreamStep:
    """A `Step` that reads all of `stream`. `dataset` is a sample of it, with the origin to use."""

    dataset: ClusterDataset
    stream: RowStream
    compute_statistics: StatisticsFunction

    @property
    def local_step(self) -> Any:
        return self

    def run_to_convergence(self, _: object) -> None:
        """Leave every iteration to `fit_centers`."""

    def compute_sums(self, centers: Tensor, running: Tensor) -> Tensor:
        """Return the sums, in which an empty cluster keeps its centre."""
        return self._run_pass(centers)[0] + make_placeholder_sums(centers)

    def compute_objective(self, centers: Tensor) -> Tensor:
        return self._run_pass(centers)[1]

    def _run_pass(self, centers: Tensor) -> tuple[Tensor, Tensor]:
        dataset, sums, errors = self.dataset, centers.new_zeros(()), centers.new_zeros(())
        for block in self.stream:
            points = prepare_block(block, dataset.origin, dataset.spherical)
            if len(points.x):
                statistics = _compute_finite_statistics(self.compute_statistics, points, centers)
                sums, errors = sums + statistics[0], errors + statistics[1]
        if not sums.dim():
            raise InputError(
                "x yielded no rows when it was read again. For a single pass, pass iter(x)"
            )
        return sums, errors

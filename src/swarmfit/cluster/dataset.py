"""The validated rows and global statistics that every clustering algorithm operates on."""

from dataclasses import dataclass

import torch
from torch import Tensor

from swarmfit.backends import select_backend
from swarmfit.backends.cluster_sums import normalize_rows
from swarmfit.backends.torch.distances import split_row_blocks
from swarmfit.backends.torch.points import TorchPoints
from swarmfit.cluster.validation import is_all_finite, require_finite
from swarmfit.compute.ranks import SINGLE_PROCESS, Ranks
from swarmfit.compute.rng import create_generator
from swarmfit.errors import InputError

REFERENCE_ROW_COUNT = 7  # the number of evenly spaced rows whose median is the origin
MIN_RELATIVE_WEIGHT = 1e-14  # A smaller fraction of the total weight may be only rounding error.


@dataclass(frozen=True)
class ClusterDataset:
    """This rank's rows of positive weight, with statistics over all ranks.

    During a fit, centres are in float64 and relative to `origin`.
    """

    points: TorchPoints  # Its weights are normalized to a mean of 1 over all ranks.
    spherical: bool  # whether rows and centres have unit norm; the origin is then 0
    variance: float  # the mean over features
    mean_weight: float  # the mean of the weights before normalization
    row_offset: int  # the global index of this rank's first row
    total_row_count: int  # over all ranks
    ranks: Ranks

    @classmethod
    def from_tensor(
        cls,
        x: Tensor,
        weight: Tensor | None,
        cluster_count: int,
        ranks: Ranks = SINGLE_PROCESS,
        spherical: bool = False,
    ) -> ClusterDataset:
        """Validate and prepare this rank's rows. All ranks raise the same `InputError`.

        Args:
            x: The rows, (rows, features), in float32 or float64.
            weight: Their weights, (rows,), or `None` if all are 1. Rows of weight 0 are dropped.
            cluster_count: The number of clusters, which is the minimum total row count.
            spherical: Whether to normalize the rows, for the cosine metric.
        """
        if weight is not None:
            x, weight = drop_zero_weight_rows(x, weight, ranks)
        row_offset, row_count = ranks.locate_shard(len(x))
        if row_count < cluster_count:
            description = "rows" if weight is None else "rows of positive weight"
            raise InputError(
                f"n_clusters={cluster_count} is more than the {row_count} {description}; "
                "lower n_clusters"
            )
        mean_weight = (
            1.0 if weight is None else float(ranks.all_reduce_sum(weight.sum())) / row_count
        )
        weight = None if weight is None else weight / mean_weight
        if spherical:
            x, origin = project_to_sphere(x, ranks), x.new_zeros(x.shape[1], dtype=torch.float64)
        else:
            # A median is robust to outliers, and subtracting it from integers is exact.
            stride = -(-row_count // REFERENCE_ROW_COUNT)
            reference_rows = ranks.gather_rows(
                x, torch.arange(0, row_count, stride, device=x.device)
            )
            origin = reference_rows.sort(0).values[len(reference_rows) // 2].double()

        min_weight = row_count * MIN_RELATIVE_WEIGHT
        points = select_backend(x).prepare_points(x, weight, origin, min_weight)
        variance = _compute_mean_variance(points, ranks)
        if not variance < 1e200:
            require_finite("x", all(ranks.all_gather(is_all_finite(x))))
            raise InputError("x contains values too large to square in float64; scale x down")
        if not 1e-24 < variance < 1e24 / row_count:  # Squares would exceed the range of float32.
            points = select_backend(x).prepare_points(x.double(), weight, origin, min_weight)
        return cls(points, spherical, variance, mean_weight, row_offset, row_count, ranks)

    @property
    def x(self) -> Tensor:
        return self.points.x

    @property
    def origin(self) -> Tensor:
        return self.points.origin

    @property
    def feature_count(self) -> int:
        return self.points.x.shape[1]

    @property
    def resolution(self) -> float:
        """The largest squared distance that the rounding error of a mean can explain."""
        return self.variance * self.feature_count * 1e-28

    def rescale_objective(self, objective: Tensor) -> Tensor:
        """Undo the weight normalization. If `spherical`, also halve: 1 - cos = distance² / 2."""
        return objective * (self.mean_weight / (2 if self.spherical else 1))

    def count_distinct_rows(self, max_count: int) -> int:
        """Return the number of distinct rows over all ranks, capped at `max_count`.

        Rows are compared by their projections onto one random direction.
        """
        direction = torch.as_tensor(create_generator(0, "distinct").normal(size=self.feature_count))
        direction = direction.to(self.x.device)
        distinct_projections: set[float] = set()
        for block in split_row_blocks(self.x, direction[None]):
            projections = ((self.x[block] - self.origin) * direction).sum(1)
            distinct_projections.update(projections.unique()[:max_count].tolist())
            if len(distinct_projections) >= max_count:
                break
        return min(max_count, len(set().union(*self.ranks.all_gather(distinct_projections))))


def _compute_mean_variance(points: TorchPoints, ranks: Ranks) -> float:
    """Return the weighted variance over all ranks, averaged over the features."""
    totals = ranks.all_reduce_sum(points.compute_cluster_sums()).tolist()[0][0]
    *feature_sums, total_weight, sum_of_squares = totals
    scatter = abs(sum_of_squares - sum(value * value for value in feature_sums) / total_weight)
    return scatter / total_weight / len(feature_sums)


def drop_zero_weight_rows(x: Tensor, weight: Tensor, ranks: Ranks) -> tuple[Tensor, Tensor]:
    is_valid = weight.shape == x.shape[:1] and is_all_finite(weight) and not (weight < 0).any()
    if not all(ranks.all_gather(is_valid)):
        raise InputError(
            f"sample_weight must contain one finite number >= 0 for each of the {len(x)} rows"
        )
    require_finite("x", all(ranks.all_gather(is_all_finite(x))))
    is_positive, weight = weight > 0, weight.double()
    return (x, weight) if is_positive.all() else (x[is_positive], weight[is_positive])


def project_to_sphere(x: Tensor, ranks: Ranks) -> Tensor:
    normalized = torch.empty_like(x)
    for block in split_row_blocks(x, x.new_empty(1, 1)):
        normalized[block] = normalize_rows(x[block])
    if zero_row_count := sum(ranks.all_gather(int((normalized.norm(dim=1) == 0).sum()))):
        raise InputError(
            f"metric=cosine requires nonzero rows; got {zero_row_count} all-zero rows. Drop them"
        )
    return normalized

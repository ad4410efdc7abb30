"""Single passes over a table that is being clustered."""

from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

import torch
from torch import Tensor

from swarmfit.backends.cluster_sums import augment_rows
from swarmfit.backends.interface import Assignment
from swarmfit.backends.torch.distances import (
    MAX_FLOAT32_CLUSTERS,
    compute_float32_distances,
    compute_float64_distances,
)
from swarmfit.backends.torch.fixed_point import sum_by_label
from swarmfit.backends.torch.graphs import capture_graph
from swarmfit.backends.torch.steps import TorchFuzzyStep, TorchLloydStep
from swarmfit.compute.devices import compute_median
from swarmfit.compute.thread_pool import split_into_blocks

REFERENCE_ROW_COUNT = 255

_NO_ORIGIN = torch.empty(0, dtype=torch.float64, device="cpu")


class TorchPoints:
    """This rank's rows. Centres are (trials, clusters, features), in the units of `x`.

    Args:
        x: The rows, (rows, features), in float32 or float64.
        weight: Their float64 weights, (rows,), or `None` if all are 1.
        origin: The float64 origin of cluster sums, (features,). Only sums require it.
        min_weight: The total weight at or below which a cluster may be treated as empty.
    """

    def __init__(
        self, x: Tensor, weight: Tensor | None, origin: Tensor | None, min_weight: float
    ) -> None:
        self.x, self.weight, self.min_weight = x.contiguous(), weight, min_weight
        self.origin = _NO_ORIGIN if origin is None else origin

    def create_execution_scope(self) -> AbstractContextManager[None]:
        """Return the context in which to run a whole fit."""
        return nullcontext()

    def prepare_lloyd(self, trial_count: int, cluster_count: int) -> TorchLloydStep:
        """Return the step of Lloyd's algorithm, which may keep state for each trial."""
        return TorchLloydStep(self)

    def prepare_fuzzy(self, m: float) -> TorchFuzzyStep:
        """Return the step of Fuzzy C-Means with the fuzzifier `m`."""
        return TorchFuzzyStep(self, m)

    def compute_squared_distances(self, centers: Tensor, rows: slice = slice(None)) -> Tensor:
        """Return the squared distances of `x[rows]`, (trials, clusters, rows), with gradients."""
        x = self.x[rows]
        if x.dtype == torch.float64 or centers.shape[1] > MAX_FLOAT32_CLUSTERS:
            return compute_float64_distances(x, centers)
        return compute_float32_distances(x, centers.float(), self.median_row)

    def assign_labels(
        self, centers: Tensor, *, labels: bool = False, squared_distances: bool = False
    ) -> Assignment:
        """Assign each row to its nearest centre. The flags select the optional results."""
        nearest = self.find_nearest_centers(centers)
        squares = self.compute_assigned_distances(centers, nearest)
        weighted = squares if self.weight is None else squares * self.weight
        return Assignment(nearest, squares, weighted.sum(1, dtype=torch.float64))

    def find_nearest_centers(self, centers: Tensor) -> Tensor:
        """Return the index of each row's nearest centre, (trials, rows)."""
        parts = [
            self.compute_squared_distances(centers, rows).min(1).indices
            for rows in self.split_rows(centers)
        ]
        return torch.cat(parts, 1)

    def compute_assigned_distances(self, centers: Tensor, labels: Tensor) -> Tensor:
        """Return each row's squared distance from the centre that `labels` gives it.

        It is computed from differences, so a tight cluster loses no precision.
        """
        centers, index = centers.to(self.x.dtype), labels.long().unsqueeze(2)
        parts = [
            (self.x[rows] - centers.take_along_dim(index[:, rows], 1)).square().sum(2)
            for rows in self.split_rows(centers)
        ]
        return torch.cat(parts, 1)

    def compute_cluster_sums(self, labels: Tensor | None = None, cluster_count: int = 1) -> Tensor:
        """Return the sums of the clusters `labels`, (trials, clusters, features + 2).

        Without `labels`, all rows form one cluster of one trial.
        """
        column_count = self.x.shape[1] + 2
        sums = self.origin.new_zeros(
            1 if labels is None else len(labels), cluster_count, column_count
        )
        for rows in split_into_blocks(len(self.x), 32 * column_count, self.x.device):
            augmented = self.get_augmented_rows(rows)
            if labels is None:
                sums += augmented.sum(0)
            else:
                sums += sum_by_label(augmented[None], labels[:, rows], cluster_count)
        return sums

    def compute_distance_sums(self, centers: Tensor, labels: Tensor) -> Tensor:
        """Return each cluster's weighted sums of distances and squares, (trials, clusters, 2)."""
        squares = self.compute_assigned_distances(centers, labels).double()
        values = self.apply_weights(torch.stack([squares.sqrt(), squares], 2))
        return sum_by_label(values, labels, centers.shape[1])

    def seed_centers(self, uniforms: Tensor, by_distance: bool) -> Tensor:
        """Return the indices of the rows that become initial centres, (sets, clusters).

        Args:
            uniforms: CPU numbers in [0, 1), (sets, clusters, candidates).
            by_distance: Whether to use greedy k-means++, or else to draw distinct rows in
                proportion to their weights, with one candidate.
        """
        groups = split_into_blocks(
            len(uniforms), 8 * uniforms.shape[2] * len(self.x), self.x.device
        )
        return torch.cat([self._seed_group(uniforms[group], by_distance) for group in groups])

    def get_augmented_rows(self, rows: slice | Tensor = slice(None)) -> Tensor:
        """Return `augment_rows` of `x[rows]`, each times its weight."""
        return self.apply_weights(augment_rows(self.x[rows], self.origin), rows)

    def apply_weights(self, values: Tensor, rows: slice | Tensor = slice(None)) -> Tensor:
        """Multiply `values`, (..., rows, columns), by the weights of `x[rows]`."""
        return values if self.weight is None else values * self.weight[rows, None]

    def restore_centers(self, centers: Tensor) -> Tensor:
        """Convert centres that are relative to `origin` to the units and dtype of `x`."""
        return (centers + self.origin).to(self.x.dtype)

    def split_rows(self, centers: Tensor) -> list[slice]:
        """Return blocks of rows whose distances and residuals fit in working memory."""
        trial_count, cluster_count, feature_count = centers.shape
        row_bytes = 8 * trial_count * (cluster_count + feature_count)
        return split_into_blocks(len(self.x), row_bytes, self.x.device)

    @cached_property
    def median_row(self) -> Tensor:
        """A point within the data, about which matrix products lose the least precision."""
        if not len(self.x):
            return self.x.new_zeros(self.x.shape[1])
        return compute_median(self.x.detach()[:: -(-len(self.x) // REFERENCE_ROW_COUNT)])

    def _seed_group(self, uniforms: Tensor, by_distance: bool) -> Tensor:
        (set_count, cluster_count, _), x = uniforms.shape, self.x
        weight = x.new_ones(len(x), dtype=torch.float64) if self.weight is None else self.weight
        sampling_weights = weight.repeat(set_count, 1)
        set_indices = torch.arange(set_count).to(x.device, non_blocking=True)
        selected, result = (
            torch.empty_like(set_indices),
            set_indices.new_empty(set_count, cluster_count),
        )

        def select_row(candidate_uniforms: Tensor, is_first: bool = False) -> None:
            candidates = _draw_rows(sampling_weights, candidate_uniforms.to(x.device))
            if by_distance:
                centers = x[candidates]
                parts = [
                    self.compute_squared_distances(centers, rows)
                    for rows in self.split_rows(centers)
                ]
                costs = torch.cat(parts, 2) * weight
                costs = costs if is_first else costs.minimum(sampling_weights.unsqueeze(1))
            else:
                costs = sampling_weights.scatter(1, candidates, 0).unsqueeze(1)
            best = costs.sum(2).argmin(1)
            sampling_weights.copy_(costs[set_indices, best])
            selected.copy_(candidates[set_indices, best])

        select_row(uniforms[:, 0, :1], is_first=True)
        result[:, 0] = selected
        select_next_row = capture_graph(select_row, x.device)
        for cluster in range(1, cluster_count):
            select_next_row(uniforms[:, cluster].contiguous())
            result[:, cluster] = selected
        return result


def _draw_rows(sampling_weights: Tensor, uniforms: Tensor) -> Tensor:
    """Draw a row in proportion to `sampling_weights`, (sets, rows), for each of `uniforms`."""
    # On a GPU, only a cumulative sum of integers is deterministic.
    fractions = (sampling_weights / sampling_weights.sum(1, keepdim=True)).nan_to_num(0)
    cumulative = (fractions * 2**52).long().cumsum(1)
    indices = torch.searchsorted(cumulative, (uniforms * cumulative[:, -1:]).long(), right=True)
    return indices.clamp_max(sampling_weights.shape[1] - 1)

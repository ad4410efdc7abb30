"""The clustering interface on the Triton kernels."""

from functools import cached_property, reduce

import torch
from torch import Tensor

from swarmfit.backends.torch import TorchBackend
from swarmfit.backends.torch.distances import split_row_blocks
from swarmfit.backends.torch.points import TorchPoints
from swarmfit.backends.torch.steps import TorchFuzzyStep, TorchLloydStep
from swarmfit.backends.triton import cluster_sums, distances
from swarmfit.backends.triton.assignment import AssignmentBuffers, assign_rows, get_label_mask
from swarmfit.backends.triton.cases import run_points_case
from swarmfit.backends.triton.fuzzy import compute_fuzzy_sums
from swarmfit.backends.triton.packing import (
    CENTER_LOW_PART,
    ROW_LOW_PART,
    PackedVectors,
    pack_vectors,
)
from swarmfit.backends.triton.verification import is_verified


class TritonPoints(TorchPoints):
    """`TorchPoints` whose operations launch Triton kernels, once those are verified."""

    def __init__(
        self,
        backend: TorchBackend,
        x: Tensor,
        weight: Tensor | None,
        origin: Tensor | None,
        min_weight: float,
    ) -> None:
        super().__init__(x, weight, origin, min_weight)
        self.backend = backend
        self.table = cluster_sums.Table(
            self.x, None if weight is None else weight.contiguous(), self.origin
        )

    def supports_operation(self, operation: str) -> bool:
        """Return whether the kernels of an operation of `run_points_case` work on this table."""
        parameters = operation, self.x.dtype, self.x.shape[1], self.weight is not None
        return is_verified(self.backend, run_points_case, self.x.device, *parameters)

    def prepare_lloyd(self, trial_count: int, cluster_count: int) -> TorchLloydStep:
        if self.supports_operation("assign") and self.supports_operation("sum"):
            return TritonLloydStep(self, trial_count, cluster_count)
        return super().prepare_lloyd(trial_count, cluster_count)

    def prepare_fuzzy(self, m: float) -> TorchFuzzyStep:
        return TritonFuzzyStep(self, m)

    def compute_squared_distances(self, centers: Tensor, rows: slice = slice(None)) -> Tensor:
        if self.x.requires_grad or centers.requires_grad or not self.supports_operation("measure"):
            return super().compute_squared_distances(centers, rows)
        return distances.compute_pairwise_distances(self.x[rows], centers)

    def find_nearest_centers(self, centers: Tensor) -> Tensor:
        if not self.supports_operation("assign"):
            return super().find_nearest_centers(centers)
        buffers = AssignmentBuffers.from_rows(self.x, len(centers))
        self.assign_into_buffers(buffers, centers.to(self.x.dtype).contiguous())
        return buffers.keys.bitwise_and_(get_label_mask(centers.shape[1]))

    def compute_assigned_distances(self, centers: Tensor, labels: Tensor) -> Tensor:
        if not self.supports_operation("assign"):
            return super().compute_assigned_distances(centers, labels)
        return distances.compute_assigned_distances(self.x, centers, labels)

    def compute_cluster_sums(self, labels: Tensor | None = None, cluster_count: int = 1) -> Tensor:
        if not self.supports_operation("sum"):
            return super().compute_cluster_sums(labels, cluster_count)
        if labels is None:
            return self._total_sums.view(1, 1, -1)
        buffers = AssignmentBuffers.from_rows(self.x, len(labels))
        buffers.keys.copy_(labels)
        buffers.listed_rows.copy_(torch.arange(len(self.x), device=self.x.device))
        buffers.counts.fill_(len(self.x))
        words = cluster_sums.allocate_sums(self.table, len(labels), cluster_count)
        return cluster_sums.update_sums(self.table, self.scales, buffers, words)

    def assign_into_buffers(
        self, buffers: AssignmentBuffers, centers: Tensor, active: Tensor | None = None
    ) -> None:
        """Call `assign_rows` for contiguous `centers` in the dtype of the rows."""
        packed_centers = pack_vectors(centers.flatten(0, 1), self.median_row, CENTER_LOW_PART)
        active = centers.new_ones(len(centers), dtype=torch.bool) if active is None else active
        assign_rows(self.x, self._packed_rows, centers, packed_centers, buffers, active)

    @cached_property
    def scales(self) -> Tensor:
        return cluster_sums.get_scales(self._total_sums)

    @cached_property
    def _total_sums(self) -> Tensor:
        return cluster_sums.compute_total_sums(self.table)

    @cached_property
    def _packed_rows(self) -> PackedVectors:
        return pack_vectors(self.x, self.median_row, ROW_LOW_PART)


class TritonLloydStep(TorchLloydStep):
    """Caches each trial's labels and fixed-point sums, and updates them where labels change."""

    points: TritonPoints

    def __init__(self, points: TritonPoints, trial_count: int, cluster_count: int) -> None:
        super().__init__(points)
        self._buffers = AssignmentBuffers.from_rows(points.x, trial_count)
        self._words = cluster_sums.allocate_sums(points.table, trial_count, cluster_count)

    def compute_sums(self, centers: Tensor, active: Tensor | None = None) -> Tensor:
        points = self.points
        assert centers.shape[:2] == (len(self._words), self._words.shape[3])
        points.assign_into_buffers(
            self._buffers, points.restore_centers(centers).contiguous(), active
        )
        return cluster_sums.update_sums(points.table, points.scales, self._buffers, self._words)


class TritonFuzzyStep(TorchFuzzyStep):
    """The Fuzzy C-Means step on the kernels of `compute_fuzzy_sums`."""

    points: TritonPoints

    def __init__(self, points: TritonPoints, m: float) -> None:
        super().__init__(points, m)
        self._device_m = points.x.new_full((1,), m)

    def sum_weighted_rows(
        self, centers: Tensor, active: Tensor | None, with_scores: bool
    ) -> tuple[Tensor, Tensor]:
        if not self.points.supports_operation("score" if with_scores else "fuzzy"):
            return super().sum_weighted_rows(centers, active, with_scores)
        active = centers.new_ones(len(centers), dtype=torch.bool) if active is None else active
        x, weight, origin = self.points.table
        parts = []
        for rows in split_row_blocks(x, centers):
            table = cluster_sums.Table(x[rows], None if weight is None else weight[rows], origin)
            parts.append(compute_fuzzy_sums(table, centers, self._device_m, active, with_scores))
        sums = reduce(torch.add, parts)
        return sums[..., : x.shape[1]], sums[..., x.shape[1] :]

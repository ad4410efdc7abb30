"""The clustering interface on the CPU kernels."""

from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

from torch import Tensor

from swarmfit.backends.interface import Assignment
from swarmfit.backends.numba import assignment, seeding
from swarmfit.backends.numba.elkan import select_group_count
from swarmfit.backends.numba.elkan_step import ElkanLloydStep
from swarmfit.backends.numba.fuzzy import NumbaFuzzyStep
from swarmfit.backends.numba.lloyd import NumbaLloydStep
from swarmfit.backends.numba.point_array import PointArray
from swarmfit.backends.numba.threads import limit_torch_threads
from swarmfit.backends.torch.distances import compute_float64_distances
from swarmfit.backends.torch.points import TorchPoints
from swarmfit.backends.torch.steps import TorchLloydStep

MIN_THREADED_ELEMENTS = 2**13  # Torch does not wake its threads for a smaller table.


class NumbaPoints(TorchPoints):
    """A table whose passes run in the numba kernels."""

    @cached_property
    def array(self) -> PointArray:
        """The table as NumPy arrays that share its memory."""
        return PointArray.from_tensors(self.x, self.weight, self.origin, self.min_weight)

    def create_execution_scope(self) -> AbstractContextManager[None]:
        return limit_torch_threads() if self.x.numel() > MIN_THREADED_ELEMENTS else nullcontext()

    def prepare_lloyd(self, trial_count: int, cluster_count: int) -> TorchLloydStep:
        step = NumbaLloydStep(self, self.array, trial_count, cluster_count)
        if step.is_small or not (
            group_count := select_group_count(self.array, trial_count, cluster_count)
        ):
            return step
        return ElkanLloydStep(self, self.array, trial_count, cluster_count, group_count)

    def prepare_fuzzy(self, m: float) -> NumbaFuzzyStep:
        return NumbaFuzzyStep(self, self.array, m)

    def compute_squared_distances(self, centers: Tensor, rows: slice = slice(None)) -> Tensor:
        """Use float64, since on a CPU one float64 product is faster than two in float32."""
        return compute_float64_distances(self.x[rows], centers)

    def assign_labels(
        self, centers: Tensor, *, labels: bool = False, squared_distances: bool = False
    ) -> Assignment:
        return assignment.assign_labels(self.array, centers, labels, squared_distances)

    def find_nearest_centers(self, centers: Tensor) -> Tensor:
        return self.assign_labels(centers, labels=True).labels

    def compute_cluster_sums(self, labels: Tensor | None = None, cluster_count: int = 1) -> Tensor:
        return assignment.compute_cluster_sums(self.array, labels, cluster_count)

    def compute_distance_sums(self, centers: Tensor, labels: Tensor) -> Tensor:
        return assignment.compute_distance_sums(self.array, centers, labels)

    def seed_centers(self, uniforms: Tensor, by_distance: bool) -> Tensor:
        return seeding.seed_centers(self.array, uniforms, by_distance)

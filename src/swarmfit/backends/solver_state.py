"""The state of a K-Means or Fuzzy C-Means fit, and the stopping rule that updates it."""

from collections.abc import Sequence
from math import nan, sqrt
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.linalg import vector_norm

from swarmfit.backends.cluster_sums import compute_centers, compute_scatter


class History(NamedTuple):
    """Each trial's state at selected iterations.

    Iteration i is written to the first slot whose iteration is at least i. Slots after a trial's
    last iteration are not initialized.
    """

    iterations: Tensor  # (slots,), ascending from 0 to the iteration limit
    centers: Tensor  # (trials, slots, clusters, features)
    objective: Tensor  # (trials, slots), under the partition that produced the centres


class SolverState(NamedTuple):
    """Independent trials of a fit. The tensors are updated in place."""

    centers: Tensor  # (trials, clusters, features), float64, relative to the dataset's origin
    objective: Tensor  # (trials,); NaN unless a backend computed it for the final centres
    iterations: Tensor  # (trials,)
    running: Tensor  # (trials,); false once a trial has met the stopping rule
    max_iterations: int
    min_shift: float  # A trial stops when the squared shift of its centres is at most this.
    spherical: bool
    history: History | None

    @classmethod
    def from_centers(
        cls,
        centers: Tensor,
        max_iterations: int,
        min_shift: float,
        spherical: bool,
        recorded_iterations: Sequence[int] = (),
    ) -> Self:
        """Start at a copy of `centers`. With `recorded_iterations`, allocate a history."""
        trial_count, history = len(centers), None
        if recorded_iterations:
            slots = sorted({0, *recorded_iterations, max_iterations})
            history = History(
                torch.tensor(slots, device=centers.device),
                centers.new_empty(trial_count, len(slots), *centers.shape[1:]),
                centers.new_full((trial_count, len(slots)), nan),
            )
            history.centers[:, 0] = centers
        return cls(
            centers.clone(memory_format=torch.contiguous_format),
            centers.new_full((trial_count,), nan),
            centers.new_zeros(trial_count, dtype=torch.int64),
            centers.new_ones(trial_count, dtype=torch.bool),
            int(max_iterations),
            min_shift,
            spherical,
            history,
        )

    def update_centers(self, sums: Tensor) -> Tensor:
        """Set each running trial's centres from `sums`. Return which were updated, (trials,).

        A trial with an empty cluster is not updated, and keeps running.
        """
        centers = compute_centers(sums, self.spherical)
        shift = vector_norm(centers - self.centers, dim=(1, 2))
        is_updated = self.running & (shift == shift)
        torch.where(is_updated.view(-1, 1, 1), centers, self.centers, out=self.centers)
        self.iterations.add_(is_updated)
        has_stopped = (shift <= sqrt(self.min_shift)) | (self.iterations >= self.max_iterations)
        self.running.masked_fill_(has_stopped, False)
        if (history := self.history) is not None:
            trials = torch.arange(len(sums), device=sums.device)
            slots = trials, torch.searchsorted(history.iterations, self.iterations)
            objective = compute_scatter(sums, self.spherical).sum(1)
            history.centers[slots] = self.centers
            history.objective[slots] = objective.where(is_updated, history.objective[slots])
        return is_updated

"""The iterations of K-Means and Fuzzy C-Means. Centres are relative to the dataset's origin."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from swarmfit.backends.cluster_sums import (
    WEIGHT,
    compute_centers,
    make_placeholder_sums,
)
from swarmfit.backends.formulas import compute_unnormalized_membership
from swarmfit.backends.solver_state import SolverState
from swarmfit.backends.torch.graphs import capture_graph

if TYPE_CHECKING:
    from swarmfit.backends.torch.points import TorchPoints


def get_check_interval(device: torch.device) -> int:
    """Return the number of iterations between convergence checks, each of which stalls a GPU."""
    return 1 if device.type == "cpu" else 8


def compute_memberships(squares: Tensor, m: float) -> Tensor:
    """Return fuzzy memberships from squared distances, (..., clusters, rows).

    A row that coincides with centres belongs to those centres only, in equal parts.
    """
    is_coincident = squares == 0
    positive = squares.masked_fill(is_coincident, 1)
    weights, _ = compute_unnormalized_membership(positive, positive.amin(-2, True).detach(), m)
    weights = is_coincident.to(weights.dtype).where(is_coincident.any(-2, keepdim=True), weights)
    return weights / weights.sum(-2, keepdim=True)


class TorchStep:
    """A step that computes cluster sums from centres, and the loop around it."""

    def __init__(self, points: TorchPoints) -> None:
        self.points = points

    def compute_sums(self, centers: Tensor, active: Tensor | None = None) -> Tensor:
        """Return this rank's cluster sums, (trials, clusters, features + 2).

        The sums of a trial that is false in `active`, (trials,), are not recomputed by every
        backend, and must not be used.
        """
        raise NotImplementedError

    def run_to_convergence(self, state: SolverState) -> None:
        """Iterate on this rank's rows until each trial has stopped or has an empty cluster.

        A backend may return sooner. The caller continues the trials that are still running.
        """
        active, device = state.running.clone(), state.centers.device

        def update_state() -> None:
            is_updated = state.update_centers(self.compute_sums(state.centers, active))
            torch.logical_and(is_updated, state.running, out=active)

        run_iteration, interval = capture_graph(update_state, device), get_check_interval(device)
        for iteration in range(1, state.max_iterations + 1):
            run_iteration()
            if iteration % interval == 0 and not active.any():
                break


class TorchLloydStep(TorchStep):
    """Lloyd's step (1982): each row belongs to its nearest centre."""

    def compute_sums(self, centers: Tensor, active: Tensor | None = None) -> Tensor:
        return self.points.compute_cluster_sums(self.assign_labels(centers), centers.shape[1])

    def assign_labels(self, centers: Tensor) -> Tensor:
        """Return the index of each row's nearest centre, (trials, rows)."""
        return self.points.find_nearest_centers(self.points.restore_centers(centers))

    def run_steps(
        self, centers: Tensor, step_count: int, overshoot: float, spherical: bool
    ) -> Tensor:
        """Return the sums of the last of `step_count` steps, each scaled by `overshoot`.

        An empty cluster has the placeholder sums of its initial centre.
        """
        placeholder = make_placeholder_sums(centers)
        sums = self.compute_sums(centers) + placeholder
        for _ in range(1, step_count):
            centers = centers.lerp(compute_centers(sums, spherical), overshoot)
            sums = self.compute_sums(centers) + placeholder
        return sums


class TorchFuzzyStep(TorchStep):
    """The step of Fuzzy C-Means (Bezdek, 1981): rows are summed with the weights `u**m`."""

    def __init__(self, points: TorchPoints, m: float) -> None:
        super().__init__(points)
        self.m = float(m)

    def compute_sums(self, centers: Tensor, active: Tensor | None = None) -> Tensor:
        sums, _ = self.compute_statistics(centers, active)
        # With m near 1, all weights of a distant centre can underflow. It then does not move.
        return sums.where(sums[..., WEIGHT, None] > 0, make_placeholder_sums(centers))

    def compute_statistics(
        self, centers: Tensor, active: Tensor | None = None, with_scores: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return this rank's cluster sums, and three weighted totals, (trials, 3).

        The totals are the objective and, if `with_scores`, the sums of `u**2` and `-u ln u`.
        """
        restored = self.points.restore_centers(centers).contiguous()
        sums, totals = self.sum_weighted_rows(restored, active, with_scores)
        # The sum of squares about the origin follows from the objective, which is about the centre.
        weights, objective = totals[..., :1], totals[..., 1:2]
        shifted = restored - self.points.origin
        squares = objective + (shifted * (2 * sums - weights * shifted)).sum(2, keepdim=True)
        return torch.cat([sums, weights, squares], 2), totals[..., 1:].sum(1)

    def sum_weighted_rows(
        self, centers: Tensor, active: Tensor | None, with_scores: bool
    ) -> tuple[Tensor, Tensor]:
        """Return each cluster's sum of `x - origin`, and its weight and three totals, in float64.

        `centers` are in the units and dtype of the rows.
        """
        points, shape = self.points, centers.shape[:2]
        sums, totals = points.origin.new_zeros(centers.shape), points.origin.new_zeros(*shape, 4)
        for rows in points.split_rows(centers):
            squares = points.compute_squared_distances(centers, rows)
            u = compute_memberships(squares, self.m)
            row_weights = 1 if points.weight is None else points.weight[rows].to(u.dtype)
            # In float32, this sum would lose the digits of a tight cluster far from the origin.
            weights = (u**self.m * row_weights).double()
            sums += weights @ (points.x[rows] - points.origin)
            terms = [weights, weights * squares]
            if with_scores:
                terms += [u * u * row_weights, torch.special.entr(u) * row_weights]
            totals[..., : len(terms)] += torch.stack(
                [term.sum(2, dtype=torch.float64) for term in terms], 2
            )
        return sums, totals

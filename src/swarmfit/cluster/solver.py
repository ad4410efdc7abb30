"""The iteration loop of K-Means and Fuzzy C-Means: compute the cluster sums, then the means."""

from collections.abc import Callable, Sequence
from itertools import count
from math import isnan
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from swarmfit.backends.cluster_sums import compute_scatter
from swarmfit.backends.solver_state import History, SolverState
from swarmfit.backends.torch.steps import TorchStep
from swarmfit.cluster.dataset import ClusterDataset

type IterationCallback = Callable[[int, Tensor, Tensor], object]
"""Called with the iteration number, from 1, and the centres and objective of all trials."""


class Step(Protocol):
    """A backend's step, reduced over all ranks."""

    dataset: ClusterDataset

    @property
    def local_step(self) -> TorchStep:
        """The backend's step on this rank's rows."""

    def compute_sums(self, centers: Tensor, running: Tensor) -> Tensor:
        """Return the sums over all ranks, in which no running trial has an empty cluster."""

    def compute_objective(self, centers: Tensor) -> Tensor:
        """Return each trial's objective over all ranks."""


class Monitor(NamedTuple):
    """Monitoring options. A callback prevents the fusion of iterations; a history does not."""

    callback: IterationCallback | None = None
    recorded_iterations: Sequence[int] = ()


UNMONITORED = Monitor()


class FitResult(NamedTuple):
    """The final state of each trial."""

    centers: Tensor  # (trials, clusters, features), relative to the dataset's origin
    objective: Tensor  # (trials,)
    iterations: Tensor  # (trials,)
    history: History | None = None


def fit_centers(
    step: Step,
    initial_centers: Tensor,
    max_iterations: int,
    min_shift: float,
    monitor: Monitor = UNMONITORED,
) -> FitResult:
    """Run each trial until the squared shift of its centres is at most `min_shift`.

    The backend runs as many iterations as it can. This loop runs each iteration that requires a
    reduction over ranks, a callback, or the relocation of an empty cluster.
    """
    dataset, (callback, recorded_iterations) = step.dataset, monitor
    state = SolverState.from_centers(
        initial_centers, max_iterations, min_shift, dataset.spherical, recorded_iterations
    )
    scatter = state.objective
    for iteration in count(1):
        if dataset.ranks.size == 1 and callback is None:
            step.local_step.run_to_convergence(state)
        if not any(state.running.tolist()):
            break
        sums = step.compute_sums(state.centers, state.running)
        is_updated = state.update_centers(sums)
        if callback is not None:
            scatter = compute_scatter(sums, dataset.spherical).sum(1).where(is_updated, scatter)
            callback(iteration, state.centers, scatter)
    objective = state.objective
    if isnan(sum(objective.tolist())):
        objective = step.compute_objective(state.centers)
    result = FitResult(state.centers, objective, state.iterations)
    return result if state.history is None else _attach_history(result, state.history)


def _attach_history(result: FitResult, history: History) -> FitResult:
    """Drop the slots that no trial reached, and pad each stopped trial with its final state."""
    slot_count = int(torch.searchsorted(history.iterations, result.iterations.max(), right=True))
    iterations = history.iterations[:slot_count]
    is_reached = iterations <= result.iterations[:, None]
    centers = history.centers[:, :slot_count].where(
        is_reached[..., None, None], result.centers[:, None]
    )
    objective = history.objective[:, :slot_count].where(is_reached, result.objective[:, None])
    return result._replace(history=History(iterations, centers, objective))

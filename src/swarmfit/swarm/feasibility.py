"""Ranking points under constraints: feasible ones by loss, then the others by violation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from swarmfit.swarm.constraints import RangeConstraint
from swarmfit.swarm.evaluation import Function, convert_to_array
from swarmfit.swarm.projection import Projection
from swarmfit.swarm.space import Space


class PendingPoints(NamedTuple):
    """The points of an iteration whose constraints are evaluated and whose losses are not."""

    points: Tensor  # (points, dims)
    ranks: np.ndarray  # 0 if feasible, else a loss that increases with the violation, (points,)
    indices: np.ndarray  # of the points whose losses are requested


class ConstraintHandler:
    """Projects points onto the equality constraints, and converts violations to losses.

    Args:
        constraints: The result of `resolve_constraints`.

    Attributes:
        min_infeasible_rank: The lowest rank of an infeasible point. It exceeds any real loss.
    """

    def __init__(
        self, constraints: Sequence[Function], space: Space, loss_dtype: torch.dtype
    ) -> None:
        self._constraints, self._space = constraints, space
        equalities = [
            constraint
            for constraint in constraints
            if isinstance(constraint, RangeConstraint) and constraint.is_equality.any()
        ]
        self._projection = Projection(equalities, space) if equalities else None
        self.min_infeasible_rank = torch.finfo(loss_dtype).max ** 0.6

    def project_points(self, position: Tensor) -> tuple[Tensor, np.ndarray]:
        """Return the points at `position`, (points, dims), and their equality violations."""
        points = self._space.decode_points(position)
        if self._projection is None:
            return points, np.zeros(points.shape[0])
        return self._projection(points)

    def rank_points(self, position: Tensor) -> PendingPoints:
        """Evaluate the constraints at `position`, (points, dims)."""
        with torch.no_grad():
            points, violation = self.project_points(position)
            for constraint in self._constraints:
                values = convert_to_array(constraint(self._space.copy_points(points)))
                violation += np.maximum(values, 0).reshape(len(violation), -1).sum(1)
        min_violation, is_feasible = self.min_infeasible_rank**-0.25, violation == 0
        with np.errstate(over="ignore"):
            ranks = np.maximum(violation, min_violation) / min_violation * self.min_infeasible_rank
        ranks[is_feasible] = 0
        return PendingPoints(points, ranks, is_feasible.nonzero()[0])

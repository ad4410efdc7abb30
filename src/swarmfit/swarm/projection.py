"""Projecting points onto equality constraints, which a random sample almost never satisfies."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from swarmfit.swarm.constraints import RangeConstraint
from swarmfit.swarm.space import Space

MAX_NEWTON_STEPS = 30
DIFFERENCE_STEP = 1e-8  # Relative to a variable's scale; about the square root of float64's eps.
RELATIVE_TOLERANCE = 1e-12  # It allows for rounding within a constraint function.


class Projection:
    """Gauss-Newton steps on the real variables, each clipped to the bounds.

    A variable that a step clips stays on its bound. Particles do not move: only their decoded
    points are projected.
    """

    def __init__(self, constraints: Sequence[RangeConstraint], space: Space) -> None:
        self._constraints = constraints
        self._lower, self._upper, is_integer, is_log = space.describe_variables()
        width = self._upper - self._lower
        self._is_free = ~is_integer & (width > 0)
        self._weights = np.where(np.isfinite(width), width, 1) * self._is_free
        self._min_scale = np.minimum(width, 1) * ~is_log

    def __call__(self, points: Tensor) -> tuple[Tensor, np.ndarray]:
        """Return the projected points, (points, dims), and their violations, (points,)."""
        x = points.cpu().double().numpy().copy()
        weights = np.tile(self._weights, (len(x), 1))
        violation, active = np.zeros(len(x)), np.arange(len(x))
        for step_index in range(MAX_NEWTON_STEPS + 1):
            residual, jacobian, tolerance = self._linearize(x[active])
            violation[active] = np.maximum(np.abs(residual) - tolerance, 0).sum(1)
            jacobian = jacobian * weights[active, None]
            norms = np.linalg.norm(jacobian, axis=2)
            can_step = (violation[active] > 0) & np.isfinite(violation[active]) & norms.any(1)
            active = active[can_step]
            if not len(active) or step_index == MAX_NEWTON_STEPS:
                break
            # Rows of unit norm keep the pseudoinverse from discarding a small-scale constraint.
            norms = np.where(norms > 0, norms, 1)[can_step]
            inverse = np.linalg.pinv(jacobian[can_step] / norms[..., None], rtol=1e-6)
            target = x[active] - weights[active] * np.matvec(inverse, residual[can_step] / norms)
            x[active] = target.clip(self._lower, self._upper)
            weights[active] *= x[active] == target
        return torch.from_numpy(x).to(points), violation

    def _linearize(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return residuals (points, equalities), Jacobians (..., dims) and residual tolerances."""
        scale = np.maximum(np.abs(x), self._min_scale)
        blocks = []
        for constraint in self._constraints:
            values = constraint.compute_values(x)
            if constraint.matrix is None:
                jacobian = self._estimate_jacobian(constraint, x, values, scale)
            else:
                jacobian = np.broadcast_to(constraint.matrix, (len(x), *constraint.matrix.shape))
            equality_mask = np.broadcast_to(constraint.is_equality, values.shape[1])
            target = np.broadcast_to(constraint.lower, values.shape[1])[equality_mask]
            jacobian = np.nan_to_num(jacobian[:, equality_mask], copy=False, posinf=0, neginf=0)
            tolerance = RELATIVE_TOLERANCE * (np.matvec(np.abs(jacobian), scale) + np.abs(target))
            blocks.append((values[:, equality_mask] - target, jacobian, tolerance))
        residual, jacobian, tolerance = (np.hstack(block) for block in zip(*blocks, strict=True))
        return residual, jacobian, tolerance

    def _estimate_jacobian(
        self, constraint: RangeConstraint, x: np.ndarray, values: np.ndarray, scale: np.ndarray
    ) -> np.ndarray:
        """Return forward differences within the bounds, (points, values, dims)."""
        jacobian = np.zeros((*values.shape, x.shape[1]))
        steps = np.minimum(DIFFERENCE_STEP * scale, (self._upper - self._lower) / 2)
        steps = np.where(x + steps > self._upper, -steps, steps)
        for dim in np.flatnonzero(self._is_free):
            shifted = x.copy()
            shifted[:, dim] += steps[:, dim]
            shifted_values = constraint.compute_values(shifted)
            with np.errstate(invalid="ignore", over="ignore"):
                jacobian[..., dim] = (shifted_values - values) / steps[:, dim, None]
        return jacobian

"""Constraints in the forms that users write, converted to `lower <= evaluate(points) <= upper`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any

import numpy as np

from swarmfit.errors import InputError, require_choice
from swarmfit.swarm.evaluation import Evaluator, Function, Values, accepts_args, convert_to_array


@dataclass(frozen=True)
class RangeConstraint:
    """A SciPy constraint, `lower <= evaluate(points) <= upper`, on float64 arrays of points.

    Attributes:
        matrix: The Jacobian of a linear equality constraint, (values, dims).
    """

    evaluate: Function
    lower: np.ndarray
    upper: np.ndarray
    name: str
    matrix: np.ndarray | None = None

    @property
    def is_equality(self) -> np.ndarray:
        """The mask of the values whose lower and upper limits are equal."""
        return self.lower == self.upper

    def compute_values(self, points: np.ndarray) -> np.ndarray:
        """Return (points, values). `evaluate` receives a copy of `points`."""
        values = convert_to_array(self.evaluate(points.copy())).reshape(len(points), -1)
        if not {self.lower.size, self.upper.size} <= {1, values.shape[1]}:
            raise InputError(
                f"{self.name} has {values.shape[1]} values per point, but its lb and ub have "
                f"sizes {self.lower.size} and {self.upper.size}"
            )
        return values

    def __call__(self, points: Values) -> np.ndarray:
        """Return the violations of the inequalities. `Projection` measures the equalities."""
        values = self.compute_values(convert_to_array(points))
        nearest = values.clip(self.lower, self.upper)
        is_violated = (values != nearest) & ~self.is_equality
        return np.abs(np.subtract(values, nearest, out=np.zeros_like(values), where=is_violated))


def resolve_constraints(
    constraints: Any, args: tuple[Any, ...] = (), batched: bool = True
) -> list[Function]:
    """Return functions of points, (points, dims), whose values are at most 0 if satisfied.

    Args:
        constraints: `None`, one constraint, or an iterable of constraints.
        args: Passed to each plain function that cannot be called with the points alone.
        batched: False if the plain functions take one point.
    """
    if constraints is None:
        return []
    if isinstance(constraints, Mapping) or not isinstance(constraints, Iterable):
        constraints = [constraints]
    return [
        _resolve_constraint(constraint, f"constraints[{index}]", args, batched)
        for index, constraint in enumerate(constraints)
    ]


def _resolve_constraint(
    constraint: Any, name: str, args: tuple[Any, ...], batched: bool
) -> Function:
    if isinstance(constraint, Evaluator | RangeConstraint):
        return constraint
    if callable(constraint):
        args = () if not args or accepts_args(constraint, 0) else args
        return Evaluator(constraint, name, args, batched=batched, allow_bool=False)

    evaluate: Function
    matrix = None
    if isinstance(constraint, Mapping) and "fun" in constraint:
        constraint_type = str(constraint.get("type")).lower()
        require_choice(f"{name}['type']", constraint_type, ("ineq", "eq"))
        lower, upper = np.zeros(1), np.array([inf if constraint_type == "ineq" else 0])
        args = tuple(constraint.get("args", ()))
        evaluate = Evaluator(constraint["fun"], name, args, batched=False, allow_bool=False)
    elif hasattr(constraint, "lb") and hasattr(constraint, "ub"):
        lower, upper = constraint.lb, constraint.ub
        if hasattr(constraint, "fun"):
            evaluate = Evaluator(constraint.fun, name, batched=False)
        elif hasattr(constraint, "A"):
            evaluate = partial(_multiply_points, constraint.A, name)
            if np.equal(lower, upper).any():  # The product converts a sparse matrix to an array.
                matrix = np.asarray(np.eye(constraint.A.shape[0]) @ constraint.A)
        else:
            evaluate = np.asarray
    else:
        raise InputError(
            f"{name} must be a function, or SciPy's LinearConstraint, NonlinearConstraint, Bounds "
            f"or dictionary with 'type' and 'fun'; got {constraint!r}"
        )
    lower, upper = (np.array(limit, np.float64).ravel() for limit in (lower, upper))
    return RangeConstraint(evaluate, lower, upper, name, matrix)


def _multiply_points(matrix: Any, name: str, points: np.ndarray) -> np.ndarray:
    if matrix.shape[1] != points.shape[1]:
        raise InputError(
            f"{name}.A has shape {matrix.shape}; expected {points.shape[1]} columns, one per "
            "dimension"
        )
    if isinstance(matrix, np.ndarray):  # Unlike matmul's, its rounding is the same in any batch.
        return np.matvec(np.asarray(matrix), points)
    return (matrix @ points.T).T

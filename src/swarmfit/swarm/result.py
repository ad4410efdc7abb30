"""The result of `minimize` and `Search`."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class OptimizeResult:
    """The best points of a search, as arrays if the function takes arrays and else as tensors.

    A trial with no feasible point has an infinite loss, and the position of smallest violation.

    Attributes:
        position, loss: The best point of all trials, (dims,), and its loss.
        positions, losses: The best point per trial, (trials, dims), and its loss, (trials,).
        history: The best loss initially and after every iteration, (trials, iterations + 1).
        evaluations: The maximum number of points at which a trial's loss was evaluated.
        stopped: `iterations`, `evaluations`, `target`, `patience`, `callback` or `interrupted`;
            `None` while the search is running.
        state: The state from which the search can resume.
    """

    position: Any
    loss: float
    positions: Any
    losses: Any
    history: Any
    evaluations: int
    stopped: str | None
    state: dict[str, Any] = field(repr=False)

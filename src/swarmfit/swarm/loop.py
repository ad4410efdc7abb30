"""The iteration loop: move the particles, evaluate them, and update the personal bests."""

from collections.abc import Callable
from typing import Any, Protocol, cast

from torch import Tensor

from swarmfit.errors import InputError


class SwarmLike(Protocol):
    """The part of `Swarm` that the loop uses. Several swarms that share a loss also provide it."""

    @property
    def position(self) -> Any: ...

    def move(self) -> None: ...

    def tell(self, loss: Tensor) -> None: ...


class SwarmWithMemory(SwarmLike, Protocol):
    """A swarm that has personal bests."""

    @property
    def best_position(self) -> Any: ...

    def set_best_losses(self, loss: Tensor) -> None: ...


def run_iterations(
    swarm: SwarmLike,
    compute_losses: Callable[[Any], Tensor],
    iteration_count: int,
    *,
    is_stale: bool = False,
    reevaluate_bests: bool = False,
) -> None:
    """Run `iteration_count` iterations, never comparing losses from different batches.

    Args:
        compute_losses: Maps positions, (trials, particles, dims), to losses, (trials, particles).
        is_stale: Whether to evaluate the personal bests first, as a new swarm requires.
        reevaluate_bests: Whether to evaluate them after every move, because the batch changes.
    """
    memory = cast(SwarmWithMemory, swarm)  # Both options require it.
    if is_stale:
        memory.set_best_losses(compute_losses(memory.best_position))
    for _ in range(iteration_count):
        swarm.move()
        if reevaluate_bests:
            memory.set_best_losses(compute_losses(memory.best_position))
        swarm.tell(compute_losses(swarm.position))


def require_finite_loss(best_loss: Tensor) -> None:
    """Raise `InputError` unless every trial's `best_loss` is finite."""
    if not best_loss.isfinite().all():
        raise InputError(
            "The loss was NaN or infinite for every particle. Check the loss and scale the inputs."
        )

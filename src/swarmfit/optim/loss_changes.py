"""Classifying a closure's loss as fixed, a new training stage, or one of many mini-batches."""

from dataclasses import dataclass
from math import isclose

# One change may be a new stage. Batches often have equal error rates, so a second change within
# 80 steps indicates noise, and the effect of the last one ends after at most 45.
COUNT_DECAY, NOISY_COUNT, MAX_COUNT = 0.98, 1.2, 3
MAX_MINI_BATCH_ITERATIONS = 20  # A longer step is a stage, whose closure is to be fitted in full.
ROUNDING_TOLERANCE = 1e-6  # Shuffling a full batch changes its loss by less.


@dataclass(frozen=True)
class LossChange:
    """How a step's closure differs from those of earlier steps.

    Attributes:
        is_stale: Whether losses from earlier steps are not comparable with this step's.
        has_changed: Whether the last step's weights have a different loss, beyond rounding.
        count: The decayed number of steps at which the loss had changed.
    """

    is_stale: bool
    has_changed: bool
    count: float
    iteration_count: int

    @classmethod
    def detect(
        cls, objective: float, last_objective: float | None, count: float, iteration_count: int
    ) -> LossChange:
        """Compare `objective` with `last_objective`, and update the last step's `count`."""
        has_changed = last_objective is not None and not isclose(
            objective, last_objective, rel_tol=ROUNDING_TOLERANCE
        )
        count = min(COUNT_DECAY * count + has_changed, MAX_COUNT)
        return cls(objective != last_objective, has_changed, count, iteration_count)

    @property
    def is_noisy(self) -> bool:
        return self.count > NOISY_COUNT

    @property
    def is_mini_batch(self) -> bool:
        """Whether the closure is a sample, so that fitting it closely would harm the model."""
        return self.is_noisy and self.iteration_count <= MAX_MINI_BATCH_ITERATIONS

    @property
    def is_new_stage(self) -> bool:
        return self.has_changed and not self.is_mini_batch

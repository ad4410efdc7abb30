"""Step size control and averaging for a noisy loss, which improve a model or leave it unchanged.

The result of the search is a moving average of its center. Each new batch evaluates the average,
the center and their midpoint before the swarm has seen it, so the comparisons are unbiased.
"""

from dataclasses import dataclass, field
from math import exp, isfinite, isnan
from typing import Any, NamedTuple, Self

RATE_OFFSET, MAX_AGE = 18, 2700  # The averaging rate is about `RATE_OFFSET` ÷ the iteration count.
MAX_TEST_WEIGHT = 0.05  # The weight of the latest batch in a `PairedTest`.
# The t-statistic that moves the average. It is higher until the center has clearly beaten the
# average, which a trained model's never does.
MIN_T_STATISTIC, INITIAL_MIN_T_STATISTIC, PROGRESS_T_STATISTIC = 2, 3, 3.5
MAX_NORMALIZED_DIFFERENCE = 2


class ProbeLosses(NamedTuple):
    """Three losses on one batch."""

    average: float
    midpoint: float
    center: float


@dataclass
class PairedTest:
    """A running t-test of loss differences, in which earlier batches have less weight.

    Attributes:
        magnitude: The recent mean absolute difference. Dividing by it limits each batch's effect.
        mean, mean_square: Moving averages of the normalized differences.
        t_statistic: `mean` ÷ its standard error if the true mean is 0.
    """

    magnitude: float = 0.0
    mean: float = 0.0
    mean_square: float = 0.0
    t_statistic: float = 0.0

    def update(self, difference: float, weight: float) -> float:
        """Add `difference`, and return it normalized."""
        if isnan(difference):  # Both losses are infinite.
            difference = 0
        if difference and isfinite(difference):
            self.magnitude += (abs(difference) - self.magnitude) * (0.1 if self.magnitude else 1)
            difference /= self.magnitude
        difference = max(-MAX_NORMALIZED_DIFFERENCE, min(difference, MAX_NORMALIZED_DIFFERENCE))
        self.mean += weight * (difference - self.mean)
        self.mean_square += weight * (difference**2 - self.mean_square)
        self.t_statistic = self.mean / ((self.mean_square * weight / 2) ** 0.5 or 1)
        return difference


@dataclass
class AveragingController:
    """Selects the step size, and how far the average follows the center.

    The average lags behind the center, and has less noise. So the center has the lower loss while
    progress outweighs noise, and the step then grows; otherwise it shrinks. The average moves only
    while that significantly lowers its loss.

    Attributes:
        step_size: A value between `min_step_size` and `max_step_size`, in the caller's units.
        averaging_rate: The fraction of the way to the center that the average should move.
        retreat_rate: The fraction of the way to the average that the center should move.
    """

    step_size: float
    min_step_size: float
    max_step_size: float
    iteration: int = 0
    averaging_rate: float = 0.0
    retreat_rate: float = 0.0
    has_progressed: bool = False
    center_test: PairedTest = field(default_factory=PairedTest)
    midpoint_test: PairedTest = field(default_factory=PairedTest)

    @classmethod
    def from_dict(cls, state: dict[str, Any]) -> Self:
        """Invert `asdict`."""
        names = "center_test", "midpoint_test"
        tests: dict[str, Any] = {name: PairedTest(**state[name]) for name in names}
        return cls(**state | tests)

    def restart(self) -> AveragingController:
        """Return a controller for a new loss, which keeps only the step size."""
        return AveragingController(self.step_size, self.min_step_size, self.max_step_size)

    def update(self, losses: ProbeLosses) -> None:
        """Adapt the step size and both rates to the losses on a new batch."""
        self.iteration += 1
        age = min(self.iteration, MAX_AGE)
        rate = RATE_OFFSET / (age + RATE_OFFSET)
        weight, previous_step_size = min(rate / 2, MAX_TEST_WEIGHT), self.step_size
        signal = self.center_test.update((losses.average - losses.center) / self.step_size, weight)
        self.midpoint_test.update((losses.average - losses.midpoint) / self.step_size, weight)
        self.scale_step_size(exp(0.5 * signal / age**0.5))

        # Without a retreat, the noise of earlier, longer steps would go on shrinking the step.
        self.retreat_rate = max(0, 1 - self.step_size / previous_step_size)
        midpoint_t, center_t = self.midpoint_test.t_statistic, self.center_test.t_statistic
        self.has_progressed |= center_t > PROGRESS_T_STATISTIC
        threshold = MIN_T_STATISTIC if self.has_progressed else INITIAL_MIN_T_STATISTIC
        self.averaging_rate = rate if midpoint_t > threshold else 0
        if midpoint_t < -MIN_T_STATISTIC and center_t > threshold:  # A better, separate basin.
            self.averaging_rate, self.center_test, self.midpoint_test = (
                1,
                PairedTest(),
                PairedTest(),
            )
        elif midpoint_t < -MIN_T_STATISTIC:
            self.retreat_rate = max(self.retreat_rate, rate)
        if not self.has_progressed:  # The evidence is only for the way to the midpoint.
            self.midpoint_test.mean *= 1 - self.averaging_rate

    def scale_step_size(self, factor: float) -> None:
        """Multiply the step size by `factor`, within its limits."""
        self.step_size = max(self.min_step_size, min(factor * self.step_size, self.max_step_size))

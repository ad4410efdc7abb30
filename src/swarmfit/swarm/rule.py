"""The schedules of the velocity update."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from swarmfit.config.rule import RuleConfig, ScalarOrRange

COEFFICIENTS = ("inertia", "schedule", "cognitive", "social", "topology", "clamp", "memory")
NO_VELOCITY_LIMIT = 1e30  # It is finite so that an unstable swarm's velocities cannot overflow.


@dataclass(frozen=True)
class Rule(RuleConfig):
    """The velocity update's parameters, which `RuleConfig` lists, at each iteration."""

    def compute_step_parameters(self, iteration: Any) -> tuple[Any, float, Any]:
        """Return the minimum inertia, the width of its random range, and the velocity limit.

        `iteration` is a number, an array or a tensor.
        """
        clamp = self.clamp
        limit = NO_VELOCITY_LIMIT if clamp is None else self._interpolate_range(clamp, iteration)
        if isinstance(self.inertia, Sequence) and self.schedule == "random":
            low, high = self.inertia
            return float(low), float(high - low), limit
        return self._interpolate_range(self.inertia, iteration), 0.0, limit

    def _interpolate_range(self, value: ScalarOrRange, iteration: Any) -> Any:
        """Interpolate a range from high to low over `iterations`, and then return low."""
        if not isinstance(value, Sequence):
            return float(value)
        low, high = value
        remaining_fraction = 1 - iteration / max(1, self.iterations - 1)
        return low + (high - low) * remaining_fraction * (remaining_fraction > 0)

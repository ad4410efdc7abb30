"""The parameters of the velocity update, and the built-in rules that preset them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, get_args

import numpy as np

from swarmfit.config.validation import Count, NonNegativeNumber, ValidatedConfig
from swarmfit.errors import SettingError, require_choice, require_number
from swarmfit.import_policy import is_import_path

type ScalarOrRange = float | Sequence[float]

Topology = Literal["global", "ring", "von_neumann", "random", "elite"]
TOPOLOGIES = get_args(Topology)

# The mean of the best particles is a less noisy attractor than the global best, but a stable swarm
# collapses onto it. So the social term overshoots, and the clamp sets the search radius. On a
# smooth loss, stored personal bests only make that mean lag.
_ELITE = {"topology": "elite", "inertia": 0.6, "cognitive": 0.0, "social": 5.0, "memory": False}
PRESETS: dict[str, dict[str, Any]] = {
    "classic": {},
    "elite": _ELITE,
    "noisy": _ELITE | {"inertia": 0.5},
    "adaptive": {},
}
"""The `Rule` fields that a built-in rule overrides. Callers set `clamp`, which depends on scale."""


def require_rule(
    name: str, rule: Any, built_in_rules: Iterable[str] = (*PRESETS, "low_rank")
) -> None:
    """Raise `InputError` unless `rule` is `auto`, built in, a dotted path, or has `move`."""
    if not (is_import_path(rule) or hasattr(rule, "move")):
        require_choice(name, rule, ["auto", *built_in_rules])


def _require_number_or_range(name: str, value: Any, **limits: Any) -> None:
    is_range = isinstance(value, list | tuple)
    if is_range and len(value) != 2:
        raise SettingError(name, "a range [low,high]", value)
    for endpoint in value if is_range else [value]:
        require_number(name, endpoint, **limits)


def _require_velocity_limit(name: str, value: Any) -> None:
    is_range = isinstance(value, list | tuple)
    if is_range and list(value[:1]) == [-1 * end for end in value[1:]]:  # As pyswarms writes it.
        raise SettingError(name, f"one number for both directions: {value[1]}", value)
    _require_number_or_range(name, value, above=0)


VelocityLimit = Annotated[ScalarOrRange, _require_velocity_limit]


@dataclass(frozen=True)
class RuleConfig(ValidatedConfig):
    """The velocity update's parameters. The defaults are Clerc and Kennedy's stable coefficients.

    Attributes:
        inertia: The inertia weight, which multiplies the previous velocity: a number or a range.
        schedule: How an inertia range is used: `random` samples it per particle and iteration;
            `linear` decays from high to low over `iterations`, and takes the ends in either order.
        cognitive: The acceleration coefficient towards a particle's personal best.
        social: The acceleration coefficient towards its neighborhood's attractor.
        topology: The neighborhood; see `swarmfit.swarm.topology`.
        clamp: The velocity limit per dimension: `None`, a number, or a range that decays linearly
            from high to low over `iterations`.
        boundary: The handling of a particle that crosses a bound: `clip` or `reflect`.
        memory: Whether personal bests persist between iterations. If not, a particle's best is its
            current position, which suits a loss that changes at every iteration.
        iterations: The duration of the linear decays.
    """

    inertia: Annotated[ScalarOrRange, partial(_require_number_or_range, minimum=0)] = 0.7298
    schedule: Literal["random", "linear"] = "random"
    cognitive: NonNegativeNumber = 1.49618
    social: NonNegativeNumber = 1.49618
    topology: Topology = "global"
    clamp: VelocityLimit | None = None
    boundary: Literal["clip", "reflect"] = "clip"
    memory: bool = True
    iterations: Count = 1000

    def __post_init__(self) -> None:
        for name in "inertia", "clamp":
            if isinstance(value := getattr(self, name), np.ndarray):
                object.__setattr__(self, name, value.tolist())
        super().__post_init__()
        for name in "inertia", "clamp":
            if isinstance(value := getattr(self, name), Sequence) and value[0] > value[1]:
                if name == "inertia" and self.schedule == "random":
                    advice = ". For a decaying inertia, set schedule to linear"
                    raise SettingError(name, "a range [low,high]", value, advice)
                object.__setattr__(self, name, value[::-1])

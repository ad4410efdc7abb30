"""Resolving a `rule` setting to coefficients and a position update."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from torch import Tensor

from swarmfit.config.rule import PRESETS
from swarmfit.errors import InputError
from swarmfit.import_policy import import_object, is_import_path
from swarmfit.swarm.adaptive import Adaptive
from swarmfit.swarm.core import PositionUpdate
from swarmfit.swarm.rule import COEFFICIENTS

MAX_ADAPTIVE_DIM_COUNT = 100  # The cost of `adaptive` is quadratic in the dimension count.
MAX_DENSE_DIM_COUNT = 4000  # Above this, `low_rank` reaches a lower loss in the same time.
_DENSE_DEFAULTS = {"spread": "auto", "start": "fan_in"}


def resolve_rule(
    rule: Any,
    settings: Mapping[str, Any],
    interface: Literal["minimize", "optimizer", "network"],
    *,
    dim_count: int = 0,
    is_noisy: bool = False,
    matrix_weight_count: int = 0,
) -> Any:
    """Return `rule`, or the name of a preset if it is `auto`.

    | `interface` | `classic` if the user sets | Else, up to 100 dimensions | Above that       |
    |-------------|----------------------------|----------------------------|------------------|
    | `minimize`  | Any of `COEFFICIENTS`      | `adaptive`                 | `classic`        |
    | `optimizer` | Any of `COEFFICIENTS`      | `adaptive`                 | `elite`, `noisy` |
    | `network`   | A value unsuited to elite  | `elite`, `noisy`           | `elite`, `noisy` |

    A large network gets `low_rank`, unless the user sets something that this rule lacks.

    Args:
        settings: The user's settings. One that is absent or `auto` counts as not set.
        is_noisy: Whether the loss changes between iterations, which selects `noisy` over `elite`.
        matrix_weight_count: The number of weights in parameters of two or more axes.
    """
    if rule != "auto":
        return rule
    coefficients = {
        name: value
        for name in COEFFICIENTS
        if not (isinstance(value := settings.get(name, "auto"), str) and value == "auto")
    }
    is_large = matrix_weight_count > max(MAX_DENSE_DIM_COUNT, dim_count / 2)
    has_dense_settings = settings.get("bounds") is not None or any(
        settings.get(name, default) != default for name, default in _DENSE_DEFAULTS.items()
    )
    if is_large and not (coefficients or has_dense_settings):
        return "low_rank"
    if interface == "network":
        use_elite = _is_elite_compatible(coefficients)
    elif not coefficients and dim_count <= MAX_ADAPTIVE_DIM_COUNT:
        return "adaptive"
    else:
        use_elite = interface == "optimizer" and not coefficients
    if not use_elite:
        return "classic"
    return "noisy" if is_noisy else "elite"


def count_matrix_weights(parameters: Sequence[Tensor]) -> int:
    """Return `matrix_weight_count`. It is 0 if a parameter is complex, which `low_rank` rejects."""
    if any(parameter.is_complex() for parameter in parameters):
        return 0
    return sum(parameter.numel() for parameter in parameters if parameter.dim() > 1)


def _is_elite_compatible(coefficients: dict[str, Any]) -> bool:
    """Return whether `coefficients` name the elite topology, or leave its preset intact.

    The preset's inertia and acceleration coefficients work only together, and with a clamp.
    """
    if "topology" in coefficients:
        return coefficients["topology"] == "elite"
    is_unclamped = "clamp" in coefficients and coefficients["clamp"] is None
    return not (is_unclamped or coefficients.keys() & {"inertia", "cognitive", "social"})


def create_position_update(rule: Any) -> PositionUpdate | None:
    """Return the position update of `rule`, or `None` if it uses the velocity update."""
    if isinstance(rule, str) and not is_import_path(rule):
        return Adaptive() if rule == "adaptive" else None
    update = import_object("rule", rule) if isinstance(rule, str) else rule
    if not hasattr(update, "move"):
        raise InputError(f"rule must name a class with a method move(swarm); got {rule!r}")
    return update() if isinstance(update, type) else update


def get_preset(rule: Any) -> dict[str, Any]:
    """Return the `Rule` fields that `rule` overrides. A user-defined rule overrides none."""
    return PRESETS.get(rule, {}) if isinstance(rule, str) else {}

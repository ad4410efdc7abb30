"""The `pso`, `adam` and `clustering` sections."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, get_args

from swarmfit.config.rule import RuleConfig, ScalarOrRange, VelocityLimit, require_rule
from swarmfit.config.validation import (
    Auto,
    Count,
    CountFromTwo,
    Fraction,
    NonNegativeNumber,
    PositiveNumber,
    ValidatedConfig,
)
from swarmfit.errors import require_number, require_range

Metric = Literal["euclidean", "cosine"]
METRICS = get_args(Metric)


@dataclass(frozen=True)
class PSOConfig(RuleConfig):
    """A rule with the other settings of PSO training.

    Attributes:
        rule: The name of a built-in rule, or the dotted path of a user-defined one.
        particles: The size of each trial's swarm.
        start: The initialization. `fan_in`: zero velocities, and positions around normal weights
            scaled by fan-in. `unit`: positions and velocities from U(0, 1), as in the thesis.
        penalty: Adds `penalty * sum(weights ** 2) / training rows` to the loss; `auto` selects it
            on validation rows. With a count-based loss, it applies to the warm-up only.
        warm_up: The initial fraction of iterations that uses a smooth loss. A count-based loss is
            piecewise constant, so a swarm that starts on it can stall.
        decision: For a count-based loss, `cheapest` or `likeliest`; see `PSOTrainer`.
        batch_size: The number of rows sampled per iteration; `None` for the full batch.
        bounds: `None`, or `[low, high]` for every weight.
        patience: `None`, or the number of iterations without improvement that stops a trial.
    """

    clamp: VelocityLimit | None = 0.05
    rule: Annotated[Any, require_rule] = "classic"
    particles: CountFromTwo = 48
    start: Literal["fan_in", "unit"] = "fan_in"
    penalty: NonNegativeNumber | Auto = 0
    decision: Literal["cheapest", "likeliest"] = "cheapest"
    warm_up: Fraction = 0
    batch_size: Count | None = None
    bounds: Annotated[ScalarOrRange, require_range] | None = None
    patience: Count | None = None


@dataclass(frozen=True)
class AdamConfig(ValidatedConfig):
    """`learning_rate` decays linearly to zero. See `PSOConfig` for the other fields."""

    penalty: NonNegativeNumber | Auto = "auto"
    iterations: Count = 300
    learning_rate: PositiveNumber = 0.03
    batch_size: Count | None = None


@dataclass(frozen=True)
class ClusteringConfig(ValidatedConfig):
    """Arguments of the clustering modules. `auto` is the module's default.

    Attributes:
        plain: Whether `pso_kmeans` uses `PSOKMeans.plain`.
        max_clusters: The largest candidate of `clusters=auto`.
    """

    metric: Metric = "euclidean"
    init: Any = "auto"
    max_iter: Count | Auto = "auto"
    tol: NonNegativeNumber | Auto = "auto"
    m: Annotated[float, partial(require_number, above=1)] | Auto = "auto"
    plain: bool | Auto = "auto"
    max_clusters: CountFromTwo = 32

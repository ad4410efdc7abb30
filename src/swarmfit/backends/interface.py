"""The values that cross the backend interface, whose methods `TorchBackend` defines."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from swarmfit.models import apply_layers


class Neighborhood(NamedTuple):
    """A swarm's topology as integers. The first particle wins a tie.

    Attributes:
        elite_count: If not 0, the attractor is the mean of this many of the best personal bests.
        offsets: Otherwise it is the best personal best at these index offsets from the particle,
        informant_count: and at this many more offsets, drawn at each iteration.
    """

    elite_count: int = 0
    offsets: tuple[int, ...] = ()
    informant_count: int = 0


class SwarmState(NamedTuple):
    """A swarm's contiguous tensors, updated in place, and the settings that no schedule changes."""

    position: Tensor  # (trials, particles, dims)
    velocity: Tensor  # (trials, particles, dims)
    best_position: Tensor  # (trials, particles, dims)
    best_loss: Tensor  # (trials, particles)
    keys: Tensor  # (trials, 2): the key and salt for `formulas.hash_counter`
    bounds: tuple[Tensor, Tensor] | None  # lower and upper, each a scalar or (dims,)
    velocity_limit: Tensor | None  # a scalar that overrides `Step.velocity_limit`
    neighborhood: Neighborhood
    reflect: bool  # whether a bound reflects a particle instead of clipping it
    memory: bool  # whether personal bests persist between iterations


class Step(NamedTuple):
    """The columns of a schedule, a float64 tensor of shape (iterations, 6).

    They are passed as a tensor because a CUDA graph would replay Python numbers unchanged.
    """

    iteration: Any
    inertia: Any
    inertia_range: Any  # Each particle's inertia is drawn from [inertia, inertia + inertia_range).
    velocity_limit: Any
    cognitive: Any
    social: Any


class Batch(NamedTuple):
    """Each trial's preprocessed rows."""

    x: Tensor  # (trials, rows, features)
    y: Tensor  # (trials, rows)
    weight: Tensor  # (trials, rows); a trial's weights sum to 1 over all ranks
    y_true: Tensor = torch.empty(0)  # the targets in their original units, for metrics


class BatchSampler(NamedTuple):
    """A table from which each trial draws `batch_size` rows, with replacement, per iteration."""

    x: Tensor  # (table rows, features), float64, before preprocessing
    row_indices: Tensor  # (trials, max rows), int32: each trial's rows of `x`
    y: Tensor  # (trials, max rows), float32: their preprocessed targets or class indices
    weight: Tensor  # (trials, max rows), float32: their class weights
    row_counts: Tensor  # (trials,)
    keys: Tensor  # (trials, 2)
    scaling: Tensor  # (trials, 5, features): the tensor arguments of `formulas.scale_features`
    squash: float
    batch_size: int
    target_dtype: torch.dtype
    compress: bool = True  # False skips the compression, if no row is outside the limits


def get_batch_dtype(batches: Batch | BatchSampler) -> torch.dtype:
    """Return the dtype of the features that a network receives."""
    return batches.x.dtype if isinstance(batches, Batch) else torch.float32


class MLPSpec(NamedTuple):
    """A multilayer perceptron. Each layer's weights are (outputs, inputs + 1), bias last."""

    widths: tuple[int, ...]  # from the features to the outputs
    activations: tuple[str, ...]  # one for each hidden layer

    @property
    def layer_sizes(self) -> list[int]:
        return [(fan_in + 1) * fan_out for fan_in, fan_out in pairwise(self.widths)]

    @property
    def max_width(self) -> int:
        return max(self.widths[1:])

    def forward(self, position: Tensor, x: Tensor) -> Tensor:
        """Map (trials, particles, dims) and `Batch.x` to (trials, particles, outputs, rows)."""
        layer_weights = zip(position.split(self.layer_sizes, 2), self.widths[1:], strict=True)
        layers = [weights.unflatten(2, (count, -1)) for weights, count in layer_weights]
        return apply_layers(layers, self.activations, x.mT.unsqueeze(1))


class ModuleSpec(NamedTuple):
    """Any other network, which only torch can run. `forward` is as in `MLPSpec`."""

    forward: Callable[[Tensor, Tensor], Tensor]
    max_width: int  # the approximate number of values per row in the widest layer
    compiled: bool = False  # whether to apply `torch.compile` to the forward pass and the loss


class Assignment(NamedTuple):
    """Each row's nearest centre. The first two tensors are valid only if they were requested."""

    labels: Tensor  # (trials, rows), int64; the first centre wins a tie
    squared_distances: Tensor  # (trials, rows)
    errors: Tensor  # (trials,), float64: the weighted sum of the squared distances

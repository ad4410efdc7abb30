"""One architecture with one weight vector per trial."""

from collections.abc import Sequence
from math import prod

import numpy as np
import torch
from torch import Tensor, nn

from swarmfit.backends.interface import Batch
from swarmfit.backends.losses import Loss
from swarmfit.compute.memory import require_memory
from swarmfit.compute.ranks import Ranks
from swarmfit.errors import InputError
from swarmfit.models import FeedForward
from swarmfit.network.vmap_fallback import vmap_or_loop


class Ensemble(nn.Module):
    """Copies of `module` whose flattened trainable parameters are `weights`, (trials, dims).

    The module always runs in evaluation mode, so that a loss depends on the weights alone. With
    `sample_shape`, it receives each row of features in that shape.
    """

    def __init__(
        self, module: nn.Module, trial_count: int, sample_shape: Sequence[int] = ()
    ) -> None:
        super().__init__()
        self.sample_shape = () if isinstance(module, FeedForward) else tuple(sample_shape)
        trainable_parameters = {
            name: parameter
            for name, parameter in module.named_parameters()
            if parameter.requires_grad
        }
        if not trainable_parameters:
            raise InputError(f"model: {type(module).__name__} has no parameters to train")
        self.shapes = {name: parameter.shape for name, parameter in trainable_parameters.items()}
        self.sizes = [prod(shape) for shape in self.shapes.values()]
        weights = nn.utils.parameters_to_vector(trainable_parameters.values()).detach()
        description = f"Training {trial_count} networks"
        require_memory(4 * trial_count * weights.nbytes, weights.device, description)
        self.weights = nn.Parameter(weights.repeat(trial_count, 1))
        self.module = module.requires_grad_(False).eval()
        self._forward_trials = vmap_or_loop(self._forward_one_network)
        self._forward_swarms = vmap_or_loop(self._forward_one_swarm)

    def train(self, mode: bool = True) -> Ensemble:
        """Ignore `mode`, so that the module stays in evaluation mode."""
        return self

    @property
    def is_feed_forward(self) -> bool:
        """Whether the module is exactly `FeedForward`. A subclass may override `forward`."""
        return type(self.module) is FeedForward

    def forward(self, x: Tensor) -> Tensor:
        """Map features, (trials, rows, features), to outputs, (trials, outputs, rows)."""
        if type(self.module) is FeedForward:
            return self.module.forward_layers(self.unflatten_weights(self.weights), x.mT)
        return self._forward_trials(self.weights, x)

    @property
    def max_width(self) -> int:
        """An estimate of the unit count of the widest layer."""
        return max(max(shape[:1], default=1) for shape in self.shapes.values())

    def forward_swarm(self, position: Tensor, x: Tensor) -> Tensor:
        """Return outputs, (trials, particles, outputs, rows), with `position` as the weights.

        Args:
            position: (trials, particles, dims).
            x: (trials, rows, features).
        """
        if type(self.module) is FeedForward:
            return self.module.forward_layers(self.unflatten_weights(position), x.mT.unsqueeze(1))
        return self._forward_swarms(position, x)

    @torch.no_grad()
    def compute_loss(self, loss: Loss, batch: Batch, ranks: Ranks) -> Tensor:
        """Return each trial's loss on its rows of `batch`, (trials,)."""
        sums = loss.sum_batch(self(batch.x)[:, None], batch)
        return loss.reduce_sums(ranks.all_reduce_sum(sums))[:, 0]

    def replicate_module(self, trial_count: int) -> Ensemble:
        """Return a new ensemble that shares the module, and starts from its initial weights."""
        for name in self.shapes:
            self.module.get_parameter(name).requires_grad_()
        return Ensemble(self.module, trial_count, self.sample_shape)

    def unflatten_weights(self, weights: Tensor) -> list[Tensor]:
        """Return views of `weights`, (..., dims), as the parameters, with the same leading axes."""
        chunks = zip(weights.split(self.sizes, -1), self.shapes.values(), strict=True)
        return [chunk.view(*weights.shape[:-1], *shape) for chunk, shape in chunks]

    def sample_initial_weights(self, generator: np.random.Generator, sample_count: int) -> Tensor:
        """Sample initial weights, (sample_count, dims), on the CPU.

        Matrices are normal with variance 1 / fan-in. Vectors, such as biases and the gains of
        normalization layers, are normal around the module's initial values.
        """
        shape = sample_count, sum(self.sizes)
        weights = torch.from_numpy(generator.standard_normal(shape, np.float32))
        for name, parameter in zip(self.shapes, self.unflatten_weights(weights), strict=True):
            if parameter.dim() > 2:
                parameter.div_(prod(parameter.shape[2:]) ** 0.5)
            else:
                parameter.mul_(0.1).add_(self.module.get_parameter(name).cpu())
        return weights

    def call_module(self, parameters: list[Tensor], x: Tensor) -> Tensor:
        """Map (rows, features) to (rows, outputs), with `parameters` as the trainable ones."""
        values = dict(zip(self.shapes, parameters, strict=True))
        x = x.unflatten(1, self.sample_shape) if self.sample_shape else x
        return torch.func.functional_call(self.module, values, x).reshape(len(x), -1)

    def _forward_one_swarm(self, position: Tensor, x: Tensor) -> Tensor:
        return vmap_or_loop(lambda weights: self._forward_one_network(weights, x))(position)

    def _forward_one_network(self, weights: Tensor, x: Tensor) -> Tensor:
        return self.call_module(self.unflatten_weights(weights), x).T

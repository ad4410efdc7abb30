"""Training an ensemble with Adam, as the gradient-based baseline for PSO."""

from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor

from swarmfit.backends.losses import Loss
from swarmfit.backends.torch.graphs import capture_graph
from swarmfit.compute.rng import create_generator
from swarmfit.config.methods import AdamConfig
from swarmfit.data.batches import TrainingSet
from swarmfit.network.config import get_fixed_penalty
from swarmfit.network.ensemble import Ensemble
from swarmfit.network.objective import TrainingLoss
from swarmfit.network.penalty_search import select_penalty

# One row with a large output makes the Poisson gradient exponentially large. Unclipped, that
# inflates Adam's second moments and stalls the training for thousands of iterations.
MAX_POISSON_GRADIENT_NORM = 10.0


class AdamTrainer:
    """Trains all trials of `ensemble` with one optimizer.

    Args:
        overrides: The fields of `AdamConfig` that the user has set.

    Attributes:
        selected_hyperparameters: The result of `select_hyperparameters`: `penalty`, (trials,).
    """

    def __init__(
        self, ensemble: Ensemble, training_set: TrainingSet, loss: Loss, overrides: dict[str, Any]
    ) -> None:
        defaults = {"iterations": 5000, "batch_size": 256} if training_set.is_large else {}
        self.ensemble, self.training_set = ensemble, training_set
        self.config = AdamConfig(**defaults | overrides)
        batches = training_set.make_batches(self.config.batch_size)
        self.objective = TrainingLoss(
            ensemble, loss, batches, training_set.compute_weight_decay(0), training_set.ranks
        )
        trial_indices = range(len(ensemble.weights))
        generators = (
            create_generator(training_set.seed, "start", trial) for trial in trial_indices
        )
        initial_weights = torch.cat(
            [ensemble.sample_initial_weights(generator, 1) for generator in generators]
        )
        self._initial_weights = ensemble.weights.detach().copy_(initial_weights).clone()
        self.optimizer = torch.optim.Adam([ensemble.weights], fused=True)
        self._gradient = torch.empty_like(self._initial_weights)
        compute_gradient = partial(_compute_gradient, self.objective, self._gradient)
        self._compute_gradient = capture_graph(compute_gradient, self._gradient.device)
        self.selected_hyperparameters: dict[str, Tensor] = {}

    def select_hyperparameters(self) -> None:
        """Select the penalty, unless it is fixed or selected. Call it before `run_iterations`."""
        if "penalty" not in self.selected_hyperparameters and self.config.penalty == "auto":
            loss, short_config = self.objective.loss, asdict(self.config)
            short_config["iterations"] = min(max(40, self.config.iterations // 5), 200)
            create_trainer = partial(AdamTrainer, loss=loss, overrides=short_config)
            self.selected_hyperparameters["penalty"] = select_penalty(
                self.ensemble, self.training_set, loss, create_trainer
            )
        penalty = self.selected_hyperparameters.get(
            "penalty", get_fixed_penalty(self.config.penalty)
        )
        self.objective.decay = self.training_set.compute_weight_decay(penalty)

    def fit_with_penalty(self, penalty: float) -> None:
        """Run all iterations with `penalty`, starting near the current weights."""
        self.objective.decay = self.training_set.compute_weight_decay(penalty)
        # A large penalty leaves units with zero weights and zero gradient, so they are perturbed.
        self.ensemble.weights.detach().add_(self._initial_weights, alpha=0.2)
        self.run_iterations(range(self.config.iterations))

    def run_iterations(self, iterations: range) -> None:
        """Take one step per index in `iterations`."""
        for iteration in iterations:
            self.prepare_step(iteration)
            self.optimizer.step()

    def prepare_step(self, iteration: int) -> None:
        """Set the gradient on the batch of `iteration`, and the learning rate for it."""
        self._compute_gradient(torch.tensor(iteration + 1, dtype=torch.int32))
        gradient = self.objective.ranks.all_reduce_sum(self._gradient)
        if self.objective.loss.name == "poisson":  # In float64, the norm cannot overflow.
            gradient = gradient.double().renorm(2, 0, MAX_POISSON_GRADIENT_NORM).float()
        weights, decay = self.ensemble.weights, self.objective.decay[:, None].float()
        weights.grad = gradient.addcmul(2 * decay, weights.detach())
        learning_rate = self.config.learning_rate * (1 - iteration / self.config.iterations)
        self.optimizer.param_groups[0].update(lr=learning_rate, weight_decay=0)


@torch.enable_grad()
def _compute_gradient(objective: TrainingLoss, gradient: Tensor, iteration: Tensor) -> None:
    """Write the gradient of the loss on this rank's batch for `iteration` into `gradient`."""
    ensemble, batch = objective.ensemble, objective.get_batch(iteration)
    losses = objective.loss.sum_batch(ensemble(batch.x)[:, None], batch)
    # Trials share no weights, so the gradient of their sum is the per-trial gradient.
    gradient.copy_(torch.autograd.grad(losses.sum(), ensemble.weights)[0])

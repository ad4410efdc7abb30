"""Training an ensemble with PSO, for both the command line and the estimators."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from swarmfit.backends.losses import BALANCED_CROSS_ENTROPY, Loss
from swarmfit.data.batches import TrainingSet
from swarmfit.network import decision_rule
from swarmfit.network.config import PSOTrainingConfig, get_fixed_penalty
from swarmfit.network.ensemble import Ensemble
from swarmfit.network.losses import resolve_loss
from swarmfit.network.low_rank import LowRankSwarms
from swarmfit.network.objective import TrainingLoss
from swarmfit.network.penalty_search import select_penalty

MAX_MULTIPLICATIONS_PER_STEP = 2**33  # Per trial; they take a fraction of a second.
MAX_LOW_RANK_ITERATIONS_PER_STEP = 30
# Fine-tuning is used only if it lowers the loss of every validation fold by this fraction.
MIN_FINE_TUNING_GAIN = 0.02


class PSOTrainer:
    """Trains all trials of `ensemble`, with one swarm per trial.

    A loss without a gradient is piecewise constant, so the swarm first minimizes a smooth loss (the
    warm-up) and then `loss` (fine-tuning). With `decision="cheapest"`, training is cost-sensitive:
    the warm-up yields probabilities, the class of minimum expected cost is predicted, and a trial
    is fine-tuned only if that lowers its validation loss.

    Args:
        overrides: The fields of `PSOTrainingConfig` that the user has set.
        compiled: Whether to use `torch.compile`.

    Attributes:
        selected_hyperparameters: Tensors with a trial axis, where they apply: `penalty`, the mask
            `fine_tuned`, and after the warm-up the cost matrix `decision`.
    """

    def __init__(
        self,
        ensemble: Ensemble,
        training_set: TrainingSet,
        loss: Loss,
        overrides: dict[str, Any],
        compiled: bool = False,
    ) -> None:
        self.ensemble, self.training_set, self.loss = ensemble, training_set, loss
        row_count, class_count = training_set.train.row_count, training_set.class_count
        self.config = config = PSOTrainingConfig.from_table(
            row_count, loss, class_count, ensemble.weights.shape[1], **overrides
        )
        self.swarm = config.create_swarm(ensemble, training_set.seed)
        self.warm_up_iteration_count = int(config.warm_up * config.iterations)
        self.is_cost_sensitive = bool(
            loss.is_discrete and self.warm_up_iteration_count and config.decision == "cheapest"
        )
        batches = training_set.make_batches(config.batch_size)
        self.objective = TrainingLoss(
            ensemble,
            loss,
            batches,
            training_set.compute_weight_decay(0),
            training_set.ranks,
            compiled,
        )
        if loss.differentiable:
            smooth_loss = loss
        elif class_count and not self.is_cost_sensitive:
            smooth_loss = BALANCED_CROSS_ENTROPY
        else:
            smooth_loss = resolve_loss("auto", class_count, training_set.target)
        self._smooth_objective = replace(self.objective, loss=smooth_loss)
        self.selected_hyperparameters: dict[str, Tensor] = {}

    @property
    def max_iterations_per_step(self) -> int:
        """The maximum number of iterations per step. Ctrl-C and checkpoints wait for its end."""
        if isinstance(self.swarm, LowRankSwarms):
            return MAX_LOW_RANK_ITERATIONS_PER_STEP
        row_count = self.config.batch_size or self.training_set.train.row_count
        is_fused = self.ensemble.is_feed_forward and self.loss.name and not self.swarm.update
        multiplication_count = self.swarm.position[0].numel() * row_count
        limit = MAX_MULTIPLICATIONS_PER_STEP // multiplication_count
        return max(1, min(2500 if is_fused else 250, limit))

    def select_hyperparameters(self) -> None:
        """Select the hyperparameters that are not yet selected. Call it before `run_iterations`."""
        selected, training_set = self.selected_hyperparameters, self.training_set
        with self.objective.create_execution_scope():
            has_smooth_phase = self.loss.differentiable or self.warm_up_iteration_count
            if self.config.penalty == "auto" and has_smooth_phase and "penalty" not in selected:
                smooth_loss, short_config = (
                    self._smooth_objective.loss,
                    self.config.get_penalty_search_settings(),
                )
                create_trainer = partial(PSOTrainer, loss=smooth_loss, overrides=short_config)
                selected["penalty"] = select_penalty(
                    self.ensemble, training_set, smooth_loss, create_trainer
                )
            if self.is_cost_sensitive and "fine_tuned" not in selected:
                selected["fine_tuned"] = self._validate_fine_tuning()
        fixed_penalty = get_fixed_penalty(self.config.penalty)
        self._smooth_objective.decay = training_set.compute_weight_decay(
            selected.get("penalty", fixed_penalty)
        )
        if self.loss.differentiable:
            self.objective.decay = self._smooth_objective.decay
        else:  # A count-based loss ignores the weights' scale, so a penalty would drive them to 0.
            self.objective.decay = training_set.compute_weight_decay(
                0 if self.loss.is_discrete else fixed_penalty
            )
        self._apply_cost_matrix()

    def fit_with_penalty(self, penalty: float) -> None:
        """Run all iterations with `penalty`, starting from the current swarm."""
        self.swarm.iteration, self.objective.decay = (
            0,
            self.training_set.compute_weight_decay(penalty),
        )
        self.run_iterations(self.config.iterations)

    @torch.no_grad()
    def run_iterations(self, iteration_count: int) -> Tensor:
        """Continue training, copy the best weights to the ensemble, and return their losses."""
        swarm, weights, config = self.swarm, self.ensemble.weights, self.config
        end, fine_tuning_mask = (
            swarm.iteration + iteration_count,
            self.selected_hyperparameters.get("fine_tuned"),
        )
        while swarm.iteration < end:
            is_warm_up = swarm.iteration < self.warm_up_iteration_count
            phase_end = self.warm_up_iteration_count if is_warm_up else end
            step_end = min(end, phase_end, swarm.iteration + self.max_iterations_per_step)
            is_separate_fit = is_warm_up and self.is_cost_sensitive
            swarm.rule = config.get_warm_up_config() if is_separate_fit else config
            objective = self._smooth_objective if is_warm_up else self.objective
            trial_mask = None if is_warm_up else fine_tuning_mask
            if trial_mask is None or trial_mask.any():
                is_stale = swarm.iteration in (0, self.warm_up_iteration_count)
                objective.minimize(swarm, step_end - swarm.iteration, is_stale)
            swarm.iteration, best_weights = step_end, swarm.get_best()[0]
            if trial_mask is not None:
                best_weights = best_weights.where(trial_mask[:, None], weights)
            weights.copy_(best_weights)
            if swarm.iteration == self.warm_up_iteration_count:
                self.fit_decision_rule()
        return swarm.get_best()[1]

    @torch.no_grad()
    def fit_decision_rule(self) -> None:
        """Fit the cost matrix of cost-sensitive training to the current weights, unless it is."""
        if self.is_cost_sensitive and "decision" not in self.selected_hyperparameters:
            matrix = decision_rule.fit_cost_matrix(self.loss, self.ensemble, self.training_set)
            self.selected_hyperparameters |= {} if matrix is None else {"decision": matrix}
            self._apply_cost_matrix()

    def _apply_cost_matrix(self) -> None:
        if "decision" in self.selected_hyperparameters:
            self.objective = replace(
                self.objective,
                loss=self.loss.with_decision_rule(self.selected_hyperparameters["decision"]),
            )

    def _validate_fine_tuning(self) -> Tensor:
        """Train on the validation folds; return the mask of trials that fine-tuning improves."""
        trial_count, training_set = len(self.ensemble.weights), self.training_set
        if training_set.validation_split is None:
            return torch.zeros(trial_count, dtype=torch.bool, device=self.ensemble.weights.device)
        fold_training_set, validation_batch = training_set.validation_split
        network_count = len(validation_batch.x)
        fold_ensemble = self.ensemble.replicate_module(network_count)
        iteration_count = min(max(2, self.config.iterations // 2), 5000)
        short_config = vars(self.config) | {"iterations": iteration_count}
        trainer = PSOTrainer(fold_ensemble, fold_training_set, self.loss, short_config)
        trainer.selected_hyperparameters["fine_tuned"] = torch.ones_like(
            validation_batch.weight[:, 0], dtype=torch.bool
        )
        if "penalty" in self.selected_hyperparameters:
            fold_count = network_count // trial_count
            trainer.selected_hyperparameters["penalty"] = self.selected_hyperparameters[
                "penalty"
            ].repeat_interleave(fold_count)
        trainer.select_hyperparameters()
        losses = []
        for phase_end in (trainer.warm_up_iteration_count, trainer.config.iterations):
            trainer.run_iterations(phase_end - trainer.swarm.iteration)
            losses.append(
                fold_ensemble.compute_loss(
                    trainer.objective.loss, validation_batch, training_set.ranks
                )
            )
        warm_up_loss, final_loss = losses
        has_improved = final_loss < warm_up_loss - MIN_FINE_TUNING_GAIN * warm_up_loss.abs()
        return has_improved.view(trial_count, -1).all(1)

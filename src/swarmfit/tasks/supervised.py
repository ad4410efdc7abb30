"""The part of training networks that does not depend on the optimizer."""

from typing import Any

import torch
from torch import Tensor

from swarmfit import models
from swarmfit.backends.torch.network import add_penalty
from swarmfit.config.run import RunConfig
from swarmfit.network.adam import AdamTrainer
from swarmfit.network.ensemble import Ensemble
from swarmfit.network.training import PSOTrainer
from swarmfit.storage.predictor import NetworkPredictor
from swarmfit.tasks.datamodule import TableDataModule
from swarmfit.tasks.evaluator import Evaluator
from swarmfit.tasks.holdout import HoldoutTask

CURVE_POINT_COUNT = 50
CURVE_METRICS = ("accuracy", "f1_macro", "rmse", "r2")


class SupervisedTask(HoldoutTask):
    """Trains one network for each trial. A training step is many iterations of all of them.

    Attributes:
        network_trainer: Trains the networks and selects their hyperparameters. A subclass sets it.
        monitor_batches: The fixed `train` and `test` batches on which the curves are measured.
    """

    loss_name: str
    network_trainer: PSOTrainer | AdamTrainer
    max_step_iterations = 250  # Ctrl-C and checkpoints wait for a step to end.
    supports_validation = True

    def __init__(self, data: TableDataModule, config: RunConfig) -> None:
        super().__init__(data, config)
        sample_shape = data.table.schema.sample_shape or [data.x.shape[1]]
        module = models.build_model(sample_shape, self.class_count or 1, config.seed, config.model)
        self.resolved_config = {"model": config.model, "loss": config.loss}
        self.ensemble = Ensemble(module, config.trials, sample_shape).to(data.x.device)
        self.monitor_batches = {
            "train": self.training_set.sample_batch(self.train_rows),
            "test": self.training_set.sample_batch(self.test_rows),
        }

    @property
    def selected_hyperparameters(self) -> dict[str, Tensor]:
        return self.network_trainer.selected_hyperparameters

    @property
    def iteration_counts(self) -> Tensor:
        """The number of iterations that each trial has run, (trials,)."""
        return torch.full((self.config.trials,), self.completed_units)

    def optimise(self, iterations: int) -> dict[str, Tensor]:
        """Train for `iterations`, and return the loss and other curve values, each (trials,)."""
        raise NotImplementedError

    def on_fit_start(self) -> None:
        with self.run_timer():
            self.network_trainer.select_hyperparameters()

    def run_step(self) -> None:
        curve_interval = max(1, self.total_units // CURVE_POINT_COUNT)
        iteration_count = min(
            curve_interval, self.max_step_iterations, self.total_units - self.completed_units
        )
        values = self.optimise(iteration_count)
        self.completed_units += iteration_count
        with self.pause_timer():
            evaluator = self.create_evaluator()
            for prefix, batch in self.monitor_batches.items():
                scores = evaluator.compute_scores([batch])
                values |= {f"{prefix}_{key}": scores[key] for key in CURVE_METRICS if key in scores}
            self.record_curve_point(self.completed_units, values)

    def validation_step(self, _: int) -> None:
        """Log `val_loss` and the other scores on the validation rows, as means over trials."""
        assert self.validation_rows is not None
        evaluator = self.create_evaluator()
        scores = evaluator.compute_scores(
            self.make_batches(self.training_set, self.validation_rows)
        )
        scores = {name: scores[name] for name in ("loss", *CURVE_METRICS) if name in scores}
        if self.user_metrics:
            batches = self.training_set.iterate_batches(self.validation_rows)
            scores |= evaluator.compute_metric_scores(batches, self.user_metrics)
        self.record_validation_point({f"val_{name}": values for name, values in scores.items()})

    def list_validation_metrics(self) -> list[str]:
        built_in_names = CURVE_METRICS[:2] if self.class_count else CURVE_METRICS[2:]
        names = ["loss", *built_in_names, *self.user_metrics]
        return [f"val_{name}" for name in names] if self.validation_rows else []

    def stop_early(self) -> None:
        self.total_units = self.completed_units

    def create_evaluator(self) -> Evaluator:
        decision = self.selected_hyperparameters.get("decision")
        return Evaluator(self.training_set, self.ensemble, self.loss, decision)

    def create_predictor(self, evaluator: Evaluator) -> NetworkPredictor:
        schema, inputs = self.data.table.schema, self.training_set.inputs
        target, spec = self.training_set.target, self.config.model
        return NetworkPredictor(schema, inputs, target, self.ensemble, spec, evaluator.decision)

    def compute_training_scores(self, train_loss: Tensor) -> dict[str, Tensor]:
        selected = self.selected_hyperparameters
        return {
            self.loss_name: self._add_penalty(train_loss),
            "iterations": self.iteration_counts,
            **{name: selected[name] for name in ("penalty", "fine_tuned") if name in selected},
        }

    def compute_monitor_loss(self) -> Tensor:
        """Return the penalized training loss on the `train` monitor batch, (trials,)."""
        loss, batch = self.network_trainer.objective.loss, self.monitor_batches["train"]
        return self._add_penalty(self.ensemble.compute_loss(loss, batch, self.ranks))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["choices"] = self.network_trainer.selected_hyperparameters

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        hyperparameters = checkpoint.get("choices", {})  # Format 1 has none.
        self.network_trainer.selected_hyperparameters = {
            name: value.to(self.data.x.device) for name, value in hyperparameters.items()
        }

    def _add_penalty(self, loss: Tensor) -> Tensor:
        weights, decay = self.ensemble.weights.detach(), self.network_trainer.objective.decay
        return add_penalty(loss[:, None], weights[:, None], decay)[:, 0]

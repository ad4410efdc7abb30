"""`method=fnn_pso`: networks trained by particle swarm optimization."""

from dataclasses import asdict
from math import inf

import torch
from torch import Tensor

from swarmfit.config.run import RunConfig
from swarmfit.network.training import PSOTrainer
from swarmfit.swarm import Swarm
from swarmfit.swarm.loop import require_finite_loss
from swarmfit.tasks.base import TaskResult
from swarmfit.tasks.datamodule import TableDataModule
from swarmfit.tasks.snapshots import SwarmSnapshots
from swarmfit.tasks.supervised import SupervisedTask
from swarmfit.tasks.swarm_optimizer import MultiTrialPSO

MIN_RELATIVE_IMPROVEMENT = 1e-4  # for early stopping with `pso.patience`


class SwarmTask(SupervisedTask):
    """Trains each trial's network with its own swarm.

    Attributes:
        lowest: Each trial's loss at its last improvement, (trials,).
        progressed: The iteration of that improvement.
        stopped: The iteration at which early stopping ended the trial, or 0.
    """

    loss_name = "gbest_loss"
    network_trainer: PSOTrainer

    # The names of these buffers are keys in checkpoints.
    lowest: Tensor
    progressed: Tensor
    stopped: Tensor

    def __init__(self, data: TableDataModule, config: RunConfig) -> None:
        super().__init__(data, config)
        self.network_trainer = PSOTrainer(
            self.ensemble, self.training_set, self.loss, config.pso, config.compile
        )
        pso_config, self.swarm = self.network_trainer.config, self.network_trainer.swarm
        self.total_units, self.patience = pso_config.iterations, pso_config.patience
        self.max_step_iterations = self.network_trainer.max_iterations_per_step
        self.resolved_config["pso"] = asdict(pso_config)
        self.register_buffer("lowest", torch.full((config.trials,), inf))
        self.register_buffer("progressed", torch.zeros(config.trials, dtype=torch.int64))
        self.register_buffer("stopped", torch.zeros(config.trials, dtype=torch.int64))

    @property
    def iteration_counts(self) -> Tensor:
        return self.stopped.where(self.stopped > 0, self.completed_units)

    def configure_optimizers(self) -> MultiTrialPSO:
        return MultiTrialPSO(self.network_trainer)

    def configure_callbacks(self) -> list[SwarmSnapshots]:
        return [SwarmSnapshots()] if isinstance(self.swarm, Swarm) else []

    def get_backend_name(self) -> str:
        if not isinstance(self.swarm, Swarm):
            return "torch"
        return self.network_trainer.objective.network.get_backend_name()

    def run_step(self) -> None:
        with self.network_trainer.objective.create_execution_scope():
            super().run_step()

    def stop_early(self) -> None:
        super().stop_early()
        self.network_trainer.fit_decision_rule()

    @torch.no_grad()
    def optimise(self, iterations: int) -> dict[str, Tensor]:
        network_trainer, weights = self.network_trainer, self.ensemble.weights
        previous_weights = weights.clone() if self.patience else weights
        optimizer = self.optimizers()
        assert not isinstance(optimizer, list)
        loss = optimizer.step(iteration_count=iterations)
        if self.patience:  # A stopped trial keeps its weights, as it would if it ran alone.
            weights.copy_(previous_weights.where(self.stopped[:, None] > 0, weights))
        if (
            self.patience
            or network_trainer.warm_up_iteration_count
            or network_trainer.config.batch_size
        ):
            # Every point of the curve must use the same loss and the same rows.
            loss = self.compute_monitor_loss()
        if self.patience and self.completed_units >= network_trainer.warm_up_iteration_count:
            self._stop_stalled_trials(
                loss.float(), self.completed_units + iterations, self.patience
            )
        return {self.loss_name: loss, "diversity": self.swarm.compute_diversity()}

    def compute_result(self) -> TaskResult:
        require_finite_loss(self.swarm.get_best()[1])
        return super().compute_result()

    def _stop_stalled_trials(self, loss: Tensor, iteration: int, patience: int) -> None:
        is_improved = loss + MIN_RELATIVE_IMPROVEMENT * loss.abs() < self.lowest
        self.lowest = loss.where(is_improved, self.lowest)
        self.progressed.masked_fill_(is_improved, iteration)
        is_stalled = (iteration - self.progressed >= patience) & (self.stopped == 0)
        if self.stopped.masked_fill_(is_stalled, iteration).all():
            self.total_units = iteration

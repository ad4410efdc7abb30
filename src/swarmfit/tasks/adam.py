"""`method=fnn_adam`: the same networks trained by gradient descent, as a baseline for PSO."""

from dataclasses import asdict

import torch
from torch import Tensor

from swarmfit.config.run import RunConfig
from swarmfit.errors import InputError
from swarmfit.network.adam import AdamTrainer
from swarmfit.tasks.datamodule import TableDataModule
from swarmfit.tasks.supervised import SupervisedTask


class AdamTask(SupervisedTask):
    """Trains each trial's network with Adam."""

    loss_name = "train_loss"
    network_trainer: AdamTrainer

    def __init__(self, data: TableDataModule, config: RunConfig) -> None:
        super().__init__(data, config)
        if not self.loss.differentiable:
            raise InputError(f"loss={config.loss} has no gradient, so it requires method=fnn_pso")
        self.network_trainer = AdamTrainer(self.ensemble, self.training_set, self.loss, config.adam)
        adam_config = self.network_trainer.config
        self.total_units, self.resolved_config["adam"] = adam_config.iterations, asdict(adam_config)

    def configure_optimizers(self) -> torch.optim.Adam:
        return self.network_trainer.optimizer

    def optimise(self, iterations: int) -> dict[str, Tensor]:
        optimizer = self.optimizers()
        assert not isinstance(optimizer, list)
        for iteration in range(self.completed_units, self.completed_units + iterations):
            self.network_trainer.prepare_step(iteration)
            optimizer.step()
        return {self.loss_name: self.compute_monitor_loss()}

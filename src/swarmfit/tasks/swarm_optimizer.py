"""The swarms of many trials as an optimizer, so that Lightning steps and checkpoints them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from swarmfit.network.training import PSOTrainer


class MultiTrialPSO(Optimizer):
    """Optimizes the weights of the ensemble of `trainer`, (trials, dims), with its swarms."""

    def __init__(self, trainer: PSOTrainer) -> None:
        super().__init__([trainer.ensemble.weights], {})
        self.trainer, self.swarm = trainer, trainer.swarm

    def step(self, closure: Callable[[], Any] | None = None, iteration_count: int = 1) -> Tensor:  # type: ignore[override]
        """Run `iteration_count` iterations in one fused call, and return the best losses.

        The swarms evaluate the trainer's loss. Lightning's `closure` only runs its hooks.
        """
        if closure is not None:
            closure()
        return self.trainer.run_iterations(iteration_count)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "swarms": [self.swarm.state_dict()]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.swarm.load_state_dict(*state_dict["swarms"])

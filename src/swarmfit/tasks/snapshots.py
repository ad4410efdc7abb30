"""The callback that records a swarm's positions, for the figure of the search over time."""

from typing import Any

import torch
from pytorch_lightning import Callback

from swarmfit.tasks.base import concatenate_by_key

SNAPSHOT_FRACTIONS = (0, 0.02, 0.06, 0.15, 0.35, 0.65, 1)  # of the total iterations
MAX_SNAPSHOT_PARTICLES, MAX_SNAPSHOT_DIMS = 50, 500


class SwarmSnapshots(Callback):
    """Stores the first trial's positions whenever a `SwarmTask` passes a `SNAPSHOT_FRACTIONS`."""

    def on_train_start(self, trainer: Any, task: Any) -> None:
        self._save_snapshot_if_due(task)

    def on_train_batch_end(self, trainer: Any, task: Any, *_: Any) -> None:
        self._save_snapshot_if_due(task)

    def _save_snapshot_if_due(self, task: Any) -> None:
        last_saved = task.snapshots.get("swarm_iteration", [-1])[-1]
        iteration, position = task.completed_units, task.swarm.position
        if any(
            last_saved < fraction * task.total_units <= iteration for fraction in SNAPSHOT_FRACTIONS
        ):
            dim_step = -(-position.shape[2] // MAX_SNAPSHOT_DIMS)
            snapshot = {
                "swarm": position[:1, :MAX_SNAPSHOT_PARTICLES, ::dim_step].to("cpu", copy=True),
                "swarm_iteration": torch.tensor([iteration]),
            }
            task.snapshots = concatenate_by_key(task.snapshots, snapshot)

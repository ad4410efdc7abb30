"""The interface between a method and the experiment that runs it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningModule
from torch import Tensor

from swarmfit.config.run import RunConfig
from swarmfit.storage.predictor import Columns, Predictor
from swarmfit.tasks.datamodule import TableDataModule
from swarmfit.tasks.timing import measure_time


@dataclass
class TaskResult:
    """The outputs of a finished task.

    Attributes:
        metrics: Scores by name, each (trials,).
        predictions: The columns of each CSV file, by file name, for this rank's rows.
        details: The arrays for figures.
        result_fields: The fields of `Results` that depend on the kind of task.
    """

    model: Predictor
    metrics: dict[str, Tensor]
    predictions: dict[str, Columns]
    details: dict[str, Tensor]
    result_fields: dict[str, Any]


class Task(LightningModule):
    """A job of `total_units` iterations or trials, run in steps, with all trials on one axis.

    Attributes:
        completed_units: The units finished so far. A checkpoint can follow any step.
        resolved_config: The effective config, by section, with defaults filled in.
        supports_validation: Whether a step advances all trials, so that they can be validated.
        has_callbacks: Whether the config has callbacks, which read the values of `log_dict`.
        snapshots: Intermediate states, for the figures that show the search over time.
        curves: By name, the values of every trial at each of `curve_iterations`.
    """

    progress_unit = "iterations"
    needs_target = True
    supports_validation = False
    has_callbacks = False
    total_units: int
    resolved_config: dict[str, Any]

    def __init__(self, data: TableDataModule, config: RunConfig) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.data, self.config, self.ranks = data, config, data.ranks
        self.completed_units, self.fit_seconds = 0, 0.0
        self.curve_iterations: list[int] = []
        self.curves: dict[str, list[Tensor]] = {}
        self.snapshots: dict[str, Tensor] = {}

    def run_step(self) -> None:
        """Run the next units of work, and add their number to `completed_units`."""
        raise NotImplementedError

    def compute_result(self) -> TaskResult:
        """Score the fitted model, and collect its predictions."""
        raise NotImplementedError

    def list_validation_metrics(self) -> list[str]:
        """Return the names that `validation_step` logs."""
        return []

    def stop_early(self) -> None:
        """Make the completed units the whole job, if the task has a result without the others."""

    def get_backend_name(self) -> str:
        """Return the name of the backend that does the fitting."""
        return "torch"

    def training_step(self, step: int) -> None:
        if self.completed_units < self.total_units:
            with self.run_timer():
                self.run_step()
        self.trainer.should_stop |= self.completed_units >= self.total_units

    @contextmanager
    def run_timer(self) -> Iterator[None]:
        """Add the duration of a block to `fit_seconds`."""
        with measure_time(self.data.x) as duration:
            yield
        self.fit_seconds += duration.seconds

    @contextmanager
    def pause_timer(self) -> Iterator[None]:
        """Exclude a block within `run_timer` from `fit_seconds`."""
        with measure_time(self.data.x) as duration:
            yield
        self.fit_seconds -= duration.seconds

    def record_curve_point(self, iteration: int, values: dict[str, Tensor]) -> None:
        """Append `values`, each (trials,), to the curves, and log their means and deviations."""
        stacked = torch.stack([value.float() for value in values.values()]).cpu()
        self.curve_iterations.append(iteration)
        for name, value in zip(values, stacked, strict=True):
            self.curves.setdefault(name, []).append(value)
        deviations, means = torch.std_mean(stacked, 1, correction=int(stacked.shape[1] > 1))
        scalars = dict(zip((f"{name}/mean" for name in values), means, strict=True))
        scalars |= zip((f"{name}/std" for name in values), deviations, strict=True)
        if self.has_callbacks and self.supports_validation:  # Loggers take `step` as their x axis.
            self.log_dict(scalars | {"step": torch.tensor(float(iteration))})
        else:  # `log_dict` would add 15% to a small run, and takes one point in each step.
            for logger in self.loggers:
                logger.log_metrics({key: float(value) for key, value in scalars.items()}, iteration)

    def record_validation_point(self, values: dict[str, Tensor]) -> None:
        """Set the latest point of the curves of `values`, each (trials,), and log their means."""
        means = {"step": torch.tensor(float(self.completed_units))}
        for name, value in values.items():
            point, points = value.float().cpu(), self.curves.setdefault(name, [])
            skipped_count = len(self.curve_iterations) - len(points)  # with `val_check_interval`
            points += [torch.full_like(point, torch.nan)] * skipped_count
            points[-1], means[name] = point, point.nanmean()
        self.log_dict(means, batch_size=1)

    def get_curve_arrays(self) -> dict[str, np.ndarray]:
        """Return the curves, each (trials, points), their iterations and the snapshots."""
        curves = {
            f"curve_{name}": torch.stack(points, 1).numpy() for name, points in self.curves.items()
        }
        snapshots = {name: tensor.numpy() for name, tensor in self.snapshots.items()}
        return {"iteration": np.array(self.curve_iterations), **curves, **snapshots}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["progress"] = {
            "done": self.completed_units,
            "total": self.total_units,
            "seconds": self.fit_seconds,
            "curve_iterations": self.curve_iterations,
            "curves": self.curves,
        }
        checkpoint["story"] = self.snapshots

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        progress = checkpoint["progress"]
        self.completed_units, self.total_units = progress["done"], progress["total"]
        self.fit_seconds = progress["seconds"]
        self.curve_iterations, self.curves = progress["curve_iterations"], progress["curves"]
        self.snapshots = checkpoint.get("story", {})  # Format 1 has none.


def concatenate_by_key(earlier: dict[str, Tensor], later: dict[str, Tensor]) -> dict[str, Tensor]:
    """Concatenate the tensors of each key along axis 0. For a scalar, keep the one in `later`."""
    return {
        name: torch.cat([earlier[name], value]) if earlier and value.dim() else value
        for name, value in later.items()
    }

"""The splits, preprocessing and loss of any method that is scored on held-out rows."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from swarmfit.backends.interface import Batch
from swarmfit.backends.losses import Loss
from swarmfit.config.run import FORMAT_2_ROBUST, RunConfig
from swarmfit.data.batches import TrainingSet, TrialSubset
from swarmfit.errors import InputError
from swarmfit.network.losses import resolve_loss
from swarmfit.network.metric_adapter import create_metric
from swarmfit.storage.predictor import NetworkPredictor
from swarmfit.tasks.base import Task, TaskResult
from swarmfit.tasks.datamodule import TableDataModule
from swarmfit.tasks.evaluator import Evaluator
from swarmfit.tasks.result_evaluator import ResultEvaluator


class HoldoutTask(Task):
    """Fits one model for each trial, with a separate split and preprocessing.

    Attributes:
        train_rows, test_rows: Each trial's rows to fit and to score.
        validation_rows: The rows that `split.monitor` takes from the training rows, or `None`.
        user_metrics: The torchmetrics of `config.metrics`, by name.
    """

    def __init__(self, data: TableDataModule, config: RunConfig) -> None:
        super().__init__(data, config)
        schema = data.table.schema
        self.class_count = len(schema.classes)
        if self.class_count == 1:
            raise InputError(
                f"The target {schema.target!r} has 1 class; expected at least 2. Set dataset.target"
            )
        if config.scale == FORMAT_2_ROBUST:
            data.drop_format_2_codes()
        self.train_rows, self.validation_rows, self.test_rows = data.split_rows(
            config.split, config.trials, config.seed
        )
        self.training_set = self.build_training_set(config.scale, config.loss)
        self.loss = self.resolve_loss(self.training_set)
        if not self.loss.is_additive and self.ranks.size > 1:
            raise InputError(
                "A custom loss function needs all rows in one batch, so trainer.devices must be 1; "
                f"got {self.ranks.size} ranks"
            )
        self.user_metrics = {
            name: create_metric(f"metrics.{name}", spec, self.class_count)
            for name, spec in config.metrics.items()
        }

    @property
    def selected_hyperparameters(self) -> dict[str, Tensor]:
        """What training selected for each trial, by name."""
        return {}

    def create_evaluator(self) -> Evaluator:
        """Return the evaluator of the current models."""
        raise NotImplementedError

    def create_predictor(self, evaluator: Evaluator) -> NetworkPredictor:
        """Return the fitted models, which `evaluator` scores, for storage."""
        raise NotImplementedError

    def compute_training_scores(self, train_loss: Tensor) -> dict[str, Tensor]:
        """Return scores of the training itself, given the loss on training rows, each (trials,)."""
        return {}

    def compute_result(self) -> TaskResult:
        return ResultEvaluator(self).compute_result()

    def build_training_set(self, scale: str, loss: Any) -> TrainingSet:
        """Fit the preprocessing on the training rows, for these values of the config keys."""
        config, table = self.config, self.data.table
        return TrainingSet(
            self.train_rows,
            self.class_count,
            scale=scale,
            squash=config.squash,
            log_target=config.log_target,
            loss=loss,
            indicators=table.schema.indicators,
            class_weight=config.class_weight,
            split_constraint=table.split_constraint,
            seed=config.seed,
        )

    def resolve_loss(self, training_set: TrainingSet) -> Loss:
        """Return `config.loss` for outputs in the units of the target of `training_set`."""
        subsets = filter(None, (self.train_rows, self.validation_rows, self.test_rows))
        has_padding = any(subset.global_counts.unique().numel() > 1 for subset in subsets)
        return resolve_loss(self.config.loss, self.class_count, training_set.target, has_padding)

    def make_batches(self, training_set: TrainingSet, subset: TrialSubset) -> Iterable[Batch]:
        """Return batches that cover `subset`: a single one if the loss is not additive."""
        if self.loss.is_additive:
            return training_set.iterate_batches(subset)
        return [training_set.make_full_batch(subset)]

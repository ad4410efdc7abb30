"""`method=sklearn`, `random_forest` and `gradient_boosting`, on the splits of the networks."""

from copy import copy
from typing import Any, ClassVar

import torch

from swarmfit.compute.rng import create_generator
from swarmfit.config.run import RunConfig
from swarmfit.data.preprocess import Target
from swarmfit.errors import InputError
from swarmfit.import_policy import instantiate
from swarmfit.network.decision_rule import fit_cost_matrix
from swarmfit.network.estimator_ensemble import EstimatorEnsemble
from swarmfit.storage.predictor import NetworkPredictor
from swarmfit.tasks.datamodule import TableDataModule
from swarmfit.tasks.evaluator import Evaluator
from swarmfit.tasks.holdout import HoldoutTask


class EstimatorTask(HoldoutTask):
    """Fits the scikit-learn estimator in `config.estimator`, for one trial in each step.

    A checkpoint contains no pickled code, so a resumed run fits every trial again.

    Attributes:
        class_paths: The estimator's class for each kind of task, in place of `estimator._target_`.
    """

    progress_unit = "trials"
    class_paths: ClassVar[dict[str, str]] = {}

    def __init__(self, data: TableDataModule, config: RunConfig) -> None:
        super().__init__(data, config)
        if self.ranks.size > 1:
            raise InputError(f"A scikit-learn method runs on one rank; got {self.ranks.size}")
        task = str(data.table.schema.task)
        self.spec = config.estimator | (
            {"_target_": self.class_paths[task]} if self.class_paths else {}
        )
        self._check_estimator(self._create_estimator(0), task)
        self.total_units, self.resolved_config = config.trials, {}
        # The baselines keep a network's target transform. An estimator gets the raw target.
        self.linear_training_set = copy(self.training_set)
        if not self.class_count:
            rows = self.train_rows
            self.linear_training_set.target = Target.from_training_rows(
                rows.y, rows.row_mask, "standard", False, "squared_error", self.ranks
            )
        self.estimators = EstimatorEnsemble([], self.class_count, self.linear_training_set.target)

    def create_evaluator(self) -> Evaluator:
        training_set = self.linear_training_set
        loss = self.resolve_loss(training_set)
        evaluator = Evaluator(training_set, self.estimators, loss)
        if loss.is_discrete:
            evaluator.decision = fit_cost_matrix(loss, self.estimators, training_set)
        return evaluator

    def create_predictor(self, evaluator: Evaluator) -> NetworkPredictor:
        inputs, target = self.training_set.inputs, self.linear_training_set.target
        return NetworkPredictor(
            self.data.table.schema, inputs, target, self.estimators, self.spec, evaluator.decision
        )

    def get_backend_name(self) -> str:
        return "scikit-learn"

    def configure_optimizers(self) -> None:
        return None

    def run_step(self) -> None:
        trial, rows = self.completed_units, self.train_rows
        x, y = rows.x[rows.row_mask[trial]], rows.y[rows.row_mask[trial]]
        x = self.training_set.inputs.select_trial(trial).transform_table(x, torch.float32)
        fit_options = {}
        if (class_weights := self.training_set.class_weights) is not None:
            fit_options["sample_weight"] = class_weights[trial, y].numpy(force=True)
        estimator = self._create_estimator(trial)
        try:
            estimator.fit(x.numpy(force=True), y.numpy(force=True), **fit_options)
        except (ValueError, TypeError) as error:
            raise InputError(f"estimator: {error}") from error
        self.estimators.estimators.append(estimator)
        self.completed_units += 1

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        pass

    def _create_estimator(self, trial: int) -> Any:
        seed = int(create_generator(self.config.seed, "estimator", trial).integers(2**31))
        estimator = instantiate("estimator", self.spec)
        parameters = estimator.get_params() if hasattr(estimator, "get_params") else {}
        unset_seeds = {
            name: seed
            for name, value in parameters.items()
            if name.endswith("random_state") and value is None
        }
        return estimator.set_params(**unset_seeds) if unset_seeds else estimator

    def _check_estimator(self, estimator: Any, task: str) -> None:
        expected_type = "classifier" if task == "classification" else "regressor"
        has_tags = hasattr(estimator, "__sklearn_tags__")
        if not has_tags or estimator.__sklearn_tags__().estimator_type != expected_type:
            raise InputError(
                f"estimator._target_ must name a scikit-learn {expected_type} for task={task}; "
                f"got {self.spec['_target_']}"
            )


class RandomForestTask(EstimatorTask):
    class_paths: ClassVar = {
        "classification": "sklearn.ensemble.RandomForestClassifier",
        "regression": "sklearn.ensemble.RandomForestRegressor",
    }


class GradientBoostingTask(EstimatorTask):
    class_paths: ClassVar = {
        "classification": "sklearn.ensemble.HistGradientBoostingClassifier",
        "regression": "sklearn.ensemble.HistGradientBoostingRegressor",
    }

"""The scores, baselines, predictions and figure data of a finished `HoldoutTask`."""

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from swarmfit.data.column_statistics import sample_rows
from swarmfit.data.preprocess import STANDARDIZING_SCALES
from swarmfit.data.table import Categorical
from swarmfit.data.target_leakage import find_leaking_columns
from swarmfit.errors import SwarmfitWarning, format_items
from swarmfit.network import baselines
from swarmfit.network.decision_rule import fit_cost_matrix
from swarmfit.storage.predictor import Columns, NetworkPredictor
from swarmfit.tasks.base import TaskResult
from swarmfit.tasks.evaluator import MAX_RANKING_ROWS, Evaluator, concatenate_over_ranks
from swarmfit.tasks.importance import compute_permutation_importance
from swarmfit.tasks.messages import describe_hyperparameters, describe_preprocessing, describe_split

if TYPE_CHECKING:
    from swarmfit.tasks.holdout import HoldoutTask

MAX_STORED_PROBABILITIES = 50_000  # rows × classes, from as many trials as fit


class ResultEvaluator:
    """Builds the `TaskResult` of `task` from its fitted models."""

    def __init__(self, task: HoldoutTask) -> None:
        self.task, self.data, self.config, self.ranks = task, task.data, task.config, task.ranks
        self.train_rows, self.test_rows = task.train_rows, task.test_rows
        self.class_count, self.evaluator = task.class_count, task.create_evaluator()
        self.training_set, self.model = self.evaluator.training_set, self.evaluator.model

    @torch.no_grad()
    def compute_result(self) -> TaskResult:
        training_set, schema = self.training_set, self.data.table.schema
        hyperparameters, scores = self.task.selected_hyperparameters, self._compute_scores()
        self._warn_of_target_leakage()
        self._warn_of_failed_trials(scores)

        model = self.task.create_predictor(self.evaluator)
        predictions = {
            "predictions.csv": self._predict_out_of_sample(model),
            "splits.csv": self._build_split_columns(),
        }
        if (test_table := self.data.test_table) and self.test_rows.x is not self.data.x:
            predictions["test_predictions.csv"] = test_table.add_key_columns(
                model.predict_columns(self.test_rows.x)
            )
        result_fields = {
            "task": schema.task,
            "split": self._summarize_split(),
            "baselines": self._score_baselines() if self.config.baselines else {},
            "remarks": [
                *describe_split(
                    self.config.split, training_set.split_constraint, self.config.trials
                ),
                *self.data.messages,
                *describe_preprocessing(schema, training_set),
                *describe_hyperparameters(schema, hyperparameters, self._select_reported_classes()),
            ],
        }
        return TaskResult(model, scores, predictions, self._compute_details(), result_fields)

    def _select_reported_classes(self) -> list[int]:
        """Return the classes for precision, recall and AUC: the rarer of two, or else all."""
        if self.class_count != 2:
            return list(range(self.class_count))
        local_counts = torch.stack([(self.train_rows.y == code).sum() for code in (0, 1)])
        first_count, second_count = self.ranks.all_reduce_sum(local_counts)
        return [0 if first_count < second_count else 1]

    def _compute_scores(self) -> dict[str, Tensor]:
        """Return the held-out scores, the training scores and the selected hyperparameters."""
        scores = self._score_held_out_rows(self.evaluator)
        train_batches = self.task.make_batches(self.training_set, self.train_rows)
        train_scores = self.evaluator.compute_scores(train_batches)
        main_metric = "accuracy" if self.class_count else "rmse"
        scores[f"train_{main_metric}"] = train_scores[main_metric]
        return scores | self.task.compute_training_scores(train_scores["loss"])

    def _score_held_out_rows(self, evaluator: Evaluator) -> dict[str, Tensor]:
        training_set, reported_classes = evaluator.training_set, self._select_reported_classes()
        batches = self.task.make_batches(training_set, self.test_rows)
        scores = evaluator.compute_scores(batches, reported_classes)
        if reported_classes:
            ranking_batch = training_set.sample_batch(self.test_rows, MAX_RANKING_ROWS)
            scores |= evaluator.compute_ranking_scores(ranking_batch, reported_classes)
        loss = scores.pop("loss")
        if self.config.split.validation:
            scores["validation_loss"] = loss
        elif not self.task.loss.differentiable:
            scores["cost"] = loss
        if metrics := self.task.user_metrics:
            batches = training_set.iterate_batches(self.test_rows)
            scores |= evaluator.compute_metric_scores(batches, metrics)
        return scores

    def _score_baselines(self) -> dict[str, dict[str, list[float]]]:
        """Score the baselines on the same rows, each with a decision rule fitted for it."""
        training_set = self.task.training_set
        if self.config.scale not in STANDARDIZING_SCALES:
            training_set = self.task.build_training_set("robust", self.task.loss.name)
        results = {}
        for name, fit_baseline in (
            ("constant", baselines.fit_constant_model),
            ("linear", baselines.fit_linear_model),
        ):
            evaluator = Evaluator(training_set, fit_baseline(training_set), self.task.loss)
            if self.task.loss.is_discrete:
                evaluator.decision = fit_cost_matrix(self.task.loss, evaluator.model, training_set)
            scores = self._score_held_out_rows(evaluator)
            results[name] = {metric: values.double().tolist() for metric, values in scores.items()}
        return results

    def _warn_of_target_leakage(self) -> None:
        train, schema = self.train_rows, self.data.table.schema
        x, y = (
            sample_rows(tensor, train.row_mask[0], self.ranks).numpy(force=True)
            for tensor in (train.x, train.y)
        )
        if names := find_leaking_columns(schema, x, y):
            message = (
                f"Possible target leakage: {format_items(names)} determines {schema.target!r}. "
                "If it is not available at prediction time, exclude it with dataset.drop"
            )
            warnings.warn(message, SwarmfitWarning, stacklevel=1)

    def _warn_of_failed_trials(self, scores: dict[str, Tensor]) -> None:
        errors = scores["log_loss" if self.class_count else "rmse"]
        if failure_count := int((~errors.isfinite()).sum()):
            message = (
                f"{failure_count} of {self.config.trials} trials failed: their scores are not "
                "finite, and are excluded from the means"
            )
            warnings.warn(message, SwarmfitWarning, stacklevel=1)

    def _summarize_split(self) -> dict[str, Any]:
        split, kind = self.config.split, self.training_set.split_constraint.kind
        shares_test_rows = self.test_rows.x is not self.data.x or split.shared or kind == "time"
        return {
            "train": self.train_rows.row_count,
            "test": self.test_rows.row_count,
            "fixed": shares_test_rows and not split.folds,
            "scored_on": "validation" if split.validation else "test",
            "kind": kind,
            "folds": split.folds,
        }

    def _predict_out_of_sample(self, model: NetworkPredictor) -> Columns:
        """Predict each row with the trials that did not train on it, or with all if none."""
        table = self.data.table
        is_seen = self.train_rows.row_mask
        if self.task.validation_rows is not None:
            is_seen = is_seen | self.task.validation_rows.row_mask
        is_unseen = ~table.insert_blank_rows(is_seen.T, False).T
        is_held_out = is_unseen.any(0)
        x = table.insert_blank_rows(self.data.x, torch.nan)
        leading_columns = {"prediction": None, "held_out": is_held_out.numpy(force=True)}
        return table.add_key_columns(
            leading_columns | model.predict_columns(x, is_unseen | ~is_held_out)
        )

    def _build_split_columns(self) -> Columns:
        """Return the columns of `splits.csv`: each row's role in each trial, empty if unused."""
        table, roles = self.data.table, self.train_rows.row_mask.to(torch.int8) - 1
        if self.test_rows.x is self.data.x:
            roles += 2 * self.test_rows.row_mask
        if self.task.validation_rows is not None:
            roles += 3 * self.task.validation_rows.row_mask
        role_names = ["train", "test", "validation"]
        if self.config.split.validation:
            role_names = ["train", "validation", "monitor"]
        role_codes: np.ndarray = table.insert_blank_rows(roles.T, -1).T.numpy(force=True)
        return table.add_key_columns(
            {
                f"trial_{trial}": Categorical(codes, role_names)
                for trial, codes in enumerate(role_codes)
            }
        )

    def _compute_details(self) -> dict[str, Tensor]:
        """Return the arrays for figures. `truth` and `predicted` are the first trial's."""
        x, y, weight, y_true = self.training_set.sample_batch(self.test_rows)
        outputs = self.model(x)
        y_predicted = self.evaluator.decode_outputs(outputs)
        local_pairs = torch.stack([y_true[0], y_predicted[0]])[:, weight[0] > 0]
        y_true, y_predicted = torch.cat(self.ranks.all_gather(local_pairs.cpu()), 1)
        details = {"truth": y_true, "predicted": y_predicted}
        details["importance"] = compute_permutation_importance(
            self.model, self.training_set, self.test_rows, self.data.table.schema.encoded_widths
        )
        if self.class_count:
            details |= self._collect_probabilities(outputs, y, weight)
            details["confusion"] = self._compute_confusion_matrix()
        return details

    def _compute_confusion_matrix(self) -> Tensor:
        """Count all trials' held-out rows by (true class, predicted class)."""
        evaluator = self.evaluator
        counts = self.data.x.new_zeros(self.class_count**2, dtype=torch.int64)
        for x, y, weight, _ in self.task.make_batches(self.training_set, self.test_rows):
            flat_indices = y * self.class_count + evaluator.decode_outputs(self.model(x))
            counts.scatter_add_(0, flat_indices.flatten(), (weight > 0).flatten().long())
        return self.ranks.all_reduce_sum(counts).view(self.class_count, -1)

    def _collect_probabilities(
        self, outputs: Tensor, y: Tensor, weight: Tensor
    ) -> dict[str, Tensor]:
        """Return the probabilities and true classes of held-out rows, in order of trial."""
        local_tensors = outputs.softmax(1).mT, y, weight > 0
        probabilities, y_true, valid_mask = concatenate_over_ranks(local_tensors, 1, self.ranks)
        valid_mask &= probabilities.isfinite().all(2)
        max_row_count = max(MAX_STORED_PROBABILITIES // self.class_count, int(valid_mask[0].sum()))
        return {
            "probabilities": probabilities[valid_mask][:max_row_count],
            "their_truth": y_true[valid_mask][:max_row_count],
        }

"""Scoring each trial's predictions on its rows, accumulated over batches and ranks."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot
from torchmetrics import Metric

from swarmfit.backends.interface import Batch
from swarmfit.backends.losses import Loss, compute_negative_expected_cost
from swarmfit.compute.ranks import Ranks
from swarmfit.data.batches import TrainingSet
from swarmfit.metrics import supervised as metrics
from swarmfit.network.baselines import PredictFunction
from swarmfit.network.metric_adapter import compute_score, uses_labels

MAX_RANKING_ROWS = 50_000  # AUC and average precision sort the rows, so more are subsampled.


@dataclass
class Evaluator:
    """Scores one model: the network or a baseline.

    Attributes:
        training_set: The rows and preprocessing that the model was fitted with.
        model: Maps preprocessed features to outputs, (trials, outputs, rows).
        loss: The loss to report, as a function of the outputs before `decision` is applied.
        decision: The cost matrices that map probabilities to classes. If `None`, the most
            probable class is predicted.
    """

    training_set: TrainingSet
    model: PredictFunction
    loss: Loss
    decision: Tensor | None = None

    def decode_outputs(self, outputs: Tensor) -> Tensor:
        """Return class codes, or values in the target's units, (trials, rows)."""
        if self.training_set.target is not None:
            return self.training_set.target.inverse_transform(outputs)[:, 0]
        if self.decision is not None:
            outputs = compute_negative_expected_cost(outputs.softmax(1), self.decision)
        return outputs.max(1)[1]

    @torch.no_grad()
    def compute_scores(
        self, batches: Iterable[Batch], reported_classes: list[int] | None = None
    ) -> dict[str, Tensor]:
        """Return the scores and the `loss`, by name, each (trials,).

        `reported_classes` adds `log_loss`, and the scores that are means over those classes.
        """
        ranks, target = self.training_set.ranks, self.training_set.target
        loss = self.loss if self.decision is None else self.loss.with_decision_rule(self.decision)
        totals: dict[str, Tensor] = {}
        for x, y, weight, y_true in batches:
            outputs, valid_mask = self.model(x), weight > 0
            predicted = self.decode_outputs(outputs)
            sums = {"loss": loss.compute_sums(outputs[:, None], y[:, None], weight[:, None])}
            if target is not None:  # Standardizing preserves the precision of sums of squares.
                center, scale = self._compute_target_center_and_scale()
                sums["statistics"] = metrics.compute_error_sums(
                    (predicted - center) / scale, (y_true - center) / scale, valid_mask
                )
            else:
                class_count = self.training_set.class_count
                sums["statistics"] = metrics.compute_class_counts(
                    predicted, y, valid_mask, class_count
                )
            if reported_classes:
                log_likelihoods = outputs.double().log_softmax(1).gather(1, y[:, None])[:, 0]
                sums["log_loss"] = -log_likelihoods.where(valid_mask, 0).sum(1)
            totals = {name: batch_sum + totals.get(name, 0) for name, batch_sum in sums.items()}
        totals = {name: ranks.all_reduce_sum(local_total) for name, local_total in totals.items()}

        statistics, scores = totals["statistics"], {"loss": loss.reduce_sums(totals["loss"])[:, 0]}
        if target is not None:
            _, scale = self._compute_target_center_and_scale()
            return metrics.compute_regression_scores(statistics, scale[:, 0]) | scores
        if reported_classes:
            scores |= metrics.compute_precision_and_recall(statistics, reported_classes)
            scores["log_loss"] = totals["log_loss"] / statistics[1].sum(1)
        return metrics.compute_classification_scores(statistics) | scores

    @torch.no_grad()
    def compute_ranking_scores(
        self, batch: Batch, reported_classes: list[int]
    ) -> dict[str, Tensor]:
        """Return `auc` and `average_precision`, each (trials,)."""
        local_tensors = self.model(batch.x), batch.y, batch.weight > 0
        gathered = concatenate_over_ranks(local_tensors, -1, self.training_set.ranks)
        trial_scores = [
            metrics.compute_ranking_scores(
                outputs[:, valid_mask].double().log_softmax(0), y[valid_mask], reported_classes
            )
            for outputs, y, valid_mask in zip(*gathered, strict=True)
        ]
        auc, average_precision = torch.stack(trial_scores, 1).to(batch.x.device)
        return {"auc": auc, "average_precision": average_precision}

    @torch.no_grad()
    def compute_metric_scores(
        self, batches: Iterable[Batch], metrics_by_name: dict[str, Metric]
    ) -> dict[str, Tensor]:
        """Return each torchmetrics metric on all rows of `batches`, (trials,), by name."""
        blocks = []
        for x, _, weight, y_true in batches:
            outputs = self.model(x)
            blocks.append((outputs, self.decode_outputs(outputs), y_true, weight > 0))
        local_tensors = (torch.cat(tensors, -1) for tensors in zip(*blocks, strict=True))
        scores: dict[str, list[Tensor]] = {name: [] for name in metrics_by_name}
        gathered = concatenate_over_ranks(local_tensors, -1, self.training_set.ranks)
        for logits, predicted, y_true, valid_mask in zip(*gathered, strict=True):
            for name, metric in metrics_by_name.items():
                outputs = logits.T
                if self.training_set.target is not None:
                    outputs = predicted[:, None]
                elif uses_labels(metric) and self.decision is not None:
                    outputs = one_hot(predicted, len(logits)).log()
                score = compute_score(metric, outputs[valid_mask], y_true[valid_mask])
                scores[name].append(score.reshape(()).double())
        return {name: torch.stack(values) for name, values in scores.items()}

    def _compute_target_center_and_scale(self) -> tuple[Tensor, Tensor]:
        """Return the target at output 0, and its increase up to output 1, each (trials, 1)."""
        target = self.training_set.target
        assert target is not None
        zero_and_one = self.training_set.train.x.new_tensor([0, 1])
        center, upper = target.inverse_transform(zero_and_one)[:, 0].split(1, 1)
        return center, (upper - center).where(upper > center, 1)


def concatenate_over_ranks(tensors: Iterable[Tensor], dim: int, ranks: Ranks) -> list[Tensor]:
    """Gather each of `tensors` from all ranks, and concatenate it along `dim` on the CPU."""
    tensors_by_rank = ranks.all_gather([tensor.cpu() for tensor in tensors])
    return [torch.cat(shards, dim) for shards in zip(*tensors_by_rank, strict=True)]

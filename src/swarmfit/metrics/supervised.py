"""Classification and regression metrics, from sums that are additive over blocks and ranks.

The functions of torchmetrics take one model's predictions on one rank, so only the metrics that
sort rows call them. Tests check the other metrics against scikit-learn.
"""

from math import nan

import torch
from torch import Tensor
from torchmetrics.functional.classification import binary_auroc, binary_average_precision


def compute_class_counts(
    y_pred: Tensor, y_true: Tensor, valid_mask: Tensor, class_count: int
) -> Tensor:
    """Count each class's true positives, actual rows and predicted rows, (3, trials, classes).

    The tensor arguments are (trials, rows). Only rows that are true in `valid_mask` are counted.
    """
    zeros, increments = y_true.new_zeros(len(y_true), class_count), valid_mask.long()
    true_positives = zeros.scatter_add(1, y_true, increments * (y_pred == y_true))
    label_counts = (zeros.scatter_add(1, labels, increments) for labels in (y_true, y_pred))
    return torch.stack([true_positives, *label_counts])


def compute_classification_scores(counts: Tensor) -> dict[str, Tensor]:
    """Return the accuracies and F1 scores, each (trials,), from `compute_class_counts`."""
    true_positives, actual_counts, predicted_counts = counts.double()
    accuracy = true_positives.sum(1) / actual_counts.sum(1)
    return {  # A class without rows gives NaN, and is excluded from the means.
        "accuracy": accuracy,
        "balanced_accuracy": (true_positives / actual_counts).nanmean(1),
        "f1_macro": (2 * true_positives / (actual_counts + predicted_counts)).nanmean(1),
        "f1_micro": accuracy,
    }


def compute_precision_and_recall(counts: Tensor, reported_classes: list[int]) -> dict[str, Tensor]:
    """Return the macro averages over `reported_classes`, (trials,), from `compute_class_counts`.

    A class that occurs but is never predicted has a precision of 0.
    """
    true_positives, actual_counts, predicted_counts = counts[..., reported_classes].double()
    observed_class_count = (actual_counts + predicted_counts > 0).sum(1).clamp(min=1)
    return {
        "precision": (true_positives / predicted_counts).nansum(1) / observed_class_count,
        "recall": (true_positives / actual_counts).nansum(1) / observed_class_count,
    }


def compute_ranking_scores(
    log_probabilities: Tensor, y_true: Tensor, reported_classes: list[int]
) -> Tensor:
    """Return one trial's AUC and average precision, (2,), or NaN if they are undefined.

    `log_probabilities` is (classes, rows). Both scores are one-vs-rest means over the
    `reported_classes` that have both positive and negative rows.
    """
    class_scores = []
    for class_index in reported_classes:
        is_positive = y_true == class_index
        if 0 < is_positive.sum() < len(y_true) and not log_probabilities.isnan().any():
            probabilities, targets = log_probabilities[class_index].exp(), is_positive.long()
            scores = [
                metric(probabilities, targets, validate_args=False)
                for metric in (binary_auroc, binary_average_precision)
            ]
            class_scores.append(torch.stack(scores).double())
    if not class_scores:
        return log_probabilities.new_full((2,), nan, dtype=torch.float64)
    return torch.stack(class_scores).mean(0)


def compute_error_sums(y_pred: Tensor, y_true: Tensor, valid_mask: Tensor) -> Tensor:
    """Sum the squared targets, targets, squared errors, absolute errors and ones, (5, trials).

    The arguments are (trials, rows). Only rows that are true in `valid_mask` are summed.
    """
    y_true, errors = y_true.double(), (y_pred - y_true).double()
    terms = torch.stack([y_true**2, y_true, errors**2, errors.abs(), torch.ones_like(y_true)])
    return terms.where(valid_mask, 0).sum(2)


def compute_regression_scores(sums: Tensor, target_scale: Tensor) -> dict[str, Tensor]:
    """Return RMSE, R² and MAE in the target's original units, each (trials,).

    `sums` is the result of `compute_error_sums` for targets that were divided by `target_scale`.
    """
    target_square_sum, target_sum, sse, absolute_error_sum, row_count = sums
    total_sum_of_squares = target_square_sum - target_sum**2 / row_count
    has_variance = total_sum_of_squares > 1e-12 * target_square_sum
    r2 = (1 - sse / total_sum_of_squares).where(has_variance, (sse == 0).double())
    return {
        "rmse": (sse / row_count).sqrt() * target_scale,
        "r2": r2.where((row_count > 1) & sse.isfinite(), nan),
        "mae": absolute_error_sum / row_count * target_scale,
    }

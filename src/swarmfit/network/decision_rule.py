"""Cost-sensitive prediction: from class probabilities to the class of minimum expected cost.

A cost matrix has shape (trials, true classes, predicted classes).
"""

from collections.abc import Callable

import torch
from torch import Tensor

from swarmfit.backends.losses import Loss, compute_negative_expected_cost
from swarmfit.compute.ranks import Ranks
from swarmfit.data.batches import TrainingSet

F1_ITERATION_COUNT = 20


def fit_cost_matrix(
    loss: Loss, predict: Callable[[Tensor], Tensor], training_set: TrainingSet
) -> Tensor | None:
    """Return the cost matrix for a count-based `loss`, or `None` if argmax is optimal.

    Args:
        predict: Maps features, (trials, rows, features), to logits, (trials, classes, rows).
    """
    subset = training_set.train
    if loss.costs is not None:
        return subset.x.new_tensor(loss.costs).float().repeat(len(subset.row_indices), 1, 1)
    if loss.name != "f1_macro":
        return None
    batch = training_set.sample_batch(subset)
    return _fit_f1_cost_matrix(predict(batch.x).softmax(1), batch.weight, training_set.ranks)


def predict_classes(probabilities: Tensor, cost_matrix: Tensor | None) -> Tensor:
    """Return class indices, (rows,), from the mean probabilities of the trials, (rows, classes)."""
    if cost_matrix is None:
        return probabilities.argmax(1)
    return compute_negative_expected_cost(
        probabilities.T[None], cost_matrix.nanmean(0, keepdim=True)
    )[0].argmax(0)


def _fit_f1_cost_matrix(probabilities: Tensor, weight: Tensor, ranks: Ranks) -> Tensor:
    """Return the cost matrix that maximizes the expected macro F1.

    A class's F1 is `2 TP / D`, where D is its actual count plus its predicted count. One more
    prediction that is correct with probability p adds `(2p - F1) / D`. F1 in turn depends on the
    cost matrix, so both are computed by a damped fixed-point iteration.

    Args:
        probabilities: (trials, classes, rows).
        weight: The row weights, (trials, rows).
    """
    actual = probabilities * weight[:, None]
    identity = torch.eye(probabilities.shape[1], device=weight.device)
    predicted = probabilities
    for _ in range(F1_ITERATION_COUNT):
        sums = torch.stack([predicted * actual, predicted * weight[:, None] + actual]).sum(3)
        true_positives, denominator = ranks.all_reduce_sum(sums)[:, :, None].clamp(min=1e-12)
        cost_matrix = (2 * true_positives / denominator - 2 * identity) / denominator
        predicted_classes = compute_negative_expected_cost(probabilities, cost_matrix).argmax(1)
        predicted = predicted.lerp(identity[predicted_classes].mT, 0.5)
    return cost_matrix

"""A torchmetrics `Metric` as a score of one network, or as the loss of a swarm of networks."""

import warnings
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric, classification

from swarmfit.errors import InputError
from swarmfit.import_policy import instantiate
from swarmfit.network.vmap_fallback import vmap_or_loop

type SwarmMetric = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Maps logits (trials, particles, classes, rows), labels and a valid mask (trials, 1, rows) to
scores, (trials, particles)."""

CONFUSION_MATRIX_UPDATES = (
    classification.BinaryConfusionMatrix.update,
    classification.MulticlassConfusionMatrix.update,
)
STAT_SCORES_UPDATES = (
    classification.BinaryStatScores.update,
    classification.MulticlassStatScores.update,
)
MATTHEWS_CLASSES = classification.BinaryMatthewsCorrCoef, classification.MulticlassMatthewsCorrCoef
AUROC_CLASSES = classification.BinaryAUROC, classification.MulticlassAUROC
# The vectorised forms implement only these values of a metric's options.
DEFAULT_OPTIONS = {
    "top_k": 1,
    "multidim_average": "global",
    "ignore_index": None,
    "thresholds": None,
    "max_fpr": None,
}


def create_metric(key: str, spec: Any, class_count: int) -> Metric:
    """Instantiate the metric of the config key `key`, and check it on a small example.

    `task` and `num_classes` default to those of the data. `class_count` is 0 for regression.
    """
    defaults = {"task": "binary" if class_count == 2 else "multiclass", "num_classes": class_count}
    metric = instantiate(key, spec, **(defaults if class_count else {}))
    if not isinstance(metric, Metric):
        raise InputError(f"{key} must be a torchmetrics Metric; got {type(metric).__name__}")
    if _is_binary(metric) and class_count != 2:
        raise InputError(f"{key}: {type(metric).__name__} requires 2 classes; got {class_count}")
    metric.sync_on_compute = metric._to_sync = False  # Every rank has all rows.
    try:
        score = compute_score(metric, *_make_example(class_count))
    except (ValueError, RuntimeError, TypeError) as error:
        raise InputError(f"{key}: {type(metric).__name__} fails on this target: {error}") from error
    if not (isinstance(score, Tensor) and score.numel() == 1):
        raise InputError(f"{key}: {type(metric).__name__} must return one number. Set its average")
    return metric


def is_higher_better(metric: Metric, class_count: int) -> bool:
    """Return the direction of `metric`. If it declares none, compare right and wrong outputs."""
    if metric.higher_is_better is not None:
        return metric.higher_is_better
    outputs, y_true = _make_example(class_count)
    right, wrong = (compute_score(metric, outputs.roll(shift, 0), y_true) for shift in (0, 1))
    return bool(right > wrong)


def _make_example(class_count: int) -> tuple[Tensor, Tensor]:
    """Return correct outputs, (rows, outputs), and their targets, (rows,)."""
    if not class_count:
        return torch.arange(1.0, 9)[:, None], torch.arange(1.0, 9)
    y_true = torch.arange(4 * class_count) % class_count
    return 4 * torch.eye(class_count)[y_true], y_true


def compute_score(metric: Metric, outputs: Tensor, y_true: Tensor) -> Tensor:
    """Return `metric` for logits or predicted targets, (rows, outputs), and `y_true`, (rows,)."""
    if y_true.is_floating_point():
        predictions, y_true = outputs[:, 0], y_true.to(outputs)
    else:
        predictions = outputs.softmax(1)[:, 1] if _is_binary(metric) else outputs.softmax(1)
    metric.to(outputs.device).reset()
    # Under vmap, an in-place update needs a state that has the batch axis of `outputs`.
    for name, state in metric.metric_state.items():
        if isinstance(state, Tensor):
            setattr(metric, name, state + torch.zeros_like(outputs[0, 0], dtype=state.dtype))
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # for absent classes
        metric.update(predictions, y_true)
        return type(metric).compute(metric)


def uses_labels(metric: Metric) -> bool:
    """Return whether `metric` depends only on the confusion matrix."""
    updates = *CONFUSION_MATRIX_UPDATES, *STAT_SCORES_UPDATES
    return type(metric).update in updates and _has_default_options(metric)


def vectorise_metric(metric: Metric) -> SwarmMetric | None:
    """Return `metric` for all particles at once, or `None` if it has no such form."""
    if uses_labels(metric):
        score_matrices = _compute_matthews_coefficient
        if type(metric) not in MATTHEWS_CLASSES:
            score_matrices = vmap_or_loop(partial(_score_confusion_matrix, deepcopy(metric)))

        def score_labels(logits: Tensor, y_true: Tensor, valid_mask: Tensor) -> Tensor:
            matrices = _count_confusions(metric, logits, y_true, valid_mask)
            return score_matrices(matrices.flatten(0, 1)).view(logits.shape[:2])

        return score_labels
    if type(metric) in AUROC_CLASSES and _has_default_options(metric):
        return partial(_compute_auroc, metric)
    return None


def _is_binary(metric: Metric) -> bool:
    """Return whether `metric` takes the probability of class 1, instead of one for each class."""
    # A multiclass metric may inherit from a binary one.
    has_binary_base = any(base.__name__.startswith("Binary") for base in type(metric).__mro__)
    return has_binary_base and not hasattr(metric, "num_classes")


def _has_default_options(metric: Metric) -> bool:
    return all(getattr(metric, name, value) == value for name, value in DEFAULT_OPTIONS.items())


def _count_confusions(metric: Metric, logits: Tensor, y_true: Tensor, valid_mask: Tensor) -> Tensor:
    """Return the confusion matrices, (trials, particles, true class, predicted class)."""
    class_count = logits.shape[2]
    if _is_binary(metric):
        predicted = ((logits[:, :, 1] - logits[:, :, 0]).sigmoid() > metric.threshold).long()  # type: ignore[operator]
    else:
        predicted = logits.max(2).indices
    counts = predicted.new_zeros(*logits.shape[:2], class_count**2)
    counts.scatter_add_(2, predicted + class_count * y_true, valid_mask.long().expand_as(predicted))
    return counts.unflatten(2, (class_count, class_count))


def _score_confusion_matrix(metric: Any, matrix: Tensor) -> Tensor:
    """Set the state of `metric` from `matrix`, and call its own `compute`."""
    if type(metric).update in CONFUSION_MATRIX_UPDATES:
        metric.confmat = matrix
        return type(metric).compute(metric)
    true_positives = matrix.diagonal()
    false_positives, false_negatives = (matrix.sum(dim) - true_positives for dim in (0, 1))
    true_negatives = matrix.sum() - true_positives - false_positives - false_negatives
    counts = torch.stack([true_positives, false_positives, true_negatives, false_negatives])
    if _is_binary(metric):
        counts = counts[:, 1:]
    elif metric.average == "micro":
        counts = counts.sum(1, keepdim=True)
    metric.tp, metric.fp, metric.tn, metric.fn = counts
    return type(metric).compute(metric)


def _compute_matthews_coefficient(matrices: Tensor) -> Tensor:
    """Return Gorodkin's (2004) coefficient. Torchmetrics' branches on values, so vmap fails."""
    matrices = matrices.double()
    actual, predicted, total = matrices.sum(2), matrices.sum(1), matrices.sum((1, 2))
    covariance = matrices.diagonal(0, 1, 2).sum(1) * total - (actual * predicted).sum(1)
    variances = (total**2 - actual.square().sum(1)) * (total**2 - predicted.square().sum(1))
    return (covariance / variances.sqrt()).nan_to_num(0)


def _compute_auroc(metric: Any, logits: Tensor, y_true: Tensor, valid_mask: Tensor) -> Tensor:
    """Return the one-vs-rest AUC, from the mean rank of the positive rows (Mann-Whitney)."""
    classes = torch.arange(int(_is_binary(metric)), logits.shape[2], device=logits.device)
    valid_mask = valid_mask.unsqueeze(2)
    scores = logits.softmax(2)[:, :, classes].where(valid_mask, torch.inf).contiguous()
    ordered = scores.sort(3).values
    # A tie takes the mean of its first and last rank.
    ranks = sum(torch.searchsorted(ordered, scores, right=right) for right in (False, True)) + 1
    is_positive = (y_true.unsqueeze(2) == classes[:, None]) & valid_mask
    positive_counts = is_positive.sum(3).double()
    pair_counts = positive_counts * (valid_mask.sum(3) - positive_counts)
    rank_sums = (ranks * is_positive).sum(3).double() / 2 - positive_counts * (
        positive_counts + 1
    ) / 2
    areas = (rank_sums / pair_counts).nan_to_num(0)
    if getattr(metric, "average", "macro") == "weighted":
        return (areas * positive_counts).sum(2) / positive_counts.sum(2)
    return areas.mean(2)

"""Batched losses of many networks. Cross-entropy and the regression losses are differentiable.

A loss is a function of sums over rows, so the rows can be split into blocks or sharded over ranks.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from swarmfit.backends.formulas import LOSS_NAMES, compute_regression_loss, compute_zero_one_loss
from swarmfit.backends.interface import Batch


@dataclass(frozen=True)
class Loss:
    """A loss function in two stages: sums over rows, and a reduction of those sums.

    Attributes:
        compute_sums: Maps outputs (trials, particles, outputs, rows), targets (trials, 1, rows) and
            row weights (trials, 1, rows) that sum to 1, to sums, (trials, particles, sums).
        reduce_sums: Maps the sums over all rows to the loss, (trials, particles).
        name: One of `formulas.LOSS_NAMES`; empty for a user-defined function.
        task: `"classification"`, `"regression"`, or `None` if the loss applies to both.
        differentiable: Whether Adam can minimize the loss.
        costs: The cost matrix of `make_cost_loss`.
        decision, base: The cost matrices of `with_decision_rule`, and the loss that it wraps.
    """

    compute_sums: Callable[[Tensor, Tensor, Tensor], Tensor]
    reduce_sums: Callable[[Tensor], Tensor] = lambda sums: sums[..., 0]
    name: str = ""
    task: str | None = "classification"
    differentiable: bool = False
    costs: np.ndarray | None = None
    decision: Tensor | None = None
    base: Loss | None = None

    @property
    def is_additive(self) -> bool:
        """Whether `compute_sums` can be applied to blocks of rows and its results added."""
        return bool(self.name)

    @property
    def is_discrete(self) -> bool:
        """Whether the loss depends only on the predicted classes, like the error rate."""
        return bool(self.name) and not self.differentiable

    def sum_batch(self, outputs: Tensor, batch: Batch) -> Tensor:
        """Apply `compute_sums` to `outputs` and the targets and weights of `batch`."""
        return self.compute_sums(outputs, batch.y[:, None], batch.weight[:, None])

    def get_sum_count(self, output_count: int) -> int:
        """Return the number of sums per particle: 1, or 2 per class."""
        return 2 * output_count if self.reduce_sums is _average_class_ratios else 1

    def with_decision_rule(self, decision: Tensor) -> Loss:
        """Return this loss for predictions that minimize the expected cost, instead of the argmax.

        `decision` is each trial's cost matrix, (trials, true class, predicted class).
        """

        def compute_decision_sums(outputs: Tensor, target: Tensor, weight: Tensor) -> Tensor:
            return self.compute_sums(
                compute_negative_expected_cost(outputs.softmax(2), decision), target, weight
            )

        return replace(self, compute_sums=compute_decision_sums, decision=decision, base=self)

    def select_trial(self, trial: int) -> Loss:
        """Return this loss for outputs that hold only `trial`."""
        if self.base is None or self.decision is None:
            return self
        return self.base.with_decision_rule(self.decision[trial : trial + 1])


def compute_negative_expected_cost(probabilities: Tensor, decision: Tensor) -> Tensor:
    """Return the negative expected cost of predicting each class, shaped like `probabilities`.

    Args:
        probabilities: (trials, ..., classes, rows).
        decision: Each trial's cost matrix, (trials, true class, predicted class).
    """
    return -torch.einsum("t...kr,tkj->t...jr", probabilities, decision.to(probabilities))


def _sum_weighted_rows(values: Tensor, weight: Tensor) -> Tensor:
    return (values * weight).sum(2, keepdim=True)


def _sum_by_class(values: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Sum `values` over the rows of each class, (trials, particles, classes)."""
    # On a GPU, scatter_add has a nondeterministic summation order.
    class_mask = labels.unsqueeze(2) == torch.arange(class_count, device=labels.device).unsqueeze(1)
    return values.unsqueeze(2).where(class_mask, 0).sum(3)


def _average_class_ratios(sums: Tensor) -> Tensor:
    """Average numerator / denominator over the classes whose denominator is not 0."""
    numerators, denominators = sums.chunk(2, 2)
    is_observed = denominators != 0
    return (numerators / denominators).where(is_observed, 0).sum(2) / is_observed.sum(2)


def _compute_row_cross_entropies(outputs: Tensor, target: Tensor) -> Tensor:
    index = target.unsqueeze(2).expand(-1, outputs.shape[1], -1, -1)
    return -outputs.log_softmax(2).gather(2, index).squeeze(2)


def _sum_cross_entropies(outputs: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    return _sum_weighted_rows(_compute_row_cross_entropies(outputs, target), weight)


def _sum_class_cross_entropies(outputs: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    """Return each class's weighted cross-entropy, followed by each class's total weight."""
    terms = torch.broadcast_tensors(_compute_row_cross_entropies(outputs, target) * weight, weight)
    return torch.cat([_sum_by_class(term, target, outputs.shape[2]) for term in terms], 2)


def _sum_regression_losses(loss: int, outputs: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    return _sum_weighted_rows(compute_regression_loss(outputs.squeeze(2), target, loss), weight)


def _predict_classes(outputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's predicted class, and a term that is NaN where an output is not finite."""
    return outputs.max(2).indices, (outputs * 0).sum(2)


def _sum_misclassifications(outputs: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    predicted, nan_term = _predict_classes(outputs)
    return _sum_weighted_rows(compute_zero_one_loss(predicted + nan_term, target), weight)


def _sum_f1_terms(outputs: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    """Return each class's FP + FN, followed by its 2 TP + FP + FN. Their ratio is 1 - F1."""
    (predicted, nan_term), class_count = _predict_classes(outputs), outputs.shape[2]
    terms = compute_zero_one_loss(predicted + nan_term, target) * weight, weight
    class_sums = [
        _sum_by_class(term, target, class_count) + _sum_by_class(term, predicted, class_count)
        for term in terms
    ]
    return torch.cat(class_sums, 2)


def _make_regression_loss(name: str) -> Loss:
    sum_losses = partial(_sum_regression_losses, LOSS_NAMES.index(name))
    return Loss(sum_losses, name=name, task="regression", differentiable=True)


LOSSES = {  # The first loss of each task is its default.
    loss.name: loss
    for loss in (
        Loss(_sum_cross_entropies, name="cross_entropy", differentiable=True),
        Loss(_sum_misclassifications, name="error_rate"),
        Loss(_sum_f1_terms, _average_class_ratios, "f1_macro"),
        *map(_make_regression_loss, ("squared_error", "absolute_error", "robust_error", "poisson")),
    )
}

# All classes have equal weight, so a rare class gets a decision region that training can adjust.
BALANCED_CROSS_ENTROPY = Loss(
    _sum_class_cross_entropies, _average_class_ratios, "class_entropies", differentiable=True
)


def make_cost_loss(costs: np.ndarray) -> Loss:
    """Return the loss that is the mean over rows of `costs[true class, predicted class]`."""

    @cache  # A host-to-device copy in every call would synchronize.
    def get_device_costs(device: torch.device) -> Tensor:
        return torch.tensor(costs, dtype=torch.float32, device=device)

    def sum_costs(outputs: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        predicted, nan_term = _predict_classes(outputs)
        row_costs = get_device_costs(weight.device)[target, predicted] + nan_term
        return _sum_weighted_rows(row_costs, weight)

    return Loss(sum_costs, name="cost", costs=costs)

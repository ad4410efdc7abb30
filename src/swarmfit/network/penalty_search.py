"""Selecting each trial's L2 penalty on validation folds of its training rows.

One network per fold follows the regularization path from the largest penalty to the smallest. Every
fit is warm-started from the previous one, so the path costs about as much as one full fit.
"""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from swarmfit.backends.losses import Loss
from swarmfit.data.batches import TrainingSet
from swarmfit.network.ensemble import Ensemble

PENALTIES = (30, 12, 5, 2, 0.7, 0.2, 0.03, 0.001)
# Short fits overfit less than the full fit, so the largest penalty within this relative tolerance
# of the minimum loss is selected.
LOSS_TOLERANCE = 0.04


class RegularizationPathTrainer(Protocol):
    """A trainer that supports warm starts."""

    def fit_with_penalty(self, penalty: float) -> None:
        """Run a short fit with `penalty`, starting from the current weights."""


def select_penalty(
    ensemble: Ensemble,
    training_set: TrainingSet,
    loss: Loss,
    create_trainer: Callable[[Ensemble, TrainingSet], RegularizationPathTrainer],
) -> Tensor:
    """Return each trial's penalty, (trials,); the smallest if there are too few rows to split."""
    trial_count, candidates = len(ensemble.weights), training_set.train.x.new_tensor(PENALTIES)
    if training_set.validation_split is None:
        return candidates[-1].repeat(trial_count)
    fold_training_set, validation_batch = training_set.validation_split
    fold_ensemble = ensemble.replicate_module(len(validation_batch.x))
    trainer, mean_losses = create_trainer(fold_ensemble, fold_training_set), []
    for penalty in PENALTIES:
        trainer.fit_with_penalty(penalty)
        fold_losses = fold_ensemble.compute_loss(loss, validation_batch, training_set.ranks)
        mean_losses.append(fold_losses.view(trial_count, -1).mean(1))
    losses = torch.stack(mean_losses).nan_to_num(torch.inf)
    is_within_tolerance = losses <= losses.amin(0) * (1 + LOSS_TOLERANCE)
    return candidates[is_within_tolerance.byte().argmax(0)]

"""Constant and linear baselines, fitted on the same training rows as the networks."""

from collections.abc import Callable

import torch
from torch import Tensor

from swarmfit import models
from swarmfit.data.batches import TrainingSet
from swarmfit.network.adam import AdamTrainer
from swarmfit.network.ensemble import Ensemble
from swarmfit.network.losses import resolve_loss

type PredictFunction = Callable[[Tensor], Tensor]
"""Maps features, (trials, rows, features), to outputs, (trials, outputs, rows)."""


def fit_constant_model(training_set: TrainingSet) -> PredictFunction:
    """Fit the class frequencies, or the mean of the target's inliers, which is an output of 0."""
    subset = training_set.train
    outputs = subset.x.new_zeros(len(subset.row_indices), 1)
    if training_set.class_count:  # The pseudocount keeps every probability above 0.
        outputs = (training_set.count_classes() + 1e-3).log()
    return lambda x: outputs.float()[..., None].expand(-1, -1, x.shape[1])


def fit_linear_model(training_set: TrainingSet) -> PredictFunction:
    """Fit a logistic, ridge or Poisson regression, with scikit-learn's default penalty."""
    subset, class_count = training_set.train, training_set.class_count
    spec = {"_target_": "swarmfit.models.FeedForward", "hidden": []}
    module = models.build_model(subset.x.shape[1:], class_count or 1, training_set.seed, spec)
    ensemble = Ensemble(module, len(subset.row_indices)).to(subset.x.device)
    iteration_count = 500 if training_set.is_large else 200
    overrides = {"penalty": 0.5, "learning_rate": 0.2, "iterations": iteration_count}
    loss = resolve_loss("auto", class_count, training_set.target)
    trainer = AdamTrainer(ensemble, training_set, loss, overrides)
    torch.nn.init.zeros_(ensemble.weights)
    trainer.select_hyperparameters()
    trainer.run_iterations(range(iteration_count))
    return ensemble

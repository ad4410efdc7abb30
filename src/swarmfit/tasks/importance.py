"""Permutation feature importance (Breiman, 2001)."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from swarmfit.backends.interface import Batch
from swarmfit.compute.rng import create_generator
from swarmfit.data.batches import TrainingSet, TrialSubset
from swarmfit.models import ACTIVATIONS, FeedForward
from swarmfit.network.baselines import PredictFunction
from swarmfit.network.ensemble import Ensemble
from swarmfit.tasks.evaluator import concatenate_over_ranks

MIN_ROW_COUNT, MAX_ROW_COUNT, MAX_REPEAT_COUNT = 100, 1000, 5
VALUE_BUDGET = 2**28  # the number of values to compute, over all columns

type PermutedForward = Callable[[slice, Tensor], Tensor]
"""Returns the networks' outputs when a slice of the features is replaced by other values."""


@torch.no_grad()
def compute_permutation_importance(
    model: PredictFunction, training_set: TrainingSet, held_out: TrialSubset, widths: list[int]
) -> Tensor:
    """Return the increase in log loss, or RMSE, when each column is shuffled, (trials, columns).

    Args:
        widths: The number of features that encode each column. They are shuffled together.
    """
    mlp = model if isinstance(model, Ensemble) and model.is_feed_forward else None
    trial_count = len(held_out.row_indices)
    values_per_row = trial_count * len(widths) * (mlp.max_width if mlp else sum(widths) * 4)
    row_count = int(np.clip(VALUE_BUDGET // values_per_row, MIN_ROW_COUNT, MAX_ROW_COUNT))
    local_batch = training_set.sample_batch(held_out, row_count)
    batch, permutation = _gather_and_permute_rows(local_batch, training_set, row_count)
    shuffled = batch.x.take_along_dim(permutation.unsqueeze(2), 1)
    forward = _make_incremental_forward(mlp, batch.x) if mlp else _make_full_forward(model, batch.x)
    target, valid_mask = training_set.target, batch.weight > 0

    def compute_error(features: slice) -> Tensor:
        outputs = forward(features, shuffled[..., features])
        if target is None:
            row_errors = -outputs.log_softmax(1).gather(1, batch.y.unsqueeze(1))[:, 0]
        else:
            row_errors = (target.inverse_transform(outputs)[:, 0] - batch.y_true).square()
        mean_error = row_errors.where(valid_mask, 0).sum(1) / valid_mask.sum(1)
        return mean_error if target is None else mean_error.sqrt()

    boundaries = np.cumsum([0, *widths]).tolist()
    errors = [compute_error(slice(start, stop)) for start, stop in pairwise(boundaries)]
    return torch.stack(errors, 1) - compute_error(slice(0))[:, None]


def _gather_and_permute_rows(
    local_batch: Batch, training_set: TrainingSet, max_row_count: int
) -> tuple[Batch, Tensor]:
    """Return all ranks' rows, repeated if they are few, and a permutation of the valid ones."""
    batch = Batch(*concatenate_over_ranks(local_batch, 1, training_set.ranks))
    repeat_count = int(np.clip(max_row_count // batch.y.shape[1], 1, MAX_REPEAT_COUNT))
    batch = Batch(*(torch.cat([tensor] * repeat_count, 1) for tensor in batch))
    permutation = np.tile(np.arange(batch.y.shape[1]), (len(batch.y), 1))
    for trial, valid_mask in enumerate(batch.weight.numpy() > 0):
        rng = create_generator(training_set.seed, "importance", trial)
        permutation[trial, valid_mask] = rng.permutation(permutation[trial, valid_mask])
    device = local_batch.x.device
    batch = Batch(*(tensor.to(device) for tensor in batch))
    return batch, torch.from_numpy(permutation).to(device)


def _make_full_forward(model: PredictFunction, x: Tensor) -> PermutedForward:
    def compute_outputs(features: slice, values: Tensor) -> Tensor:
        modified = x.clone()
        modified[..., features] = values
        return model(modified)

    return compute_outputs


def _make_incremental_forward(ensemble: Ensemble, x: Tensor) -> PermutedForward:
    """Cache the first layer's output, and update only the replaced features' contribution."""
    network, (first_layer, *later_layers) = (
        ensemble.module,
        ensemble.unflatten_weights(ensemble.weights),
    )
    assert isinstance(network, FeedForward)
    cached_output = network.forward_layers([first_layer], x.mT)

    def compute_outputs(features: slice, values: Tensor) -> Tensor:
        hidden = cached_output.baddbmm(first_layer[..., features], (values - x[..., features]).mT)
        if not later_layers:
            return hidden
        return network.forward_layers(later_layers, ACTIVATIONS[network.activation](hidden))

    return compute_outputs

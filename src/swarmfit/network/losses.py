"""Resolving the `loss` setting to a `Loss`."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from swarmfit.backends.losses import LOSSES, Loss, make_cost_loss
from swarmfit.data.preprocess import Target
from swarmfit.errors import InputError, require_choice, require_number
from swarmfit.import_policy import import_object, is_import_path
from swarmfit.network.metric_adapter import (
    compute_score,
    create_metric,
    is_higher_better,
    vectorise_metric,
)
from swarmfit.network.vmap_fallback import vmap_or_loop


def wrap_loss_function(
    function: Callable[[Tensor, Tensor], Tensor | float],
    target_scaler: Target | None = None,
    has_padding: bool = False,
) -> Loss:
    """Wrap a user's loss function, which evaluates one network.

    Args:
        function: Maps outputs, (rows, outputs), and targets, (rows,), to a scalar.
        target_scaler: For regression, it converts both arguments to the target's original units.
        has_padding: Whether trials have different numbers of rows, and are evaluated separately.
    """

    def compute_loss(outputs: Tensor, target: Tensor) -> Tensor:
        loss = torch.as_tensor(function(outputs.T, target)).to(outputs)
        if loss.numel() != 1:
            raise InputError(f"loss must return one number; got shape {tuple(loss.shape)}")
        return loss.reshape(())

    compute_losses = vmap_or_loop(compute_loss)

    def compute_sums(outputs: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        if target_scaler is not None:
            outputs = target_scaler.inverse_transform(outputs.squeeze(2)).unsqueeze(2)
            target = target_scaler.inverse_transform_exactly(target)
        targets = target.expand(-1, outputs.shape[1], -1)
        if has_padding:
            trial_losses = [
                compute_losses(outputs[trial][..., is_valid], targets[trial][:, is_valid])
                for trial, is_valid in enumerate(weight[:, 0] > 0)
            ]
            losses = torch.cat(trial_losses)
        else:
            losses = compute_losses(outputs.flatten(0, 1), targets.flatten(0, 1))
        return losses.view(*outputs.shape[:2], 1)

    return Loss(compute_sums, task=None)


def wrap_metric(
    metric: Metric, class_count: int, target_scaler: Target | None, has_padding: bool
) -> Loss:
    """Return the loss that is `metric`, or 1 - `metric` if higher is better."""
    should_maximize = is_higher_better(metric, class_count)

    def convert_to_loss(score: Tensor) -> Tensor:
        return 1 - score if should_maximize else score

    if (score_swarm := vectorise_metric(metric)) is None:
        return wrap_loss_function(
            lambda outputs, target: convert_to_loss(compute_score(metric, outputs, target)),
            target_scaler,
            has_padding,
        )

    def compute_sums(outputs: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        losses = convert_to_loss(score_swarm(outputs, target, weight > 0)).to(outputs)
        return (losses + 0 * outputs.sum((2, 3))).unsqueeze(2)  # NaN if an output is not finite

    return Loss(compute_sums, task=None)


def resolve_loss(
    setting: Any, class_count: int, target_scaler: Target | None = None, has_padding: bool = False
) -> Loss:
    """Return the `Loss` that the `loss` setting specifies.

    Args:
        setting: `auto`, a built-in loss's name, a cost matrix, a function or a torchmetrics
            metric, the dotted path of either, or a metric's `_target_` and arguments.
        class_count: 0 for regression.
        target_scaler: The fitted scaling of a regression target.
        has_padding: Whether trials have different numbers of rows.
    """
    task = "classification" if class_count else "regression"
    function = import_object("loss", setting) if is_import_path(setting) else setting
    if isinstance(function, Metric):
        return wrap_metric(deepcopy(function), class_count, target_scaler, has_padding)
    if isinstance(function, type) and issubclass(function, Metric):
        setting = {"_target_": f"{function.__module__}.{function.__qualname__}"}
    if isinstance(setting, dict):
        return wrap_metric(
            create_metric("loss", setting, class_count), class_count, target_scaler, has_padding
        )
    if getattr(function, "__module__", "").startswith("torchmetrics."):
        raise InputError(f"loss must be a torchmetrics class, not a function; got {setting}")
    if callable(function):
        return wrap_loss_function(function, target_scaler, has_padding)
    if isinstance(setting, list | tuple) and class_count:
        if len(setting) != class_count or any(np.shape(row) != (class_count,) for row in setting):
            raise InputError(
                f"loss must be a {class_count} × {class_count} matrix, with one row per class; "
                f"got {setting!r}"
            )
        for row_index, row in enumerate(setting):
            for column_index, cost in enumerate(row):
                require_number(f"loss[{row_index}][{column_index}]", cost)
        return make_cost_loss(np.array(setting, float))
    valid_names = [name for name, loss in LOSSES.items() if loss.task == task]
    require_choice("loss", setting, ["auto", *valid_names])
    default_name = valid_names[0] if target_scaler is None else target_scaler.loss_name
    return LOSSES[default_name if setting == "auto" else setting]

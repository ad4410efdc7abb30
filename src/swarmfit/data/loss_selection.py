"""Selecting a regression's loss and log transform from its training targets."""

import torch
from torch import Tensor

from swarmfit.compute.ranks import Ranks
from swarmfit.config.run import FORMAT_2_AUTO
from swarmfit.data.column_statistics import sample_rows
from swarmfit.errors import InputError

MAX_COUNT_MINIMUM = 10  # Non-negative integers are counts if their minimum is at most this.


def should_use_poisson_loss(
    y: Tensor, row_mask: Tensor, mean: Tensor, deviation: Tensor, minima: Tensor, ranks: Ranks
) -> bool:
    """Return whether the training targets are counts, or non-negative with a heavy tail.

    All trials share one loss. The first trial determines it, unless another has a negative target.

    Args:
        y: This rank's targets, (rows,).
        row_mask: Each trial's training rows, (trials, rows).
        mean, deviation: The mean and standard deviation that the first trial fitted.
        minima: Each trial's smallest training target, (trials,).
    """
    non_integer_count = ranks.all_reduce_sum((row_mask[0] & (y != y.round())).sum())
    is_count = not non_integer_count and minima[0] <= MAX_COUNT_MINIMUM
    is_heavy_tailed = deviation > mean  # They are equal for an exponential distribution.
    return bool(minima.min() >= 0 and deviation > 0 and (is_count or is_heavy_tailed))


def select_log_trials(
    y: Tensor, row_mask: Tensor, log_target: bool | str, lower_bound: Tensor | float, ranks: Ranks
) -> Tensor:
    """Return whether each trial learns the target's logarithm, (trials,).

    Args:
        y, row_mask: As in `should_use_poisson_loss`.
        lower_bound: A scalar or (trials, 1). Targets below it need not be positive.
    """
    if log_target not in (True, FORMAT_2_AUTO):
        return row_mask.new_zeros(len(row_mask))
    non_positive_counts = ranks.all_reduce_sum((row_mask & (y <= 0) & (y >= lower_bound)).sum(1))
    is_positive = non_positive_counts == 0
    if log_target is True:
        if not is_positive.all():
            raise InputError(
                "log_target=true requires every target to be > 0; "
                f"got {int(non_positive_counts.max()):,} training values <= 0"
            )
        return is_positive
    levels = y.new_tensor([0.5, 0.95])
    quantiles = [sample_rows(y, mask, ranks).quantile(levels) for mask in row_mask]
    median, upper_quantile = torch.stack(quantiles).T
    return is_positive & (upper_quantile > 7 * median) & (median > 0)

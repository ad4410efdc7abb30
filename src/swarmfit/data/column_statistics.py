"""Column statistics of each trial's rows, accumulated in blocks and reduced over ranks."""

from collections.abc import Iterator, Sequence
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from swarmfit.compute import thread_pool
from swarmfit.compute.ranks import Ranks

MAX_SAMPLE_ROWS = 1000

type Bounds = tuple[Tensor, Tensor]
"""The lower and upper bound of each column."""

type TrialMasks = Sequence[Tensor | None]
"""A row mask, (rows,), for each trial. `None` selects all rows."""


class ColumnSummary(NamedTuple):
    """Statistics of the values that are neither NaN nor outside `bounds`.

    `row_count` is (trials, 1), and the other tensors are (trials, features). A column with no
    values has a `mean` of 0, a `minimum` of inf and a `maximum` of -inf.
    """

    row_count: Tensor
    mean: Tensor
    minimum: Tensor
    maximum: Tensor
    bounds: Bounds | None

    @property
    def value_range(self) -> Tensor:
        """`minimum` and `maximum`, stacked as (trials, 2, features)."""
        return torch.stack([self.minimum, self.maximum], 1)


def summarize_columns(
    x: Tensor, masks: TrialMasks, ranks: Ranks, bounds: Bounds | None = None
) -> ColumnSummary:
    """Summarize the columns of `x`, (rows, features), for each trial, over all ranks."""

    def summarize_trial(trial: int) -> tuple[Tensor, ...]:
        row_count = x.new_zeros(1)
        value_counts, sums = x.new_zeros(x.shape[1]), x.new_zeros(x.shape[1])
        minimum, maximum = torch.full_like(sums, inf), torch.full_like(sums, -inf)
        for block in iterate_blocks(x, masks[trial], _get_trial_bounds(bounds, trial)):
            row_count += len(block)
            value_counts += (block * 0 + 1).nansum(0)
            sums += block.nansum(0)
            minimum = minimum.minimum(block.nan_to_num(inf).amin(0))
            maximum = maximum.maximum(block.nan_to_num(-inf).amax(0))
        return row_count, value_counts, sums, minimum, maximum

    trial_results = thread_pool.map_in_threads(summarize_trial, range(len(masks)), x.device)
    *local_totals, minimum, maximum = map(torch.stack, zip(*trial_results, strict=True))
    row_count, value_counts, sums = map(ranks.all_reduce_sum, local_totals)
    mean = (sums / value_counts).where(value_counts > 0, 0)
    return ColumnSummary(
        row_count, mean, -ranks.all_reduce_max(-minimum), ranks.all_reduce_max(maximum), bounds
    )


def compute_standard_deviation(
    x: Tensor, masks: TrialMasks, summary: ColumnSummary, ranks: Ranks
) -> Tensor:
    """Return the standard deviations after mean imputation, (trials, features)."""

    def sum_squared_deviations(trial: int) -> Tensor:
        mean = summary.mean[trial]
        blocks = iterate_blocks(x, masks[trial], _get_trial_bounds(summary.bounds, trial))
        return sum(((block - mean).square_().nansum(0) for block in blocks), torch.zeros_like(mean))

    squared_sums = thread_pool.map_in_threads(sum_squared_deviations, range(len(masks)), x.device)
    return (ranks.all_reduce_sum(torch.stack(squared_sums)) / summary.row_count).sqrt()


def sample_rows(x: Tensor, mask: Tensor | None, ranks: Ranks) -> Tensor:
    """Return at most `MAX_SAMPLE_ROWS` evenly spaced rows of `x[mask]`, the same on every rank."""
    indices = torch.arange(len(x), device=x.device) if mask is None else mask.nonzero()[:, 0]
    offset, total_count = ranks.locate_shard(len(indices))
    step = -(-total_count // MAX_SAMPLE_ROWS)
    return torch.cat(ranks.all_gather(x[indices[-offset % step :: step]].cpu())).to(x.device)


def iterate_blocks(
    x: Tensor, mask: Tensor | None, bounds: Bounds | None = None
) -> Iterator[Tensor]:
    """Yield non-empty blocks of `x[mask]`, with NaN for the values outside `bounds`."""
    for rows in thread_pool.split_into_blocks(len(x), 2 * x[0].nbytes, x.device):
        block = x[rows] if mask is None else x[rows].index_select(0, mask[rows].nonzero()[:, 0])
        if len(block):
            yield block if bounds is None else block.where(block.clamp(*bounds) == block, torch.nan)


def _get_trial_bounds(bounds: Bounds | None, trial: int) -> Bounds | None:
    return None if bounds is None else (bounds[0][trial], bounds[1][trial])

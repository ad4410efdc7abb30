"""Detecting outliers, such as a typing error, the code -9999 or a few very large values.

A value is an outlier if a wide gap separates it from the rest of its column. A long tail has no
such gap. The outlier bounds are the range of the other values, the inliers, extended by that gap.
"""

from math import inf

import torch
from torch import Tensor

from swarmfit.compute.devices import compute_median
from swarmfit.compute.ranks import Ranks
from swarmfit.data.column_statistics import (
    Bounds,
    ColumnSummary,
    TrialMasks,
    sample_rows,
    summarize_columns,
)

# The gap is (GAP_FACTOR + SPARSE_GAP_FACTOR / distinct_count**2) times the inlier range.
GAP_FACTOR, SPARSE_GAP_FACTOR = 10, 1000


def summarize_inliers(
    x: Tensor, masks: TrialMasks, summary: ColumnSummary, ranks: Ranks
) -> tuple[ColumnSummary, Bounds]:
    """Return the summary of each trial's inliers, and its outlier bounds, (trials, features).

    Args:
        x: This rank's rows, (rows, features), NaN where missing.
        summary: The summary of all values in `masks`, including the outliers.
    """
    initial_ranges = [_find_inlier_range(sample_rows(x, mask, ranks)) for mask in masks]
    minimum, maximum, gap_factor = map(torch.stack, zip(*initial_ranges, strict=True))
    bounds = _compute_outlier_bounds(minimum, maximum, gap_factor)
    needs_update = _exceeds_bounds(summary.minimum, summary.maximum, bounds)
    while needs_update:  # Values within the bounds are inliers, so they widen the bounds.
        summary = summarize_columns(x, masks, ranks, bounds)
        previous_bounds = bounds
        bounds = _compute_outlier_bounds(summary.minimum, summary.maximum, gap_factor)
        needs_update = _exceeds_bounds(*bounds, previous_bounds)
    return summary, _compute_outlier_bounds(summary.minimum, summary.maximum, gap_factor)


def find_unseen_codes(
    x: Tensor, training_range: Tensor, bounds: Bounds, ranks: Ranks
) -> Tensor | None:
    """Return `Preprocessor.unseen_codes`, given `training_range`, (trials, 2, features)."""
    table_range = summarize_columns(x, [None], ranks).value_range
    low, high = (bound.unsqueeze(1) for bound in bounds)
    is_unseen = _is_missing_code(table_range) & (table_range.clamp(low, high) != table_range)
    is_unseen = is_unseen & (training_range.clamp(low, high) == training_range)
    return table_range.where(is_unseen, torch.nan) if is_unseen.any() else None


def _find_inlier_range(sample: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each column's narrowest range that contains most distinct values, and its gap factor.

    Counting each value once excludes a frequent code. A value that fills half of the rows is not
    an outlier, so the range is widened to include the median.

    Args:
        sample: (rows, features), NaN where missing.
    """
    values = sample.sort(0).values
    values[1:].masked_fill_(values[1:] == values[:-1], torch.nan)
    values, distinct_count = values.sort(0).values, (values == values).sum(0)
    window_size = (distinct_count - 1 - (distinct_count // 10).clamp(min=2)).clamp(min=1)
    end_indices = torch.arange(len(values), device=sample.device)[:, None] + window_size
    padded = torch.nn.functional.pad(values, (0, 0, 0, 1), value=torch.nan)
    window_ends = padded.gather(0, end_indices.clamp(max=len(values)))
    narrowest = (window_ends - values).nan_to_num(inf).argmin(0, keepdim=True)
    low, high = values.gather(0, narrowest)[0], window_ends.gather(0, narrowest)[0]
    medians = compute_median(sample)
    gap_factor = GAP_FACTOR + SPARSE_GAP_FACTOR / distinct_count**2
    return low.minimum(medians), high.maximum(medians), gap_factor


def _compute_outlier_bounds(low: Tensor, high: Tensor, gap_factor: Tensor) -> Bounds:
    """Extend a range by its gap. A range of zero width defines no gap, so it is unbounded."""
    gap = gap_factor * (high - low)
    return (low - gap).where(gap > 0, -inf), (high + gap).where(gap > 0, inf)


def _exceeds_bounds(low: Tensor, high: Tensor, bounds: Bounds) -> bool:
    return bool((low < bounds[0]).any() or (high > bounds[1]).any())


def _is_missing_code(values: Tensor) -> Tensor:
    """Return which `values` have only the digit 9, such as 99, -9999 and 999999999."""
    exponent = (values.abs() + 1).log10().round()
    return (exponent >= 2) & values.isfinite() & (values.abs() + 1 == 10**exponent)

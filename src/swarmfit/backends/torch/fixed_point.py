"""Sums by label that are deterministic on a GPU, where floating-point atomics are not."""

from torch import Tensor

from swarmfit.backends.formulas import LOW_WORD_SCALE, split_fixed_point


def get_fixed_point_scale(bounds: Tensor) -> Tensor:
    """Return the powers of two that scale sums of at most `bounds` to at most 2**61."""
    return (61 - bounds.log2()).floor().clamp(max=900).exp2()


def sum_by_label(values: Tensor, labels: Tensor, cluster_count: int) -> Tensor:
    """Sum float64 `values`, (trials or 1, rows, columns), by `labels`, (trials, rows).

    The result is (trials, clusters, columns), with an error below 2**-90 of a column's absolute
    sum for each row.
    """
    bounds = values.abs().sum(1, keepdim=True)
    scale = get_fixed_point_scale(bounds)
    index = labels.long().unsqueeze(2).expand(-1, -1, values.shape[2])
    zeros = index.new_zeros(len(labels), cluster_count, values.shape[2])
    words = split_fixed_point(values * scale)
    high, low = (zeros.scatter_add(1, index, word.expand_as(index)).double() for word in words)
    return (high + low / LOW_WORD_SCALE) / scale + bounds * 0  # Integers cannot propagate NaN.

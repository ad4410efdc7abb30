"""Cluster sums: the float64 statistics from which a cluster's centre and scatter follow.

A row x, measured from an origin within the data, is augmented to `[x, 1, |x|²]`. The weighted sum
of a cluster's augmented rows has `features + 2` columns, and is additive over blocks and ranks.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

WEIGHT, SQUARE = -2, -1  # indices of the last two columns


def augment_rows(x: Tensor, origin: Tensor | float) -> Tensor:
    """Return `[x - origin, 1, |x - origin|²]`, (..., features + 2)."""
    shifted = x - origin
    squares = shifted.square().sum(-1, keepdim=True)
    return torch.cat([shifted, torch.ones_like(squares), squares], -1)


def make_placeholder_sums(centers: Tensor) -> Tensor:
    """Return sums of negligible weight whose means are exactly `centers`."""
    return pad(pad(centers, (0, 1), value=1), (0, 1)) * 2.0**-200


def compute_centers(sums: Tensor, spherical: bool = False) -> Tensor:
    """Return each cluster's mean, with length 1 if `spherical`. An empty cluster gives NaN."""
    means = sums[..., :WEIGHT] / sums[..., WEIGHT:SQUARE]
    return normalize_rows(means) if spherical else means


def compute_scatter(sums: Tensor, spherical: bool = False) -> Tensor:
    """Return each cluster's sum of squared distances from `compute_centers`, (..., clusters)."""
    if spherical:
        return 2 * (sums[..., WEIGHT] - sums[..., :WEIGHT].norm(dim=-1)).clamp_min(0)
    explained = sums[..., :WEIGHT].square().sum(-1) / sums[..., WEIGHT]
    return (sums[..., SQUARE] - explained).nan_to_num(0).clamp_min(0)


def normalize_rows(x: Tensor) -> Tensor:
    """Scale `x` to length 1 along its last axis, without overflow. Zero vectors stay zero."""
    largest = x.detach().abs().amax(-1, keepdim=True)
    return normalize(x / largest.masked_fill(largest == 0, 1), dim=-1)

"""Validating the `bounds` argument, and converting it to the tensors that `Swarm` takes."""

from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swarmfit.errors import InputError


def parse_bounds(bounds: Any, dim_count: int | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return `(lower, upper)` as CPU tensors, (dims,), rounded inwards to `dtype`.

    Args:
        bounds: `(lower, upper)`. Either is a scalar, one number per dimension, or `None`.
        dim_count: `None` to infer it from `bounds`.
    """
    try:
        lower, upper = (
            _copy_bound(default if bound is None else bound)
            for bound, default in zip(bounds, (-inf, inf), strict=True)
        )
        (length,) = (
            torch.broadcast_shapes(lower.shape, upper.shape) if dim_count is None else (dim_count,)
        )
        lower, upper = lower.expand(length), upper.expand(length)
    except TypeError, ValueError, RuntimeError:
        expected = (
            "a sequence (or a number, with dims=)"
            if dim_count is None
            else f"1 or {dim_count} numbers"
        )
        raise InputError(
            f"bounds must be (lower, upper), each {expected}; got {bounds!r}"
        ) from None
    if not length or not (lower <= upper).all():
        raise InputError(f"bounds must be (lower, upper), with lower <= upper; got {bounds!r}")
    return round_bounds(lower, upper, dtype)


def round_bounds(lower: Tensor, upper: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Round float64 bounds inwards to `dtype`."""
    if dtype == torch.float64:
        return lower.contiguous(), upper.contiguous()
    low, high = lower.to(dtype), upper.to(dtype)
    low = torch.where(low < lower, low.nextafter(high), low)
    return low, torch.where(high > upper, high.nextafter(low), high)


def _copy_bound(bound: Any) -> Tensor:
    if torch.is_tensor(bound):
        return bound.detach().cpu().to(torch.float64, copy=True)
    # Torch rejects an array with negative strides, so NumPy copies it first.
    values = np.array(bound, float) if hasattr(bound, "shape") else bound
    return torch.tensor(values, dtype=torch.float64)


def split_bounds(bounds: Any) -> Any:
    """Return `(lower, upper)` from that form, SciPy's `Bounds`, or one pair per dimension."""
    if hasattr(bounds, "lb"):
        return np.asarray(bounds.lb), np.asarray(bounds.ub)
    if not _is_pair_per_dimension(bounds):
        return bounds
    if isinstance(bounds, np.ndarray | Tensor):
        return bounds[:, 0], bounds[:, 1]
    return tuple(
        np.array([default if value is None else value for value in column], float)
        for column, default in zip(zip(*bounds, strict=True), (-inf, inf), strict=True)
    )


def _is_pair_per_dimension(bounds: Any) -> bool:
    """Return whether `bounds` has SciPy's form, `[(low, high), ...]`.

    Two pairs could also be `(lower, upper)`. Their types and values then select the valid
    interpretation, and an ambiguous case raises `InputError`.
    """
    if not hasattr(bounds, "__len__") or not len(bounds):
        return False
    if not all(
        getattr(item, "ndim", 1) and hasattr(item, "__len__") and len(item) == 2 for item in bounds
    ):
        return False
    if len(bounds) != 2:
        return True
    vector_types = Tensor if isinstance(bounds, list) else Tensor | np.ndarray
    if isinstance(bounds, list | tuple) and any(isinstance(item, vector_types) for item in bounds):
        return False
    (a, b), (c, d) = (
        [None if value is None else float(value) for value in item] for item in bounds
    )
    if None in (a, b, c, d):
        return True
    is_valid_as_pairs = _are_valid_ranges((a, b), (c, d))
    is_ambiguous = is_valid_as_pairs and _are_valid_ranges((a, c), (b, d)) and b != c
    if is_ambiguous and not (isinstance(bounds, list) and (a == c or b == d)):
        raise InputError(
            f"bounds={bounds!r} could mean the ranges {a:g} to {b:g} and {c:g} to {d:g}, as in "
            f"SciPy, or {a:g} to {c:g} and {b:g} to {d:g}. Write (np.array(lower), np.array(upper))"
        )
    return is_valid_as_pairs


def _are_valid_ranges(*ranges: Any) -> bool:
    return all(low <= high for low, high in ranges) and any(low < high for low, high in ranges)

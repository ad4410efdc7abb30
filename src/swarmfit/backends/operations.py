"""The elementwise operations that `formulas` may use besides Python's operators.

These definitions take torch tensors. The numba and Triton backends define the same names for their
own vector types. Every operation propagates a NaN in its first argument.
"""

from typing import Any

import torch

Values = Any
"""A torch tensor, a numba SIMD vector or a Triton tensor."""


def where(condition: Values, if_true: Values, if_false: Values) -> Values:
    return torch.where(condition, if_true, if_false)


def clamp(x: Values, lower: Values, upper: Values) -> Values:
    return x.clamp(lower, upper)


def maximum(x: Values, lower: Values) -> Values:
    return x.clamp(min=lower)


def minimum(x: Values, upper: Values) -> Values:
    return x.clamp(max=upper)


def absolute(x: Values) -> Values:
    return x.abs()


def sqrt(x: Values) -> Values:
    return x.sqrt()


def exp(x: Values) -> Values:
    return x.exp()


def log(x: Values) -> Values:
    return x.log()


def tanh(x: Values) -> Values:
    return x.tanh()


def power(x: Values, exponent: Values) -> Values:
    return x**exponent


def to_float32(x: Values) -> Values:
    return x.float()


def to_int64(x: Values) -> Values:
    """Convert to int64, rounding towards zero."""
    return x.long()

"""SIMD implementations of exp, log, tanh and power. All of them propagate NaN.

In float32 the coefficients are minimax fits, and the error is about 1e-6 * max(|result|, 1) or
less. In float64, exp and log are Taylor series.
"""

from math import factorial
from typing import Any

from numba import types
from numba.extending import overload

from swarmfit.backends import operations
from swarmfit.backends.numba.jit import INLINE_OVERLOAD_OPTIONS, jit_inline
from swarmfit.backends.numba.simd_types import (
    bitcast_to_float32,
    bitcast_to_float64,
    bitcast_to_int32,
    bitcast_to_int64,
    to_float64,
)
from swarmfit.backends.operations import maximum, minimum, to_float32

LOG2_E, LN_2 = 1.4426950408889634, 0.6931471805599453
# Adding a bias rounds to an integer n, and leaves the exponent field of 2**n in the low bits.
FLOAT32_ROUNDING_BIAS = 1.5 * 2**23 + 127
FLOAT64_ROUNDING_BIAS = 1.5 * 2**52 + 1023
FLOAT32_SQRT_HALF_BITS, FLOAT64_SQRT_HALF_BITS = 0x3F3504F3, 0x3FE6A09E667F3BCD
EXP_COEFFICIENTS = tuple(1 / factorial(n) for n in range(11, -1, -1))
LOG_COEFFICIENTS = tuple(2 / n for n in range(17, 0, -2))
TANH_SATURATION = 7  # tanh is treated as constant beyond this magnitude.


@jit_inline
def _exp_float32(x: Any) -> Any:
    """Return exp(x) for x <= 88, as `2**n * 2**f` with an integer n. n = -127 gives 0."""
    x = maximum(x, -88)
    rounded = x * LOG2_E + FLOAT32_ROUNDING_BIAS
    scale = bitcast_to_float32(bitcast_to_int32(rounded) << 23)
    f = x * LOG2_E - (rounded - FLOAT32_ROUNDING_BIAS)
    series = 0.69314698 + f * (0.24022242 + f * (0.05550734 + f * (0.00967152 + f * 0.00132647)))
    return scale * (1 + f * series)


@jit_inline
def _log_float32(x: Any) -> Any:
    """Return log(x) for x > 0, from the nearest power of two and `2 * atanh(s)`."""
    exponent = (bitcast_to_int32(x) - FLOAT32_SQRT_HALF_BITS) >> 23
    power_of_two = bitcast_to_float32((exponent + 127) << 23)
    s = (x - power_of_two) / (x + power_of_two)
    return to_float32(exponent) * LN_2 + s * (2 + (s * s) * (0.66653423 + (s * s) * 0.41287682))


@jit_inline
def _exp_float64(x: Any) -> Any:
    x = maximum(x, -709)
    rounded = x * LOG2_E + FLOAT64_ROUNDING_BIAS
    remainder = x - (rounded - FLOAT64_ROUNDING_BIAS) * LN_2
    scale = bitcast_to_float64(bitcast_to_int64(rounded) << 52)
    return scale * _evaluate_polynomial(remainder, EXP_COEFFICIENTS)


@jit_inline
def _log_float64(x: Any) -> Any:
    exponent = (bitcast_to_int64(x) - FLOAT64_SQRT_HALF_BITS) >> 52
    power_of_two = bitcast_to_float64((exponent + 1023) << 52)
    s = (x - power_of_two) / (x + power_of_two)
    return to_float64(exponent) * LN_2 + s * _evaluate_polynomial(s * s, LOG_COEFFICIENTS)


@jit_inline
def _evaluate_polynomial(x: Any, coefficients: tuple[float, ...]) -> Any:
    """Apply Horner's rule. `coefficients` start with the highest degree."""
    result = x * coefficients[0] + coefficients[1]
    for index in range(2, len(coefficients)):
        result = result * x + coefficients[index]
    return result


def compute_safe_log(x: Any) -> Any:
    """Return log(x) in a kernel, with x clamped to at least the smallest normal number."""


@overload(compute_safe_log, **INLINE_OVERLOAD_OPTIONS)
def _overload_safe_log(x: Any) -> Any:
    is_float64 = x.dtype == types.float64
    log, min_normal = (_log_float64, 2.0**-1022) if is_float64 else (_log_float32, 2.0**-126)

    def compute_log(x: Any) -> Any:
        return log(maximum(x, min_normal))

    return compute_log


@overload(operations.log, **INLINE_OVERLOAD_OPTIONS)
def _overload_log(x: Any) -> Any:
    log = _log_float64 if x.dtype == types.float64 else _log_float32

    def compute_log(x: Any) -> Any:
        return log(x)

    return compute_log


@overload(operations.power, **INLINE_OVERLOAD_OPTIONS)
def _overload_power(x: Any, exponent: Any) -> Any:
    exp = _exp_float64 if x.dtype == types.float64 else _exp_float32

    def compute_power(x: Any, exponent: Any) -> Any:
        if exponent == 1:
            return x
        return 1 / (x * x) if exponent == -2 else exp(compute_safe_log(x) * exponent)

    return compute_power


@jit_inline
def compute_bounded_tanh(x: Any) -> Any:
    """Return tanh(x) for x >= `-TANH_SATURATION`. A dense layer's ReLU clamp applies that bound."""
    x = minimum(x, TANH_SATURATION)
    x2 = x * x
    numerator = 254450.954 + x2 * (31303.157 + x2 * (579.38453 + x2))
    return x * numerator / (254452.051 + x2 * (116116.729 + x2 * (5361.85948 + x2 * 36.2214685)))


overload(operations.exp, **INLINE_OVERLOAD_OPTIONS)(lambda x: lambda x: _exp_float32(x))
overload(operations.tanh, **INLINE_OVERLOAD_OPTIONS)(
    lambda x: lambda x: compute_bounded_tanh(maximum(x, -TANH_SATURATION))
)

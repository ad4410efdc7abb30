"""`backends.operations` for Triton tensors."""

import triton
import triton.language as tl

from swarmfit.backends.triton.launch import IS_INTERPRETED

LOG2_E = tl.constexpr(1.4426950408889634)
HAS_ASSEMBLY = tl.constexpr(not IS_INTERPRETED)


@triton.jit
def where(condition: tl.tensor, if_true: tl.tensor, if_false: tl.tensor) -> tl.tensor:
    return tl.where(condition, if_true, if_false)


@triton.jit
def maximum(x: tl.tensor, lower: tl.tensor) -> tl.tensor:
    return tl.maximum(x, lower, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(x: tl.tensor, upper: tl.tensor) -> tl.tensor:
    return tl.minimum(x, upper, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def clamp(x: tl.tensor, lower: tl.tensor, upper: tl.tensor) -> tl.tensor:
    return minimum(maximum(x, lower), upper)


@triton.jit
def absolute(x: tl.tensor) -> tl.tensor:
    return tl.abs(x)


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    return tl.sqrt(x)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * LOG2_E)


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    return log2(x) * (1 / LOG2_E)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 1 - 2 * reciprocal(1 + tl.exp2(x * (2 * LOG2_E)))


@triton.jit
def power(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return tl.exp2(log2(x) * exponent)


@triton.jit
def to_float32(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32)


@triton.jit
def to_int64(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int64)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """In float32 this is one instruction, with an error of one unit in the last place."""
    if HAS_ASSEMBLY and x.dtype == tl.float32:
        return tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], x.dtype, True, 1
        )
    return 1 / x


@triton.jit
def log2(x: tl.tensor) -> tl.tensor:
    """In float32 this is one instruction, with an error of 2**-22 of the result or of 1."""
    if HAS_ASSEMBLY and x.dtype == tl.float32:
        return tl.inline_asm_elementwise(
            "lg2.approx.ftz.f32 $0, $1;", "=r,r", [x], x.dtype, True, 1
        )
    return tl.log2(x)

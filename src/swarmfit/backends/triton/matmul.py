"""Matrix products with float32 precision on tensor cores."""

import triton
import triton.language as tl


@triton.jit
def split_tf32(x: tl.tensor) -> tl.tensor:
    """Return `x` rounded to TF32, and the remainder."""
    high = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return high, x - high


@triton.jit
def multiply_matrices(left_parts: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Multiply in three TF32 passes. One pass has an error as large as the final PSO steps."""
    left_high, left_low = left_parts
    right_high, right_low = split_tf32(right)
    product = tl.dot(left_low, right_high, input_precision="tf32")
    product = tl.dot(left_high, right_low, product, input_precision="tf32")
    return tl.dot(left_high, right_high, product, input_precision="tf32")

"""SIMD operations across lanes and vectors: index vectors, reductions and transposition."""

from functools import partial, reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from swarmfit.backends.numba.jit import jit_intrinsic
from swarmfit.backends.numba.simd_types import (
    INT32,
    INT32_VECTOR,
    LANES,
    BlockType,
    broadcast_scalar,
    unpack_block,
)


@jit_intrinsic
def make_iota(_: Any, start: Any) -> Any:
    """Return the int32 vector `[start, start + 1, ..., start + LANES - 1]`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        starts = broadcast_scalar(builder, arguments[0])
        return cgutils.pack_array(builder, [builder.add(starts, INT32_VECTOR(list(range(LANES))))])

    return BlockType(types.int32)(types.int32), generate_code


@jit_intrinsic
def extract_lane(_: Any, vector: Any, lane: Any) -> Any:
    """Return `vector[lane]` as a scalar."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.extract_element(builder.extract_value(arguments[0], 0), arguments[1])

    return vector.dtype(vector, types.intp), generate_code


@jit_intrinsic
def sum_vectors(_: Any, block: Any) -> Any:
    """Return the elementwise sum of the vectors of `block`, as one vector."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        add = partial(builder.fadd, flags=("contract",))
        total = reduce(add, unpack_block(builder, block, arguments[0]).flat)
        return cgutils.pack_array(builder, [total])

    return BlockType(block.dtype)(block), generate_code


@jit_intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    """Return the sum of the lanes of `vector`, by pairwise reduction."""
    assert vector.shape == (1, 1)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums = builder.extract_value(arguments[0], 0)
        while (half_width := sums.type.count // 2) > 0:
            mask_type = ir.VectorType(INT32, half_width)
            masks = (mask_type(list(range(start, start + half_width))) for start in (0, half_width))
            sums = builder.fadd(*(builder.shuffle_vector(sums, sums, mask) for mask in masks))
        return builder.extract_element(sums, INT32(0))

    return vector.dtype(vector), generate_code


@jit_intrinsic
def transpose_block(_: Any, block: Any) -> Any:
    """Transpose the `LANES` × `LANES` matrix whose rows are the vectors of `block`."""
    assert block.shape == (LANES, 1)
    half_width = LANES // 2
    interleave_masks = [
        [lane + offset for lane in range(start, start + half_width) for offset in (0, LANES)]
        for start in (0, half_width)
    ]

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        rows = list(unpack_block(builder, block, arguments[0]).flat)
        # Each round of perfect shuffles rotates the bits of an element's index by one.
        for _ in range(half_width.bit_length()):
            rows = [
                builder.shuffle_vector(*pair, INT32_VECTOR(mask))
                for pair in zip(rows[:half_width], rows[half_width:], strict=True)
                for mask in interleave_masks
            ]
        return cgutils.pack_array(builder, rows)

    return block(block), generate_code


@jit_intrinsic
def pack_mask(_: Any, mask: Any) -> Any:
    """Return the int64 whose bit i is lane i of the boolean vector `mask`."""
    assert mask == BlockType(types.boolean)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(builder.extract_value(arguments[0], 0), ir.IntType(LANES))
        return builder.zext(bits, ir.IntType(64))

    return types.int64(mask), generate_code


@jit_intrinsic
def count_set_bits(_: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, _, values: builder.ctpop(*values)

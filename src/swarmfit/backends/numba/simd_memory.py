"""SIMD loads and stores. An `offset` indexes the flattened array, and is not bounds-checked."""

from collections.abc import Callable
from ctypes import addressof, c_char
from math import prod
from typing import Any

import numpy as np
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
    call_intrinsic,
    get_type_suffix,
    unpack_block,
)

ALIGNMENT = 4  # The alignment in bytes that loads and stores assume.


def allocate_aligned(dtype: Any, *shape: int) -> np.ndarray:
    """Allocate an uninitialized array of `dtype` and `shape`, aligned to 64 bytes."""
    size = prod(shape)
    buffer = np.empty(size + 16, dtype)
    start = -addressof(c_char.from_buffer(buffer)) % 64 // buffer.itemsize
    return buffer[start : start + size].reshape(shape)


def get_element_pointer(
    context: Any, builder: Any, signature: Any, arguments: Any, displacement: Any = None
) -> Any:
    """Emit the address of `array.flat[offset + displacement]`, from the first two `arguments`."""
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    pointer = builder.gep(data, [arguments[1]])
    return pointer if displacement is None else builder.gep(pointer, [displacement])


def _to_vector_pointer(builder: Any, pointer: Any, block_type: BlockType) -> Any:
    return builder.bitcast(pointer, block_type.vector_type.as_pointer())


def _emit_prefix_mask(builder: Any, lane_count: Any) -> Any:
    """Emit a mask of the first `lane_count` lanes."""
    limits = broadcast_scalar(builder, builder.trunc(lane_count, INT32))
    return builder.icmp_signed("<", INT32_VECTOR(list(range(LANES))), limits)


def _emit_masked_load(builder: Any, pointer: Any, block_type: BlockType, lane_count: Any) -> Any:
    vector_type, mask = block_type.vector_type, _emit_prefix_mask(builder, lane_count)
    name = f"llvm.masked.load.{get_type_suffix(vector_type)}.p0"
    pointer, zeros = _to_vector_pointer(builder, pointer, block_type), vector_type(None)
    return call_intrinsic(builder, name, vector_type, pointer, INT32(ALIGNMENT), mask, zeros)


def make_loader(shape: tuple[int, int], broadcast: bool = False) -> Callable[..., Any]:
    """Return `load_block(array, offset, stride)`, which loads a block of `shape`.

    Consecutive vectors start `stride` elements apart. With `broadcast`, each vector is one element
    repeated in every lane.
    """

    def load_block(_: Any, array: Any, offset: Any, stride: Any = 0) -> Any:
        block_type = BlockType(array.dtype, shape)

        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            vectors, stride = [], arguments[2]
            for index in range(shape[0] * shape[1]):
                displacement = builder.mul(stride, stride.type(index)) if index else None
                pointer = get_element_pointer(context, builder, signature, arguments, displacement)
                if broadcast:
                    vectors.append(broadcast_scalar(builder, builder.load(pointer)))
                else:
                    pointer = _to_vector_pointer(builder, pointer, block_type)
                    vectors.append(builder.load(pointer, align=ALIGNMENT))
            return cgutils.pack_array(builder, vectors)

        return block_type(array, types.intp, types.intp), generate_code

    return jit_intrinsic(load_block)


load_vector = make_loader((1, 1))


@jit_intrinsic
def store_block(_: Any, array: Any, offset: Any, block: Any, row_stride: Any = 0) -> Any:
    """Store each row of `block` contiguously, with rows `row_stride` elements apart."""
    assert block.dtype == array.dtype

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        stride = arguments[3]
        for (row, column), vector in np.ndenumerate(unpack_block(builder, block, arguments[2])):
            displacement = stride.type(column * LANES)
            if row:
                displacement = builder.add(displacement, builder.mul(stride, stride.type(row)))
            pointer = get_element_pointer(context, builder, signature, arguments, displacement)
            builder.store(vector, _to_vector_pointer(builder, pointer, block), align=ALIGNMENT)

    return types.void(array, types.intp, block, types.intp), generate_code


@jit_intrinsic
def load_masked(_: Any, array: Any, offset: Any, lane_count: Any) -> Any:
    """Load the first `lane_count` lanes of a vector. The others are zero, and read no memory."""
    block_type = BlockType(array.dtype)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = get_element_pointer(context, builder, signature, arguments)
        vector = _emit_masked_load(builder, pointer, block_type, arguments[2])
        return cgutils.pack_array(builder, [vector])

    return block_type(array, types.intp, types.intp), generate_code


@jit_intrinsic
def store_masked(_: Any, array: Any, offset: Any, lane_count: Any, vector: Any) -> Any:
    """Store the first `lane_count` lanes of `vector`."""
    assert vector == BlockType(array.dtype)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = get_element_pointer(context, builder, signature, arguments)
        pointer = _to_vector_pointer(builder, pointer, vector)
        name = f"llvm.masked.store.{get_type_suffix(vector.vector_type)}.p0"
        mask = _emit_prefix_mask(builder, arguments[2])
        value = builder.extract_value(arguments[3], 0)
        call_intrinsic(builder, name, ir.VoidType(), value, pointer, INT32(ALIGNMENT), mask)

    return types.void(array, types.intp, types.intp, vector), generate_code


@jit_intrinsic
def load_strided_rows(
    _: Any, array: Any, offset: Any, stride: Any, max_displacement: Any, lane_count: Any
) -> Any:
    """Load `LANES` masked vectors, vector i from `offset + min(i * stride, max_displacement)`."""
    block_type = BlockType(array.dtype, (LANES, 1))

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors, (stride, max_displacement, lane_count) = [], arguments[2:]
        for row in range(LANES):
            unclamped = builder.mul(stride, stride.type(row))
            displacement = call_intrinsic(
                builder, "llvm.smin.i64", stride.type, unclamped, max_displacement
            )
            pointer = get_element_pointer(context, builder, signature, arguments, displacement)
            vectors.append(_emit_masked_load(builder, pointer, block_type, lane_count))
        return cgutils.pack_array(builder, vectors)

    return block_type(array, types.intp, types.intp, types.intp, types.intp), generate_code


@jit_intrinsic
def load_indexed_rows(
    _: Any, matrix: Any, column: Any, row_indices: Any, start: Any, lane_count: Any
) -> Any:
    """Load a masked vector at `column` of each row in `row_indices[start : start + LANES]`."""
    block_type = BlockType(matrix.dtype, (LANES, 1))

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        shape = context.make_array(matrix)(context, builder, arguments[0]).shape
        index_data = context.make_array(row_indices)(context, builder, arguments[2]).data
        vectors, row_stride = [], builder.extract_value(shape, 1)
        start, lane_count = arguments[3:]
        for index in range(LANES):
            row = builder.load(builder.gep(index_data, [builder.add(start, start.type(index))]))
            displacement = builder.mul(row, row_stride)
            pointer = get_element_pointer(context, builder, signature, arguments, displacement)
            vectors.append(_emit_masked_load(builder, pointer, block_type, lane_count))
        return cgutils.pack_array(builder, vectors)

    return block_type(matrix, types.intp, row_indices, types.intp, types.intp), generate_code


@jit_intrinsic
def load_four_vectors(_: Any, array: Any, offsets: Any, displacement: Any, lane_count: Any) -> Any:
    """Load a masked vector from each of the four `offsets`, plus `displacement`."""
    block_type = BlockType(array.dtype, (4, 1))

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors = []
        for offset in cgutils.unpack_tuple(builder, arguments[1]):
            operands = arguments[0], offset
            pointer = get_element_pointer(context, builder, signature, operands, arguments[2])
            vectors.append(_emit_masked_load(builder, pointer, block_type, arguments[3]))
        return cgutils.pack_array(builder, vectors)

    return block_type(array, offsets, types.intp, types.intp), generate_code


@jit_intrinsic
def prefetch_element(_: Any, array: Any, offset: Any) -> Any:
    """Prefetch `array.flat[offset]` into the L2 cache. An out-of-bounds `offset` is harmless."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = get_element_pointer(context, builder, signature, arguments)
        pointer = builder.bitcast(pointer, cgutils.voidptr_t)
        options = map(INT32, (0, 2, 1))  # read access, locality 2, data cache
        call_intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, *options)

    return types.void(array, types.intp), generate_code

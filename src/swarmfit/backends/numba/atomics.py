"""Sequentially consistent operations on the elements of an int64 array that threads share."""

from typing import Any

from numba import types

from swarmfit.backends.numba.jit import jit_intrinsic
from swarmfit.backends.numba.simd_memory import get_element_pointer


@jit_intrinsic
def load_atomic(_: Any, array: Any, index: Any) -> Any:
    """Return `array[index]`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = get_element_pointer(context, builder, signature, arguments)
        return builder.load_atomic(pointer, "seq_cst", 8, typ=context.get_value_type(types.int64))

    return types.int64(array, types.intp), generate_code


@jit_intrinsic
def add_atomic(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Add `value` to `array[index]`, and return the previous value."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = get_element_pointer(context, builder, signature, arguments)
        return builder.atomic_rmw("add", pointer, arguments[2], "seq_cst")

    return types.int64(array, types.intp, types.int64), generate_code


@jit_intrinsic
def replace_atomic(_: Any, array: Any, index: Any, expected: Any, value: Any) -> Any:
    """Set `array[index]` to `value` if it equals `expected`, and return whether it did."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = get_element_pointer(context, builder, signature, arguments)
        return builder.extract_value(builder.cmpxchg(pointer, *arguments[2:], "seq_cst"), 1)

    return types.boolean(array, types.intp, types.int64, types.int64), generate_code

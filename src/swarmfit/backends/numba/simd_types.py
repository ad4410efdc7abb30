"""A SIMD type for numba, which LLVM maps onto AVX-512, AVX2 or NEON registers.

A value is a 2-D *block* of vectors, usually 1 × 1, and each vector has `LANES` elements. Blocks and
scalars broadcast as arrays do, so a column times a row is an outer product held in registers.
Every operation here is elementwise, so its results do not depend on the vector width.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, config
from numba.extending import lower_builtin, models, overload, register_model, type_callable

from swarmfit.backends import operations
from swarmfit.backends.numba.jit import INLINE_OVERLOAD_OPTIONS
from swarmfit.backends.operations import maximum, minimum

_CPU_FEATURES = vars(config)["CPU_FEATURES"]
if _CPU_FEATURES is None:
    _CPU_FEATURES = binding.get_host_cpu_features().flatten()
HAS_AVX512 = "+avx512f" in _CPU_FEATURES
LANES = 16 if HAS_AVX512 else 8

LLVM_SCALAR_TYPES = {  # in order of type promotion
    types.boolean: ir.IntType(1),
    types.int32: ir.IntType(32),
    types.int64: ir.IntType(64),
    types.float32: ir.FloatType(),
    types.float64: ir.DoubleType(),
}
INT32 = ir.IntType(32)
INT32_VECTOR = ir.VectorType(INT32, LANES)


class BlockType(types.Type):
    """The numba type of a block that has `shape` vectors, each of `LANES` elements of `dtype`."""

    def __init__(self, dtype: Any, shape: tuple[int, ...] = (1, 1)) -> None:
        self.dtype, self.shape = dtype, shape
        self.vector_type = ir.VectorType(LLVM_SCALAR_TYPES[dtype], LANES)
        super().__init__(f"Block({dtype}, {shape})")


@register_model(BlockType)
class _BlockModel(models.PrimitiveModel):
    def __init__(self, manager: Any, block_type: BlockType) -> None:
        array_type = ir.ArrayType(block_type.vector_type, int(np.prod(block_type.shape)))
        super().__init__(manager, block_type, array_type)


def unpack_block(builder: Any, block_type: BlockType, block: Any) -> np.ndarray:
    """Return the LLVM vectors of `block`, as an object array of the block's shape."""
    vectors = [builder.extract_value(block, index) for index in range(block.type.count)]
    return np.array(vectors, object).reshape(block_type.shape)


def broadcast_scalar(builder: Any, scalar: Any) -> Any:
    """Emit a vector that has `scalar` in every lane."""
    zeros = ir.VectorType(scalar.type, LANES)(None)
    vector = builder.insert_element(zeros, scalar, INT32(0))
    return builder.shuffle_vector(vector, vector, INT32_VECTOR(None))


def call_intrinsic(builder: Any, name: str, return_type: Any, *arguments: Any) -> Any:
    """Emit a call of the LLVM intrinsic `name`."""
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, arguments)


def get_type_suffix(vector_type: Any) -> str:
    """Return the suffix of `vector_type` in the name of an LLVM intrinsic, such as `v8f32`."""
    return f"v{LANES}{vector_type.element.intrinsic_name}"


def _cast_vector(builder: Any, vector: Any, source_dtype: Any, target_dtype: Any) -> Any:
    if source_dtype in (target_dtype, types.boolean):
        return vector
    if isinstance(source_dtype, types.Float):
        cast = builder.fpext if target_dtype.bitwidth > source_dtype.bitwidth else builder.fptrunc
    else:
        cast = builder.sitofp if isinstance(target_dtype, types.Float) else builder.sext
    return cast(vector, BlockType(target_dtype).vector_type)


def _register_elementwise(
    function: Any,
    arity: int,
    emit_vector: Callable[..., Any],
    result_dtype: Any = None,
    operand_dtype: Any = None,
) -> None:
    """Implement `function` for blocks.

    Args:
        function: The Python callable that kernels call.
        arity: Its number of arguments, from 1 to 3.
        emit_vector: Given a builder and one vector per operand, it emits one result vector.
        result_dtype: The result's dtype, if it differs from that of the operands.
        operand_dtype: The dtype to which operands are cast. By default they are promoted.
    """

    def get_operand_dtype(argument_types: tuple[Any, ...]) -> Any:
        dtypes = (type_.dtype for type_ in argument_types if isinstance(type_, BlockType))
        return operand_dtype or max(dtypes, key=list(LLVM_SCALAR_TYPES).index)

    def infer_type(*argument_types: Any) -> BlockType | None:
        shapes = [type_.shape for type_ in argument_types if isinstance(type_, BlockType)]
        if not shapes:
            return None
        dtype = result_dtype or get_operand_dtype(argument_types)
        return BlockType(dtype, np.broadcast_shapes(*shapes))

    def lower_call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        dtype, operands = get_operand_dtype(signature.args), []
        for argument_type, argument in zip(signature.args, arguments, strict=True):
            if isinstance(argument_type, BlockType):
                cast = partial(
                    _cast_vector, builder, source_dtype=argument_type.dtype, target_dtype=dtype
                )
                vectors = np.frompyfunc(cast, 1, 1)(unpack_block(builder, argument_type, argument))
            else:
                scalar = context.cast(builder, argument, argument_type, dtype)
                vectors = np.array([broadcast_scalar(builder, scalar)])
            operands.append(vectors)
        results = [emit_vector(builder, *inputs) for inputs in np.broadcast(*operands)]
        return cgutils.pack_array(builder, results)

    typers: Any = [
        lambda x: infer_type(x),
        lambda x, y: infer_type(x, y),
        lambda x, y, z: infer_type(x, y, z),
    ]
    type_callable(function)(lambda context: typers[arity - 1])
    lower_builtin(function, BlockType, *[types.Any] * (arity - 1))(lower_call)
    if arity == 2:
        lower_builtin(function, types.Number, BlockType)(lower_call)


def _define_elementwise(
    arity: int, emit_vector: Callable[..., Any], result_dtype: Any = None, operand_dtype: Any = None
) -> Any:
    """Return a new function on blocks, which only compiled code can call."""

    def reject_python_call(*arguments: Any) -> Any:
        raise TypeError("A SIMD operation can be called only from a compiled kernel")

    _register_elementwise(reject_python_call, arity, emit_vector, result_dtype, operand_dtype)
    return reject_python_call


def _define_bitcast(dtype: Any) -> Any:
    vector_type = BlockType(dtype).vector_type
    return _define_elementwise(1, lambda builder, x: builder.bitcast(x, vector_type), dtype)


def _emit_arithmetic(instruction: str, builder: Any, x: Any, y: Any) -> Any:
    if isinstance(x.type.element, ir.IntType):
        return getattr(builder, instruction)(x, y)
    # `contract` allows fused multiply-add. Other fast-math flags would let LLVM discard NaN.
    return getattr(builder, f"f{instruction}")(x, y, flags=("contract",))


def _emit_comparison(predicate: str, builder: Any, x: Any, y: Any) -> Any:
    return builder.fcmp_ordered(predicate, x, y)


def _emit_unary_intrinsic(name: str, builder: Any, x: Any) -> Any:
    return call_intrinsic(builder, f"llvm.{name}.{get_type_suffix(x.type)}", x.type, x)


def _emit_maximum(builder: Any, x: Any, y: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", x, y), y, x)


def _emit_minimum(builder: Any, x: Any, y: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", y, x), y, x)


def _emit_add_squared_difference(builder: Any, total: Any, x: Any, y: Any) -> Any:
    difference = builder.fsub(x, y)
    square = _emit_arithmetic("mul", builder, difference, difference)
    return _emit_arithmetic("add", builder, total, square)


_INSTRUCTIONS = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "mod": "urem"}
_INSTRUCTIONS |= {"xor": "xor", "and": "and_", "rshift": "ashr", "lshift": "shl"}
for _operator, _instruction in _INSTRUCTIONS.items():
    for _name in (f"__{_operator}__", f"__i{_operator}__"):
        _register_elementwise(getattr(operator, _name), 2, partial(_emit_arithmetic, _instruction))
_register_elementwise(operator.lt, 2, partial(_emit_comparison, "<"), types.boolean)
_register_elementwise(operator.gt, 2, partial(_emit_comparison, ">"), types.boolean)
_register_elementwise(operator.eq, 2, partial(_emit_comparison, "=="), types.boolean)
_register_elementwise(operator.neg, 1, lambda builder, x: builder.fneg(x))

_register_elementwise(operations.absolute, 1, partial(_emit_unary_intrinsic, "fabs"))
_register_elementwise(operations.sqrt, 1, partial(_emit_unary_intrinsic, "sqrt"))
_register_elementwise(operations.where, 3, lambda builder, mask, x, y: builder.select(mask, x, y))
_register_elementwise(operations.maximum, 2, _emit_maximum)
_register_elementwise(operations.minimum, 2, _emit_minimum)
_register_elementwise(operations.to_float32, 1, lambda builder, x: x, operand_dtype=types.float32)
_register_elementwise(operations.to_int64, 1, lambda builder, x: x, operand_dtype=types.int64)
overload(operations.clamp, **INLINE_OVERLOAD_OPTIONS)(
    lambda x, lower, upper: lambda x, lower, upper: minimum(maximum(x, lower), upper)
)

add_squared_difference = _define_elementwise(3, _emit_add_squared_difference)
"""`total + (x - y) ** 2`, one vector at a time, so that no block of differences uses registers."""

zeros_like = _define_elementwise(1, lambda builder, x: x.type(None))
to_float64 = _define_elementwise(1, lambda builder, x: x, operand_dtype=types.float64)
bitcast_to_int32 = _define_bitcast(types.int32)
bitcast_to_int64 = _define_bitcast(types.int64)
bitcast_to_float32 = _define_bitcast(types.float32)
bitcast_to_float64 = _define_bitcast(types.float64)

"""Gives Numba pointer arithmetic and SIMD vectors of float32, in LLVM's portable instructions.

Nothing is left to fast-math or the auto-vectorizer, so NaNs survive and sums have one order.

Kernels call the functions marked `@intrinsic`. Such a function runs at compile time: it gets the
Numba types of the arguments, and returns a signature and a function that emits the instructions.
The `emit_` functions are for writing intrinsics, and take an LLVM builder `b`.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, overload, register_jitable, register_model

_TRIPLE, _, _FEATURE_LIST = cpu_target.target_context.codegen().magic_tuple()
_IS_X86 = _TRIPLE.startswith("x86")
_FEATURES = _FEATURE_LIST.split(",")

# LANES is the float32 values in a vector register, and REGISTERS the number of such registers.
if "+avx512f" in _FEATURES:
    LANES = 16
elif "+avx" in _FEATURES:
    LANES = 8
else:
    LANES = 4
REGISTERS = 16 if _IS_X86 and LANES < 16 else 32
#: Whether the processor has instructions to convert float16. If not, that dtype is refused.
CONVERTS_FLOAT16 = not _IS_X86 or "+f16c" in _FEATURES
CACHE_LINE_BYTES = 64

# Numba has no 16-bit floats, so integer types stand for them.
BFLOAT16 = types.uint16
FLOAT16 = types.int16

Pointer: TypeAlias = Any
Value: TypeAlias = Any  # an LLVM value or type, or a Numba type
IRBuilder: TypeAlias = Any

I32 = ir.IntType(32)
I64 = ir.IntType(64)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
WORDS = ir.VectorType(I32, LANES)
_HALVES = ir.VectorType(ir.HalfType(), LANES)
_SHORTS = ir.VectorType(ir.IntType(16), LANES)

#: Marks a function that kernels may call. It checks no division by zero, and cannot allocate.
jit = register_jitable(error_model="numpy", _nrt=False)


class _VectorType(types.Type):  # type: ignore[misc]
    """Numba's type for a value of the LLVM type FLOATS."""

    def __init__(self) -> None:
        super().__init__("Vector")


_VECTOR = _VectorType()
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


# Emitting instructions


def constant(vector_type: Value, value: float) -> Value:
    """Return the constant vector that has this value in every lane."""
    return ir.Constant(vector_type, [value] * vector_type.count)


def emit_call(b: IRBuilder, name: str, result_type: Value, *args: Value) -> Value:
    """Call the LLVM intrinsic `name`, and declare it in the module if that is its first use."""
    function_type = ir.FunctionType(result_type, [arg.type for arg in args])
    return b.call(cgutils.get_or_insert_function(b.module, function_type, name), args)


def emit_shuffle(b: IRBuilder, first: Value, second: Value, lanes: list[int]) -> Value:
    """Pick lanes, which are numbered through both vectors."""
    return b.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def emit_halves(b: IRBuilder, vector: Value) -> tuple[Value, Value]:
    """Split a vector into its lower and its upper lanes."""
    lanes = list(range(vector.type.count))
    half = len(lanes) // 2
    lower = emit_shuffle(b, vector, vector, lanes[:half])
    upper = emit_shuffle(b, vector, vector, lanes[half:])
    return lower, upper


def emit_splat(b: IRBuilder, scalar: Value) -> Value:
    first = b.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, I32(0))
    return emit_shuffle(b, first, first, [0] * LANES)


def emit_fma(b: IRBuilder, x: Value, y: Value, addend: Value) -> Value:
    return emit_call(b, f"llvm.fmuladd.v{LANES}f32", FLOATS, x, y, addend)


def emit_read(b: IRBuilder, pointer: Value, item: Value) -> Value:
    """Load a whole vector of elements of the Numba type `item`, and widen 16-bit floats."""
    vector_type = ir.VectorType(pointer.type.pointee, LANES)
    raw = b.load(b.bitcast(pointer, vector_type.as_pointer()), align=1)
    if item == BFLOAT16:
        return b.bitcast(b.shl(b.zext(raw, WORDS), constant(WORDS, 16)), FLOATS)
    if item == FLOAT16:
        return b.fpext(b.bitcast(raw, _HALVES), FLOATS)
    return raw


def emit_partial_read(b: IRBuilder, pointer: Value, item: Value, count: Value) -> Value:
    """As `emit_read`, but lanes from `count` on are zero, and their memory is not touched."""
    result = cgutils.alloca_once(b, FLOATS)
    with b.if_else(b.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, partial):
        with whole:
            b.store(emit_read(b, pointer, item), result)
        with partial:
            buffer = cgutils.alloca_once(b, ir.VectorType(pointer.type.pointee, LANES), zfill=True)
            buffer = b.bitcast(buffer, pointer.type)
            _emit_copy(b, buffer, pointer, count)
            b.store(emit_read(b, buffer, item), result)
    return b.load(result)


def emit_write(b: IRBuilder, pointer: Value, item: Value, vector: Value) -> None:
    """Store a whole vector of float32 as elements of the Numba type `item`."""
    if item == BFLOAT16:
        # Round to the nearest, and a tie to even, by adding just under or exactly half a unit.
        bits = b.bitcast(vector, WORDS)
        is_odd = b.and_(b.lshr(bits, constant(WORDS, 16)), constant(WORDS, 1))
        half_unit = b.add(is_odd, constant(WORDS, 0x7FFF))
        rounded = b.trunc(b.lshr(b.add(bits, half_unit), constant(WORDS, 16)), _SHORTS)
        # The carry of that sum could turn a NaN into a number, so a NaN is written explicitly.
        is_nan = b.fcmp_unordered("uno", vector, vector)
        vector = b.select(is_nan, constant(_SHORTS, 0x7FC0), rounded)
    elif item == FLOAT16:
        vector = b.fptrunc(vector, _HALVES)
    b.store(vector, b.bitcast(pointer, vector.type.as_pointer()), align=1)


def _emit_copy(b: IRBuilder, target: Value, source: Value, count: Value) -> None:
    item_bytes = 4 if source.type.pointee == FLOATS.element else 2
    cgutils.raw_memcpy(b, target, source, count, I64(item_bytes))


def _emit_maximum(b: IRBuilder, x: Value, y: Value) -> Value:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def _emit_reduce(b: IRBuilder, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine a vector's halves until one lane is left."""
    while vector.type.count > 1:
        vector = combine(*emit_halves(b, vector))
    return b.extract_element(vector, I32(0))


# What kernels call


@intrinsic
def load(_: Any, pointer: Value, count: Value) -> Any:
    """Load the first `count` elements, or as many as a vector holds. The other lanes are zero."""
    signature = _VECTOR(pointer, types.int64)
    return signature, lambda _, b, __, args: emit_partial_read(b, args[0], pointer.dtype, args[1])


@intrinsic
def store(_: Any, pointer: Value, count: Value, vector: Value) -> Any:
    """Store the first `count` lanes, or all of them, converted to the pointer's type."""

    def emit(_: Any, b: IRBuilder, __: Any, args: list[Value]) -> None:
        target, count, vector = args
        with b.if_else(b.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, partial):
            with whole:
                emit_write(b, target, pointer.dtype, vector)
            with partial:
                buffer = b.bitcast(cgutils.alloca_once(b, FLOATS), target.type)
                emit_write(b, buffer, pointer.dtype, vector)
                _emit_copy(b, target, buffer, count)

    return types.void(pointer, types.int64, _VECTOR), emit


@intrinsic
def splat(_: Any, scalar: Value) -> Any:
    """Return the vector that has this value in every lane."""
    return _VECTOR(types.float32), lambda _, b, __, args: emit_splat(b, args[0])


@intrinsic
def maximum(_: Any, x: Value, y: Value) -> Any:
    """Return the larger value in each lane, and y's where either is NaN."""
    return _VECTOR(_VECTOR, _VECTOR), lambda _, b, __, args: _emit_maximum(b, *args)


@intrinsic
def where_above(_: Any, x: Value, y: Value, values: Value) -> Any:
    """Return `values` in the lanes where x > y, and zero elsewhere.

    Sampling uses it to mask, sum or count the tokens on one side of a threshold.
    """

    def emit(_: Any, b: IRBuilder, __: Any, args: list[Value]) -> Value:
        x, y, values = args
        return b.select(b.fcmp_ordered(">", x, y), values, constant(FLOATS, 0.0))

    return _VECTOR(_VECTOR, _VECTOR, _VECTOR), emit


@intrinsic
def reduce_max(_: Any, vector: Value) -> Any:
    def emit(_: Any, b: IRBuilder, __: Any, args: list[Value]) -> Value:
        return _emit_reduce(b, args[0], lambda x, y: _emit_maximum(b, x, y))

    return types.float32(_VECTOR), emit


@intrinsic
def reduce_sum(_: Any, vector: Value) -> Any:
    return types.float32(_VECTOR), lambda _, b, __, args: _emit_reduce(b, args[0], b.fadd)


@intrinsic
def exp(_: Any, vector: Value) -> Any:
    """Return e ** x, which is 0 below -88 and infinite above 89.

    With x = n * log(2) + r for a whole n, that is 2 ** n times a short Taylor series in r.
    """

    def emit(_: Any, b: IRBuilder, __: Any, args: list[Value]) -> Value:
        x = _emit_maximum(b, constant(FLOATS, -88.0), args[0])
        x = b.select(b.fcmp_ordered(">", x, constant(FLOATS, 89.0)), constant(FLOATS, 89.0), x)
        # Adding this rounds to a whole n, and leaves the exponent field of 2 ** n in the low bits.
        rounder = constant(FLOATS, 1.5 * 2**23 + 127)
        shifted = emit_fma(b, x, constant(FLOATS, 1.4426950408889634), rounder)
        n = b.fsub(shifted, rounder)
        r = x
        for part in (0.693359375, -2.12194440e-4):  # these sum to log(2); n * the first is exact
            r = emit_fma(b, n, constant(FLOATS, -part), r)
        series = constant(FLOATS, 1 / 720)
        for factorial in (120, 24, 6, 2, 1, 1):
            series = emit_fma(b, series, r, constant(FLOATS, 1 / factorial))
        power_of_two = b.shl(b.bitcast(shifted, WORDS), constant(WORDS, 23))
        return b.fmul(series, b.bitcast(power_of_two, FLOATS))

    return _VECTOR(_VECTOR), emit


@intrinsic(prefer_literal=True)
def stack_array(_: Any, dtype: Value, count: Value) -> Any:
    """Allocate a constant number of elements, which last until the calling function returns."""

    def emit(context: Any, b: IRBuilder, *_: Any) -> Value:
        array = cgutils.alloca_once(b, context.get_data_type(dtype.dtype), count.literal_value)
        array.align = CACHE_LINE_BYTES
        return array

    return types.CPointer(dtype.dtype)(dtype, count), emit


@intrinsic
def cast_pointer(_: Any, pointer: Value, dtype: Value) -> Any:
    """Return a pointer to the same memory with another element type."""

    def emit(context: Any, b: IRBuilder, signature: Any, args: list[Value]) -> Value:
        return b.bitcast(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(dtype.dtype)(pointer, dtype), emit


# Operators: `pointer + integer`, and arithmetic on two vectors


@intrinsic
def _advance(_: Any, pointer: Value, items: Value) -> Any:
    return pointer(pointer, types.int64), lambda _, b, __, args: b.gep(args[0], [args[1]])


@overload(operator.add)
def _pointer_plus_items(x, y):  # type: ignore[no-untyped-def]  # Numba compares the signatures
    if isinstance(x, types.CPointer) and isinstance(y, types.Integer):
        return lambda x, y: _advance(x, y)


def _define_operator(instruction: str, *operators: Any) -> None:
    """Make Python's operators emit this LLVM instruction when both operands are vectors."""

    @intrinsic
    def apply(_: Any, x: Value, y: Value) -> Any:
        return _VECTOR(x, y), lambda _, b, __, args: getattr(b, instruction)(*args)

    def implementation(x, y):  # type: ignore[no-untyped-def]  # Numba compares the signatures
        if x == y == _VECTOR:
            return lambda x, y: apply(x, y)

    for python_operator in operators:
        overload(python_operator)(implementation)


_define_operator("fadd", operator.add, operator.iadd)
_define_operator("fsub", operator.sub)
_define_operator("fmul", operator.mul)
_define_operator("fdiv", operator.truediv)

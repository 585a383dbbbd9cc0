"""Pointers and float32 vectors for Numba, in LLVM's portable vector instructions.

Nothing is left to fast-math or the auto-vectorizer, so NaNs survive and sums have one order.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, overload, register_jitable, register_model

_TRIPLE, _, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
_X86, _HAS = _TRIPLE.startswith("x86"), _FEATURES.split(",")
LANES = 16 if "+avx512f" in _HAS else 8 if "+avx" in _HAS else 4
REGISTERS = 16 if _X86 and LANES < 16 else 32
CONVERTS_FLOAT16 = not _X86 or "+f16c" in _HAS

# Numba has no 16-bit floats, so integer types stand for them.
BFLOAT16, FLOAT16 = types.uint16, types.int16

Pointer: TypeAlias = Any
Vector: TypeAlias = Any
Value: TypeAlias = Any  # of LLVM, or a type of Numba's
Builder: TypeAlias = Any

I32, I64 = ir.IntType(32), ir.IntType(64)
FLOATS, WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)

jit = register_jitable(error_model="numpy", _nrt=False)


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("Vector")


_VECTOR = _VectorType()
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


# These emit instructions.


def call(b: Builder, name: str, result: Value, *args: Value) -> Value:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), args)


def every(kind: Value, value: float) -> Value:
    return ir.Constant(kind, [value] * kind.count)


def shuffle(b: Builder, first: Value, second: Value, lanes: list[int]) -> Value:
    return b.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def spread(b: Builder, scalar: Value) -> Value:
    one = b.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, I32(0))
    return shuffle(b, one, one, [0] * LANES)


def fma(b: Builder, x: Value, y: Value, addend: Value) -> Value:
    return call(b, f"llvm.fmuladd.v{LANES}f32", FLOATS, x, y, addend)


def read(b: Builder, pointer: Value, item: Value) -> Value:
    """A whole vector of items, as float32."""
    kind = ir.VectorType(pointer.type.pointee, LANES)
    raw = b.load(b.bitcast(pointer, kind.as_pointer()), align=1)
    if item == BFLOAT16:
        return b.bitcast(b.shl(b.zext(raw, WORDS), every(WORDS, 16)), FLOATS)
    if item == FLOAT16:
        return b.fpext(b.bitcast(raw, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    return raw


def read_some(b: Builder, pointer: Value, item: Value, count: Value) -> Value:
    """Lanes from `count` on are zero, and their memory is not touched."""
    result = cgutils.alloca_once(b, FLOATS)
    with b.if_else(b.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            b.store(read(b, pointer, item), result)
        with part:
            room = cgutils.alloca_once(b, ir.VectorType(pointer.type.pointee, LANES), zfill=True)
            room = b.bitcast(room, pointer.type)
            _copy(b, room, pointer, count)
            b.store(read(b, room, item), result)
    return b.load(result)


def write(b: Builder, pointer: Value, item: Value, vector: Value) -> None:
    shorts = ir.VectorType(ir.IntType(16), LANES)
    if item == BFLOAT16:  # to nearest even; a NaN's bits could carry over into a number's
        bits, sixteen = b.bitcast(vector, WORDS), every(WORDS, 16)
        half = b.add(b.and_(b.lshr(bits, sixteen), every(WORDS, 1)), every(WORDS, 0x7FFF))
        rounded = b.trunc(b.lshr(b.add(bits, half), sixteen), shorts)
        vector = b.select(b.fcmp_unordered("uno", vector, vector), every(shorts, 0x7FC0), rounded)
    elif item == FLOAT16:
        vector = b.fptrunc(vector, ir.VectorType(ir.HalfType(), LANES))
    b.store(vector, b.bitcast(pointer, vector.type.as_pointer()), align=1)


def _copy(b: Builder, target: Value, source: Value, count: Value) -> None:
    cgutils.raw_memcpy(
        b, target, source, count, I64(4 if source.type.pointee == FLOATS.element else 2)
    )


def _larger(b: Builder, x: Value, y: Value) -> Value:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def _fold(b: Builder, vector: Value, join: Callable[[Value, Value], Value]) -> Value:
    while half := vector.type.count // 2:
        halves = (list(range(start, start + half)) for start in (0, half))
        vector = join(*(shuffle(b, vector, vector, lanes) for lanes in halves))
    return b.extract_element(vector, I32(0))


# Kernels call these.


@intrinsic
def load(_: Any, pointer: Value, count: Value) -> Any:
    """The first `count` items, or as many as a vector holds; zeros follow."""
    signature = _VECTOR(pointer, types.int64)
    return signature, lambda _, b, __, args: read_some(b, args[0], pointer.dtype, args[1])


@intrinsic
def store(_: Any, pointer: Value, count: Value, vector: Value) -> Any:
    def emit(_: Any, b: Builder, __: Any, args: list[Value]) -> None:
        target, count, vector = args
        with b.if_else(b.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
            with whole:
                write(b, target, pointer.dtype, vector)
            with part:
                room = b.bitcast(cgutils.alloca_once(b, FLOATS), target.type)
                write(b, room, pointer.dtype, vector)
                _copy(b, target, room, count)

    return types.void(pointer, types.int64, _VECTOR), emit


@intrinsic
def splat(_: Any, scalar: Value) -> Any:
    return _VECTOR(types.float32), lambda _, b, __, args: spread(b, args[0])


@intrinsic
def larger(_: Any, x: Value, y: Value) -> Any:
    """Where either is NaN, the second."""
    return _VECTOR(_VECTOR, _VECTOR), lambda _, b, __, args: _larger(b, *args)


@intrinsic
def where_above(_: Any, x: Value, y: Value, values: Value) -> Any:
    """`values` where x > y, and zero elsewhere."""

    def emit(_: Any, b: Builder, __: Any, args: list[Value]) -> Value:
        return b.select(b.fcmp_ordered(">", *args[:2]), args[2], every(FLOATS, 0.0))

    return _VECTOR(_VECTOR, _VECTOR, _VECTOR), emit


@intrinsic
def largest(_: Any, vector: Value) -> Any:
    def emit(_: Any, b: Builder, __: Any, args: list[Value]) -> Value:
        return _fold(b, args[0], lambda x, y: _larger(b, x, y))

    return types.float32(_VECTOR), emit


@intrinsic
def total(_: Any, vector: Value) -> Any:
    return types.float32(_VECTOR), lambda _, b, __, args: _fold(b, args[0], b.fadd)


@intrinsic
def exp(_: Any, vector: Value) -> Any:
    """2^n * exp(r), with a series for the small r. It is 0 below -88 and infinite above 89."""

    def emit(_: Any, b: Builder, __: Any, args: list[Value]) -> Value:
        x = _larger(b, every(FLOATS, -88.0), args[0])
        x = b.select(b.fcmp_ordered(">", x, every(FLOATS, 89.0)), every(FLOATS, 89.0), x)
        # Adding this rounds to a whole n, and leaves the exponent of 2^n in the lowest bits.
        rounder = every(FLOATS, 1.5 * 2**23 + 127)
        shifted = fma(b, x, every(FLOATS, 1.4426950408889634), rounder)
        n = b.fsub(shifted, rounder)
        for part in (0.693359375, -2.12194440e-4):  # of log 2; n times the first is exact
            x = fma(b, n, every(FLOATS, -part), x)
        series = every(FLOATS, 1 / 720)
        for factorial in (120, 24, 6, 2, 1, 1):
            series = fma(b, series, x, every(FLOATS, 1 / factorial))
        power = b.shl(b.bitcast(shifted, WORDS), every(WORDS, 23))
        return b.fmul(series, b.bitcast(power, FLOATS))

    return _VECTOR(_VECTOR), emit


@intrinsic(prefer_literal=True)
def stack(_: Any, kind: Value, count: Value) -> Any:
    """Room for a constant number of values, until the calling function returns."""

    def emit(context: Any, b: Builder, *_: Any) -> Value:
        room = cgutils.alloca_once(b, context.get_data_type(kind.dtype), count.literal_value)
        room.align = 64
        return room

    return types.CPointer(kind.dtype)(kind, count), emit


@intrinsic
def view(_: Any, pointer: Value, kind: Value) -> Any:
    def emit(context: Any, b: Builder, signature: Any, args: list[Value]) -> Value:
        return b.bitcast(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(kind.dtype)(pointer, kind), emit


@intrinsic
def _advance(_: Any, pointer: Value, items: Value) -> Any:
    return pointer(pointer, types.int64), lambda _, b, __, args: b.gep(args[0], [args[1]])


@overload(operator.add)
def _pointer_plus_items(x, y):  # type: ignore[no-untyped-def]  # Numba compares the signatures
    if isinstance(x, types.CPointer) and isinstance(y, types.Integer):
        return lambda x, y: _advance(x, y)


def _define(instruction: str, *operators: Any) -> None:
    @intrinsic
    def apply(_: Any, x: Value, y: Value) -> Any:
        return _VECTOR(x, y), lambda _, b, __, args: getattr(b, instruction)(*args)

    for each in operators:
        overload(each)(lambda x, y: (lambda x, y: apply(x, y)) if x == y == _VECTOR else None)


_define("fadd", operator.add, operator.iadd)
_define("fsub", operator.sub)
_define("fmul", operator.mul)
_define("fdiv", operator.truediv)

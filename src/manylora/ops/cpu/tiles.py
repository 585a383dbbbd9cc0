"""The inner loops of every matrix product, with a tile of the result held in registers.

`x` and `out` are float32 rows a stride apart. A matrix's rows are either a packed panel, or lie
anywhere in the pool and are listed as offsets from a pointer.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from manylora.ops.cpu import vectors as v
from manylora.ops.cpu.memory import LINE_BYTES
from manylora.ops.cpu.vectors import FLOATS, I32, I64, LANES, WORDS, Builder, Pointer, Value, jit

TILE_ROWS = 6
PANEL = LANES * v.REGISTERS // 8  # columns; a tile then takes three quarters of the registers
DOTS = 4  # listed rows that `dots` takes at once
# Two bfloat16 columns, a vector apart, in one word. One shift or one mask widens a vector of them.
PAIR = types.uint32


def _cases(b: Builder, count: Value, most: int) -> Iterator[int]:
    """Emit the loop's body once for each constant that min(count, most) may be."""
    end, full = b.append_basic_block(), b.append_basic_block()
    switch = b.switch(count, full)
    for case in range(1, most + 1):
        block = full if case == most else b.append_basic_block()
        switch.add_case(I64(case), block)
        b.position_at_end(block)
        yield case
        b.branch(end)
    b.position_at_end(end)


@contextmanager
def _loop(b: Builder, end: Value, step: int) -> Iterator[Value]:
    """A loop that LLVM does not unroll. A tile leaves no registers for a second copy of it."""
    with cgutils.for_range_slice(b, I64(0), end, I64(step)) as (index, _):
        yield index
        latch = b.block
    hint = b.module.add_metadata([ir.MetaDataString(b.module, "llvm.loop.unroll.disable")])
    label = ir.MDValue(b.module, [], str(len(b.module.metadata)))
    label.operands = (label, hint)  # a loop's label names itself first
    latch.terminator.set_metadata("llvm.loop", label)


def _at(b: Builder, pointer: Value, index: Value, stride: Value) -> Value:
    return b.gep(pointer, [b.mul(index, stride)])


def _prefetch(b: Builder, pointer: Value, size: int = 1) -> None:
    for start in range(0, size, LINE_BYTES):
        address = b.gep(b.bitcast(pointer, cgutils.voidptr_t), [I64(start)])
        v.call(b, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))


def _accumulate(b: Builder, cell: Value, x: Value, y: Value) -> None:
    b.store(v.fma(b, x, y, b.load(cell)), cell)


def _read_row(b: Builder, row: Value, item: Value, vectors: int) -> list[Value]:
    if item != PAIR:
        return [v.read(b, b.gep(row, [I64(i * LANES)]), item) for i in range(vectors)]
    halves = []
    for pairs in _read_row(b, row, types.int32, vectors // 2):
        halves += [b.shl(pairs, v.every(WORDS, 16)), b.and_(pairs, v.every(WORDS, -(2**16)))]
    return [b.bitcast(half, FLOATS) for half in halves]


def _weighted_sums(most: int, columns: int) -> Any:
    """out[:count, :columns] = x[:count, :depth] @ matrix, plus `out` itself if `add`.

    `rows` is the matrix's stride, or its list of offsets. Step k prefetches `ahead[k * pace]`.
    """

    @intrinsic
    def tile(
        _: Any, out: Value, out_stride: Value, add: Value, x: Value, x_stride: Value, count: Value,
        matrix: Value, rows: Value, depth: Value, ahead: Value, pace: Value,
    ) -> Any:  # fmt: skip
        item, listed, vectors = matrix.dtype, isinstance(rows, types.CPointer), columns // LANES
        row_bytes = columns * (2 if item == PAIR else item.bitwidth // 8)

        def emit(_: Any, b: Builder, __: Any, args: list[Value]) -> None:
            out, out_stride, add, x, x_stride, count, matrix, rows, depth, ahead, pace = args
            for height in _cases(b, count, most):
                cells = {
                    (m, n): cgutils.alloca_once_value(b, v.every(FLOATS, 0.0))
                    for m in range(height)
                    for n in range(vectors)
                }
                places = [
                    b.gep(_at(b, out, I64(m), out_stride), [I64(n * LANES)]) for m, n in cells
                ]
                with b.if_then(add):
                    for cell, place in zip(cells.values(), places, strict=True):
                        b.store(v.read(b, place, types.float32), cell)
                with _loop(b, depth, 1) as k:
                    offset = b.load(b.gep(rows, [k])) if listed else b.mul(k, rows)
                    if listed:
                        _prefetch(b, b.gep(ahead, [offset]))
                    else:
                        _prefetch(b, _at(b, ahead, k, pace), row_bytes)
                    row = _read_row(b, b.gep(matrix, [offset]), item, vectors)
                    for m in range(height):
                        factor = v.spread(b, b.load(b.gep(_at(b, x, I64(m), x_stride), [k])))
                        for n in range(vectors):
                            _accumulate(b, cells[m, n], factor, row[n])
                for cell, place in zip(cells.values(), places, strict=True):
                    v.write(b, place, types.float32, b.load(cell))

        n = types.int64
        return types.void(
            out, n, types.boolean, x, n, n, matrix, rows if listed else n, n, ahead, n
        ), emit

    return tile


panel_tile = _weighted_sums(TILE_ROWS, PANEL)
_tall_tile = _weighted_sums(TILE_ROWS, 2 * LANES)
_wide_tile = _weighted_sums(3, 4 * LANES)


def _totals(b: Builder, sums: list[Value]) -> Value:
    """Four vectors' totals, as one vector of four. They share the shuffles."""

    def join(first: Value, second: Value) -> Value:
        # Within runs of four lanes, where shuffles are cheap on every processor.
        evens = [run + i for run in range(0, LANES, 4) for i in (0, 2, LANES, LANES + 2)]
        odds = [i + 1 for i in evens]
        return b.fadd(v.shuffle(b, first, second, evens), v.shuffle(b, first, second, odds))

    runs = join(join(*sums[:2]), join(*sums[2:]))
    while (half := runs.type.count // 2) >= 4:
        runs = b.fadd(*(v.shuffle(b, runs, runs, list(range(i, i + half))) for i in (0, half)))
    return runs


@intrinsic
def _dot_tile(
    _: Any, out: Value, out_stride: Value, x: Value, x_stride: Value, count: Value,
    matrix: Value, rows: Value, width: Value, ahead: Value,
) -> Any:  # fmt: skip
    """out[:min(count, 3), :DOTS] = x @ rows.T. It prefetches as far `ahead` of each row."""
    item = matrix.dtype

    def emit(_: Any, b: Builder, __: Any, args: list[Value]) -> None:
        out, out_stride, x, x_stride, count, matrix, rows, width, ahead = args
        starts = [b.gep(matrix, [b.load(b.gep(rows, [I64(n)]))]) for n in range(DOTS)]
        whole = b.and_(width, I64(-LANES))

        def step(cells: list[list[Value]], k: Value, left: Value | None) -> None:
            def read(row: Value, item: Value) -> Value:
                at = b.gep(row, [k])
                return v.read(b, at, item) if left is None else v.read_some(b, at, item, left)

            xs = [read(_at(b, x, I64(m), x_stride), types.float32) for m in range(len(cells))]
            for n, start in enumerate(starts):
                _prefetch(b, b.gep(start, [b.add(k, ahead)]))
                row = read(start, item)
                for line, factor in zip(cells, xs, strict=True):
                    _accumulate(b, line[n], factor, row)

        for height in _cases(b, count, 3):
            zero = v.every(FLOATS, 0.0)
            cells = [[cgutils.alloca_once_value(b, zero) for _ in starts] for _ in range(height)]
            with b.if_then(b.icmp_signed("<", whole, width), likely=False):
                step(cells, whole, b.sub(width, whole))
            with _loop(b, whole, LANES) as k:
                step(cells, k, None)
            for m, line in enumerate(cells):
                totals = _totals(b, [b.load(cell) for cell in line])
                v.write(b, _at(b, out, I64(m), out_stride), types.float32, totals)

    n = types.int64
    return types.void(out, n, x, n, n, matrix, rows, n, n), emit


@jit
def dots(
    out: Pointer, out_stride: int, x: Pointer, x_stride: int, count: int,
    matrix: Pointer, rows: Pointer, listed: int, width: int, ahead: int,
) -> None:  # fmt: skip
    """out[:count, :listed] = x[:count, :width] @ rows.T, with `listed` rounded up to DOTS."""
    for n in range(0, listed, DOTS):
        for m in range(0, count, 3):
            target, source = out + (m * out_stride + n), x + m * x_stride
            _dot_tile(
                target, out_stride, source, x_stride, count - m, matrix, rows + n, width, ahead
            )


@jit
def add_rows(
    out: Pointer, out_stride: int, x: Pointer, x_stride: int, count: int,
    matrix: Pointer, rows: Pointer, listed: int, width: int, ahead: int,
) -> None:  # fmt: skip
    """out[:count, :width] += x[:count, :listed] @ rows."""
    n = 0
    while count <= 3 and width - n >= 4 * LANES:
        part = matrix + n
        _wide_tile(
            out + n, out_stride, True, x, x_stride, count, part, rows, listed, part + ahead, 0
        )
        n += 4 * LANES
    while width - n >= 2 * LANES:
        for m in range(0, count, TILE_ROWS):
            target, source, part = out + (m * out_stride + n), x + m * x_stride, matrix + n
            _tall_tile(
                target,
                out_stride,
                True,
                source,
                x_stride,
                count - m,
                part,
                rows,
                listed,
                part + ahead,
                0,
            )
        n += 2 * LANES
    while n < width:
        for m in range(count):
            target = out + (m * out_stride + n)
            sums = v.load(target, width - n)
            for k in range(listed):
                sums += v.splat(x[m * x_stride + k]) * v.load(matrix + (rows[k] + n), width - n)
            v.store(target, width - n, sums)
        n += LANES

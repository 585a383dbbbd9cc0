"""The kernels that follow a projection. Each finishes it while it reads it, through `finish`."""

from typing import NamedTuple

import triton
import triton.language as tl

from manylora.ops import types
from manylora.ops.cuda import own, work
from manylora.ops.cuda.common import Value, dot, follow
from manylora.ops.cuda.lora import HEADER, TILE_WORDS, Pool, add_term, factors, slice_rank
from manylora.ops.cuda.rounding import Target, store_rounded, to_fp8
from manylora.spec import pages

LONG_TOKENS, PAGE_TOKENS = tl.constexpr(work.LONG.tokens), tl.constexpr(pages.PAGE_TOKENS)
GELU_LINEAR, GELU_CUBIC = map(tl.constexpr, types.GELU)


class Source(NamedTuple):
    """A `Pending`, as kernels take it. A kernel has no code for what is None."""

    base: Value
    bias: Value
    delta: Value
    short_tiles: Value
    low: Value
    long_tiles: Value
    long_index: Value  # for each block of rows, its first long tile
    owners: Value
    items: Value
    words: Value


@triton.jit
def _rows(block: Value, count: Value, BM: tl.constexpr) -> tuple[Value, Value]:
    rows = block * BM + tl.arange(0, BM)
    return rows, rows < count


@triton.jit
def _at(matrix: Value, rows: Value, columns: Value, WIDTH: tl.constexpr) -> Value:
    return matrix + rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]


@triton.jit
def read(source: Source, rows: Value, columns: Value, ok: Value, WIDTH: tl.constexpr) -> Value:
    """The base's output. A kernel asks for all of it first, and it arrives during `finish`."""
    return tl.load(_at(source.base, rows, columns, WIDTH), ok, 0.0)


@triton.jit
def finish(
    y: Value, source: Source, site: Value, block: Value, live: Value, part: Value, start: Value,
    columns: Value, ok: Value, WIDTH: tl.constexpr, BR: tl.constexpr, PIECE: tl.constexpr = 0,
) -> Value:  # fmt: skip
    """`gain * (y + term) + shift + bias` for a block of rows and `columns` of a slice, in float32.

    The slice starts at `start`. With a PIECE, the columns lie in one piece of the vocabulary.
    """
    rows, total = block * y.shape[0] + tl.arange(0, y.shape[0]), y
    if source.low is not None:
        index = source.long_index + block * y.shape[0] // LONG_TOKENS
        pool, term = Pool(source.items, source.words), tl.zeros(y.shape, tl.float32)
        for tile in range(tl.load(index), tl.load(index + 1)):
            record = source.long_tiles + HEADER + tile * TILE_WORDS
            term = add_term(term, pool, source.low, record, site, part, 0, rows, columns, ok, BR)
        total = y.to(tl.float32) + term.to(y.dtype)  # rounded, it changes layout in half the time
    total = total.to(tl.float32)
    if source.delta is not None:
        singles = tl.load(source.short_tiles + 1)
        if source.low is None or block * y.shape[0] < singles:  # few blocks of a prefill step
            short = (rows < singles)[:, None] & ok[None, :]
            total += tl.load(_at(source.delta, rows, start + columns, WIDTH), short, 0.0)
    if source.owners is not None:
        pool, owners = Pool(source.items, source.words), tl.load(source.owners + rows, live, -1)
        piece = tl.min(columns) // PIECE if PIECE else 0
        within = start + columns - piece * PIECE
        total *= own.vector(pool, owners, site, own.GAINS, piece, within, ok, 1.0)
        total += own.vector(pool, owners, site, own.SHIFTS, piece, within, ok, 0.0)
    if source.bias is not None:
        total += tl.load(source.bias + start + columns, ok, 0.0)[None, :]
    return total


@triton.jit(do_not_specialize=["site", "count"])
def resolve(
    source: Source, site: Value, count: Value, addend: Value, out: Value,
    PART: tl.constexpr, START: tl.constexpr, N: tl.constexpr, WIDTH: tl.constexpr,
    PIECE: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BR: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    follow(EARLY)
    n, block = tl.program_id(0) * BN + tl.arange(0, BN), tl.program_id(1)
    rows, live = _rows(block, count, BM)
    ok = live[:, None] & (n < N)[None, :]
    other = 0.0 if addend is None else tl.load(_at(addend, rows, START + n, WIDTH), ok, 0.0)
    y = read(source, rows, START + n, ok, WIDTH)
    y = finish(y, source, site, block, live, PART, START, n, n < N, WIDTH, BR, PIECE)
    tl.store(_at(out, rows, START + n, WIDTH), y + other, ok)


@triton.jit(do_not_specialize=["site", "entry"])
def add_norm(
    source: Source, site: Value, residual: Value, total: Value, weight: Value, eps: Value,
    owners: Value, entry: Value, out: Value, target: Target,
    GROUP: tl.constexpr, N: tl.constexpr, BN: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    n, block = tl.arange(0, BN), tl.program_id(0)
    rows, ok = block + tl.arange(0, 1), (n < N)[None, :]
    gain = tl.load(weight + n[None, :], ok, 0.0).to(tl.float32)
    if owners is not None:
        pool = Pool(source.items, source.words)
        gain = own.vector(pool, tl.load(owners + rows), entry, own.GAINS, 0, n, n < N, gain)
    follow(EARLY)
    other = 0.0 if residual is None else tl.load(_at(residual, rows, n, N), ok, 0.0)
    y = read(source, rows, n, ok, N)
    y = finish(y, source, site, block, rows >= 0, 0, 0, n, n < N, N, 0) + other
    if total is not None:
        tl.store(_at(total, rows, n, N), y, ok)
    y = y * tl.rsqrt(tl.sum(y * y) / N + eps) * gain
    tl.store(_at(out, rows, n, N), y, ok)
    if target is not None:
        store_rounded(y, target, block, N, GROUP)


@triton.jit
def _activate(x: Value, GELU: tl.constexpr) -> Value:
    return x * tl.sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x) if GELU else x)


@triton.jit
def _stream(
    source: Source, site: Value, tile: Value, rows: Value, live: Value, out: Value, left: Value,
    N: tl.constexpr, BN: tl.constexpr, BR: tl.constexpr, SPAN: tl.constexpr, STAGES: tl.constexpr,
    GELU: tl.constexpr,
) -> None:  # fmt: skip
    """With one adapter, `low` is read once, and the loads of later columns are under way early."""
    pool = Pool(source.items, source.words)
    gate_low, gate_b, gate_ok = factors(pool, source.low, tile, site, 0, rows, BR)
    up_low, up_b, up_ok = factors(pool, source.low, tile, site, 1, rows, BR)
    for step in tl.range(SPAN, num_stages=STAGES):
        n = left + step * BN + tl.arange(0, BN)
        there = (n < N)[None, :]
        ok = live[:, None] & there
        gate = read(source, rows, n, ok, 2 * N).to(tl.float32)
        up = read(source, rows, N + n, ok, 2 * N).to(tl.float32)
        gate = dot(gate_low, tl.load(gate_b + n[None, :], gate_ok & there, 0.0), gate)
        up = dot(up_low, tl.load(up_b + n[None, :], up_ok & there, 0.0), up)
        tl.store(_at(out, rows, n, N), _activate(gate, GELU) * up, ok)


@triton.jit(do_not_specialize=["site", "count"])
def gate_mul(
    source: Source, site: Value, count: Value, out: Value, target: Target, GROUP: tl.constexpr,
    N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BR: tl.constexpr, SPAN: tl.constexpr,
    STAGES: tl.constexpr, GELU: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes SPAN blocks of columns. With a `target`, it must take one whole row."""
    follow(EARLY)
    left, block = tl.program_id(0) * (SPAN * BN), tl.program_id(1)
    rows, live = _rows(block, count, BM)
    if SPAN > 1 and source.low is not None and source.bias is None and source.owners is None:
        index = source.long_index + block * BM // LONG_TOKENS
        tile = source.long_tiles + HEADER + tl.load(index) * TILE_WORDS
        prompts = block * BM >= tl.load(source.short_tiles + 1)
        if prompts & (tl.load(index + 1) - tl.load(index) == 1):
            pool = Pool(source.items, source.words)
            rank = tl.maximum(slice_rank(pool, tile, site, 0), slice_rank(pool, tile, site, 1))
            if rank <= 16:
                _stream(source, site, tile, rows, live, out, left, N, BN, 16, SPAN, STAGES, GELU)
                return
            if rank <= 64:
                _stream(source, site, tile, rows, live, out, left, N, BN, 64, SPAN, STAGES, GELU)
                return
    for step in range(SPAN):
        n = left + step * BN + tl.arange(0, BN)
        ok = live[:, None] & (n < N)[None, :]
        gate, up = read(source, rows, n, ok, 2 * N), read(source, rows, N + n, ok, 2 * N)
        gate = finish(gate, source, site, block, live, 0, 0, n, n < N, 2 * N, BR)
        gate = _activate(gate, GELU).to(up.dtype)
        up = finish(up, source, site, block, live, 1, N, n, n < N, 2 * N, BR)
        tl.store(_at(out, rows, n, N), gate * up, ok)
        if target is not None:
            store_rounded(gate * up, target, block, N, GROUP)


@triton.jit
def _put(
    values: Value, columns: Value, ok: Value, query: Value, cached: Value, part: Value
) -> None:
    if query.dtype == cached.dtype:
        tl.store(tl.where(part == 0, query, cached)[:, None] + columns[None, :], values, ok)
    elif part == 0:
        tl.store(query[:, None] + columns[None, :], values, ok)
    else:
        tl.store(cached[:, None] + columns[None, :], to_fp8(values), ok)


@triton.jit
def _head_gain(
    source: Source, norm: Value, entry: Value, rows: Value, live: Value, columns: Value, ok: Value
) -> Value:
    gain = tl.load(norm + columns, ok, 0.0).to(tl.float32)[None, :]
    if source.owners is not None:
        pool, owners = Pool(source.items, source.words), tl.load(source.owners + rows, live, -1)
        gain = own.vector(pool, owners, entry, own.GAINS, 0, columns, ok, gain)
    return gain


@triton.jit(do_not_specialize=["site", "count", "entry"])
def rotate_store(
    source: Source, site: Value, count: Value, table: Value, positions: Value, norms: Value,
    eps: Value, entry: Value, queries: Value, kv: Value, cells: Value,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, PLANES: tl.constexpr, D: tl.constexpr,
    PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, PAGE_ITEMS: tl.constexpr,
    BM: tl.constexpr, BP: tl.constexpr, BREST: tl.constexpr, BR: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes one head of q, k or v. `kv` points at this layer in page 0."""
    block, unit = tl.program_id(1), tl.program_id(0)
    rows, live = _rows(block, count, BM)
    position, cell = tl.load(positions + rows, live, 0), tl.load(cells + rows, live, -1)
    follow(EARLY)
    part = (unit >= HEADS).to(tl.int32) + (unit >= HEADS + KV_HEADS).to(tl.int32)
    before = tl.where(part > 0, HEADS + (part - 1) * KV_HEADS, 0)
    head, start = unit - before, before * D
    width: tl.constexpr = (HEADS + PLANES * KV_HEADS) * D

    i = tl.arange(0, BP)
    paired = live[:, None] & (i < PAIRS)[None, :]
    first = 2 * i if INTERLEAVED else i
    second = first + (1 if INTERLEAVED else PAIRS)
    a = read(source, rows, unit * D + first, paired, width)
    b = read(source, rows, unit * D + second, paired, width)
    a = finish(a, source, site, block, live, part, start, head * D + first, i < PAIRS, width, BR)
    b = finish(b, source, site, block, live, part, start, head * D + second, i < PAIRS, width, BR)
    if BREST:
        rest = 2 * PAIRS + tl.arange(0, BREST)
        c = read(source, rows, unit * D + rest, live[:, None] & (rest < D)[None, :], width)
        c = finish(c, source, site, block, live, part, start, head * D + rest, rest < D, width, BR)

    if norms is not None and part < 2:
        squares = tl.sum(a * a + b * b, 1)
        if BREST:
            squares += tl.sum(c * c, 1)
        scale, gains = tl.rsqrt(squares / D + eps)[:, None], norms + part * D
        a *= scale * _head_gain(source, gains, entry + part, rows, live, first, i < PAIRS)
        b *= scale * _head_gain(source, gains, entry + part, rows, live, second, i < PAIRS)
        if BREST:
            c *= scale * _head_gain(source, gains, entry + part, rows, live, rest, rest < D)

    angles = _at(table, position, i, 2 * PAIRS)
    cos = tl.load(angles, paired & (part < 2), 1.0)
    sin = tl.load(angles + PAIRS, paired & (part < 2), 0.0)
    cached = (cell // PAGE_TOKENS).to(tl.int64) * PAGE_ITEMS
    cached += ((head * PLANES + part - 1) * PAGE_TOKENS + cell % PAGE_TOKENS) * D
    query, real = queries + (rows.to(tl.int64) * HEADS + head) * D, (cell >= 0)[:, None]
    _put(a * cos - b * sin, first, paired & real, query, kv + cached, part)
    _put(b * cos + a * sin, second, paired & real, query, kv + cached, part)
    if BREST:
        _put(c, rest, real & (rest < D)[None, :], query, kv + cached, part)

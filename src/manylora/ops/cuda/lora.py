"""The two halves of an adapter's term: shrink, `low = scale * x @ A.T`, and expand, `low @ B`.

A grid of fixed size strides over a list from `work`. Each program reads its adapter's true rank
at this site from the directory, and does nothing where that is 0.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from manylora.ops.cuda import work
from manylora.ops.cuda.common import Value, dot, follow, last_to_arrive
from manylora.spec import pages, sites

A_ROWS, B_ROWS = tl.constexpr(pages.A_ROWS), tl.constexpr(pages.B_ROWS)
SCALES, RANK_BOUNDS = tl.constexpr(pages.SCALES), tl.constexpr(pages.RANK_BOUNDS)
TOTAL_RANK = tl.constexpr(pages.RANK_BOUNDS + sites.MAX_SLICES)
ENTRY_WORDS, RANK_STEP = tl.constexpr(pages.ENTRY_WORDS), tl.constexpr(pages.RANK_STEP)
UNIT_WORDS, HEADER = tl.constexpr(pages.UNIT // 4), tl.constexpr(work.HEADER)
TILE_WORDS, ITEM_WORDS = tl.constexpr(work.TILE_WORDS), tl.constexpr(work.ITEM_WORDS)


class Pool(NamedTuple):
    """The pool, viewed as weights and as int32."""

    items: Value
    words: Value


@triton.jit
def words_at(pool: Pool, address: Value) -> Value:
    return pool.words + address.to(tl.int64) * UNIT_WORDS


@triton.jit
def rank_rows(pool: Pool, addresses: Value, ok: Value) -> Value:
    per_unit: tl.constexpr = UNIT_WORDS * 32 // pool.items.dtype.element_ty.primitive_bitwidth
    return pool.items + tl.load(addresses, ok, 0).to(tl.int64) * per_unit


@triton.jit
def _rank(entry: Value, field: Value) -> Value:
    return tl.multiple_of(tl.load(entry + field), RANK_STEP)


@triton.jit(do_not_specialize=["site", "slices", "programs"])
def shrink(
    x: Value, pool: Pool, items: Value, low: Value, partial: Value, arrived: Value,
    site: Value, slices: Value, programs: Value, PLAN: tl.constexpr,
    K: tl.constexpr, PIECE: tl.constexpr, BM: tl.constexpr, BR: tl.constexpr, BK: tl.constexpr,
    MOST_PARTS: tl.constexpr, JOIN: tl.constexpr,
) -> None:  # fmt: skip
    """With few items, K is split into parts until about `programs` have work.

    With a PIECE, x is token ids, and the product is a look-up in rows cut into pieces of that size.
    """
    records, count = items + tl.load(items + PLAN), tl.load(items + PLAN + slices)
    steps: tl.constexpr = (K + BK - 1) // BK
    wanted = tl.minimum(tl.maximum(programs // tl.maximum(count, 1), 1), MOST_PARTS)
    span = tl.cdiv(steps, wanted) * BK
    parts, m = tl.cdiv(K, span), tl.arange(0, BM)
    for job in range(tl.program_id(0), count * parts, tl.num_programs(0)):
        index, start = job // parts, job % parts * span
        item = records + index * ITEM_WORDS
        entry = words_at(pool, tl.load(item)) + site * ENTRY_WORDS
        rows, live = (tl.load(item + 1) + m).to(tl.int64), m < tl.load(item + 2)
        out = low + tl.multiple_of(tl.load(item + 3), RANK_STEP)
        total, a_list = _rank(entry, TOTAL_RANK), words_at(pool, tl.load(entry + A_ROWS))
        scales, first = words_at(pool, tl.load(entry + SCALES)), tl.load(item + 5) * BR
        if first < total:
            r = first + tl.arange(0, BR)
            ok = live[:, None] & (r < total)[None, :]
            scale = tl.load(scales + r, r < total, 0).to(tl.float32, bitcast=True)[None, :]
            scale *= tl.load(item + 4).to(tl.float32, bitcast=True)
            if PIECE:
                token = tl.load(x + rows, live, 0)[:, None]
                a = rank_rows(pool, a_list + token // PIECE * total + r[None, :], ok)
                acc = tl.load(a + token % PIECE, ok, 0.0).to(tl.float32)
            else:
                a = rank_rows(pool, a_list + r, r < total)
                acc = tl.zeros((BM, BR), tl.float32)
                for k0 in range(start, tl.minimum(start + span, K), BK):
                    k = (tl.multiple_of(k0, BK) + tl.arange(0, BK))[None, :]
                    xs = tl.load(x + rows[:, None] * K + k, live[:, None] & (k < K), 0.0)
                    ws = tl.load(a[:, None] + k, (r < total)[:, None] & (k < K), 0.0)
                    acc = dot(xs, tl.trans(ws), acc)
            at = out + m[:, None] * total + r[None, :]
            if parts == 1:
                tl.store(at, acc * scale, ok)
            else:
                cells = partial + m[:, None] * BR + tl.arange(0, BR)[None, :]
                tl.store(cells + job * (BM * BR), acc, ok)
                if last_to_arrive(arrived + index, parts):
                    joined = tl.zeros((BM, BR), tl.float32)
                    for p0 in range(0, parts, JOIN):
                        for p in tl.static_range(JOIN):
                            theirs = cells + (index * parts + p0 + p) * (BM * BR)
                            there = ok & (p0 + p < parts)
                            joined += tl.load(theirs, there, 0.0, cache_modifier=".cg")
                    tl.store(at, joined * scale, ok)


@triton.jit
def slice_rank(pool: Pool, tile: Value, site: Value, part: Value) -> Value:
    entry = words_at(pool, tl.load(tile)) + site * ENTRY_WORDS
    return _rank(entry, RANK_BOUNDS + part + 1) - _rank(entry, RANK_BOUNDS + part)


@triton.jit
def _locate(
    pool: Pool, low: Value, tile: Value, site: Value, part: Value, piece: Value, rows: Value
) -> tuple[Value, Value, Value, Value, Value]:
    """The rows in `low`, which of them the tile holds, the list of B's rows, and the slice's."""
    entry = words_at(pool, tl.load(tile)) + site * ENTRY_WORDS
    m = rows - tl.load(tile + 1)
    live = (m >= 0) & (m < tl.load(tile + 2))
    start, end = _rank(entry, RANK_BOUNDS + part), _rank(entry, RANK_BOUNDS + part + 1)
    total = _rank(entry, TOTAL_RANK)
    lows = low + tl.multiple_of(tl.load(tile + 3), RANK_STEP) + m[:, None] * total
    return lows, live, words_at(pool, tl.load(entry + B_ROWS)) + piece * total, start, end


@triton.jit
def factors(
    pool: Pool, low: Value, tile: Value, site: Value, part: Value, rows: Value, BR: tl.constexpr
) -> tuple[Value, Value, Value]:
    """For a slice of rank BR at most: its `low`, where its rows of B are, and which exist."""
    lows, live, b_list, start, end = _locate(pool, low, tile, site, part, 0, rows)
    r = start + tl.arange(0, BR)
    values = tl.load(lows + r[None, :], live[:, None] & (r < end)[None, :], 0.0)
    return values, rank_rows(pool, b_list + r, r < end)[:, None], (r < end)[:, None]


@triton.jit
def _add_ranks(
    acc: Value, pool: Pool, lows: Value, live: Value, b_list: Value, start: Value, end: Value,
    columns: Value, ok: Value, BR: tl.constexpr,
) -> Value:  # fmt: skip
    for r0 in range(start, end, BR):
        r = tl.multiple_of(r0, RANK_STEP) + tl.arange(0, BR)
        b = rank_rows(pool, b_list + r, r < end)
        ws = tl.load(b[:, None] + columns[None, :], (r < end)[:, None] & ok[None, :], 0.0)
        acc = dot(tl.load(lows + r[None, :], live[:, None] & (r < end)[None, :], 0.0), ws, acc)
    return acc


@triton.jit
def add_term(
    acc: Value, pool: Pool, low: Value, tile: Value, site: Value, part: Value, piece: Value,
    rows: Value, columns: Value, ok: Value, BR: tl.constexpr,
) -> Value:  # fmt: skip
    """Add one tile's term for slice `part` to those of `rows` that the tile holds.

    Each step waits for its loads, so steps are BR ranks long while that many are left.
    """
    lows, live, b_list, start, end = _locate(pool, low, tile, site, part, piece, rows)
    if BR > 16:
        whole = start + (end - start) // BR * BR
        acc = _add_ranks(acc, pool, lows, live, b_list, start, whole, columns, ok, BR)
        start = whole
    return _add_ranks(acc, pool, lows, live, b_list, start, end, columns, ok, 16)


@triton.jit(do_not_specialize=["site"])
def expand(
    low: Value, pool: Pool, tiles: Value, delta: Value, site: Value,
    FIRST: tl.constexpr, OTHER: tl.constexpr, SLICES: tl.constexpr, PIECE: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, MIXED: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Write the short tiles' terms. The first slice is FIRST wide, and each other one OTHER."""
    follow(EARLY)
    first_blocks: tl.constexpr = (FIRST + BN - 1) // BN
    other_blocks: tl.constexpr = (OTHER + BN - 1) // BN
    blocks: tl.constexpr = first_blocks + (SLICES - 1) * other_blocks
    width: tl.constexpr = FIRST + (SLICES - 1) * OTHER
    for job in range(tl.program_id(0), tl.load(tiles) * blocks, tl.num_programs(0)):
        tile, block = tiles + HEADER + job // blocks * TILE_WORDS, job % blocks
        later = block >= first_blocks
        part = tl.where(later, 1 + (block - first_blocks) // other_blocks, 0)
        n0 = tl.where(later, (block - first_blocks) % other_blocks, block) * BN
        n = n0 + tl.arange(0, BN)
        ok = n < tl.where(later, OTHER, FIRST)
        piece = n0 // PIECE if PIECE else 0
        rows = tl.load(tile + 1) + tl.arange(0, BM)
        live = tl.arange(0, BM) < tl.load(tile + 2)
        acc = tl.zeros((BM, BN), tl.float32)
        within = n - piece * PIECE
        if MIXED:  # the first tile of a mix adds up all of them
            members = tl.load(tile + 5)
            for member in range(members):
                record = tile + member * TILE_WORDS
                acc = add_term(acc, pool, low, record, site, part, piece, rows, within, ok, 16)
            live &= members > 0
        else:
            acc = add_term(acc, pool, low, tile, site, part, piece, rows, within, ok, 16)
        out = delta + tl.where(later, FIRST + (part - 1) * OTHER, 0) + n[None, :]
        tl.store(out + rows.to(tl.int64)[:, None] * width, acc, live[:, None] & ok[None, :])

"""What lies between the products: norms, the activation, rotary positions and attention."""

import math

from numba import float32, int64

from manylora.ops.cpu.launch import Floats, Items, Words
from manylora.ops.cpu.tiles import DOTS, TILE_ROWS, add_rows, dots
from manylora.ops.cpu.vectors import (
    LANES,
    Pointer,
    exp,
    jit,
    larger,
    largest,
    load,
    splat,
    stack,
    store,
    total,
)
from manylora.spec.pages import PAGE_TOKENS

ROWS = 16  # of one task
_KEYS = 64  # taken at a time; they stay in the nearest cache for all of a task's rows
_LISTED = _KEYS + DOTS
_SCORES = _KEYS + 16  # a row of them, with room to fill up the last vector
_SCORES_SIZE = TILE_ROWS * _SCORES


@jit
def _norm(out: Pointer, x: Pointer, weight: Pointer, width: int, eps: float) -> None:
    squares = splat(0)
    for i in range(0, width, LANES):
        part = load(x + i, width - i)
        squares += part * part
    scale = splat(1 / math.sqrt(total(squares) / width + eps))
    for i in range(0, width, LANES):
        store(out + i, width - i, load(x + i, width - i) * scale * load(weight + i, width - i))


@jit
def add_norm(
    task: int, out: Floats, x: Floats, residual: Floats, weight: Floats,
    rows: int, width: int, add: int, eps: float,
) -> None:  # fmt: skip
    """If `add`, residual += x. Then out = norm(residual)."""
    for row in range(task * ROWS, min(task * ROWS + ROWS, rows)):
        stream, new = residual + row * width, x + row * width
        for i in range(0, width if add else 0, LANES):
            store(stream + i, width - i, load(stream + i, width - i) + load(new + i, width - i))
        _norm(out + row * width, stream, weight, width, eps)


@jit
def gate_mul(row: int, out: Floats, x: Floats, width: int, linear: float, cubic: float) -> None:
    gates = x + 2 * row * width
    for i in range(0, width, LANES):
        gate, up = load(gates + i, width - i), load(gates + (width + i), width - i)
        inner = gate * (splat(linear) + splat(cubic) * gate * gate)
        store(out + (row * width + i), width - i, gate / (splat(1) + exp(splat(0) - inner)) * up)


@jit
def rotate_store(
    row: int, queries: Floats, qkv: Floats, table: Floats, positions: Words, norms: Floats,
    pool: Items, cells: Words, layer_start: int, page_items: int,
    heads: int, kv_heads: int, planes: int, dim: int, pairs: int, interleaved: int, normed: int,
    eps: float,
) -> None:  # fmt: skip
    """One row. It turns `qkv` in place."""
    angles, cell = table + positions[row] * 2 * pairs, cells[row]
    cache = pool + (cell // PAGE_TOKENS * page_items + layer_start + cell % PAGE_TOKENS * dim)
    for head in range(heads + planes * kv_heads):
        x = qkv + (row * (heads + planes * kv_heads) + head) * dim
        if head < heads + kv_heads:
            if normed:
                _norm(x, x, norms + (0 if head < heads else dim), dim, eps)
            _turn(x, angles, pairs, interleaved)
        if head < heads:
            _copy(queries + (row * heads + head) * dim, x, dim)
        elif cell >= 0:
            is_value, kv_head = divmod(head - heads, kv_heads)
            _copy(cache + (planes * kv_head + is_value) * PAGE_TOKENS * dim, x, dim)


@jit
def _turn(x: Pointer, angles: Pointer, pairs: int, interleaved: int) -> None:
    if interleaved:
        for i in range(pairs):
            a, b, cos, sin = x[2 * i], x[2 * i + 1], angles[i], angles[pairs + i]
            x[2 * i], x[2 * i + 1] = a * cos - b * sin, b * cos + a * sin
        return
    for i in range(0, pairs, LANES):
        first, second = load(x + i, pairs - i), load(x + (pairs + i), pairs - i)
        cosines, sines = load(angles + i, pairs - i), load(angles + (pairs + i), pairs - i)
        store(x + i, pairs - i, first * cosines - second * sines)
        store(x + (pairs + i), pairs - i, second * cosines + first * sines)


@jit
def _copy(out: Pointer, x: Pointer, width: int) -> None:
    for i in range(0, width, LANES):
        store(out + i, width - i, load(x + i, width - i))


@jit
def _scale(x: Pointer, width: int, factor: float) -> None:
    for i in range(0, width, LANES):
        store(x + i, width - i, load(x + i, width - i) * splat(factor))


@jit
def _weigh(scores: Pointer, count: int, state: Pointer, out: Pointer, dim: int, by: float) -> None:
    """Turn scores into weights, and bring what came before them to the same maximum.

    `state` is the maximum and the sum of weights so far.
    """
    store(scores + count, LANES, splat(-math.inf))
    most, sums, scale = splat(state[0]), splat(0), splat(by)
    for i in range(0, count, LANES):
        most = larger(load(scores + i, LANES), most)
    top = largest(most)
    for i in range(0, count, LANES):
        weights = exp((load(scores + i, LANES) - splat(top)) * scale)
        store(scores + i, LANES, weights)
        sums += weights
    fade = largest(exp(splat(state[0] - top) * scale))
    _scale(out, dim, fade)
    state[0], state[1] = top, state[1] * fade + total(sums)


@jit
def attend(
    task: int, out: Floats, queries: Floats, states: Floats, pool: Items, pages: Words,
    table_starts: Words, runs: Words,
    layer_start: int, page_items: int, heads: int, kv_heads: int, planes: int, dim: int,
    window: int, scale: float,
) -> None:  # fmt: skip
    """One KV head's queries, for a few tokens of one sequence.

    Each token takes exactly the keys that it sees, so no mask has to hide what lies beside them.
    """
    run, kv_head, group = runs + task // kv_heads * 4, task % kv_heads, heads // kv_heads
    row, count, start, table = run[0], run[1], run[2], pages + table_starts[run[3]]
    if not count:
        return
    keys = pool + (layer_start + kv_head * planes * PAGE_TOKENS * dim)
    values = keys + (planes - 1) * PAGE_TOKENS * dim
    offsets, scores = stack(int64, _LISTED), stack(float32, _SCORES_SIZE)
    end, oldest = start + count, max(start + 1 - window, 0)
    for block in range(oldest // _KEYS * _KEYS, end, _KEYS):
        for i in range(_LISTED):
            at = min(max(block + i, oldest), end - 1)
            offsets[i] = table[at // PAGE_TOKENS] * page_items + at % PAGE_TOKENS * dim
        for position in range(max(start, block), end):
            earliest = max(position + 1 - window, 0)
            first = max(earliest, block)
            seen, rows = min(position + 1, block + _KEYS) - first, offsets + (first - block)
            for member in range(0, group if seen > 0 else 0, TILE_ROWS):
                head = (row + position - start) * heads + kv_head * group + member
                some, query, sums = (
                    min(TILE_ROWS, group - member),
                    queries + head * dim,
                    out + head * dim,
                )
                dots(scores, _SCORES, query, dim, some, keys, rows, seen, dim, PAGE_TOKENS * dim)
                for m in range(some):
                    state = states + 2 * (head + m)
                    if first == earliest:
                        state[0], state[1] = -math.inf, 0
                        for i in range(0, dim, LANES):
                            store(sums + (m * dim + i), dim - i, splat(0))
                    _weigh(scores + m * _SCORES, seen, state, sums + m * dim, dim, scale)
                add_rows(sums, dim, scores, _SCORES, some, values, rows, seen, dim, 0)
                for m in range(some if position < block + _KEYS else 0):
                    _scale(sums + m * dim, dim, 1 / states[2 * (head + m) + 1])

"""Products with base weights and with adapters."""

import torch
import torch.nn.functional as F
from numba import float32, int64
from torch import Tensor

from manylora.ops.cpu.launch import Floats, Items, Words
from manylora.ops.cpu.tiles import DOTS, PANEL, TILE_ROWS, add_rows, dots, panel_tile
from manylora.ops.cpu.vectors import LANES, jit, load, stack, store, view
from manylora.spec.pages import A_ROWS, B_ROWS, ENTRY_WORDS, RANK_BOUNDS, SCALES, UNIT

PLAIN_COLUMNS = 256  # of one task of `multiply_plain`
TERM_ROWS = 24  # the most tokens in one task of `add_terms`
_DEPTH = 2048  # of a panel, taken at a time, so that it stays in a core's own cache
_LEAD = 32 * PANEL  # items
_RANKS = 16  # taken at a time
_LOW_SIZE = TERM_ROWS * _RANKS
_UNIT_WORDS = UNIT // 4


def to_panels(matrix: Tensor) -> Tensor:
    """[outputs, inputs] as [panels, inputs, PANEL], in pairs of bfloat16 if that loses nothing."""
    narrow = matrix.bfloat16()
    paired = torch.equal(narrow.to(matrix.dtype), matrix)
    padded = F.pad(narrow if paired else matrix, (0, 0, 0, -len(matrix) % PANEL))
    if not paired:
        return padded.unflatten(0, (-1, PANEL)).transpose(1, 2).contiguous()
    pairs = padded.unflatten(0, (-1, PANEL // (2 * LANES), 2, LANES)).permute(0, 4, 1, 3, 2)
    return pairs.contiguous().flatten(2).view(torch.uint32)


@jit
def multiply_panels(
    task: int, out: Floats, x: Floats, panels: Items,
    rows: int, inputs: int, outputs: int, panel_items: int, height: int, width: int,
) -> None:  # fmt: skip
    """One block of out = x @ weight.T."""
    blocks = (outputs + width - 1) // width
    top, left = task // blocks * height, task % blocks * width
    bottom = min(top + height, rows)
    # The tiles that use one part of a panel share the work of fetching the next. A lone tile
    # waits for memory, and does best to stay a little ahead of itself.
    tiles = (bottom - top + TILE_ROWS - 1) // TILE_ROWS
    pace = (panel_items + tiles - 1) // tiles
    for column in range(left, min(left + width, outputs), PANEL):
        for k in range(0, inputs, _DEPTH):
            depth = min(_DEPTH, inputs - k)
            part = panels + (column // PANEL * inputs + k) * panel_items
            ahead = part + (depth * panel_items if tiles > 1 else _LEAD)
            for row in range(top, bottom, TILE_ROWS):
                panel_tile(
                    out + (row * outputs + column), outputs, k > 0, x + (row * inputs + k), inputs,
                    bottom - row, part, panel_items, depth, ahead, pace,
                )  # fmt: skip
                ahead = ahead + depth * pace


@jit
def multiply_plain(
    task: int, out: Floats, x: Floats, matrix: Items, rows: int, inputs: int, outputs: int
) -> None:
    """Some columns of out = x @ matrix.T, for a few rows. Those of `out` are padded to DOTS."""
    offsets, left = stack(int64, PLAIN_COLUMNS), task * PLAIN_COLUMNS
    for n in range(PLAIN_COLUMNS):
        offsets[n] = min(left + n, outputs - 1) * inputs
    stride, listed = (outputs + DOTS - 1) // DOTS * DOTS, min(PLAIN_COLUMNS, outputs - left)
    dots(out + left, stride, x, inputs, rows, matrix, offsets, listed, inputs, DOTS * inputs)


@jit
def add_terms(
    task: int, out: Floats, x: Floats, tokens: Words, pool: Items, words: Words, tiles: Words,
    site: int, slices: int, inputs: int, outputs: int, first: int, other: int,
    lookup: int, piece: int, unit_items: int,
) -> None:  # fmt: skip
    """Add x @ A.T @ B.T to one slice of `out`, for a tile of rows with one adapter.

    The first slice has `first` outputs, and each later one has `other`. With `lookup`, the input
    is `tokens` and A's rows are in pieces of that size. B's are in pieces of `piece`.
    """
    tile, part = tiles + task // slices * 4, task % slices
    adapter, row, count = tile[0], tile[1], tile[2]
    if not count:
        return
    entry = words + (adapter * _UNIT_WORDS + site * ENTRY_WORDS)
    a, b = words + entry[A_ROWS] * _UNIT_WORDS, words + entry[B_ROWS] * _UNIT_WORDS
    scales = view(words + entry[SCALES] * _UNIT_WORDS, float32)
    joined, end = entry[RANK_BOUNDS + slices], entry[RANK_BOUNDS + part + 1]
    left, width = (first + (part - 1) * other, other) if part else (0, first)
    low, offsets = stack(float32, _LOW_SIZE), stack(int64, _RANKS)
    for rank in range(entry[RANK_BOUNDS + part], end, _RANKS):
        listed = min(_RANKS, end - rank)
        if lookup:
            for m in range(count):
                index, within = tokens[row + m] // lookup, tokens[row + m] % lookup
                for r in range(listed):
                    item = pool + (a[index * joined + rank + r] * unit_items + within)
                    store(low + (m * _RANKS + r), 1, load(item, 1))
        else:
            for r in range(listed):
                offsets[r] = a[rank + r] * unit_items
            source = x + row * inputs
            dots(low, _RANKS, source, inputs, count, pool, offsets, listed, inputs, DOTS * inputs)
        for m in range(count):
            for r in range(listed):
                low[m * _RANKS + r] *= scales[rank + r] * view(tile, float32)[3]
        for n in range(0, width, piece):
            for r in range(listed):
                offsets[r] = b[n // piece * joined + rank + r] * unit_items
            target, columns = out + (row * outputs + left + n), min(piece, width - n)
            add_rows(target, outputs, low, _RANKS, count, pool, offsets, listed, columns, 8 * LANES)

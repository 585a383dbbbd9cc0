"""What an adapter may have of its own besides A and B: vectors, and rows for some tokens."""

import triton
import triton.language as tl

from manylora.ops.cuda.common import Value, dot
from manylora.ops.cuda.lora import ENTRY_WORDS, HEADER, TILE_WORDS, Pool, rank_rows, words_at
from manylora.spec import pages

GAINS, SHIFTS = tl.constexpr(pages.GAINS), tl.constexpr(pages.SHIFTS)
OWN_ROWS = tl.constexpr(pages.OWN_ROWS)


@triton.jit
def _piece(pool: Pool, owner: Value, index: Value, field: Value, piece: Value) -> Value:
    """The address of one piece of a vector in the directory of each `owner`, or -1."""
    pieces = tl.load(words_at(pool, owner) + index * ENTRY_WORDS + field, owner >= 0, -1)
    return tl.load(words_at(pool, pieces) + piece, pieces >= 0, -1)


@triton.jit
def vector(
    pool: Pool, owners: Value, index: Value, field: Value, piece: Value, columns: Value, ok: Value,
    otherwise: Value,
) -> Value:  # fmt: skip
    """[rows, columns] of each row's adapter's vector, and `otherwise` where it has none."""
    address = _piece(pool, owners, index, field, piece)
    there = (address >= 0)[:, None] & ok[None, :]
    bits = tl.load(words_at(pool, address)[:, None] + columns[None, :], there, 0)
    return tl.where(there, bits.to(tl.float32, bitcast=True), otherwise)


@triton.jit
def embed(
    tokens: Value, owners: Value, pool: Pool, out: Value,
    SITE: tl.constexpr, N: tl.constexpr, PIECE: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    """Overwrite a row of the base's embeddings, if its adapter has its own for that token."""
    row, n = tl.program_id(0).to(tl.int64), tl.arange(0, BN)
    token = tl.load(tokens + row)
    table = _piece(pool, tl.load(owners + row), SITE, OWN_ROWS, token // PIECE)
    listed = words_at(pool, table) + token % PIECE
    if tl.load(listed, table >= 0, -1) >= 0:
        tl.store(out + row * N + n, tl.load(rank_rows(pool, listed, True) + n, n < N), n < N)


@triton.jit
def score(
    x: Value, tiles: Value, pool: Pool, out: Value, SITE: tl.constexpr, N: tl.constexpr,
    K: tl.constexpr, PIECE: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    """Overwrite the base's logits for the tokens that a tile's adapter has its own rows for."""
    n0, m = tl.program_id(0) * BN, tl.arange(0, BM)
    n = n0 + tl.arange(0, BN)
    for index in range(tl.load(tiles)):
        tile = tiles + HEADER + index * TILE_WORDS
        table = _piece(pool, tl.load(tile), SITE, OWN_ROWS, n0 // PIECE)
        if table >= 0:
            listed = words_at(pool, table) + n % PIECE
            own = tl.load(listed, n < N, -1) >= 0
            if tl.sum(own.to(tl.int32)) > 0:
                rows, live = (tl.load(tile + 1) + m).to(tl.int64)[:, None], m < tl.load(tile + 2)
                lines, acc = rank_rows(pool, listed, own), tl.zeros((BM, BN), tl.float32)
                for k0 in range(0, K, BK):
                    k = (k0 + tl.arange(0, BK))[None, :]
                    xs = tl.load(x + rows * K + k, live[:, None] & (k < K), 0.0)
                    ws = tl.load(lines[:, None] + k, own[:, None] & (k < K), 0.0)
                    acc = dot(xs, tl.trans(ws), acc)
                tl.store(out + rows * N + n[None, :], acc, live[:, None] & own[None, :])

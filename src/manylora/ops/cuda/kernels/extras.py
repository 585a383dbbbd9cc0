"""An adapter's *extras*: all that it may have besides the matrices A and B.

These are float32 vectors (DoRA's gains, trained biases and norm weights) and *replaced rows* of the
embedding or the LM head, for tokens that it added or trained. Adapters lie in the *pool*, the
paged device memory. An adapter's *directory* has an entry for each *site* (a linear layer) and each
norm, which points at its extras. Anything as long as the vocabulary is stored in *pieces*, since
it would not fit a page. Replaced rows are found through a table of each token's row address, or -1.
"""

import triton
import triton.language as tl

from manylora.ops.cuda.kernels.common import Value, dot
from manylora.ops.cuda.kernels.records import (
    HEADER_WORDS,
    NUM_TILES,
    REPLACED_ROWS,
    TILE_ADAPTER,
    TILE_ROW,
    TILE_SIZE,
    TILE_WORDS,
    PoolPointers,
    directory_entry,
    row_pointers,
    words_at,
)


@triton.jit
def _piece_address(
    pool: PoolPointers, adapters: Value, entry_index: Value, field: Value, piece: Value
) -> Value:
    """Return the address of one piece of each adapter's extra, or -1 where it has no such extra."""
    pieces = tl.load(directory_entry(pool, adapters, entry_index) + field, adapters >= 0, -1)
    return tl.load(words_at(pool, pieces) + piece, pieces >= 0, -1)


@triton.jit
def load_extra_vector(
    pool: PoolPointers,
    adapters: Value,  # [rows], the address of each row's adapter, or -1
    entry_index: Value,  # the site's or norm's index in the directories
    field: Value,  # GAINS (DoRA's, or a norm's weight) or SHIFTS (a bias)
    piece: Value,  # which piece holds the columns; 0 except at the LM head
    columns: Value,
    column_mask: Value,
    default: Value,  # for rows whose adapter has no such vector
) -> Value:
    """Load each row's adapter's vector, as [rows, columns] in float32."""
    address = _piece_address(pool, adapters, entry_index, field, piece)
    mask = (address >= 0)[:, None] & column_mask[None, :]
    bits = tl.load(words_at(pool, address)[:, None] + columns[None, :], mask, 0)
    return tl.where(mask, bits.to(tl.float32, bitcast=True), default)


@triton.jit
def replace_embeddings(
    tokens: Value,  # [rows]
    adapters: Value,  # [rows], the address of each row's adapter, or -1
    pool: PoolPointers,
    out: Value,  # [rows, N], the base model's embeddings
    SITE: tl.constexpr,  # the embedding's index in the directories
    N: tl.constexpr,
    PIECE: tl.constexpr,  # tokens in one piece of the table of replaced rows
    BLOCK_N: tl.constexpr,
) -> None:
    """Overwrite a row's embedding if its adapter replaces that token's. One program a row."""
    row = tl.program_id(0).to(tl.int64)
    n = tl.arange(0, BLOCK_N)
    token = tl.load(tokens + row)
    table = _piece_address(pool, tl.load(adapters + row), SITE, REPLACED_ROWS, token // PIECE)
    row_address = words_at(pool, table) + token % PIECE
    if tl.load(row_address, table >= 0, -1) >= 0:
        target = out + row * N + n
        embedding = tl.load(row_pointers(pool, row_address, True) + n, n < N)
        tl.store(target, embedding, n < N)


@triton.jit
def replace_logits(
    x: Value,  # [rows, K], the hidden states
    tiles: Value,  # the work list of decode tiles: neighbouring rows with one adapter
    pool: PoolPointers,
    out: Value,  # [rows, N], the base model's logits
    SITE: tl.constexpr,  # the LM head's index in the directories
    N: tl.constexpr,
    K: tl.constexpr,
    PIECE: tl.constexpr,  # tokens in one piece of the table of replaced rows
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Compute again the logits of the tokens whose rows of the LM head an adapter replaces.

    A program takes one block of the vocabulary, for all tiles. At the LM head every row counts as a
    decode row, a prompt's too.
    """
    n0 = tl.program_id(0) * BLOCK_N
    m = tl.arange(0, BLOCK_M)
    n = n0 + tl.arange(0, BLOCK_N)
    for tile_index in range(tl.load(tiles + NUM_TILES)):
        tile = tiles + HEADER_WORDS + tile_index * TILE_WORDS
        table = _piece_address(pool, tl.load(tile + TILE_ADAPTER), SITE, REPLACED_ROWS, n0 // PIECE)
        if table >= 0:
            row_addresses = words_at(pool, table) + n % PIECE
            replaced = tl.load(row_addresses, n < N, -1) >= 0  # [BLOCK_N]
            if tl.sum(replaced.to(tl.int32)) > 0:
                rows = (tl.load(tile + TILE_ROW) + m).to(tl.int64)[:, None]
                row_mask = m < tl.load(tile + TILE_SIZE)
                w_rows = row_pointers(pool, row_addresses, replaced)
                acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
                for k0 in range(0, K, BLOCK_K):
                    k = (k0 + tl.arange(0, BLOCK_K))[None, :]
                    x_block = tl.load(x + rows * K + k, row_mask[:, None] & (k < K), 0.0)
                    w_block = tl.load(w_rows[:, None] + k, replaced[:, None] & (k < K), 0.0)
                    acc = dot(x_block, tl.trans(w_block), acc)
                tl.store(out + rows * N + n[None, :], acc, row_mask[:, None] & replaced[None, :])

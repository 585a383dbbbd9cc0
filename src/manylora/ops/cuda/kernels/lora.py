"""The LoRA kernels, in the two halves that Punica calls shrink and expand.

    shrink:  shrunk = scale * x @ A.T     [rows, rank]
    expand:  delta  = shrunk @ B.T        [rows, outputs]

A *site* is a linear layer, and its *slices* are the modules fused in it, such as q, k and v. An
adapter stores the rows of A and of B.T anywhere in the pool, and its directory entry for the site
lists their addresses, those of all slices one after the other. A row as long as the vocabulary is
stored in *pieces*, with one list of addresses for each piece.

The grids have a fixed size, so that a CUDA graph can replay them, and stride over a work list of
*tiles* (neighbouring rows with one adapter; see `records.py`). Each program reads its adapter's
true rank at the site from the directory, and does nothing where that is 0.

The *pool* is the paged device memory, and a *directory* is an adapter's table of contents in it. A
row may use a weighted *mix* of adapters, and then has a tile for each *member*.
"""

import triton
import triton.language as tl

from manylora.ops.cuda.kernels.common import (
    Value,
    dot,
    is_last_to_arrive,
    let_next_kernel_start,
    wait_for_previous_kernel,
)
from manylora.ops.cuda.kernels.records import (
    A_ROWS,
    B_ROWS,
    HEADER_WORDS,
    ITEM_RANK_BLOCK,
    ITEM_WORDS,
    NUM_TILES,
    RANK_BOUNDS,
    RANK_STEP,
    SCALES,
    TILE_ADAPTER,
    TILE_MEMBERS,
    TILE_ROW,
    TILE_SHRUNK,
    TILE_SIZE,
    TILE_WEIGHT,
    TILE_WORDS,
    TOTAL_RANK,
    PoolPointers,
    directory_entry,
    load_rank,
    row_pointers,
    words_at,
)


@triton.jit(do_not_specialize=["site", "num_slices", "target_jobs"])
def shrink(
    x: Value,  # [rows, K]; at the embedding, token ids [rows]
    pool: PoolPointers,
    items: Value,  # the work list of shrink items
    shrunk: Value,  # output: for each tile, [its rows, total rank of the site's slices]
    partials: Value,  # split-K scratch, [jobs, BLOCK_M, BLOCK_R] in float32
    counters: Value,  # split-K arrival counters, one for each item
    site: Value,  # the site's index in the directories
    num_slices: Value,
    target_jobs: Value,  # with fewer items than this, K is split until about so many jobs exist
    HEADER_OFFSET: tl.constexpr,  # where in `items` the header for this kind of tile is
    K: tl.constexpr,
    PIECE: tl.constexpr,  # at the embedding, the length of a piece of A's rows; elsewhere 0
    BLOCK_M: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_K: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    UNROLL: tl.constexpr,  # how many partial results the reduction loads at once
    EARLY: tl.constexpr,  # whether the expand starts meanwhile
) -> None:
    """Compute `scale * x @ A.T`. A job is one item (a block of ranks of a tile) and a part of K."""
    let_next_kernel_start(EARLY)
    # The header holds where the items start, and then their number for 1, 2 and 3 slices.
    first_item = items + tl.load(items + HEADER_OFFSET)
    num_items = tl.load(items + HEADER_OFFSET + num_slices)
    k_blocks: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    wanted_splits = tl.minimum(tl.maximum(target_jobs // tl.maximum(num_items, 1), 1), MAX_SPLITS)
    k_per_split = tl.cdiv(k_blocks, wanted_splits) * BLOCK_K
    splits = tl.cdiv(K, k_per_split)
    m = tl.arange(0, BLOCK_M)

    for job in range(tl.program_id(0), num_items * splits, tl.num_programs(0)):
        item_index = job // splits
        k_start = job % splits * k_per_split
        item = first_item + item_index * ITEM_WORDS
        entry = directory_entry(pool, tl.load(item + TILE_ADAPTER), site)
        rows = (tl.load(item + TILE_ROW) + m).to(tl.int64)
        row_mask = m < tl.load(item + TILE_SIZE)
        tile_out = shrunk + tl.multiple_of(tl.load(item + TILE_SHRUNK), RANK_STEP)
        total_rank = load_rank(entry, TOTAL_RANK)
        a_addresses = words_at(pool, tl.load(entry + A_ROWS))
        scales = words_at(pool, tl.load(entry + SCALES))
        first_rank = tl.load(item + ITEM_RANK_BLOCK) * BLOCK_R

        # Items are listed for the adapter's largest rank, so at this site some may be empty.
        if first_rank < total_rank:
            r = first_rank + tl.arange(0, BLOCK_R)
            mask = row_mask[:, None] & (r < total_rank)[None, :]  # [BLOCK_M, BLOCK_R]
            scale = tl.load(scales + r, r < total_rank, 0).to(tl.float32, bitcast=True)[None, :]
            scale *= tl.load(item + TILE_WEIGHT).to(tl.float32, bitcast=True)

            if PIECE:  # A token id stands for a one-hot row, so the product is a look-up in A.
                token = tl.load(x + rows, row_mask, 0)[:, None]
                piece_addresses = a_addresses + token // PIECE * total_rank + r[None, :]
                a_rows = row_pointers(pool, piece_addresses, mask)
                acc = tl.load(a_rows + token % PIECE, mask, 0.0).to(tl.float32)
            else:
                a_rows = row_pointers(pool, a_addresses + r, r < total_rank)
                acc = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
                for k0 in range(k_start, tl.minimum(k_start + k_per_split, K), BLOCK_K):
                    k = (tl.multiple_of(k0, BLOCK_K) + tl.arange(0, BLOCK_K))[None, :]
                    x_block = tl.load(x + rows[:, None] * K + k, row_mask[:, None] & (k < K), 0.0)
                    a_block = tl.load(a_rows[:, None] + k, (r < total_rank)[:, None] & (k < K), 0.0)
                    acc = dot(x_block, tl.trans(a_block), acc)

            out = tile_out + m[:, None] * total_rank + r[None, :]
            if splits == 1:
                tl.store(out, acc * scale, mask)
            else:
                partial = partials + m[:, None] * BLOCK_R + tl.arange(0, BLOCK_R)[None, :]
                tl.store(partial + job * (BLOCK_M * BLOCK_R), acc, mask)
                if is_last_to_arrive(counters + item_index, splits):
                    total = _sum_partials(partial, item_index, splits, mask, UNROLL)
                    tl.store(out, total * scale, mask)


@triton.jit
def _sum_partials(
    partial: Value,  # [BLOCK_M, BLOCK_R] pointers into job 0's partial result
    item_index: Value,
    splits: Value,
    mask: Value,
    UNROLL: tl.constexpr,
) -> Value:
    """Add up the split-K partial results of one shrink item, always in the same order."""
    job_size: tl.constexpr = partial.shape[0] * partial.shape[1]
    total = tl.zeros(partial.shape, tl.float32)
    for first in range(0, splits, UNROLL):
        for i in tl.static_range(UNROLL):
            pointers = partial + (item_index * splits + first + i) * job_size
            exists = mask & (first + i < splits)
            # ".cg" bypasses the L1 cache, which does not see what other multiprocessors wrote.
            total += tl.load(pointers, exists, 0.0, cache_modifier=".cg")
    return total


@triton.jit
def slice_rank(pool: PoolPointers, tile: Value, site: Value, slice_index: Value) -> Value:
    """Return the rank that a tile's adapter has in one slice of a site."""
    entry = directory_entry(pool, tl.load(tile + TILE_ADAPTER), site)
    rank_end = load_rank(entry, RANK_BOUNDS + slice_index + 1)
    return rank_end - load_rank(entry, RANK_BOUNDS + slice_index)


@triton.jit
def _locate_operands(
    pool: PoolPointers,
    shrunk: Value,
    tile: Value,
    site: Value,
    slice_index: Value,
    piece: Value,
    rows: Value,
) -> tuple[Value, Value, Value, Value, Value]:
    """Find what an expand reads for one tile and slice.

    Returns a pointer into `shrunk` for each of `rows`, the mask of the rows that the tile holds,
    the list of addresses of B's rows, and where the slice's ranks start and end in both.
    """
    entry = directory_entry(pool, tl.load(tile + TILE_ADAPTER), site)
    m = rows - tl.load(tile + TILE_ROW)
    in_tile = (m >= 0) & (m < tl.load(tile + TILE_SIZE))
    rank_start = load_rank(entry, RANK_BOUNDS + slice_index)
    rank_end = load_rank(entry, RANK_BOUNDS + slice_index + 1)
    total_rank = load_rank(entry, TOTAL_RANK)
    tile_shrunk = shrunk + tl.multiple_of(tl.load(tile + TILE_SHRUNK), RANK_STEP)
    shrunk_rows = tile_shrunk + m[:, None] * total_rank  # [rows, 1]
    b_addresses = words_at(pool, tl.load(entry + B_ROWS)) + piece * total_rank
    return shrunk_rows, in_tile, b_addresses, rank_start, rank_end


@triton.jit
def load_expand_operands(
    pool: PoolPointers,
    shrunk: Value,
    tile: Value,
    site: Value,
    slice_index: Value,
    rows: Value,
    BLOCK_R: tl.constexpr,
) -> tuple[Value, Value, Value]:
    """Prepare an expand whose whole rank fits in BLOCK_R, to be used for many blocks of columns.

    Returns the slice's x @ A.T, [rows, BLOCK_R], and for the rows of B.T their pointers and their
    mask, both [BLOCK_R, 1].
    """
    shrunk_rows, in_tile, b_addresses, rank_start, rank_end = _locate_operands(
        pool, shrunk, tile, site, slice_index, 0, rows
    )
    r = rank_start + tl.arange(0, BLOCK_R)
    values = tl.load(shrunk_rows + r[None, :], in_tile[:, None] & (r < rank_end)[None, :], 0.0)
    b_rows = row_pointers(pool, b_addresses + r, r < rank_end)[:, None]
    return values, b_rows, (r < rank_end)[:, None]


@triton.jit
def _expand_ranks(
    acc: Value,
    pool: PoolPointers,
    shrunk_rows: Value,
    in_tile: Value,
    b_addresses: Value,
    rank_start: Value,
    rank_end: Value,
    columns: Value,
    column_mask: Value,
    BLOCK_R: tl.constexpr,
) -> Value:
    """Add `shrunk @ B.T` over a range of ranks to `acc`, BLOCK_R ranks at a time."""
    for r0 in range(rank_start, rank_end, BLOCK_R):
        r = tl.multiple_of(r0, RANK_STEP) + tl.arange(0, BLOCK_R)
        b_rows = row_pointers(pool, b_addresses + r, r < rank_end)
        rank_mask = r < rank_end
        b_pointers = b_rows[:, None] + columns[None, :]  # [BLOCK_R, columns]
        b_block = tl.load(b_pointers, rank_mask[:, None] & column_mask[None, :], 0.0)
        values = tl.load(shrunk_rows + r[None, :], in_tile[:, None] & rank_mask[None, :], 0.0)
        acc = dot(values, b_block, acc)
    return acc


@triton.jit
def expand_tile(
    acc: Value,  # [rows, columns] in float32
    pool: PoolPointers,
    shrunk: Value,
    tile: Value,  # a pointer to the tile's record
    site: Value,
    slice_index: Value,
    piece: Value,  # which piece of B's rows holds the columns; 0 except at the LM head
    rows: Value,
    columns: Value,  # counted from the start of the slice, or of the piece
    column_mask: Value,
    BLOCK_R: tl.constexpr,
) -> Value:
    """Add one tile's `shrunk @ B.T` for one slice to those of `rows` that the tile holds.

    Prompts' rows are expanded this way, inside the kernel that reads the layer's output (see
    `pending.py`). `expand` uses it for the further members of a mix.
    """
    shrunk_rows, in_tile, b_addresses, rank_start, rank_end = _locate_operands(
        pool, shrunk, tile, site, slice_index, piece, rows
    )
    # Each step of the loop waits for its loads, so few long steps are faster than many short ones.
    # Take BLOCK_R ranks at a time while that many are left, and the rest in steps of 16.
    if BLOCK_R > 16:
        long_steps_end = rank_start + (rank_end - rank_start) // BLOCK_R * BLOCK_R
        acc = _expand_ranks(
            acc, pool, shrunk_rows, in_tile, b_addresses, rank_start, long_steps_end,
            columns, column_mask, BLOCK_R,
        )  # fmt: skip
        rank_start = long_steps_end
    return _expand_ranks(
        acc, pool, shrunk_rows, in_tile, b_addresses, rank_start, rank_end, columns, column_mask, 16
    )


@triton.jit(do_not_specialize=["site"])
def expand(
    shrunk: Value,  # what `shrink` wrote
    pool: PoolPointers,
    tiles: Value,  # the work list of decode tiles
    delta: Value,  # output: [decode rows, outputs of all slices]
    site: Value,  # the site's index in the directories
    FIRST_WIDTH: tl.constexpr,  # the outputs of the first slice, such as q
    LATER_WIDTH: tl.constexpr,  # the outputs of each later slice, such as k and v
    NUM_SLICES: tl.constexpr,
    PIECE: tl.constexpr,  # at the LM head, the length of a piece of B's rows; elsewhere 0
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    HAS_MIXES: tl.constexpr,  # whether a row may have several adapters
    PDL: tl.constexpr,  # programmatic dependent launch: it may start before the shrink has ended
) -> None:
    """Compute `shrunk @ B.T` for the decode rows. A job is one tile and one block of columns."""
    first_blocks: tl.constexpr = (FIRST_WIDTH + BLOCK_N - 1) // BLOCK_N
    later_blocks: tl.constexpr = (LATER_WIDTH + BLOCK_N - 1) // BLOCK_N
    blocks: tl.constexpr = first_blocks + (NUM_SLICES - 1) * later_blocks
    width: tl.constexpr = FIRST_WIDTH + (NUM_SLICES - 1) * LATER_WIDTH

    for job in range(tl.program_id(0), tl.load(tiles + NUM_TILES) * blocks, tl.num_programs(0)):
        tile = tiles + HEADER_WORDS + job // blocks * TILE_WORDS
        block = job % blocks
        is_later = block >= first_blocks
        slice_index = tl.where(is_later, 1 + (block - first_blocks) // later_blocks, 0)
        n0 = tl.where(is_later, (block - first_blocks) % later_blocks, block) * BLOCK_N
        n = n0 + tl.arange(0, BLOCK_N)  # columns within the slice
        column_mask = n < tl.where(is_later, LATER_WIDTH, FIRST_WIDTH)
        piece = n0 // PIECE if PIECE else 0
        rows = tl.load(tile + TILE_ROW) + tl.arange(0, BLOCK_M)
        row_mask = tl.arange(0, BLOCK_M) < tl.load(tile + TILE_SIZE)
        columns = n - piece * PIECE

        # The first ranks of B, which are all that most adapters have, load while the shrink runs.
        shrunk_rows, in_tile, b_addresses, rank_start, rank_end = _locate_operands(
            pool, shrunk, tile, site, slice_index, piece, rows
        )
        r = rank_start + tl.arange(0, 16)
        b_rows = row_pointers(pool, b_addresses + r, r < rank_end)
        b_mask = (r < rank_end)[:, None] & column_mask[None, :]
        b_block = tl.load(b_rows[:, None] + columns[None, :], b_mask, 0.0)
        wait_for_previous_kernel(PDL)
        values = tl.load(shrunk_rows + r[None, :], in_tile[:, None] & (r < rank_end)[None, :], 0.0)
        acc = _expand_ranks(
            dot(values, b_block, None), pool, shrunk_rows, in_tile, b_addresses,
            rank_start + 16, rank_end, columns, column_mask, 16,
        )  # fmt: skip

        if HAS_MIXES:
            # The job of a mix's first tile adds up all members. Their other jobs store nothing.
            members = tl.load(tile + TILE_MEMBERS)
            for member in range(1, members):
                member_tile = tile + member * TILE_WORDS
                acc = expand_tile(
                    acc, pool, shrunk, member_tile, site, slice_index, piece,
                    rows, columns, column_mask, 16,
                )  # fmt: skip
            row_mask &= members > 0

        slice_start = tl.where(is_later, FIRST_WIDTH + (slice_index - 1) * LATER_WIDTH, 0)
        out = delta + slice_start + n[None, :] + rows.to(tl.int64)[:, None] * width
        tl.store(out, acc, row_mask[:, None] & column_mask[None, :])
    # The next kernel waits only for this one. Unless some program waits, even without a job, this
    # kernel could end while the shrink still runs.
    if tl.program_id(0) == 0:
        wait_for_previous_kernel(PDL)

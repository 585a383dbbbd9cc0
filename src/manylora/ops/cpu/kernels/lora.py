"""The LoRA kernel, which does both the shrink (x @ A.T) and the expand (@ B.T).

A *site* is a linear layer, and its *slices* are the modules fused in it, such as q, k and v. An
adapter's directory entry for a site lists the pool addresses of the rows of A and of B.T, for all
slices one after the other. A row as long as the vocabulary is stored in *pieces*, with one such
list for each piece. The *pool* is the paged memory that holds adapters, and a *directory* is an
adapter's table of contents there; `spec/pages.py` has the format.
"""

from numba import float32, int64

from manylora.ops.cpu.kernels.arguments import RECORD_WORDS, Floats, Items, Words
from manylora.ops.cpu.kernels.tiles import DOT_ROWS, add_weighted_rows, dot_rows
from manylora.ops.cpu.kernels.vectors import LANES, cast_pointer, jit, load, stack_array, store
from manylora.spec.pages import A_ROWS, B_ROWS, ENTRY_WORDS, RANK_BOUNDS, SCALES, UNIT

LORA_TILE_ROWS = 24  # the most tokens in one task
_BLOCK_R = 16  # ranks that are taken at a time
_SHRUNK_SIZE = LORA_TILE_ROWS * _BLOCK_R
_UNIT_WORDS = UNIT // 4


@jit
def add_lora(
    task: int,  # which tile and slice this call takes: tile * slices + slice
    out: Floats,  # [rows, outputs], added to
    x: Floats,  # [rows, inputs]; not used at the embedding
    tokens: Words,  # [rows]; used only at the embedding
    pool: Items,  # as weights, in the model's dtype
    pool_words: Words,  # the same memory as int32
    tiles: Words,  # [tiles, (adapter's address, row, size, bits of its float32 weight)]
    site: int,  # the site's index in adapters' directories
    slices: int,
    inputs: int,
    outputs: int,
    first_width: int,  # the outputs of the first slice
    later_width: int,  # the outputs of each later slice
    a_piece: int,  # at the embedding, the length of a piece of A's rows; elsewhere 0
    b_piece: int,  # the length of a piece of B's rows, or at least that of a whole row
    unit_items: int,  # elements of `pool` in the unit that addresses count
) -> None:
    """Add `scale * x @ A.T @ B.T` to one slice of `out`, for one tile of rows with one adapter."""
    tile = tiles + task // slices * RECORD_WORDS
    slice_index = task % slices
    adapter = tile[0]
    row = tile[1]
    size = tile[2]
    if not size:
        return
    entry = pool_words + (adapter * _UNIT_WORDS + site * ENTRY_WORDS)
    a_addresses = pool_words + entry[A_ROWS] * _UNIT_WORDS
    b_addresses = pool_words + entry[B_ROWS] * _UNIT_WORDS
    scales = cast_pointer(pool_words + entry[SCALES] * _UNIT_WORDS, float32)
    # Slice s has the ranks from field RANK_BOUNDS + s up to the next field.
    total_rank = entry[RANK_BOUNDS + slices]
    rank_end = entry[RANK_BOUNDS + slice_index + 1]
    if slice_index:
        left = first_width + (slice_index - 1) * later_width
        width = later_width
    else:
        left = 0
        width = first_width

    shrunk = stack_array(float32, _SHRUNK_SIZE)  # [LORA_TILE_ROWS, _BLOCK_R]
    offsets = stack_array(int64, _BLOCK_R)  # of rows of A or B.T in the pool
    for r0 in range(entry[RANK_BOUNDS + slice_index], rank_end, _BLOCK_R):
        ranks = min(_BLOCK_R, rank_end - r0)
        if a_piece:  # A token id stands for a one-hot row, so the shrink is a look-up in A.
            for m in range(size):
                piece = tokens[row + m] // a_piece
                column = tokens[row + m] % a_piece
                for r in range(ranks):
                    item = pool + (a_addresses[piece * total_rank + r0 + r] * unit_items + column)
                    store(shrunk + (m * _BLOCK_R + r), 1, load(item, 1))
        else:
            for r in range(ranks):
                offsets[r] = a_addresses[r0 + r] * unit_items
            tile_x = x + row * inputs
            prefetch = DOT_ROWS * inputs
            dot_rows(shrunk, _BLOCK_R, tile_x, inputs, size, pool, offsets, ranks, inputs, prefetch)

        weight = cast_pointer(tile, float32)[3]
        for m in range(size):
            for r in range(ranks):
                shrunk[m * _BLOCK_R + r] *= scales[r0 + r] * weight

        for n in range(0, width, b_piece):
            for r in range(ranks):
                offsets[r] = b_addresses[n // b_piece * total_rank + r0 + r] * unit_items
            tile_out = out + (row * outputs + left + n)
            columns = min(b_piece, width - n)
            # The last argument is how many elements ahead B's rows are prefetched.
            add_weighted_rows(
                tile_out, outputs, shrunk, _BLOCK_R, size, pool, offsets, ranks, columns, 8 * LANES
            )

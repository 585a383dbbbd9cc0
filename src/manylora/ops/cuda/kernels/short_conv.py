"""A gated short convolution, `C * convolution(B * x)`, on a finished projection.

The state is a *tail*: `B * x` of the last TAPS - 1 tokens, oldest first. It is stored in pieces of
[TAPS - 1, BLOCK_N channels] (see `states.py`). A sequence reads its tail from its *source* pages
and writes the new one to its *destination* pages. A *run* is one prompt's rows in the step.
"""

import triton
import triton.language as tl

from manylora.ops.cuda.kernels.common import Value, tile_pointers
from manylora.ops.cuda.kernels.states import (
    DESTINATION,
    NUM_RUNS,
    RUN_ROW,
    RUN_SEQUENCE,
    RUN_SIZE,
    RUN_WORDS,
    SOURCE,
    decode_rows,
    find_piece,
)


@triton.jit
def _load_inputs(
    projection: Value,
    first_row: Value,
    tail: Value,  # the source's piece
    has_tail: Value,
    tokens: Value,  # counted from `first_row`; a negative one is in the tail
    mask: Value,
    N: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> Value:
    """Return `B * x` of these tokens in this program's channels: [tokens, BLOCK_N] in float32."""
    in_piece = tl.arange(0, BLOCK_N)
    b = tile_pointers(projection, first_row + tokens, tl.program_id(0) * BLOCK_N + in_piece, 3 * N)
    is_new = (mask & (tokens >= 0))[:, None]
    new = tl.load(b, is_new, 0.0).to(tl.float32) * tl.load(b + 2 * N, is_new, 0.0)
    is_old = (mask & has_tail & (tokens < 0))[:, None]
    return new + tl.load(tile_pointers(tail, tokens + TAPS - 1, in_piece, BLOCK_N), is_old, 0.0)


@triton.jit(do_not_specialize=["first_tail"])
def short_conv(
    projection: Value,  # [rows, 3 * N]: B, C and x
    conv: Value,  # [TAPS + 1, N]: the taps, oldest first, and then the bias
    floats: Value,  # the pool
    state_pages: Value,  # [sequences, source or destination, pages]
    first_tail: Value,  # the number of this layer's first piece
    prompts: Value,  # a work list of runs, one for each prompt
    out: Value,  # [rows, N]
    N: tl.constexpr,
    TAPS: tl.constexpr,
    TAILS: tl.constexpr,  # a `PieceGeometry`
    IS_DECODE: tl.constexpr,  # whether it takes the decode rows, or else the prompts
    HAS_DRAFTS: tl.constexpr,  # whether some rows go on from the tail of the row before them
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_TAPS: tl.constexpr,
) -> None:
    """One program takes one piece's channels, and strides over the sequences."""
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    number = first_tail + tl.program_id(0)
    if IS_DECODE:
        start, end, stride = decode_rows(prompts, HAS_DRAFTS)
    else:
        start = tl.program_id(1)
        end = tl.load(prompts + NUM_RUNS)
        stride = tl.num_programs(1)
    for index in range(start, end, stride):
        if IS_DECODE:
            first_row = index
            sequence = index
            size = 1
        else:
            prompt = prompts + (index + 1) * RUN_WORDS
            first_row = tl.load(prompt + RUN_ROW)
            sequence = tl.load(prompt + RUN_SEQUENCE)
            size = tl.load(prompt + RUN_SIZE)
        tail, has_tail = find_piece(floats, state_pages, sequence, SOURCE, number, TAILS)
        new_tail, _ = find_piece(floats, state_pages, sequence, DESTINATION, number, TAILS)

        for earlier in range(0, size, BLOCK_M):
            tokens = earlier + tl.arange(0, BLOCK_M)
            mask = tokens < size
            total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32) + tl.load(conv + TAPS * N + n)[None, :]
            for tap in tl.static_range(TAPS):
                seen = tokens - (TAPS - 1 - tap)
                x = _load_inputs(
                    projection, first_row, tail, has_tail, seen, mask, N, TAPS, BLOCK_N
                )
                total += x * tl.load(conv + tap * N + n)[None, :]
            rows = first_row + tokens
            c = tl.load(tile_pointers(projection, rows, N + n, 3 * N), mask[:, None], 0.0)
            tl.store(tile_pointers(out, rows, n, N), c * total, mask[:, None])

        places = tl.arange(0, BLOCK_TAPS)
        is_kept = places < TAPS - 1
        last = size - (TAPS - 1) + places
        kept = _load_inputs(projection, first_row, tail, has_tail, last, is_kept, N, TAPS, BLOCK_N)
        tl.debug_barrier()  # the two tails may be the same
        pointers = tile_pointers(new_tail, places, tl.arange(0, BLOCK_N), BLOCK_N)
        tl.store(pointers, kept, is_kept[:, None])
        if HAS_DRAFTS:
            tl.debug_barrier()  # the next row, a guessed token, reads the tail that was just stored

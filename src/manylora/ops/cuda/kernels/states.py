"""How kernels find a sequence's recurrent state in the pool, and the work lists that they follow.

A state is a list of pages, which hold float32 *pieces* (see `spec/pages.py`). Each sequence of a
step has two: the *source*, from which it continues, and the *destination*. They may be the same.
"""

import triton
import triton.language as tl

from manylora.ops.cuda.kernels.common import Value

SOURCE = tl.constexpr(0)
DESTINATION = tl.constexpr(1)

# A *run* is neighbouring rows of one prompt: all that it has in the step, or one tile of them.
# A list of runs starts with a header of the size of a record.
RUN_WORDS = tl.constexpr(4)
NUM_RUNS = tl.constexpr(0)
NUM_DECODE_ROWS = tl.constexpr(1)  # of the step. Decode row i belongs to sequence i.
RUN_ROW = tl.constexpr(0)  # the first row
RUN_SIZE = tl.constexpr(1)
RUN_SEQUENCE = tl.constexpr(2)  # the sequence's index in `state_pages`
RUN_EARLIER = tl.constexpr(3)  # how many rows the sequence has before this run, in this step


@triton.jit
def find_piece(
    floats: Value,  # the pool
    state_pages: Value,  # [sequences, source or destination, pages]
    sequence: Value,
    SIDE: tl.constexpr,  # SOURCE or DESTINATION
    number: Value,  # the piece's, as `StatePieces` counts them
    PIECES: tl.constexpr,  # a `PieceGeometry`
) -> tuple[Value, Value]:
    """Return a pointer to a piece, and whether it exists. A new sequence's source does not."""
    pages = state_pages + (sequence * 2 + SIDE) * PIECES.state_pages
    page = tl.load(pages + number // PIECES.per_page)
    start = page.to(tl.int64) * PIECES.page_words + number % PIECES.per_page * PIECES.words
    return floats + start, page >= 0


@triton.jit
def decode_rows(runs: Value, HAS_DRAFTS: tl.constexpr) -> tuple[Value, Value, Value]:
    """Return the start, the end and the stride of this program's rows, along the grid's axis 1.

    A *draft* is a guessed token, whose row reads the state that the row before it writes. So in a
    step with drafts, a run is a decode row with its drafts, and one program takes them in order.
    The caller must put a barrier after each row.
    """
    if HAS_DRAFTS:
        run = runs + (1 + tl.program_id(1)) * RUN_WORDS
        start = tl.load(run + RUN_ROW)
        end = start + tl.load(run + RUN_SIZE)
        stride = 1
    else:
        start = tl.program_id(1)
        end = tl.load(runs + NUM_DECODE_ROWS)
        stride = tl.num_programs(1)
    return start, end, stride

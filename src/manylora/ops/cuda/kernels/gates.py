"""Sigmoid gates on a block's result: on attention's heads, and on a shared expert's output.

The linear layers' outputs that these kernels read are *pending*: they lack the LoRA term and the
bias, which `finish` adds. An adapter's *directory* is its table of contents in device memory.
"""

import triton
import triton.language as tl

from manylora.ops.cuda.kernels.common import (
    Value,
    block_rows,
    tile_pointers,
    wait_for_previous_kernel,
)
from manylora.ops.cuda.kernels.pending import PendingPointers, finish, load_base


@triton.jit(do_not_specialize=["site", "num_rows"])
def gate_heads(
    x: Value,  # [rows, N]: heads of size DIM, changed in place
    qkv: PendingPointers,  # [rows, WIDTH]; its first slice has a query and a gate for each head
    site: Value,  # the projection's index in adapters' directories
    num_rows: Value,
    N: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_R: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute `x * sigmoid(gate)`. One program takes a block of one head's columns."""
    wait_for_previous_kernel(PDL)
    blocks_per_head: tl.constexpr = (DIM + BLOCK_N - 1) // BLOCK_N
    head = tl.program_id(0) // blocks_per_head
    dims = tl.program_id(0) % blocks_per_head * BLOCK_N + tl.arange(0, BLOCK_N)
    block = tl.program_id(1)
    rows, row_mask = block_rows(block, num_rows, BLOCK_M)
    mask = row_mask[:, None] & (dims < DIM)[None, :]
    pointers = tile_pointers(x, rows, head * DIM + dims, N)
    values = tl.load(pointers, mask, 0.0)
    columns = (2 * head + 1) * DIM + dims
    gate = load_base(qkv, rows, columns, mask, WIDTH)
    gate = finish(gate, qkv, site, block, row_mask, 0, 0, columns, dims < DIM, WIDTH, BLOCK_R)
    tl.store(pointers, values * tl.sigmoid(gate), mask)


@triton.jit(do_not_specialize=["x_site", "gate_site", "num_rows"])
def add_gated(
    total: Value,  # [rows, N], changed in place
    x: PendingPointers,  # [rows, N]
    x_site: Value,  # its linear layer's index in adapters' directories
    gate: PendingPointers,  # [rows, GATE_WIDTH], of which all but the first column is padding
    gate_site: Value,
    num_rows: Value,
    N: tl.constexpr,
    GATE_WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_R: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute `total + x * sigmoid(gate)` for one block of rows and columns."""
    wait_for_previous_kernel(PDL)
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    block = tl.program_id(1)
    rows, row_mask = block_rows(block, num_rows, BLOCK_M)
    mask = row_mask[:, None] & (n < N)[None, :]
    g = tl.arange(0, GATE_WIDTH)
    pointers = tile_pointers(total, rows, n, N)
    addend = tl.load(pointers, mask, 0.0)
    y = load_base(x, rows, n, mask, N)
    logits = load_base(gate, rows, g, row_mask[:, None], GATE_WIDTH)
    y = finish(y, x, x_site, block, row_mask, 0, 0, n, n < N, N, BLOCK_R)
    logits = finish(logits, gate, gate_site, block, row_mask, 0, 0, g, g >= 0, GATE_WIDTH, BLOCK_R)
    logit = tl.sum(tl.where(g[None, :] == 0, logits, 0.0), 1, keep_dims=True)
    tl.store(pointers, addend + y * tl.sigmoid(logit), mask)

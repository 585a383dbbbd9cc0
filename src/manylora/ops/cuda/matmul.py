"""x @ W.T for a few rows, where the time is that of reading W.

Unlike cuBLAS's, this kernel leaves room on each multiprocessor, so the adapters' kernels really run
beside it, and it needs no second launch to join a split product.
"""

import triton
import triton.language as tl

from manylora.ops.cuda.common import Value, dot, follow, last_to_arrive


@triton.jit(do_not_specialize=["rows"])
def matmul(
    x: Value, weight: Value, out: Value, partial: Value, arrived: Value, rows: Value,
    N: tl.constexpr, K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    PARTS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    block, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    span: tl.constexpr = (K + BK * PARTS - 1) // (BK * PARTS) * BK
    m, n = tl.arange(0, BM), block * BN + tl.arange(0, BN)
    lines = weight + tl.minimum(n, N - 1).to(tl.int64) * K
    follow(EARLY)
    acc = tl.zeros((BN, BM), tl.float32)
    for step in range(span // BK):
        k = (part * span + step * BK + tl.arange(0, BK))[None, :]
        ws = tl.load(lines[:, None] + k, k < K, 0.0, eviction_policy="evict_first")
        xs = tl.load(x + m[:, None] * K + k, (m < rows)[:, None] & (k < K), 0.0)
        acc = dot(ws, tl.trans(xs), acc)
    at, ok = m[None, :] * N + n[:, None], (m < rows)[None, :] & (n < N)[:, None]
    if PARTS == 1:
        tl.store(out + at, acc, ok)
    else:
        tl.store(partial + part * (BM * N) + at, acc, ok)
        if last_to_arrive(arrived + block, PARTS):
            joined = tl.zeros((BN, BM), tl.float32)
            for p in tl.static_range(PARTS):
                joined += tl.load(partial + p * (BM * N) + at, ok, 0.0, cache_modifier=".cg")
            tl.store(out + at, joined, ok)

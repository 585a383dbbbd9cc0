"""Adapters' terms for vectors that share their rank rows with few others.

Routing scatters an adapter's tokens over the experts on the device, where no work list can follow,
and latent attention takes a part of B for each head. So one program takes one vector here.
"""

import triton
import triton.language as tl

from manylora.ops.cuda import lora
from manylora.ops.cuda.common import Value, follow
from manylora.spec import pages

EXPERT_BOUNDS = tl.constexpr(pages.EXPERT_BOUNDS)


@triton.jit(do_not_specialize=["site", "first", "end"])
def add_terms(
    x: Value, out: Value, pool: lora.Pool, members: Value, experts: Value,
    site: Value, first: Value, end: Value, X_STRIDE: tl.constexpr, PER_ROW: tl.constexpr,
    PER_X: tl.constexpr, MEMBERS: tl.constexpr, K: tl.constexpr, N: tl.constexpr,
    SLICES: tl.constexpr, BACK: tl.constexpr, B_START: tl.constexpr, B_STEP: tl.constexpr,
    BK: tl.constexpr, BN: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """out += x @ A.T @ B.T for each vector; or if BACK, x @ B @ A.

    PER_ROW vectors have one row's adapters, and PER_X one input. With `experts`, each is a pair.
    Without, each is a head, whose outputs in B start at B_START + head * B_STEP.
    """
    vector, part = tl.program_id(0).to(tl.int64), tl.program_id(1) % SLICES
    n, r8 = tl.program_id(1) // SLICES * BN + tl.arange(0, BN), tl.arange(0, 8)
    follow(EARLY)
    index, mine = part, True
    if experts is not None:
        expert = tl.load(experts + vector)
        index, mine = (expert - first) * SLICES + part, (expert >= first) & (expert < end)
    skip = B_START + (vector % PER_ROW).to(tl.int32) * B_STEP
    acc, found = tl.zeros((BN,), tl.float32), 0
    for member in range(MEMBERS):
        record = members + (vector // PER_ROW * MEMBERS + member) * 2
        adapter = tl.load(record)
        if (adapter >= 0) & mine:
            entry = lora.words_at(pool, adapter) + site * lora.ENTRY_WORDS
            bounds, there = entry + lora.RANK_BOUNDS, True
            if experts is not None:
                address = tl.load(entry + EXPERT_BOUNDS)
                bounds, there = lora.words_at(pool, address), address >= 0
            start, stop = tl.load(bounds + index, there, 0), tl.load(bounds + index + 1, there, 0)
            a_list = lora.words_at(pool, tl.load(entry + lora.A_ROWS))
            b_list = lora.words_at(pool, tl.load(entry + lora.B_ROWS))
            scales, weight = lora.words_at(pool, tl.load(entry + lora.SCALES)), tl.load(record + 1)
            found += stop - start
            for r0 in range(start, stop, 8):
                r = r0 + r8
                a = lora.rank_rows(pool, a_list + r, r < stop)[:, None]
                b = lora.rank_rows(pool, b_list + r, r < stop)[:, None] + skip
                inner, outer, ok = b if BACK else a, a if BACK else b, (r < stop)[:, None]
                lines = tl.load(outer + n[None, :], ok & (n < N)[None, :], 0.0)
                sums = tl.zeros((8, BK), tl.float32)
                for k0 in range(0, K, BK):
                    k = (k0 + tl.arange(0, BK))[None, :]
                    xs = tl.load(x + vector // PER_X * X_STRIDE + k, k < K, 0.0).to(tl.float32)
                    sums += xs * tl.load(inner + k, ok & (k < K), 0.0).to(tl.float32)
                scale = tl.load(scales + r, r < stop, 0).to(tl.float32, bitcast=True)
                low = tl.sum(sums, 1) * scale * weight.to(tl.float32, bitcast=True)
                acc += tl.sum(low[:, None] * lines.to(tl.float32), 0)
    if found > 0:
        at = out + (vector * SLICES + part) * N + n
        tl.store(at, tl.load(at, n < N, 0.0) + acc, n < N)

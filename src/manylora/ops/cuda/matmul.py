"""x @ W.T, for a W of 16 bits, of FP8, or of packed codes.

With few rows the time is that of reading W. Unlike cuBLAS's, this kernel leaves room on each
multiprocessor, so the adapters' kernels really run beside it, and it needs no second launch to
join a split product.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from manylora.ops.cuda.common import Value, dot, follow, last_to_arrive

#: Packed codes lie in int16 [step, output, STRIP]. Field j of a step's words is its j-th strip of
#: inputs, so that unpacking moves nothing between threads.
STRIP = tl.constexpr(32)


class Matrix(NamedTuple):
    data: Value  # [outputs, inputs], or packed
    # [groups, outputs], in float32. For codes that are integers, each joins a scale and a zero
    # point in one integer instead: Triton starts no load of 16 bits ahead of its step.
    scales: Value = None


@dataclass(frozen=True)
class Format:
    """The constexpr `F` of each kernel."""

    outputs: int  # of all experts together
    inputs: int
    bits: int  # of packed codes, or 0
    group: int  # inputs that share a scale
    x_group: int  # the same for an x in FP8
    table: tuple[float, ...] | None  # the 16 values that codes stand for, unless they are numbers
    assembly: bool  # whether there is a GPU to run it


@triton.jit
def _nibbles(words: Value, SHIFT: tl.constexpr, zeros: Value, scales: Value) -> Value:
    """Two at a time. As the low bits of 128.0 or 1024.0, a code needs no conversion."""
    if scales.dtype == tl.bfloat16:
        return tl.inline_asm_elementwise(
            f"{{.reg .b32 v, one, none; mov.b32 one, 0x3F803F80; mov.b32 none, 0x80008000; "
            f"shr.b32 v, $1, {SHIFT}; lop3.b32 v, v, 0x000F000F, 0x43004300, 0xEA; "
            "fma.rn.bf16x2 v, v, one, $2; fma.rn.bf16x2 $0, v, $3, none;}",
            "=r,r,r,r", [words, (-128.0 - zeros).to(tl.bfloat16), scales], tl.bfloat16, True, 2,
        )  # fmt: skip
    else:
        return tl.inline_asm_elementwise(
            f"{{.reg .b32 v; shr.b32 v, $1, {SHIFT}; lop3.b32 v, v, 0x000F000F, 0x64006400, 0xEA; "
            "add.f16x2 v, v, $2; mul.f16x2 $0, v, $3;}",
            "=r,r,r,r", [words, (-1024.0 - zeros).to(tl.float16), scales], tl.float16, True, 2,
        )  # fmt: skip


@triton.constexpr_function
def _look_up(table: tuple[float, ...], shift: int) -> str:
    """Two at a time. Each thread holds one entry and asks its warp for the others, since loads are
    far slower. All is one piece of assembly, or Triton would move the weights between threads.
    """
    mine = (f"setp.eq.u32 p, i, {i}; @p mov.f32 mine, {x:.9e};" for i, x in enumerate(table))
    asks = (
        f"shr.b32 i, $2, {shift + 16 * half}; shfl.sync.idx.b32 ${half}, mine, i, 31, -1;"
        for half in (0, 1)
    )
    return (
        "{.reg .b32 i; .reg .f32 mine; .reg .pred p; mov.u32 i, %laneid; and.b32 i, i, 15; "
        f"mov.f32 mine, 0.0; {' '.join([*mine, *asks])}}}"
    )


@triton.jit
def _strip(
    w: Matrix,
    F: tl.constexpr,
    words: Value,
    step: Value,
    J: tl.constexpr,
    n: Value,
    TYPE: tl.constexpr,
) -> Value:
    """The weights of one strip: [outputs, STRIP]."""
    strips: tl.constexpr = 16 // F.bits
    if F.group % (strips * STRIP.value) == 0:  # then the step's strips share one load
        at = step // (F.group // (strips * STRIP.value)) * F.outputs + n
    else:
        at = (step * strips + J) * STRIP // F.group * F.outputs + n
    codes = (words >> (J * F.bits)) & ((1 << F.bits) - 1)
    if F.table is not None:
        if F.assembly:
            values = tl.inline_asm_elementwise(
                _look_up(F.table, J * 4), "=f,=f,r", [words], tl.float32, True, 2
            )
        else:
            values = tl.zeros(codes.shape, tl.float32)
            for code in tl.static_range(16):
                values = tl.where(codes == code, F.table[code], values)
        return (values * tl.load(w.scales + at)[:, None]).to(TYPE)
    elif w.scales.dtype.element_ty == tl.float32:  # FP8, whose bits are a float16's of value / 256
        bits = ((codes & 0x80) << 8) | ((codes & 0x7F) << 7)
        values = bits.to(tl.float16, bitcast=True).to(tl.float32)
        return (values * (256 * tl.load(w.scales + at))[:, None]).to(TYPE)
    else:
        both = tl.load(w.scales + at)
        half: tl.constexpr = tl.int32 if tl.float32 == TYPE else tl.int16
        scales = both.to(half).to(TYPE, bitcast=True)
        zeros = (both >> half.primitive_bitwidth).to(half).to(TYPE, bitcast=True)
        if F.assembly and F.bits == 4 and tl.float32 != TYPE:
            return _nibbles(words, J * 4, zeros[:, None], scales[:, None])
        else:
            return ((codes.to(tl.float32) - zeros[:, None]) * scales[:, None]).to(TYPE)


@triton.jit
def _weights(w: Matrix, F: tl.constexpr, step: Value, n: Value, TYPE: tl.constexpr) -> Value:
    """Those of one step: [outputs, inputs]. Its strips are joined within each thread."""
    at = (step * F.outputs + n).to(tl.int64)[:, None] * STRIP + tl.arange(0, STRIP)[None, :]
    words = tl.load(w.data + at, eviction_policy="evict_first")
    first, second = _strip(w, F, words, step, 0, n, TYPE), _strip(w, F, words, step, 1, n, TYPE)
    if F.bits == 8:
        strips = tl.join(first, second).permute(0, 2, 1)
    else:
        even = tl.join(first, _strip(w, F, words, step, 2, n, TYPE))
        odd = tl.join(second, _strip(w, F, words, step, 3, n, TYPE))
        strips = tl.join(even, odd).permute(0, 2, 3, 1)
    return strips.reshape(n.shape[0], 16 // F.bits * STRIP)


@triton.jit
def multiply(
    x: Value, x_scales: Value, m: Value, live: Value, w: Matrix, F: tl.constexpr, n: Value,
    part: Value, BK: tl.constexpr, PARTS: tl.constexpr, STAGES: tl.constexpr,
) -> Value:  # fmt: skip
    """Rows `n` of W times rows `m` of x, over one part of the inputs: [n, m] in float32."""
    K: tl.constexpr = F.inputs
    steps: tl.constexpr = (K + BK * PARTS - 1) // (BK * PARTS)
    acc, xs_at = tl.zeros((n.shape[0], m.shape[0]), tl.float32), x + m[:, None] * K
    if F.bits:  # BK is a step of the layout, and PARTS divides their number
        for i in range(steps):
            step = part * steps + i
            k = (step * BK + tl.arange(0, BK))[None, :]
            xs = tl.load(xs_at + k, live[:, None] & (k < K) if K % BK else live[:, None], 0.0)
            acc = dot(_weights(w, F, step, n, xs.dtype), tl.trans(xs), acc)
    else:
        lines, x_groups = w.data + n.to(tl.int64) * K, (K + F.x_group - 1) // F.x_group
        for i in tl.range(steps, num_stages=STAGES):  # which fetches scales ahead too
            first = (part * steps + i) * BK
            k = (first + tl.arange(0, BK))[None, :]
            ws = tl.load(lines[:, None] + k, k < K, 0.0, eviction_policy="evict_first")
            xs = tl.load(xs_at + k, live[:, None] & (k < K), 0.0)
            if w.scales is None:
                acc = dot(ws, tl.trans(xs), acc)
            elif F.group >= K and F.x_group >= K:  # FP8 sums lose bits unless they move out
                acc = tl.dot(ws, tl.trans(xs), acc, max_num_imprecise_acc=BK)
            else:
                ours = tl.load(w.scales + first // F.group * F.outputs + n, first < K, 0.0)
                theirs = tl.load(
                    x_scales + m * x_groups + first // F.x_group, live & (first < K), 0.0
                )
                acc += tl.dot(ws, tl.trans(xs)) * (ours[:, None] * theirs[None, :])
        if w.scales is not None and F.group >= K and F.x_group >= K:
            acc *= tl.load(w.scales + n)[:, None] * tl.load(x_scales + m, live, 0.0)[None, :]
    return acc


@triton.jit(do_not_specialize=["rows"])
def matmul(
    x: Value, x_scales: Value, w: Matrix, out: Value, partial: Value, arrived: Value, rows: Value,
    F: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PARTS: tl.constexpr,
    STAGES: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Only a single block of rows may be split into PARTS."""
    N: tl.constexpr = F.outputs
    block, part = tl.program_id(1) // PARTS, tl.program_id(1) % PARTS
    m, n = tl.program_id(0) * BM + tl.arange(0, BM), block * BN + tl.arange(0, BN)
    lines = tl.minimum(n, N - 1) if N % BN else n
    if EARLY:
        gdc_wait()
        if not F.bits:  # with codes, a product that waits beside this one slows it by a third
            gdc_launch_dependents()
    acc = multiply(x, x_scales, m, m < rows, w, F, lines, part, BK, PARTS, STAGES)
    if EARLY and F.bits:
        gdc_launch_dependents()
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


@triton.jit
def unpack(w: Matrix, out: Value, F: tl.constexpr, BN: tl.constexpr) -> None:
    """The very weights that `matmul` multiplies by, as [outputs, inputs]."""
    step, n = tl.program_id(0), tl.program_id(1) * BN + tl.arange(0, BN)
    weights = _weights(w, F, step, tl.minimum(n, F.outputs - 1), out.dtype.element_ty)
    k = (step * weights.shape[1] + tl.arange(0, weights.shape[1]))[None, :]
    at = out + n.to(tl.int64)[:, None] * F.inputs + k
    tl.store(at, weights, (n < F.outputs)[:, None] & (k < F.inputs))


@triton.jit
def reorder(
    x: Value, order: Value, out: Value,
    K: tl.constexpr, N: tl.constexpr, BN: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """out[:, n] = x[:, order[n]], or 0 where that is -1."""
    row, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BN + tl.arange(0, BN)
    k = tl.load(order + n, n < N, -1)
    follow(EARLY)
    tl.store(out + row * N + n, tl.load(x + row * K + k, k >= 0, 0.0), n < N)

"""Turns packed 4-bit and 8-bit weights into 16-bit values, in registers.

The codes lie in int16 words of shape [step, output, STRIP]. A *step* is the inputs that one
iteration of a GEMM's loop takes, and a *strip* is STRIP neighbouring inputs. A word holds 16 / bits
codes: bit field j of a step's words is the step's j-th strip. So a thread finds all the codes that
it needs in the words that it loaded, and unpacking moves nothing between threads.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from manylora.ops.cuda.kernels.common import Value

STRIP = tl.constexpr(32)


class WeightPointers(NamedTuple):
    """A weight matrix as a kernel's argument."""

    data: Value  # [outputs, inputs] in 16 bits or FP8; or packed codes
    # [groups, outputs] in float32, or None for a dense matrix. For integer codes, each element is
    # instead one integer that holds a scale and a zero point in the model's dtype, because Triton
    # does not prefetch loads of 16 bits. For MXFP4 it is [steps, outputs] in int32, and byte j of
    # an element is the scale of the step's strip j, as its exponent plus 127.
    scales: Value = None


@dataclass(frozen=True)
class WeightFormat:
    """All that a kernel knows about a weight matrix at compile time."""

    outputs: int  # of all experts together, if they are stacked in the matrix
    inputs: int
    bits: int  # of a packed code; 0 if the matrix is not packed
    group_size: int  # inputs that share a weight scale
    x_group_size: int  # inputs that share an activation scale, if x is in FP8
    table: tuple[float, ...] | None  # the 16 values that the codes stand for, as in NF4
    use_asm: bool  # False in Triton's interpreter, which cannot run inline assembly
    is_mxfp4: bool = False


@triton.jit
def _dequantize_int4(words: Value, SHIFT: tl.constexpr, zeros: Value, scales: Value) -> Value:
    """Return `(code - zero) * scale` for the 4 bits at SHIFT, in four instructions for two codes.

    A code that is put in the lowest bits of 128.0 in bfloat16, or of 1024.0 in float16, gives that
    number plus the code. So no conversion is needed: the offset is subtracted with the zero point.
    """
    if scales.dtype == tl.bfloat16:
        return tl.inline_asm_elementwise(
            f"{{.reg .b32 v, one, none; mov.b32 one, 0x3F803F80; mov.b32 none, 0x80008000; "
            f"shr.b32 v, $1, {SHIFT}; lop3.b32 v, v, 0x000F000F, 0x43004300, 0xEA; "
            "fma.rn.bf16x2 v, v, one, $2; fma.rn.bf16x2 $0, v, $3, none;}",
            constraints="=r,r,r,r",
            args=[words, (-128.0 - zeros).to(tl.bfloat16), scales],
            dtype=tl.bfloat16,
            is_pure=True,
            pack=2,
        )
    else:
        return tl.inline_asm_elementwise(
            f"{{.reg .b32 v; shr.b32 v, $1, {SHIFT}; lop3.b32 v, v, 0x000F000F, 0x64006400, 0xEA; "
            "add.f16x2 v, v, $2; mul.f16x2 $0, v, $3;}",
            constraints="=r,r,r,r",
            args=[words, (-1024.0 - zeros).to(tl.float16), scales],
            dtype=tl.float16,
            is_pure=True,
            pack=2,
        )


@triton.jit
def _dequantize_mxfp4(
    words: Value,  # [outputs, STRIP]
    SHIFT: tl.constexpr,  # of the 4 bits in each word: a sign, two of exponent, one of mantissa
    exponents: Value,  # [outputs, 1] in int32: of the scales, plus 127
    DTYPE: tl.constexpr,
    USE_ASM: tl.constexpr,
) -> Value:
    """Return the codes' values times their scales, without a table.

    Put a code's sign in a wider float's sign, its exponent in the lowest bits of that float's
    exponent, and its mantissa right below. That float is then the code's value over 2 ** 126 in
    bfloat16, or over 2 ** 14 in float16. This holds for 0.5 too, which is subnormal in all three.
    """
    if USE_ASM and tl.bfloat16 == DTYPE:
        # Two codes at once. The product with 0x1040 copies a code to bits 6-9 and to bits 12-15,
        # of which the mask keeps 6-8 and 15. 0x7E80 is 2 ** 126, and 0x8000 is -0.
        return tl.inline_asm_elementwise(
            "{.reg .b32 v, large, none; mov.b32 large, 0x7E807E80; mov.b32 none, 0x80008000; "
            f"shr.b32 v, $1, {SHIFT}; and.b32 v, v, 0x000F000F; mul.lo.u32 v, v, 0x1040; "
            "and.b32 v, v, 0x81C081C0; "
            "fma.rn.bf16x2 v, v, large, none; fma.rn.bf16x2 $0, v, $2, none;}",
            constraints="=r,r,r",
            args=[words, (exponents << 7).to(tl.int16).to(tl.bfloat16, bitcast=True)],
            dtype=tl.bfloat16,
            is_pure=True,
            pack=2,
        )
    else:
        codes = words >> SHIFT
        bits = ((codes & 8) << 12) | ((codes & 7) << 9)
        values = bits.to(tl.float16, bitcast=True).to(tl.float32) * 2**14
        return (values * (exponents << 23).to(tl.float32, bitcast=True)).to(DTYPE)


@triton.constexpr_function
def _table_lookup_asm(table: tuple[float, ...], shift: int) -> str:
    """Return PTX that looks up two codes, those at bit `shift` of two words, in a table of 16.

    Each thread of a warp holds one entry and gets the others by shuffles, which are far faster than
    loads. It must all be one piece of assembly, or Triton would move weights between threads.
    """
    lines = ["mov.u32 i, %laneid;", "and.b32 i, i, 15;", "mov.f32 mine, 0.0;"]
    for index, value in enumerate(table):
        lines.append(f"setp.eq.u32 p, i, {index}; @p mov.f32 mine, {value:.9e};")
    for half in (0, 1):
        lines.append(f"shr.b32 i, $2, {shift + 16 * half};")
        lines.append(f"shfl.sync.idx.b32 ${half}, mine, i, 31, -1;")
    return "{.reg .b32 i; .reg .f32 mine; .reg .pred p; " + " ".join(lines) + "}"


@triton.jit
def _dequantize_strip(
    w: WeightPointers,
    FORMAT: tl.constexpr,
    words: Value,  # [outputs, STRIP], the step's
    step: Value,
    FIELD: tl.constexpr,  # which bit field of the words, and so which strip of the step
    n: Value,  # [outputs], rows of the matrix
    DTYPE: tl.constexpr,
) -> Value:
    """Return the weights of one strip, [outputs, STRIP]."""
    strips: tl.constexpr = 16 // FORMAT.bits
    step_size: tl.constexpr = strips * STRIP.value
    if FORMAT.group_size % step_size == 0:
        # The whole step lies in one group. Without FIELD in the index, its strips share one load.
        group = step // (FORMAT.group_size // step_size)
    else:
        group = (step * strips + FIELD) * STRIP // FORMAT.group_size
    scale_index = group * FORMAT.outputs + n
    codes = (words >> (FIELD * FORMAT.bits)) & ((1 << FORMAT.bits) - 1)

    if FORMAT.is_mxfp4:
        exponents = (tl.load(w.scales + (step * FORMAT.outputs + n)) >> (8 * FIELD)) & 255
        return _dequantize_mxfp4(words, FIELD * 4, exponents[:, None], DTYPE, FORMAT.use_asm)
    elif FORMAT.table is not None:
        if FORMAT.use_asm:
            values = tl.inline_asm_elementwise(
                _table_lookup_asm(FORMAT.table, FIELD * 4),
                constraints="=f,=f,r",
                args=[words],
                dtype=tl.float32,
                is_pure=True,
                pack=2,
            )
        else:
            values = tl.zeros(codes.shape, tl.float32)
            for code in tl.static_range(16):
                values = tl.where(codes == code, FORMAT.table[code], values)
        return (values * tl.load(w.scales + scale_index)[:, None]).to(DTYPE)
    elif w.scales.dtype.element_ty == tl.float32:
        # The codes are FP8. Their bits, moved into a float16, give a 256th of their value.
        bits = ((codes & 0x80) << 8) | ((codes & 0x7F) << 7)
        values = bits.to(tl.float16, bitcast=True).to(tl.float32)
        return (values * (256 * tl.load(w.scales + scale_index))[:, None]).to(DTYPE)
    else:
        # The codes are integers. A scale is the low half of its word, and a zero point the high.
        scale_and_zero = tl.load(w.scales + scale_index)
        half: tl.constexpr = tl.int32 if tl.float32 == DTYPE else tl.int16
        scales = scale_and_zero.to(half).to(DTYPE, bitcast=True)
        zeros = (scale_and_zero >> half.primitive_bitwidth).to(half).to(DTYPE, bitcast=True)
        if FORMAT.use_asm and FORMAT.bits == 4 and tl.float32 != DTYPE:
            return _dequantize_int4(words, FIELD * 4, zeros[:, None], scales[:, None])
        else:
            return ((codes.to(tl.float32) - zeros[:, None]) * scales[:, None]).to(DTYPE)


@triton.jit
def dequantize_step(
    w: WeightPointers, FORMAT: tl.constexpr, step: Value, n: Value, DTYPE: tl.constexpr
) -> Value:
    """Load and return the weights of one step for the rows `n`: [outputs, the step's inputs]."""
    offsets = (step * FORMAT.outputs + n).to(tl.int64)[:, None] * STRIP
    offsets += tl.arange(0, STRIP)[None, :]
    words = tl.load(w.data + offsets, eviction_policy="evict_first")
    first = _dequantize_strip(w, FORMAT, words, step, 0, n, DTYPE)
    second = _dequantize_strip(w, FORMAT, words, step, 1, n, DTYPE)
    # `tl.join` and `permute` put the strips side by side within each thread's registers.
    if FORMAT.bits == 8:
        strips = tl.join(first, second).permute(0, 2, 1)
    else:
        even = tl.join(first, _dequantize_strip(w, FORMAT, words, step, 2, n, DTYPE))
        odd = tl.join(second, _dequantize_strip(w, FORMAT, words, step, 3, n, DTYPE))
        strips = tl.join(even, odd).permute(0, 2, 3, 1)
    return strips.reshape(n.shape[0], 16 // FORMAT.bits * STRIP)


@triton.jit
def dequantize(
    w: WeightPointers,
    out: Value,  # [outputs, inputs]
    FORMAT: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Write out a packed matrix in full, with the very values that `matmul` would multiply by.

    A step with many rows does this and then calls cuBLAS, which is faster than the fused GEMM.
    """
    step = tl.program_id(0)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    clamped_n = tl.minimum(n, FORMAT.outputs - 1)
    weights = dequantize_step(w, FORMAT, step, clamped_n, out.dtype.element_ty)
    k = (step * weights.shape[1] + tl.arange(0, weights.shape[1]))[None, :]
    pointers = out + n.to(tl.int64)[:, None] * FORMAT.inputs + k
    tl.store(pointers, weights, (n < FORMAT.outputs)[:, None] & (k < FORMAT.inputs))

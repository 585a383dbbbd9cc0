"""A reader for each library's way of storing a quantized matrix. All give a `Quantized`.

A *code* is one quantized weight, and a *word* a stored integer that packs several. The inputs of a
*group* share a scale. `rows` and `columns` are the outputs and inputs that this rank holds, and
`kept` is the range of groups that those columns use.

`present` says whether a module is stored in the reader's format. `shape` is the whole matrix's
according to its tensors, for callers that do not know it. `read` refuses any but the given shape.
"""

import json
from math import gcd, isfinite
from typing import NamedTuple

import torch
from torch import Tensor

from manylora.checkpoint.quantized_reader import INDEX_DTYPES, QuantizedReader, Shape, group_inputs
from manylora.checkpoint.stored import FLOATS
from manylora.ops.quantized import FP8, ActivationQuant, Quantized
from manylora.spec.errors import ModelError
from manylora.spec.model.quantization import MXFP4_GROUP
from manylora.spec.pages import ceil_div

_WORD_DTYPES = ("I32",)
_FP8_SCALE_DTYPES = (*FLOATS, "F8_E8M0")


class Fp8Reader(QuantizedReader):
    """FP8 weights with a scale for the matrix, each output or each block."""

    def present(self) -> bool:
        return self.has("weight") and self.dtype("weight") not in FLOATS

    def shape(self) -> Shape:
        return _last_two_sizes(self.take("weight", ["F8_E4M3"]))

    def read(self, shape: Shape, rows: slice, columns: slice) -> Quantized:
        codes = self.take("weight", ["F8_E4M3"], shape).view(torch.uint8)[rows, columns]
        codes = codes.to(self.device, copy=True).contiguous().view(FP8)
        groups, kept = self.column_groups(shape, columns)
        # Under either name the scale multiplies the codes, despite the `_inv`.
        name = "weight_scale_inv" if self.has("weight_scale_inv") else "weight_scale"
        # An expert's fused gate_up_proj is read as two matrices, so no block may lie in both.
        if self.stored.is_half_of_fused(f"{self.module}.weight"):
            whole_blocks = shape[0] % (self.scheme.block[0] or 1) == 0
            self.require(whole_blocks, name, "has blocks that span gate_proj and up_proj")
        scales = self.read_per_row(name, _FP8_SCALE_DTYPES, shape, rows, kept)
        self.ignore_if_zero("weight_zero_point", "input_zero_point")
        return Quantized(codes, 8, scales, groups, input_quant=self._input_quant())

    def _input_quant(self) -> ActivationQuant | None:
        """How the matrix's inputs are quantized, or None if only the weights are."""
        if self.scheme.inputs == "exact":
            return None
        if self.scheme.inputs == "dynamic":
            return ActivationQuant(self.scheme.input_group)
        name = "activation_scale" if self.has("activation_scale") else "input_scale"
        scale = float(self.take(name, FLOATS, (), (1,), (1, 1)))
        self.require(isfinite(scale) and scale > 0, name, f"is {scale}, not a positive number")
        return ActivationQuant(scale=scale)


class CompressedTensorsReader(QuantizedReader):
    """compressed-tensors' packed integers, which are signed but stored with half their range added.

    Codes are packed along the inputs. Zero points are int8, or packed along the outputs.
    """

    def present(self) -> bool:
        return self.has("weight_packed")

    def shape(self) -> Shape:
        if not self.has("weight_shape"):  # stacks of experts have none
            outputs, words = _last_two_sizes(self.take("weight_packed", _WORD_DTYPES))
            return outputs, words * 32 // self.scheme.bits
        outputs, inputs = self.take("weight_shape", INDEX_DTYPES, (2,)).tolist()
        return outputs, inputs

    def read(self, shape: Shape, rows: slice, columns: slice) -> Quantized:
        outputs, inputs = shape
        if self.has("weight_shape"):
            self.require(self.shape() == shape, "weight_shape", _mismatch(self.shape(), shape))
        words = self.take("weight_packed", _WORD_DTYPES, (outputs, self.word_count(inputs)))
        groups, kept = self.column_groups(shape, columns, "weight_g_idx")
        scales = self.read_per_row("weight_scale", FLOATS, shape, rows, kept)  # [rows, kept]
        zeros = torch.full_like(scales, 2 ** (self.scheme.bits - 1))
        name = "weight_zero_point"
        if self.scheme.symmetric:
            self.ignore_if_zero(name)
        elif self.dtype(name) == "I8":
            zeros += self.read_per_row(name, ["I8"], shape, rows, kept)
        else:  # packed zero points have half the range added already
            _, group_count = self.block_counts(shape)
            zero_words = self.take(name, _WORD_DTYPES, (self.word_count(outputs), group_count))
            zeros.copy_(self.unpack(zero_words.T[kept], rows).T)
        codes = self.unpack(words[rows], columns)
        return Quantized(codes, self.scheme.bits, scales, groups, zeros)


class GptqReader(QuantizedReader):
    """GPTQ's tensors, which are all stored transposed.

    Codes are packed along the inputs, and zero points along the outputs.
    """

    def present(self) -> bool:
        return self.has("qweight")

    def shape(self) -> Shape:
        words, outputs = _last_two_sizes(self.take("qweight", _WORD_DTYPES))
        return outputs, words * 32 // self.scheme.bits

    def read(self, shape: Shape, rows: slice, columns: slice) -> Quantized:
        outputs, _ = shape
        _, group_count = self.block_counts(shape)
        codes = self._read_codes(shape, rows, columns)
        groups, kept = self.column_groups(shape, columns, "g_idx")
        all_scales = self.take("scales", FLOATS, (group_count, outputs))
        scales = self.finite_floats("scales", all_scales[kept, rows].T)  # [rows, kept]
        zero_words = self.take("qzeros", _WORD_DTYPES, (group_count, self.word_count(outputs)))
        zeros = self._unpack_zeros(zero_words[kept], rows).T.contiguous().float()  # [rows, kept]
        # A bias that the model has is read apart. One that it lacks may be stored, as zeros.
        self.ignore_if_zero("bias")
        return Quantized(codes, self.scheme.bits, scales, groups, zeros)

    def _read_codes(self, shape: Shape, rows: slice, columns: slice) -> Tensor:
        outputs, inputs = shape
        words = self.take("qweight", _WORD_DTYPES, (self.word_count(inputs), outputs))
        return self.unpack(words.T[rows], columns)  # [rows, columns]

    def _unpack_zeros(self, words: Tensor, rows: slice) -> Tensor:
        # "gptq", unlike "gptq_v2", stores each zero point less one. GPTQModel subtracts the ones
        # from whole words, so a zero point of 0 borrows from the next. Adding the ones to whole
        # words undoes that too.
        if self.scheme.layout == "gptq":
            ones = 0x11111111 if self.scheme.bits == 4 else 0x01010101
            words = words + ones
        return self.unpack(words, rows)  # [kept, rows]


class AwqReader(GptqReader):
    """AWQ's tensors. They are like GPTQ's, but codes too are packed along the outputs."""

    # Each output's position in a word, which holds the even outputs and then the odd ones.
    _ORDER = (0, 4, 1, 5, 2, 6, 3, 7)

    def shape(self) -> Shape:
        inputs, words = _last_two_sizes(self.take("qweight", _WORD_DTYPES))
        return words * 8, inputs

    def _read_codes(self, shape: Shape, rows: slice, columns: slice) -> Tensor:
        outputs, inputs = shape
        words = self.take("qweight", _WORD_DTYPES, (inputs, self.word_count(outputs)))
        return self.unpack(words[columns], rows, self._ORDER).T.contiguous()  # [rows, columns]

    def _unpack_zeros(self, words: Tensor, rows: slice) -> Tensor:
        return self.unpack(words, rows, self._ORDER)  # [kept, rows]


class _BitsandbytesState(NamedTuple):
    """The fields of bitsandbytes' `quant_state` that reading needs."""

    shape: Shape
    block_size: int  # the weights that share a scale
    # With double quantization, the scales are 8-bit codes too, in blocks with scales of their own.
    nested_block_size: int  # 0 without double quantization
    nested_offset: float  # is added to every dequantized scale


class BitsandbytesReader(QuantizedReader):
    """NF4 and FP4, whose codes index a table of 16 values.

    The matrix is flattened before it is cut into blocks, so a block may run on into the next row.
    """

    def present(self) -> bool:
        return self.has("weight.absmax")

    def shape(self) -> Shape:
        return self._read_state().shape

    def read(self, shape: Shape, rows: slice, columns: slice) -> Quantized:
        outputs, inputs = shape
        state = self._read_state()
        self.require(state.shape == shape, "weight", _mismatch(state.shape, shape))
        self.require(inputs % 2 == 0, "weight", "has an odd number of inputs")
        # The bytes may be stored under any dtype (`bnb_4bit_quant_storage`).
        packed = self.take("weight", [self.dtype("weight")]).flatten().view(torch.uint8)
        size = outputs * inputs // 2
        self.require(len(packed) == size, "weight", f"has {len(packed)} bytes, not {size}")
        # A byte's first code is in its high half.
        codes = self.unpack(packed.view(outputs, -1)[rows], columns, order=(1, 0))
        # No group of this size crosses the border of a block, in any row.
        group_size = gcd(inputs, state.block_size)
        groups, kept = group_inputs(torch.arange(inputs) // group_size, columns)
        scales = self._read_scales(state, rows, kept, group_size)
        table = self._read_vector("weight.quant_map", 16)
        return Quantized(codes, 4, scales, groups.to(self.device), table=table)

    def _read_scales(
        self, state: _BitsandbytesState, rows: slice, kept: slice, group_size: int
    ) -> Tensor:
        """Give each group of each row the scale of the block that it lies in: [rows, kept]."""
        outputs, inputs = state.shape
        row_starts = torch.arange(rows.start, rows.stop, device=self.device) * inputs
        group_starts = torch.arange(kept.start, kept.stop, device=self.device) * group_size
        blocks = (row_starts[:, None] + group_starts) // state.block_size  # [rows, kept]

        block_count = ceil_div(outputs * inputs, state.block_size)
        first_block = rows.start * inputs // state.block_size
        stop_block = ceil_div(rows.stop * inputs, state.block_size)
        dtypes = ["U8"] if state.nested_block_size else FLOATS
        absmax = self.take("weight.absmax", dtypes, (block_count,))[first_block:stop_block]
        scales = absmax.to(self.device)[blocks - first_block]

        if state.nested_block_size:
            nested_count = ceil_div(block_count, state.nested_block_size)
            scales = self._read_vector("weight.nested_quant_map", 256)[scales.int()]
            nested_scales = self._read_vector("weight.nested_absmax", nested_count)
            scales *= nested_scales[blocks // state.nested_block_size]
            scales += state.nested_offset
        return self.finite_floats("weight.absmax", scales)

    def _read_vector(self, name: str, size: int) -> Tensor:
        return self.finite_floats(name, self.take(name, FLOATS, (size,)))

    def _read_state(self) -> _BitsandbytesState:
        """Parse the `quant_state`, which is JSON in a tensor of bytes."""
        name = "weight.quant_state.bitsandbytes__"
        name += "fp4" if self.has(f"{name}fp4") else "nf4"
        text = self.take(name, ["U8"]).numpy().tobytes()
        try:
            fields = json.loads(text)
            outputs, inputs = map(int, fields["shape"])
            block_size = int(fields["blocksize"])
            nested_block_size = int(fields.get("nested_blocksize", 0))
            nested_offset = float(fields["nested_offset"]) if nested_block_size else 0.0
        except (KeyError, TypeError, ValueError, ArithmeticError, RecursionError) as error:
            raise ModelError(f"{self.module}.{name} is damaged: {error!r}") from error
        sizes_valid = block_size > 0 and nested_block_size >= 0
        self.require(sizes_valid, name, "has a block size that is not positive")
        return _BitsandbytesState((outputs, inputs), block_size, nested_block_size, nested_offset)


class Mxfp4Reader(QuantizedReader):
    """MXFP4: floats of 4 bits, two in a byte, and a power of two as each group's scale."""

    def present(self) -> bool:
        return self.has("blocks")

    def shape(self) -> Shape:
        outputs, group_count = _last_two_sizes(self.take("scales", ["U8"]))
        return outputs, group_count * MXFP4_GROUP

    def read(self, shape: Shape, rows: slice, columns: slice) -> Quantized:
        outputs, group_count = self.block_counts(shape)
        blocks = self.take("blocks", ["U8"], (outputs, group_count, MXFP4_GROUP // 2))
        codes = self.unpack(blocks[rows].flatten(1), columns)
        groups, kept = self.column_groups(shape, columns)
        # A stored byte is the exponent plus 127. 255 stands for NaN, and overflows float32 here.
        exponents = self.read_per_row("scales", ["U8"], shape, rows, kept) - 127
        scales = self.finite_floats("scales", exponents.double().exp2())
        return Quantized.of_mxfp4(codes, scales, groups)


def _last_two_sizes(tensor: Tensor) -> Shape:
    """A stored matrix's shape. A tensor that is no matrix gets one too; `read` then refuses it."""
    padded = (1, 1, *tensor.shape)
    return padded[-2], padded[-1]


def _mismatch(found: Shape, shape: Shape) -> str:
    return f"is for a shape of {found}, but config.json calls for {shape}"


# By `Scheme.layout`.
READERS: dict[str, type[QuantizedReader]] = {
    "fp8": Fp8Reader,
    "packed": CompressedTensorsReader,
    "gptq": GptqReader,
    "gptq_v2": GptqReader,
    "awq": AwqReader,
    "bitsandbytes": BitsandbytesReader,
    "mxfp4": Mxfp4Reader,
}

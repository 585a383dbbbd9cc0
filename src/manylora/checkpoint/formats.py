"""From each library's way of storing a quantized matrix to the one form, a part at a time."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from math import gcd, isfinite

import torch
from torch import Tensor

from manylora.checkpoint.stored import FLOATS, Stored
from manylora.ops.quantized import FP8, ActivationQuant, Quantized
from manylora.spec.errors import ModelError
from manylora.spec.pages import ceil_div
from manylora.spec.quantization import Scheme

Shape = tuple[int, int]
_WORDS, _INDICES, _SCALES = ("I32",), ("I32", "I64"), (*FLOATS, "F8_E8M0")


def group_inputs(groups: Tensor, columns: slice) -> tuple[Tensor, slice]:
    """From every input's group: those of some columns, counted within the groups that they keep."""
    part = groups[columns]
    if (groups.diff() < 0).any():
        return part, slice(0, int(groups.max()) + 1)
    kept = slice(int(part[0]), int(part[-1]) + 1) if len(part) else slice(0, 0)
    return part - kept.start, kept


@dataclass
class Format(ABC):
    """One module's tensors."""

    stored: Stored
    module: str
    scheme: Scheme
    device: torch.device

    @abstractmethod
    def present(self) -> bool:
        """Whether the module is stored in this format."""

    @abstractmethod
    def shape(self) -> Shape:
        """Outputs and inputs, as the tensors have them."""

    @abstractmethod
    def read(self, shape: Shape, rows: slice, columns: slice) -> Quantized: ...

    def has(self, name: str) -> bool:
        return f"{self.module}.{name}" in self.stored

    def dtype(self, name: str) -> str:
        return self.stored.dtype(f"{self.module}.{name}")

    def take(self, name: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> Tensor:
        return self.stored.take(f"{self.module}.{name}", dtypes, *shapes)

    def require(self, holds: object, name: str, otherwise: str) -> None:
        if not holds:
            raise ModelError(f"{self.module}.{name} {otherwise}.")

    def drop_zeros(self, *names: str) -> None:
        """Some writers store these whether or not they are of use."""
        for name in filter(self.has, names):
            self.stored.drop_if_zero(f"{self.module}.{name}")

    def finite(self, name: str, values: Tensor) -> Tensor:
        values = values.to(self.device, copy=True).float().contiguous()
        self.require(values.isfinite().all(), name, "holds values that are not finite")
        return values

    def words(self, count: int) -> int:
        return ceil_div(count * self.scheme.bits, 32)

    def blocks(self, shape: Shape) -> Shape:
        sides = zip(shape, self.scheme.block, strict=True)
        outputs, inputs = (ceil_div(size, block or size) for size, block in sides)
        return outputs, inputs

    def groups(self, shape: Shape, columns: slice, name: str = "") -> tuple[Tensor, slice]:
        """Those of the columns, and which of the scales they count in. `name` may hold them."""
        groups = torch.arange(shape[1]) // (self.scheme.block[1] or shape[1])
        if name and (self.has(name) or self.scheme.shuffled):
            found, count = self.take(name, _INDICES, shape[1:]).long(), self.blocks(shape)[1]
            if self.scheme.shuffled or (found != -1).any():  # -1 is what an unused one holds
                inside = (found >= 0) & (found < count)
                self.require(inside.all(), name, f"names groups outside 0 to {count - 1}")
                groups = found
        groups, kept = group_inputs(groups, columns)
        return groups.to(self.device), kept

    def per_row(
        self, name: str, dtypes: Collection[str], shape: Shape, rows: slice, kept: slice
    ) -> Tensor:
        """Each row's own copy of numbers that are stored once for a block or for the matrix."""
        blocks = self.blocks(shape)
        flat = [blocks[:1], (), (1,), (1, 1)] if blocks[1] == 1 else []
        found = self.take(name, dtypes, blocks, *flat).reshape(-1, blocks[1])
        height = self.scheme.block[0] if len(found) > 1 else shape[0]
        index = torch.arange(rows.start, rows.stop, device=self.device) // height
        first = rows.start // height
        return self.finite(name, found[first : ceil_div(rows.stop, height), kept])[index - first]

    def unpack(self, words: Tensor, span: slice, order: Collection[int] = ()) -> Tensor:
        """A span of the codes in each row. A word's are taken from its low end, or in `order`."""
        each = words.element_size() * 8 // self.scheme.bits
        first, stop = span.start // each, ceil_div(span.stop, each)
        words = words[:, first:stop].to(self.device).clone(memory_format=torch.contiguous_format)
        codes = words.view(torch.uint8)
        if self.scheme.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], 2).flatten(1)
        if order:
            codes = codes.unflatten(1, (stop - first, each))[..., list(order)].flatten(1)
        return codes[:, span.start - first * each : span.stop - first * each].contiguous()


class Fp8(Format):
    """A scale multiplies, even where it is named `_inv`."""

    def present(self) -> bool:
        return self.has("weight") and self.dtype("weight") not in FLOATS

    def shape(self) -> Shape:
        return _last_two(self.take("weight", ["F8_E4M3"]))

    def read(self, shape: Shape, rows: slice, columns: slice) -> Quantized:
        codes = self.take("weight", ["F8_E4M3"], shape).view(torch.uint8)[rows, columns]
        codes = codes.to(self.device, copy=True).contiguous().view(FP8)
        groups, kept = self.groups(shape, columns)
        name = "weight_scale_inv" if self.has("weight_scale_inv") else "weight_scale"
        half = self.stored.is_half(f"{self.module}.weight")
        straddles = half and shape[0] % (self.scheme.block[0] or 1)
        self.require(not straddles, name, "has blocks that span gate_proj and up_proj")
        scales = self.per_row(name, _SCALES, shape, rows, kept)
        self.drop_zeros("weight_zero_point", "input_zero_point")
        return Quantized(codes, 8, scales, groups, input_quant=self._input_quant())

    def _input_quant(self) -> ActivationQuant | None:
        if self.scheme.inputs != "static":
            return (
                ActivationQuant(self.scheme.input_group)
                if self.scheme.inputs == "dynamic"
                else None
            )
        name = "activation_scale" if self.has("activation_scale") else "input_scale"
        scale = float(self.take(name, FLOATS, (), (1,), (1, 1)))
        self.require(isfinite(scale) and scale > 0, name, f"is {scale}, not a positive number")
        return ActivationQuant(scale=scale)


class Packed(Format):
    """compressed-tensors' signed integers, stored with half their range added."""

    def present(self) -> bool:
        return self.has("weight_packed")

    def shape(self) -> Shape:
        outputs, inputs = self.take("weight_shape", _INDICES, (2,)).tolist()
        return outputs, inputs

    def read(self, shape: Shape, rows: slice, columns: slice) -> Quantized:
        self.require(self.shape() == shape, "weight_shape", _mismatch(self.shape(), shape))
        words = self.take("weight_packed", _WORDS, (shape[0], self.words(shape[1])))
        groups, kept = self.groups(shape, columns, "weight_g_idx")
        scales = self.per_row("weight_scale", FLOATS, shape, rows, kept)
        zeros, name = torch.full_like(scales, 2 ** (self.scheme.bits - 1)), "weight_zero_point"
        if self.scheme.symmetric:
            self.drop_zeros(name)
        elif self.dtype(name) == "I8":
            zeros += self.per_row(name, ["I8"], shape, rows, kept)
        else:
            packed = self.take(name, _WORDS, (self.words(shape[0]), self.blocks(shape)[1]))
            zeros.copy_(self.unpack(packed.T[kept], rows).T)
        return Quantized(self.unpack(words[rows], columns), self.scheme.bits, scales, groups, zeros)


class Gptq(Format):
    """Everything is stored transposed. Codes are packed along the inputs, zeros the outputs."""

    def present(self) -> bool:
        return self.has("qweight")

    def shape(self) -> Shape:
        words, outputs = _last_two(self.take("qweight", _WORDS))
        return outputs, words * 32 // self.scheme.bits

    def read(self, shape: Shape, rows: slice, columns: slice) -> Quantized:
        codes, count = self.codes(shape, rows, columns), self.blocks(shape)[1]
        groups, kept = self.groups(shape, columns, "g_idx")
        scales = self.finite("scales", self.take("scales", FLOATS, (count, shape[0]))[kept, rows].T)
        zeros = self.zeros(self.take("qzeros", _WORDS, (count, self.words(shape[0])))[kept], rows)
        self.drop_zeros("bias")
        return Quantized(codes, self.scheme.bits, scales, groups, zeros.T.contiguous().float())

    def codes(self, shape: Shape, rows: slice, columns: slice) -> Tensor:
        words = self.take("qweight", _WORDS, (self.words(shape[1]), shape[0]))
        return self.unpack(words.T[rows], columns)

    def zeros(self, words: Tensor, rows: slice) -> Tensor:
        # The first convention stores each zero less one. GPTQModel subtracts from whole words, so
        # a zero of 0 has borrowed from its neighbour, and adding to whole words pays that back.
        if self.scheme.layout == "gptq":
            words = words + (0x11111111 if self.scheme.bits == 4 else 0x01010101)
        return self.unpack(words, rows)


class Awq(Gptq):
    """Codes too are packed along the outputs: in a word the even ones, then the odd ones."""

    _ORDER = (0, 4, 1, 5, 2, 6, 3, 7)

    def shape(self) -> Shape:
        inputs, words = _last_two(self.take("qweight", _WORDS))
        return words * 8, inputs

    def codes(self, shape: Shape, rows: slice, columns: slice) -> Tensor:
        words = self.take("qweight", _WORDS, (shape[1], self.words(shape[0])))
        return self.unpack(words[columns], rows, self._ORDER).T.contiguous()

    def zeros(self, words: Tensor, rows: slice) -> Tensor:
        return self.unpack(words, rows, self._ORDER)


class Bitsandbytes(Format):
    """The matrix is flattened, so a block may run on into the next row."""

    def present(self) -> bool:
        return self.has("weight.absmax")

    def shape(self) -> Shape:
        return self._state()[0]

    def read(self, shape: Shape, rows: slice, columns: slice) -> Quantized:
        (outputs, inputs), (found, block, nested, offset) = shape, self._state()
        self.require(found == shape, "weight", _mismatch(found, shape))
        self.require(inputs % 2 == 0, "weight", "has an odd number of inputs")
        packed = self.take("weight", [self.dtype("weight")]).flatten().view(torch.uint8)
        size = outputs * inputs // 2
        self.require(len(packed) == size, "weight", f"has {len(packed)} bytes, not {size}")
        codes = self.unpack(packed.view(outputs, -1)[rows], columns, (1, 0))
        width = gcd(inputs, block)
        groups, kept = group_inputs(torch.arange(inputs) // width, columns)
        down, across = (torch.arange(x.start, x.stop, device=self.device) for x in (rows, kept))
        index, count = (down[:, None] * inputs + across * width) // block, ceil_div(2 * size, block)
        first, stop = rows.start * inputs // block, ceil_div(rows.stop * inputs, block)
        absmax = self.take("weight.absmax", ["U8"] if nested else FLOATS, (count,))[first:stop]
        scales = absmax.to(self.device)[index - first]
        if nested:  # the scales are quantized in their turn
            scales = self._vector("weight.nested_quant_map", 256)[scales.int()]
            scales *= self._vector("weight.nested_absmax", ceil_div(count, nested))[index // nested]
            scales += offset
        scales, table = self.finite("weight.absmax", scales), self._vector("weight.quant_map", 16)
        return Quantized(codes, 4, scales, groups.to(self.device), table=table)

    def _vector(self, name: str, size: int) -> Tensor:
        return self.finite(name, self.take(name, FLOATS, (size,)))

    def _state(self) -> tuple[Shape, int, int, float]:
        """The shape, the block of weights, the block of scales or 0, and the scales' offset."""
        name = "weight.quant_state.bitsandbytes__"
        name += "fp4" if self.has(f"{name}fp4") else "nf4"
        text = self.take(name, ["U8"]).numpy().tobytes()
        try:
            state = json.loads(text)
            (outputs, inputs), block = map(int, state["shape"]), int(state["blocksize"])
            nested = int(state.get("nested_blocksize", 0))
            offset = float(state["nested_offset"]) if nested else 0.0
        except (KeyError, TypeError, ValueError, ArithmeticError, RecursionError) as error:
            raise ModelError(f"{self.module}.{name} is damaged: {error!r}") from error
        self.require(block > 0 and nested >= 0, name, "has a block size that is not positive")
        return (outputs, inputs), block, nested, offset


def _last_two(tensor: Tensor) -> Shape:
    """Other dimensions are refused when the tensor is read."""
    *_, rows, columns = 1, 1, *tensor.shape
    return rows, columns


def _mismatch(found: Shape, shape: Shape) -> str:
    return f"is for a shape of {found}, but config.json calls for {shape}"


FORMATS: dict[str, type[Format]] = {
    "fp8": Fp8,
    "packed": Packed,
    "gptq": Gptq,
    "gptq_v2": Gptq,
    "awq": Awq,
    "bitsandbytes": Bitsandbytes,
}

"""The one form that every quantized matrix takes once it is read, whatever its file format."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
MIN_SCALE = 1e-12  # keeps a group of zeros from being divided by zero
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # E2M1; a code's top bit is its sign


@dataclass(frozen=True)
class ActivationQuant:
    """How a GEMM's input is quantized to FP8."""

    group_size: int = 0  # inputs that share a scale; 0 for all of a token's
    scale: float | None = None  # a static scale; without it, each group's maximum sets its scale

    def fake_quantize(self, x: Tensor) -> Tensor:
        """Quantize x, [rows, inputs], and dequantize it: return the values that the GEMM sees.

        The reference back end and `manylora verify` use this to imitate an FP8 GEMM in floats.
        """
        width = x.shape[1]
        group_size = self.group_size or width
        padded = F.pad(x.float(), (0, -width % group_size))
        groups = padded.unflatten(1, (-1, group_size))  # [rows, groups, group_size]
        scales = (groups.abs().amax(2, keepdim=True) * (1 / FP8_MAX)).clamp(MIN_SCALE)
        if self.scale:
            scales = torch.full_like(scales, self.scale)
        values = to_fp8(groups * scales.reciprocal()).float() * scales
        return values.flatten(1)[:, :width].to(x.dtype)


@dataclass(frozen=True)
class Quantized:
    """A quantized weight matrix, with one code in each byte.

        weight[n, k] = (value of codes[n, k] - zeros[n, groups[k]]) * scales[n, groups[k]]

    A code's value is its entry in `table`, or without a table the code itself.
    """

    codes: Tensor  # [outputs, inputs]: uint8 below 2 ** bits, or FP8
    bits: int
    scales: Tensor  # [outputs, groups], float32
    groups: Tensor  # [inputs], int64: each input's group, in any order; not every group need occur
    zeros: Tensor | None = None  # [outputs, groups], whole numbers in float32
    table: Tensor | None = None  # [2 ** bits], float32
    input_quant: ActivationQuant | None = None  # only with FP8 codes
    is_mxfp4: bool = False  # whether `table` is E2M1's and all scales are powers of two

    @classmethod
    def of_mxfp4(cls, codes: Tensor, scales: Tensor, groups: Tensor) -> "Quantized":
        magnitudes = torch.tensor(_FP4_MAGNITUDES, device=codes.device)
        table = torch.cat([magnitudes, -magnitudes])
        return cls(codes, 4, scales, groups, table=table, is_mxfp4=True)

    @classmethod
    def as_fp8(cls, matrix: Tensor) -> "Quantized":
        """Quantize a dense matrix to FP8, with a scale for each output and for each input token.

        This serves checkpoints that are stored as floats and quantized as they are loaded.
        """
        scales = (matrix.abs().amax(1, keepdim=True).float() / FP8_MAX).clamp(MIN_SCALE)
        groups = matrix.new_zeros(matrix.shape[1], dtype=torch.int64)
        return cls(to_fp8(matrix / scales), 8, scales, groups, input_quant=ActivationQuant())

    def dequantize(self) -> Tensor:
        """Return the weights, [outputs, inputs] in float32."""
        values = self.codes.float() if self.table is None else self.table[self.codes.int()]
        if self.zeros is not None:
            values -= self.zeros[:, self.groups]
        return values.mul_(self.scales[:, self.groups])

    def padded(self, outputs: int, inputs: int) -> "Quantized":
        """Grow the matrix to this shape, so that all ranks' shards have one size.

        New rows are zero. New columns need not be, since they only ever meet inputs of zero.
        """
        new_rows = outputs - len(self.codes)
        new_columns = inputs - len(self.groups)
        if not (new_rows or new_columns):
            return self
        # New columns join the last group. A rank that has no columns at all needs a group first.
        last_group = self.groups[-1:] if len(self.groups) else self.groups.new_zeros(1)
        new_groups = 0 if self.scales.shape[1] else 1
        scale_padding = (0, new_groups, 0, new_rows)
        codes = F.pad(self.codes.view(torch.uint8), (0, new_columns, 0, new_rows))
        return replace(
            self,
            codes=codes.view(self.codes.dtype),
            scales=F.pad(self.scales, scale_padding),
            groups=torch.cat([self.groups, last_group.expand(new_columns)]),
            zeros=None if self.zeros is None else F.pad(self.zeros, scale_padding),
        )

    def joins(self, other: "Quantized") -> bool:
        """Return whether both have the same format and groups, so that one GEMM can serve both."""
        if self._format() != other._format():
            return False
        if self.table is not None and other.table is not None:
            return torch.equal(self.table, other.table) and torch.equal(self.groups, other.groups)
        return torch.equal(self.groups, other.groups)

    def _format(self) -> tuple[object, ...]:
        has_zeros = self.zeros is not None
        has_table = self.table is not None
        num_groups = self.scales.shape[1]
        code_type = self.codes.dtype, self.bits, has_table, self.is_mxfp4
        return code_type, self.input_quant, num_groups, has_zeros

    @staticmethod
    def join(parts: Sequence["Quantized"]) -> "Quantized":
        """Stack matrices for which `joins` holds along their outputs. Each keeps its scales."""
        first = parts[0]
        codes = torch.cat([part.codes.view(torch.uint8) for part in parts]).view(first.codes.dtype)
        scales = torch.cat([part.scales for part in parts])
        zeros = [part.zeros for part in parts if part.zeros is not None]
        return replace(first, codes=codes, scales=scales, zeros=torch.cat(zeros) if zeros else None)


def to_fp8(x: Tensor) -> Tensor:
    """Cast with saturation. The cast alone would turn values that are too large into NaN."""
    return x.clamp(-FP8_MAX, FP8_MAX).to(FP8)

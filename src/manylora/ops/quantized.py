"""The one form that every quantized matrix takes once it has been read, and what it means."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

FP8, FP8_MAX = torch.float8_e4m3fn, 448.0
LEAST_SCALE = 1e-12  # so that a row of zeros stays one


@dataclass(frozen=True)
class Rounding:
    """How a product's inputs are rounded to FP8. Without a `scale`, each group gets its own."""

    group: int = 0  # inputs that share a scale; 0 for all of a token's
    scale: float | None = None

    def __call__(self, x: Tensor) -> Tensor:
        """What the product sees of x."""
        width = x.shape[1]
        groups = F.pad(x.float(), (0, -width % (self.group or width)))
        groups = groups.unflatten(1, (-1, self.group or width))
        scales = (groups.abs().amax(2, True) * (1 / FP8_MAX)).clamp(LEAST_SCALE)
        scales = torch.full_like(scales, self.scale) if self.scale else scales
        return (
            (to_fp8(groups * scales.reciprocal()).float() * scales)
            .flatten(1)[:, :width]
            .to(x.dtype)
        )


@dataclass(frozen=True)
class Quantized:
    """weight[n, k] = (value of codes[n, k] - zeros[n, groups[k]]) * scales[n, groups[k]]

    A code's value is its entry in `table`, or without one the code itself.
    """

    codes: Tensor  # [outputs, inputs]: uint8 below 2 ** bits, or FP8
    bits: int
    scales: Tensor  # [outputs, groups], float32
    groups: Tensor  # [inputs], int64. In any order, and not every group need occur
    zeros: Tensor | None = None  # like `scales`, and whole numbers
    table: Tensor | None = None  # [2 ** bits], float32
    rounding: Rounding | None = None  # only with FP8 codes

    @classmethod
    def as_fp8(cls, matrix: Tensor) -> "Quantized":
        """With a scale for each output, and for each token of the inputs."""
        scales = (matrix.abs().amax(1, True).float() / FP8_MAX).clamp(LEAST_SCALE)
        groups = matrix.new_zeros(matrix.shape[1], dtype=torch.int64)
        return cls(to_fp8(matrix / scales), 8, scales, groups, rounding=Rounding())

    def dequantize(self) -> Tensor:
        """In float32."""
        values = self.codes.float() if self.table is None else self.table[self.codes.int()]
        if self.zeros is not None:
            values -= self.zeros[:, self.groups]
        return values.mul_(self.scales[:, self.groups])

    def padded(self, outputs: int, inputs: int) -> "Quantized":
        """With rows of zeros, and columns that only ever meet inputs of zero."""
        rows, columns = outputs - len(self.codes), inputs - len(self.groups)
        if not (rows or columns):
            return self
        last = self.groups[-1:] if len(self.groups) else self.groups.new_zeros(1)
        room = (0, int(not self.scales.shape[1]), 0, rows)
        return replace(
            self,
            codes=F.pad(self.codes.view(torch.uint8), (0, columns, 0, rows)).view(self.codes.dtype),
            scales=F.pad(self.scales, room),
            groups=torch.cat([self.groups, last.expand(columns)]),
            zeros=None if self.zeros is None else F.pad(self.zeros, room),
        )

    def joins(self, other: "Quantized") -> bool:
        """Whether one product can serve both."""
        kinds = [
            (q.codes.dtype, q.bits, q.rounding, q.scales.shape[1], q.zeros is None, q.table is None)
            for q in (self, other)
        ]
        tables = self.table is None or other.table is None or torch.equal(self.table, other.table)
        return kinds[0] == kinds[1] and tables and torch.equal(self.groups, other.groups)

    @staticmethod
    def join(parts: Sequence["Quantized"]) -> "Quantized":
        """Their outputs side by side, each with its own scales."""
        first, zeros = parts[0], [part.zeros for part in parts if part.zeros is not None]
        codes = torch.cat([part.codes.view(torch.uint8) for part in parts]).view(first.codes.dtype)
        scales = torch.cat([part.scales for part in parts])
        return replace(first, codes=codes, scales=scales, zeros=torch.cat(zeros) if zeros else None)


def to_fp8(x: Tensor) -> Tensor:
    """The cast alone makes NaN of what is too large."""
    return x.clamp(-FP8_MAX, FP8_MAX).to(FP8)

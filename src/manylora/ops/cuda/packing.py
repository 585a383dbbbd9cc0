"""From a matrix to the layout that `matmul`'s kernels read."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from manylora.ops.cuda.matmul import STRIP, Format, Matrix
from manylora.ops.quantized import FP8, Quantized, Rounding
from manylora.spec.errors import ModelError
from manylora.spec.pages import ceil_div


@dataclass(frozen=True)
class Packed:
    matrix: Matrix
    outputs: int
    inputs: int  # once they are in `order`
    bits: int = 0  # of packed codes
    group: int = 0
    order: Tensor | None = None  # the input at each place, or -1
    rounding: Rounding | None = None
    table: tuple[float, ...] | None = None

    @property
    def depth(self) -> int:
        """The inputs that one step of a product must take, or 0 for any number."""
        if self.rounding:
            return math.gcd(self.group, self.rounding.group, 128)
        return self.bits and STRIP.value * 16 // self.bits

    @property
    def format(self) -> Format:
        x_group = (self.rounding and self.rounding.group) or self.inputs
        fields = self.outputs, self.inputs, self.bits, self.group or self.inputs, x_group
        return Format(*fields, self.table, self.matrix.data.device.type != "cpu")


def pack_dense(matrix: Tensor) -> Packed:
    return Packed(Matrix(matrix), *matrix.shape)


def pack_fp8(q: Quantized, device: torch.device) -> Packed:
    """For products in FP8, whose steps must each lie in one group."""
    assert q.rounding
    order, owners, group = _arrange(q.groups.cpu(), STRIP.value)
    if order is not None or q.rounding.group not in (0, 32, 64, 128, 256):
        raise ModelError(
            "FP8 products need blocks of 32 to 256 inputs, which no rank may cut but at a multiple "
            "of 32. Choose another --tp, or another checkpoint."
        )
    matrix = Matrix(q.codes.to(device).contiguous(), q.scales[:, owners].T.to(device).contiguous())
    return Packed(
        matrix, len(q.codes), len(q.groups), 0, group * (len(owners) > 1), None, q.rounding
    )


def pack_codes(q: Quantized, device: torch.device, dtype: torch.dtype) -> Packed:
    """One layout for each bit width. FP8 without rounded inputs counts as codes of 8 bits."""
    codes, depth = q.codes.to(device).view(torch.uint8), STRIP.value * 16 // q.bits
    order, owners, group = _arrange(q.groups.cpu(), depth)
    if order is not None:
        codes = codes[:, order.clamp(0).to(device)]
    outputs, inputs = codes.shape
    strips = F.pad(codes, (0, -inputs % depth)).view(outputs, -1, 16 // q.bits, STRIP.value)
    words = torch.zeros(strips.shape[1], outputs, STRIP.value, dtype=torch.int16, device=device)
    for j, strip in enumerate(strips.unbind(2)):
        words |= strip.transpose(0, 1).short() << j * q.bits

    scales = q.scales.to(device)[:, owners].T
    if q.table is not None or q.codes.dtype == FP8:  # whose scales may be too small for float16
        matrix = Matrix(words, scales.contiguous())
    else:
        zeros = scales * 0 if q.zeros is None else q.zeros.to(device)[:, owners].T
        pairs = torch.stack([scales, zeros], 2).to(dtype).contiguous()
        matrix = Matrix(
            words, pairs.view(torch.int32 if dtype.itemsize == 2 else torch.int64)[..., 0]
        )
    order = None if order is None else order.int().to(device)
    table = None if q.table is None else tuple(q.table.tolist())
    return Packed(matrix, outputs, inputs, q.bits, group, order, table=table)


def _arrange(groups: Tensor, depth: int) -> tuple[Tensor | None, list[int], int]:
    """Put the inputs in equal runs of one group: their order, each run's group, and its length.

    A rank's part of shuffled groups has some inputs of each, which are filled up to whole strips.
    """
    ordered, order = groups.sort(stable=True)
    used, counts = (each.tolist() for each in ordered.unique_consecutive(return_counts=True))
    strip, total = STRIP.value, len(groups)
    sizes = [ceil_div(count, strip) * strip for count in counts[:-1]]
    length = math.gcd(*sizes) or ceil_div(total, depth) * depth
    owners = [g for g, size in zip(used, sizes, strict=False) for _ in range(size // length)]
    runs = ceil_div(ceil_div(sum(sizes) + counts[-1], depth) * depth, length)
    owners += used[-1:] * (runs - len(owners))
    parts = zip(order.split(counts), [*sizes, counts[-1]], strict=True)
    order = torch.cat([F.pad(part, (0, size - len(part)), value=-1) for part, size in parts])
    return None if torch.equal(order, torch.arange(total)) else order, owners, length

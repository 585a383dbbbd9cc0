"""Converts a weight matrix, once at load, to the layout that the GEMM kernels read.

A *code* is a quantized weight of 4 or 8 bits. A *step* is the inputs that one iteration of a GEMM's
loop takes, and a *strip* is 32 neighbouring inputs. Each strip of a step has its own bit field in
the step's int16 words; `kernels/dequantize.py` says why.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from manylora.ops.cuda.kernels import dequantize
from manylora.ops.cuda.kernels.dequantize import WeightFormat, WeightPointers
from manylora.ops.quantized import FP8, ActivationQuant, Quantized
from manylora.spec.errors import ModelError
from manylora.spec.pages import ceil_div

_STRIP: int = dequantize.STRIP.value


@dataclass(frozen=True)
class CudaWeight:
    """A weight on the GPU: dense, in FP8 (with `input_quant`), or packed codes (with `bits`)."""

    tensors: WeightPointers
    outputs: int
    inputs: int  # after `input_order`, which may add padding
    bits: int = 0  # of a packed code
    group_size: int = 0  # inputs that share a scale; 0 for all
    input_order: Tensor | None = None  # [inputs]: the column of x for each input, or -1 for a zero
    input_quant: ActivationQuant | None = None
    table: tuple[float, ...] | None = None  # the values that the codes stand for, as in NF4
    is_mxfp4: bool = False

    @property
    def block_k(self) -> int:
        """The inputs that each step of a GEMM's loop must take, or 0 if any number will do."""
        if self.input_quant:  # a step must lie within one group of scales on both sides
            return math.gcd(self.group_size, self.input_quant.group_size, 128)
        return _step_size(self.bits) if self.bits else 0

    @property
    def format(self) -> WeightFormat:
        x_group_size = self.input_quant.group_size if self.input_quant else 0
        return WeightFormat(
            outputs=self.outputs,
            inputs=self.inputs,
            bits=self.bits,
            group_size=self.group_size or self.inputs,
            x_group_size=x_group_size or self.inputs,
            table=self.table,
            use_asm=self.tensors.data.device.type != "cpu",  # Triton's interpreter has no assembly
            is_mxfp4=self.is_mxfp4,
        )


def pack_dense(matrix: Tensor) -> CudaWeight:
    outputs, inputs = matrix.shape
    return CudaWeight(WeightPointers(matrix), outputs, inputs)


def pack_fp8(matrix: Quantized, device: torch.device) -> CudaWeight:
    """Prepare a weight for GEMMs on the FP8 tensor cores."""
    assert matrix.input_quant
    runs = _equal_runs(matrix.groups.cpu(), _STRIP)
    if runs.input_order is not None or matrix.input_quant.group_size not in (0, 32, 64, 128, 256):
        raise ModelError(
            "FP8 products need blocks of 32 to 256 inputs, which no rank may cut but at a multiple "
            "of 32. Choose another --tp, or another checkpoint."
        )
    codes = matrix.codes.to(device).contiguous()
    scales = matrix.scales[:, runs.groups].T.to(device).contiguous()  # [runs, outputs]
    outputs, inputs = codes.shape
    return CudaWeight(
        WeightPointers(codes, scales),
        outputs,
        inputs,
        group_size=runs.length if len(runs.groups) > 1 else 0,
        input_quant=matrix.input_quant,
    )


def pack_codes(matrix: Quantized, device: torch.device, dtype: torch.dtype) -> CudaWeight:
    """Prepare a weight that the GEMM dequantizes to `dtype`. FP8 counts as codes of 8 bits here."""
    step_size = _step_size(matrix.bits)
    runs = _equal_runs(matrix.groups.cpu(), step_size)
    codes = matrix.codes.to(device).view(torch.uint8)
    input_order = None
    if runs.input_order is not None:
        codes = codes[:, runs.input_order.clamp(0).to(device)]
        input_order = runs.input_order.int().to(device)
    outputs, inputs = codes.shape

    padded = F.pad(codes, (0, -inputs % step_size))
    strips = padded.view(outputs, -1, 16 // matrix.bits, _STRIP)  # [outputs, steps, fields, strip]
    words = torch.zeros(strips.shape[1], outputs, _STRIP, dtype=torch.int16, device=device)
    for field, strip in enumerate(strips.unbind(2)):
        words |= strip.transpose(0, 1).short() << field * matrix.bits

    if matrix.is_mxfp4:
        scales = _pack_exponents(matrix, runs, device)
    else:
        scales = _pack_scales(matrix, runs.groups, device, dtype)
    return CudaWeight(
        WeightPointers(words, scales),
        outputs,
        inputs,
        bits=matrix.bits,
        group_size=runs.length,
        input_order=input_order,
        table=None if matrix.table is None else tuple(matrix.table.tolist()),
        is_mxfp4=matrix.is_mxfp4,
    )


def _pack_scales(
    matrix: Quantized, groups: list[int], device: torch.device, dtype: torch.dtype
) -> Tensor:
    """Return the scales of these groups as `WeightPointers.scales`: [groups, outputs].

    For integer codes, each element is one integer that holds a scale and a zero point in `dtype`,
    because Triton does not prefetch loads of 16 bits.
    """
    scales = matrix.scales.to(device)[:, groups].T
    if matrix.table is not None or matrix.codes.dtype == FP8:
        return scales.contiguous()  # in float32, since these may be too small for float16
    zeros = scales * 0 if matrix.zeros is None else matrix.zeros.to(device)[:, groups].T
    pairs = torch.stack([scales, zeros], 2).to(dtype).contiguous()
    return pairs.view(torch.int32 if dtype.itemsize == 2 else torch.int64)[..., 0]


def _pack_exponents(matrix: Quantized, runs: "_GroupRuns", device: torch.device) -> Tensor:
    """Return MXFP4's scales as [steps, outputs] in int32, with a byte for each strip of a step."""
    strip_groups = [group for group in runs.groups for _ in range(runs.length // _STRIP)]
    scales = matrix.scales.to(device)[:, strip_groups].contiguous()  # [outputs, strips]
    exponents = (scales.view(torch.int32) >> 23).to(torch.uint8)  # float32's exponent field
    return exponents.view(torch.int32).T.contiguous()


def _step_size(bits: int) -> int:
    return _STRIP * 16 // bits


class _GroupRuns(NamedTuple):
    """A matrix's inputs, arranged in runs of equal length that each lie in one group of scales."""

    input_order: Tensor | None  # the input at each place, or -1; None if they are in order already
    groups: list[int]  # the group of each run
    length: int


def _equal_runs(groups: Tensor, step_size: int) -> _GroupRuns:
    """Sort the inputs by their group, so that a kernel finds an input's scale by a division.

    Groups may differ in size: with GPTQ's act-order, a rank's share of the inputs has some of every
    group. So each is padded to whole strips, and cut into runs of a length that divides them all.
    """
    sorted_groups, order = groups.sort(stable=True)
    unique, unique_counts = sorted_groups.unique_consecutive(return_counts=True)
    used_groups = unique.tolist()
    counts = unique_counts.tolist()

    # The last group needs no padding, and does not limit the length: its runs cover all the rest.
    sizes = [ceil_div(count, _STRIP) * _STRIP for count in counts[:-1]]
    length = math.gcd(*sizes) if sizes else ceil_div(len(groups), step_size) * step_size
    run_groups = []
    for group, size in zip(used_groups[:-1], sizes, strict=True):
        run_groups += [group] * (size // length)
    sizes.append(counts[-1])
    padded_inputs = ceil_div(sum(sizes), step_size) * step_size
    run_groups += [used_groups[-1]] * (ceil_div(padded_inputs, length) - len(run_groups))

    parts = zip(order.split(counts), sizes, strict=True)
    order = torch.cat([F.pad(part, (0, size - len(part)), value=-1) for part, size in parts])
    is_in_order = torch.equal(order, torch.arange(len(groups)))
    return _GroupRuns(None if is_in_order else order, run_groups, length)

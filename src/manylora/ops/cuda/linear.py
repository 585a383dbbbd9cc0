"""Launches the GEMMs with base weights: our Triton kernel for few rows, and cuBLAS for many.

A weight is dense, in FP8 with FP8 inputs, or *codes*: packed 4-bit or 8-bit values that the kernel
dequantizes. Where `Tuning` returns no sizes, our kernel is not used.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import next_power_of_2

from manylora.ops.cuda.kernels.dequantize import dequantize
from manylora.ops.cuda.kernels.fp8 import quantize_rows
from manylora.ops.cuda.kernels.matmul import matmul, permute_inputs
from manylora.ops.cuda.launch import LaunchContext, quantized_out_arguments
from manylora.ops.cuda.packing import CudaWeight, pack_codes, pack_dense, pack_fp8
from manylora.ops.cuda.tuning import MatmulSizes
from manylora.ops.interfaces import LinearOps
from manylora.ops.quantized import ActivationQuant, Quantized
from manylora.ops.types import QuantizedInput
from manylora.spec.pages import ceil_div


class CudaLinear(LinearOps):
    def __init__(self, context: LaunchContext) -> None:
        self._context = context
        self._tuning = context.tuning
        self._counters = context.new_counters()

    def pack(self, matrix: Tensor, logits: bool = False) -> CudaWeight:
        """`logits` is ignored, here and below: all results have the activations' dtype anyway."""
        return pack_dense(matrix)

    def pack_quantized(
        self, matrix: Quantized, logits: bool = False
    ) -> tuple[CudaWeight, ActivationQuant | None]:
        """Return the packed weight, and how its inputs are quantized, or None if they are not."""
        config = self._context.config
        if matrix.input_quant and self._tuning.has_fp8:
            return pack_fp8(matrix, config.device), matrix.input_quant
        # On a GPU without FP8 tensor cores, an FP8 weight is dequantized like other codes.
        return pack_codes(matrix, config.device, config.dtype), None

    def matmul(self, x: Tensor, weight: CudaWeight) -> Tensor:
        sizes = self._tuning.matmul(len(x), weight.outputs, weight.inputs)
        if sizes is None:
            return F.linear(x, weight.tensors.data)
        return self._launch(x, None, weight, sizes, x.dtype)

    def matmul_quantized(
        self,
        x: Tensor,
        weight: CudaWeight,
        quant: ActivationQuant | None,
        quantized_x: QuantizedInput | None,
    ) -> Tensor:
        """`quant` is from `pack_quantized`. `quantized_x` is x in FP8, if the last op made that."""
        if quant is None:
            return self._matmul_codes(x, weight)
        return self._matmul_fp8(quantized_x or self.quantize(x, quant), weight, x.dtype)

    def quantize(self, x: Tensor, quant: ActivationQuant) -> QuantizedInput:
        """Quantize a GEMM's input, [rows, inputs], to FP8 in a launch of its own."""
        rows, width = x.shape
        out = self._context.empty_quantized(rows, width, quant)
        sizes = self._tuning.whole_row(width)
        quantize_rows[(rows,)](
            x,
            **quantized_out_arguments(out),
            N=width,
            BLOCK_N=sizes.block_n,
            num_warps=sizes.warps,
            **self._context.pdl,
        )
        return out

    def permute_inputs(self, x: Tensor, weight: CudaWeight) -> Tensor:
        """Return x with its columns in the order in which the weight's inputs were packed.

        Packing may reorder and pad the inputs, so that those which share a scale are neighbours.
        The experts' GEMMs call this too.
        """
        if weight.input_order is None:
            return x
        out = x.new_empty(len(x), weight.inputs)
        block_n = 1024
        permute_inputs[len(x), ceil_div(weight.inputs, block_n)](
            x,
            weight.input_order,
            out,
            K=x.shape[1],
            N=weight.inputs,
            BLOCK_N=block_n,
            **self._context.pdl,
        )
        return out

    def _matmul_fp8(self, x: QuantizedInput, weight: CudaWeight, dtype: torch.dtype) -> Tensor:
        sizes = self._tuning.matmul_fp8(
            len(x.codes), weight.outputs, weight.inputs, weight.group_size, x.quant.group_size
        )
        if sizes is not None:
            return self._launch(x.codes, x.scales, weight, sizes, dtype)
        return torch._scaled_mm(
            x.codes,
            weight.tensors.data.T,
            x.scales,
            weight.tensors.scales,
            out_dtype=dtype,
            use_fast_accum=True,
        )

    def _matmul_codes(self, x: Tensor, weight: CudaWeight) -> Tensor:
        x = self.permute_inputs(x, weight)
        sizes = self._tuning.matmul_codes(len(x), weight.outputs, weight.inputs, weight.block_k)
        if sizes is not None:
            return self._launch(x, None, weight, sizes, x.dtype)
        # With many rows it is faster to dequantize the whole matrix once, and to use cuBLAS.
        dense = x.new_empty(weight.outputs, weight.inputs)
        block_n = 64
        grid = ceil_div(weight.inputs, weight.block_k), ceil_div(weight.outputs, block_n)
        dequantize[grid](weight.tensors, dense, weight.format, BLOCK_N=block_n)
        return F.linear(x, dense)

    def _launch(
        self,
        x: Tensor,
        x_scales: Tensor | None,
        weight: CudaWeight,
        sizes: MatmulSizes,
        out_dtype: torch.dtype,
    ) -> Tensor:
        rows = len(x)
        block_m = min(max(next_power_of_2(rows), sizes.min_block_m), sizes.max_block_m)
        out = x.new_empty(rows, weight.outputs, dtype=out_dtype)
        partials = None
        if sizes.split_k > 1:
            # `Tuning` splits K only if all rows fit in one block. Each split stores its partial sum
            # here, and the last to arrive, which `counters` identifies, adds them up.
            partials = x.new_empty(sizes.split_k, block_m, weight.outputs, dtype=torch.float32)
        grid = ceil_div(rows, block_m), ceil_div(weight.outputs, sizes.block_n) * sizes.split_k
        matmul[grid](
            x=x,
            x_scales=x_scales,
            w=weight.tensors,
            out=out,
            partials=partials,
            counters=self._counters,
            num_rows=rows,
            FORMAT=weight.format,
            BLOCK_M=block_m,
            BLOCK_N=sizes.block_n,
            BLOCK_K=sizes.block_k,
            SPLIT_K=sizes.split_k,
            WARP_SPLITS=sizes.warp_splits,
            STAGES=sizes.stages,
            num_warps=sizes.warps,
            num_stages=sizes.stages,
            **self._context.pdl,
        )
        return out

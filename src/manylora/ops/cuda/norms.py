"""Launches the fused residual add and RMSNorm, and an RMSNorm by groups of columns.

The first's input is a `Pending`: a linear layer's output, to which the kernel still adds the LoRA
term and the bias. A row's adapter may replace a norm's weight; `entry` says where adapters keep it.
"""

import torch
from torch import Tensor

from manylora.ops.batch import Batch
from manylora.ops.cuda.kernels.norms import add_norm, group_norm
from manylora.ops.cuda.launch import LaunchContext, quantized_out_arguments
from manylora.ops.cuda.lora import CudaLora
from manylora.ops.interfaces import NormOps
from manylora.ops.quantized import ActivationQuant
from manylora.ops.types import Activation, GroupNormWeights, Pending


class CudaNorms(NormOps):
    def __init__(self, context: LaunchContext, lora: CudaLora) -> None:
        self._context = context
        self._lora = lora

    def add_norm(
        self,
        pending: Pending,
        residual: Tensor | None,
        weight: Tensor,
        eps: float,
        entry: int = 0,
        quant: ActivationQuant | None = None,
    ) -> tuple[Activation, Tensor]:
        """Add the output to `residual` in place, and return the sum's norm and the sum.

        With `quant`, the norm is also quantized, as the next linear layer needs its input.
        """
        batch = pending.batch
        rows = len(pending.base)
        width = len(weight)
        quantized = self._context.empty_quantized(rows, width, quant) if quant else None
        total = pending.base if residual is None else residual  # the sum is written in place
        residual_out: Tensor | None = total
        if pending.shrunk is not None:  # prefill rows have x @ A.T, still to be multiplied by B
            # The LoRA expand of prefill rows needs blocks of many rows, and a norm whole rows.
            # So one launch makes the sum, and leaves only the norm to the next.
            pending = Pending(self._lora.resolve_into(pending, residual), pending.site, batch)
            residual = None
            residual_out = None

        out = torch.empty_like(total)
        sizes = self._context.tuning.whole_row(width)
        add_norm[(rows,)](
            pending=self._context.pending_pointers(pending),
            site=pending.site.index,
            residual=residual,
            residual_out=residual_out,
            weight=weight,
            eps=eps,
            extras_adapters=batch.extras_adapters if batch.key.has_mixes_or_extras else None,
            norm_entry=entry,
            out=out,
            **quantized_out_arguments(quantized),
            N=width,
            BLOCK_N=sizes.block_n,
            num_warps=sizes.warps,
            num_stages=sizes.stages,
            **self._context.pdl,
        )
        return Activation(out, quantized), total

    def group_norm(
        self,
        x: Tensor,
        norm: GroupNormWeights,
        batch: Batch,
        squares: Tensor | None = None,
        quant: ActivationQuant | None = None,
    ) -> Activation:
        """If x is only a part of a group, `squares` is the group's sum of squares by row."""
        rows, width = x.shape
        groups = width // norm.columns_per_group
        # To quantize its result, a program must hold a whole row. Otherwise the next GEMM does it.
        quantized = None
        if quant and groups == 1:
            quantized = self._context.empty_quantized(rows, width, quant)
        out = torch.empty_like(x)
        sizes = self._context.tuning.whole_row(norm.columns_per_group)
        group_norm[rows, groups](
            x=x,
            squares=squares,
            weight=norm.weight,
            eps=norm.eps,
            pool=self._context.pool_pointers(),
            extras_adapters=batch.extras_adapters if batch.key.has_mixes_or_extras else None,
            norm_entry=norm.entry,
            out=out,
            **quantized_out_arguments(quantized),
            START=norm.columns.start,
            STOP=norm.columns.stop,
            GROUP_SIZE=norm.group_size,
            N=norm.columns_per_group,
            WIDTH=width,
            BLOCK_N=sizes.block_n,
            num_warps=sizes.warps,
            num_stages=sizes.stages,
            **self._context.pdl,
        )
        return Activation(out, quantized)

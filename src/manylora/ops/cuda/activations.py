"""Launches the activation of an MLP, and sigmoid gates.

Its input is a `Pending`: the gate_up projection's output, to which the kernel still adds the LoRA
term and the bias. A *site* is a linear layer. The sigmoid gates use the block sizes of `resolve`,
the kernel that does nothing but finish a `Pending`.

`quant` says how the next linear layer quantizes its input. An activation may then return an FP8
copy beside its result; where it returns none, that layer's GEMM quantizes the result itself.
"""

from torch import Tensor

from manylora.ops.batch import GraphKey
from manylora.ops.cuda.kernels.activations import gate_mul, relu_squared
from manylora.ops.cuda.kernels.gates import add_gated, gate_heads
from manylora.ops.cuda.launch import LaunchContext, dot_block, quantized_out_arguments
from manylora.ops.cuda.linear import CudaLinear
from manylora.ops.cuda.tuning import TileSizes
from manylora.ops.interfaces import ActivationOps
from manylora.ops.quantized import ActivationQuant
from manylora.ops.types import Activation, Pending, QuantizedInput
from manylora.spec.model import ClampedSwiGLU, GateFunction
from manylora.spec.pages import ceil_div


class CudaActivations(ActivationOps):
    def __init__(self, context: LaunchContext, linear: CudaLinear) -> None:
        self._context = context
        self._linear = linear

    def gate_mul(
        self,
        pending: Pending,
        function: GateFunction = "silu",
        quant: ActivationQuant | None = None,
    ) -> Activation:
        rows = len(pending.base)
        width = pending.site.bounds[1]  # where gate ends and up starts
        sizes, quantized = self._plan(pending, quant)
        out = self._context.empty(rows, width)
        columns_per_program = sizes.block_n * sizes.column_blocks
        gate_mul[ceil_div(width, columns_per_program), ceil_div(rows, sizes.block_m)](
            pending=self._context.pending_pointers(pending),
            site=pending.site.index,
            num_rows=rows,
            out=out,
            **quantized_out_arguments(quantized),
            N=width,
            BLOCK_M=sizes.block_m,
            BLOCK_N=sizes.block_n,
            BLOCK_R=sizes.block_r,
            COLUMN_BLOCKS=sizes.column_blocks,
            STAGES=sizes.stages,
            GELU=function == "gelu_tanh",
            CLAMPED=function if isinstance(function, ClampedSwiGLU) else None,
            num_warps=sizes.warps,
            num_stages=1,  # only the loop that takes STAGES is pipelined
            **self._context.pdl,
        )
        if quant and quantized is None:
            quantized = self._linear.quantize(out, quant)
        return Activation(out, quantized)

    def relu_squared(self, pending: Pending, quant: ActivationQuant | None = None) -> Activation:
        rows, width = pending.base.shape
        sizes, quantized = self._plan(pending, quant)
        out = self._context.empty(rows, width)
        relu_squared[ceil_div(width, sizes.block_n), ceil_div(rows, sizes.block_m)](
            pending=self._context.pending_pointers(pending),
            site=pending.site.index,
            num_rows=rows,
            out=out,
            **quantized_out_arguments(quantized),
            N=width,
            BLOCK_M=sizes.block_m,
            BLOCK_N=sizes.block_n,
            BLOCK_R=sizes.block_r,
            num_warps=sizes.warps,
            num_stages=1,
            **self._context.pdl,
        )
        return Activation(out, quantized)

    def gate_heads(self, x: Tensor, qkv: Pending, head_dim: int) -> Tensor:
        """Multiply attention's result x, in place, by the sigmoid of the gates in `qkv`."""
        rows, width = x.shape
        sizes = self._context.tuning.resolve(qkv.batch.key)
        block_n = min(sizes.block_n, dot_block(head_dim))
        column_blocks = width // head_dim * ceil_div(head_dim, block_n)
        gate_heads[column_blocks, ceil_div(rows, sizes.block_m)](
            x=x,
            qkv=self._context.pending_pointers(qkv),
            site=qkv.site.index,
            num_rows=rows,
            N=width,
            DIM=head_dim,
            WIDTH=qkv.site.bounds[-1],
            BLOCK_M=sizes.block_m,
            BLOCK_N=block_n,
            BLOCK_R=sizes.block_r,
            num_warps=sizes.warps if sizes.block_m > 1 else 1,
            num_stages=sizes.stages,
            **self._context.pdl,
        )
        return x

    def add_gated(self, total: Tensor, x: Pending, gate: Pending) -> Tensor:
        """Add `x * sigmoid(gate)` to `total` in place, as for a gated shared expert."""
        rows, width = total.shape
        sizes = self._context.tuning.resolve(x.batch.key)
        add_gated[ceil_div(width, sizes.block_n), ceil_div(rows, sizes.block_m)](
            total=total,
            x=self._context.pending_pointers(x),
            x_site=x.site.index,
            gate=self._context.pending_pointers(gate),
            gate_site=gate.site.index,
            num_rows=rows,
            N=width,
            GATE_WIDTH=gate.site.bounds[-1],
            BLOCK_M=sizes.block_m,
            BLOCK_N=sizes.block_n,
            BLOCK_R=sizes.block_r,
            num_warps=sizes.warps,
            num_stages=sizes.stages,
            **self._context.pdl,
        )
        return total

    def _plan(
        self, pending: Pending, quant: ActivationQuant | None
    ) -> tuple[TileSizes, QuantizedInput | None]:
        """Return an activation's block sizes, and the FP8 copy to fill if its kernel can."""
        rows = len(pending.base)
        width = pending.site.bounds[1]
        key = pending.batch.key
        if pending.site.experts is not None:
            # The rows are pairs of a token and an expert, whose LoRA terms are added already.
            key = GraphKey(rows, has_adapters=False, has_prefill=False)
        sizes = self._context.tuning.gate_mul(key)
        # To quantize its result, a program must hold a whole row. It cannot where it takes a block
        # of rows, as it does for the LoRA expand; then quantization is a launch of its own.
        if not quant or sizes.block_m > 1:
            return sizes, None
        quantized = self._context.empty_quantized(rows, width, quant)
        return self._context.tuning.whole_row(width), quantized

"""What the launches of all kinds of op share: the GPU, the pool, and common arguments.

The *pool* is the paged device memory that holds KV and adapters. A `Pending` is a linear layer's
output, which the next kernel finishes by adding the LoRA term and the bias. For decode rows that
term is `delta`; for prefill rows only x @ A.T, `shrunk`, is computed yet.
"""

from typing import Any

import torch
from torch import Tensor
from triton import next_power_of_2

from manylora.ops.config import BackendConfig
from manylora.ops.cuda.kernels.fp8 import QuantizedPointers
from manylora.ops.cuda.kernels.pending import PendingPointers
from manylora.ops.cuda.kernels.records import PoolPointers
from manylora.ops.cuda.tuning import Tuning
from manylora.ops.pool import DevicePool
from manylora.ops.quantized import FP8, ActivationQuant
from manylora.ops.types import Pending, QuantizedInput
from manylora.spec.pages import ceil_div


class LaunchContext:
    def __init__(self, config: BackendConfig, pool: DevicePool, tuning: Tuning) -> None:
        self.config = config
        self.pool = pool
        self.tuning = tuning
        #: Keywords for a kernel that supports programmatic dependent launch (PDL), with which it
        #: starts while the previous kernel ends. One is its argument, and one is Triton's option.
        self.pdl: dict[str, Any] = {"PDL": tuning.has_pdl, "launch_pdl": tuning.has_pdl}

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Allocate a tensor on the GPU, by default in the model's dtype."""
        return torch.empty(shape, dtype=dtype or self.config.dtype, device=self.config.device)

    def new_counters(self, count: int = 0) -> Tensor:
        """Allocate the arrival counters by which the programs of a split-K job find the last one.

        A kernel leaves them at 0, so its launches can share them, but kernels that may run at the
        same time cannot. The default is ample for a kernel that splits only to fill the GPU.
        """
        count = count or 64 * self.tuning.multiprocessors
        return torch.zeros(count, dtype=torch.int32, device=self.config.device)

    def pool_pointers(self) -> PoolPointers:
        """Return the pool in the model's dtype and as int32, for a kernel that reads adapters."""
        return PoolPointers(self.pool.weights, self.pool.words)

    def pending_pointers(self, pending: Pending) -> PendingPointers:
        """Gather what a kernel needs to finish `pending`, with None for all that it does not.

        The *work lists* tell which rows have which adapter. `extras_adapters` names, for each row,
        the adapter whose DoRA gains and biases are still to be applied.
        """
        work_lists = pending.batch.work_lists
        has_delta = pending.delta is not None
        has_shrunk = pending.shrunk is not None
        return PendingPointers(
            base=pending.base,
            bias=pending.bias,
            delta=pending.delta,
            decode_tiles=work_lists["decode_tiles"] if has_delta else None,
            shrunk=pending.shrunk,
            prefill_tiles=work_lists["prefill_tiles"] if has_shrunk else None,
            prefill_tile_index=work_lists["prefill_tile_index"] if has_shrunk else None,
            extras_adapters=pending.batch.extras_adapters if pending.needs_extras else None,
            pool_weights=self.pool.weights,
            pool_words=self.pool.words,
        )

    def empty_quantized(self, rows: int, width: int, quant: ActivationQuant) -> QuantizedInput:
        """Allocate the FP8 copy of a GEMM's input, for a kernel to fill."""
        groups = ceil_div(width, quant.group_size or width)
        scales = self.empty(rows, groups, dtype=torch.float32)
        return QuantizedInput(self.empty(rows, width, dtype=FP8), scales, quant)


def quantized_out_arguments(out: QuantizedInput | None) -> dict[str, Any]:
    """Return the keywords that make a kernel fill `out` with its result in FP8, or not."""
    if out is None:
        return {"quantized_out": None, "QUANT_GROUP": 0}
    # A scale of 0 tells the kernel to take each group's scale from that group's maximum.
    pointers = QuantizedPointers(out.codes, out.scales, out.quant.scale or 0.0)
    return {"quantized_out": pointers, "QUANT_GROUP": out.quant.group_size}


def dot_block(size: int) -> int:
    """Round a size up to one that `tl.dot` takes: a power of two, and at least 16."""
    return max(next_power_of_2(size), 16)

"""Launches the fused residual add and RMSNorm. The norm by groups goes through plain torch.

A `Pending` is a linear layer's output, which `resolve` returns as a finished tensor.
"""

from torch import Tensor

from manylora.ops.cpu.kernels.norms import NORM_TASK_ROWS, add_norm
from manylora.ops.cpu.launch import KernelSet
from manylora.ops.cpu.memory import empty_floats
from manylora.ops.interfaces import LoraOps
from manylora.ops.quantized import ActivationQuant
from manylora.ops.reference.directory import DirectoryReader
from manylora.ops.reference.norms import ReferenceNorms
from manylora.ops.types import Activation, Pending
from manylora.spec.pages import ceil_div


class CpuNorms(ReferenceNorms):
    def __init__(
        self, lora: LoraOps, directories: DirectoryReader, kernels: KernelSet, deterministic: bool
    ) -> None:
        super().__init__(lora, directories)
        self._deterministic = deterministic
        self._kernel = kernels.get(add_norm)

    def add_norm(
        self,
        pending: Pending,
        residual: Tensor | None,
        weight: Tensor,
        eps: float,
        entry: int = 0,
        quant: ActivationQuant | None = None,
    ) -> tuple[Activation, Tensor]:
        """Return the normed sum, and the sum, which may overwrite `residual` if there is one.

        `entry` is the norm's index among the weights that an adapter may replace. `quant` is
        ignored: it only lets a back end quantize the next GEMM's input early.
        """
        # An adapter with *extras* (more than plain LoRA) may replace the weight for its rows, but
        # the kernel takes one weight for all rows. So steps with extras or mixes use plain torch.
        # The two ways round differently, so a deterministic engine never changes between them.
        if pending.batch.key.has_mixes_or_extras or self._deterministic:
            return super().add_norm(pending, residual, weight, eps, entry)
        x = self._lora.resolve(pending)
        rows, width = x.shape
        out = empty_floats(rows, width)
        total = x if residual is None else residual
        tasks = ceil_div(rows, NORM_TASK_ROWS)
        self._kernel(tasks, out, x, total, weight.float(), rows, width, residual is not None, eps)
        return Activation(out), total

"""The residual add and RMSNorm, and an RMSNorm by groups of columns, in plain torch.

A `Pending` is a linear layer's output, which `resolve` returns as a finished tensor. A row's
adapter may replace the norm's weight; `entry` says where adapters keep that one.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from manylora.ops.batch import Batch
from manylora.ops.interfaces import LoraOps, NormOps
from manylora.ops.quantized import ActivationQuant
from manylora.ops.reference.directory import DirectoryReader
from manylora.ops.types import Activation, GroupNormWeights, Pending


class ReferenceNorms(NormOps):
    def __init__(self, lora: LoraOps, directories: DirectoryReader) -> None:
        self._lora = lora
        self._directories = directories

    def add_norm(
        self,
        pending: Pending,
        residual: Tensor | None,
        weight: Tensor,
        eps: float,
        entry: int = 0,
        quant: ActivationQuant | None = None,
    ) -> tuple[Activation, Tensor]:
        """`quant` is ignored: it only lets a back end quantize the next GEMM's input early."""
        total = self._lora.resolve(pending)
        if residual is not None:
            total = total + residual
        weights = self._directories.norm_weights(weight, entry, pending.batch)
        return Activation(rms_norm(total, weights, eps)), total

    def group_norm(
        self,
        x: Tensor,
        norm: GroupNormWeights,
        batch: Batch,
        squares: Tensor | None = None,
        quant: ActivationQuant | None = None,
    ) -> Activation:
        """Normalize each group of this rank's `norm.columns`. Further columns of x are padding.

        If other ranks have parts of the group, `squares` is the whole group's sum of squares for
        each row. `quant` is ignored, as in `add_norm`.
        """
        groups = x.float().unflatten(1, (-1, norm.columns_per_group))  # [rows, groups, columns]
        sums = groups.square().sum(2, keepdim=True) if squares is None else squares[:, None, None]
        normed = (groups * torch.rsqrt(sums / norm.group_size + norm.eps)).flatten(1)
        weights = self._directories.norm_weights(norm.weight, norm.entry, batch)
        mine = weights[:, norm.columns.start : norm.columns.stop]
        return Activation((normed * F.pad(mine, (0, x.shape[1] - mine.shape[1]))).to(x.dtype))


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalize the last dimension, computing in float32."""
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)

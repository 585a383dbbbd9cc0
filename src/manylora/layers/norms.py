"""RMSNorms. An adapter may bring its own weight for any of them, which the op then takes by row.

A `Pending` is a linear layer's output, to which the norm still adds the LoRA term and the bias.
One made here wraps a finished tensor: it keeps the site and the batch, but has nothing left to add.
An adapter's *directory* is its table of contents in device memory, with an entry for each linear
layer and each norm.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from manylora.ops.backend import Backend
from manylora.ops.batch import Batch
from manylora.ops.quantized import ActivationQuant
from manylora.ops.types import Activation, GroupNormWeights, Pending
from manylora.parallel.group import Group
from manylora.spec.model.shards import Run


@dataclass(frozen=True)
class AddNorm:
    """The residual add and the RMSNorm after it, fused. Tensor parallelism all-reduces here."""

    ops: Backend
    group: Group | None
    weight: Tensor  # [width]
    eps: float
    entry: int  # its index in adapters' directories
    input_quant: ActivationQuant | None  # that of the linear layer which reads its result

    def __call__(self, x: Pending, residual: Tensor | None) -> tuple[Activation, Tensor]:
        """Add a block's output to the residual stream. Returns the sum's norm, and the sum."""
        if self.group and self.group.needs_all_reduce and not x.replicated:
            total = self.group.all_reduce(self.ops.lora.resolve(x))
            x = Pending(total, x.site, x.batch)
        return self.ops.norms.add_norm(
            x, residual, self.weight, self.eps, self.entry, self.input_quant
        )

    def of_replicated(self, x: Pending) -> Activation:
        """The norm alone, of an output that every rank has whole."""
        normed, _ = self(replace(x, replicated=True), None)
        return normed

    def of_output(self, x: Pending) -> Pending:
        """The norm alone, of a block's output that is yet to join the residual stream.

        Gemma 3 and OLMo 3, for example, have such a norm after attention and after the MLP.
        """
        normed, _ = self(x, None)
        return Pending(normed.value, x.site, x.batch, replicated=True)


@dataclass(frozen=True)
class ProjectionNorm:
    """An RMSNorm over all query heads at once, or over all key heads.

    Under tensor parallelism a rank has only some heads. It puts them among zeros, and the norm's
    all-reduce gathers the whole.
    """

    norm: AddNorm
    mine: Run  # this rank's columns of the projection
    contributes: bool  # of several ranks with the same KV head, only one adds it to the sum

    def __call__(self, x: Tensor, source: Pending) -> Tensor:
        """[rows, this rank's columns], in and out. `source` is the output that x is a part of."""
        width = len(self.norm.weight)
        real = self.mine.stop - self.mine.start  # the rest of this rank's columns is padding
        if real == width:
            return self.norm.of_replicated(Pending(x.contiguous(), source.site, source.batch)).value
        whole = x.new_zeros(len(x), width)
        if self.contributes:
            whole[:, self.mine.start : self.mine.stop] = x[:, :real]
        normed, _ = self.norm(Pending(whole, source.site, source.batch), None)
        result = torch.zeros_like(x)
        result[:, :real] = normed.value[:, self.mine.start : self.mine.stop]
        return result


@dataclass(frozen=True)
class GroupNorm:
    """An RMSNorm of each group of a Mamba-2 block's heads.

    With more ranks than groups, a rank has only a part of one. The ranks then all-reduce the
    groups' sums of squares, which is one number for each row and group.
    """

    ops: Backend
    ranks: Group | None
    weights: GroupNormWeights
    first_group: int  # the one that this rank's columns start in
    input_quant: ActivationQuant | None  # that of the linear layer which reads its result

    def __call__(self, x: Tensor, batch: Batch) -> Activation:
        """[rows, this rank's columns], in and out."""
        weights = self.weights
        squares = None
        if self.ranks and weights.columns_per_group < weights.group_size:
            groups = len(weights.weight) // weights.group_size
            by_group = x.new_zeros(groups, len(x), dtype=torch.float32)
            squares = by_group[self.first_group]  # a view, which the all-reduce fills too
            squares += torch.linalg.vector_norm(x, dim=1, dtype=torch.float32).square()
            self.ranks.all_reduce(by_group)
        return self.ops.norms.group_norm(x, weights, batch, squares, self.input_quant)
